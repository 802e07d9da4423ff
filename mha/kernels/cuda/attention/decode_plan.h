// How the decode family divides a call.
//
// The queries of all the heads that share a key head are packed into rows, query by query, so that
// one pass over the keys serves them all. An "item" is one tile of those rows. Its keys are dealt
// out, a step at a time, to the warps of several blocks, and one of the blocks merges the parts.
#ifndef MHA_KERNELS_CUDA_ATTENTION_DECODE_PLAN_H_
#define MHA_KERNELS_CUDA_ATTENTION_DECODE_PLAN_H_

#include "mha/kernels/attention.h"
#include "mha/private/divider.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  MHA_DECODE_MAX_QUERIES = 16,
  MHA_DECODE_RUN = 16,  // keys that are looked up together, where pages allow
  MHA_DECODE_PLAIN_ROWS = 4,
  MHA_DECODE_PLAIN_WARPS = 16,  // on an SM
  MHA_DECODE_STAGES = 2,        // steps of keys that a warp has in flight
  MHA_DECODE_LONG_SPLIT = 4096  // keys in a block beyond which a sequence takes extra splits
};

// The rows that an instance takes, and how many of its warps an SM has registers for.
#define MHA_DECODE_MMA_ROWS(general) ((general) ? 16 : 8)
#define MHA_DECODE_MMA_WARPS(general) ((general) ? 8 : 16)
// A SharedTile's rows have at least 128 bytes.
#define MHA_DECODE_ROW_BYTES(dim, element_bytes) (((dim) * (element_bytes) + 127) / 128 * 128)

typedef struct {
  int32_t mma_dim;  // with `general`, names the tensor-core instance; 0 for the plain kernel
  bool general;
  bool general_scores;  // whether scores are more than a positive scale times the dot product
  int32_t run_keys;     // MHA_DECODE_RUN or 1
  int64_t k_token_bytes, v_token_bytes;  // from one key of a run to the next
  int32_t group, tile_rows, row_tiles;
  int32_t warps, warp_bytes, shared_bytes;
  // A sequence is cut into `splits` parts or, if long, up to `extra` times as many; but no part is
  // shorter than 2^min_keys_log2.
  int32_t splits, extra, min_keys_log2;
  bool clustered;  // whether an item's blocks form a cluster
  // A part's result for one row: its unnormalised output, padded, and then in the last 4 floats its
  // largest score and its sum.
  int32_t part_floats;
  int32_t quads;  // of 4 columns in a row of the output
  mha_divider by_row_tiles, by_kv_heads, by_group, by_splits, by_quads;
  int64_t items, items_per_launch;
} mha_decode_plan;

// One launch: grid x counts splits, and grid y items from first_item.
typedef struct {
  mha_attention_problem problem;
  mha_decode_plan plan;
  int64_t first_item;
  float* parts;        // [items of the launch, splits * extra, tile_rows, part_floats]
  uint32_t* arrivals;  // [items of the launch]
} mha_decode_params;

// Whether the rows that the family would take can be counted in 32 bits.
static inline bool mha_decode_counts_rows(const mha_attention_problem* p) {
  return (int64_t)p->batch * p->heads * mha_min32(p->queries.max_length, MHA_DECODE_MAX_QUERIES) <=
         INT32_MAX;
}

// Pure. `architecture` is mha_cuda_built_architecture's.
mha_decode_plan mha_plan_decode(const mha_attention_problem* problem, const mha_gpu* gpu,
                                int32_t architecture);

mha_status mha_decode_launch_mma(mha_context* ctx, const mha_decode_params* params);
mha_status mha_decode_launch_plain(mha_context* ctx, const mha_decode_params* params);

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_CUDA_ATTENTION_DECODE_PLAN_H_
