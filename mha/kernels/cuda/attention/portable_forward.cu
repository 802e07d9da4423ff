// Attention forward on mma.sync, after FlashAttention-2 (Dao, 2023).
//
// A block owns a tile of queries, and each warp some of its rows. It walks the keys that they can
// see, a step at a time, keeping the output and a running softmax in registers. There is one buffer
// for keys and one for values: each is refilled while the other is being multiplied.
//
// Keys of 8 bits stay levels, which 16 bits hold exactly. Rounding them once dequantised would cost
// more than the rest of a score does:
//   q . k = k_scale * (q . levels) + k_zero_point * sum(q)
#include "mha/kernels/attention_keys.h"
#include "mha/kernels/cuda/attention/portable_blocks.cuh"
#include "mha/kernels/cuda/attention/portable_instances.h"
#include "mha/kernels/cuda/attention/portable_scores.cuh"

namespace mha::portable {
namespace {

// A warp fills kCount rows of a tile from the cache. Lane r has looked up row r.
template <typename T, int kDim, int kCount, int kRows>
__device__ __forceinline__ void copy_cached_rows(SharedTile<kRows> tile, mha_kv_row own,
                                                 mha_dtype dtype, int dim) {
  const int first_row = lane_index() / 8;
  const int chunk = lane_index() % 8;
  uint2 levels[kCount / 4][kDim / 64];
#pragma unroll
  for (int r = 0; r < kCount / 4; ++r) {
    const auto* source = shuffle_pointer(static_cast<const uint2*>(own.data), first_row + 4 * r);
#pragma unroll
    for (int c = 0; c < kDim / 64; ++c) {
      const bool valid = source != nullptr && (chunk + 8 * c) * 8 < dim;
      if (mha_cache_is_quantized(dtype)) {
        levels[r][c] = valid ? source[chunk + 8 * c] : make_uint2(0, 0);
      } else {
        copy_async(tile.chunk(first_row + 4 * r, chunk + 8 * c), source + 2 * (chunk + 8 * c),
                   valid);
      }
    }
  }
  if (!mha_cache_is_quantized(dtype)) return;
  if (own.data == nullptr) own.quantizer = {0.0F, 0.0F};
#pragma unroll
  for (int r = 0; r < kCount / 4; ++r) {
    const int row = first_row + 4 * r;
    const mha_quantizer quantizer = {__shfl_sync(kAllLanes, own.quantizer.scale, row),
                                     __shfl_sync(kAllLanes, own.quantizer.zero_point, row)};
#pragma unroll
    for (int c = 0; c < kDim / 64; ++c) {
      *reinterpret_cast<uint4*>(tile.chunk(row, chunk + 8 * c)) =
          (chunk + 8 * c) * 8 < dim ? dequantize<T>(levels[r][c], quantizer, dtype == MHA_I8)
                                    : make_uint4(0, 0, 0, 0);
    }
  }
}

template <typename T, int kDim, bool kGeneral, int kWarps, int kWarpQueries, int kKeys>
class ForwardBlock {
 public:
  static constexpr int kQueries = kWarps * kWarpQueries;

  __device__ __forceinline__ ForwardBlock(const mha_portable_forward_params& params,
                                          const mha_sequence& sequence, int head, int first_query)
      : p_(params.problem),
        s_(sequence),
        general_scores_(kGeneral && params.plan.general_scores),

        head_(head),
        kv_head_(head / (p_.heads / p_.kv_heads)),
        first_query_(first_query),
        warp_query_(first_query + warp() * kWarpQueries) {}

  __device__ __forceinline__ void run() {
    Reader(query_row<const T>(p_.q, s_, first_query_, head_), p_.q.token)
        .copy(q_tile(), p_.q.token, p_.dim,
              [&](int row) { return row < s_.queries - first_query_; });
    copy_async_commit();
    keys_ = visible_keys();
    const int start = keys_.begin / kKeys * kKeys;
    k_ = Reader(key_row<const T>(p_.k, s_, start, kv_head_), p_.k.token);
    v_ = Reader(key_row<const T>(p_.v, s_, start, kv_head_), p_.v.token);
    if (start < keys_.end) fetch<false>(start);
    copy_async_commit();
    copy_async_wait<1>();
    __syncthreads();
    if (has_levels()) sum_queries();
    if constexpr (kHoldsQueries) {
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) load_operands(q_[step], own_q_tile(), step);
    }

#pragma unroll 1
    for (int first_key = start; first_key < keys_.end; first_key += kKeys) {
      await_tile();
      fetch<true>(first_key);
      copy_async_commit();
      StepScores scores;
      multiply_keys(scores);
      if (has_levels()) apply_key_scales(scores);

      await_tile();
      if (first_key + kKeys < keys_.end) fetch<false>(first_key + kKeys);
      copy_async_commit();
      mask(scores, first_key);
      softmax_.update(scores, to_natural() * kLog2E,
                      [&](const auto& shrink) { scale_rows(out_, shrink); });
      if constexpr (kGeneral) {
        if (mha_has_dropout(&p_)) drop(scores, first_key, first_key == start);
      }
      multiply_values(scores);
    }
    write_result();
  }

 private:
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kM = kWarpQueries / 16;
  static constexpr bool kHoldsQueries = !kGeneral && kM * kDim <= 128;
  using StepScores = Scores<kM, kKeys / 8>;
  using Reader = TileReader<T, kDim, kThreads>;

  // Unlike warp_index(), this can be recomputed, and registers are scarce.
  static __device__ __forceinline__ int warp() { return static_cast<int>(threadIdx.x / 32); }

  __device__ __forceinline__ SharedTile<kQueries> q_tile() const { return {shared_memory()}; }
  __device__ __forceinline__ SharedTile<kQueries> own_q_tile() const {
    return q_tile().from(warp() * kWarpQueries);
  }
  __device__ __forceinline__ SharedTile<kKeys> kv_tile(bool is_value) const {
    return {shared_memory() + MHA_TILE_BYTES(kQueries + (is_value ? kKeys : 0), kDim)};
  }

  // Follows the tiles, and only with a cache of 8 bits. `keys` changes with the tile of keys.
  struct LevelTerms {
    mha_quantizer keys[kKeys];
    float query_sums[kQueries];
  };
  static_assert(sizeof(LevelTerms) == MHA_LEVEL_TERM_BYTES(kQueries, kKeys));

  __device__ __forceinline__ bool has_levels() const {
    return kGeneral && mha_cache_is_quantized(p_.cache.dtype);
  }
  __device__ __forceinline__ LevelTerms& level_terms() const {
    return *reinterpret_cast<LevelTerms*>(shared_memory() +
                                          MHA_TILE_BYTES(kQueries + 2 * kKeys, kDim));
  }

  // Past this, the tile asked for last has arrived, and no warp still reads the other one.
  __device__ __forceinline__ void await_tile() const {
    copy_async_wait<0>();
    __syncthreads();
  }

  // Plain scores stay dot products, and take their scale inside the exponential.
  __device__ __forceinline__ float to_natural() const { return general_scores_ ? 1.0F : p_.scale; }

  // The hull of what the block's queries see; {0, 0} if that is nothing.
  __device__ __forceinline__ mha_interval visible_keys() const {
    const int last_query = mha_min32(first_query_ + kQueries, s_.queries) - 1;
    mha_interval hull = {mha_key_band(&p_, &s_, first_query_).begin,
                         mha_key_band(&p_, &s_, last_query).end};
    if (kGeneral && mha_has_query_windows(&p_)) {
      hull = {INT32_MAX, 0};
      const auto widen = [&](mha_interval keys) {
        hull = {mha_min32(hull.begin, keys.begin), mha_max32(hull.end, keys.end)};
      };
      for (int query = first_query_ + lane_index(); query <= last_query; query += 32) {
        const mha_interval keys = mha_key_interval(&p_, &s_, query);
        if (keys.begin < keys.end) widen(keys);
      }
      for (int step = 16; step > 0; step /= 2) {
        widen({__shfl_xor_sync(kAllLanes, hull.begin, step),
               __shfl_xor_sync(kAllLanes, hull.end, step)});
      }
    }
    return hull.begin < hull.end ? hull : mha_interval{0, 0};
  }

  // Keys that no query sees become zeros: they may hold NaN, or lie in pages that were freed.
  template <bool kIsValue>
  __device__ __forceinline__ void fetch(int first_key) {
    const auto wanted = [&](int row) {
      const int key = first_key + row;
      return static_cast<uint32_t>(key - keys_.begin) <
                 static_cast<uint32_t>(keys_.end - keys_.begin) &&
             !(kGeneral && s_.has_holes && mha_key_is_padding(&p_, &s_, key));
    };
    const int dim = kIsValue ? p_.value_dim : p_.dim;
    if constexpr (kGeneral) {
      if (mha_has_cache(&p_)) {
        constexpr int kCount = kKeys / kWarps;
        const int row = warp() * kCount + lane_index() % kCount;
        mha_kv_row own = {};
        if (wanted(row)) own = mha_kv_row_of(&p_, &s_, kIsValue, first_key + row, kv_head_);
        if (!kIsValue && has_levels()) {
          if (lane_index() < kCount) {
            level_terms().keys[row] = own.data != nullptr ? own.quantizer : mha_quantizer{};
          }
          own.quantizer = {1.0F, 0.0F};
        }
        copy_cached_rows<T, kDim, kCount>(kv_tile(kIsValue).from(warp() * kCount), own,
                                          p_.cache.dtype, dim);
        return;
      }
    }
    const int64_t stride = kIsValue ? p_.v.token : p_.k.token;
    Reader& reader = kIsValue ? v_ : k_;
    reader.copy(kv_tile(kIsValue), stride, dim, wanted);
    reader.own += kKeys * stride;
  }

  __device__ __forceinline__ void multiply_keys(StepScores& scores) {
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t(&q)[kM][4] = q_[kHoldsQueries ? step : 0];
      if constexpr (!kHoldsQueries) load_operands(q, own_q_tile(), step);
      multiply_transposed<T>(scores, q, kv_tile(false), step);
    }
  }

  // Two threads to a query.
  __device__ __forceinline__ void sum_queries() const {
    if constexpr (kGeneral) {
      static_assert(kThreads == 2 * kQueries);
      const int row = static_cast<int>(threadIdx.x / 2);
      float sum = 0.0F;
#pragma unroll 1
      for (int chunk = static_cast<int>(threadIdx.x % 2); chunk < kDim / 8; chunk += 2) {
        const uint4 pairs = *reinterpret_cast<const uint4*>(q_tile().chunk(row, chunk));
        const auto add = [&](uint32_t pair) { sum += unpack<T>(pair).x + unpack<T>(pair).y; };
        add(pairs.x), add(pairs.y), add(pairs.z), add(pairs.w);
      }
      sum = warp_sum<2>(sum);
      if (threadIdx.x % 2 == 0) level_terms().query_sums[row] = sum;
    }
  }

  __device__ __forceinline__ void apply_key_scales(StepScores& scores) const {
    const LevelTerms& terms = level_terms();
    scores.each([&](float& score, int i, int j) {
      const mha_quantizer key = terms.keys[StepScores::key(j)];
      const float sum = terms.query_sums[warp() * kWarpQueries + StepScores::query(i)];
      score = score * key.scale + sum * key.zero_point;
    });
  }

  __device__ __forceinline__ void multiply_values(const StepScores& weights) {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      uint32_t a[kM][4];
      weights.template to_operands<T>(a, step);
      multiply<T>(out_, a, kv_tile(true), step);
    }
  }

  __device__ __forceinline__ void mask(StepScores& scores, int first_key) const {
    if constexpr (kGeneral) {
      if (general_scores_) {
        mha_score_row rows[2 * kM];
#pragma unroll
        for (int i = 0; i < 2 * kM; ++i) {
          rows[i] = score_row(p_, s_, head_, warp_query_ + scores.query(i));
        }
        apply_general_scores(scores, p_, s_, rows, first_key, [](int, int, float) {});
        return;
      }
      if (s_.has_holes) hide_holes(scores, p_, s_.batch, first_key);
    }
    if (!is_inside_band(p_, s_, {warp_query_, warp_query_ + kWarpQueries},
                        {first_key, first_key + kKeys})) {
      hide_outside(scores, first_key,
                   [&](int i) { return mha_key_band(&p_, &s_, warp_query_ + scores.query(i)); });
    }
  }

  // Lanes four apart hold scores of the same class (philox.h). So one of them draws for 128 keys,
  // and the other for the next 128.
  __device__ __forceinline__ void drop(StepScores& weights, int first_key, bool is_first_step) {
    static_assert(kM == 1);
    if (is_first_step || first_key % 256 == 0) {
      const int key = first_key / 256 * 256 + fragment_row() % 2 * 128 + fragment_column();
      keep_ = mha_attention_keep(&p_, mha_random_key_of(&p_.rng), s_.batch, head_,
                                 warp_query_ + fragment_row(), key);
    }
    const int drawer = (lane_index() & ~4) | (first_key / 128 % 2 * 4);
    uint32_t words[kKeys / 32];
#pragma unroll
    for (int w = 0; w < kKeys / 32; ++w) {
      const uint32_t index = mha_score_word(first_key + 32 * w);
      const uint32_t word = index < 2 ? (index == 0 ? keep_.word[0] : keep_.word[1])
                                      : (index == 2 ? keep_.word[2] : keep_.word[3]);
      words[w] = __shfl_sync(kAllLanes, word, drawer) >> mha_score_bit(fragment_row(), 0);
    }
    weights.each([&](float& weight, int i, int j) {
      const int key = weights.key(j) - weights.key(0);
      if ((words[j / 8] >> mha_score_bit(8 * i, key) & 1U) == 0) weight = 0.0F;
    });
  }

  __device__ __forceinline__ void write_result() {
    float factor[2 * kM];
#pragma unroll
    for (int i = 0; i < 2 * kM; ++i) {
      const int query = warp_query_ + out_.row(i);
      const bool exists = query < s_.queries;
      const float shift = kGeneral && exists ? mha_bias_shift(&p_, &s_, head_, query) : 0.0F;
      const mha_softmax_result result = mha_close_softmax(
          &p_, head_, shift, softmax_.max[i] * to_natural(), warp_sum<4>(softmax_.sum[i]));
      factor[i] = result.factor;
      if (exists && fragment_column() == 0 && p_.lse.data != nullptr) {
        *mha_row_of(&p_.lse, &s_, head_, query) = result.lse;
      }
    }
    scale_rows(out_, factor);
    __syncwarp();
    store_result(query_row<T>(p_.out, s_, warp_query_, head_), p_.out.token,
                 s_.queries - warp_query_, p_.value_dim, out_, own_q_tile());
  }

  const mha_attention_problem& p_;
  const mha_sequence& s_;
  const bool general_scores_;
  const int head_, kv_head_, first_query_, warp_query_;
  mha_interval keys_ = {};
  Reader k_, v_;  // at the next step's keys
  uint32_t q_[kHoldsQueries ? kDim / 16 : 1][kM][4];
  Accumulator<kM, kDim / 8> out_;
  OnlineSoftmax<2 * kM> softmax_;
  mha_words keep_ = {};
};

template <typename T, int kDim, bool kGeneral, int kWarps, int kWarpQueries, int kKeys>
__global__ void __launch_bounds__(32 * kWarps, kGeneral&& kDim <= 128 ? 3 : 2)
    portable_forward(const __grid_constant__ mha_portable_forward_params params) {
  if constexpr (kHasMma && is_built(kDim)) {
    using Block = ForwardBlock<T, kDim, kGeneral, kWarps, kWarpQueries, kKeys>;
    wait_for_previous_kernel();
    const BlockPlace place = place_of_block(params.plan, params.problem.heads, blockIdx.x);
    const mha_sequence sequence = mha_sequence_of(&params.problem, place.batch);
    const int first_query = (params.plan.tiles - 1 - place.tile) * Block::kQueries;
    if (first_query >= sequence.queries || sequence.queries < params.min_queries) return;
    Block(params, sequence, place.head, first_query).run();
  }
}

}  // namespace
}  // namespace mha::portable

mha_status mha_portable_launch_forward(mha_context* ctx,
                                       const mha_portable_forward_params* params) {
  return mha::with_half_type(ctx, params->problem.dtype, [&](auto zero) {
    void (*kernel)(mha_portable_forward_params) = nullptr;
#define ROW(kDim, kGeneral, ...)                                                           \
  if (params->plan.dim == (kDim) && params->plan.general == (kGeneral)) {                  \
    kernel = mha::portable::portable_forward<decltype(zero), kDim, kGeneral, __VA_ARGS__>; \
  }
    MHA_PORTABLE_FORWARD_INSTANCES(ROW)
#undef ROW
    return mha::launch(ctx, kernel, mha::portable::launch_shape(params->plan), *params);
  });
}
