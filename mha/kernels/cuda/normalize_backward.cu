// With n the normalised row and e = weight * d_out, the gradient of the sum is
//
//   (e - mean(e) - n * mean(e * n)) * rstd + d_sum
//
// One block on each SM goes down the rows (tiles.cuh), so that the parameter gradients add up in
// registers. While a team passes twice over one row in shared memory, the next one is on its way.
// With so few warps, the loop has to be free of branches and of other loads from global memory.
// A row that is too wide for a block is cut into tiles, and a first kernel finds its two means.
#include "mha/kernels/cuda/column_sums.cuh"
#include "mha/kernels/cuda/stash.cuh"
#include "mha/kernels/normalize.h"

namespace mha {
namespace {

constexpr int kMaxThreads = 512;  // leaves 128 registers to each

struct Params : mha_normalize_grad_problem {
  Tiling tiling;
  float2* means;  // [rows], if there are several tiles
  float* partials[MHA_NORM_PARAMETERS];
};

struct Statistics {
  float mean, rstd;
};

__device__ __forceinline__ Statistics statistics_of(const Params& p, int64_t row) {
  if (row >= p.rows) return {0, 0};
  return {p.mean != nullptr ? p.mean[row] : 0, p.rstd[row]};
}

template <typename P>
__device__ __forceinline__ typename P::Values normalized(P sum, Statistics s) {
  typename P::Values n = sum.floats();
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) n[i] = (n[i] - s.mean) * s.rstd;
  return n;
}

// 1 without a weight, and 0 past the row's end.
template <typename P>
__device__ __forceinline__ typename P::Values weight_at(const Params& p, int column) {
  if (column < p.width && mha_has(&p.weight)) return load_parameter<P>(p.weight, column);
  typename P::Values w;
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) w[i] = column < p.width ? 1 : 0;
  return w;
}

template <int N>
__device__ __forceinline__ void project(const Floats<N>& e, const Floats<N>& n, float2& sums) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    sums.x += e[i];
    sums.y += e[i] * n[i];
  }
}

__device__ __forceinline__ float2 means_of(const Params& p, TeamReducer& team, float2 sums) {
  const float share = fast_reciprocal(static_cast<float>(static_cast<int>(p.width)));
  sums = team.sum(sums.x, sums.y);
  return make_float2(p.mean != nullptr ? sums.x * share : 0, sums.y * share);
}

// One block for each row.
template <typename P>
__global__ void __launch_bounds__(kMaxThreads) find_means(Params p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint32_t row = blockIdx.x;
  const Statistics s = statistics_of(p, row);
  const Row<P> sum(p.sum, row), d_out(p.d_out, row);
  float2 sums = make_float2(0, 0);
#pragma unroll 2
  for (int column = threadIdx.x * P::kSize; column < p.width; column += kMaxThreads * P::kSize) {
    const P x = sum.load(column), g = d_out.load(column);
    typename P::Values e = weight_at<P>(p, column);
    e *= g.floats();
    project(e, normalized(x, s), sums);
  }
  TeamReducer team(p.tiling.teams);
  const float2 means = means_of(p, team, sums);
  if (threadIdx.x == 0) p.means[row] = means;
}

// What a thread keeps in shared memory: its packs of sum, d_out and d_sum for two rows, and the
// weights of its columns. Each warp has a run of its own, so that all offsets are constants.
template <typename P, int kPacks>
class Staged {
 public:
  static constexpr int N = P::kSize;
  enum Tensor { kSum, kDOut, kDSum };

  static __host__ __device__ int slots(const mha_normalize_grad_problem& p) {
    return 2 * kPacks * (mha_has(&p.d_sum) ? 3 : 2);
  }
  static int shared_bytes(const mha_normalize_grad_problem& p, const Teams& teams) {
    return TeamReducer::kSharedBytes + teams.threads() * slots(p) * sizeof(P) +
           mha_max32(teams.size, 32) * kPacks * N * sizeof(float);
  }

  __device__ __forceinline__ explicit Staged(const Params& p) {
    P* packs = reinterpret_cast<P*>(shared_memory() + TeamReducer::kSharedBytes);
    const unsigned lane = p.tiling.teams.lane();
    packs_ = packs + (threadIdx.x / 32 * 32 * slots(p) + threadIdx.x % 32);
    weights_ = reinterpret_cast<FloatPack<N>*>(packs + blockDim.x * slots(p)) +
               (lane / 32 * kPacks * kWeightStride + lane % 32);
  }

  // The whole block calls this. All teams share the first one's copy.
  __device__ __forceinline__ void fetch_weights(const Params& p, Walk walk) const {
    if (p.tiling.teams.index() == 0) {
      Floats<N> w[kPacks];
#pragma unroll
      for (int k = 0; k < kPacks; ++k) w[k] = weight_at<P>(p, walk.first + k * walk.stride);
#pragma unroll
      for (int k = 0; k < kPacks; ++k) store_floats(weights_ + k * kWeightStride, 32, w[k]);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void fetch(const Params& p, int stage, int64_t row, Walk walk) const {
    if (row >= p.rows) return;
    fetch(Row<P>(p.sum, row), kSum, stage, walk);
    fetch(Row<P>(p.d_out, row), kDOut, stage, walk);
    if (mha_has(&p.d_sum)) fetch(Row<P>(p.d_sum, row), kDSum, stage, walk);
  }

  __device__ __forceinline__ P load(Tensor tensor, int stage, int k) const {
    return {slot(tensor, stage, k)->bits};
  }
  __device__ __forceinline__ Floats<N> weight(int k) const {
    return load_floats<N>(weights_ + k * kWeightStride, 32);
  }

 private:
  static constexpr int kWeightStride = 32 * N / FloatPack<N>::kSize;

  __device__ __forceinline__ P* slot(Tensor tensor, int stage, int k) const {
    return packs_ + ((2 * tensor + stage) * kPacks + k) * 32;
  }

  // Packs past the row's end get zeros or the last pack again; their weight of 0 silences either.
  __device__ __forceinline__ void fetch(Row<P> row, Tensor tensor, int stage, Walk walk) const {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const int column = walk.first + k * walk.stride;
      const P* from = row.address(min(column, walk.end - N));
      if constexpr (kHasMma && sizeof(P) == 16) {
        copy_async(slot(tensor, stage, k), from, column < walk.end);
      } else {
        slot(tensor, stage, k)->bits = from->bits;
      }
    }
  }

  P* packs_;
  FloatPack<N>* weights_;
};

// Without kGeneral the call is as is_plain says, and a team covers a row.
template <typename P, int kPacks, bool kGeneral>
__global__ void __launch_bounds__(kMaxThreads) normalize_backward(Params p) {
  constexpr int N = P::kSize;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Tiling& tiling = p.tiling;
  if constexpr (!kGeneral) {  // True already, but now the compiler knows.
    p.sum.has_gaps = p.d_out.has_gaps = p.d_sum.has_gaps = p.d_x.has_gaps = false;
    p.means = nullptr;
  }
  constexpr bool kHolds = !kGeneral && kPacks == 2;  // whether e and n stay in registers
  const Walk walk = {static_cast<int>(tiling.first_column()) + tiling.teams.lane() * N,
                     tiling.teams.size * N, static_cast<int>(p.width)};
  const Staged<P, kPacks> staged(p);
  TeamReducer team(tiling.teams);
  Floats<N> d_weight[kPacks] = {}, d_bias[kPacks] = {}, d_x_bias[kPacks] = {};

  int64_t row = tiling.first_row();
  Statistics next = statistics_of(p, row);
  staged.fetch(p, 0, row, walk);
  await_fetches<P, 1>();
  staged.fetch_weights(p, walk);
  const mha_random_key key = kGeneral ? mha_row_dropout_key(&p.dropout) : mha_random_key{};

  // All teams go round equally often, since their reductions share a barrier.
  for (int stage = 0; row - tiling.teams.index() < p.rows; row += tiling.sweep, stage ^= 1) {
    const Statistics s = next;
    next = statistics_of(p, row + tiling.sweep);
    staged.fetch(p, stage ^ 1, row + tiling.sweep, walk);
    await_fetches<P, 1>();

    float2 means = make_float2(0, 0);
    Floats<N> e[kPacks] = {}, n[kPacks] = {};
    if (row < p.rows) {
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        n[k] = normalized(staged.load(staged.kSum, stage, k), s);
        e[k] = staged.load(staged.kDOut, stage, k).floats();
        d_bias[k] += e[k];
#pragma unroll
        for (int i = 0; i < N; ++i) d_weight[k][i] += e[k][i] * n[k][i];
        e[k] *= staged.weight(k);
        project(e[k], n[k], means);
      }
    }
    if (p.means == nullptr) means = means_of(p, team, means);
    if (row >= p.rows) continue;
    if (p.means != nullptr) means = p.means[row];

    const float slope = means.y * s.rstd;
    const Row<P> d_x(p.d_x, row), d_residual(p.d_residual, row);
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const int column = walk.first + k * walk.stride;
      Floats<N> g = (mha_has(&p.d_sum) ? staged.load(staged.kDSum, stage, k) : P{}).floats();
      if constexpr (kHolds) {
#pragma unroll
        for (int i = 0; i < N; ++i) g[i] += (e[k][i] - means.x - n[k][i] * means.y) * s.rstd;
      } else {
        const Floats<N> x = staged.load(staged.kSum, stage, k).floats();
        const Floats<N> d = staged.load(staged.kDOut, stage, k).floats(), w = staged.weight(k);
#pragma unroll
        for (int i = 0; i < N; ++i)
          g[i] += (d[i] * w[i] - means.x - (x[i] - s.mean) * slope) * s.rstd;
      }
      if constexpr (kGeneral) {
        if (column >= walk.end) break;
        if (mha_has(&p.d_residual)) d_residual.store(column, g, p.accumulate);
        drop(p.dropout, key, row, column, g);
        d_x_bias[k] += g;
        if (mha_has(&p.d_x)) d_x.store(column, g, p.accumulate);
      } else {
        const P result = P::of(g);
        if (column < walk.end) d_x.store(column, result);
      }
    }
  }

  write_partial_sums(tiling, p.width, d_weight, p.partials[MHA_NORM_WEIGHT]);
  write_partial_sums(tiling, p.width, d_bias, p.partials[MHA_NORM_BIAS]);
  if constexpr (kGeneral)
    write_partial_sums(tiling, p.width, d_x_bias, p.partials[MHA_NORM_X_BIAS]);
}

// As many teams as fit a block, each a whole row wide if that fits too, and else one warp.
template <typename P, int kPacks>
Teams choose_teams(const mha_context* ctx, const mha_normalize_grad_problem& p) {
  const int64_t needed = mha_ceil_div(p.width, kPacks * P::kSize);
  const auto fits = [&](const Teams& teams) {
    return Staged<P, kPacks>::shared_bytes(p, teams) <= ctx->gpu.shared_bytes;
  };
  const bool whole = needed <= kMaxThreads && fits(make_teams(needed, 32));
  int threads = kMaxThreads;
  while (threads > 32 && !fits(make_teams(whole ? needed : 32, threads))) threads -= 32;
  return make_teams(whole ? needed : 32, threads);
}

template <typename P, int kPacks, bool kGeneral>
mha_status run(mha_context* ctx, const mha_normalize_grad_problem& problem) {
  const Teams teams = choose_teams<P, kPacks>(ctx, problem);
  const Tiling tiling =
      make_tiling(problem.rows, problem.width, teams, kPacks * P::kSize, 1, ctx->gpu.sm_count);
  Params p = {problem, tiling, nullptr, {}};
  for (int i = 0; i < MHA_NORM_PARAMETERS; ++i) {
    MHA_TRY(take_partial_sums(ctx, tiling, p.width, p.d_parameters[i], &p.partials[i]));
  }
  if (tiling.tiles > 1) {
    void* means = nullptr;
    MHA_TRY(mha_scratch_take(ctx, p.rows * sizeof(float2), &means));
    p.means = static_cast<float2*>(means);
    Params whole_rows = p;
    whole_rows.tiling.teams = make_teams(kMaxThreads, kMaxThreads);
    MHA_TRY(launch(ctx, find_means<P>, {dim3(p.rows), kMaxThreads, TeamReducer::kSharedBytes, true},
                   whole_rows));
  }
  // That is never less than what the partial sums pass through.
  const int shared_bytes = Staged<P, kPacks>::shared_bytes(p, teams);
  MHA_TRY(launch(ctx, normalize_backward<P, kPacks, kGeneral>, tiling.shape(shared_bytes), p));
  return finish_column_sums<MHA_NORM_PARAMETERS>(ctx, tiling, p.width, p.partials, p.d_parameters,
                                                 p.accumulate_parameters);
}

// The share of a full block's packs that hold data; 0 if a team would not cover a row.
template <typename P, int kPacks>
double occupancy(const mha_context* ctx, const mha_normalize_grad_problem& p) {
  const Teams teams = choose_teams<P, kPacks>(ctx, p);
  if (teams.size * kPacks * P::kSize < p.width) return 0;
  return static_cast<double>(teams.count * p.width) / (kMaxThreads * kPacks * P::kSize);
}

// Whether the only row that is written is d_x, plainly, and all rows are evenly spaced.
bool is_plain(const mha_normalize_grad_problem& p) {
  return mha_has(&p.d_x) && !p.dropout.active && !p.accumulate && !mha_has(&p.d_residual) &&
         !mha_has(&p.d_parameters[MHA_NORM_X_BIAS]) &&
         !(p.sum.has_gaps || p.d_out.has_gaps || p.d_sum.has_gaps || p.d_x.has_gaps);
}

// Registers hold three sums for each of 16 columns, or two for each of 32. Fewer packs to a thread
// are faster (on an H200) as long as they fill the block as well.
template <typename P>
mha_status choose(mha_context* ctx, const mha_normalize_grad_problem& p) {
  if constexpr (P::kSize == 8) {
    if (is_plain(p)) {
      const double two = occupancy<P, 2>(ctx, p), three = occupancy<P, 3>(ctx, p);
      if (occupancy<P, 4>(ctx, p) > 1.25 * (two > three ? two : three))
        return run<P, 4, false>(ctx, p);
      if (three > two) return run<P, 3, false>(ctx, p);
      if (two > 0) return run<P, 2, false>(ctx, p);
    }
    return run<P, 2, true>(ctx, p);
  } else {
    return run<P, 4, true>(ctx, p);
  }
}

}  // namespace
}  // namespace mha

mha_status mha_normalize_backward_cuda(mha_context* ctx, const mha_normalize_grad_problem* p) {
  return mha::with_pack_for(ctx, p->width, 0,
                            {&p->sum, &p->weight, &p->d_out, &p->d_sum, &p->d_x, &p->d_residual},
                            [&](auto pack) { return mha::choose<decltype(pack)>(ctx, *p); });
}
