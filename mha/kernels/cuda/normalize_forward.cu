// One team for each row (teams.cuh), which holds it in registers. The first pass forms the sum and
// its moments, the second writes the result.
#include "mha/kernels/cuda/teams.cuh"
#include "mha/kernels/normalize.h"

namespace mha {
namespace {

struct Params : mha_normalize_problem {
  Teams teams;
  // Where the part of the sum that no register holds waits for the second pass: in sum or in out,
  // or in x if nothing is added.
  mha_rows overflow;
};

// The moments of a thread's values about the mean of its first pack. That lies close enough to all
// of them for one pass to give the variance without cancellation.
struct Moments {
  float centre = 0, count = 0, first = 0, second = 0;

  template <int N>
  __device__ __forceinline__ void add(const Floats<N>& v, bool sets_centre) {
    if (sets_centre) {
#pragma unroll
      for (int i = 0; i < N; ++i) centre += v[i] * (1.0F / N);
    }
    count += N;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      first += v[i] - centre;
      second += (v[i] - centre) * (v[i] - centre);
    }
  }
};

struct Statistics {
  float mean, rstd;
};

__device__ __forceinline__ Statistics row_statistics(const Params& p, const Moments& m) {
  TeamReducer team(p.teams);
  const float share = fast_reciprocal(fmaxf(static_cast<float>(static_cast<int>(p.width)), 1));
  if (p.rms) return {0, rsqrtf(team.sum(m.second) * share + p.epsilon)};
  const float mean = team.sum(m.count * m.centre + m.first) * share;
  // Moved to that mean, the first moment is the mean's rounding error.
  const float shift = mean - m.centre;
  const float2 sums =
      team.sum(m.first - m.count * shift, m.second + shift * (m.count * shift - 2 * m.first));
  const float error = sums.x * share;
  const float variance = sums.y * share - error * error;
  return {mean + error, rsqrtf((variance < 0 ? 0 : variance) + p.epsilon)};
}

template <typename P>
__device__ __forceinline__ P normalized(const Params& p, P sum, Statistics s, int column) {
  typename P::Values v = sum.floats();
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) v[i] = (v[i] - s.mean) * s.rstd;
  // The usual cases come first, and have no further branch.
  if (p.weight.dtype == p.x.dtype && p.bias.dtype == p.x.dtype) {
    const P weight = load_vector<P>(p.weight, column), bias = load_vector<P>(p.bias, column);
    const typename P::Values w = weight.floats(), b = bias.floats();
#pragma unroll
    for (int i = 0; i < P::kSize; ++i) v[i] = v[i] * w[i] + b[i];
  } else {
    if (mha_has(&p.weight)) v *= load_parameter<P>(p.weight, column);
    if (mha_has(&p.bias)) v += load_parameter<P>(p.bias, column);
  }
  return P::of(v);
}

template <typename P, bool kAdds>
struct Tuning {                                                 // on an H200
  static constexpr int kPacks = kAdds && P::kSize > 1 ? 4 : 8;  // that a thread holds
  static constexpr int kMaxThreads = kAdds ? 896 : 1024;        // for 72 or 64 registers
};

template <typename P, bool kAdds>
__global__ void __launch_bounds__(Tuning<P, kAdds>::kMaxThreads) normalize_forward(Params p) {
  constexpr int kPacks = Tuning<P, kAdds>::kPacks;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Teams::OwnRow own = p.teams.own_row(p.rows);
  const uint32_t row = own.row;
  const Walk walk = {p.teams.lane() * P::kSize, p.teams.size * P::kSize,
                     own.is_spare ? 0 : static_cast<int>(p.width)};
  const Row<P> x(p.x, row), residual(p.residual, row), overflow(p.overflow, row);
  const bool has_residual = kAdds && mha_has(&p.residual);
  P held[kPacks] = {}, held_residual[kPacks] = {};
  walk.first_packs<kPacks>([&](int k, int column) {
    held[k] = x.load(column);
    if (has_residual) held_residual[k] = residual.load(column);
  });

  const mha_random_key key = kAdds ? mha_row_dropout_key(&p.dropout) : mha_random_key{};
  Moments moments;
  const auto add = [&](P pack, P residual_pack, int column, bool is_held) {
    if constexpr (kAdds) {
      typename P::Values v = pack.floats();
      if (mha_has(&p.x_bias)) v += load_parameter<P>(p.x_bias, column);
      drop(p.dropout, key, row, column, v);
      if (has_residual) v += residual_pack.floats();
      pack = P::of(v);
      if (!is_held || mha_has(&p.sum)) overflow.store(column, pack);
    }
    moments.add(pack.floats(), column == walk.first && !p.rms);
    return pack;
  };
  walk.first_packs<kPacks>(
      [&](int k, int column) { held[k] = add(held[k], held_residual[k], column, true); });
  walk.packs_from(kPacks, [&](int column) {
    add(x.load(column), has_residual ? residual.load(column) : P{}, column, false);
  });

  const Statistics s = row_statistics(p, moments);
  if (walk.first == 0 && !own.is_spare) {
    if (p.mean != nullptr) p.mean[row] = s.mean;
    if (p.rstd != nullptr) p.rstd[row] = s.rstd;
  }
  const Row<P> out(p.out, row);
  walk.first_packs<kPacks>(
      [&](int k, int column) { out.store(column, normalized(p, held[k], s, column)); });
  walk.packs_from(kPacks, [&](int column) {
    out.store(column, normalized(p, overflow.load(column), s, column));
  });
}

template <typename P, bool kAdds>
mha_status run(mha_context* ctx, const mha_normalize_problem& p) {
  using Tuned = Tuning<P, kAdds>;
  const Teams teams =
      teams_for_rows<P>(ctx, p.rows, p.width / P::kSize, Tuned::kPacks, Tuned::kMaxThreads);
  const Params params = {p, teams, mha_has(&p.sum) ? p.sum : kAdds ? p.out : p.x};
  return launch(ctx, normalize_forward<P, kAdds>,
                teams.shape_for(p.rows, TeamReducer::kSharedBytes), params);
}

template <typename P>
mha_status choose(mha_context* ctx, const mha_normalize_problem& p) {
  const bool adds = mha_normalize_adds(&p) || mha_has(&p.sum);
  return adds ? run<P, true>(ctx, p) : run<P, false>(ctx, p);
}

}  // namespace
}  // namespace mha

mha_status mha_normalize_forward_cuda(mha_context* ctx, const mha_normalize_problem* p) {
  return mha::with_pack_for(
      ctx, p->width, 0, {&p->x, &p->x_bias, &p->residual, &p->weight, &p->bias, &p->sum, &p->out},
      [&](auto pack) { return mha::choose<decltype(pack)>(ctx, *p); });
}
