// A checked attention call, as kernels see it: raw pointers, element strides and defaults filled
// in. It holds no host pointer, so it is passed to the GPU by value. NULL data means absent.
#ifndef MHA_KERNELS_ATTENTION_PROBLEM_H_
#define MHA_KERNELS_ATTENTION_PROBLEM_H_

#include <stdbool.h>
#include <stdint.h>

#include "mha/kernels/cache_view.h"
#include "mha/rng.h"
#include "mha/tensor.h"

// q, k, v, out or a gradient of one. Packed tensors have batch stride 0.
typedef struct {
  void* data;
  int64_t batch, token, head, dim;
} mha_token_view;

// One float for each query of each head. Packed tensors have batch stride 0.
typedef struct {
  float* data;
  int64_t batch, head, token;
} mha_row_view;

// A tensor broadcast over the scores. Queries and keys count from the start of their sequence.
typedef struct {
  void* data;
  mha_dtype dtype;
  int64_t batch, head, query, key;
} mha_score_view;

// Where the sequences lie along the token axis, for the queries or for the keys.
typedef struct {
  int32_t rows;        // the extent of the token axis
  int32_t max_length;  // `rows` unless packed
  const int32_t* lengths;
  const int32_t* offsets;
  int64_t length_stride, offset_stride;
} mha_token_layout;

// What key_mask leaves of one sequence's keys, within its length.
typedef struct {
  int32_t begin, end;  // the first visible key and one past the last; 0, 0 if there is none
  int32_t has_holes;   // whether any key in between is hidden
} mha_key_range;

enum { MHA_NO_WINDOW = 1 << 30 };

typedef struct {
  mha_dtype dtype;
  int32_t batch;  // sequences, packed or not
  int32_t heads, kv_heads, dim, value_dim;
  mha_token_layout queries, keys;
  mha_token_view q, k, v, out;
  mha_row_view lse;
  // Forward only, in place of k and v. `keys` is then nothing but the cache's capacity.
  mha_cache_view cache;

  bool top_left;
  int32_t window_left, window_right;  // 1 to MHA_NO_WINDOW; causal is window_right = 1
  mha_score_view key_begin, key_end;  // strides head and key are 0
  mha_score_view key_mask;            // strides head and query are 0
  mha_score_view mask, bias;
  mha_score_view alibi_slopes, sinks;  // strides query and key are 0
  float scale, softcap;

  uint32_t keep_threshold;  // MHA_KEEP_ALL without dropout
  float keep_scale;         // 1 / (1 - dropout)
  mha_rng rng;
  uint32_t batch_offset, head_offset;

  int32_t* fault;
  bool deterministic, batch_invariant;
  bool uncut;  // see mha_attention_forward_uncut

  // The layer prepares the rest in scratch before a family runs.

  // With key_mask: [batch] ranges, and [batch, key_words] words whose bit j % 32 shows key j.
  // key_words is a multiple of 8, and bits beyond the sequence's length are 0.
  int32_t key_words;
  const mha_key_range* key_ranges;
  const uint32_t* key_bits;

  // With bias: what to subtract from it in each row. This is 0, except where all the visible bias
  // is huge (a mask spelled -1e9), which would swallow the scores and the logarithm of their sum.
  // Forward adds it back to lse. In backward `lse` is a copy that lacks it.
  mha_row_view bias_shift;
} mha_attention_problem;

// What a family reads and writes in backward. It overwrites those of q, k and v that are present,
// summing k and v over each group of heads. The layer sees to `accumulate` and to the sinks.
typedef struct {
  mha_token_view out, q, k, v;
  mha_row_view lse;
  // Zero on entry, and written where scores are visible: with atomic additions (it is then f32) if
  // `bias_is_shared`, which means that it is broadcast, and otherwise with one store each.
  mha_score_view bias;
  bool bias_is_shared;
} mha_attention_gradients;

#endif  // MHA_KERNELS_ATTENTION_PROBLEM_H_
