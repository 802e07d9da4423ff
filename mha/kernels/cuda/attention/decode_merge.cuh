// How the two decode kernels end: they merge the results of warps, and then those of blocks.
#ifndef MHA_KERNELS_CUDA_ATTENTION_DECODE_MERGE_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_DECODE_MERGE_CUH_

#include "mha/kernels/cuda/attention/decode_split.cuh"

namespace mha::portable {

// Four columns of one row's result over some of its keys.
struct Part {
  float4 out = {0.0F, 0.0F, 0.0F, 0.0F};
  float max = -INFINITY;
  float sum = 0.0F;
};

// Merges `count` parts that lie `stride` floats apart, in order, loading several at a time.
__device__ __forceinline__ Part merge_parts(const float* first, int stride, int count,
                                            int part_floats, int column) {
  constexpr int kBatch = 8;
  // Pinned, so that each address is one multiply-add away.
  const auto* outs = reinterpret_cast<const char*>(first + column);
  const auto* sums = reinterpret_cast<const char*>(first + part_floats - 4);
  pin(outs);
  pin(sums);
  Part total;
#pragma unroll 1
  for (int done = 0; done < count; done += kBatch) {
    float4 out[kBatch];
    float2 softmax[kBatch];
    float top = total.max;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t offset = mha_min32(done + i, count - 1) * stride * 4;
      out[i] = *reinterpret_cast<const float4*>(outs + offset);
      softmax[i] = *reinterpret_cast<const float2*>(sums + offset);
      top = fmaxf(top, softmax[i].x);
    }
    const float base = top == -INFINITY ? 0.0F : top;
    const float shrink = fast_exp2((total.max - base) * kLog2E);
    const float4 old = total.out;
    total = {
        {old.x * shrink, old.y * shrink, old.z * shrink, old.w * shrink}, top, total.sum * shrink};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = done + i < count ? fast_exp2((softmax[i].x - base) * kLog2E) : 0.0F;
      total.out.x += weight * out[i].x;
      total.out.y += weight * out[i].y;
      total.out.z += weight * out[i].z;
      total.out.w += weight * out[i].w;
      total.sum += weight * softmax[i].y;
    }
  }
  return total;
}

// T is the dtype if out's rows are dense and aligned, and otherwise void.
template <typename T>
__device__ __forceinline__ void write_output(const mha_attention_problem& p, const DecodeWork& work,
                                             int row, int column, const Part& part) {
  const mha_sequence& s = work.sequence;
  const int head = work.head(row);
  const int query = work.query(row);
  const mha_softmax_result result =
      mha_close_softmax(&p, head, mha_bias_shift(&p, &s, head, query), part.max, part.sum);
  if (column == 0 && p.lse.data != nullptr) *mha_row_of(&p.lse, &s, head, query) = result.lse;
  const int64_t first = mha_token_index(&p.out, s.batch, s.query_start + query, head);
  // A row that sees no key is 0 whatever the other rows' values hold.
  const auto value = [&](float sum) { return part.sum == 0 ? 0.0F : sum * result.factor; };
  const float values[4] = {value(part.out.x), value(part.out.y), value(part.out.z),
                           value(part.out.w)};
  if constexpr (std::is_void_v<T>) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < p.value_dim)
        mha_store(p.out.data, p.dtype, first + (column + i) * p.out.dim, values[i]);
    }
  } else {
    *reinterpret_cast<uint2*>(static_cast<T*>(p.out.data) + first + column) =
        make_uint2(pack<T>(values[0], values[1]), pack<T>(values[2], values[3]));
  }
}

// Where the blocks of an item leave their parts. A cluster keeps them in its first block, behind
// the warps' memory, which saves three trips to L2.
__device__ __forceinline__ float* parts_of_item(const mha_decode_params& params) {
  const mha_decode_plan& plan = params.plan;
  if (!plan.clustered)
    return params.parts + int64_t{blockIdx.y} * gridDim.x * (plan.tile_rows * plan.part_floats);
  cluster_wait();
  return in_first_block(shared_memory<float>() + plan.warps * plan.warp_bytes / 4);
}

// Called once the block has left its parts. True in the one block that is to merge them all.
__device__ __forceinline__ bool meet_other_splits(const mha_decode_params& params, int splits) {
  if (params.plan.clustered) {
    __syncwarp();
    cluster_arrive();
    if (blockIdx.x == 0) cluster_wait();
    return blockIdx.x == 0;
  }
  // The barriers extend thread 0's release and acquire to the whole block.
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && arrive_last(params.arrivals + blockIdx.y, splits)) !=
         0;
}

// Called by the whole block once each warp has left its result in shared memory. It merges the
// warps, and then the blocks, with the same code: that has been fetched by the second time.
template <typename T>
__device__ __forceinline__ void finish_decode(const mha_decode_params& params,
                                              const mha_attention_problem& p,
                                              const DecodeWork& work) {
  const mha_decode_plan& plan = params.plan;
  const int split_floats = plan.tile_rows * plan.part_floats;
  const float* source = shared_memory<float>();
  int stride = plan.warp_bytes / 4;
  int count = plan.warps;
  float* target = work.splits > 1 ? parts_of_item(params) : nullptr;
  __syncthreads();
#pragma unroll 1
  while (true) {
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < work.rows * plan.quads; i += plan.warps * 32) {
      const int row = divide(i, plan.by_quads);
      const int column = (i - row * plan.quads) * 4;
      const Part part =
          merge_parts(source + row * plan.part_floats, stride, count, plan.part_floats, column);
      if (target == nullptr) {
        write_output<T>(p, work, row, column, part);
        continue;
      }
      float* own = target + blockIdx.x * split_floats + row * plan.part_floats;
      *reinterpret_cast<float4*>(own + column) = part.out;
      if (column == 0)
        *reinterpret_cast<float2*>(own + plan.part_floats - 4) = make_float2(part.max, part.sum);
    }
    if (target == nullptr || !meet_other_splits(params, work.splits)) return;
    source = target;
    target = nullptr;
    stride = split_floats;
    count = work.splits;
  }
}

}  // namespace mha::portable

#endif  // MHA_KERNELS_CUDA_ATTENTION_DECODE_MERGE_CUH_
