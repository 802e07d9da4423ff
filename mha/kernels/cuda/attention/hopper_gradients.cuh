// From the products q * k and dout * v to the probabilities and the gradients of the scores:
//
//   p = exp(score - lse)      weight = keep * p      dscore = p * (keep * dp - delta)
//
// Both results lack the dropout's factor, and dscore the scale; those wait for the final stores.
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_GRADIENTS_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_GRADIENTS_CUH_

#include "mha/kernels/cuda/attention/hopper_backward_rows.cuh"
#include "mha/kernels/cuda/attention/hopper_general.cuh"
#include "mha/kernels/cuda/attention/hopper_keep.cuh"

namespace mha::hopper {

// What goes with element i of an accumulator whose columns are queries, from shared memory.
template <int kQueries>
struct TermsByColumn {
  const RowTerms<kQueries>& terms;
  const uint4 (*keep)[16];  // KeepBits::words
  int key;                  // the thread's upper row, within its slab of 128

  __device__ __forceinline__ float lse(int i) const { return terms.lse.of_column(i); }
  __device__ __forceinline__ float delta(int i) const { return terms.delta.of_column(i); }
  __device__ __forceinline__ float bias_shift(int i) const { return terms.bias_shift.of_column(i); }
  __device__ __forceinline__ bool is_kept(int i) const {
    const uint4& words = keep[i / 8][mha_score_class(2 * lane_index(), key)];
    const uint32_t mine =
        reinterpret_cast<const uint32_t*>(&words)[mha_score_word(key)] >> mha_score_bit(0, key);
    return (mine >> mha_score_bit(column_of(i), 8 * half_of(i)) & 1) != 0;
  }
};

// The same where the rows are queries, from registers.
struct TermsByRow {
  float lses[2], deltas[2], bias_shifts[2];
  uint32_t keep[2];  // the words for the step's 64 keys, shifted to the thread's query

  __device__ __forceinline__ float lse(int i) const { return lses[half_of(i)]; }
  __device__ __forceinline__ float delta(int i) const { return deltas[half_of(i)]; }
  __device__ __forceinline__ float bias_shift(int i) const { return bias_shifts[half_of(i)]; }
  __device__ __forceinline__ bool is_kept(int i) const {
    return (keep[i / 16] >> mha_score_bit(8 * half_of(i), column_of(i)) & 1) != 0;
  }
};

// Zeroes the dropped ones among packed probabilities.
template <int kPairs, typename Terms>
__device__ __forceinline__ void drop_weights(uint32_t (&weights)[kPairs], const Terms& terms) {
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    weights[i] &=
        (terms.is_kept(2 * i) ? 0xFFFFU : 0) | (terms.is_kept(2 * i + 1) ? 0xFFFF0000U : 0);
  }
}

// ---- Plain scores

// Turns masked products into p.
template <int kCount, typename Terms>
__device__ __forceinline__ void exponentiate(float (&p)[kCount], float log2_scale,
                                             const Terms& terms) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) p[i] = fast_exp2(fmaf(p[i], log2_scale, -terms.lse(i)));
}

// Turns p into the weights and dp into the dscores.
template <bool kDrops, int kCount, typename Terms>
__device__ __forceinline__ void differentiate(float (&p)[kCount], float (&dp)[kCount],
                                              const Terms& terms) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kDrops) {
      const float weight = terms.is_kept(i) ? p[i] : 0.0F;
      dp[i] = fmaf(weight, dp[i], -p[i] * terms.delta(i));
      p[i] = weight;
    } else {
      dp[i] = p[i] * (dp[i] - terms.delta(i));
    }
  }
}

template <int kCount, typename Terms>
__device__ __forceinline__ void differentiate(float (&p)[kCount], float (&dp)[kCount],
                                              const Terms& terms, bool drops) {
  if (drops) {
    differentiate<true>(p, dp, terms);
  } else {
    differentiate<false>(p, dp, terms);
  }
}

// ---- General scores
// Their terms need the registers of dp, so the two products run one after the other.

// Waits for the products and turns them into p. With a soft cap, `flatness` gets 1 - its
// derivative.
template <typename T, int kCount, bool kTransposed, typename Terms>
__device__ __forceinline__ void exponentiate_general(float (&p)[kCount],
                                                     uint32_t (&flatness)[kCount / 2],
                                                     const mha_attention_problem& problem,
                                                     const mha_sequence& s,
                                                     const Fragment<kCount, kTransposed>& at,
                                                     Visible visible, const Terms& terms) {
  float added[kCount];
  load_terms<T>(added, problem, s, at, visible, [&](int i) { return terms.bias_shift(i); });
  wgmma_wait<0>();
  pin_all(p);
  const float scale = cap_products(p, problem);
  if (problem.softcap != 0) {
    const auto square = [&](int i) { return fminf(p[i] * p[i], 1.0F); };  // A hidden NaN gives 1.
#pragma unroll
    for (int i = 0; i < kCount; i += 2) flatness[i / 2] = pack<f16>(square(i), square(i + 1));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    p[i] = fast_exp2((mha_add_bias(p[i] * scale, added[i], 0) - terms.lse(i)) * kLog2E);
  }
}

// Turns p into the weights and dp into the dscores. Writes the bias's gradient if `grads` has one.
template <typename T, int kCount, bool kTransposed, typename Terms>
__device__ __forceinline__ void differentiate_general(float (&p)[kCount], float (&dp)[kCount],
                                                      const uint32_t (&flatness)[kCount / 2],
                                                      const mha_attention_problem& problem,
                                                      const mha_attention_gradients* grads,
                                                      const Fragment<kCount, kTransposed>& at,
                                                      Visible visible, const Terms& terms) {
  differentiate(p, dp, terms, mha_has_dropout(&problem));
  if (grads != nullptr && grads->bias.data != nullptr) {
    store_dbias<T>(*grads, at, visible, dp, problem.keep_scale);
  }
  if (problem.softcap == 0) return;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 flat = unpack<f16>(flatness[i / 2]);
    dp[i] -= dp[i] * flat.x;
    dp[i + 1] -= dp[i + 1] * flat.y;
  }
}

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_GRADIENTS_CUH_
