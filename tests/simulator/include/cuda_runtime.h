// Stands in for the CUDA runtime's C++ header: vector types, and what launch.cu calls.
#ifndef TESTS_SIMULATOR_INCLUDE_CUDA_RUNTIME_H_
#define TESTS_SIMULATOR_INCLUDE_CUDA_RUNTIME_H_

#include <cuda_runtime_api.h>

// Aligned as on the GPU, so that the alignment sanitizer reports what would fault there.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments name types
#define MHA_VECTOR_TYPES(T, two, four)               \
  struct alignas(2 * sizeof(T)) two {                \
    T x, y;                                          \
  };                                                 \
  struct alignas(4 * sizeof(T)) four {               \
    T x, y, z, w;                                    \
  };                                                 \
  inline two make_##two(T x, T y) { return {x, y}; } \
  inline four make_##four(T x, T y, T z, T w) { return {x, y, z, w}; }
// NOLINTEND(bugprone-macro-parentheses)
MHA_VECTOR_TYPES(float, float2, float4)
MHA_VECTOR_TYPES(int, int2, int4)
MHA_VECTOR_TYPES(unsigned, uint2, uint4)
MHA_VECTOR_TYPES(signed char, char2, char4)
MHA_VECTOR_TYPES(unsigned char, uchar2, uchar4)
#undef MHA_VECTOR_TYPES

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) noexcept : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

enum cudaLaunchAttributeID {
  cudaLaunchAttributeClusterDimension = 4,
  cudaLaunchAttributeProgrammaticStreamSerialization = 6
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    dim3 clusterDim;
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };

struct cudaFuncAttributes {
  int maxThreadsPerBlock;
};

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel);
cudaError_t cudaGetFuncBySymbol(struct CUfunc_st** function, const void* kernel);
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments);

namespace mha::simulator {

// What nvcc would tell the runtime about a kernel: how to call it.
struct Signature {
  void (*call)(const void* kernel, const void* params);
  size_t params_bytes;
};
void describe_next_launch(Signature signature);

}  // namespace mha::simulator

#endif  // TESTS_SIMULATOR_INCLUDE_CUDA_RUNTIME_H_
