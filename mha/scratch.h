// The scratch is one stack of device memory for temporaries, shared by every layer of a context and
// by the caller's own blocks:
//
//   size_t mark = mha_scratch_mark(ctx);
//   mha_scratch_take(ctx, bytes, &hidden);
//   ... call layers, which take above `hidden` and give it back ...
//   mha_scratch_release(ctx, mark);
//
// No call assumes anything of its contents. It grows by adding a block, larger by half at least;
// older blocks live until trim or destruction, so pointers that were taken, and graphs that were
// captured, stay valid. It cannot grow when it wraps the caller's memory or while the stream is
// being captured: a shortfall is then MHA_OUT_OF_MEMORY before any launch, unless the call has a
// slower way that fits.
#ifndef MHA_SCRATCH_H_
#define MHA_SCRATCH_H_

#include <stdbool.h>
#include <stddef.h>

#include "mha/context.h"
#include "mha/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// Every take is rounded up to a multiple of this.
enum { MHA_SCRATCH_ALIGNMENT = 256 };

size_t mha_scratch_mark(const mha_context* ctx);
mha_status mha_scratch_take(mha_context* ctx, size_t bytes, void** memory);
// Takes room for a contiguous view whose data is still NULL, and sets its data.
mha_status mha_scratch_take_tensor(mha_context* ctx, mha_tensor* tensor);
// Gives back all that was taken since the mark.
void mha_scratch_release(mha_context* ctx, size_t mark);

// Makes sure that `bytes` more can be taken without growing.
mha_status mha_scratch_reserve(mha_context* ctx, size_t bytes);
// Waits for queued work and frees every block but the largest, which ends the life of graphs that
// were captured before the last growth. Nothing may be taken.
mha_status mha_scratch_trim(mha_context* ctx);
// From now on serves takes from the caller's memory, aligned like the allocator's (context.h), or
// again from its own if `memory` is NULL. Nothing may be taken.
mha_status mha_scratch_wrap(mha_context* ctx, void* memory, size_t bytes);

// Between these two, calls check their arguments and take scratch, but launch nothing, and tensors
// may have NULL data, which counts as aligned. The end returns the exact bytes that the same calls
// need. Pointers taken meanwhile are made up: a custom block skips its own work while measuring.
mha_status mha_scratch_begin_measuring(mha_context* ctx);
size_t mha_scratch_end_measuring(mha_context* ctx);
bool mha_scratch_is_measuring(const mha_context* ctx);

// Makes a sequence of calls all-or-nothing on the host. It calls `run` while measuring, which
// finds bad arguments and the scratch needed; reserves that; then runs it for real. Whatever the
// block took is released. Blocks nest, and only the outermost runs twice.
typedef mha_status (*mha_block)(mha_context* ctx, const void* user);
mha_status mha_scratch_run_block(mha_context* ctx, mha_block run, const void* user);

// The buffer is reference-counted. Its context is one owner, and so is each training layer.
typedef struct mha_scratch mha_scratch;

// Borrowed: retain it to keep it beyond the context's life.
mha_scratch* mha_context_scratch(const mha_context* ctx);
// Shares another context's scratch. Both must use one device, one stream and one thread at a time.
mha_status mha_context_set_scratch(mha_context* ctx, mha_scratch* scratch);
void mha_scratch_retain(mha_scratch* scratch);
// The last owner frees it. Accepts NULL.
void mha_scratch_drop(mha_scratch* scratch);
// The most that can be taken without growing.
size_t mha_scratch_capacity(const mha_scratch* scratch);

#ifdef __cplusplus
}
#endif

#endif  // MHA_SCRATCH_H_
