// How the two decode kernels begin: each warp finds its rows and keys, as decode_plan.h divides
// them. Memory is idle until it has, so every instruction here counts in a short call.
#ifndef MHA_KERNELS_CUDA_ATTENTION_DECODE_SPLIT_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_DECODE_SPLIT_CUH_

#include "mha/kernels/cuda/attention/decode_plan.h"
#include "mha/kernels/cuda/attention/portable_scores.cuh"
#include "mha/kernels/cuda/launch.cuh"

namespace mha::portable {

__device__ __forceinline__ int divide(int n, mha_divider by) {
  return static_cast<int>(mha_quotient(n, by));
}

struct DecodeWork {
  mha_sequence sequence;
  int kv_head, group;
  mha_divider by_group;
  int first_row, rows;  // no rows: the block has nothing to do
  int splits;           // the blocks that share the item
  mha_interval keys;    // the item's
  // The warp's steps start at first_key and every `stride` keys after it. Both are multiples of the
  // step, so the first step may start below keys.begin.
  int first_key, stride;
  int memory_offset;

  // The warp's own shared memory, at the start of which its result goes.
  __device__ __forceinline__ unsigned char* memory() const {
    return shared_memory() + memory_offset;
  }
  __device__ __forceinline__ int head(int row) const {
    return kv_head * group + (first_row + row - query(row) * group);
  }
  // For a row beyond `rows`, this and the head mean nothing.
  __device__ __forceinline__ int query(int row) const {
    return row < rows ? divide(first_row + row, by_group) : sequence.queries;
  }
};

// The blocks among which an item with so many keys is split.
__device__ __forceinline__ int count_splits(const mha_decode_plan& plan, int keys) {
  const int last = mha_max32(keys - 1, 0);
  const int times = divide(last / MHA_DECODE_LONG_SPLIT, plan.by_splits) + 1;
  return mha_min32(plan.splits * mha_min32(times, plan.extra), (last >> plan.min_keys_log2) + 1);
}

// kStep is the number of keys that a warp takes at a time.
template <int kStep>
__device__ __forceinline__ DecodeWork find_decode_work(const mha_decode_params& params,
                                                       const mha_attention_problem& p) {
  const mha_decode_plan& plan = params.plan;
  const int item = static_cast<int>(params.first_item + blockIdx.y);
  const int pair = divide(item, plan.by_row_tiles);
  const int batch = divide(pair, plan.by_kv_heads);
  const int warp = warp_index();
  DecodeWork work = {};
  work.memory_offset = warp * plan.warp_bytes;
  work.kv_head = pair - batch * p.kv_heads;
  work.group = plan.group;
  work.by_group = plan.by_group;
  work.first_row = (item - pair * plan.row_tiles) * plan.tile_rows;
  wait_for_previous_kernel();
  let_next_kernel_start();
  work.sequence = mha_sequence_of(&p, batch);
  if (work.sequence.queries > MHA_DECODE_MAX_QUERIES) return work;
  work.rows = mha_min32(work.sequence.queries * work.group - work.first_row, plan.tile_rows);
  if (work.rows <= 0) return work;

  const int end = mha_max32(mha_key_band(&p, &work.sequence, work.query(work.rows - 1)).end, 0);
  const int begin = mha_min32(mha_key_band(&p, &work.sequence, work.query(0)).begin, end);
  const int start = begin & -kStep;
  const int split = static_cast<int>(blockIdx.x);
  work.keys = {begin, end};
  work.splits = count_splits(plan, end - start);
  work.first_key = start + (split * plan.warps + warp) * kStep;
  work.stride = work.splits * plan.warps * kStep;
  if (split >= work.splits) work.rows = 0;
  // Shows that this block has started, for finish_decode.
  if (plan.clustered && work.rows > 0 && work.splits > 1) cluster_arrive<false>();
  return work;
}

inline mha_status launch_decode(mha_context* ctx, void (*kernel)(mha_decode_params),
                                const mha_decode_params& params) {
  const mha_decode_plan& plan = params.plan;
  const int64_t items = mha_min(plan.items_per_launch, plan.items - params.first_item);
  const dim3 grid(plan.splits * plan.extra, static_cast<unsigned>(items));
  return launch(ctx, kernel,
                {grid, plan.warps * 32, plan.shared_bytes, true, plan.clustered ? plan.splits : 1},
                params);
}

}  // namespace mha::portable

#endif  // MHA_KERNELS_CUDA_ATTENTION_DECODE_SPLIT_CUH_
