// Decoding without tensor cores: fp32, any head size, strides and alignment, on any GPU.
//
// A warp takes 8 keys at a time against 4 packed rows. Its lanes run along the head's columns to
// load and multiply, and hold one of the 32 scores each for the softmax. The queries and the output
// so far are in the warp's shared memory.
#include "mha/kernels/attention_keys.h"
#include "mha/kernels/cuda/attention/decode_merge.cuh"

namespace mha::portable {
namespace {

constexpr int kRows = MHA_DECODE_PLAIN_ROWS;
constexpr int kKeys = 32 / kRows;

// The keys or the values of one step, which every lane knows. Element is uint8_t for 8 bits.
template <typename Element>
class StepRows {
 public:
  // Lane j holds row j.
  __device__ __forceinline__ StepRows(const mha_attention_problem& p, bool is_value, mha_kv_row own)
      : flip_(p.cache.dtype == MHA_I8 ? 0x80 : 0) {
    if (mha_has_cache(&p)) {
      stride_ = is_value ? p.cache.v.dim : p.cache.k.dim;
    } else {
      stride_ = is_value ? p.v.dim : p.k.dim;
    }
#pragma unroll
    for (int j = 0; j < kKeys; ++j) {
      rows_[j] = shuffle_pointer(static_cast<const Element*>(own.data), j);
      if constexpr (kQuantized) {
        quantizers_[j] = {__shfl_sync(kAllLanes, own.quantizer.scale, j),
                          __shfl_sync(kAllLanes, own.quantizer.zero_point, j)};
      }
    }
  }

  __device__ __forceinline__ void load(float (&x)[kKeys], int column) const {
#pragma unroll
    for (int j = 0; j < kKeys; ++j) {
      const Element element = rows_[j] != nullptr ? rows_[j][column * stride_] : Element();
      if constexpr (kQuantized) {
        const float level = static_cast<float>((element ^ flip_) - 128);
        x[j] = level * quantizers_[j].scale + quantizers_[j].zero_point;
      } else {
        x[j] = to_float(element);
      }
    }
  }

 private:
  static constexpr bool kQuantized = std::is_same_v<Element, uint8_t>;
  const Element* rows_[kKeys];
  mha_quantizer quantizers_[kKeys];
  int64_t stride_;
  int flip_;
};

// Sums x[n] over the warp for every n below 2 * kHalf at once; lane n gets that sum. Each round
// halves what a lane holds.
template <int kHalf = 16>
__device__ __forceinline__ float sum_each(float (&x)[32]) {
  const bool upper = (lane_index() & kHalf) != 0;
#pragma unroll
  for (int n = 0; n < kHalf; ++n) {
    const float given = upper ? x[n] : x[n + kHalf];
    x[n] = (upper ? x[n + kHalf] : x[n]) + __shfl_xor_sync(kAllLanes, given, kHalf);
  }
  if constexpr (kHalf > 1) sum_each<kHalf / 2>(x);
  return x[0];
}

// Lane kKeys * i + j gets the dot product of row i and key j.
template <typename Element>
__device__ __forceinline__ float dot_products(const float* q, int dim,
                                              const StepRows<Element>& keys) {
  float dots[32] = {};
#pragma unroll 2
  for (int column = lane_index(); column < dim; column += 32) {
    float k[kKeys];
    keys.load(k, column);
#pragma unroll
    for (int n = 0; n < 32; ++n) dots[n] += q[n / kKeys * dim + column] * k[n % kKeys];
  }
  return sum_each(dots);
}

template <typename Element>
__device__ __forceinline__ void add_values(float* out, int part_floats, int value_dim,
                                           const StepRows<Element>& values, float own_weight,
                                           float own_shrink) {
  float weights[32];
  float shrink[kRows];
#pragma unroll
  for (int n = 0; n < 32; ++n) weights[n] = __shfl_sync(kAllLanes, own_weight, n);
#pragma unroll
  for (int i = 0; i < kRows; ++i) shrink[i] = __shfl_sync(kAllLanes, own_shrink, i * kKeys);
#pragma unroll 2
  for (int column = lane_index(); column < value_dim; column += 32) {
    float v[kKeys];
    values.load(v, column);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float sum = 0.0F;
#pragma unroll
      for (int j = 0; j < kKeys; ++j) sum += weights[i * kKeys + j] * v[j];
      out[i * part_floats + column] = out[i * part_floats + column] * shrink[i] + sum;
    }
  }
}

__device__ __forceinline__ void load_queries(float* q, const mha_attention_problem& p,
                                             const DecodeWork& work) {
  const mha_sequence& s = work.sequence;
  for (int i = 0; i < kRows; ++i) {
    const int64_t at = mha_token_index(&p.q, s.batch, s.query_start + work.query(i), work.head(i));
    for (int column = lane_index(); column < p.dim; column += 32) {
      q[i * p.dim + column] =
          i < work.rows ? mha_load(p.q.data, p.dtype, at + column * p.q.dim) : 0.0F;
    }
  }
}

template <typename Element>
__global__ void __launch_bounds__(MHA_DECODE_PLAIN_WARPS * 32)
    decode_plain(const __grid_constant__ mha_decode_params params) {
  const mha_attention_problem& p = params.problem;
  const DecodeWork work = find_decode_work<kKeys>(params, p);
  if (work.rows <= 0) return;
  const mha_sequence& s = work.sequence;

  const int part_floats = params.plan.part_floats;
  float* out = reinterpret_cast<float*>(work.memory());
  float* q = out + kRows * part_floats;
  for (int i = lane_index(); i < kRows * part_floats; i += 32) out[i] = 0.0F;
  load_queries(q, p, work);
  __syncwarp();

  const int i = lane_index() / kKeys;
  const mha_score_row row = score_row(p, s, work.head(i), work.query(i));
  float max = -INFINITY;
  float sum = 0.0F;
  for (int first_key = work.first_key; first_key < work.keys.end; first_key += work.stride) {
    const int key = first_key + lane_index() % kKeys;
    const auto step_rows = [&](bool is_value) {
      mha_kv_row own = {nullptr, {0.0F, 0.0F}};
      // Any other key may hold NaN, or lie in a page that has been freed.
      if (key >= work.keys.begin && key < work.keys.end && !mha_key_is_padding(&p, &s, key)) {
        own = mha_kv_row_of(&p, &s, is_value, key, work.kv_head);
      }
      return StepRows<Element>(p, is_value, own);
    };
    float slope = 0.0F;
    const float score =
        mha_score(&p, &s, &row, key, dot_products(q, p.dim, step_rows(false)), &slope);
    const float top = fmaxf(max, warp_max<kKeys>(score));
    const float base = top == -INFINITY ? 0.0F : top;
    const float shrink = fast_exp2((max - base) * kLog2E);
    const float weight = fast_exp2((score - base) * kLog2E);
    max = top;
    sum = sum * shrink + weight;
    add_values(out, part_floats, p.value_dim, step_rows(true), weight, shrink);
  }
  sum = warp_sum<kKeys>(sum);
  if (lane_index() % kKeys == 0) {
    out[(i + 1) * part_floats - 4] = max;
    out[(i + 1) * part_floats - 3] = sum;
  }
  finish_decode<void>(params, p, work);
}

}  // namespace
}  // namespace mha::portable

mha_status mha_decode_launch_plain(mha_context* ctx, const mha_decode_params* params) {
  if (mha_cache_is_quantized(params->problem.cache.dtype)) {
    return mha::portable::launch_decode(ctx, mha::portable::decode_plain<uint8_t>, *params);
  }
  return mha::with_float_type(ctx, params->problem.dtype, [&](auto zero) {
    return mha::portable::launch_decode(ctx, mha::portable::decode_plain<decltype(zero)>, *params);
  });
}
