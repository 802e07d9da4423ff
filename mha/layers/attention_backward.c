// What surrounds a family in backward. Families only overwrite, so a gradient that is to be added
// to, converted or summed in order goes to scratch first, and is summed into place afterwards.
#include "mha/private/attention.h"
#include "mha/private/device.h"

// Where the family writes one gradient, and where the caller wants it. Both have rank 4.
typedef struct {
  mha_tensor written, wanted;
  bool is_staged;
} route;

mha_status mha_attention_sum(mha_context* ctx, const mha_tensor* to, const mha_tensor* from,
                             bool accumulate) {
  return MHA_ON_DEVICE(ctx, mha_attention_sum_cpu, mha_attention_sum_cuda)(ctx, to, from,
                                                                           accumulate);
}

mha_status mha_attention_zero(mha_context* ctx, const mha_tensor* tensor) {
  if (mha_tensor_is_contiguous(*tensor)) {
    return mha_device_fill(ctx, tensor->data, 0, mha_tensor_bytes(*tensor));
  }
  const mha_tensor nothing = {0};
  return mha_attention_sum(ctx, tensor, &nothing, false);
}

static mha_status stage(mha_context* ctx, route* r, mha_dtype dtype, const int64_t* shape) {
  r->is_staged = true;
  r->written = mha_tensor_nd(NULL, dtype, 4, shape);
  return mha_scratch_take(ctx, mha_tensor_bytes(r->written), &r->written.data);
}

static mha_status route_tokens(mha_context* ctx, const mha_tensor* gradient, bool accumulate,
                               route* r) {
  *r = (route){*gradient, *gradient, false};
  if (!accumulate || !mha_is_present(gradient)) return MHA_OK;
  return stage(ctx, r, gradient->dtype, gradient->shape);
}

// The view with leading axes of extent 1 added.
static mha_tensor with_rank_4(const mha_tensor* t) {
  int64_t shape[] = {1, 1, 1, 1};
  for (int32_t axis = 0; axis < t->rank; ++axis) shape[axis + 4 - t->rank] = t->shape[axis];
  return mha_tensor_broadcast(*t, 4, shape);
}

static bool is_shared(const mha_attention_problem* p, const int64_t* bias_shape) {
  return bias_shape[0] < p->batch || bias_shape[1] < p->heads ||
         bias_shape[2] < p->queries.max_length || bias_shape[3] < p->keys.max_length;
}

// Whether all the scores of a query share the bias. Its gradient is then staged for each query, by
// mha_row_bias_gradient, which needs the family's sum only if there are sinks.
static bool is_row_bias(const route* r) { return r->wanted.shape[3] == 1; }

static mha_status route_bias(mha_context* ctx, const mha_attention_call* call, route* r,
                             mha_attention_gradients* g) {
  const mha_attention_problem* p = &call->problem;
  r->written = r->wanted = with_rank_4(&call->grads->bias);
  const int64_t* own = r->wanted.shape;
  if (is_row_bias(r)) {
    const int64_t rows[] = {p->batch, p->heads, mha_max(own[2], p->queries.max_length), 1};
    MHA_TRY(stage(ctx, r, MHA_F32, rows));
  } else if (call->grads->accumulate || (is_shared(p, own) && r->wanted.dtype != MHA_F32)) {
    MHA_TRY(stage(ctx, r, MHA_F32, own));
  }
  if (!is_row_bias(r) || mha_is_present(&call->args->sinks)) {
    g->bias = mha_score_view_of(&r->written, 4);
    g->bias_is_shared = is_shared(p, r->written.shape);
  }
  return mha_attention_zero(ctx, &r->written);
}

static mha_status find_sink_gradient(mha_context* ctx, const mha_attention_call* call,
                                     const mha_attention_gradients* g) {
  const mha_attention_problem* p = &call->problem;
  mha_tensor terms;
  MHA_TRY(mha_attention_take_rows(ctx, p, &terms));
  if (mha_may_have_padding(&p->queries)) MHA_TRY(mha_attention_zero(ctx, &terms));
  const mha_row_view view = mha_row_view_of(&terms, mha_is_packed(&p->queries));
  MHA_TRY(MHA_ON_DEVICE(ctx, mha_attention_sink_terms_cpu, mha_attention_sink_terms_cuda)(ctx, p, g,
                                                                                          &view));
  const mha_tensor from = with_rank_4(&terms);
  const mha_tensor to = mha_tensor_transpose(with_rank_4(&call->grads->sinks), 2, 3);
  return mha_attention_sum(ctx, &to, &from, call->grads->accumulate);
}

static mha_status run_family(mha_context* ctx, const mha_family* family,
                             const mha_attention_problem* p, const mha_attention_gradients* g,
                             const mha_tensor* bias_gradient) {
  if (g->q.data == NULL && g->k.data == NULL && g->v.data == NULL && g->bias.data == NULL) {
    return MHA_OK;
  }
  // The CPU adds in a fixed order anyway.
  if (g->bias_is_shared && p->deterministic && family->id != MHA_ATTENTION_CPU) {
    return mha_attention_backward_in_order(ctx, family, p, g, bias_gradient);
  }
  return family->backward(ctx, p, g);
}

mha_status mha_attention_run_backward(mha_context* ctx, const void* user) {
  const mha_attention_call* call = user;
  const mha_attention_grads* grads = call->grads;
  enum { kQ, kK, kV, kBias, kRoutes };
  route routes[kRoutes];
  MHA_TRY(route_tokens(ctx, &grads->q, grads->accumulate, &routes[kQ]));
  MHA_TRY(route_tokens(ctx, &grads->k, grads->accumulate, &routes[kK]));
  MHA_TRY(route_tokens(ctx, &grads->v, grads->accumulate, &routes[kV]));
  routes[kBias].is_staged = false;

  mha_attention_problem p = call->problem;
  mha_attention_gradients g = {
      .out = mha_token_view_of(&grads->out, mha_is_packed(&p.queries)),
      .q = mha_token_view_of(&routes[kQ].written, mha_is_packed(&p.queries)),
      .k = mha_token_view_of(&routes[kK].written, mha_is_packed(&p.keys)),
      .v = mha_token_view_of(&routes[kV].written, mha_is_packed(&p.keys)),
      .lse = mha_row_view_of(&grads->lse, mha_is_packed(&p.queries))};
  if (mha_is_present(&grads->bias)) MHA_TRY(route_bias(ctx, call, &routes[kBias], &g));
  if (mha_is_present(&grads->sinks)) MHA_TRY(find_sink_gradient(ctx, call, &g));

  const mha_padded_outputs outputs = {.by_query = g.q, .by_query_dim = p.dim, .k = g.k, .v = g.v};
  MHA_TRY(mha_attention_prepare(ctx, &p, &outputs, true));
  const mha_family* family = NULL;
  MHA_TRY(mha_attention_choose(ctx, call, &p, &g, &family));
  MHA_TRY(run_family(ctx, family, &p, &g, &routes[kBias].written));
  if (mha_is_present(&grads->bias) && is_row_bias(&routes[kBias])) {
    const mha_score_view rows = mha_score_view_of(&routes[kBias].written, 4);
    MHA_TRY(MHA_ON_DEVICE(ctx, mha_attention_row_bias_cpu, mha_attention_row_bias_cuda)(
        ctx, &call->problem, &g, &rows));
  }

  for (const route* r = routes; r < routes + kRoutes; ++r) {
    if (r->is_staged) MHA_TRY(mha_attention_sum(ctx, &r->wanted, &r->written, grads->accumulate));
  }
  return MHA_OK;
}
