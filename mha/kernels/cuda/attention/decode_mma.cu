// Decoding on the tensor cores, from 16-bit or 8-bit keys and values.
//
// The work is a stream from memory, so each warp has its own keys (decode_ring.cuh), and shares
// nothing with the others until they merge. Both products are transposed: the packed rows are few,
// and an mma has 16 rows but only 8 columns.
//
// 8-bit levels are widened exactly, and always to fp16, which takes the fewest instructions. Their
// scales and zero points are applied on the other side of each product, in fp32:
//   q . k = k_scale * (q . levels) + k_zero_point * sum(q)
//   sum(p * v) = sum(p * v_scale * levels) + sum(p * v_zero_point)
#include "mha/kernels/cuda/attention/decode_merge.cuh"
#include "mha/kernels/cuda/attention/decode_ring.cuh"
#include "mha/kernels/cuda/attention/portable_instances.h"

namespace mha::portable {
namespace {

// Of an 8x8 matrix of 16-bit elements, which lanes hold in pairs as they hold an mma's operand.
__device__ __forceinline__ uint32_t transpose_pairs(uint32_t pair) {
  const int holder = 4 * fragment_column() + fragment_row() / 2;
  return permute_bytes(__shfl_sync(kAllLanes, pair, holder),
                       __shfl_sync(kAllLanes, pair, holder + 4),
                       fragment_row() % 2 == 0 ? 0x5410 : 0x7632);
}

template <typename Q, int kDim, bool kGeneral, int kElementBytes, int kKeys>
class DecodeWarp {
 public:
  __device__ __forceinline__ DecodeWarp(const mha_attention_problem& problem,
                                        const mha_decode_plan& plan, const DecodeWork& work)
      : p_(problem), plan_(plan), work_(work) {}

  __device__ __forceinline__ void run() {
    Ring ring(p_, plan_, work_);
    ring.fetch(0);
    load_queries();
    const mha_sequence& s = work_.sequence;
    const mha_interval seen_by_all = {mha_key_band(&p_, &s, work_.query(work_.rows - 1)).begin,
                                      mha_key_band(&p_, &s, work_.query(0)).end};
#pragma unroll 1
    for (int step = 1 - MHA_DECODE_STAGES;; ++step) {
      if (step >= 0) {
        const int key = work_.first_key + step * work_.stride;
        if (key >= work_.keys.end) break;
        if (step % 4 == 3) keep_abreast(key);
        // This waits for q, so it comes after the first keys have been asked for.
        if (kQuantized && step == 0) convert_queries();
        copy_async_wait<MHA_DECODE_STAGES - 1>();
        __syncwarp();
        attend(ring.stage(step), key, key < seen_by_all.begin || key + kKeys > seen_by_all.end);
        __syncwarp();
      }
      ring.fetch(step + MHA_DECODE_STAGES);
    }
    write_result();
  }

 private:
  static constexpr int kN = MHA_DECODE_MMA_ROWS(kGeneral) / 8;
  using T = std::conditional_t<kElementBytes == 1, f16, Q>;  // what the tensor cores multiply
  using Ring = DecodeRing<kDim, kGeneral, kElementBytes, kKeys>;
  using Stage = typename Ring::Stage;
  using StepScores = Scores<kKeys / 16, kN, true>;
  static constexpr bool kQuantized = Ring::kQuantized;
  static constexpr int kQueries = StepScores::kQueries;

  // A warp that fell behind would end alone, with too few copies in flight to keep memory busy. So
  // the block's warps wait for each other, if the last of them has this step too.
  __device__ __forceinline__ void keep_abreast(int key) const {
    if (key + (plan_.warps - 1 - warp_index()) * kKeys < work_.keys.end) __syncthreads();
  }

  __device__ __forceinline__ bool general_scores() const {
    return kGeneral && plan_.general_scores;
  }

  // Plain scores stay dot products, and take their scale inside the exponential.
  __device__ __forceinline__ float to_natural() const { return general_scores() ? 1.0F : p_.scale; }

  // A lane gets 4 adjacent levels of a key where it would get 2 + 2 wider elements. The order of a
  // dot product's terms is free, so it takes the same 4 columns of q.
  __device__ __forceinline__ void load_queries() {
    const mha_sequence& s = work_.sequence;
#pragma unroll
    for (int n = 0; n < kN; ++n) {
      const int row = fragment_row() + 8 * n;
      const uint32_t* q = reinterpret_cast<const uint32_t*>(
          static_cast<const T*>(p_.q.data) +
          mha_token_index(&p_.q, s.batch, s.query_start + work_.query(row), work_.head(row)) +
          (kQuantized ? 2 : 1) * fragment_column());
      const int columns = row < work_.rows ? p_.dim : 0;
#pragma unroll
      for (int half = 0; half < kDim / 8; ++half) {
        const int pair = kQuantized ? half / 2 * 8 + half % 2 : half * 4;
        q_[n][half] = half * 8 < columns ? q[pair] : 0U;
      }
    }
  }

  // Turns q into fp16, with even and odd columns paired as widen() pairs them. A power of two first
  // brings each row's largest element to the top of fp16's range, so that bf16 loses nothing.
  __device__ __forceinline__ void convert_queries() {
#pragma unroll
    for (int n = 0; n < kN; ++n) {
      float top = 0.0F;
      float sum = 0.0F;
#pragma unroll
      for (const uint32_t pair : q_[n]) {
        const float2 x = unpack<Q>(pair);
        top = fmaxf(top, fmaxf(fabsf(x.x), fabsf(x.y)));
        sum += x.x + x.y;
      }
      const uint32_t exponent = max(bit_cast<uint32_t>(warp_max<4>(top)) >> 23, 32U) - 15;
      const auto up = bit_cast<float>((254 - exponent) << 23);
#pragma unroll
      for (int half = 0; half < kDim / 8; half += 2) {
        const float2 low = unpack<Q>(q_[n][half]);
        const float2 high = unpack<Q>(q_[n][half + 1]);
        q_[n][half] = pack<f16>(low.x * up, high.x * up);
        q_[n][half + 1] = pack<f16>(low.y * up, high.y * up);
      }
      sum = warp_sum<4>(sum);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int holder = 4 * StepScores::query(i);
        q_unit_[2 * n + i] = bit_cast<float>(__shfl_sync(kAllLanes, exponent << 23, holder));
        q_sum_[2 * n + i] = __shfl_sync(kAllLanes, sum, holder);
      }
    }
  }

  // The even bytes of two words as pairs of fp16, then their odd bytes.
  __device__ __forceinline__ void widen(uint32_t (&a)[4], uint32_t first, uint32_t second) const {
    const uint32_t flip = p_.cache.dtype == MHA_I8 ? 0x80808080U : 0U;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // A byte u under 0x64 is 1024 + u, and 0x6480 is 1024 + 128.
      const uint32_t bytes = (i % 2 == 0 ? first : second) ^ flip;
      a[i] = subtract_pairs<f16>(permute_bytes(bytes, 0x64646464U, i < 2 ? 0x4240 : 0x4341),
                                 0x64806480U);
    }
  }

  __device__ __forceinline__ void multiply_keys(StepScores& scores, const Stage& stage) const {
    const auto add = [&](int m, const uint32_t(&a)[4], int step) {
#pragma unroll
      for (int n = 0; n < kN; ++n)
        mma<T>(scores.mma[m][n], a, q_[n][2 * step], q_[n][2 * step + 1]);
    };
#pragma unroll
    for (int step = 0; step < kDim * kElementBytes / 32; ++step) {
#pragma unroll
      for (int m = 0; m < kKeys / 16; ++m) {
        uint32_t loaded[4];
        stage.k.template load<Order::kDown>(loaded, 16 * m, step);
        if constexpr (kQuantized) {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            uint32_t a[4];
            widen(a, loaded[2 * half], loaded[2 * half + 1]);
            add(m, a, 2 * step + half);
          }
        } else {
          add(m, loaded, step);
        }
      }
    }
    if constexpr (kQuantized) {
      scores.each([&](float& score, int i, int j) {
        const mha_quantizer k = stage.quantizers[StepScores::key(j)].k;
        score = score * q_unit_[i] * k.scale + q_sum_[i] * k.zero_point;
      });
    }
  }

  __device__ __forceinline__ void mask(StepScores& scores, int first_key, bool is_edge) const {
    const mha_sequence& s = work_.sequence;
    if (general_scores()) {
      mha_score_row rows[kQueries];
#pragma unroll
      for (int i = 0; i < kQueries; ++i) {
        rows[i] = score_row(p_, s, work_.head(scores.query(i)), work_.query(scores.query(i)));
      }
      apply_general_scores(scores, p_, s, rows, first_key, [](int, int, float) {});
    } else if (is_edge) {
      hide_outside(scores, first_key,
                   [&](int i) { return mha_key_band(&p_, &s, work_.query(scores.query(i))); });
    }
  }

  template <typename Factor>
  __device__ __forceinline__ void scale_output(Factor factor_of_query) {
    out_.each([&](float& out, int i, int) { out *= factor_of_query(i); });
  }

  // Moves the values' scales onto the weights. These are rounded to fp16 next, so they are measured
  // against the largest scale so far, lest they underflow.
  __device__ __forceinline__ void fold_value_scales(StepScores& weights, const Stage& stage) {
    mha_quantizer v[StepScores::kKeys];
    float unit = out_unit_;
#pragma unroll
    for (int j = 0; j < StepScores::kKeys; ++j) {
      v[j] = stage.quantizers[StepScores::key(j)].v;
      unit = fmaxf(unit, fabsf(v[j].scale));
    }
    if (__any_sync(kAllLanes, unit != out_unit_)) {
      unit = StepScores::max_over_keys(unit);
      const float shrink = out_unit_ * fast_reciprocal(unit);
      scale_output([&](int) { return shrink; });
      out_unit_ = unit;
    }
    const float inverse = fast_reciprocal(out_unit_);
    weights.each([&](float& weight, int i, int j) {
      zero_points_[i] += weight * v[j].zero_point;
      weight *= v[j].scale * inverse;
    });
  }

  // Adds the values of keys 16 * m on. Of 8 bits, an mma's upper rows are the even columns of its
  // 16, and its lower rows the odd ones.
  __device__ __forceinline__ void multiply_values(StepScores& weights, const Stage& stage, int m) {
    uint32_t b[kN][2];
#pragma unroll
    for (int n = 0; n < kN; ++n) {
      const float(&w)[4] = weights.mma[m][n];
      b[n][0] = transpose_pairs(pack<T>(w[0], w[1]));
      b[n][1] = transpose_pairs(pack<T>(w[2], w[3]));
    }
    const auto add = [&](int block, const uint32_t(&a)[4]) {
#pragma unroll
      for (int n = 0; n < kN; ++n) mma<T>(out_.mma[block][n], a, b[n][0], b[n][1]);
    };
#pragma unroll
    for (int step = 0; step < kDim * kElementBytes / 32; ++step) {
      uint32_t loaded[4];
      stage.v.template load<Order::kAcross, true>(loaded, 16 * m, step);
      if constexpr (kQuantized) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          uint32_t a[4];
          widen(a, loaded[half], loaded[half + 2]);
          add(2 * step + half, {a[0], a[2], a[1], a[3]});
        }
      } else {
        add(step, loaded);
      }
    }
  }

  __device__ __forceinline__ void attend(const Stage& stage, int first_key, bool is_edge) {
    StepScores scores;
    multiply_keys(scores, stage);
    mask(scores, first_key, is_edge);
    softmax_.update(scores, to_natural() * kLog2E, [&](const auto& shrink) {
      scale_output([&](int i) { return shrink[i]; });
#pragma unroll
      for (int i = 0; i < kQueries; ++i) zero_points_[i] *= shrink[i];
    });
    if constexpr (kQuantized) fold_value_scales(scores, stage);
#pragma unroll
    for (int m = 0; m < kKeys / 16; ++m) multiply_values(scores, stage, m);
  }

  __device__ __forceinline__ void write_result() {
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
      const float sum = StepScores::sum_over_keys(softmax_.sum[i]);
      const float offset = kQuantized ? StepScores::sum_over_keys(zero_points_[i]) : 0.0F;
      const int row = StepScores::query(i);
      if (row >= work_.rows) continue;
      float* part = reinterpret_cast<float*>(work_.memory()) + row * (kDim + 4);
#pragma unroll
      for (int j = 0; j < kDim / 8; j += 2) {
        if constexpr (kQuantized) {
          *reinterpret_cast<float2*>(part + 8 * j + 2 * fragment_row()) =
              make_float2(out_(i, j) * out_unit_ + offset, out_(i, j + 1) * out_unit_ + offset);
        } else {
          part[out_.key(j)] = out_(i, j);
          part[out_.key(j + 1)] = out_(i, j + 1);
        }
      }
      if (fragment_row() == 0) {
        *reinterpret_cast<float2*>(part + kDim) = make_float2(softmax_.max[i] * to_natural(), sum);
      }
    }
  }

  const mha_attention_problem& p_;
  const mha_decode_plan& plan_;
  const DecodeWork& work_;
  uint32_t q_[kN][kDim / 8];
  Scores<kDim / 16, kN, true> out_;  // with the head's columns in place of keys
  OnlineSoftmax<kQueries> softmax_;

  // The rest is for 8 bits.
  float q_unit_[kQueries] = {};
  float q_sum_[kQueries] = {};
  float out_unit_ = 1e-30F;
  float zero_points_[kQueries] = {};  // this thread's share of sum(p * v_zero_point)
};

// Restates what the plan has checked, so that the compiler drops the other ways to find keys. They
// would be a third of the way to the first copy.
template <int kElementBytes>
__device__ __forceinline__ mha_attention_problem with_usual_layout(mha_attention_problem p) {
  p.queries.offsets = p.queries.lengths = p.keys.offsets = p.cache.page_offsets = nullptr;
  p.cache.k.pointers = p.cache.v.pointers = nullptr;
  p.cache.k.element_bytes = p.cache.v.element_bytes = kElementBytes;
  p.cache.page_shift &= 31;
  p.key_ranges = nullptr;
  p.bias_shift.data = nullptr;
  return p;
}

template <typename Q, int kDim, bool kGeneral, int kElementBytes, int kKeys>
__global__ void __launch_bounds__(MHA_DECODE_MMA_WARPS(kGeneral) * 32)
    decode_mma(const __grid_constant__ mha_decode_params params) {
  if constexpr (kHasMma && (is_built(kDim) || kDim * kElementBytes == 128)) {
    const mha_attention_problem usual = with_usual_layout<kElementBytes>(params.problem);
    const mha_attention_problem& p = kGeneral ? params.problem : usual;
    const DecodeWork work = find_decode_work<kKeys>(params, p);
    if (work.rows <= 0) return;
    DecodeWarp<Q, kDim, kGeneral, kElementBytes, kKeys>(p, params.plan, work).run();
    finish_decode<Q>(params, p, work);
  }
}

}  // namespace
}  // namespace mha::portable

mha_status mha_decode_launch_mma(mha_context* ctx, const mha_decode_params* params) {
  const mha_decode_plan& plan = params->plan;
  const int element_bytes = mha_cache_is_quantized(params->problem.cache.dtype) ? 1 : 2;
  return mha::with_half_type(ctx, params->problem.dtype, [&](auto zero) {
    void (*kernel)(mha_decode_params) = nullptr;
#define ROW(kDim, kGeneral, kBytes, kKeys)                                                 \
  if (plan.mma_dim == (kDim) && plan.general == (kGeneral) && element_bytes == (kBytes)) { \
    kernel = mha::portable::decode_mma<decltype(zero), kDim, kGeneral, kBytes, kKeys>;     \
  }
    MHA_DECODE_INSTANCES(ROW)
#undef ROW
    return mha::portable::launch_decode(ctx, kernel, *params);
  });
}
