// How a warp's sums become out, straight from its registers: bias, gating, residual and the store.
#ifndef MHA_KERNELS_CUDA_QUANTIZED_LINEAR_OUTPUT_CUH_
#define MHA_KERNELS_CUDA_QUANTIZED_LINEAR_OUTPUT_CUH_

#include "mha/kernels/cuda/quantized_linear/piece.cuh"

namespace mha::quantized {

// Where in a strip the two features lie that a lane of one of kTiles warps finishes. When gated,
// the low half of a warp has eight gates and the high half what they multiply.
template <int kTiles>
struct LanePlace {
  __device__ __forceinline__ LanePlace(bool gated, int warp)
      : slot(gated ? warp / 2 + threadIdx.x % 32 / 16 * (kTiles / 2) : warp),
        lane_in_tile(gated ? warp % 2 * 16 + threadIdx.x % 16 : threadIdx.x % 32) {}

  __device__ __forceinline__ int column(bool gated, const Piece& piece) const {
    const int tile =
        gated ? piece.strip * (kTiles / 2) + slot % (kTiles / 2) : piece.strip * kTiles + slot;
    return MHA_TILE_FEATURES * tile + lane_in_tile / 4 * 2;
  }

  int slot, lane_in_tile;
};

// A lane's two columns of out. Of sums laid out as mma's, it has rows 2 * (lane % 4) and the next
// of every eight; when gated, it trades with its partner and finishes one of the two.
template <typename T>
class ColumnPair {
 public:
  __device__ __forceinline__ ColumnPair(const QuantizedJob& job, const Piece& piece, int column)
      : p_(job.product),
        is_vector_(job.stores_pairs),
        is_up_(p_.gated && threadIdx.x % 32 >= 16),
        first_row_(piece.first_row),
        block_rows_(job.schedule.block_rows),
        column_(column) {
    if (p_.bias.data == nullptr || column >= p_.columns) return;
    const int feature = column + (is_up_ ? p_.columns : 0);
    bias_.x = mha_quantized_bias(&p_, feature);
    if (column + 1 < p_.columns) bias_.y = mha_quantized_bias(&p_, feature + 1);
  }

  // A loop over slices keeps the code short: each is first moved to the same registers.
  template <int kCount>
  __device__ __forceinline__ void store(const float (&sums)[kCount]) const {
    constexpr int kSlice = kCount < 16 ? kCount : 16;  // NOLINT(bugprone-branch-clone)
    const int end = mha_min32(first_row_ + block_rows_, p_.rows);
#pragma unroll 1
    for (int at = 0; at < kCount && first_row_ + 2 * at < end; at += kSlice) {
      float2 y[kSlice / 2];
      take_slice<0>(sums, at, y);
      if (p_.gated) gate(y);
      const int row = first_row_ + 2 * at + 2 * (threadIdx.x % 4) + is_up_;
      is_vector_ ? store_slice<true>(row, end, y) : store_slice<false>(row, end, y);
    }
  }

 private:
  // The fast forms are far more exact than a 16-bit result.
  static __device__ __forceinline__ float silu(float x) {
    return x * fast_reciprocal(1.0F + fast_exp2(-kLog2E * x));
  }

  template <int kAt, int kCount, int kPairs>
  __device__ __forceinline__ void take_slice(const float (&sums)[kCount], int at,
                                             float2 (&y)[kPairs]) const {
    if constexpr (kAt + 2 * kPairs < kCount) {
      if (at != kAt) return take_slice<kAt + 2 * kPairs>(sums, at, y);
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int from = (kAt + 2 * i - i % 2) % kCount;  // the last slice may overhang the block
      y[i] = make_float2(sums[from] + bias_.x, sums[from + 2] + bias_.y);
      pin(y[i].x);  // or the compiler indexes the sums, in local memory
      pin(y[i].y);
    }
  }

  template <int kPairs>
  __device__ __forceinline__ void gate(float2 (&y)[kPairs]) const {
    const auto trade = [&](float even, float odd) {
      const float other = __shfl_xor_sync(kAllLanes, is_up_ ? even : odd, 16);
      return silu(is_up_ ? other : even) * (is_up_ ? odd : other);
    };
#pragma unroll
    for (int i = 0; i < kPairs; i += 2) {
      y[i] = make_float2(trade(y[i].x, y[i + 1].x), trade(y[i].y, y[i + 1].y));
    }
  }

  // residual may be out, so all its loads are written before the first store.
  template <bool kVector, int kPairs>
  __device__ __forceinline__ void store_slice(int row, int end, float2 (&y)[kPairs]) const {
    const int rows = column_ < p_.columns ? end - row : 0;
    const bool has_second = column_ + 1 < p_.columns;
    const auto for_each_row = [&](const mha_tensor& t, auto visit) {
      const int64_t step = kVector ? 1 : t.stride[1];
      T* first = static_cast<T*>(t.data) + row * t.stride[0] + column_ * step;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const int down = 8 * (i / 2) + i % 2;
        visit(down < (i % 2 == 1 && p_.gated ? 0 : rows), y[i], first + down * t.stride[0], step);
      }
    };
    if (p_.residual.data != nullptr) {
      for_each_row(p_.residual, [&](bool exists, float2& sum, const T* at, int64_t step) {
        float2 term;
        if constexpr (kVector) {
          term = unpack<T>(exists ? *reinterpret_cast<const uint32_t*>(at) : 0);
        } else {
          term.x = exists ? to_float(at[0]) : 0;
          term.y = exists && has_second ? to_float(at[step]) : 0;
        }
        sum = make_float2(sum.x + term.x, sum.y + term.y);
      });
    }
    for_each_row(p_.out, [&](bool exists, float2 sum, T* at, int64_t step) {
      if constexpr (kVector) {
        const uint32_t pair = pack<T>(sum.x, sum.y);
        if (exists) *reinterpret_cast<uint32_t*>(at) = pair;
      } else {
        if (exists) at[0] = from_float<T>(sum.x);
        if (exists && has_second) at[step] = from_float<T>(sum.y);
      }
    });
  }

  const mha_quantized_product& p_;
  bool is_vector_, is_up_;
  int first_row_, block_rows_, column_;
  float2 bias_ = {};
};

}  // namespace mha::quantized

#endif  // MHA_KERNELS_CUDA_QUANTIZED_LINEAR_OUTPUT_CUH_
