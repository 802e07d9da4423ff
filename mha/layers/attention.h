// Fused attention, forward and backward. The score matrix is never stored.
//
// For query i and key j of one sequence and head:
//
//   s = scale * dot(q[i], k[j])
//   s = softcap * tanh(s / softcap)                    if softcap is set
//   s = s - alibi_slopes[head] * |position(i) - j|     if given
//   s = s + bias[i, j]                                 if given
//   p = exp(s - lse[i]),  lse[i] = log(sum of exp(s) over the visible keys + exp(sinks[head]))
//   out[i] = sum over the visible keys of p * keep(i, j) / (1 - dropout) * v[j]
//
// position(i) = i + keys - queries, with the sequence's own lengths: the last query lines up with
// the last key. With `top_left` it is i.
//
// A key is visible if every mask that is given allows it. Masked scores are selected away, never
// multiplied. A query with no visible key gives out = 0 and no gradient, and lse = -inf (with a
// sink, the sink). Whatever lies beyond a sequence's length, NaN included, changes no result, and
// the rows of out and of the gradients there are written as 0, those of lse as -inf. Under
// masks other than key_mask, hidden values must be finite, and in backward hidden keys too.
//
// Sums are in fp32, and fp32 input means fp32 accuracy. No output may overlap an input.
// Limits: dim and value_dim up to 512; tokens, batch * heads and batch_offset below 2^30; heads and
// head_offset below 2^23. Backward needs scores below 2^24 in size, apart from a bias that a whole
// row shares.
#ifndef MHA_LAYERS_ATTENTION_H_
#define MHA_LAYERS_ATTENTION_H_

#include <stdbool.h>
#include <stdint.h>

#include "mha/context.h"
#include "mha/rng.h"
#include "mha/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

struct mha_kv_cache;

typedef int32_t mha_attention_family;
enum {
  MHA_ATTENTION_AUTO = 0,      // the fastest that covers the call
  MHA_ATTENTION_HOPPER = 1,    // sm_90a; fp16, bf16; dims a multiple of 8 up to 256
  MHA_ATTENTION_PORTABLE = 2,  // sm_80 and later; the same types and dims
  MHA_ATTENTION_DECODE = 3,    // few queries, split over the keys; forward only
  MHA_ATTENTION_GENERIC = 4,   // any GPU; everything
  MHA_ATTENTION_CPU = 5        // a CPU context; everything
};

typedef struct {
  // One dtype: f32, f16 or bf16. Any strides, so packed QKV, head-major and time-major data need no
  // copy; the tuned families want stride 1 on the last axis and rows aligned to 16 bytes.
  // kv_heads divides heads, and head h reads key head h / (heads / kv_heads).
  mha_tensor q;    // [batch, queries, heads, dim]
  mha_tensor k;    // [batch, keys, kv_heads, dim]
  mha_tensor v;    // [batch, keys, kv_heads, value_dim]
  mha_tensor out;  // [batch, queries, heads, value_dim]
  mha_tensor lse;  // f32 [batch, heads, queries]. Optional in forward; backward needs it.

  bool causal;    // j <= position(i)
  bool top_left;  // position(i) = i
  float scale;    // 0 means 1 / sqrt(dim)

  // Windows count the query's own position, so 0 is unlimited.
  int64_t window_left;   // j > position(i) - window_left
  int64_t window_right;  // j < position(i) + window_right

  // i32 [batch], on the device: how many tokens of each sequence count. For causal self-attention
  // over padded sequences give both, or set top_left.
  mha_tensor query_lengths;
  mha_tensor key_lengths;

  // Packed sequences. With query_offsets (i32 [batch + 1], on the device), q and out are
  // [1, total, heads, dim] and lse is [1, heads, total]; key_offsets does the same for k and v.
  // Sequence b is rows [offsets[b], offsets[b + 1]). The two bounds on a sequence's length stand
  // for `queries` and `keys` in the shapes below; 0 means the total, which is right but slower.
  mha_tensor query_offsets;
  mha_tensor key_offsets;
  int64_t max_query_length;
  int64_t max_key_length;

  // The tensors from here on broadcast: they may lack leading axes, or have extent 1 or stride 0.
  mha_tensor key_mask;   // bool [batch, keys]; true keeps. Hidden keys count as padding.
  mha_tensor key_begin;  // i32 [batch, queries]: j >= key_begin[i]
  mha_tensor key_end;    // i32 [batch, queries]: j < key_end[i]
  mha_tensor mask;       // bool [batch, heads, queries, keys]; true keeps
  mha_tensor bias;       // q's dtype or f32, [batch, heads, queries, keys]; -inf masks

  float softcap;            // 0 is none
  mha_tensor alibi_slopes;  // f32 [batch, heads]
  mha_tensor sinks;         // f32 [heads]

  float dropout;  // in [0, 1)
  mha_rng rng;
  // The global index of this call's first sequence and first head, so that a rank draws its slice
  // of the one-device mask.
  int64_t batch_offset;
  int64_t head_offset;

  // Forward gives the same bits on every run that has the scratch which measuring asks for.
  bool deterministic;           // so does backward
  bool batch_invariant;         // also, a sequence's bits do not depend on the rest of the batch
  mha_attention_family family;  // MHA_UNSUPPORTED if the family forced does not cover the call

  // Forward only: keys and values come from this cache (mha/cache.h) instead of k and v.
  const struct mha_kv_cache* cache;
} mha_attention_args;

typedef struct {
  mha_tensor out;  // input: the gradient of args.out
  // Outputs, shaped like their namesakes in args. Absent ones are skipped.
  mha_tensor q;
  mha_tensor k;
  mha_tensor v;
  mha_tensor bias;   // bias's dtype or f32; summed over the axes that it lacks or has as 1
  mha_tensor sinks;  // f32
  mha_tensor lse;    // optional input: the gradient of args.lse
  bool accumulate;   // add to the outputs instead of overwriting them
} mha_attention_grads;

mha_status mha_attention_forward(mha_context* ctx, const mha_attention_args* args);

// Takes forward's arguments again, with out and lse as forward left them.
mha_status mha_attention_backward(mha_context* ctx, const mha_attention_args* args,
                                  const mha_attention_grads* grads);

typedef struct {
  mha_attention_family family;
  const char* name;    // "hopper", "portable", "decode", "generic" or "cpu"
  const char* reason;  // why not a faster family; "" if there is none. Both strings are static.
} mha_attention_choice;

// Which kernels forward would take, or backward if `grads` is not NULL. Data may be NULL.
mha_status mha_attention_explain(mha_context* ctx, const mha_attention_args* args,
                                 const mha_attention_grads* grads, mha_attention_choice* choice);

#ifdef __cplusplus
}
#endif

#endif  // MHA_LAYERS_ATTENTION_H_
