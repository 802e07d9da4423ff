// The biased variant's steps, which work on the scores in place and so leave room for long tiles.
// The copy engine brings a 16-bit bias to shared memory a step ahead. A boolean mask comes as a
// bias of -inf (hopper_pack_bias.cu).
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_BIAS_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_BIAS_CUH_

#include "mha/kernels/cuda/attention/hopper_general.cuh"

namespace mha::hopper {

template <int kQueries, int kKeys>
struct BiasTile : Tile<kQueries, kKeys> {
  // One lane calls this. What lies beyond the bias arrives as zeros.
  __device__ __forceinline__ void fetch(Source source, int batch, int head, int query, int key,
                                        uint64_t* barrier) {
    mbarrier_arrive_and_expect(barrier, sizeof *this);
    this->load(source, batch, head, query, barrier, key);
  }

  // Turns a thread's products into scores. Its warp's 16 rows are the tile's queries from
  // 16 * slab on, or its keys if kTransposed. shifts(i) packs the bias shifts of score i and the
  // next. A shift is one of its row's biases, so the 16-bit difference is exact unless it is huge.
  template <typename T, bool kTransposed, int kCount, typename Shifts>
  __device__ __forceinline__ void add_to(float (&scores)[kCount], int slab, float scale,
                                         Shifts shifts) {
    for_each_pair<kTransposed, kCount>(slab, [&](int i, uint32_t pair) {
      const float2 bias = unpack<T>(subtract_pairs<T>(pair, shifts(i)));
      scores[i] = fmaf(scores[i], scale, bias.x);
      scores[i + 1] = fmaf(scores[i + 1], scale, bias.y);
    });
  }

  // A bias of -inf has to hide even a NaN. Looking for one costs a quarter of selecting each score.
  template <typename T, int kCount>
  __device__ __forceinline__ void hide_nans(float (&scores)[kCount]) {
    int top[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      top[half_of(i)] =
          __vimax3_s32(top[half_of(i)], __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    }
    // Arithmetic gives only positive NaNs.
    if (!__any_sync(kAllLanes, max(top[0], top[1]) > __float_as_int(INFINITY))) return;
    for_each_pair<false, kCount>(0, [&](int i, uint32_t pair) {
      if (unpack<T>(pair).x == -INFINITY) scores[i] = -INFINITY;
      if (unpack<T>(pair).y == -INFINITY) scores[i + 1] = -INFINITY;
    });
  }

 private:
  template <bool kTransposed, int kCount, typename Visit>
  __device__ __forceinline__ void for_each_pair(int slab, Visit visit) {
#pragma unroll
    for (int block = 0; block < kCount / 8; ++block) {
      uint32_t pairs[4];
      load_matrices<kTransposed>(
          pairs, kTransposed ? this->block(16 * block, slab) : this->block(16 * slab, block));
#pragma unroll
      for (int n = 0; n < 4; ++n)
        visit(8 * block + 2 * n, pairs[kTransposed ? n % 2 * 2 + n / 2 : n]);
    }
  }
};

template <int kCount>
__device__ __forceinline__ void scale_all(float (&scores)[kCount], float scale) {
#pragma unroll
  for (float& score : scores) score *= scale;
}

// As mha_alibi, but with one conversion of a distance for all the scores.
template <int kCount, bool kTransposed>
__device__ __forceinline__ void add_alibi(float (&scores)[kCount], const mha_attention_problem& p,
                                          const mha_sequence& s,
                                          const Fragment<kCount, kTransposed>& at) {
  const float slope = mha_alibi_slope(&p, at.batch, at.head);
  const int first = at.first_query - at.first_key;
  const auto distance = static_cast<float>(first + s.shift);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    scores[i] -= slope * fabsf(distance + static_cast<float>(at.query(i) - at.key(i) - first));
  }
}

// In place of a tile, in the variants that have none.
struct NoBias {};

template <typename S, int kQueries>
using BiasTileOf = std::conditional_t<S::kBiased, BiasTile<kQueries, S::kKeys>, NoBias>;

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_BIAS_CUH_
