// Copies the pages of a cache to plain tensors, for a prefill (prefill.c). A block takes a
// run of one head's keys, eight threads to a key.
#include "mha/kernels/attention_keys.h"
#include "mha/kernels/cuda/attention/portable_blocks.cuh"

namespace mha::portable {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockKeys = 64;
// No family's tile has more keys. Those that share a tile with a visible key must not hold NaN.
constexpr int kWidestTile = 256;

template <typename T>
__device__ __forceinline__ void copy_row(T* target, mha_kv_row row, mha_dtype dtype, int dim) {
  for (int chunk = static_cast<int>(threadIdx.x % 8); chunk < dim / 8; chunk += 8) {
    uint4 values = make_uint4(0, 0, 0, 0);
    if (row.data != nullptr) {
      values = mha_cache_is_quantized(dtype)
                   ? dequantize<T>(static_cast<const uint2*>(row.data)[chunk], row.quantizer,
                                   dtype == MHA_I8)
                   : static_cast<const uint4*>(row.data)[chunk];
    }
    reinterpret_cast<uint4*>(target)[chunk] = values;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    portable_gather(const __grid_constant__ mha_portable_gather_params params) {
  wait_for_previous_kernel();
  const mha_attention_problem& p = params.problem;
  const int head = static_cast<int>(blockIdx.x % p.kv_heads);
  const int batch = static_cast<int>(blockIdx.x / p.kv_heads % p.batch);
  const int first_key = static_cast<int>(blockIdx.x / p.kv_heads / p.batch) * kBlockKeys;
  const mha_sequence s = mha_sequence_of(&p, batch);
  const bool is_copied = s.queries >= params.min_queries;
  if (first_key == 0 && head == 0 && threadIdx.x == 0) {
    params.query_lengths[batch] = is_copied ? s.queries : 0;
    params.key_lengths[batch] = is_copied ? s.keys : 0;
  }
  // The pages before the first query's window may have been freed. The first keys are still
  // cleared, since Hopper's queries that see nothing take a masked step there.
  const int begin = mha_key_band(&p, &s, 0).begin;
  const bool is_unread = first_key >= kWidestTile && first_key + kBlockKeys + kWidestTile <= begin;
  if (!is_copied || is_unread) return;

  const int end = mha_min32(first_key + kBlockKeys, s.keys);
  for (int key = first_key + static_cast<int>(threadIdx.x / 8); key < end; key += kThreads / 8) {
    mha_kv_row k = {};
    mha_kv_row v = {};
    if (key >= begin && !mha_key_is_padding(&p, &s, key)) {
      k = mha_kv_row_of(&p, &s, false, key, head);
      v = mha_kv_row_of(&p, &s, true, key, head);
    }
    copy_row(key_row<T>(params.k, s, key, head), k, p.cache.dtype, p.dim);
    copy_row(key_row<T>(params.v, s, key, head), v, p.cache.dtype, p.value_dim);
  }
}

}  // namespace
}  // namespace mha::portable

mha_status mha_portable_launch_gather(mha_context* ctx, const mha_portable_gather_params* params) {
  const mha_attention_problem& p = params->problem;
  const int64_t blocks =
      mha_ceil_div(p.keys.max_length, mha::portable::kBlockKeys) * p.batch * p.kv_heads;
  return mha::with_half_type(ctx, p.dtype, [&](auto zero) {
    return mha::launch(ctx, mha::portable::portable_gather<decltype(zero)>,
                       {dim3(static_cast<unsigned>(blocks)), mha::portable::kThreads, 0, true},
                       *params);
  });
}
