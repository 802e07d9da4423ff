// What the two backward kernels, for narrow and for wide heads, have in common: their parameters,
// their steps, and the launches around them.
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_CALL_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_CALL_CUH_

#include "mha/kernels/cuda/attention/hopper_backward_rows.cuh"

namespace mha::hopper {

constexpr int kBackwardKeys = 128;  // in a work item

struct BackwardParams : Inputs {
  using Inputs::Inputs;
  mha_attention_gradients grads;  // k and v have a head for each part of a group
  mha_hopper_order order;
  QueryTiles tiles;
  float log2_scale;
  int item_heads;               // the query heads in a work item
  bool follows_a_pass = false;  // see wide_kernel
  CUtensorMap dout_map, bias_map = {};

  __device__ __forceinline__ Source dout() const { return {dout_map, grads.out}; }
  __device__ __forceinline__ Source bias() const { return {bias_map, problem.bias}; }
};

// The steps of a work item: each of its heads within each tile. The tiles go from last to first, so
// that under a causal mask all key tiles of a head start with the same queries.
template <int kTile>
struct Steps {
  int token, head;
  int first_token, first_head, end_head;

  __device__ __forceinline__ Steps(const BackwardParams& params, const Work& work)
      : token(uniform(work.steps.end) - kTile),
        head(uniform(work.head) * params.item_heads),
        first_token(uniform(work.steps.begin)),
        first_head(head),
        end_head(head + params.item_heads) {}

  __device__ __forceinline__ bool remain() const { return token >= first_token; }
  __device__ __forceinline__ bool is_last() const {
    return token == first_token && head == end_head - 1;
  }
  __device__ __forceinline__ void advance() {
    if (++head == end_head) {
      head = first_head;
      token -= kTile;
    }
  }
};

// If offsets decrease, some tiles have no ticket, and others would wait for them for ever.
__device__ __forceinline__ bool offsets_decrease(const mha_token_layout& layout, int sequences) {
  if (layout.offsets == nullptr) return false;
  bool decrease = false;
  for (int b = lane_index(); b < sequences; b += 32) {
    decrease |=
        layout.offsets[b * layout.offset_stride] > layout.offsets[(b + 1) * layout.offset_stride];
  }
  return __any_sync(kAllLanes, decrease);
}

// Narrows `queries` to the tiles whose per-query windows reach some of `keys`.
template <int kQueries>
__device__ __forceinline__ mha_interval queries_with_windows_on(const BackwardParams& params,
                                                                const mha_sequence& s,
                                                                mha_interval queries,
                                                                mha_interval keys) {
  mha_interval hull = {MHA_NO_WINDOW, 0};
#pragma unroll 1
  for (int query = (queries.begin / kQueries + lane_index()) * kQueries; query < queries.end;
       query += 32 * kQueries) {
    const mha_interval seen =
        params.tiles.keys[params.tiles.index<kQueries>(params.problem, s, 0, query)];
    if (seen.begin < keys.end && seen.end > keys.begin) hull = {min(hull.begin, query), query + 1};
  }
  return warp_hull(hull);
}

// As post_queries, for a tile of keys. Every ticket is drawn, so those before it are all in the
// hands of blocks that run.
template <int kQueries, int kKeys, bool kGeneral>
__device__ __forceinline__ void post_keys(const BackwardParams& params, WorkQueue& queue,
                                          WorkQueue::Place at, bool is_first) {
  const mha_attention_problem& p = params.problem;
  const mha_hopper_order& order = params.order;
  const bool gives_up =
      is_first && (offsets_decrease(p.keys, p.batch) || offsets_decrease(p.queries, p.batch));
  if (gives_up) *p.fault = MHA_FAULT_OFFSETS;
  Work work = {};
  do {
    const uint32_t ticket =
        gives_up ? order.tickets : draw_ticket(order, order.tickets + gridDim.x);
    if (ticket >= order.tickets) {
      work.head = -1;
      break;
    }
    work = find_work<false>(p, p.keys, order, ticket);
  } while (work.first >= work.sequence.keys);

  if (work.head >= 0) {
    const mha_sequence& s = work.sequence;
    const int last = work.first + kKeys - 1;
    mha_interval queries = mha_query_band(&p, &s, {work.first, last + 1});
    if (kGeneral && mha_has_query_windows(&p)) {
      queries = queries_with_windows_on<kQueries>(params, s, queries, {work.first, last + 1});
    }
    if (queries.begin < queries.end) work.steps = whole_tiles<kQueries>(queries);
    // Queries beyond the length need no mask: their lse counts as +inf.
    if (!s.has_holes && work.first >= s.visible.begin && last < s.visible.end) {
      const int end = mha_query_band(&p, &s, {work.first, work.first + 1}).end;
      work.clear = {mha_query_band(&p, &s, {last, last + 1}).begin,
                    end == s.queries ? end : end - kQueries + 1};
    }
  }
  queue.post(at, work);
}

struct AddPartsParams {
  mha_attention_problem problem;
  mha_hopper_order order;
  mha_token_view parts[2], totals[2];  // dk and dv
  int count;
};

constexpr int kAddedKeys = 16;  // in a block

// Adds up what the parts of a group of heads gave for dk and dv; see mha_hopper_group_parts.
template <typename T>
__global__ void __launch_bounds__(kPrepareThreads)
    add_parts_kernel(const __grid_constant__ AddPartsParams params) {
  if constexpr (kHasWgmma) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const mha_attention_problem& p = params.problem;
    const Work work = find_work<false>(p, p.keys, params.order, blockIdx.x);
    const int key = work.first + static_cast<int>(threadIdx.x / 16);
    const mha_token_view& parts = params.parts[blockIdx.y];
    const mha_token_view& total = params.totals[blockIdx.y];
    if (key >= work.sequence.keys || total.data == nullptr) return;
    const auto chunks = [&](const mha_token_view& view, int head) {
      return reinterpret_cast<uint4*>(
          static_cast<T*>(view.data) +
          mha_token_index(&view, work.sequence.batch, work.sequence.key_start + key, head));
    };
    for (int chunk = lane_index() % 16; 8 * chunk < (blockIdx.y == 0 ? p.dim : p.value_dim);
         chunk += 16) {
      float sum[8] = {};
#pragma unroll 4
      for (int part = 0; part < params.count; ++part) {
        const uint4 loaded = chunks(parts, work.head * params.count + part)[chunk];
        const uint32_t pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sum[2 * i] += unpack<T>(pairs[i]).x;
          sum[2 * i + 1] += unpack<T>(pairs[i]).y;
        }
      }
      chunks(total, work.head)[chunk] =
          make_uint4(pack<T>(sum[0], sum[1]), pack<T>(sum[2], sum[3]), pack<T>(sum[4], sum[5]),
                     pack<T>(sum[6], sum[7]));
    }
  }
}

// Tensor maps for tiles of so many queries and keys.
inline mha_status describe_inputs(mha_context* ctx, int queries, int keys, BackwardParams* params) {
  return mha_hopper_describe(ctx, &params->problem, queries, keys, &params->grads.out,
                             {&params->q_map, &params->k_map, &params->v_map, &params->dout_map});
}

// Points a gradient that is present at scratch with this many heads.
inline mha_status take_parts(mha_context* ctx, const mha_attention_problem& p, int64_t heads,
                             int64_t dim, mha_token_view* view) {
  if (view->data == nullptr) return MHA_OK;
  const bool packed = p.keys.offsets != nullptr;
  const int64_t slice = mha_size_mul(p.keys.rows, heads * dim);
  *view = {nullptr, packed ? 0 : slice, heads * dim, dim, 1};
  return mha_scratch_take(ctx, mha_size_mul(slice, packed ? 2 : 2 * int64_t{p.batch}), &view->data);
}

// Takes scratch, with `sum_bytes` for each tile of queries; prepares the row terms; calls
// run(params), which is set up for tiles of keys; and adds up the parts.
template <typename S, typename Run>
mha_status run_backward(mha_context* ctx, const mha_attention_problem& p,
                        const mha_attention_gradients& g, size_t sum_bytes, Run run) {
  using T = typename S::T;
  BackwardParams params(p);
  params.grads = g;
  params.order = mha_hopper_backward_order(ctx, &p, S::kQueries, kBackwardKeys);
  params.item_heads = p.heads / static_cast<int>(params.order.heads);
  params.log2_scale = kLog2E * p.scale;
  MHA_TRY(describe_inputs(ctx, S::kQueries, kBackwardKeys, &params));
  if (S::kBiased) MHA_TRY(mha_hopper_describe_bias(ctx, &p, S::kQueries, &params.bias_map));

  const mha_hopper_order rows = mha_hopper_plain_order(ctx, &p, &p.queries, p.heads, S::kQueries);
  void* counts = nullptr;
  void* sums = nullptr;
  void* seen = nullptr;
  MHA_TRY(mha_scratch_take(ctx, rows.tickets * sizeof(RowTerms<S::kQueries>), &params.tiles.terms));
  MHA_TRY(mha_scratch_take(ctx, rows.tickets * sizeof(uint32_t), &counts));
  MHA_TRY(mha_scratch_take(ctx, rows.tickets * sum_bytes, &sums));
  MHA_TRY(mha_scratch_take(ctx, S::kGeneral ? rows.tickets * sizeof(mha_interval) : 0, &seen));
  params.tiles.keys = static_cast<mha_interval*>(seen);
  params.tiles.counts = static_cast<uint32_t*>(counts);
  params.tiles.sums = static_cast<float*>(sums);
  params.tiles.per_head = rows.slots;
  const int parts = params.order.heads_per_kv_head;
  if (parts > 1) {
    MHA_TRY(take_parts(ctx, p, params.order.heads, p.dim, &params.grads.k));
    MHA_TRY(take_parts(ctx, p, params.order.heads, p.value_dim, &params.grads.v));
  }

  MHA_TRY(launch(ctx, prepare_kernel<T, S::kQueries, S::kDim>,
                 {rows.tickets, kPrepareThreads, 0, true},
                 PrepareParams{p, g, rows, params.tiles, S::kGeneral ? 1.0F : kLog2E}));
  MHA_TRY(run(params));
  if (parts == 1) return MHA_OK;
  const mha_hopper_order keys = mha_hopper_plain_order(ctx, &p, &p.keys, p.kv_heads, kAddedKeys);
  return launch(ctx, add_parts_kernel<T>, {dim3(keys.tickets, 2), kPrepareThreads, 0, true},
                AddPartsParams{p, keys, {params.grads.k, params.grads.v}, {g.k, g.v}, parts});
}

// One block for each SM, of one feeding and two computing warpgroups.
template <typename Shared>
mha_status launch_persistent(mha_context* ctx, void (*kernel)(BackwardParams),
                             const BackwardParams& params) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  const auto blocks = static_cast<unsigned>(mha_min(params.order.tickets, ctx->gpu.sm_count));
  return launch(ctx, kernel, {blocks, 3 * kGroupThreads, sizeof(Shared), true}, params);
}

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_CALL_CUH_
