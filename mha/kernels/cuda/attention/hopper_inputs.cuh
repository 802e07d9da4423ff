// The parameters that forward and backward share: the problem, and its tensors as the copy engine
// sees them.
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_INPUTS_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_INPUTS_CUH_

#include "mha/kernels/cuda/attention/hopper_plan.h"

namespace mha::hopper {

// A tensor that tiles are loaded from.
struct Source {
  const CUtensorMap* map;
  int head_step, batch_step;  // multiply the coordinates: 0 where the tensor is broadcast

  template <typename View>
  __device__ __forceinline__ Source(const CUtensorMap& described, const View& view)
      : map(&described), head_step(view.head != 0), batch_step(view.batch != 0) {}
};

// Maps are aligned to their size, so they stand together: a launch pays for padding too.
struct Inputs {
  CUtensorMap q_map, k_map, v_map, bias_map;
  mha_attention_problem problem;

  __device__ __forceinline__ Source q() const { return {q_map, problem.q}; }
  __device__ __forceinline__ Source k() const { return {k_map, problem.k}; }
  __device__ __forceinline__ Source v() const { return {v_map, problem.v}; }
  __device__ __forceinline__ Source bias() const { return {bias_map, problem.bias}; }

  // Makes the maps of q, k and v, for tiles of so many queries and keys.
  mha_status describe(mha_context* ctx, int queries, int keys) {
    const mha_attention_problem& p = problem;
    MHA_TRY(mha_hopper_describe(ctx, p.dtype, &p.q, {p.dim, p.queries.rows, p.heads, p.batch},
                                queries, &q_map));
    MHA_TRY(mha_hopper_describe(ctx, p.dtype, &p.k, {p.dim, p.keys.rows, p.kv_heads, p.batch}, keys,
                                &k_map));
    return mha_hopper_describe(ctx, p.dtype, &p.v, {p.value_dim, p.keys.rows, p.kv_heads, p.batch},
                               keys, &v_map);
  }
};

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_INPUTS_CUH_
