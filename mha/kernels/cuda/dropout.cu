// A thread takes one pack of a few rows at once (tiles.cuh). It starts all their loads first, so
// that the bias and the generator's key arrive in their shadow.
#include "mha/kernels/cuda/column_sums.cuh"
#include "mha/kernels/dropout.h"

namespace mha {
namespace {

struct ForwardParams : mha_dropout_problem {
  Tiling tiling;
};

template <int N>
__device__ __forceinline__ void activate(mha_activation activation, Floats<N>& z) {
  if (activation == MHA_ACTIVATION_RELU) {
#pragma unroll
    for (int i = 0; i < N; ++i) z[i] = z[i] < 0 ? 0 : z[i];
  } else if (activation == MHA_ACTIVATION_GELU) {
#pragma unroll
    for (int i = 0; i < N; ++i) z[i] *= sigmoid(mha_gelu_logit(z[i]));
  }
}

template <int N>
__device__ __forceinline__ void multiply_by_slope(mha_activation activation, const Floats<N>& z,
                                                  Floats<N>& g) {
  if (activation == MHA_ACTIVATION_RELU) {
#pragma unroll
    for (int i = 0; i < N; ++i) g[i] = z[i] <= 0 ? 0 : g[i];
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) g[i] *= mha_gelu_slope(z[i], sigmoid(mha_gelu_logit(z[i])));
  }
}

// Tuned on an H200.
__host__ __device__ constexpr int forward_depth(bool general) { return general ? 4 : 6; }

// Without kGeneral there is no bias, activation or residual.
template <typename P, bool kGeneral>
__global__ void __launch_bounds__(kTileThreads, 4) dropout_forward(ForwardParams p) {
  constexpr int kDepth = forward_depth(kGeneral);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Tiling& tiling = p.tiling;
  const int64_t column = tiling.first_column() + tiling.teams.lane() * P::kSize;
  if (column >= p.width) return;
  for (int64_t first = tiling.first_row(); first < p.rows; first += tiling.sweep) {
    const Row<P> x_rows(p.x, first), residual_rows(p.residual, first);
    P x[kDepth] = {}, residual[kDepth] = {};
    for_each_row<kDepth>(tiling, first, p.rows, [&](int i) {
      x[i] = x_rows.below(i).load(column);
      if (kGeneral && mha_has(&p.residual)) residual[i] = residual_rows.below(i).load(column);
    });
    typename P::Values bias = {};
    if (kGeneral && mha_has(&p.bias)) bias = load_parameter<P>(p.bias, column);
    const mha_random_key key = mha_row_dropout_key(&p.dropout);
    const Row<P> out_rows(p.out, first);
    for_each_row<kDepth>(tiling, first, p.rows, [&](int i) {
      typename P::Values v = x[i].floats();
      if (kGeneral && mha_has(&p.bias)) v += bias;
      if (kGeneral) activate(p.activation, v);
      drop(p.dropout, key, static_cast<uint32_t>(first) + i, column, v);
      if (kGeneral && mha_has(&p.residual)) v += residual[i].floats();
      out_rows.below(i).store(column, v);
    });
  }
}

struct BackwardParams : mha_dropout_grad_problem {
  Tiling tiling;
  float* partials;
};

// Blocks stay for the whole call, so that the bias gradient adds up in registers. A thread starts
// the loads of its next rows before it works on the present ones.
template <bool kActivates>
struct BackwardTuning {  // on an H200
  static constexpr int kDepth = 2;
  static constexpr int kBlocksPerSm = kActivates ? 3 : 4;
};

template <typename P, bool kActivates>
__global__ void __launch_bounds__(kTileThreads, BackwardTuning<kActivates>::kBlocksPerSm)
    dropout_backward(BackwardParams p) {
  constexpr int kRows = BackwardTuning<kActivates>::kDepth;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Tiling& tiling = p.tiling;
  const int64_t column = tiling.first_column() + tiling.teams.lane() * P::kSize;
  const uint32_t rows = column < p.width ? p.rows : 0;
  struct Inputs {
    P d_out[kRows], x[kRows];
  } next = {};
  const auto fetch = [&](int64_t first) {
    if (first >= rows) return;
    const Row<P> d_out(p.d_out, first), x(p.x, first);
    for_each_row<kRows>(tiling, first, rows, [&](int i) {
      next.d_out[i] = d_out.below(i).load(column);
      if constexpr (kActivates) next.x[i] = x.below(i).load(column);
    });
  };
  fetch(tiling.first_row());
  typename P::Values bias = {}, d_bias[1] = {};
  if (kActivates && mha_has(&p.bias) && rows > 0) bias = load_parameter<P>(p.bias, column);
  const mha_random_key key = mha_row_dropout_key(&p.dropout);

#pragma unroll 1
  for (int64_t first = tiling.first_row(); first < rows; first += tiling.sweep) {
    const Inputs now = next;
    fetch(first + tiling.sweep);
    const Row<P> d_x(p.d_x, first);
    for_each_row<kRows>(tiling, first, rows, [&](int i) {
      typename P::Values g = now.d_out[i].floats();
      if constexpr (kActivates) {
        typename P::Values z = now.x[i].floats();
        z += bias;
        multiply_by_slope(p.activation, z, g);
      }
      drop(p.dropout, key, static_cast<uint32_t>(first) + i, column, g);
      d_bias[0] += g;
      if (mha_has(&p.d_x)) d_x.below(i).store(column, g, p.accumulate);
    });
  }
  write_partial_sums(tiling, p.width, d_bias, p.partials);
}

__global__ void __launch_bounds__(kTileThreads) write_mask(ForwardParams p) {
  wait_for_previous_kernel();
  const Tiling& tiling = p.tiling;
  const int64_t column = tiling.first_column() + tiling.teams.lane();
  if (column >= p.width) return;
  const mha_random_key key = mha_row_dropout_key(&p.dropout);
  auto* out = static_cast<uint8_t*>(p.out.data) + column * p.out.step;
  for (int64_t row = tiling.first_row(); row < p.rows; row += tiling.sweep) {
    out[mha_row_start(&p.out, row)] = keep_bits(p.dropout, key, row, column) & 1;
  }
}

__global__ void update_rng(mha_rng_update update) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  mha_apply_rng_update(&update);
}

template <typename P>
mha_status run_forward(mha_context* ctx, const mha_dropout_problem& p) {
  const bool general =
      mha_has(&p.bias) || mha_has(&p.residual) || p.activation != MHA_ACTIVATION_NONE;
  const int depth = depth_for(forward_depth(general), {&p.x, &p.residual, &p.out});
  const Tiling tiling = make_tiling(p.rows, p.width, teams_across<P>(p.width), P::kSize, depth);
  return launch(ctx, general ? dropout_forward<P, true> : dropout_forward<P, false>, tiling.shape(),
                ForwardParams{p, tiling});
}

template <typename P, bool kActivates>
mha_status run_backward(mha_context* ctx, const mha_dropout_grad_problem& problem) {
  using Tuning = BackwardTuning<kActivates>;
  const int blocks = Tuning::kBlocksPerSm * ctx->gpu.sm_count;
  // Narrow tiles leave few partial sums to add up, but there must be several blocks for each.
  int team_size = 32;
  while (team_size < kTileThreads && problem.width / P::kSize / team_size > blocks / 8) {
    team_size *= 2;
  }
  const int depth = depth_for(Tuning::kDepth, {&problem.x, &problem.d_out, &problem.d_x});
  const Tiling tiling =
      make_tiling(problem.rows, problem.width, teams_across<P>(problem.width, team_size), P::kSize,
                  depth, blocks);
  BackwardParams p = {problem, tiling, nullptr};
  MHA_TRY(take_partial_sums(ctx, tiling, p.width, p.d_bias, &p.partials));
  MHA_TRY(launch(ctx, dropout_backward<P, kActivates>,
                 tiling.shape(partial_sums_shared_bytes(tiling)), p));
  return finish_column_sums<1>(ctx, tiling, p.width, &p.partials, &p.d_bias,
                               p.accumulate_parameters);
}

}  // namespace
}  // namespace mha

mha_status mha_dropout_forward_cuda(mha_context* ctx, const mha_dropout_problem* p) {
  return mha::with_pack_for(ctx, p->width, p->dropout.column_offset,
                            {&p->x, &p->bias, &p->residual, &p->out},
                            [&](auto pack) { return mha::run_forward<decltype(pack)>(ctx, *p); });
}

mha_status mha_dropout_backward_cuda(mha_context* ctx, const mha_dropout_grad_problem* p) {
  return mha::with_pack_for(ctx, p->width, p->dropout.column_offset,
                            {&p->d_out, &p->x, &p->bias, &p->d_x}, [&](auto pack) {
                              using P = decltype(pack);
                              return mha_has(&p->x) ? mha::run_backward<P, true>(ctx, *p)
                                                    : mha::run_backward<P, false>(ctx, *p);
                            });
}

mha_status mha_dropout_mask_cuda(mha_context* ctx, const mha_dropout_problem* p) {
  const mha::Teams teams = mha::teams_across<mha::Pack<float, 1>>(p->width);
  const mha::Tiling tiling =
      mha::make_tiling(p->rows, p->width, teams, 1, 1, 8 * ctx->gpu.sm_count);
  return mha::launch(ctx, mha::write_mask, tiling.shape(), mha::ForwardParams{*p, tiling});
}

mha_status mha_dropout_update_rng_cuda(mha_context* ctx, const mha_rng_update* update) {
  return mha::launch(ctx, mha::update_rng, {dim3(1), 1, 0, true}, *update);
}
