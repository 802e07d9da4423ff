// Attention's streaming passes: delta and what follows from it, sums, the dropout mask and the
// merge.
#include "mha/kernels/attention_merge.h"
#include "mha/kernels/cuda/attention/delta.cuh"
#include "mha/kernels/cuda/launch.cuh"
#include "mha/kernels/cuda/ptx.cuh"

namespace mha {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;  // threads that share one head of one token

// Calls work(item, whether it exists) for each of this thread's items, which teams of `team`
// threads share. All threads of a block make equally many calls, so `work` may shuffle and
// synchronise.
template <typename Work>
__device__ void for_each_item(int64_t items, int team, Work work) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int64_t per_block = kThreads / team;
  for (int64_t first = blockIdx.x * per_block; first < items; first += gridDim.x * per_block) {
    const int64_t item = first + threadIdx.x / team;
    work(mha_min(item, items - 1), item < items);
  }
}

LaunchShape shape_for(int64_t items, int team, int shared_bytes = 0) {
  return {grid_for(mha_ceil_div(items, kThreads / team)), kThreads, shared_bytes, true};
}

// ---- Delta

enum class RowResult { kDelta, kSinkTerm, kBiasGradient };

struct DeltaParams {
  mha_attention_problem p;
  mha_attention_gradients grads;
  RowResult kind;
  mha_row_view result;
  mha_score_view bias_rows;  // in its place, for kBiasGradient
  int64_t rows;
  bool vectors;
};

template <typename T>
__device__ float dot_of_vectors(const void* a, const void* b, int64_t a_start, int64_t b_start,
                                int dim) {
  constexpr int kCount = 16 / sizeof(T);
  struct Elements {
    T at[kCount];
  };
  float sum = 0;
  for (int i = threadIdx.x % kRowLanes; i < dim / kCount; i += kRowLanes) {
    const uint4 a_bits = static_cast<const uint4*>(a)[a_start / kCount + i];
    const uint4 b_bits = static_cast<const uint4*>(b)[b_start / kCount + i];
    const auto x = bit_cast<Elements>(a_bits);
    const auto y = bit_cast<Elements>(b_bits);
#pragma unroll
    for (int j = 0; j < kCount; ++j) sum += to_float(x.at[j]) * to_float(y.at[j]);
  }
  return sum;
}

// This lane's share.
__device__ float dot_with_gradient(const DeltaParams& params, int batch, int token, int head) {
  const mha_attention_problem& p = params.p;
  const mha_token_view& d_out = params.grads.out;
  const int64_t a = mha_token_index(&p.out, batch, token, head);
  const int64_t b = mha_token_index(&d_out, batch, token, head);
  if (params.vectors) {
    if (p.dtype == MHA_F32) return dot_of_vectors<float>(p.out.data, d_out.data, a, b, p.value_dim);
    if (p.dtype == MHA_F16) return dot_of_vectors<f16>(p.out.data, d_out.data, a, b, p.value_dim);
    return dot_of_vectors<bf16>(p.out.data, d_out.data, a, b, p.value_dim);
  }
  float sum = 0;
  for (int d = threadIdx.x % kRowLanes; d < p.value_dim; d += kRowLanes) {
    sum += mha_load(p.out.data, p.dtype, a + d * p.out.dim) *
           mha_load(d_out.data, p.dtype, b + d * d_out.dim);
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads) find_delta(const __grid_constant__ DeltaParams params) {
  const mha_attention_problem& p = params.p;
  for_each_item(params.rows, kRowLanes, [&](int64_t row, bool exists) {
    const int head = static_cast<int>(row % p.heads);
    const int query = static_cast<int>(row / p.heads % p.queries.max_length);
    mha_sequence s = {};  // Only its queries are used: the key mask may not have been read yet.
    s.batch = static_cast<int>(row / p.heads / p.queries.max_length);
    const mha_interval rows = mha_sequence_rows(&p.queries, s.batch, p.fault);
    s.query_start = rows.begin;
    exists = exists && query < rows.end - rows.begin;
    float delta = warp_sum<kRowLanes>(
        exists ? dot_with_gradient(params, s.batch, rows.begin + query, head) : 0);
    if (!exists || threadIdx.x % kRowLanes != 0) return;
    const auto own = [&](const mha_row_view& view) { return mha_row_of(&view, &s, head, query); };
    const float d_lse = params.grads.lse.data != nullptr ? *own(params.grads.lse) : 0.0F;
    delta -= d_lse;
    if (params.kind == RowResult::kDelta) {
      *own(params.result) = delta;
    } else if (params.kind == RowResult::kSinkTerm) {
      *own(params.result) = mha_sink_term(&p, head, *own(p.lse), delta);
    } else {
      float* sum = static_cast<float*>(params.bias_rows.data) +
                   mha_score_index(&params.bias_rows, s.batch, head, query, 0);
      *sum = mha_row_bias_gradient(&p, head, *own(p.lse), d_lse, delta, *sum);
    }
  });
}

mha_status launch_delta(mha_context* ctx, const mha_attention_problem* p,
                        const mha_attention_gradients* grads, RowResult kind,
                        const mha_row_view& result, const mha_score_view& bias_rows = {}) {
  const int64_t rows = int64_t{p->batch} * p->heads * p->queries.max_length;
  const bool vectors = mha_has_vector_rows(&p->out, p->dtype, p->value_dim) &&
                       mha_has_vector_rows(&grads->out, p->dtype, p->value_dim);
  return launch(ctx, find_delta, shape_for(rows, kRowLanes),
                DeltaParams{*p, *grads, kind, result, bias_rows, rows, vectors});
}

// ---- Sums

struct SumParams {
  mha_tensor to, from;
  int64_t summed[4];  // the extents of what goes into one result
  int64_t results, terms;
  int team;  // 1 or kThreads
  bool accumulate;
};

// Where element `index` of a block of these extents lies.
__device__ int64_t offset_of(int64_t index, const int64_t (&extent)[4],
                             const int64_t (&stride)[4]) {
  int64_t offset = 0;
#pragma unroll
  for (int axis = 3; axis > 0; --axis) {
    if (extent[axis] == 1) continue;
    offset += index % extent[axis] * stride[axis];
    index /= extent[axis];
  }
  return offset + index * stride[0];
}

__device__ double sum_over_block(double own) {
  double* sums = shared_memory<double>();
  __syncthreads();  // The last result has been read.
  sums[threadIdx.x] = own;
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  return threadIdx.x == 0 ? sums[0] : 0;
}

__global__ void __launch_bounds__(kThreads) sum_axes(const __grid_constant__ SumParams params) {
  const mha_tensor& to = params.to;
  const mha_tensor& from = params.from;
  for_each_item(params.results, params.team, [&](int64_t result, bool exists) {
    const int64_t start = offset_of(result, to.shape, from.stride);
    double sum = 0;
    for (int64_t i = threadIdx.x % params.team; i < params.terms; i += params.team) {
      sum += mha_load(from.data, from.dtype, start + offset_of(i, params.summed, from.stride));
    }
    if (params.team > 1) sum = sum_over_block(sum);
    if (!exists || threadIdx.x % params.team != 0) return;
    const int64_t at = offset_of(result, to.shape, to.stride);
    if (params.accumulate) sum += mha_load(to.data, to.dtype, at);
    mha_store(to.data, to.dtype, at, static_cast<float>(sum));
  });
}

// ---- The dropout mask and the merge

struct MaskParams {
  mha_attention_problem p;
  mha_score_view keep;
};

__global__ void __launch_bounds__(kThreads)
    write_dropout_mask(const __grid_constant__ MaskParams params) {
  for_each_item(mha_dropout_mask_items(&params.p), 1, [&](int64_t item, bool exists) {
    if (!exists) return;
    mha_write_dropout_mask_item(&params.p, mha_random_key_of(&params.p.rng), &params.keep, item);
  });
}

__global__ void __launch_bounds__(kThreads) merge(const __grid_constant__ mha_merge_problem p) {
  for_each_item(p.batch * p.queries * p.heads, 32, [&](int64_t item, bool exists) {
    if (!exists) return;
    const mha_merge_row row = mha_merge_row_at(&p, item);
    // The shuffles also hold back the store of lse, which may be in place, until all have read it.
    const float dot = warp_sum(mha_merge_elements(&p, &row, threadIdx.x % 32, 32));
    __syncwarp();
    if (threadIdx.x % 32 == 0) mha_merge_finish(&p, &row, dot);
  });
}

}  // namespace
}  // namespace mha

mha_status mha_attention_delta_cuda(mha_context* ctx, const mha_attention_problem* p,
                                    const mha_attention_gradients* grads,
                                    const mha_row_view* delta) {
  return mha::launch_delta(ctx, p, grads, mha::RowResult::kDelta, *delta);
}

mha_status mha_attention_sink_terms_cuda(mha_context* ctx, const mha_attention_problem* p,
                                         const mha_attention_gradients* grads,
                                         const mha_row_view* terms) {
  return mha::launch_delta(ctx, p, grads, mha::RowResult::kSinkTerm, *terms);
}

mha_status mha_attention_row_bias_cuda(mha_context* ctx, const mha_attention_problem* p,
                                       const mha_attention_gradients* grads,
                                       const mha_score_view* rows) {
  return mha::launch_delta(ctx, p, grads, mha::RowResult::kBiasGradient, {}, *rows);
}

mha_status mha_attention_sum_cuda(mha_context* ctx, const mha_tensor* to, const mha_tensor* from,
                                  bool accumulate) {
  using namespace mha;
  SumParams params = {*to, *from,     {}, mha_tensor_count(*to), from->dtype != MHA_ABSENT,
                      1,   accumulate};
  for (int axis = 0; axis < 4; ++axis) {
    params.summed[axis] = to->shape[axis] == 1 ? from->shape[axis] : 1;
    params.terms *= params.summed[axis];
  }
  // A thread for each result, unless that leaves the GPU idle with long sums to take.
  if (params.terms >= kThreads && params.results < 16384) params.team = kThreads;
  return launch(ctx, sum_axes, shape_for(params.results, params.team, kThreads * sizeof(double)),
                params);
}

mha_status mha_attention_dropout_mask_cuda(mha_context* ctx, const mha_attention_problem* p,
                                           const mha_score_view* keep) {
  using namespace mha;
  return launch(ctx, write_dropout_mask, shape_for(mha_dropout_mask_items(p), 1),
                MaskParams{*p, *keep});
}

mha_status mha_attention_merge_cuda(mha_context* ctx, const mha_merge_problem* p) {
  return mha::launch(ctx, mha::merge, mha::shape_for(p->batch * p->queries * p->heads, 32), *p);
}
