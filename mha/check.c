#include "mha/private/check.h"

#include <stdio.h>

typedef struct {
  char text[96];
} label;

static label describe_shape(int32_t rank, const int64_t* shape) {
  label result = {"["};
  size_t length = 1;
  for (int32_t axis = 0; axis < rank; ++axis) {
    length += (size_t)snprintf(result.text + length, sizeof result.text - length, "%s%" PRId64,
                               axis > 0 ? ", " : "", shape[axis]);
  }
  result.text[length] = ']';
  return result;
}

static label describe_dtypes(uint32_t dtypes) {
  label result = {""};
  size_t length = 0;
  for (mha_dtype dtype = 1; mha_dtype_size(dtype) > 0; ++dtype) {
    if ((dtypes & MHA_ONLY(dtype)) == 0) continue;
    length += (size_t)snprintf(result.text + length, sizeof result.text - length, "%s%s",
                               length > 0 ? " or " : "", mha_dtype_name(dtype));
  }
  return result;
}

static mha_status check_shape(mha_context* ctx, const mha_operand* operand, int64_t count) {
  const mha_tensor* t = operand->tensor;
  const bool broadcast = (operand->flags & MHA_BROADCAST) != 0;
  MHA_REQUIRE(ctx, t->rank >= 0 && t->rank <= MHA_MAX_RANK,
              "%s has rank %d, expected 0 to 4 (a view helper gives -1 for bad arguments)",
              operand->name, (int)t->rank);
  MHA_REQUIRE(ctx, count >= 0,
              "%s has shape %s, expected no negative extent and a size that does not overflow 2^56",
              operand->name, describe_shape(t->rank, t->shape).text);
  if (operand->rank == MHA_ANY) return MHA_OK;
  MHA_REQUIRE(ctx, broadcast ? t->rank <= operand->rank : t->rank == operand->rank,
              "%s has rank %d, expected %s%d", operand->name, (int)t->rank,
              broadcast ? "at most " : "", (int)operand->rank);
  for (int32_t axis = 0; axis < t->rank; ++axis) {
    const int64_t wanted = operand->shape[axis + operand->rank - t->rank];
    MHA_REQUIRE(
        ctx, wanted == MHA_ANY || t->shape[axis] == wanted || (broadcast && t->shape[axis] == 1),
        "%s has shape %s, expected %" PRId64 "%s on axis %d", operand->name,
        describe_shape(t->rank, t->shape).text, wanted, broadcast ? " or 1" : "", (int)axis);
  }
  return MHA_OK;
}

// True when each axis steps over all that the axes with smaller strides span.
static bool has_distinct_elements(const mha_tensor* t) {
  for (int32_t axis = 0; axis < t->rank; ++axis) {
    if (t->shape[axis] == 1) continue;
    int64_t span = 1;
    for (int32_t other = 0; other < t->rank; ++other) {
      if (other != axis && t->stride[other] <= t->stride[axis]) {
        span += (t->shape[other] - 1) * t->stride[other];
      }
    }
    if (t->stride[axis] < span) return false;
  }
  return true;
}

static const char* stride_problem(const mha_operand* operand, int64_t span) {
  const mha_tensor* t = operand->tensor;
  if (span == MHA_TOO_LARGE) {
    return "none negative and a span that does not overflow 2^56 bytes";
  }
  if ((operand->flags & MHA_CONTIGUOUS) && !mha_tensor_is_contiguous(*t)) {
    return "a contiguous tensor";
  }
  if ((operand->flags & MHA_OUTPUT) && !has_distinct_elements(t)) {
    return "an output that does not overlap itself";
  }
  return NULL;
}

// Nearly every operand passes this one quick look, and is spared the checks that say what is wrong.
// It wants the full rank, and sizes too small to overflow.
static bool is_plainly_right(const mha_operand* operand, int64_t* span) {
  const mha_tensor* t = operand->tensor;
  const uint64_t size = mha_dtype_size(t->dtype);
  if (size == 0 || !(operand->dtypes & MHA_ONLY(t->dtype)) || t->rank != operand->rank ||
      t->rank < 0 || t->rank > MHA_MAX_RANK || t->data == NULL ||
      ((uintptr_t)t->data & (size - 1)) != 0 || (operand->flags & MHA_CONTIGUOUS)) {
    return false;
  }
  uint64_t elements = 1;
  uint64_t reach = 1;
  bool is_nested = true;  // each axis steps over all that follow it
  for (int32_t axis = t->rank - 1; axis >= 0; --axis) {
    const uint64_t last = (uint64_t)t->shape[axis] - 1;
    const uint64_t stride = (uint64_t)t->stride[axis];
    if ((last >> 20 | stride >> 30 | elements >> 35) != 0) return false;
    if (operand->shape[axis] != t->shape[axis] && operand->shape[axis] != MHA_ANY) return false;
    is_nested &= last == 0 || stride >= reach;
    elements *= last + 1;
    reach += last * stride;
  }
  *span = (int64_t)(reach * size);
  return is_nested || !(operand->flags & MHA_OUTPUT) || has_distinct_elements(t);
}

// *span gets the bytes that the operand's memory spans: 0 if it has none.
static mha_status check_operand(mha_context* ctx, const mha_operand* operand, int64_t* span) {
  const mha_tensor* t = operand->tensor;
  if (is_plainly_right(operand, span)) return MHA_OK;
  *span = 0;
  if (!mha_is_present(t)) {
    MHA_REQUIRE(ctx, operand->flags & MHA_OPTIONAL, "%s is absent (dtype 0), expected a tensor",
                operand->name);
    return MHA_OK;
  }
  MHA_REQUIRE(ctx, mha_dtype_size(t->dtype) > 0 && (operand->dtypes & MHA_ONLY(t->dtype)),
              "%s has dtype %s, expected %s", operand->name, mha_dtype_name(t->dtype),
              describe_dtypes(operand->dtypes).text);
  const int64_t count = mha_tensor_count(*t);
  MHA_TRY(check_shape(ctx, operand, count));
  if (count == 0) return MHA_OK;
  *span = mha_tensor_span(t);
  const char* wanted = stride_problem(operand, *span);
  MHA_REQUIRE(ctx, wanted == NULL, "%s has strides %s, expected %s", operand->name,
              describe_shape(t->rank, t->stride).text, wanted);
  MHA_REQUIRE(ctx, t->data != NULL || ctx->mode == MHA_MODE_MEASURE,
              "%s.data is NULL, expected %" PRId64 " elements", operand->name, count);
  MHA_REQUIRE(ctx, mha_is_aligned(t->data, mha_dtype_size(t->dtype)),
              "%s.data is %p, expected an address aligned to its %s elements", operand->name,
              t->data, mha_dtype_name(t->dtype));
  return MHA_OK;
}

static bool is_same_view(const mha_tensor* a, const mha_tensor* b) {
  if (a->data != b->data || a->dtype != b->dtype || a->rank != b->rank) return false;
  for (int32_t axis = 0; axis < a->rank; ++axis) {
    if (a->shape[axis] != b->shape[axis]) return false;
    if (a->shape[axis] > 1 && a->stride[axis] != b->stride[axis]) return false;
  }
  return true;
}

static bool runs_in_place(const mha_operand* output, const mha_tensor* other) {
  for (size_t i = 0; i < MHA_COUNT(output->in_place); ++i) {
    if (output->in_place[i] == other) return is_same_view(output->tensor, other);
  }
  return false;
}

static bool lie_apart(const mha_tensor* a, int64_t a_span, const mha_tensor* b, int64_t b_span) {
  const uintptr_t distance = (uintptr_t)b->data - (uintptr_t)a->data;
  return distance >= (uint64_t)a_span && 0 - distance >= (uint64_t)b_span;
}

enum { kRememberedSpans = 32 };

mha_status mha_check_operands(mha_context* ctx, const mha_operand* operands, size_t count) {
  // Most pairs lie far apart, which their spans show at once. That is most of a call's host time.
  int64_t spans[kRememberedSpans + 1];
  for (size_t i = 0; i < count; ++i) {
    MHA_TRY(check_operand(ctx, &operands[i], &spans[mha_min((int64_t)i, kRememberedSpans)]));
  }
  for (const mha_operand* output = operands; output < operands + count; ++output) {
    if (!(output->flags & MHA_OUTPUT) || !mha_is_present(output->tensor)) continue;
    for (const mha_operand* other = operands; other < operands + count; ++other) {
      if (other == output || !mha_is_present(other->tensor)) continue;
      if (count <= kRememberedSpans && lie_apart(output->tensor, spans[output - operands],
                                                 other->tensor, spans[other - operands])) {
        continue;
      }
      MHA_REQUIRE(ctx,
                  runs_in_place(output, other->tensor) || runs_in_place(other, output->tensor) ||
                      !mha_tensors_overlap(output->tensor, other->tensor),
                  "%s overlaps %s, expected separate memory", output->name, other->name);
    }
  }
  return MHA_OK;
}

mha_status mha_check_rate(mha_context* ctx, const char* name, float rate) {
  MHA_REQUIRE(ctx, rate >= 0.0F && rate < 1.0F, "%s is %g, expected a rate in [0, 1)", name,
              (double)rate);
  return MHA_OK;
}

mha_status mha_check_rng(mha_context* ctx, const mha_rng* rng) {
  MHA_REQUIRE(ctx, mha_is_aligned(rng->device_state, sizeof(uint64_t)),
              "rng.device_state is %p, expected a multiple of 8", (const void*)rng->device_state);
  return MHA_OK;
}
