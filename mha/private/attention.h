// What the files of the attention layer share.
#ifndef MHA_PRIVATE_ATTENTION_H_
#define MHA_PRIVATE_ATTENTION_H_

#include "mha/kernels/attention_support.h"
#include "mha/layers/attention.h"
#include "mha/private/check.h"

// One call: forward, backward (with grads), or the one that writes the weights.
typedef struct {
  const mha_attention_args* args;
  const mha_attention_grads* grads;
  const mha_tensor* weights;
  mha_attention_choice* choice;  // if not NULL, gets the family chosen
  mha_attention_problem problem;
} mha_attention_call;

// ---- attention_check.c

// Checks the call and fills in its problem, all but what mha_attention_prepare adds.
mha_status mha_attention_check(mha_context* ctx, mha_attention_call* call);
// The fields that choose a dropout mask.
mha_status mha_attention_check_dropout(mha_context* ctx, float dropout, const mha_rng* rng,
                                       int64_t batch_offset, int64_t head_offset);
// Refuses a size that is not below the limit as MHA_UNSUPPORTED.
mha_status mha_attention_check_limit(mha_context* ctx, const char* name, int64_t size,
                                     int64_t limit);
enum { MHA_TOKEN_LIMIT = 1 << 30, MHA_HEAD_LIMIT = 1 << 23 };

// Views of checked tensors. Axes of extent 1 have stride 0 in score views, which take their leading
// axes from the tensor's last `rank`.
mha_token_view mha_token_view_of(const mha_tensor* tensor, bool packed);
mha_row_view mha_row_view_of(const mha_tensor* tensor, bool packed);
mha_score_view mha_score_view_of(const mha_tensor* tensor, int32_t rank);

// ---- attention_family.c

typedef struct {
  mha_attention_family id;
  const char* name;
  const char* (*refusal)(mha_context*, const mha_attention_problem*,
                         const mha_attention_gradients*);
  mha_status (*forward)(mha_context*, const mha_attention_problem*);
  mha_status (*backward)(mha_context*, const mha_attention_problem*,
                         const mha_attention_gradients*);
} mha_family;

mha_status mha_attention_choose(mha_context* ctx, const mha_attention_call* call,
                                const mha_attention_problem* problem,
                                const mha_attention_gradients* grads, const mha_family** family);

// ---- attention.c

static inline bool mha_is_packed(const mha_token_layout* layout) { return layout->offsets != NULL; }

// Forward, in which Hopper does not cut the keys into parts. Their scratch does not grow with the
// shape, so a layer that reserves for its largest shapes could not bound it.
mha_status mha_attention_forward_uncut(mha_context* ctx, const mha_attention_args* args);

// Takes room for one float for each query of each head: [batch or 1, heads, rows].
mha_status mha_attention_take_rows(mha_context* ctx, const mha_attention_problem* problem,
                                   mha_tensor* rows);
// Takes and fills in what attention_problem.h promises to the families, and clears the padding.
// With `reads_lse`, problem->lse becomes the copy that lacks the bias shift.
mha_status mha_attention_prepare(mha_context* ctx, mha_attention_problem* problem,
                                 const mha_padded_outputs* outputs, bool reads_lse);

// ---- attention_backward.c

// An mha_block over a checked mha_attention_call.
mha_status mha_attention_run_backward(mha_context* ctx, const void* user);
// Any strides; rank 4 unless it is contiguous.
mha_status mha_attention_zero(mha_context* ctx, const mha_tensor* tensor);
// mha_attention_sum_cpu or _cuda.
mha_status mha_attention_sum(mha_context* ctx, const mha_tensor* to, const mha_tensor* from,
                             bool accumulate);

// ---- attention_ordered.c

// Runs the family's backward, and adds the shared bias gradient (f32, rank 4) in a fixed order.
mha_status mha_attention_backward_in_order(mha_context* ctx, const mha_family* family,
                                           const mha_attention_problem* problem,
                                           const mha_attention_gradients* grads,
                                           const mha_tensor* bias_gradient);

#endif  // MHA_PRIVATE_ATTENTION_H_
