// The instances of the Hopper kernels; a narrower head is padded with zeros as it is loaded. Tiles
// were tuned on an H200. They are spread over several files, to compile in parallel.
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_INSTANCES_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_INSTANCES_CUH_

#include "mha/kernels/cuda/attention/hopper_backward.cuh"
#include "mha/kernels/cuda/attention/hopper_backward_wide.cuh"
#include "mha/kernels/cuda/attention/hopper_forward.cuh"

namespace mha::hopper {

inline mha_status left_out(mha_context* ctx, int dim) {
  return mha_context_fail(ctx, MHA_UNSUPPORTED, "dim is %d, which this build leaves out", dim);
}

template <typename T, mha_hopper_variant kVariant>
mha_status forward(mha_context* ctx, const mha_attention_problem& p, mha_hopper_cut cut) {
  constexpr bool kBiased = kVariant == MHA_HOPPER_BIASED;
  constexpr int kKeys = kVariant == MHA_HOPPER_GENERAL ? 64 : 128;
  // A bias takes the room of some buffers for k and v.
  constexpr int kNarrow = kBiased ? 5 : 8, kWide = kBiased ? 4 : 5;
  const int dim = mha_max32(p.dim, p.value_dim);
  // Head size, variant, keys in a step, buffers for q, buffers for k and v.
  if (dim <= 64)
    return launch_forward<ForwardShape<T, 64, kVariant, kKeys, 2, kNarrow>>(ctx, p, cut);
  if constexpr (MHA_MAX_TUNED_HEAD_SIZE > 64 && kVariant <= MHA_HOPPER_DROPOUT) {
    if (dim <= 96) return launch_forward<ForwardShape<T, 96, kVariant, kKeys, 1, 5>>(ctx, p, cut);
  }
  if constexpr (MHA_MAX_TUNED_HEAD_SIZE > 64) {
    if (dim <= 128)
      return launch_forward<ForwardShape<T, 128, kVariant, kKeys, 1, kWide>>(ctx, p, cut);
  }
  if constexpr (MHA_MAX_TUNED_HEAD_SIZE > 128 && !kBiased) {
    if (dim <= 256) return launch_forward<ForwardShape<T, 256, kVariant, 64, 1, 4>>(ctx, p, cut);
  }
  return left_out(ctx, dim);
}

template <typename T, mha_hopper_variant kVariant>
mha_status backward(mha_context* ctx, const mha_attention_problem& p,
                    const mha_attention_gradients& g) {
  const int dim = mha_max32(p.dim, p.value_dim);
  if (dim <= 64) return launch_backward<BackwardShape<T, 64, kVariant>>(ctx, p, g);
  if constexpr (MHA_MAX_TUNED_HEAD_SIZE > 64 && kVariant <= MHA_HOPPER_DROPOUT) {
    if (dim <= 96) return launch_backward<BackwardShape<T, 96, kVariant>>(ctx, p, g);
  }
  if constexpr (MHA_MAX_TUNED_HEAD_SIZE > 64) {
    if (dim <= 128) return launch_backward<BackwardShape<T, 128, kVariant>>(ctx, p, g);
  }
  if constexpr (MHA_MAX_TUNED_HEAD_SIZE > 128 && kVariant != MHA_HOPPER_BIASED) {
    if (dim <= 256) return launch_wide_backward<WideShape<T, 256, kVariant>>(ctx, p, g);
  }
  return left_out(ctx, dim);
}

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_INSTANCES_CUH_
