// One team for each row (stash.cuh). The first pass finds the row's sums, the second writes it.
//
// Odd widths are common here, so packs follow the addresses instead of the columns: the first and
// the last pack of a row may stick out of it, and are read and written element by element.
#include <cfloat>

#include "mha/kernels/cuda/stash.cuh"
#include "mha/kernels/softmax.h"

namespace mha {
namespace {

constexpr int kPacksPerThread = 8;  // over all inputs; tuned on an H200

template <typename P>
__device__ __forceinline__ bool is_inside(int column, int end) {
  return P::kSize == 1 || (column >= 0 && column + P::kSize <= end);
}

template <typename P>
__device__ __forceinline__ Walk walk_of(const Teams& teams, const Row<P>& row, int end) {
  const int lead =
      reinterpret_cast<uintptr_t>(row.element(0)) % sizeof(P) / sizeof(typename P::Element);
  return {teams.lane() * P::kSize - lead, teams.size * P::kSize, end > 0 ? end : -P::kSize};
}

// Columns outside the row read as 0.
template <typename P>
__device__ __forceinline__ typename P::Values load(const Row<P>& row, const Stash<P>& kept,
                                                   int slot, int column, int width) {
  if (is_inside<P>(column, width)) {
    return (kept.holds(slot) ? kept.load(slot) : row.load(column)).floats();
  }
  typename P::Values v = {};
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    if (column + i >= 0 && column + i < width) v[i] = to_float(*row.element(column + i));
  }
  return v;
}

template <typename P>
__device__ __forceinline__ void store(const Row<P>& row, int column, int width,
                                      const typename P::Values& v, bool accumulate) {
  if (is_inside<P>(column, width)) return row.store(column, v, accumulate);
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    if (column + i < 0 || column + i >= width) continue;
    auto* element = row.element(column + i);
    *element = from_float<typename P::Element>(accumulate ? v[i] + to_float(*element) : v[i]);
  }
}

struct ForwardParams : mha_softmax_problem {
  StashPlan plan;
  bool mask_has_packs;  // and they line up with those of x
};

// The mask as terms to add: -inf hides.
template <typename P>
__device__ __forceinline__ typename P::Values load_mask(const ForwardParams& p, int64_t start,
                                                        int column) {
  constexpr int N = P::kSize;
  const auto* bytes = static_cast<const uint8_t*>(p.mask.data);
  Floats<N> terms = {};
  if (N > 1 && p.mask_has_packs) {
    if (p.mask.dtype != MHA_BOOL) return load_either<P>(p.mask, start, column);
    const auto* words = reinterpret_cast<const uint32_t*>(bytes + start + column);
#pragma unroll
    for (int i = 0; i < N; ++i) terms[i] = (words[i / 4] & 0xFFU << i % 4 * 8) != 0 ? 0 : -INFINITY;
    return terms;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int inside = max(0, min(column + i, static_cast<int>(p.width) - 1));
    terms[i] = p.mask.dtype == MHA_BOOL
                   ? (bytes[start + inside * p.mask.step] != 0 ? 0 : -INFINITY)
                   : load_either<Pack<typename P::Element, 1>>(p.mask, start, inside)[0];
  }
  return terms;
}

// Subtracting first keeps scores near FLT_MAX from overflowing.
__device__ __forceinline__ float exp_below(float score, float largest) {
  return fast_exp2((score - largest) * kLog2E);
}

template <typename P, bool kMasked>
__global__ void __launch_bounds__(1024) softmax_forward(ForwardParams p) {
  constexpr int N = P::kSize;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Teams& teams = p.plan.teams;
  const Teams::OwnRow own = teams.own_row(p.rows);
  const uint32_t row = own.row;
  const int width = static_cast<int>(p.width);
  const int visible = own.is_spare ? 0 : static_cast<int>(mha_softmax_visible(&p, row));
  const Row<P> x(p.x, row);
  const Walk walk = walk_of(teams, x, visible);
  const Stash<P> kept(p.plan, 0);
  kept.fetch(x, walk, width);
  const int64_t mask_start = mha_row_start(&p.mask, row);
  await_fetches<P>();

  const auto scores = [&](int slot, int column) {
    Floats<N> s = load(x, kept, slot, column, width);
    // Rounded, not fused into what follows: the largest score minus itself has to be 0.
#pragma unroll
    for (int i = 0; i < N; ++i) s[i] = __fmul_rn(s[i], p.scale);
    if constexpr (kMasked) {
      const Floats<N> terms = load_mask<P>(p, mask_start, column);
#pragma unroll
      for (int i = 0; i < N; ++i) s[i] = terms[i] == -INFINITY ? -INFINITY : s[i] + terms[i];
    }
    if (!is_inside<P>(column, visible)) {
#pragma unroll
      for (int i = 0; i < N; ++i) s[i] = column + i >= 0 && column + i < visible ? s[i] : -INFINITY;
    }
    return s;
  };

  float largest = -FLT_MAX;  // not -inf, which could not be subtracted from a hidden score
  float sum = 0;
#pragma unroll 1
  for (int slot = 0, column = walk.first; column < walk.end; ++slot, column += walk.stride) {
    const Floats<N> s = scores(slot, column);
    const float before = largest;
#pragma unroll
    for (int i = 0; i < N; ++i) largest = fmaxf(largest, s[i]);
    sum *= exp_below(before, largest);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += exp_below(s[i], largest);
  }
  TeamReducer team(teams);
  const float row_largest = team.max(largest);
  sum = team.sum(sum * exp_below(largest, row_largest));
  const float inverse = sum == 0 ? 0 : fast_reciprocal(sum);
  if (own.is_spare) return;

  const Row<P> out(p.out, row);
#pragma unroll 1
  for (int slot = 0, column = walk.first; column < width; ++slot, column += walk.stride) {
    Floats<N> v = {};
    if (column < walk.end) {
      v = scores(slot, column);
#pragma unroll
      for (int i = 0; i < N; ++i) v[i] = exp_below(v[i], row_largest) * inverse;
    }
    store(out, column, width, v, false);
  }
}

struct BackwardParams : mha_softmax_grad_problem {
  StashPlan plan;
};

template <typename P>
__global__ void __launch_bounds__(1024) softmax_backward(BackwardParams p) {
  constexpr int N = P::kSize;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Teams& teams = p.plan.teams;
  const auto [row, is_spare] = teams.own_row(p.rows);
  const int width = static_cast<int>(p.width);
  const Row<P> out(p.out, row), d_out(p.d_out, row), d_x(p.d_x, row);
  const Walk walk = walk_of(teams, out, is_spare ? 0 : width);
  const Stash<P> kept_out(p.plan, 0), kept_d_out(p.plan, 1);
  kept_out.fetch(out, walk, width);
  kept_d_out.fetch(d_out, walk, width);
  await_fetches<P>();

  float dot = 0;
#pragma unroll 1
  for (int slot = 0, column = walk.first; column < walk.end; ++slot, column += walk.stride) {
    const Floats<N> y = load(out, kept_out, slot, column, width);
    const Floats<N> g = load(d_out, kept_d_out, slot, column, width);
#pragma unroll
    for (int i = 0; i < N; ++i) dot = y[i] == 0 ? dot : dot + y[i] * g[i];
  }
  dot = TeamReducer(teams).sum(dot);

#pragma unroll 1
  for (int slot = 0, column = walk.first; column < walk.end; ++slot, column += walk.stride) {
    const Floats<N> y = load(out, kept_out, slot, column, width);
    Floats<N> g = load(d_out, kept_d_out, slot, column, width);
#pragma unroll
    for (int i = 0; i < N; ++i) g[i] = y[i] == 0 ? 0 : p.scale * y[i] * (g[i] - dot);
    store(d_x, column, width, g, p.accumulate);
  }
}

// Whether every row of both tensors is dense and starts equally far into a 16-byte pack.
bool share_packs(const mha_rows& a, const mha_rows& b) {
  const uint64_t size = wide_pack_size(a.dtype);
  const uintptr_t distance =
      reinterpret_cast<uintptr_t>(a.data) - reinterpret_cast<uintptr_t>(b.data);
  return a.step == 1 && b.step == 1 && distance % 16 == 0 &&
         ((a.stride - b.stride) | a.gap[0] | a.gap[1] | b.gap[0] | b.gap[1]) % size == 0;
}

// The most packs that a row touches.
template <typename P>
int64_t packs_in(const mha_rows& rows, int64_t width) {
  const bool whole = P::kSize == 1 || has_whole_packs(P::kSize, width, {&rows});
  return mha_ceil_div(width + (whole ? 0 : P::kSize - 1), P::kSize);
}

template <typename P>
mha_status run_forward(mha_context* ctx, const mha_softmax_problem& p) {
  // A call that the GPU holds all at once is bound by how long one thread takes.
  const int64_t packs = packs_in<P>(p.x, p.width);
  const bool one_wave = p.rows * packs <= int64_t{2048} * kPacksPerThread * ctx->gpu.sm_count;
  LaunchShape shape = {};
  const ForwardParams params = {
      p, plan_stash<P>(ctx, p.rows, packs, 1, kPacksPerThread / (one_wave ? 2 : 1), &shape),
      has_whole_packs(P::kSize, p.width, {&p.x, &p.mask})};
  return launch(ctx, mha_has(&p.mask) ? softmax_forward<P, true> : softmax_forward<P, false>, shape,
                params);
}

template <typename P>
mha_status run_backward(mha_context* ctx, const mha_softmax_grad_problem& p) {
  LaunchShape shape = {};
  const BackwardParams params = {
      p, plan_stash<P>(ctx, p.rows, packs_in<P>(p.out, p.width), 2, kPacksPerThread / 2, &shape)};
  return launch(ctx, softmax_backward<P>, shape, params);
}

}  // namespace
}  // namespace mha

mha_status mha_softmax_forward_cuda(mha_context* ctx, const mha_softmax_problem* p) {
  return mha::with_pack(ctx, p->x.dtype, mha::share_packs(p->x, p->out),
                        [&](auto pack) { return mha::run_forward<decltype(pack)>(ctx, *p); });
}

mha_status mha_softmax_backward_cuda(mha_context* ctx, const mha_softmax_grad_problem* p) {
  const bool wide = mha::share_packs(p->out, p->d_out) && mha::share_packs(p->out, p->d_x);
  return mha::with_pack(ctx, p->out.dtype, wide,
                        [&](auto pack) { return mha::run_backward<decltype(pack)>(ctx, *p); });
}
