// The multi-head layer's added keys: bias_k and the zero key. They follow the others but escape
// their masks, which no interval of keys can express. So they get an attention call of their own,
// and the two results are merged.
#ifndef MHA_PRIVATE_MULTI_HEAD_ADDED_H_
#define MHA_PRIVATE_MULTI_HEAD_ADDED_H_

#include "mha/layers/attention.h"
#include "mha/layers/attention_merge.h"
#include "mha/private/multi_head.h"

// Its tensors lie on the scratch.
typedef struct {
  mha_attention_args attention;    // over the added keys
  mha_attention_merge_args merge;  // a is the main part, and b the added one
  mha_tensor zero;                 // f32 [1]
} mha_added_keys;

// Attends to the added keys, and merges that with the result of `main_part` into `whole`.
mha_status mha_added_keys_forward(mha_context* ctx, const mha_multi_head_plan* p,
                                  const mha_attention_args* main_part, mha_tensor whole,
                                  mha_added_keys* added);

// Completes attention_weights, which hold those of the main part by itself.
mha_status mha_added_keys_weights(mha_context* ctx, const mha_multi_head_plan* p,
                                  const mha_added_keys* added);

// The backward of both parts. grads->out is the gradient of `whole`.
mha_status mha_added_keys_backward(mha_context* ctx, const mha_multi_head_plan* p,
                                   const mha_attention_args* main_part, const mha_added_keys* added,
                                   const mha_attention_grads* grads);

static inline bool mha_mask_covers_added_keys(const mha_multi_head_plan* p) {
  const mha_tensor* mask = &p->args->mask;
  return p->added_keys > 0 && mask->dtype != MHA_ABSENT && mask->rank > 0 &&
         mask->shape[mask->rank - 1] == p->keys + p->added_keys;
}

// [batch, tokens, width] as [batch, tokens, heads, head_size]. If the width is that of one head,
// all heads share it.
static inline mha_tensor mha_split_heads(mha_tensor t, int64_t heads, int64_t head_size) {
  t.rank = 4;
  t.stride[3] = t.stride[2];
  t.stride[2] = t.shape[2] == heads * head_size ? t.stride[3] * head_size : 0;
  t.shape[2] = heads;
  t.shape[3] = head_size;
  return t;
}

#endif  // MHA_PRIVATE_MULTI_HEAD_ADDED_H_
