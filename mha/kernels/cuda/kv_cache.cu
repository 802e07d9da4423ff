// A warp moves one head of one token, of the keys or of the values as blockIdx.y says.
#include "mha/kernels/kv_cache.h"

#include "mha/kernels/cuda/launch.cuh"
#include "mha/kernels/cuda/ptx.cuh"

namespace mha {
namespace {

constexpr int kWarps = 4;

struct Params {
  mha_kv_cache_problem problem;
  bool copies[2];  // for k and v: whether whole 16-byte words move as they are
};

__device__ __forceinline__ mha_quantizer fit_head(const mha_cache_side& side, const mha_tensor& t,
                                                  int64_t first, int lane) {
  float low = INFINITY;
  float high = -INFINITY;
  for (int d = lane; d < t.shape[3]; d += 32) {
    const float x = mha_load(t.data, t.dtype, first + d * t.stride[3]);
    low = fminf(low, x);
    high = fmaxf(high, x);
  }
  return mha_kv_cache_fit(&side, -warp_max(-low), warp_max(high));
}

__device__ __forceinline__ void copy_words(void* to, const void* from, int64_t bytes, int lane) {
  for (int word = lane; word < bytes / 16; word += 32) {
    static_cast<uint4*>(to)[word] = static_cast<const uint4*>(from)[word];
  }
}

__device__ __forceinline__ void move_head(const mha_kv_cache_problem& p, const mha_cache_side& side,
                                          const mha_tensor& t, bool copies, int row, int head) {
  const mha_token_place place = mha_place_of_row(&p.rows, row, p.fault);
  const mha_cache_slot slot = mha_kv_cache_slot_of_row(&p, place);
  if (slot.page < 0 || t.data == nullptr) return;
  const int lane = threadIdx.x % 32;
  const int64_t first = mha_head_index(&t, place, head);
  void* cached = mha_cache_row(&side, slot, head);
  if (copies) {
    void* plain = static_cast<char*>(t.data) + first * side.element_bytes;
    copy_words(p.gather ? plain : cached, p.gather ? cached : plain,
               t.shape[3] * side.element_bytes, lane);
    return;
  }
  const mha_quantizer quantizer =
      p.compute_scales ? fit_head(side, t, first, lane) : mha_cache_quantizer(&side, slot, head);
  if (p.compute_scales && lane == 0) mha_kv_cache_set_quantizer(&side, slot, head, quantizer);
  for (int d = lane; d < t.shape[3]; d += 32) {
    const int64_t at = first + d * t.stride[3];
    if (p.gather) {
      mha_store(t.data, t.dtype, at, mha_cache_load(&side, cached, d, quantizer));
    } else {
      mha_cache_store(&side, cached, d, quantizer, mha_load(t.data, t.dtype, at));
    }
  }
}

__global__ void __launch_bounds__(kWarps * 32) kv_cache_kernel(const Params params) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const mha_kv_cache_problem& p = params.problem;
  const int heads = p.cache.kv_heads;
  for (int64_t item = blockIdx.x * kWarps + threadIdx.x / 32; item < int64_t{p.rows.rows} * heads;
       item += gridDim.x * kWarps) {
    if (blockIdx.y == 0) {
      move_head(p, p.cache.k, p.k, params.copies[0], item / heads, item % heads);
    } else {
      move_head(p, p.cache.v, p.v, params.copies[1], item / heads, item % heads);
    }
  }
}

bool can_copy_words(const mha_cache_side& side, const mha_tensor& t) {
  const int64_t steps = t.stride[0] | t.stride[1] | t.stride[2] | t.shape[3];
  return t.dtype == side.dtype && mha_cache_rows_are_aligned(&side) && t.stride[3] == 1 &&
         steps % (16 / side.element_bytes) == 0 && mha_is_aligned(t.data, 16);
}

}  // namespace
}  // namespace mha

mha_status mha_kv_cache_cuda(mha_context* ctx, const mha_kv_cache_problem* p) {
  using namespace mha;
  const Params params = {*p, {can_copy_words(p->cache.k, p->k), can_copy_words(p->cache.v, p->v)}};
  LaunchShape shape = striding_shape(int64_t{32} * p->rows.rows * p->cache.kv_heads, 32 * kWarps);
  shape.grid.y = 2;
  return launch(ctx, kv_cache_kernel, shape, params);
}
