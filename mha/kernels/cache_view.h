// A checked cache (mha/cache.h) as CPU and GPU kernels see it, by value. Reading a key goes:
//
//   mha_cached_sequence s = mha_cache_sequence(&cache, batch, queries, fault);
//   mha_cache_slot slot = mha_cache_slot_of(&cache, &s, token, fault);   // token < s.keys
//   if (slot.page < 0) skip the token;
//   const void* row = mha_cache_row(&cache.k, slot, head);
//   mha_quantizer quantizer = mha_cache_quantizer(&cache.k, slot, head);
//   float x = mha_cache_load(&cache.k, row, d, quantizer);
#ifndef MHA_KERNELS_CACHE_VIEW_H_
#define MHA_KERNELS_CACHE_VIEW_H_

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "mha/cache.h"
#include "mha/kernels/element.h"
#include "mha/private/context.h"
#include "mha/private/size.h"

// Scales or zero points. NULL data means absent; broadcast axes have stride 0.
typedef struct {
  float* data;
  int64_t page, token, head;
} mha_scale_view;

// The keys or the values. Strides count elements, and are 0 where the extent is 1.
typedef struct {
  mha_dtype dtype;
  int32_t element_bytes;
  void* pool;               // NULL with pointer tables
  const int64_t* pointers;  // NULL with a pool
  int64_t pointer_stride, layer_offset;
  int64_t page, token, head, dim;
  mha_scale_view scale, zero_point;
} mha_cache_side;

typedef struct {
  mha_dtype dtype;  // MHA_ABSENT in a zeroed view: there is no cache
  int32_t batch, kv_heads, dim, value_dim;
  int32_t pages, page_size;
  int32_t page_shift;  // log2(page_size), or -1 if that is no integer
  int32_t capacity;    // no sequence has more tokens
  mha_cache_queries queries;
  mha_cache_side k, v;

  const int32_t* lengths;
  const uint8_t* finished;
  const int32_t* page_ids;
  const int32_t* page_offsets;
  int64_t length_stride, finished_stride, offset_stride;
  int64_t id_batch_stride, id_stride;  // without page_ids, an entry's index is its page
  int32_t entries;                     // of one sequence; with page_offsets, of all
} mha_cache_view;

typedef struct {
  int64_t first_entry;
  int32_t capacity;  // the tokens that its pages hold
  int32_t length;    // already cached, within [0, capacity]
  int32_t keys;      // what attention reads, within [0, capacity]
  int32_t shift;     // the position of its first query, when aligned bottom-right
  bool finished;     // the other fields are then 0
} mha_cached_sequence;

// Where a token lies. A negative page was bad, and has been flagged.
typedef struct {
  int32_t page, row;
} mha_cache_slot;

typedef struct {
  float scale, zero_point;
} mha_quantizer;

MHA_INLINE bool mha_cache_is_quantized(mha_dtype dtype) {
  return dtype == MHA_I8 || dtype == MHA_U8;
}

// `queries` is the sequence's own count, or 0 outside attention. Bad data is clamped and flagged.
MHA_INLINE mha_cached_sequence mha_cache_sequence(const mha_cache_view* c, int32_t batch,
                                                  int32_t queries, int32_t* fault) {
  mha_cached_sequence s = {0, 0, 0, 0, 0, false};
  const int32_t given = c->lengths[batch * c->length_stride];
  s.finished = c->finished != NULL && c->finished[batch * c->finished_stride] != 0;
  if (s.finished) return s;
  s.first_entry = batch * c->id_batch_stride;
  s.capacity = c->capacity;
  if (c->page_offsets != NULL) {
    const int32_t first = c->page_offsets[batch * c->offset_stride];
    const int32_t last = c->page_offsets[(batch + 1) * c->offset_stride];
    const bool valid = first >= 0 && first <= last && last <= c->entries;
    if (!valid) *fault = MHA_FAULT_OFFSETS;
    s.first_entry = valid ? first * c->id_stride : 0;
    s.capacity = valid ? (int32_t)mha_min((int64_t)(last - first) * c->page_size, c->capacity) : 0;
  }
  s.length = mha_min32(mha_max32(given, 0), s.capacity);
  if (s.length != given) *fault = MHA_FAULT_LENGTH;
  const int32_t wanted = s.length + (c->queries == MHA_QUERIES_APPENDED ? queries : 0);
  s.keys = mha_min32(wanted, s.capacity);
  if (s.keys != wanted) *fault = MHA_FAULT_CAPACITY;
  s.shift = s.length - (c->queries == MHA_QUERIES_COUNTED ? queries : 0);
  return s;
}

MHA_INLINE bool mha_cache_has_page(const mha_cache_side* side, int32_t page) {
  if (side->pointers == NULL) return true;
  const int64_t address = side->pointers[page * side->pointer_stride];
  return address != 0 && address % 16 == 0;
}

MHA_INLINE int32_t mha_cache_page_number(const mha_cache_view* c, int32_t token) {
  return c->page_shift >= 0 ? token >> c->page_shift : token / c->page_size;
}

// What the page table holds for a token, unchecked. Needs 0 <= token < s->capacity.
MHA_INLINE int32_t mha_cache_page_id(const mha_cache_view* c, const mha_cached_sequence* s,
                                     int32_t token) {
  const int64_t entry = s->first_entry + mha_cache_page_number(c, token) * c->id_stride;
  return c->page_ids != NULL ? c->page_ids[entry] : (int32_t)entry;
}

// The slot of a token, given its page id.
MHA_INLINE mha_cache_slot mha_cache_slot_in(const mha_cache_view* c, int32_t id, int32_t token,
                                            int32_t* fault) {
  mha_cache_slot slot = {id, token - mha_cache_page_number(c, token) * c->page_size};
  if ((uint32_t)id < (uint32_t)c->pages && mha_cache_has_page(&c->k, id) &&
      mha_cache_has_page(&c->v, id)) {
    return slot;
  }
  *fault = MHA_FAULT_PAGE;
  slot.page = -1;
  return slot;
}

MHA_INLINE mha_cache_slot mha_cache_slot_of(const mha_cache_view* c, const mha_cached_sequence* s,
                                            int32_t token, int32_t* fault) {
  return mha_cache_slot_in(c, mha_cache_page_id(c, s, token), token, fault);
}

// The first element of one head of a token. Needs slot.page >= 0.
MHA_INLINE void* mha_cache_row(const mha_cache_side* side, mha_cache_slot slot, int32_t head) {
  const int64_t within = slot.row * side->token + head * side->head;
  if (side->pointers == NULL) {
    return (char*)side->pool + (slot.page * side->page + within) * side->element_bytes;
  }
  const uintptr_t address = (uintptr_t)side->pointers[slot.page * side->pointer_stride];
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the table holds addresses.
  return (char*)address + (side->layer_offset + within) * side->element_bytes;
}

// Whether every row is dense and starts on a multiple of 16 bytes, as wide loads need.
MHA_INLINE bool mha_cache_rows_are_aligned(const mha_cache_side* side) {
  const int64_t steps = side->page | side->token | side->head | side->layer_offset;
  return side->dim == 1 && steps * side->element_bytes % 16 == 0 && mha_is_aligned(side->pool, 16);
}

MHA_INLINE float* mha_scale_at(const mha_scale_view* view, mha_cache_slot slot, int32_t head) {
  return view->data + slot.page * view->page + slot.row * view->token + head * view->head;
}

MHA_INLINE mha_quantizer mha_cache_quantizer(const mha_cache_side* side, mha_cache_slot slot,
                                             int32_t head) {
  mha_quantizer quantizer = {1.0F, 0.0F};
  if (side->scale.data != NULL) quantizer.scale = *mha_scale_at(&side->scale, slot, head);
  if (side->zero_point.data != NULL) {
    quantizer.zero_point = *mha_scale_at(&side->zero_point, slot, head);
  }
  return quantizer;
}

// The level of x, from -128 to 127. NaN gives 0.
MHA_INLINE int32_t mha_quantize(float x, mha_quantizer quantizer) {
  const float steps = mha_divide(x - quantizer.zero_point, quantizer.scale);
  if (steps >= 127.0F) return 127;
  if (steps > -128.0F) return (int32_t)rintf(steps);
  return steps <= -128.0F ? -128 : 0;
}

// Element d of a row, dequantised.
MHA_INLINE float mha_cache_load(const mha_cache_side* side, const void* row, int32_t d,
                                mha_quantizer quantizer) {
  if (!mha_cache_is_quantized(side->dtype)) return mha_load(row, side->dtype, d * side->dim);
  const int32_t byte = ((const uint8_t*)row)[d * side->dim];
  const int32_t level = (side->dtype == MHA_I8 ? byte ^ 0x80 : byte) - 128;
  return (float)level * quantizer.scale + quantizer.zero_point;
}

MHA_INLINE void mha_cache_store(const mha_cache_side* side, void* row, int32_t d,
                                mha_quantizer quantizer, float x) {
  if (mha_cache_is_quantized(side->dtype)) {
    const int32_t level = mha_quantize(x, quantizer);
    ((uint8_t*)row)[d * side->dim] = (uint8_t)(side->dtype == MHA_I8 ? level : level + 128);
  } else {
    mha_store(row, side->dtype, d * side->dim, x);
  }
}

#endif  // MHA_KERNELS_CACHE_VIEW_H_
