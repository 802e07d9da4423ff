// Integer arithmetic on sizes and addresses.
#ifndef MHA_PRIVATE_SIZE_H_
#define MHA_PRIVATE_SIZE_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "mha/private/inline.h"

// Sizes saturate here, and so do negative ones: one comparison at the end of a formula then finds
// an overflow anywhere in it.
#define MHA_TOO_LARGE (INT64_C(1) << 56)

static inline bool mha_is_size(int64_t n) { return n >= 0 && n < MHA_TOO_LARGE; }

static inline int64_t mha_size_add(int64_t a, int64_t b) {
  return mha_is_size(a | b) && mha_is_size(a + b) ? a + b : MHA_TOO_LARGE;
}

static inline int64_t mha_size_mul(int64_t a, int64_t b) {
  if ((uint64_t)(a | b) < 1 << 28) return a * b;  // Every call checks dozens of such products.
  if (!mha_is_size(a | b)) return MHA_TOO_LARGE;
  // The rounded product is close enough to show that the exact one fits 63 bits.
  if ((double)a * (double)b > 2.0 * (double)MHA_TOO_LARGE) return MHA_TOO_LARGE;
  return mha_is_size(a * b) ? a * b : MHA_TOO_LARGE;
}

MHA_INLINE int64_t mha_min(int64_t a, int64_t b) { return a < b ? a : b; }
MHA_INLINE int64_t mha_max(int64_t a, int64_t b) { return a > b ? a : b; }
MHA_INLINE int32_t mha_min32(int32_t a, int32_t b) { return a < b ? a : b; }
MHA_INLINE int32_t mha_max32(int32_t a, int32_t b) { return a > b ? a : b; }
MHA_INLINE int64_t mha_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
MHA_INLINE int64_t mha_round_up(int64_t a, int64_t b) { return mha_ceil_div(a, b) * b; }

MHA_INLINE bool mha_is_aligned(const void* pointer, size_t bytes) {
  return (uintptr_t)pointer % bytes == 0;
}

// Goes through an integer, since while measuring a pointer may be NULL (it stays so) or made up.
static inline void* mha_offset_pointer(const void* pointer, int64_t bytes) {
  if (pointer == NULL) return NULL;
  return (void*)((uintptr_t)pointer + (uintptr_t)bytes);  // NOLINT(performance-no-int-to-ptr)
}

#endif  // MHA_PRIVATE_SIZE_H_
