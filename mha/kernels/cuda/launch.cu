#include "mha/kernels/cuda/launch.cuh"

#include <cuda.h>

#include "mha/private/device.h"

namespace {

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define MHA_LEVEL MHA_SM_90A
#elif __CUDA_ARCH__ >= 900
#define MHA_LEVEL 90
#elif __CUDA_ARCH__ >= 800
#define MHA_LEVEL 80
#else
#define MHA_LEVEL 75
#endif

// Never launched. The runtime picks this kernel's image as it picks any other's, and its attributes
// do not tell sm_90 from sm_90a; so each image states its level as its thread limit.
__global__ void __launch_bounds__(MHA_LEVEL) level_probe() {}

// Once the context's table is full, a new kernel gets the spare entry and is forgotten again.
mha_known_kernel* recall(mha_context* ctx, const void* kernel, mha_known_kernel* spare) {
  for (int i = 0; i < ctx->kernel_count; ++i) {
    if (ctx->kernels[i].kernel == kernel) return &ctx->kernels[i];
  }
  mha_known_kernel* entry =
      ctx->kernel_count < MHA_KNOWN_KERNELS ? &ctx->kernels[ctx->kernel_count++] : spare;
  *entry = {kernel, nullptr, false};
  return entry;
}

// A kernel may use more than 48 KiB only after asking, once for each device.
cudaError_t allow_shared_memory(const mha_context* ctx, mha_known_kernel* known, int bytes) {
  if (bytes <= 48 * 1024 || known->may_use_all_shared_memory) return cudaSuccess;
  const cudaError_t error = cudaFuncSetAttribute(
      known->kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, ctx->gpu.shared_bytes);
  known->may_use_all_shared_memory = error == cudaSuccess;
  return error;
}

// The runtime looks up the kernel's CUfunction at each launch, which costs the host some 0.3 us.
// One that is remembered holds for one CUcontext only. The driver numbers its attributes and errors
// as the runtime does.
cudaError_t launch_in_driver(const mha_context* ctx, mha_known_kernel* known,
                             const cudaLaunchConfig_t& config, void** arguments) {
  auto* function = static_cast<CUfunction>(known->function);
  if (function == nullptr) {
    const cudaError_t error = cudaGetFuncBySymbol(&function, known->kernel);
    if (error != cudaSuccess) return error;
    known->function = function;
  }
  static_assert(sizeof(CUlaunchAttribute) == sizeof(cudaLaunchAttribute));
  const dim3 grid = config.gridDim, block = config.blockDim;
  const auto shared_bytes = static_cast<unsigned>(config.dynamicSmemBytes);
  auto* attributes = reinterpret_cast<CUlaunchAttribute*>(config.attrs);
  const CUlaunchConfig same = {grid.x,  grid.y,       grid.z,        block.x,    block.y,
                               block.z, shared_bytes, config.stream, attributes, config.numAttrs};
  const auto launch = reinterpret_cast<decltype(&cuLaunchKernelEx)>(ctx->launch_kernel);
  return static_cast<cudaError_t>(launch(&same, function, arguments, nullptr));
}

}  // namespace

int32_t mha_cuda_built_architecture(mha_context* ctx) {
  int previous = 0;
  if (ctx->built_architecture == 0 && mha_cuda_enter(ctx, &previous) == MHA_OK) {
    cudaFuncAttributes attributes = {};
    const cudaError_t error =
        cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(level_probe));
    if (mha_cuda_status(ctx, error, "cudaFuncGetAttributes") == MHA_OK) {
      ctx->built_architecture = attributes.maxThreadsPerBlock;
    }
    mha_cuda_leave(ctx, previous);
  }
  return ctx->built_architecture;
}

mha_status mha_cuda_launch(mha_context* ctx, const void* kernel, const mha::LaunchShape* shape,
                           const void* params) {
  const dim3 grid = shape->grid;
  if (ctx->mode != MHA_MODE_RUN || grid.x == 0 || grid.y == 0 || grid.z == 0) return MHA_OK;

  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = dim3(shape->threads);
  config.dynamicSmemBytes = shape->shared_bytes;
  config.stream = static_cast<cudaStream_t>(ctx->stream);
  config.attrs = attributes;
  if (shape->early_start && mha_cuda_built_architecture(ctx) >= 90) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape->cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim.x = shape->cluster;
    cluster.val.clusterDim.y = cluster.val.clusterDim.z = 1;
  }

  int previous = 0;
  MHA_TRY(mha_cuda_enter(ctx, &previous));
  void* arguments[] = {const_cast<void*>(params)};
  mha_known_kernel spare;
  mha_known_kernel* known = recall(ctx, kernel, &spare);
  cudaError_t error = allow_shared_memory(ctx, known, shape->shared_bytes);
  if (error == cudaSuccess) {
    error = mha_cuda_is_in_own_context(ctx) ? launch_in_driver(ctx, known, config, arguments)
                                            : cudaLaunchKernelExC(&config, kernel, arguments);
  }
  mha_cuda_leave(ctx, previous);
  return mha_cuda_status(ctx, error, "launching a kernel");
}
