// Argument checks. A layer describes its tensors in a table of operands and checks them in one
// call, so that all layers refuse the same faults in the same words.
#ifndef MHA_PRIVATE_CHECK_H_
#define MHA_PRIVATE_CHECK_H_

#include <inttypes.h>
#include <string.h>

#include "mha/private/context.h"
#include "mha/private/size.h"
#include "mha/rng.h"
#include "mha/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// Returns MHA_INVALID_ARGUMENT unless the condition holds. Messages read "<field> is <found>,
// expected <wanted>".
#define MHA_REQUIRE(ctx, condition, ...)                              \
  do {                                                                \
    if (!(condition)) {                                               \
      (void)mha_context_fail(ctx, MHA_INVALID_ARGUMENT, __VA_ARGS__); \
      return MHA_INVALID_ARGUMENT;                                    \
    }                                                                 \
  } while (0)

// How a public call begins: it also refuses a NULL context.
#define MHA_REQUIRE_POINTER(ctx, pointer) \
  MHA_REQUIRE(ctx, (ctx) != NULL && (pointer) != NULL, "%s is NULL", #pointer)

#define MHA_COUNT(array) (sizeof(array) / sizeof((array)[0]))

// Sets of dtypes. MHA_ONLY takes any value, checked or not.
#define MHA_ONLY(dtype) ((uint32_t)(dtype) < 32 ? 1U << (uint32_t)(dtype) % 32 : 0U)
#define MHA_FLOATS (MHA_ONLY(MHA_F32) | MHA_ONLY(MHA_F16) | MHA_ONLY(MHA_BF16))

enum { MHA_ANY = -1 };  // as a rank or an extent

enum {
  MHA_INPUT = 0,
  MHA_OUTPUT = 1,     // may not overlap itself or another operand
  MHA_OPTIONAL = 2,   // may be absent
  MHA_BROADCAST = 4,  // may have fewer axes, or extent 1; see mha_tensor_broadcast
  MHA_CONTIGUOUS = 8
};

typedef struct {
  const char* name;  // the field, as the caller spells it
  const mha_tensor* tensor;
  uint32_t flags;
  uint32_t dtypes;
  int32_t rank;
  int64_t shape[MHA_MAX_RANK];
  // For an output: operands whose very elements it may take (in place), though not part of them.
  const mha_tensor* in_place[2];
} mha_operand;

static inline bool mha_is_present(const mha_tensor* tensor) { return tensor->dtype != MHA_ABSENT; }

// An operand with the dtype and shape of `model`.
static inline mha_operand mha_operand_like(const char* name, const mha_tensor* tensor,
                                           uint32_t flags, const mha_tensor* model) {
  mha_operand operand = {name, tensor, flags, MHA_ONLY(model->dtype), model->rank, {0}, {0}};
  memcpy(operand.shape, model->shape, sizeof operand.shape);
  return operand;
}

// The same with another extent on the last axis, which the model must have been checked to have.
static inline mha_operand mha_rows_like(const char* name, const mha_tensor* tensor, uint32_t flags,
                                        const mha_tensor* model, int64_t width) {
  mha_operand operand = mha_operand_like(name, tensor, flags, model);
  operand.shape[model->rank - 1] = width;
  return operand;
}

// An output like `model` that may take the place of a or b, each of which may be NULL.
static inline mha_operand mha_output_like(const char* name, const mha_tensor* tensor,
                                          uint32_t flags, const mha_tensor* model,
                                          const mha_tensor* a, const mha_tensor* b) {
  mha_operand operand = mha_operand_like(name, tensor, flags, model);
  operand.in_place[0] = a;
  operand.in_place[1] = b;
  return operand;
}

// The product of all extents but the last, of a checked tensor; it saturates like any size.
static inline int64_t mha_row_count(const mha_tensor* tensor) {
  int64_t rows = 1;
  for (int32_t axis = 0; axis < tensor->rank - 1; ++axis) {
    rows = mha_size_mul(rows, tensor->shape[axis]);
  }
  return rows;
}

// Checks presence, dtype, rank, shape, strides, size and data, in the table's order, and then
// overlap. So later rows may take their shapes from the tensors of earlier rows.
mha_status mha_check_operands(mha_context* ctx, const mha_operand* operands, size_t count);

// A dropout rate: in [0, 1).
mha_status mha_check_rate(mha_context* ctx, const char* name, float rate);
mha_status mha_check_rng(mha_context* ctx, const mha_rng* rng);

// Whether two well-formed views share a byte. Interleaved views, such as the parts of a packed QKV
// tensor, do not.
bool mha_tensors_overlap(const mha_tensor* a, const mha_tensor* b);
// The bytes from a view's first element to the end of its last; MHA_TOO_LARGE on overflow.
int64_t mha_tensor_span(const mha_tensor* tensor);

#ifdef __cplusplus
}
#endif

#endif  // MHA_PRIVATE_CHECK_H_
