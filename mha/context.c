#include "mha/private/context.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mha/private/check.h"
#include "mha/private/device.h"

// Why this thread's last mha_context_create failed: there is no context to hold that message.
static _Thread_local char creation_message[MHA_MESSAGE_BYTES];

static mha_status check_options(mha_context* ctx, const mha_context_options* options) {
  MHA_REQUIRE(ctx, options->device == MHA_DEVICE_CPU || options->device == MHA_DEVICE_CUDA,
              "device is %d, expected MHA_DEVICE_CPU or MHA_DEVICE_CUDA", (int)options->device);
  MHA_REQUIRE(ctx, options->device_index >= 0, "device_index is %d, expected 0 or more",
              (int)options->device_index);
  MHA_REQUIRE(ctx, !options->allocator.allocate == !options->allocator.deallocate,
              "allocator has one of allocate and deallocate, expected both or neither");
  return MHA_OK;
}

static mha_status open_context(mha_context* ctx, const mha_context_options* options) {
  MHA_TRY(check_options(ctx, options));
  ctx->memory = (mha_memory_source){options->device, options->device_index, options->allocator};
  MHA_TRY(mha_context_set_stream(ctx, options->stream));
  MHA_TRY(mha_device_open(ctx));
  ctx->scratch = mha_scratch_new(&ctx->memory);
  if (ctx->scratch == NULL) return mha_context_fail(ctx, MHA_OUT_OF_MEMORY, "out of host memory");

  const size_t counters = options->device == MHA_DEVICE_CUDA ? MHA_COUNTERS : 0;
  const size_t bytes = (counters + 1) * sizeof(uint32_t);
  void* words = NULL;
  MHA_TRY(mha_device_allocate(ctx, bytes, &words));
  ctx->counters = words;
  ctx->fault = (int32_t*)words + counters;
  MHA_TRY(mha_device_fill(ctx, words, 0, bytes));
  return mha_device_wait(ctx);  // The first operation may come on another stream.
}

static mha_status fail_creation(mha_status status, const char* message) {
  (void)snprintf(creation_message, sizeof creation_message, "%s", message);
  return status;
}

mha_status mha_context_create(const mha_context_options* options, mha_context** ctx) {
  static const mha_context_options kDefaults = {.device = MHA_DEVICE_CPU};
  if (ctx == NULL) return fail_creation(MHA_INVALID_ARGUMENT, "ctx is NULL");
  *ctx = calloc(1, sizeof **ctx);
  if (*ctx == NULL) return fail_creation(MHA_OUT_OF_MEMORY, "out of host memory");
  const mha_status status = open_context(*ctx, options != NULL ? options : &kDefaults);
  if (status != MHA_OK) {
    (void)fail_creation(status, (*ctx)->message);
    mha_context_destroy(*ctx);
    *ctx = NULL;
  }
  return status;
}

void mha_context_destroy(mha_context* ctx) {
  if (ctx == NULL) return;
  if (ctx->gemm_plans != NULL) ctx->destroy_gemm_plans(ctx->gemm_plans);
  mha_scratch_drop(ctx->scratch);
  mha_device_free(&ctx->memory, ctx->counters);
  free(ctx);
}

const char* mha_context_error(const mha_context* ctx) {
  if (ctx != NULL) return ctx->message;
  return creation_message[0] != '\0' ? creation_message : "ctx is NULL";
}

mha_status mha_context_fail(mha_context* ctx, mha_status status, const char* format, ...) {
  if (ctx == NULL || format == NULL) return status;
  char message[MHA_MESSAGE_BYTES];  // The new message may quote the old one.
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  memcpy(ctx->message, message, strlen(message) + 1);
  return status;
}

mha_device mha_context_device(const mha_context* ctx) {
  return ctx != NULL ? ctx->memory.device : MHA_DEVICE_CPU;
}

int32_t mha_context_device_index(const mha_context* ctx) {
  return ctx != NULL ? ctx->memory.index : 0;
}

const char* mha_context_device_name(const mha_context* ctx) { return ctx != NULL ? ctx->name : ""; }

void* mha_context_stream(const mha_context* ctx) { return ctx != NULL ? ctx->stream : NULL; }

mha_status mha_context_set_stream(mha_context* ctx, void* stream) {
  if (ctx == NULL) return MHA_INVALID_ARGUMENT;
  MHA_REQUIRE(ctx, stream == NULL || ctx->memory.device == MHA_DEVICE_CUDA,
              "stream is set, expected NULL on the CPU");
  ctx->stream = stream;
  ctx->has_own_stream = false;
  return MHA_OK;
}

static const char* describe_fault(int32_t fault) {
  switch (fault) {
    case MHA_FAULT_LENGTH:
      return "lengths in device memory held a value that is negative or beyond its tensor";
    case MHA_FAULT_OFFSETS:
      return "offsets in device memory decrease, leave their tensor or exceed the longest length";
    case MHA_FAULT_PAGE:
      return "page_ids in device memory held a page outside the pool";
    case MHA_FAULT_CAPACITY:
      return "lengths in device memory went beyond the cache's capacity";
    default:
      return "an index in device memory was out of range";
  }
}

mha_status mha_context_synchronize(mha_context* ctx) {
  if (ctx == NULL) return MHA_INVALID_ARGUMENT;
  int32_t fault = 0;
  MHA_TRY(mha_context_download(ctx, &fault, ctx->fault, sizeof fault));
  if (fault == 0) return MHA_OK;
  MHA_TRY(mha_device_fill(ctx, ctx->fault, 0, sizeof fault));
  MHA_TRY(mha_device_wait(ctx));
  return mha_context_fail(ctx, MHA_INVALID_ARGUMENT, "%s", describe_fault(fault));
}

mha_status mha_context_allocate(mha_context* ctx, size_t bytes, void** memory) {
  MHA_REQUIRE_POINTER(ctx, memory);
  *memory = NULL;
  if (bytes >= (uint64_t)MHA_TOO_LARGE) {
    return mha_context_fail(ctx, MHA_OUT_OF_MEMORY, "bytes is %zu, expected less than 2^56", bytes);
  }
  return bytes == 0 ? MHA_OK : mha_device_allocate(ctx, bytes, memory);
}

void mha_context_free(mha_context* ctx, void* memory) {
  if (ctx != NULL) mha_device_free(&ctx->memory, memory);
}

static mha_status check_range(mha_context* ctx, const char* name, const void* start, size_t bytes) {
  if (ctx == NULL) return MHA_INVALID_ARGUMENT;
  MHA_REQUIRE(ctx, start != NULL || bytes == 0 || ctx->mode == MHA_MODE_MEASURE,
              "%s is NULL, expected %zu bytes", name, bytes);
  return MHA_OK;
}

static mha_status transfer(mha_context* ctx, void* to, const void* from, size_t bytes) {
  MHA_TRY(mha_device_copy(ctx, to, from, bytes));
  return ctx->mode == MHA_MODE_RUN ? mha_device_wait(ctx) : MHA_OK;
}

mha_status mha_context_upload(mha_context* ctx, void* device, const void* host, size_t bytes) {
  MHA_TRY(check_range(ctx, "device", device, bytes));
  MHA_TRY(check_range(ctx, "host", host, bytes));
  return transfer(ctx, device, host, bytes);
}

mha_status mha_context_download(mha_context* ctx, void* host, const void* device, size_t bytes) {
  MHA_TRY(check_range(ctx, "host", host, bytes));
  MHA_TRY(check_range(ctx, "device", device, bytes));
  return transfer(ctx, host, device, bytes);
}

mha_status mha_context_copy(mha_context* ctx, void* to, const void* from, size_t bytes) {
  MHA_TRY(check_range(ctx, "to", to, bytes));
  MHA_TRY(check_range(ctx, "from", from, bytes));
  const uintptr_t a = (uintptr_t)to;
  const uintptr_t b = (uintptr_t)from;
  MHA_REQUIRE(ctx, to == NULL || from == NULL || (a < b ? b - a : a - b) >= bytes,
              "to overlaps from, expected separate memory");
  return mha_device_copy(ctx, to, from, bytes);
}

mha_status mha_context_fill(mha_context* ctx, void* memory, uint8_t byte, size_t bytes) {
  MHA_TRY(check_range(ctx, "memory", memory, bytes));
  return mha_device_fill(ctx, memory, byte, bytes);
}
