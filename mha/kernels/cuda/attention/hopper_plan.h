// Host-side planning for the Hopper family: tensor maps, and the order in which work is handed out.
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_PLAN_H_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_PLAN_H_

#include <cuda.h>

#include "mha/kernels/attention.h"
#include "mha/private/divider.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  int32_t dim, tokens, heads, batch;
} mha_hopper_extent;

typedef struct {
  CUtensorMap *q, *k, *v, *dout;
} mha_hopper_maps;

// The copy engine's descriptions of q, k, v and, unless it is NULL, the gradient of out. Their axes
// are (dim, token, head, batch), and a box is 64 elements of some tokens. A broadcast axis has
// extent 1.
mha_status mha_hopper_describe(mha_context* ctx, const mha_attention_problem* problem,
                               int32_t box_queries, int32_t box_keys, const mha_token_view* dout,
                               mha_hopper_maps maps);

// A work item is one tile of tokens of one head. The tiles of a head are numbered by slot; when the
// sequences are packed they share the slots, and sequence b's begin at start / tile + b.
//
// Tickets go through the (sequence, head) pairs in groups; within a group slot by slot, and within
// a slot pair by pair. The first group is the incomplete one.
typedef struct {
  uint32_t tickets;
  int32_t tile;
  int32_t parts;  // tickets for each item, which share out its keys
  uint32_t slots;
  uint32_t heads;
  uint32_t sequences;  // that take each head one after another, so that its bias stays in L2
  int32_t heads_per_kv_head;
  uint32_t group;
  uint32_t missing;  // how many pairs the first group lacks
  uint32_t* next_ticket;
  mha_divider by_tile, by_parts, by_heads, by_sequences, by_heads_per_kv_head;
  mha_divider by_group, by_first_group, by_group_tickets;
} mha_hopper_order;

// How forward cuts its work: the queries in an item, and the parts of its keys.
typedef struct {
  int32_t tile, parts;
} mha_hopper_cut;

int64_t mha_hopper_slots(const mha_attention_problem* problem, const mha_token_layout* layout,
                         int32_t tile);
mha_hopper_order mha_hopper_forward_order(const mha_context* ctx,
                                          const mha_attention_problem* problem, mha_hopper_cut cut);
// For kernels with a block for each ticket.
mha_hopper_order mha_hopper_plain_order(const mha_context* ctx,
                                        const mha_attention_problem* problem,
                                        const mha_token_layout* layout, int32_t heads,
                                        int32_t tile);
mha_hopper_order mha_hopper_backward_order(const mha_context* ctx,
                                           const mha_attention_problem* problem, int32_t query_tile,
                                           int32_t key_tile);

// Backward sums dk and dv over a group of heads in registers. Where that leaves too few work items
// to fill the GPU, the group is cut into this many parts, whose results are added afterwards.
int32_t mha_hopper_group_parts(const mha_context* ctx, const mha_attention_problem* problem,
                               int32_t key_tile);

// The kernel variants: what the inner loop does besides the plain softmax.
typedef enum {
  MHA_HOPPER_PLAIN,
  MHA_HOPPER_DROPOUT,
  MHA_HOPPER_GENERAL,  // any score of attention_score.h, with or without dropout
  MHA_HOPPER_BIASED    // faster, for a 16-bit bias, a boolean mask, ALiBi, and forward's soft cap
} mha_hopper_variant;

// Forward's computing warpgroups. Narrow heads are bound by their exponentials, and gain from a
// third.
#define MHA_HOPPER_GROUPS(dim, variant) ((dim) <= 64 && (variant) != MHA_HOPPER_DROPOUT ? 3 : 2)

enum { MHA_HOPPER_MAX_BIASED_DIM = 128 };  // Wider heads leave no room for a tile of the bias.

mha_hopper_variant mha_hopper_variant_of(const mha_attention_problem* problem, bool backward);

mha_hopper_cut mha_hopper_choose_cut(const mha_context* ctx, const mha_attention_problem* problem,
                                     mha_hopper_variant variant);

// Points the problem's results at scratch, where each part has its own run of the token axis. In
// place of lse a part leaves a top score and the sum of exp(score - top): a huge score would
// swallow the logarithm of that sum.
mha_status mha_hopper_take_parts(mha_context* ctx, int32_t parts, mha_attention_problem* problem);
mha_status mha_hopper_merge_parts(mha_context* ctx, int32_t parts,
                                  const mha_attention_problem* partial,
                                  const mha_attention_problem* whole);

// The biased variant takes no mask, and only a bias that the copy engine can read. Packing makes
// one in scratch, and puts it in the place of the problem's bias and mask.
bool mha_hopper_must_pack_bias(const mha_attention_problem* problem);
mha_status mha_hopper_pack_bias(mha_context* ctx, mha_attention_problem* problem);

// Of the bias and the mask together, with keys in place of dim. A broadcast axis counts as 1.
mha_hopper_extent mha_hopper_bias_extent(const mha_attention_problem* problem);
mha_status mha_hopper_describe_bias(mha_context* ctx, const mha_attention_problem* problem,
                                    int32_t box_queries, CUtensorMap* map);

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_PLAN_H_
