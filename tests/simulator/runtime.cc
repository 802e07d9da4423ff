// The CUDA runtime. Work runs at once, on the caller's thread, unless its stream is capturing.
// Device memory comes from the heap, where AddressSanitizer guards each allocation.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "tests/simulator/machine.h"

struct CUgraph_st {
  std::vector<std::function<void()>> steps;
  bool invalidated = false;
};

struct CUstream_st {
  CUcontext context;
};

struct CUfunc_st {
  CUcontext context;
  const void* kernel;
};

struct CUctx_st {
  std::map<const void*, CUfunc_st> functions;
};

namespace mha::simulator {
namespace {

using Lock = std::lock_guard<std::recursive_mutex>;

// Filling more would cost more than the tests that use large workspaces.
constexpr size_t kPoisonedBytes = 4 << 20;

std::recursive_mutex device_mutex;
Controls settings;
std::map<std::pair<int, const void*>, int> shared_limits;  // by device and kernel
std::map<std::pair<int, int>, CUctx_st> contexts;          // by device and Controls::context

struct Guarded {
  size_t bytes, guard;
};
std::map<void*, Guarded> guarded;

thread_local std::map<cudaStream_t, CUgraph_st> captures;
thread_local cudaError_t last_error = cudaSuccess;
thread_local int current_device = 0;
thread_local bool has_context = false;  // Only cudaSetDevice is relied on to give a thread one.
thread_local Signature next_signature;

cudaError_t refuse(cudaError_t error) { return last_error = error; }

CUcontext current_context() {
  const Lock lock(device_mutex);
  return &contexts[{current_device, settings.context}];
}

CUcontext context_of(cudaStream_t stream) {
  return stream != nullptr ? stream->context : current_context();
}

// Copies may read and fill the guards; only kernels may not.
void run_with_guards(const std::function<void()>& work) {
  const auto mark_guards = [](void (*mark)(const void*, size_t)) {
    for (const auto& [start, extent] : guarded) {
      mark(start, extent.guard);
      mark(static_cast<char*>(start) + extent.bytes - extent.guard, extent.guard);
    }
  };
  mark_guards(forbid);
  work();
  mark_guards(allow);
}

// A call that is illegal during capture also spoils the capture.
bool breaks_capture() {
  for (auto& [stream, graph] : captures) graph.invalidated = true;
  return !captures.empty();
}

cudaError_t synchronize(bool illegal) {
  const Lock lock(device_mutex);
  ++settings.synchronizations;
  if (illegal && breaks_capture()) return refuse(cudaErrorStreamCaptureUnsupported);
  return must_fail() ? refuse(cudaErrorLaunchFailure) : cudaSuccess;
}

// For check_coverage.py, which reads the tests' logs.
void trace(const void* kernel) {
  static std::set<const void*> seen;
  if (getenv("MHA_SIMULATOR_TRACE") == nullptr || !seen.insert(kernel).second) return;
  fprintf(stderr, "simulator: launched %s\n", name_of(kernel).c_str());
}

bool fits_the_gpu(const cudaLaunchConfig_t& config) {
  const dim3 grid = config.gridDim;
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const cudaLaunchAttribute& attribute = config.attrs[i];
    const unsigned cluster = attribute.val.clusterDim.x;
    if (settings.gpu.architecture < 90) return false;
    if (attribute.id != cudaLaunchAttributeClusterDimension) continue;
    if (cluster > 8 || grid.x % cluster != 0) return false;
  }
  return grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535 && config.blockDim.x >= 1 &&
         config.blockDim.x <= 1024;
}

}  // namespace

Controls* mha_simulator_controls() {
  static const bool seeded = [] {
    const char* seed = getenv("MHA_SIMULATOR_SEED");
    if (seed != nullptr) settings.seed = strtoull(seed, nullptr, 10) << 20;
    return true;
  }();
  (void)seeded;
  return &settings;
}

void mha_simulator_guard(void* allocation, size_t bytes, size_t guard) {
  const Lock lock(device_mutex);
  guarded[allocation] = {bytes, guard};
}

void describe_next_launch(Signature signature) { next_signature = signature; }

bool must_fail() {
  const Lock lock(device_mutex);
  return settings.fail_call > 0 && --settings.fail_call == 0;
}

cudaError_t enqueue(cudaStream_t stream, const std::function<void()>& work, bool is_launch) {
  const Lock lock(device_mutex);
  if (must_fail()) return refuse(cudaErrorLaunchFailure);
  settings.launches += is_launch;
  const std::function<void()> step = is_launch ? [work] { run_with_guards(work); } : work;
  const auto capture = captures.find(stream);
  if (capture == captures.end()) {
    step();
  } else if (capture->second.invalidated) {
    return refuse(cudaErrorStreamCaptureInvalidated);
  } else {
    capture->second.steps.push_back(step);
  }
  return cudaSuccess;
}

}  // namespace mha::simulator

using namespace mha::simulator;

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid grid, block or cluster size";
    case cudaErrorNoDevice:
    case cudaErrorInvalidDevice:
      return "no such device";
    case cudaErrorNoKernelImageForDevice:
      return "no kernel image for this device";
    case cudaErrorLaunchFailure:
      return "injected failure";
    default:
      return "not permitted while a stream is capturing";
  }
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

// ---- Devices

cudaError_t cudaGetDeviceCount(int* count) {
  *count = settings.gpu.count;
  return *count == 0 || must_fail() ? refuse(cudaErrorNoDevice) : cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= settings.gpu.count) return refuse(cudaErrorInvalidDevice);
  current_device = device;
  has_context = true;
  return cudaSuccess;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = has_context ? current_context() : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  if (stream == nullptr && !has_context) return CUDA_ERROR_INVALID_CONTEXT;
  *context = context_of(stream);
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const Gpu& gpu = settings.gpu;
  if (device < 0 || device >= gpu.count || must_fail()) return refuse(cudaErrorInvalidDevice);
  *properties = {"",           gpu.architecture / 10, gpu.architecture % 10,
                 gpu.sm_count, gpu.l2_bytes,          static_cast<size_t>(gpu.shared_bytes)};
  snprintf(properties->name, sizeof properties->name, "Simulated sm_%d", gpu.architecture);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  if (must_fail()) return refuse(cudaErrorInvalidValue);
  const std::map<std::string, void*> functions = {
      {"cuCtxGetCurrent", reinterpret_cast<void*>(cuCtxGetCurrent)},
      {"cuLaunchKernelEx", reinterpret_cast<void*>(cuLaunchKernelEx)},
      {"cuStreamGetCtx", reinterpret_cast<void*>(cuStreamGetCtx)},
      {"cuTensorMapReplaceAddress", reinterpret_cast<void*>(cuTensorMapReplaceAddress)},
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(cuTensorMapEncodeTiled)}};
  const bool known = functions.count(symbol) != 0;
  *function = known ? functions.at(symbol) : nullptr;
  if (result != nullptr) {
    *result = known ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}

// ---- Memory

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  const Lock lock(device_mutex);
  if (breaks_capture()) return refuse(cudaErrorStreamCaptureUnsupported);
  if (must_fail() || bytes > 16ULL << 30 || posix_memalign(memory, 256, bytes) != 0) {
    return refuse(cudaErrorMemoryAllocation);
  }
  ++settings.allocations;
  memset(*memory, kPoison, std::min(bytes, kPoisonedBytes));
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  const Lock lock(device_mutex);
  if (breaks_capture()) return refuse(cudaErrorStreamCaptureUnsupported);
  settings.frees += memory != nullptr;
  guarded.erase(memory);
  free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return enqueue(
      stream, [=] { memcpy(to, from, bytes); }, false);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t error = synchronize(true);
  return error != cudaSuccess ? error : cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t stream) {
  return enqueue(
      stream, [=] { memset(memory, byte, bytes); }, false);
}

// ---- Streams and graphs

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = new CUstream_st{current_context()};
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return synchronize(captures.count(stream) != 0);
}

cudaError_t cudaDeviceSynchronize() { return synchronize(true); }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const bool begun = stream != nullptr && captures.emplace(stream, CUgraph_st()).second;
  return begun ? cudaSuccess : refuse(cudaErrorStreamCaptureUnsupported);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  const auto capture = captures.extract(stream);
  if (!capture || capture.mapped().invalidated) return refuse(cudaErrorStreamCaptureInvalidated);
  *graph = new CUgraph_st(std::move(capture.mapped()));
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status =
      captures.count(stream) != 0 ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long) {
  *runnable = new CUgraph_st(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  const auto replay = [steps = runnable->steps] {
    for (const auto& step : steps) step();
  };
  return enqueue(stream, replay, false);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) { return cudaGraphDestroy(runnable); }

// ---- Kernels

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int value) {
  const Lock lock(device_mutex);
  if (value > settings.gpu.shared_bytes || must_fail()) return refuse(cudaErrorInvalidValue);
  shared_limits[{current_device, kernel}] = value;
  return cudaSuccess;
}

// Asked only of the probe in launch.cu, which states its image's level as its thread limit.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->maxThreadsPerBlock = settings.gpu.built_for;
  return settings.gpu.built_for == 0 ? refuse(cudaErrorNoKernelImageForDevice) : cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  const Lock lock(device_mutex);
  const size_t shared_limit = std::min(std::max(shared_limits[{current_device, kernel}], 48 * 1024),
                                       settings.gpu.shared_bytes);
  if (settings.gpu.built_for == 0) return refuse(cudaErrorNoKernelImageForDevice);
  if (!fits_the_gpu(*config)) return refuse(cudaErrorInvalidConfiguration);
  if (config->dynamicSmemBytes > shared_limit) return refuse(cudaErrorInvalidValue);

  trace(kernel);
  const auto launch = std::make_shared<Launch>();
  if (next_signature.params_bytes > sizeof launch->params) fail("parameters take more than 4 KiB");
  memcpy(launch->params, arguments[0], next_signature.params_bytes);
  launch->kernel = kernel;
  launch->signature = next_signature;
  launch->grid = config->gridDim;
  launch->threads = config->blockDim.x;
  launch->shared_bytes = config->dynamicSmemBytes;
  launch->gpu = settings.gpu;
  launch->cluster = 1;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id == cudaLaunchAttributeClusterDimension) {
      launch->cluster = static_cast<int>(config->attrs[i].val.clusterDim.x);
    }
    launch->early_start |=
        config->attrs[i].id == cudaLaunchAttributeProgrammaticStreamSerialization;
  }
  return enqueue(
      config->stream, [=] { run_kernel(*launch, controls()->seed++); }, true);
}

cudaError_t cudaGetFuncBySymbol(CUfunction* function, const void* kernel) {
  const Lock lock(device_mutex);
  if (settings.gpu.built_for == 0) return refuse(cudaErrorNoKernelImageForDevice);
  if (must_fail()) return refuse(cudaErrorMemoryAllocation);  // It loads the kernel.
  CUcontext context = current_context();
  *function = &context->functions.try_emplace(kernel, CUfunc_st{context, kernel}).first->second;
  return cudaSuccess;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  if (function->context != current_context() || function->context != context_of(config->hStream))
    return CUDA_ERROR_INVALID_HANDLE;
  const cudaLaunchConfig_t same = {{config->gridDimX, config->gridDimY, config->gridDimZ},
                                   {config->blockDimX, config->blockDimY, config->blockDimZ},
                                   config->sharedMemBytes,
                                   config->hStream,
                                   reinterpret_cast<cudaLaunchAttribute*>(config->attrs),
                                   config->numAttrs};
  return static_cast<CUresult>(cudaLaunchKernelExC(&same, function->kernel, arguments));
}
