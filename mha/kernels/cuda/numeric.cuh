// The three floating-point types on the GPU, and reductions over a warp. No half operator or
// implicit conversion is used, since a user's build may have turned them off.
#ifndef MHA_KERNELS_CUDA_NUMERIC_CUH_
#define MHA_KERNELS_CUDA_NUMERIC_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "mha/kernels/cuda/architecture.h"
#include "mha/private/context.h"
#include "mha/tensor.h"

namespace mha {

using f16 = __half;
using bf16 = __nv_bfloat16;

constexpr unsigned kAllLanes = 0xFFFFFFFFU;
constexpr float kLog2E = 1.44269504088896340736F;
constexpr float kLn2 = 0.69314718055994530942F;

template <typename To, typename From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

__device__ __forceinline__ float to_float(float x) { return x; }
__device__ __forceinline__ float to_float(f16 x) { return __half2float(x); }
__device__ __forceinline__ float to_float(bf16 x) { return __bfloat162float(x); }

template <typename T>
__device__ __forceinline__ T from_float(float x) {
  if constexpr (std::is_same_v<T, f16>) {
    return __float2half_rn(x);
  } else if constexpr (std::is_same_v<T, bf16>) {
    return __float2bfloat16_rn(x);
  } else {
    return x;
  }
}

// Two 16-bit values in one register, `low` first in memory.
template <typename T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, f16>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <typename T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, f16>) {
    return __half22float2(bit_cast<__half2>(pair));
  } else {
    return make_float2(bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xFFFF0000U));
  }
}

// Over every kSpacing-th lane of each aligned group of kLanes; all of them get the result. The
// whole warp takes part.
template <int kLanes = 32, int kSpacing = 1>
__device__ __forceinline__ float warp_sum(float x) {
#pragma unroll
  for (int step = kLanes / 2; step >= kSpacing; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

template <int kLanes = 32, int kSpacing = 1>
__device__ __forceinline__ float warp_max(float x) {
#pragma unroll
  for (int step = kLanes / 2; step >= kSpacing; step /= 2)
    x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

// Calls run(T()) for the C++ type T of a dtype:
//   return with_float_type(ctx, dtype, [&](auto zero) { using T = decltype(zero); ... });
template <typename Run>
mha_status with_half_type(mha_context* ctx, mha_dtype dtype, [[maybe_unused]] Run run) {
#ifndef MHA_WITHOUT_F16
  if (dtype == MHA_F16) return run(f16());
#endif
#ifndef MHA_WITHOUT_BF16
  if (dtype == MHA_BF16) return run(bf16());
#endif
  return mha_context_fail(ctx, MHA_UNSUPPORTED, "dtype is %s, which this build leaves out on CUDA",
                          mha_dtype_name(dtype));
}

template <typename Run>
mha_status with_float_type(mha_context* ctx, mha_dtype dtype, Run run) {
  return dtype == MHA_F32 ? run(0.0F) : with_half_type(ctx, dtype, run);
}

}  // namespace mha

#endif  // MHA_KERNELS_CUDA_NUMERIC_CUH_
