// The stack is a range of offsets, and every block covers that range from 0. So growing never moves
// anything: takes below the top stay in the older block, and new ones use the same offsets of the
// newer.
#include "mha/scratch.h"

#include <stdlib.h>

#include "mha/private/check.h"
#include "mha/private/device.h"

typedef struct block {
  void* memory;
  size_t bytes;
  bool used;  // Something was taken from it, so a pointer or a graph may refer to it.
  struct block* older;
} block;

struct mha_scratch {
  mha_memory_source source;
  size_t owners;
  size_t top;
  block* newest;
  block wrapped;  // The caller's memory, if any.
};

// Takes made while measuring get addresses from here: aligned, distinct, and far from real memory.
static const uintptr_t kImaginaryBase = UINTPTR_MAX / 4 + 1;

mha_scratch* mha_scratch_new(const mha_memory_source* memory) {
  mha_scratch* scratch = malloc(sizeof *scratch);
  if (scratch != NULL) *scratch = (mha_scratch){.source = *memory, .owners = 1};
  return scratch;
}

static void free_blocks(const mha_scratch* scratch, block* first) {
  while (first != NULL) {
    block* older = first->older;
    mha_device_free(&scratch->source, first->memory);
    free(first);
    first = older;
  }
}

void mha_scratch_retain(mha_scratch* scratch) {
  if (scratch != NULL) ++scratch->owners;
}

void mha_scratch_drop(mha_scratch* scratch) {
  if (scratch == NULL || --scratch->owners > 0) return;
  free_blocks(scratch, scratch->newest);
  free(scratch);
}

size_t mha_scratch_capacity(const mha_scratch* scratch) {
  if (scratch == NULL) return 0;
  if (scratch->wrapped.memory != NULL) return scratch->wrapped.bytes;
  return scratch->newest != NULL ? scratch->newest->bytes : 0;
}

mha_scratch* mha_context_scratch(const mha_context* ctx) {
  return ctx != NULL ? ctx->scratch : NULL;
}

static mha_status require_idle(mha_context* ctx) {
  if (ctx == NULL) return MHA_INVALID_ARGUMENT;
  MHA_REQUIRE(ctx, ctx->scratch->top == 0, "scratch has %zu bytes taken, expected none",
              ctx->scratch->top);
  return MHA_OK;
}

mha_status mha_context_set_scratch(mha_context* ctx, mha_scratch* scratch) {
  MHA_REQUIRE_POINTER(ctx, scratch);
  MHA_TRY(require_idle(ctx));
  MHA_REQUIRE(
      ctx,
      scratch->source.device == ctx->memory.device && scratch->source.index == ctx->memory.index,
      "scratch is on another device, expected the context's");
  mha_scratch_retain(scratch);
  mha_scratch_drop(ctx->scratch);
  ctx->scratch = scratch;
  return MHA_OK;
}

// The memory comes from the scratch's own source, which need not be this context's allocator.
static mha_status allocate_block(mha_context* ctx, block* fresh) {
  const mha_allocator own = ctx->memory.allocator;
  ctx->memory.allocator = ctx->scratch->source.allocator;
  const mha_status status = mha_device_allocate(ctx, fresh->bytes, &fresh->memory);
  ctx->memory.allocator = own;
  return status;
}

static mha_status grow(mha_context* ctx, size_t needed) {
  mha_scratch* scratch = ctx->scratch;
  const size_t capacity = mha_scratch_capacity(scratch);
  bool capturing = false;
  MHA_TRY(mha_device_is_capturing(ctx, &capturing));
  if (capturing || scratch->wrapped.memory != NULL) {
    return mha_context_fail(
        ctx, MHA_OUT_OF_MEMORY, "scratch has %zu bytes, %zu are needed, and it cannot grow: %s",
        capacity, needed,
        capturing ? "the stream is being captured" : "it wraps the caller's memory");
  }
  block* fresh = malloc(sizeof *fresh);
  if (fresh == NULL) return mha_context_fail(ctx, MHA_OUT_OF_MEMORY, "out of host memory");

  // Used blocks stay, so they grow by half at least: their sum is then within three times the last.
  block* last = scratch->newest;
  const size_t roomy = last != NULL && last->used ? capacity + capacity / 2 : 0;
  *fresh = (block){.bytes = needed > roomy ? needed : roomy, .older = last};
  const mha_status status = allocate_block(ctx, fresh);
  if (status != MHA_OK) {
    free(fresh);
    return status;
  }
  if (last != NULL && !last->used) {
    fresh->older = last->older;
    last->older = NULL;
    free_blocks(scratch, last);
  }
  scratch->newest = fresh;
  return MHA_OK;
}

static size_t aligned(size_t bytes) {
  return (size_t)mha_round_up((int64_t)bytes, MHA_SCRATCH_ALIGNMENT);
}

mha_status mha_scratch_reserve(mha_context* ctx, size_t bytes) {
  if (ctx == NULL) return MHA_INVALID_ARGUMENT;
  const size_t top = ctx->scratch->top;
  if (bytes >= (uint64_t)MHA_TOO_LARGE || top + bytes >= (uint64_t)MHA_TOO_LARGE) {
    return mha_context_fail(ctx, MHA_OUT_OF_MEMORY,
                            "scratch was asked for %zu bytes, expected less than 2^56", bytes);
  }
  const size_t needed = top + aligned(bytes);
  if (ctx->mode != MHA_MODE_RUN) {
    if (needed > ctx->measured_peak) ctx->measured_peak = needed;
    return MHA_OK;
  }
  return needed <= mha_scratch_capacity(ctx->scratch) ? MHA_OK : grow(ctx, needed);
}

size_t mha_scratch_mark(const mha_context* ctx) { return ctx != NULL ? ctx->scratch->top : 0; }

mha_status mha_scratch_take(mha_context* ctx, size_t bytes, void** memory) {
  MHA_REQUIRE_POINTER(ctx, memory);
  *memory = NULL;
  if (bytes == 0) return MHA_OK;
  MHA_TRY(mha_scratch_reserve(ctx, bytes));
  mha_scratch* scratch = ctx->scratch;
  if (ctx->mode == MHA_MODE_RUN) {
    block* current = scratch->wrapped.memory != NULL ? &scratch->wrapped : scratch->newest;
    current->used = true;
    *memory = (char*)current->memory + scratch->top;
  } else {
    *memory = (void*)(kImaginaryBase + scratch->top);  // NOLINT(performance-no-int-to-ptr)
  }
  scratch->top += aligned(bytes);
  return MHA_OK;
}

mha_status mha_scratch_take_tensor(mha_context* ctx, mha_tensor* tensor) {
  MHA_REQUIRE_POINTER(ctx, tensor);
  MHA_REQUIRE(ctx, mha_tensor_is_contiguous(*tensor),
              "tensor is strided, malformed or too large, expected a contiguous view");
  return mha_scratch_take(ctx, mha_tensor_bytes(*tensor), &tensor->data);
}

void mha_scratch_release(mha_context* ctx, size_t mark) {
  if (ctx != NULL && mark < ctx->scratch->top) ctx->scratch->top = mark;
}

mha_status mha_scratch_trim(mha_context* ctx) {
  MHA_TRY(require_idle(ctx));
  MHA_TRY(mha_device_wait(ctx));
  block* newest = ctx->scratch->newest;
  if (newest != NULL) {
    free_blocks(ctx->scratch, newest->older);
    newest->older = NULL;
  }
  return MHA_OK;
}

mha_status mha_scratch_wrap(mha_context* ctx, void* memory, size_t bytes) {
  MHA_TRY(require_idle(ctx));
  const size_t alignment = ctx->memory.device == MHA_DEVICE_CUDA ? MHA_SCRATCH_ALIGNMENT : 16;
  MHA_REQUIRE(ctx, mha_is_aligned(memory, alignment), "memory is %p, expected a multiple of %zu",
              memory, alignment);
  MHA_REQUIRE(ctx, memory != NULL || bytes == 0, "memory is NULL, expected %zu bytes", bytes);
  ctx->scratch->wrapped = (block){.memory = memory, .bytes = bytes};
  return MHA_OK;
}

static void begin_dry_run(mha_context* ctx, mha_mode mode) {
  ctx->mode = mode;
  ctx->measured_base = ctx->measured_peak = ctx->scratch->top;
}

static size_t end_dry_run(mha_context* ctx) {
  ctx->mode = MHA_MODE_RUN;
  mha_scratch_release(ctx, ctx->measured_base);
  return ctx->measured_peak - ctx->measured_base;
}

mha_status mha_scratch_begin_measuring(mha_context* ctx) {
  if (ctx == NULL) return MHA_INVALID_ARGUMENT;
  MHA_REQUIRE(ctx, ctx->mode == MHA_MODE_RUN, "ctx is measuring already");
  begin_dry_run(ctx, MHA_MODE_MEASURE);
  return MHA_OK;
}

size_t mha_scratch_end_measuring(mha_context* ctx) {
  return ctx != NULL && ctx->mode == MHA_MODE_MEASURE ? end_dry_run(ctx) : 0;
}

bool mha_scratch_is_measuring(const mha_context* ctx) {
  return ctx != NULL && ctx->mode != MHA_MODE_RUN;
}

bool mha_scratch_affords(mha_context* ctx, mha_block run, const void* user) {
  if (ctx->mode == MHA_MODE_MEASURE) return true;
  bool is_fixed = ctx->scratch->wrapped.memory != NULL;
  if (!is_fixed && mha_device_is_capturing(ctx, &is_fixed) == MHA_OK && !is_fixed) return true;
  // A rehearsal may be under way already.
  const mha_mode mode = ctx->mode;
  const size_t base = ctx->measured_base;
  const size_t peak = ctx->measured_peak;
  begin_dry_run(ctx, MHA_MODE_REHEARSE);
  const bool fits =
      run(ctx, user) == MHA_OK && ctx->measured_peak <= mha_scratch_capacity(ctx->scratch);
  end_dry_run(ctx);
  ctx->mode = mode;
  ctx->measured_base = base;
  ctx->measured_peak = peak;
  return fits;
}

mha_status mha_scratch_run_block(mha_context* ctx, mha_block run, const void* user) {
  MHA_REQUIRE_POINTER(ctx, run);
  const bool nested = ctx->in_block;
  if (!nested && ctx->mode == MHA_MODE_RUN) {
    begin_dry_run(ctx, MHA_MODE_REHEARSE);
    const mha_status rehearsal = run(ctx, user);
    const size_t bytes = end_dry_run(ctx);
    MHA_TRY(rehearsal);
    MHA_TRY(mha_scratch_reserve(ctx, bytes));
  }
  const size_t mark = mha_scratch_mark(ctx);
  ctx->in_block = true;
  const mha_status status = run(ctx, user);
  ctx->in_block = nested;
  mha_scratch_release(ctx, mark);
  return status;
}
