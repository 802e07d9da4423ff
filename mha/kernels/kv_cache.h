// The seam of append and gather, and the steps that both devices share.
#ifndef MHA_KERNELS_KV_CACHE_H_
#define MHA_KERNELS_KV_CACHE_H_

#include "mha/kernels/cache_view.h"
#include "mha/kernels/tokens.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  mha_cache_view cache;
  mha_token_rows rows;
  mha_tensor k, v;  // NULL data if absent
  bool gather, compute_scales;
  int32_t* fault;
} mha_kv_cache_problem;

typedef mha_status mha_kv_cache_kernel(mha_context* ctx, const mha_kv_cache_problem* p);
mha_kv_cache_kernel mha_kv_cache_cpu, mha_kv_cache_cuda;

// The slot that a row goes to or comes from; its page is negative if the row is to be skipped.
MHA_INLINE mha_cache_slot mha_kv_cache_slot_of_row(const mha_kv_cache_problem* p,
                                                   mha_token_place place) {
  const mha_cache_slot none = {-1, 0};
  if (place.sequence < 0) return none;
  const mha_cache_view* cache = &p->cache;
  const mha_cached_sequence s = mha_cache_sequence(cache, place.sequence, 0, p->fault);
  if (s.finished) return none;
  if (p->gather) {
    if (s.length > p->rows.tokens) *p->fault = MHA_FAULT_LENGTH;
    return place.index < s.length ? mha_cache_slot_of(cache, &s, place.index, p->fault) : none;
  }
  // A length that had to be clamped would put the new tokens over old ones.
  if (s.length != cache->lengths[place.sequence * cache->length_stride]) return none;
  if (s.length + place.index >= s.capacity) {
    *p->fault = MHA_FAULT_CAPACITY;
    return none;
  }
  return mha_cache_slot_of(cache, &s, s.length + place.index, p->fault);
}

// The quantizer for a head whose values span [low, high]. Its scale is never 0.
MHA_INLINE mha_quantizer mha_kv_cache_fit(const mha_cache_side* side, float low, float high) {
  mha_quantizer quantizer = {mha_divide(fmaxf(-low, high), 127.0F), 0.0F};
  if (side->zero_point.data != NULL) {
    quantizer.scale = mha_divide(high, 255.0F) - mha_divide(low, 255.0F);
    quantizer.zero_point = low + 128.0F * quantizer.scale;
  }
  quantizer.scale = fmaxf(quantizer.scale, 1e-30F);
  return quantizer;
}

MHA_INLINE void mha_kv_cache_set_quantizer(const mha_cache_side* side, mha_cache_slot slot,
                                           int32_t head, mha_quantizer quantizer) {
  *mha_scale_at(&side->scale, slot, head) = quantizer.scale;
  if (side->zero_point.data != NULL) {
    *mha_scale_at(&side->zero_point, slot, head) = quantizer.zero_point;
  }
}

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_KV_CACHE_H_
