#include "mha/private/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef MHA_WITH_CUDA
#include <cuda.h>
#include <cuda_runtime_api.h>

mha_status mha_cuda_status(mha_context* ctx, int error, const char* what) {
  if (error == cudaSuccess) return MHA_OK;
  (void)cudaGetLastError();  // Reported here, so not again by the caller's next check.
  if (error == cudaErrorNoKernelImageForDevice) {
    return mha_context_fail(ctx, MHA_UNSUPPORTED,
                            "this build has no code for sm_%d (%s): add that architecture or PTX",
                            (int)ctx->gpu.architecture, ctx->name);
  }
  return mha_context_fail(ctx,
                          error == cudaErrorMemoryAllocation ? MHA_OUT_OF_MEMORY : MHA_DEVICE_ERROR,
                          "%s: %s", what, cudaGetErrorString((cudaError_t)error));
}

mha_status mha_cuda_find_in_driver(mha_context* ctx, const char* name, void** function) {
  enum cudaDriverEntryPointQueryResult found = cudaDriverEntryPointSuccess;
#if CUDART_VERSION >= 12050
  const cudaError_t error =
      cudaGetDriverEntryPointByVersion(name, function, 12000, cudaEnableDefault, &found);
#else
  const cudaError_t error = cudaGetDriverEntryPoint(name, function, cudaEnableDefault, &found);
#endif
  MHA_TRY(mha_cuda_status(ctx, error, name));
  if (found == cudaDriverEntryPointSuccess && *function != NULL) return MHA_OK;
  return mha_context_fail(ctx, MHA_DEVICE_ERROR, "the driver lacks %s", name);
}

static CUcontext current_cuda_context(const mha_context* ctx) {
  CUresult (*get)(CUcontext*) = NULL;
  memcpy((void*)&get, (const void*)&ctx->get_cuda_context, sizeof get);
  CUcontext current = NULL;
  return get(&current) == CUDA_SUCCESS ? current : NULL;
}

bool mha_cuda_is_in_own_context(mha_context* ctx) {
  if (current_cuda_context(ctx) != ctx->cuda_context) return false;
  if (ctx->has_own_stream) return true;
  CUresult (*get)(CUstream, CUcontext*) = NULL;
  memcpy((void*)&get, (const void*)&ctx->get_stream_context, sizeof get);
  CUcontext of_stream = NULL;  // The default streams are in the thread's.
  ctx->has_own_stream =
      get(ctx->stream, &of_stream) == CUDA_SUCCESS && of_stream == ctx->cuda_context;
  return ctx->has_own_stream;
}

static cudaError_t switch_device(int index, int* previous) {
  const cudaError_t error = cudaGetDevice(previous);
  return error == cudaSuccess && *previous != index ? cudaSetDevice(index) : error;
}

mha_status mha_cuda_enter(mha_context* ctx, int* previous_device) {
  const int index = ctx->memory.index;
  *previous_device = index;
  CUcontext current = current_cuda_context(ctx);
  if (current != NULL && current == ctx->cuda_context) return MHA_OK;
  cudaError_t error = switch_device(index, previous_device);
  // A new thread has no CUcontext. The runtime would give it one, but the driver's functions fail.
  if (error == cudaSuccess && current == NULL) error = cudaSetDevice(index);
  return mha_cuda_status(ctx, error, "cudaSetDevice");
}

void mha_cuda_leave(const mha_context* ctx, int previous_device) {
  if (previous_device != ctx->memory.index) (void)cudaSetDevice(previous_device);
}

// On a CUDA context, makes the call on its GPU and returns the outcome. Otherwise does nothing.
#define RETURN_IF_CUDA(ctx, function, ...)              \
  do {                                                  \
    if ((ctx)->memory.device != MHA_DEVICE_CUDA) break; \
    int previous = 0;                                   \
    MHA_TRY(mha_cuda_enter(ctx, &previous));            \
    const cudaError_t outcome = function(__VA_ARGS__);  \
    mha_cuda_leave(ctx, previous);                      \
    return mha_cuda_status(ctx, outcome, #function);    \
  } while (0)

static mha_status open_driver(mha_context* ctx) {
  MHA_TRY(mha_cuda_find_in_driver(ctx, "cuCtxGetCurrent", &ctx->get_cuda_context));
  MHA_TRY(mha_cuda_find_in_driver(ctx, "cuStreamGetCtx", &ctx->get_stream_context));
  MHA_TRY(mha_cuda_find_in_driver(ctx, "cuLaunchKernelEx", &ctx->launch_kernel));
  int previous = 0;
  MHA_TRY(mha_cuda_enter(ctx, &previous));
  ctx->cuda_context = current_cuda_context(ctx);
  mha_cuda_leave(ctx, previous);
  return MHA_OK;
}

static mha_status open_gpu(mha_context* ctx) {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error != cudaSuccess || count == 0) {
    (void)cudaGetLastError();
    return mha_context_fail(ctx, MHA_DEVICE_ERROR,
                            "device is CUDA, but no GPU or no suitable driver was found (%s)",
                            cudaGetErrorString(error == cudaSuccess ? cudaErrorNoDevice : error));
  }
  if (ctx->memory.index >= count) {
    return mha_context_fail(ctx, MHA_INVALID_ARGUMENT, "device_index is %d, expected less than %d",
                            (int)ctx->memory.index, count);
  }
  struct cudaDeviceProp properties;
  MHA_TRY(mha_cuda_status(ctx, cudaGetDeviceProperties(&properties, ctx->memory.index),
                          "cudaGetDeviceProperties"));
  ctx->gpu = (mha_gpu){.architecture = 10 * properties.major + properties.minor,
                       .sm_count = properties.multiProcessorCount,
                       .shared_bytes = (int32_t)properties.sharedMemPerBlockOptin,
                       .l2_bytes = properties.l2CacheSize};
  (void)snprintf(ctx->name, sizeof ctx->name, "%s", properties.name);
  return open_driver(ctx);
}

static void free_on_gpu(int index, void* memory) {
  int previous = index;
  (void)switch_device(index, &previous);  // cudaFree finds the owner of an address regardless.
  (void)cudaFree(memory);
  if (previous != index) (void)cudaSetDevice(previous);
}

static cudaError_t is_capturing(void* stream, bool* capturing) {
  enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t error = cudaStreamIsCapturing((cudaStream_t)stream, &status);
  *capturing = status != cudaStreamCaptureStatusNone;
  return error;
}

#else
#define RETURN_IF_CUDA(ctx, ...) (void)(ctx)

static mha_status open_gpu(mha_context* ctx) {
  return mha_context_fail(
      ctx, MHA_UNSUPPORTED,
      "device is CUDA, but this build has no GPU support: it was made without MHA_WITH_CUDA");
}
#endif

mha_status mha_device_open(mha_context* ctx) {
  if (ctx->memory.device == MHA_DEVICE_CUDA) return open_gpu(ctx);
  (void)snprintf(ctx->name, sizeof ctx->name, "CPU");
  return MHA_OK;
}

mha_status mha_device_allocate(mha_context* ctx, size_t bytes, void** memory) {
  const mha_allocator* allocator = &ctx->memory.allocator;
  if (allocator->allocate != NULL) {
    *memory = allocator->allocate(allocator->user, bytes);
  } else {
    *memory = NULL;
    RETURN_IF_CUDA(ctx, cudaMalloc, memory, bytes);
    *memory = malloc(bytes);
  }
  if (*memory != NULL) return MHA_OK;
  return mha_context_fail(ctx, MHA_OUT_OF_MEMORY, "could not allocate %zu bytes", bytes);
}

void mha_device_free(const mha_memory_source* source, void* memory) {
  if (memory == NULL) return;
  if (source->allocator.deallocate != NULL) {
    source->allocator.deallocate(source->allocator.user, memory);
#ifdef MHA_WITH_CUDA
  } else if (source->device == MHA_DEVICE_CUDA) {
    free_on_gpu(source->index, memory);
#endif
  } else {
    free(memory);
  }
}

mha_status mha_device_copy(mha_context* ctx, void* to, const void* from, size_t bytes) {
  if (bytes == 0 || ctx->mode != MHA_MODE_RUN) return MHA_OK;
  RETURN_IF_CUDA(ctx, cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, ctx->stream);
  memcpy(to, from, bytes);
  return MHA_OK;
}

mha_status mha_device_fill(mha_context* ctx, void* memory, uint8_t byte, size_t bytes) {
  if (bytes == 0 || ctx->mode != MHA_MODE_RUN) return MHA_OK;
  RETURN_IF_CUDA(ctx, cudaMemsetAsync, memory, byte, bytes, ctx->stream);
  memset(memory, byte, bytes);
  return MHA_OK;
}

mha_status mha_device_wait(mha_context* ctx) {
  RETURN_IF_CUDA(ctx, cudaStreamSynchronize, ctx->stream);
  return MHA_OK;
}

mha_status mha_device_is_capturing(mha_context* ctx, bool* capturing) {
  *capturing = false;
  RETURN_IF_CUDA(ctx, is_capturing, ctx->stream, capturing);
  return MHA_OK;
}
