// Merging two attention results, one query of one head at a time.
#ifndef MHA_KERNELS_ATTENTION_MERGE_H_
#define MHA_KERNELS_ATTENTION_MERGE_H_

#include <math.h>

#include "mha/kernels/attention_mask.h"
#include "mha/kernels/element.h"

#ifdef __cplusplus
extern "C" {
#endif

// An (out, lse) pair, or its gradient. NULL data means absent.
typedef struct {
  mha_dtype dtype;
  mha_token_view out;
  mha_row_view lse;
} mha_merge_part;

typedef struct {
  int64_t batch, queries, heads, dim;
  mha_merge_part a, b;
  mha_merge_part whole;  // written in forward; in backward, its gradient
  bool backward, accumulate;
  mha_merge_part d_a, d_b;
} mha_merge_problem;

typedef mha_status mha_attention_merge_kernel(mha_context* ctx, const mha_merge_problem* p);
mha_attention_merge_kernel mha_attention_merge_cpu, mha_attention_merge_cuda;

typedef struct {
  int64_t batch, query, head;
  float a, b;  // the shares of the two parts
  float lse;
} mha_merge_row;

MHA_INLINE float* mha_merge_lse(const mha_merge_part* part, const mha_merge_row* r) {
  const mha_row_view* v = &part->lse;
  return v->data + r->batch * v->batch + r->head * v->head + r->query * v->token;
}

MHA_INLINE int64_t mha_merge_index(const mha_merge_part* part, const mha_merge_row* r, int64_t d) {
  const mha_token_view* v = &part->out;
  return r->batch * v->batch + r->query * v->token + r->head * v->head + d * v->dim;
}

// An element of a part's out, or 0 if the part has no share.
MHA_INLINE float mha_merge_load(const mha_merge_part* part, const mha_merge_row* r, int64_t d,
                                float share) {
  return share == 0 ? 0.0F : mha_load(part->out.data, part->dtype, mha_merge_index(part, r, d));
}

MHA_INLINE void mha_merge_store(const mha_merge_part* part, const mha_merge_row* r, int64_t d,
                                float value, bool accumulate) {
  if (part->out.data == NULL) return;
  if (accumulate) value += mha_merge_load(part, r, d, 1);
  mha_store(part->out.data, part->dtype, mha_merge_index(part, r, d), value);
}

MHA_INLINE void mha_merge_store_lse(const mha_merge_part* part, const mha_merge_row* r, float value,
                                    bool accumulate) {
  if (part->lse.data == NULL) return;
  *mha_merge_lse(part, r) = accumulate ? *mha_merge_lse(part, r) + value : value;
}

MHA_INLINE mha_merge_row mha_merge_row_at(const mha_merge_problem* p, int64_t index) {
  mha_merge_row r = {
      index / p->heads / p->queries, index / p->heads % p->queries, index % p->heads, 0, 0, 0};
  const float a = *mha_merge_lse(&p->a, &r);
  const float b = *mha_merge_lse(&p->b, &r);
  r.lse = a > b ? a : b;
  if (a == -INFINITY && b == -INFINITY) return r;
  const float ratio = expf(-fabsf(a - b));
  r.a = (a > b ? 1 : ratio) / (1 + ratio);
  r.b = (a > b ? ratio : 1) / (1 + ratio);
  r.lse += log1pf(ratio);
  return r;
}

// Does the elements first, first + step ... of a row. In backward, returns their share of
// dot(d_out, a_out - b_out).
MHA_INLINE float mha_merge_elements(const mha_merge_problem* p, const mha_merge_row* r,
                                    int64_t first, int64_t step) {
  float dot = 0;
  for (int64_t d = first; d < p->dim; d += step) {
    const float a = mha_merge_load(&p->a, r, d, r->a);
    const float b = mha_merge_load(&p->b, r, d, r->b);
    if (p->backward) {
      const float gradient = mha_merge_load(&p->whole, r, d, r->a + r->b);
      dot += gradient * (a - b);
      mha_merge_store(&p->d_a, r, d, r->a * gradient, p->accumulate);
      mha_merge_store(&p->d_b, r, d, r->b * gradient, p->accumulate);
    } else {
      mha_merge_store(&p->whole, r, d, r->a * a + r->b * b, false);
    }
  }
  return dot;
}

// Writes the row's lse or its gradients, given the whole of that dot product.
MHA_INLINE void mha_merge_finish(const mha_merge_problem* p, const mha_merge_row* r, float dot) {
  if (!p->backward) {
    mha_merge_store_lse(&p->whole, r, r->lse, false);
    return;
  }
  const bool has_d_lse = p->whole.lse.data != NULL && r->lse != -INFINITY;
  const float d_lse = has_d_lse ? *mha_merge_lse(&p->whole, r) : 0.0F;
  mha_merge_store_lse(&p->d_a, r, r->a * (d_lse + r->b * dot), p->accumulate);
  mha_merge_store_lse(&p->d_b, r, r->b * (d_lse - r->a * dot), p->accumulate);
}

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_ATTENTION_MERGE_H_
