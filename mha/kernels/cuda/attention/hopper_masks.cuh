// The masks of attention_mask.h, applied to a thread's part of a tile of scores.
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_MASKS_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_MASKS_CUH_

#include "mha/kernels/attention_score.h"
#include "mha/kernels/cuda/attention/hopper_tile.cuh"

namespace mha::hopper {

// A thread holds up to 32 columns in each of two rows; a word for each row says which are visible.
struct Visible {
  uint32_t upper, lower;

  static __device__ constexpr uint32_t bit_of(int i) { return 1U << (i / 4 * 2 + i % 2); }

  __device__ __forceinline__ bool operator[](int i) const {
    return ((half_of(i) == 0 ? upper : lower) & bit_of(i)) != 0;
  }
  template <int kCount>
  __device__ __forceinline__ bool all() const {
    return ~(upper & lower) << (32 - kCount / 2) == 0;
  }
};

// The thread's columns that come before `end`, which counts from the start of the tile.
__device__ __forceinline__ uint32_t columns_before(int end) {
  const int mine = min(max(end - lane_index() % 4 * 2, 0), 128);
  const int count = mine / 8 * 2 + min(mine % 8, 2);
  return count >= 32 ? ~0U : (1U << count) - 1;
}

__device__ __forceinline__ uint32_t columns_within(mha_interval interval, int first_column) {
  return columns_before(max(interval.end, 0) - first_column) &
         ~columns_before(interval.begin - first_column);
}

// The thread's columns that key_mask shows, from a key that is a multiple of 32.
template <int kKeys>
__device__ __forceinline__ uint32_t columns_shown(const mha_attention_problem& p, int batch,
                                                  int first_key) {
  const uint32_t* words = p.key_bits + int64_t{batch} * p.key_words;
  uint32_t shown = 0;
#pragma unroll
  for (int i = 0; i < kKeys / 32; ++i) {
    const uint32_t word = words[min(first_key / 32 + i, p.key_words - 1)];
    // The product gathers two bits from each byte into the top one.
    shown |= (word >> (lane_index() % 4 * 2) & 0x03030303U) * 0x01041040U >> 24 << (8 * i);
  }
  return shown;
}

// For a warp whose 16 rows are the queries from `query` on.
template <int kKeys>
__device__ __forceinline__ Visible visible_keys(const mha_attention_problem& p,
                                                const mha_sequence& s, int query, int first_key) {
  const uint32_t shown = s.has_holes ? columns_shown<kKeys>(p, s.batch, first_key) : ~0U;
  const auto columns = [&](int row) {
    return row < s.queries ? shown & columns_within(mha_key_band(&p, &s, row), first_key) : 0;
  };
  return {columns(query + lane_index() / 4), columns(query + lane_index() / 4 + 8)};
}

// For a warp whose 16 rows are the keys from `key` on.
__device__ __forceinline__ Visible visible_queries(const mha_attention_problem& p,
                                                   const mha_sequence& s, int key,
                                                   int first_query) {
  const auto columns = [&](int row) {
    return mha_key_is_padding(&p, &s, row)
               ? 0
               : columns_within(mha_query_band(&p, &s, {row, row + 1}), first_query);
  };
  return {columns(key + lane_index() / 4), columns(key + lane_index() / 4 + 8)};
}

template <int kCount>
__device__ __forceinline__ void hide(float (&scores)[kCount], Visible visible) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) scores[i] = visible[i] ? scores[i] : -INFINITY;
}

// The steps that start in this range are wholly visible to `count` queries.
template <int kKeys>
__device__ __forceinline__ mha_interval clear_steps(const mha_attention_problem& p,
                                                    const mha_sequence& s, int query, int count) {
  return {uniform(mha_key_band(&p, &s, query + count - 1).begin),
          uniform(s.has_holes ? 0 : max(mha_key_band(&p, &s, query).end, 0) - kKeys + 1)};
}

__device__ __forceinline__ bool contains(mha_interval range, int token) {
  return token >= range.begin && token < range.end;
}

// Whether some rows of the tensors are padding, which may hold NaN.
__device__ __forceinline__ bool has_padded_queries(const mha_attention_problem& p) {
  return p.queries.lengths != nullptr || p.queries.offsets != nullptr;
}
__device__ __forceinline__ bool has_padded_keys(const mha_attention_problem& p) {
  return p.keys.lengths != nullptr || p.keys.offsets != nullptr || p.key_ranges != nullptr;
}

// A weight of 0 does not cancel a NaN, so padding is cleared in shared memory. A warpgroup clears
// all of it in the tiles that it reads, which spares the warpgroups from waiting for each other.
template <int kRows, int kDim, typename... More>
__device__ __forceinline__ void clear_padded_keys(const mha_attention_problem& p,
                                                  const mha_sequence& s, int first_key,
                                                  Tile<kRows, kDim>& tile, More&... more) {
  if (!has_padded_keys(p) ||
      (!s.has_holes && first_key >= s.visible.begin && first_key + kRows <= s.visible.end)) {
    return;
  }
  const int row = static_cast<int>(threadIdx.x % kGroupThreads);
  clear_rows_if(row < kRows && mha_key_is_padding(&p, &s, first_key + row), row, tile, more...);
}

template <int kRows, int kDim, typename... More>
__device__ __forceinline__ void clear_padded_queries(const mha_attention_problem& p,
                                                     const mha_sequence& s, int first_query,
                                                     Tile<kRows, kDim>& tile, More&... more) {
  if (!has_padded_queries(p) || first_query + kRows <= s.queries) return;
  const int row = static_cast<int>(threadIdx.x % kGroupThreads);
  clear_rows_if(row < kRows && first_query + row >= s.queries, row, tile, more...);
}

// What the variants have in common.
template <typename Element, mha_hopper_variant kVariant>
struct Variant {
  using T = Element;
  static constexpr bool kGeneral = kVariant == MHA_HOPPER_GENERAL;
  static constexpr bool kBiased = kVariant == MHA_HOPPER_BIASED;
  static constexpr bool kMayDrop = kVariant != MHA_HOPPER_PLAIN;

  static __device__ __forceinline__ bool drops(const mha_attention_problem& p) {
    return kGeneral || kBiased ? mha_has_dropout(&p) : kMayDrop;
  }
};

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_MASKS_CUH_
