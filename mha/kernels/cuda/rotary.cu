// A thread takes one pair of one row through a run of heads. The angle costs double precision, so
// runs are as long as they can be while the threads still fill the GPU.
#include "mha/kernels/rotary.h"

#include "mha/kernels/cuda/launch.cuh"
#include "mha/kernels/cuda/ptx.cuh"

namespace mha {
namespace {

constexpr int kThreads = 128;
constexpr int kShortestRun = 4;

struct Params {
  mha_rotary_problem problem;
  int run;  // heads for each blockIdx.y, counting those of q and then those of k
};

template <mha_dtype kDtype>
__global__ void __launch_bounds__(kThreads) rotary_kernel(const Params params) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const mha_rotary_problem& p = params.problem;
  const int pairs = mha_rotary_pairs(&p);
  const int begin = blockIdx.y * params.run;
  const int end = begin + params.run;
  for (int64_t item = blockIdx.x * kThreads + threadIdx.x; item < int64_t{p.rows.rows} * pairs;
       item += gridDim.x * kThreads) {
    const mha_token_place place = mha_place_of_row(&p.rows, item / pairs, p.fault);
    const mha_rotary_pair pair = mha_rotary_pair_of(&p, place, item % pairs);
    mha_rotary_turn(&p, kDtype, &p.q, &pair, pair.q_scale, begin, mha_min32(end, p.q.heads));
    mha_rotary_turn(&p, kDtype, &p.k, &pair, 1.0F, mha_max32(begin - p.q.heads, 0),
                    mha_min32(end - p.q.heads, p.k.heads));
  }
}

}  // namespace
}  // namespace mha

mha_status mha_rotary_cuda(mha_context* ctx, const mha_rotary_problem* p) {
  using namespace mha;
  const int64_t items = int64_t{p->rows.rows} * mha_rotary_pairs(p);
  const int64_t heads = p->q.heads + p->k.heads;
  if (items == 0 || heads == 0) return MHA_OK;
  LaunchShape shape = striding_shape(items, kThreads);
  const int64_t runs = mha_ceil_div(16 * ctx->gpu.sm_count, shape.grid.x);
  const int run = mha_round_up(mha_ceil_div(heads, runs), kShortestRun);
  shape.grid.y = mha_ceil_div(heads, run);
  const auto kernel = p->dtype == MHA_F32   ? rotary_kernel<MHA_F32>
                      : p->dtype == MHA_F16 ? rotary_kernel<MHA_F16>
                                            : rotary_kernel<MHA_BF16>;
  return launch(ctx, kernel, shape, Params{*p, run});
}
