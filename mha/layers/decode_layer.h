// The attention block of a Llama-family model at inference, on the shared scratch:
//
//   q, k, v = x * transpose(qkv.weight) + qkv.bias
//   q and k turn to their positions, which follow the cache's lengths
//   k and v are appended to the cache
//   context = causal attention of q over the cached and the new tokens
//   out = context * transpose(output.weight) + output.bias + residual, summed over the ranks
//
// A call takes one token of each sequence to decode, a few to verify a draft, or a chunk of a
// prompt. The caller then advances the lengths. Nothing on the host depends on them, so one
// captured graph serves every step. Finished sequences, and rows beyond a sequence's tokens, leave
// the cache alone and get out = output.bias + residual.
//
// Neither out nor the cache may overlap another argument, but that out may be x or residual.
#ifndef MHA_LAYERS_DECODE_LAYER_H_
#define MHA_LAYERS_DECODE_LAYER_H_

#include <stdbool.h>
#include <stdint.h>

#include "mha/cache.h"
#include "mha/collective.h"
#include "mha/context.h"
#include "mha/layers/quantized_linear.h"
#include "mha/layers/rotary.h"
#include "mha/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// Give either weight or quantized.
typedef struct {
  mha_tensor weight;  // [out, in]; for one stored as [in, out], pass its mha_tensor_transpose
  mha_quantized_weight quantized;
  mha_tensor bias;  // optional [out]
} mha_projection;

typedef struct {
  // One dtype: f32, f16 or bf16.
  mha_tensor x;         // [batch, hidden] or [batch, tokens, hidden], already normalised
  mha_tensor residual;  // optional, like x
  mha_tensor out;       // like x; may be x or residual itself

  // Of the whole model. Weights, cache, slopes and sinks are those of this rank's heads
  // (mha_collective_share_heads), whose sizes the cache gives.
  int64_t heads;
  int64_t kv_heads;           // 0 means heads
  mha_projection qkv;         // from hidden to the heads of q, then those of k, then those of v
  mha_projection output;      // from the heads to hidden
  const mha_kv_cache* cache;  // of x's dtype, or of 8 bits

  mha_rotation rotation;
  bool skip_rotation;

  // As in kv_cache.h. With token_offsets, x is [1, total, hidden], and max_tokens bounds the tokens
  // of one sequence; 0 means the total, which is right but slower.
  mha_tensor token_lengths;
  mha_tensor token_offsets;
  int64_t max_tokens;
  bool compute_scales;
  // With an 8-bit cache, the new tokens take part in this call's attention unquantised. This flag
  // reads them back from the cache instead, which saves the launches of a second attention and a
  // merge.
  bool quantize_new_tokens;

  // As in attention.h.
  float scale;
  int64_t window_left;
  float softcap;
  mha_tensor alibi_slopes;
  mha_tensor sinks;

  const mha_collective* collective;  // optional; out must then be contiguous
} mha_decode_layer_args;

mha_status mha_decode_layer_forward(mha_context* ctx, const mha_decode_layer_args* args);

// Cuts a rank's share from the whole model's QKV weight or bias. That of the output projection is a
// view: mha_collective_share of axis 1. Quantise the shares, not the whole.
typedef struct {
  // Contiguous, of any one dtype, with (heads + 2 * kv_heads) * dim on the first axis.
  mha_tensor whole;
  mha_tensor share;  // output; the same for the rank's own heads
  int64_t heads;
  int64_t kv_heads;  // 0 means heads
  const mha_collective* collective;
} mha_share_qkv_args;

mha_status mha_decode_layer_share_qkv(mha_context* ctx, const mha_share_qkv_args* args);

#ifdef __cplusplus
}
#endif

#endif  // MHA_LAYERS_DECODE_LAYER_H_
