// The steps of mha_score (attention_score.h), each applied to a whole accumulator. A feature that
// is not in use then costs one uniform branch, and the loads of one that is are all in flight
// together.
#ifndef MHA_KERNELS_CUDA_ATTENTION_PORTABLE_SCORES_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_PORTABLE_SCORES_CUH_

#include "mha/kernels/attention_score.h"
#include "mha/kernels/cuda/attention/portable_tile.cuh"

namespace mha::portable {

// A warp's scores, with queries down the rows or, if kTransposed, across the columns. A thread
// holds query number i, which is query(i) from the warp's first, against key number j.
template <int kM, int kN, bool kTransposed = false>
struct Scores : Accumulator<kM, kN> {
  using Base = Accumulator<kM, kN>;
  static constexpr int kQueries = kTransposed ? Base::kColumns : Base::kRows;
  static constexpr int kKeys = kTransposed ? Base::kRows : Base::kColumns;

  __device__ __forceinline__ float& operator()(int i, int j) {
    return kTransposed ? this->at(j, i) : this->at(i, j);
  }
  static __device__ __forceinline__ int query(int i) {
    return kTransposed ? Base::column(i) : Base::row(i);
  }
  static __device__ __forceinline__ int key(int j) {
    return kTransposed ? Base::row(j) : Base::column(j);
  }

  // Over the lanes that share a query.
  static __device__ __forceinline__ float max_over_keys(float x) {
    return kTransposed ? warp_max<32, 4>(x) : warp_max<4>(x);
  }
  static __device__ __forceinline__ float sum_over_keys(float x) {
    return kTransposed ? warp_sum<32, 4>(x) : warp_sum<4>(x);
  }

  // Calls visit(score, i, j) for each score that the thread holds.
  template <typename Visit>
  __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
#pragma unroll
      for (int j = 0; j < kKeys; ++j) visit((*this)(i, j), i, j);
    }
  }
};

// A query beyond the sequence's length sees no key.
__device__ __forceinline__ mha_score_row score_row(const mha_attention_problem& p,
                                                   const mha_sequence& sequence, int head,
                                                   int query) {
  if (query < sequence.queries) return mha_score_row_of(&p, &sequence, head, query);
  return {head, query, {0, 0}, 0.0F, 0.0F};
}

// Whether every query of one range has every key of another in its band.
__device__ __forceinline__ bool is_inside_band(const mha_attention_problem& p,
                                               const mha_sequence& sequence, mha_interval queries,
                                               mha_interval keys) {
  return keys.begin >= mha_key_band(&p, &sequence, queries.end - 1).begin &&
         keys.end <= mha_key_band(&p, &sequence, queries.begin).end;
}

// Hides the scores of query number i that lie outside keys_of(i).
template <typename S, typename KeysOf>
__device__ __forceinline__ void hide_outside(S& scores, int first_key, KeysOf keys_of) {
  const int own = first_key + S::key(0);
#pragma unroll
  for (int i = 0; i < S::kQueries; ++i) {
    const mha_interval keys = keys_of(i);
    // Clamped so that the differences cannot overflow.
    const int begin = max(keys.begin, 0) - own;
    const int end = max(keys.end, 0) - own;
#pragma unroll
    for (int j = 0; j < S::kKeys; ++j) {
      const int key = S::key(j) - S::key(0);
      if (key < begin || key >= end) scores(i, j) = -INFINITY;
    }
  }
}

// Hides the keys that key_mask does. The keys that a warp holds must lie in one aligned run of 64.
template <typename S>
__device__ __forceinline__ void hide_holes(S& scores, const mha_attention_problem& p, int batch,
                                           int first_key) {
  const uint32_t* words = p.key_bits + int64_t{batch} * p.key_words + first_key / 64 * 2;
  const uint64_t shown = (uint64_t{words[1]} << 32 | words[0]) >> (first_key % 64 + S::key(0));
  scores.each([&](float& score, int, int j) {
    if ((shown >> (S::key(j) - S::key(0)) & 1) == 0) score = -INFINITY;
  });
}

// Sets each visible score to combine(score, element of the view, i).
template <typename Element, typename S, typename Combine>
__device__ __forceinline__ void combine_with(S& scores, const mha_score_view& view, int batch,
                                             const mha_score_row (&rows)[S::kQueries],
                                             int first_key, Combine combine) {
#pragma unroll
  for (int i = 0; i < S::kQueries; ++i) {
    const Element* own =
        static_cast<const Element*>(view.data) +
        mha_score_index(&view, batch, rows[i].head, rows[i].query, first_key + S::key(0));
    Element elements[S::kKeys] = {};
#pragma unroll
    for (int j = 0; j < S::kKeys; ++j) {
      if (scores(i, j) != -INFINITY) elements[j] = own[(S::key(j) - S::key(0)) * view.key];
    }
#pragma unroll
    for (int j = 0; j < S::kKeys; ++j) {
      const float combined = combine(scores(i, j), elements[j], i);
      if (scores(i, j) != -INFINITY) scores(i, j) = combined;
    }
  }
}

// Turns dot products into scores, less each row's bias shift. With a soft cap it also calls
// note_slope(i, j, the cap's derivative).
template <typename S, typename NoteSlope>
__device__ __forceinline__ void apply_general_scores(S& scores, const mha_attention_problem& p,
                                                     const mha_sequence& sequence,
                                                     const mha_score_row (&rows)[S::kQueries],
                                                     int first_key, NoteSlope note_slope) {
  if (p.softcap != 0) {
    const float inward = p.scale * fast_reciprocal(p.softcap);
    scores.each([&](float& score, int i, int j) {
      const float ratio = tanhf(score * inward);
      note_slope(i, j, 1.0F - ratio * ratio);
      score = p.softcap * ratio;
    });
  } else {
    scores.each([&](float& score, int, int) { score *= p.scale; });
  }
  if (p.alibi_slopes.data != nullptr) {
    scores.each([&](float& score, int i, int j) {
      const int distance = rows[i].query + sequence.shift - (first_key + S::key(j));
      score = mha_alibi(score, rows[i].alibi_slope, distance);
    });
  }
  // From here on a score that is not -inf lies within the bounds of the mask and the bias.
  hide_outside(scores, first_key, [&](int i) { return rows[i].keys; });
  if (sequence.has_holes) hide_holes(scores, p, sequence.batch, first_key);
  if (p.mask.data != nullptr) {
    combine_with<uint8_t>(scores, p.mask, sequence.batch, rows, first_key,
                          [](float score, uint8_t keep, int) { return keep ? score : -INFINITY; });
  }
  if (p.bias.data != nullptr) {
    const auto add = [&](float score, float bias, int i) {
      return mha_add_bias(score, bias, rows[i].bias_shift);
    };
    if (p.bias.dtype == MHA_F32) {
      combine_with<float>(scores, p.bias, sequence.batch, rows, first_key, add);
    } else {
      combine_with<uint16_t>(scores, p.bias, sequence.batch, rows, first_key,
                             [&](float score, uint16_t bits, int i) {
                               const float as_f16 = mha_f16_to_float(bits);
                               const float as_bf16 = mha_bf16_to_float(bits);
                               return add(score, p.bias.dtype == MHA_F16 ? as_f16 : as_bf16, i);
                             });
    }
  }
}

// The running softmax of the kRows queries that a thread holds a share of. Weights are
// 2^((score - max) * to_log2), where `max` may lag a little behind the true maximum, as in
// FlashAttention-4. Most steps then leave it, and all that has been gathered, as they are.
template <int kRows>
struct OnlineSoftmax {
  static constexpr float kMaxLag = 6.0F;  // in powers of two
  float max[kRows];
  float sum[kRows] = {};  // of this thread's keys alone

  __device__ __forceinline__ OnlineSoftmax() {
#pragma unroll
    for (int i = 0; i < kRows; ++i) max[i] = -INFINITY;
  }

  // Replaces the scores by their weights. Before that it may call rescale(a factor for each row).
  template <typename S, typename Rescale>
  __device__ __forceinline__ void update(S& scores, float to_log2, Rescale rescale) {
    float top[kRows];
    bool lags = false;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      top[i] = max[i];
#pragma unroll
      for (int j = 0; j < S::kKeys; ++j) top[i] = fmaxf(top[i], scores(i, j));
      lags |= (top[i] - max[i]) * to_log2 > kMaxLag;
    }
    if (__any_sync(kAllLanes, lags)) {
      float shrink[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        top[i] = S::max_over_keys(top[i]);
        shrink[i] = fast_exp2((max[i] - finite(top[i])) * to_log2);
        max[i] = top[i];
        sum[i] *= shrink[i];
      }
      rescale(shrink);
    }
    // The difference comes first, since it is exact even for huge scores.
    scores.each([&](float& score, int i, int) {
      score = fast_exp2((score - finite(max[i])) * to_log2);
      sum[i] += score;
    });
#pragma unroll
    for (float& x : sum) pin(x);
  }

 private:
  static __device__ __forceinline__ float finite(float x) { return x == -INFINITY ? 0.0F : x; }
};

template <int kM, int kN>
__device__ __forceinline__ void scale_rows(Accumulator<kM, kN>& d, const float (&factor)[2 * kM]) {
#pragma unroll
  for (int i = 0; i < 2 * kM; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * kN; ++j) d.at(i, j) *= factor[i];
  }
}

}  // namespace mha::portable

#endif  // MHA_KERNELS_CUDA_ATTENTION_PORTABLE_SCORES_CUH_
