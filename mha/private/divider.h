// Division of a number below 2^31 by a multiplication (Granlund and Montgomery, PLDI 1994). A GPU
// has no instruction to divide integers.
#ifndef MHA_PRIVATE_DIVIDER_H_
#define MHA_PRIVATE_DIVIDER_H_

#include <stdint.h>

#include "mha/private/inline.h"

typedef struct {
  uint32_t multiplier, shift;
} mha_divider;

static inline mha_divider mha_divider_of(int64_t divisor) {
  uint32_t shift = 31;
  while (INT64_C(1) << (shift - 31) < divisor) ++shift;
  const mha_divider divider = {(uint32_t)((INT64_C(1) << shift) / divisor + 1), shift};
  return divider;
}

MHA_INLINE uint32_t mha_quotient(uint32_t n, mha_divider by) {
  return (uint32_t)((uint64_t)n * by.multiplier >> by.shift);
}

#endif  // MHA_PRIVATE_DIVIDER_H_
