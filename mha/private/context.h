// The inside of a context, for layers and kernels.
#ifndef MHA_PRIVATE_CONTEXT_H_
#define MHA_PRIVATE_CONTEXT_H_

#include "mha/context.h"
#include "mha/scratch.h"

#ifdef __cplusplus
extern "C" {
#endif

// Where memory lives. The scratch keeps a copy, since it may outlive its context.
typedef struct {
  mha_device device;
  int32_t index;
  mha_allocator allocator;
} mha_memory_source;

// Zero on the CPU.
typedef struct {
  int32_t architecture;  // 90 for compute capability 9.0
  int32_t sm_count;
  int32_t shared_bytes;  // the most that one block may ask for
  int32_t l2_bytes;
} mha_gpu;

typedef enum {
  MHA_MODE_RUN,
  MHA_MODE_MEASURE,  // check and take scratch, but launch nothing; data may be NULL
  MHA_MODE_REHEARSE  // the same before a real run, so data may not be NULL
} mha_mode;

// What a kernel found wrong in device memory: it stores one of these to *mha_context.fault.
enum { MHA_FAULT_LENGTH = 1, MHA_FAULT_OFFSETS = 2, MHA_FAULT_PAGE = 3, MHA_FAULT_CAPACITY = 4 };

enum { MHA_MESSAGE_BYTES = 512, MHA_COUNTERS = 16384, MHA_KNOWN_KERNELS = 256 };

// What earlier launches of a kernel have found out.
typedef struct {
  const void* kernel;
  void* function;  // its CUfunction in mha_context.cuda_context, or NULL
  bool may_use_all_shared_memory;
} mha_known_kernel;

struct mha_context {
  mha_memory_source memory;
  void* stream;
  mha_gpu gpu;
  char name[256];
  char message[MHA_MESSAGE_BYTES];

  mha_scratch* scratch;
  mha_mode mode;
  bool in_block;         // inside the real run of mha_scratch_run_block
  size_t measured_base;  // the top of the stack when measuring began
  size_t measured_peak;

  int32_t* fault;  // on the device; 0 while all is well
  // MHA_COUNTERS words on the GPU for tickets and arrival counts. They are zero between kernels:
  // whoever uses one leaves it zero, which saves a memset for each launch.
  uint32_t* counters;

  void* cuda_context;        // the driver's CUcontext that was current while this one was opened
  void* get_cuda_context;    // the driver's cuCtxGetCurrent
  void* get_stream_context;  // its cuStreamGetCtx
  void* launch_kernel;       // its cuLaunchKernelEx

  // The rest is found out at first use.
  int32_t built_architecture;  // see mha_cuda_built_architecture
  bool has_own_stream;         // it has been found to be in cuda_context
  int32_t kernel_count;
  mha_known_kernel kernels[MHA_KNOWN_KERNELS];
  void* encode_tensor_map;    // the driver's cuTensorMapEncodeTiled
  void* replace_map_address;  // its cuTensorMapReplaceAddress
  // cuBLASLt's handle and plans, behind a pointer so that only the layers that use it link it.
  void* gemm_plans;
  void (*destroy_gemm_plans)(void* gemm_plans);
};

// A scratch with one owner and no memory yet; NULL when the host is out of memory.
mha_scratch* mha_scratch_new(const mha_memory_source* memory);

// For a faster way that needs more scratch than another: false if the scratch cannot grow, and is
// too small for `run`. That is only rehearsed.
bool mha_scratch_affords(mha_context* ctx, mha_block run, const void* user);

// Picks the _cpu or the _cuda arm of a seam. A build without CUDA does not name the second.
#ifdef MHA_WITH_CUDA
#define MHA_ON_DEVICE(ctx, cpu, cuda) ((ctx)->memory.device == MHA_DEVICE_CUDA ? (cuda) : (cpu))
#else
#define MHA_ON_DEVICE(ctx, cpu, cuda) (cpu)
#endif

#ifdef __cplusplus
}
#endif

#endif  // MHA_PRIVATE_CONTEXT_H_
