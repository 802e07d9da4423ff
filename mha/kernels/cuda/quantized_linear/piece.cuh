// How the kernel for many rows divides a product into pieces, and how a warp's sums become out.
//
// An item is a strip of features for a block of rows. Blocks take the items in waves, and may split
// the inputs of those in the last wave, so as to fill it. A piece is a whole item or one split.
// Warps finish a piece on their own, straight from their registers, while the next one is loaded.
#ifndef MHA_KERNELS_CUDA_QUANTIZED_LINEAR_PIECE_CUH_
#define MHA_KERNELS_CUDA_QUANTIZED_LINEAR_PIECE_CUH_

#include "mha/kernels/cuda/quantized_linear/fragment.cuh"
#include "mha/kernels/cuda/quantized_linear/plan.h"

namespace mha {

struct Schedule {
  unsigned row_blocks;
  unsigned whole_items, split_items, splits;
  unsigned pieces;
  unsigned split_chunks, longer_splits;  // the first few splits take one more chunk
  float4* partial_sums;                  // [split_items, warps, splits, block rows / 8, 32]
  uint32_t* arrivals;                    // [split_items, warps]
};

// Neighbours take the row blocks of one strip, so that they share its weights in L2.
struct Piece {
  __device__ __forceinline__ Piece(const Schedule& s, unsigned index)
      : chunks(s.split_chunks * s.splits + s.longer_splits) {
    if (index >= s.whole_items) {
      split = (index - s.whole_items) / s.split_items;
      index -= split * s.split_items;
      split_item = index - s.whole_items;
      first_chunk = split * s.split_chunks + mha_min32(split, s.longer_splits);
      chunks = s.split_chunks + (split < s.longer_splits);
    }
    strip = index / s.row_blocks;
    row_block = index - strip * s.row_blocks;
  }

  int strip, row_block;
  int first_chunk = 0, chunks;
  int split_item = -1;
  unsigned split = 0;
};

// Where in the strip a lane's two features lie. When gated, the low half of a warp has eight gates
// and the high half what they multiply.
template <int kTiles>
struct LanePlace {
  __device__ __forceinline__ LanePlace(bool gated, int warp) {
    const int lane = threadIdx.x % 32;
    slot = gated ? warp / 2 + lane / 16 * (kTiles / 2) : warp;
    lane_in_tile = gated ? warp % 2 * 16 + lane % 16 : lane;
    column = MHA_TILE_FEATURES * (warp >> gated) + lane_in_tile / 4 * 2;
  }

  int slot, lane_in_tile, column;
};

// The splits of an item meet in the scratch. True in the last of a tile's warps to arrive, which
// then holds the sum of all, added in the order of the splits.
template <int kTiles, int kCount>
__device__ __forceinline__ bool merge_splits(const Schedule& s, const Piece& piece, int warp,
                                             float (&sums)[kCount]) {
  constexpr int kQuads = kCount / 4;
  const int lane = threadIdx.x % 32;
  const int meeting = piece.split_item * kTiles + warp;
  float4* partial = s.partial_sums + meeting * s.splits * kQuads * 32 + lane;
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    partial[(piece.split * kQuads + i) * 32] =
        make_float4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
  }
  __syncwarp();
  if (!__any_sync(kAllLanes, lane == 0 && arrive_last(&s.arrivals[meeting], s.splits))) {
    return false;
  }
  __syncwarp();
  // The first two terms commute, so either may stay where it is.
  const bool stays = piece.split < 2;
#pragma unroll
  for (float& sum : sums) sum = stays ? sum : 0.0F;
  constexpr int kAtOnce = kQuads > 4 ? 1 : 2;  // splits in one trip to L2
#pragma unroll 1
  for (unsigned first = 0; first < s.splits; first += kAtOnce) {
    if (kAtOnce == 1 && stays && first == piece.split) continue;
#pragma unroll
    for (int n = 0; n < kAtOnce * kQuads; ++n) {
      const unsigned split = first + n / kQuads;
      const bool wanted = kAtOnce == 1 || (split < s.splits && !(stays && split == piece.split));
      const float4 term = wanted ? __ldcg(&partial[(first * kQuads + n) * 32]) : float4{};
      float* sum = &sums[4 * (n % kQuads)];
      sum[0] += term.x;
      sum[1] += term.y;
      sum[2] += term.z;
      sum[3] += term.w;
    }
  }
  return true;
}

// A lane's two columns of out. Of sums laid out as wgmma's, it has rows 2 * (lane % 4) and the next
// of every eight; when gated, it trades with its partner and finishes one of the two.
template <typename T>
class ColumnPair {
 public:
  __device__ __forceinline__ ColumnPair(const mha_quantized_product& p, bool is_vector, int column)
      : p_(p), is_vector_(is_vector), is_up_(p.gated && threadIdx.x % 32 >= 16), column_(column) {
    if (p.bias.data == nullptr || column >= p.columns) return;
    const int feature = column + (is_up_ ? p.columns : 0);
    bias_.x = mha_quantized_bias(&p, feature);
    if (column + 1 < p.columns) bias_.y = mha_quantized_bias(&p, feature + 1);
  }

  // A loop over slices keeps the code short: each is first moved to the same registers.
  template <int kCount>
  __device__ __forceinline__ void store(int first_row, const float (&sums)[kCount]) const {
    constexpr int kSlice = 16;
#pragma unroll 1
    for (int at = 0; at < kCount && first_row + 2 * at < p_.rows; at += kSlice) {
      float2 y[kSlice / 2];
      take_slice<0>(sums, at, y);
      if (p_.gated) gate(y);
      const int row = first_row + 2 * at + 2 * (threadIdx.x % 4) + is_up_;
      is_vector_ ? store_slice<true>(row, y) : store_slice<false>(row, y);
    }
  }

 private:
  template <int kAt, int kCount, int kPairs>
  __device__ __forceinline__ void take_slice(const float (&sums)[kCount], int at,
                                             float2 (&y)[kPairs]) const {
    if constexpr (kAt + 2 * kPairs < kCount) {
      if (at != kAt) return take_slice<kAt + 2 * kPairs>(sums, at, y);
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      y[i] =
          make_float2(sums[kAt + 2 * i - i % 2] + bias_.x, sums[kAt + 2 * i - i % 2 + 2] + bias_.y);
      pin(y[i].x);  // or the compiler indexes the sums, in local memory
      pin(y[i].y);
    }
  }

  template <int kPairs>
  __device__ __forceinline__ void gate(float2 (&y)[kPairs]) const {
    const auto trade = [&](float even, float odd) {
      const float other = __shfl_xor_sync(kAllLanes, is_up_ ? even : odd, 16);
      return fast_silu(is_up_ ? other : even) * (is_up_ ? odd : other);
    };
#pragma unroll
    for (int i = 0; i < kPairs; i += 2) {
      y[i] = make_float2(trade(y[i].x, y[i + 1].x), trade(y[i].y, y[i + 1].y));
    }
  }

  // residual may be out, so all its loads are written before the first store.
  template <bool kVector, int kPairs>
  __device__ __forceinline__ void store_slice(int row, float2 (&y)[kPairs]) const {
    const int rows = column_ < p_.columns ? p_.rows - row : 0;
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
  int column_;
  float2 bias_ = {};
};

}  // namespace mha

#endif  // MHA_KERNELS_CUDA_QUANTIZED_LINEAR_PIECE_CUH_
