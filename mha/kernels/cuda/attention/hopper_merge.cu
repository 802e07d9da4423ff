// Forward with too few tiles of queries to fill the GPU: each tile's keys are cut into parts, whose
// results go to scratch and are merged here.
#include "mha/kernels/attention_score.h"
#include "mha/kernels/cuda/attention/hopper_work.cuh"
#include "mha/kernels/cuda/launch.cuh"

namespace mha::hopper {
namespace {

constexpr int kThreads = 128;
constexpr int kLanes = 16;  // to a query

struct MergeParams {
  mha_attention_problem problem;
  mha_hopper_order order;
  mha_token_view outs;
  mha_row_view tops_and_sums;
  int parts;
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    merge_parts(const __grid_constant__ MergeParams params) {
  if constexpr (kHasWgmma) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const mha_attention_problem& p = params.problem;
    const Work work = find_work<false>(p, p.queries, params.order, blockIdx.x);
    const mha_sequence& s = work.sequence;
    const int query = work.first + static_cast<int>(threadIdx.x / kLanes);
    if (query >= s.queries) return;
    const auto chunks = [&](const mha_token_view& view, int part) {
      const int token = part * p.queries.rows + s.query_start + query;
      return reinterpret_cast<uint4*>(static_cast<T*>(view.data) +
                                      mha_token_index(&view, s.batch, token, work.head));
    };
    for (int chunk = lane_index() % kLanes; 8 * chunk < p.value_dim; chunk += kLanes) {
      float top = -INFINITY;
      float total = 0.0F;
      float sums[8] = {};
#pragma unroll 4
      for (int part = 0; part < params.parts; ++part) {
        const float2 own = *reinterpret_cast<const float2*>(
            mha_row_of(&params.tops_and_sums, &s, work.head, part * p.queries.rows + query));
        const uint4 loaded = chunks(params.outs, part)[chunk];
        const uint32_t pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
        const float old = top;
        top = fmaxf(top, own.x);
        const float base = top == -INFINITY ? 0.0F : top;
        const float shrink = fast_exp2((old - base) * kLog2E);
        const float weight = own.y * fast_exp2((own.x - base) * kLog2E);
        total = total * shrink + weight;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[2 * i] = sums[2 * i] * shrink + weight * unpack<T>(pairs[i]).x;
          sums[2 * i + 1] = sums[2 * i + 1] * shrink + weight * unpack<T>(pairs[i]).y;
        }
      }
      const mha_softmax_result result = mha_close_softmax(&p, work.head, 0.0F, top, total);
      const auto pair = [&](int i) {
        return pack<T>(sums[i] * result.factor, sums[i + 1] * result.factor);
      };
      chunks(p.out, 0)[chunk] = make_uint4(pair(0), pair(2), pair(4), pair(6));
      if (chunk == 0 && p.lse.data != nullptr)
        *mha_row_of(&p.lse, &s, work.head, query) = result.lse;
    }
  }
}

}  // namespace
}  // namespace mha::hopper

mha_status mha_hopper_take_parts(mha_context* ctx, int32_t parts, mha_attention_problem* p) {
  const bool packed = p->queries.offsets != nullptr;
  const int64_t rows = int64_t{parts} * p->queries.rows;
  const int64_t slice = rows * p->heads;
  const int64_t count = packed ? slice : slice * p->batch;
  void* outs = nullptr;
  void* pairs = nullptr;
  MHA_TRY(mha_scratch_take(ctx, count * p->value_dim * 2, &outs));
  MHA_TRY(mha_scratch_take(ctx, count * sizeof(float2), &pairs));
  p->out = {outs, packed ? 0 : slice * p->value_dim, p->value_dim, rows * p->value_dim, 1};
  p->lse = {static_cast<float*>(pairs), packed ? 0 : 2 * slice, 2 * rows, 2};
  // These two wait for the merge.
  p->sinks = {};
  p->keep_scale = 1.0F;
  return MHA_OK;
}

mha_status mha_hopper_merge_parts(mha_context* ctx, int32_t parts,
                                  const mha_attention_problem* partial,
                                  const mha_attention_problem* whole) {
  using namespace mha::hopper;
  const mha_hopper_order order =
      mha_hopper_plain_order(ctx, whole, &whole->queries, whole->heads, kThreads / kLanes);
  return mha::with_half_type(ctx, whole->dtype, [&](auto zero) {
    return mha::launch(ctx, merge_parts<decltype(zero)>, {order.tickets, kThreads, 0, true},
                       MergeParams{*whole, order, partial->out, partial->lse, parts});
  });
}
