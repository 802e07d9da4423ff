// Which instance of the portable family (portable_instances.h) a call takes, and in what order its
// blocks run. Every instance fits in 99 KB of shared memory, which is all that sm_86 and sm_89
// have.
#ifndef MHA_KERNELS_CUDA_ATTENTION_PORTABLE_PLAN_H_
#define MHA_KERNELS_CUDA_ATTENTION_PORTABLE_PLAN_H_

#include "mha/kernels/attention.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  int32_t dim;  // with `general`, names the instance
  bool general;
  bool general_scores;  // whether scores are more than a positive scale times the dot product
  int32_t threads, shared_bytes;
  int32_t tile_queries, tile_keys;
  // A block takes one of the `tiles` of one of the `pairs` of sequence and head: a tile of queries
  // in forward, and of keys in backward. The pairs are taken in sections whose data fits L2, and
  // within a section the tiles with the most work under a causal mask come first.
  int32_t tiles, pairs, section_pairs;
} mha_portable_plan;

// What backward keeps in scratch for each tile of queries of each head.
typedef struct {
  float* statistics;       // [2, tile_queries]: lse / ln 2, then sum(out * its gradient) - lse's
  float* sums;             // q's gradient, in the order of the registers that add to it; or NULL
  uint32_t* turns;         // how many tiles of keys have added to it; NULL if any order will do
  uint32_t* ticket;        // counts blocks as they start
  int32_t tile_floats;     // of `sums`
  int32_t sequence_tiles;  // enough for the longest sequence
  int32_t head_tiles;
} mha_portable_workspace;

typedef struct {
  mha_attention_problem problem;
  mha_portable_plan plan;
  int32_t min_queries;  // sequences with fewer are left untouched
} mha_portable_forward_params;

typedef struct {
  mha_attention_problem problem;
  mha_attention_gradients grads;
  mha_portable_plan plan;
  mha_portable_workspace workspace;
} mha_portable_backward_params;

// Copies what the queries see of a cache to k and v, in q's dtype.
typedef struct {
  mha_attention_problem problem;
  mha_token_view k, v;
  int32_t* query_lengths;  // 0 for a sequence with fewer than min_queries, which is not copied
  int32_t* key_lengths;
  int32_t min_queries;
} mha_portable_gather_params;

// Bytes of a SharedTile of 16-bit elements.
#define MHA_TILE_BYTES(rows, dim) (((dim) + 63) / 64 * 128 * (rows))
// What forward adds for a cache of 8 bits: a float for each query, and two for each key.
#define MHA_LEVEL_TERM_BYTES(queries, keys) (4 * (queries) + 8 * (keys))
enum { MHA_BACKWARD_PAIRS = 4 };  // of warps in a block

// Why mma.sync kernels cannot read the problem's q, keys and values, or NULL. `architecture` is
// mha_cuda_built_architecture's.
const char* mha_mma_refusal(const mha_attention_problem* problem, int32_t architecture);

// Pure. They need a problem that mha_mma_refusal accepts.
mha_portable_plan mha_plan_portable_forward(const mha_attention_problem* problem,
                                            const mha_gpu* gpu);
mha_portable_plan mha_plan_portable_backward(const mha_attention_problem* problem,
                                             const mha_gpu* gpu);

mha_status mha_portable_launch_forward(mha_context* ctx, const mha_portable_forward_params* params);
mha_status mha_portable_launch_gather(mha_context* ctx, const mha_portable_gather_params* params);
mha_status mha_portable_launch_prepare(mha_context* ctx,
                                       const mha_portable_backward_params* params);
mha_status mha_portable_launch_backward(mha_context* ctx,
                                        const mha_portable_backward_params* params);
mha_status mha_portable_launch_finish(mha_context* ctx, const mha_portable_backward_params* params);

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_CUDA_ATTENTION_PORTABLE_PLAN_H_
