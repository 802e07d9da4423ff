// What Hopper's backward keeps for each tile of queries, and the kernel that prepares it.
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_ROWS_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_ROWS_CUH_

#include "mha/kernels/attention_score.h"
#include "mha/kernels/cuda/attention/hopper_tile.cuh"
#include "mha/kernels/cuda/attention/hopper_work.cuh"
#include "mha/kernels/cuda/launch.cuh"

namespace mha::hopper {

// One float for each query of a tile. A thread with keys along its rows holds queries
// 8 * j + 2 * (lane % 4) and the next, and finds those of two successive j in one load.
template <int kQueries>
struct QueryFloats {
  float4 vectors[kQueries / 16][4];

  __device__ __forceinline__ float& of_query(int query) {
    return reinterpret_cast<float*>(
        &vectors[query / 16][query % 8 / 2])[query % 16 / 8 * 2 + query % 2];
  }
  // For element i of an accumulator.
  __device__ __forceinline__ float of_column(int i) const {
    const float4 four = vectors[i / 8][lane_index() % 4];
    return i % 8 < 4 ? (i % 2 == 0 ? four.x : four.y) : (i % 2 == 0 ? four.z : four.w);
  }
};

template <int kQueries>
struct RowTerms {
  QueryFloats<kQueries> lse;    // times lse_scale; +inf for a query that sees nothing: its p is 0
  QueryFloats<kQueries> delta;  // (dot(dout, out) - dlse) * (1 - dropout)
  QueryFloats<kQueries> bias_shift;
};

// The scratch of a backward call: each array has one entry for each tile of queries of each head.
struct QueryTiles {
  void* terms;         // RowTerms
  uint32_t* counts;    // how many key tiles have added to the sum
  float* sums;         // dq before scaling, in the order of the accumulators
  mha_interval* keys;  // the general variant only: those that some query may see
  uint32_t per_head;   // tiles; see mha_hopper_slots

  template <int kQueries>
  __device__ __forceinline__ uint32_t index(const mha_attention_problem& p, const mha_sequence& s,
                                            int head, int query) const {
    if (p.queries.offsets == nullptr) {
      return (s.batch * p.heads + head) * per_head + query / kQueries;
    }
    return head * per_head + s.query_start / kQueries + s.batch + query / kQueries;
  }
};

struct PrepareParams {
  mha_attention_problem problem;
  mha_attention_gradients grads;
  mha_hopper_order order;
  QueryTiles tiles;
  float lse_scale;
};

template <typename T>
__device__ __forceinline__ float dot_chunks(const uint4& a, const uint4& b) {
  const auto dot = [](uint32_t x, uint32_t y) {
    return fmaf(unpack<T>(x).x, unpack<T>(y).x, unpack<T>(x).y * unpack<T>(y).y);
  };
  return dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w);
}

constexpr int kPrepareThreads = 256;

// A block for each tile of queries, and eight lanes for each query.
template <typename T, int kQueries, int kDim>
__global__ void __launch_bounds__(kPrepareThreads) prepare_kernel(const PrepareParams params) {
  if constexpr (kHasWgmma) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const mha_attention_problem& p = params.problem;
    const mha_attention_gradients& g = params.grads;
    // Last tiles first: the main kernel begins with the first, and finds them still in L2.
    const Work work = find_work<false>(p, p.queries, params.order, gridDim.x - 1 - blockIdx.x);
    const mha_sequence& s = work.sequence;
    if (work.first >= s.queries) return;
    const uint32_t index = params.tiles.index<kQueries>(p, s, work.head, work.first);
    auto& terms = static_cast<RowTerms<kQueries>*>(params.tiles.terms)[index];
    if (threadIdx.x == 0) params.tiles.counts[index] = 0;

    constexpr int kRowStep = kPrepareThreads / 8;
    constexpr int kPasses = kQueries / kRowStep;
    const int first_row = static_cast<int>(threadIdx.x / 8);
    const auto chunk = [&](const mha_token_view& view, int query, int column) {
      T* row = static_cast<T*>(view.data) +
               mha_token_index(&view, s.batch, s.query_start + query, work.head);
      return reinterpret_cast<uint4*>(row + column);
    };
    // Clamped addresses in place of branches let all the loads start at once.
    float dots[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int query = min(work.first + first_row + pass * kRowStep, s.queries - 1);
#pragma unroll
      for (int panel = 0; panel < (kDim + 63) / 64; ++panel) {
        const int column = 64 * panel + lane_index() % 8 * 8;
        const int safe = min(column, p.value_dim - 8);
        const float dot = dot_chunks<T>(*chunk(p.out, query, safe), *chunk(g.out, query, safe));
        dots[pass] += column == safe ? dot : 0.0F;
      }
    }
    float dot = 0.0F;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float sum = warp_sum<8>(dots[pass]);
      if (lane_index() % 8 == pass) dot = sum;
    }
    if (lane_index() % 8 < kPasses) {
      const int row = first_row + lane_index() % 8 * kRowStep;
      const int query = work.first + row;
      const float lse = query < s.queries ? *mha_row_of(&p.lse, &s, work.head, query) : -INFINITY;
      const bool sees = lse != -INFINITY;
      if (sees && g.lse.data != nullptr) dot -= *mha_row_of(&g.lse, &s, work.head, query);
      terms.lse.of_query(row) = sees ? lse * params.lse_scale : INFINITY;
      terms.delta.of_query(row) = sees ? dot / p.keep_scale : 0.0F;
      terms.bias_shift.of_query(row) = sees ? mha_bias_shift(&p, &s, work.head, query) : 0.0F;
    }

    const mha_interval keys = windows_of_tile<kQueries>(p, s, work.first);
    if (threadIdx.x == 0 && params.tiles.keys != nullptr) params.tiles.keys[index] = keys;
    // No tile of keys will come by to write dq for queries that see none.
    if (keys.begin < keys.end || g.q.data == nullptr) return;
    for (int row = first_row; row < min(kQueries, s.queries - work.first); row += kRowStep) {
      for (int column = lane_index() % 8 * 8; column < p.dim; column += 64) {
        *chunk(g.q, work.first + row, column) = make_uint4(0, 0, 0, 0);
      }
    }
  }
}

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_ROWS_CUH_
