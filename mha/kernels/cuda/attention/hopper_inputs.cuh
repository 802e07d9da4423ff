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

// A launch pays for every byte, and maps are aligned to their size. So they stand together, and the
// constructor lets a derived struct put its members in the padding at the end.
struct Inputs {
  CUtensorMap q_map, k_map, v_map;
  mha_attention_problem problem;

  explicit Inputs(const mha_attention_problem& p) : problem(p) {}

  __device__ __forceinline__ Source q() const { return {q_map, problem.q}; }
  __device__ __forceinline__ Source k() const { return {k_map, problem.k}; }
  __device__ __forceinline__ Source v() const { return {v_map, problem.v}; }
};

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_INPUTS_CUH_
