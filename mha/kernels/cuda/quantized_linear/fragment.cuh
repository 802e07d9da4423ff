// From a packed word to a tensor-core operand, without a conversion instruction: a level placed in
// the low bits of a float whose last place is worth 1 is added to it, and subtracting that float
// and the zero point leaves level - zero_point exactly. Rows g and g + 8 of the operand (see mma)
// are features 2 * g and 2 * g + 1 of the tile.
#ifndef MHA_KERNELS_CUDA_QUANTIZED_LINEAR_FRAGMENT_CUH_
#define MHA_KERNELS_CUDA_QUANTIZED_LINEAR_FRAGMENT_CUH_

#include "mha/kernels/cuda/ptx.cuh"
#include "mha/kernels/quantized_linear.h"

namespace mha {

constexpr int kStepBytes = 4 * MHA_STEP_WORDS;      // the levels of one step of one tile
constexpr int kGroupBytes = 4 * MHA_TILE_FEATURES;  // the scales of one group of one tile

// One group of the two features that a lane holds.
template <typename T>
class Group {
 public:
  // `pairs` holds each feature's scale and zero point.
  __device__ __forceinline__ explicit Group(uint2 pairs) : pairs_(pairs) {
    offset_[0] = __hsub2(as_pair(kUnit | kSigns), twice(as_pair(pairs.x).y));
    offset_[1] = __hsub2(as_pair(kOddUnit | kSigns), twice(as_pair(pairs.y).y));
  }

  __device__ __forceinline__ float scale(int feature) const {
    return unpack<T>(feature == 0 ? pairs_.x : pairs_.y).x;
  }

  // level - zero_point
  __device__ __forceinline__ void centre(uint32_t word, uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t raised = kIsF16 && i % 2 == 1
                                  ? mask_and_fill(word >> 4 * (i - i % 2), 0x00F000F0, kOddUnit)
                                  : mask_and_fill(word >> 4 * i, 0x000F000F, kUnit);
      a[i] = bit_cast<uint32_t>(__hadd2(as_pair(raised), offset_[i % 2]));
    }
  }

  // (level - zero_point) * scale, rounded once
  __device__ __forceinline__ void expand(uint32_t word, uint32_t (&a)[4]) const {
    centre(word, a);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair scales = twice(as_pair(i % 2 == 0 ? pairs_.x : pairs_.y).x);
      a[i] = bit_cast<uint32_t>(__hmul2(as_pair(a[i]), scales));
    }
  }

 private:
  static constexpr bool kIsF16 = std::is_same_v<T, f16>;
  using Pair = std::conditional_t<kIsF16, __half2, __nv_bfloat162>;

  // Two of 1024 in f16, and of 128 in bf16. f16 has room to take the odd feature's level where it
  // lies, four bits up, in 64; that saves two shifts.
  static constexpr uint32_t kUnit = kIsF16 ? 0x64006400 : 0x43004300;
  static constexpr uint32_t kOddUnit = kIsF16 ? 0x54005400 : kUnit;
  static constexpr uint32_t kSigns = 0x80008000;

  static __device__ __forceinline__ Pair as_pair(uint32_t bits) { return bit_cast<Pair>(bits); }
  // Costs nothing: the arithmetic can take one half of a register for both.
  static __device__ __forceinline__ Pair twice(T value) { return {value, value}; }

  uint2 pairs_;
  Pair offset_[2];  // -(unit + zero_point)
};

__device__ __forceinline__ const char* levels_of(const mha_packed_weight& w, int tile) {
  return reinterpret_cast<const char*>(w.levels) + int64_t{tile} * w.steps * kStepBytes;
}

__device__ __forceinline__ const char* scales_of(const mha_packed_weight& w, int tile) {
  return static_cast<const char*>(w.scales) + int64_t{tile} * w.groups * kGroupBytes;
}

}  // namespace mha

#endif  // MHA_KERNELS_CUDA_QUANTIZED_LINEAR_FRAGMENT_CUH_
