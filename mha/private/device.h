// The few runtime services that the library needs, for either device.
#ifndef MHA_PRIVATE_DEVICE_H_
#define MHA_PRIVATE_DEVICE_H_

#include "mha/private/context.h"

#ifdef __cplusplus
extern "C" {
#endif

// Checks that ctx->memory names a usable device, and fills in ctx->gpu and ctx->name.
mha_status mha_device_open(mha_context* ctx);

mha_status mha_device_allocate(mha_context* ctx, size_t bytes, void** memory);
void mha_device_free(const mha_memory_source* source, void* memory);

// Queued on the context's stream. Either side of a copy may be on the host.
mha_status mha_device_copy(mha_context* ctx, void* to, const void* from, size_t bytes);
mha_status mha_device_fill(mha_context* ctx, void* memory, uint8_t byte, size_t bytes);
mha_status mha_device_wait(mha_context* ctx);
mha_status mha_device_is_capturing(mha_context* ctx, bool* capturing);

#ifdef MHA_WITH_CUDA
// Every CUDA or cuBLAS call stands between these two, which switch to the context's GPU and back.
mha_status mha_cuda_enter(mha_context* ctx, int* previous_device);
void mha_cuda_leave(const mha_context* ctx, int previous_device);
// Whether both the thread and the stream are in ctx->cuda_context.
bool mha_cuda_is_in_own_context(mha_context* ctx);
// The runtime hands out the driver's functions, so the library need not link libcuda.
mha_status mha_cuda_find_in_driver(mha_context* ctx, const char* name, void** function);
// Turns a cudaError_t into a status and a message.
mha_status mha_cuda_status(mha_context* ctx, int error, const char* what);
#endif

#ifdef __cplusplus
}
#endif

#endif  // MHA_PRIVATE_DEVICE_H_
