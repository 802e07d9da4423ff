// Every compiled instance of the portable and decode kernels. Each row is built for fp16 and bf16
// and takes heads up to its `dim`; planning picks the first row that covers a call.
#ifndef MHA_KERNELS_CUDA_ATTENTION_PORTABLE_INSTANCES_H_
#define MHA_KERNELS_CUDA_ATTENTION_PORTABLE_INSTANCES_H_

// clang-format off

// A general instance adds dropout, key masks, general scores and caches to what a plain one does.
//  dim  general  warps  queries per warp  keys per step
#define MHA_PORTABLE_FORWARD_INSTANCES(X) \
  X( 32, false,   4,     32,               64) \
  X( 64, false,   4,     32,               64) \
  X( 64, true,    4,     16,               64) \
  X( 96, false,   4,     32,               64) \
  X(128, false,   4,     32,               64) \
  X(128, true,    4,     16,               64) \
  X(192, false,   4,     16,               64) \
  X(256, false,   4,     16,               64) \
  X(256, true,    4,     16,               32)

//  dim  general  keys per pair of warps  queries per step  queries in registers
#define MHA_PORTABLE_BACKWARD_INSTANCES(X) \
  X( 32, false,   32,                     64,               64) \
  X( 64, false,   32,                     64,               64) \
  X( 64, true,    32,                     32,               32) \
  X( 96, false,   32,                     32,               32) \
  X(128, false,   32,                     32,               32) \
  X(128, true,    32,                     32,               16) \
  X(192, false,   16,                     16,               16) \
  X(256, false,   16,                     16,               16) \
  X(256, true,    16,                     16,               16)

// A general instance adds general scores, key masks, unusual layouts of the cache and the queries,
// and 8 more rows. A plain one is a third of the size, and code comes from memory too.
//  dim  general  bytes per cached element  keys per step
#define MHA_DECODE_INSTANCES(X) \
  X( 64, false,   2,                        32) \
  X( 64, true,    2,                        32) \
  X(128, false,   2,                        16) \
  X(128, true,    2,                        16) \
  X(256, true,    2,                        16) \
  X( 64, false,   1,                        32) \
  X(128, false,   1,                        32) \
  X(128, true,    1,                        32) \
  X(256, true,    1,                        16)

// clang-format on

#endif  // MHA_KERNELS_CUDA_ATTENTION_PORTABLE_INSTANCES_H_
