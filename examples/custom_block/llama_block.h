// A Llama-style transformer block, forward and backward, made of mha's public layers alone.
// docs/custom_block.md walks through it.
//
//   q, k, v = rms_norm(x) * transpose(qkv)
//   h = x + causal_attention(rotate(q), rotate(k), v) * transpose(attention_out)
//   gate, up = rms_norm(h) * transpose(gate_up)
//   out = h + (silu(gate) * up) * transpose(down)
#ifndef MHA_EXAMPLES_CUSTOM_BLOCK_LLAMA_BLOCK_H_
#define MHA_EXAMPLES_CUSTOM_BLOCK_LLAMA_BLOCK_H_

#include <stddef.h>
#include <stdint.h>

#include "mha/context.h"
#include "mha/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// Weights, of x's dtype, or their gradients, which may also be f32. head_size is hidden / heads.
typedef struct {
  mha_tensor attention_norm;     // [hidden]
  mha_tensor qkv;                // [(heads + 2 * kv_heads) * head_size, hidden]
  mha_tensor attention_out;      // [hidden, hidden]
  mha_tensor feed_forward_norm;  // [hidden]
  mha_tensor gate_up;            // [2 * inner, hidden]
  mha_tensor down;               // [hidden, inner]
} llama_block_weights;

typedef struct {
  mha_tensor x;    // [batch, length, hidden]
  mha_tensor out;  // likewise
  llama_block_weights weights;
  int64_t heads;
  int64_t kv_heads;
  int64_t inner;
  // What backward needs from forward: llama_block_saved_bytes of device memory.
  void* saved;
  size_t saved_bytes;
} llama_block_args;

typedef struct {
  mha_tensor out;  // input
  // Outputs. Absent ones are skipped.
  mha_tensor x;
  llama_block_weights weights;
} llama_block_grads;

// Reads the three sizes and x's dtype and shape.
mha_status llama_block_saved_bytes(mha_context* ctx, const llama_block_args* args, size_t* bytes);
mha_status llama_block_forward(mha_context* ctx, const llama_block_args* args);
mha_status llama_block_backward(mha_context* ctx, const llama_block_args* args,
                                const llama_block_grads* grads);

#ifdef __cplusplus
}
#endif

#endif  // MHA_EXAMPLES_CUSTOM_BLOCK_LLAMA_BLOCK_H_
