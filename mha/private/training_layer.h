// What the files of the training layer share.
#ifndef MHA_PRIVATE_TRAINING_LAYER_H_
#define MHA_PRIVATE_TRAINING_LAYER_H_

#include "mha/layers/training_layer.h"
#include "mha/scratch.h"

// From this many tokens on, a wide layer's backward needs less scratch for each.
enum { MHA_TRAINING_LAYER_MANY_TOKENS = 8192 };

struct mha_training_layer {
  mha_training_layer_options options;  // defaults filled in; collective is NULL or the one below
  mha_collective collective;
  mha_head_share share;
  int64_t q_width;    // this rank's features of q, and of attention's output
  int64_t qkv_width;  // this rank's features of q, k and v together
  mha_scratch* scratch;
  size_t scratch_bytes;
};

// The saved state, as views.
typedef struct {
  size_t bytes;
  mha_tensor rng;       // i64 [2]: the seed and offset that forward found on the device
  mha_tensor qkv;       // [batch, length, qkv_width]
  mha_tensor attended;  // [batch, length, q_width]
  mha_tensor lse;       // f32 [batch, heads, length]
  // With post_norm only.
  mha_tensor sum;         // [batch, length, hidden]: what is normalised
  mha_tensor statistics;  // f32 [2, batch * length]: mean and rstd
} mha_training_layer_state;

// `memory` may be NULL. `bytes` is SIZE_MAX on overflow.
mha_training_layer_state mha_training_layer_view_state(const mha_training_layer* layer,
                                                       int64_t batch, int64_t length, void* memory);

// Contiguous views without data, for the weights of `qkv_width` and `q_width` features.
mha_training_layer_weights mha_training_layer_weight_shapes(const mha_training_layer* layer,
                                                            int64_t qkv_width, int64_t q_width);

// `grads` is NULL for forward.
mha_status mha_training_layer_check_call(mha_context* ctx, const mha_training_layer_args* args,
                                         const mha_training_layer_grads* grads);
mha_status mha_training_layer_check_cut(mha_context* ctx, const mha_training_layer* layer,
                                        const mha_training_layer_weights* whole,
                                        const mha_training_layer_weights* share);

#endif  // MHA_PRIVATE_TRAINING_LAYER_H_
