// Attention backward on Hopper, for heads wider than 128.
//
// A warpgroup's registers hold one such gradient for 64 tokens, not two. So each gradient has its
// own pass, shaped like forward: 128 tokens stay in shared memory, and the other side's stream by,
// 64 to a step. That takes eight products in place of five, but the warpgroups never wait for each
// other, nothing is added in global memory, and the bits never vary.
//
//   pass   rows    columns    products
//   dv     k       q, dout    s = k * q',  dv += p * dout
//   dk     k, v    dout, q    dp = v * dout',  s = k * q',  dk += ds * q
//   dq     q, dout v, k       dp = dout * v',  s = q * k',  dq += ds * k
//
// In warpgroup 0, warp 0 loads tiles, warp 1 finds work, and the other two bring the row terms and
// the keep bits.
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_WIDE_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_WIDE_CUH_

#include "mha/kernels/cuda/attention/hopper_backward_call.cuh"
#include "mha/kernels/cuda/attention/hopper_gradients.cuh"

namespace mha::hopper {

enum class Pass { kValues, kKeys, kQueries };

template <typename T, int kDim_, mha_hopper_variant kVariant>
struct WideShape : Variant<T, kVariant> {
  static constexpr int kDim = kDim_;
  static constexpr int kQueries = 64;  // in a tile of row terms
};

template <typename S, Pass kPass>
struct WideShared {
  static constexpr bool kByQuery = kPass == Pass::kQueries;
  static constexpr bool kHasDp = kPass != Pass::kValues;
  // Two tiles for each step: the first is needed briefly, the second until the step ends.
  static constexpr int kSlots = kHasDp && S::kDim > 192 ? 3 : kHasDp ? 4 : 5;
  static constexpr int kSideSlots = S::kMayDrop ? 1 : 2;

  // What a step needs besides its tiles.
  struct KeySide {
    RowTerms<64> terms;
    KeepBits<S::kMayDrop ? 64 : 16> keep;
  };
  struct QuerySide {
    KeepBits<S::kMayDrop ? 128 : 16> keep;
  };

  Tile<128, S::kDim> rows[kHasDp ? 2 : 1];  // for s, and for dp
  Tile<64, S::kDim> columns[kSlots];
  std::conditional_t<kByQuery, QuerySide, KeySide> side[kSideSlots];
  Ring<1> row_rings[2];
  Ring<kSlots> column_ring;
  Ring<kSideSlots> side_ring;
  WorkQueue queue;

  static __device__ __forceinline__ bool has_side(const mha_attention_problem& p) {
    return !kByQuery || S::drops(p);
  }
};

// Warp 0.
template <typename S, Pass kPass>
__device__ __forceinline__ void load_wide(const BackwardParams& params,
                                          WideShared<S, kPass>& shared) {
  using Shared = WideShared<S, kPass>;
  const Source for_s = Shared::kByQuery ? params.q() : params.k();
  const Source for_dp = Shared::kByQuery ? params.dout() : params.v();
  const Source first = Shared::kByQuery ? params.v() : Shared::kHasDp ? params.dout() : params.q();
  const Source second = Shared::kByQuery ? params.k() : Shared::kHasDp ? params.q() : params.dout();
  Cursor<1> rows_at[2];
  Cursor<Shared::kSlots> at;
  for (WorkQueue::Place item; shared.queue.wait(item); item.advance()) {
    const Work& work = shared.queue[item];
    const mha_sequence& s = work.sequence;
    const int row = (Shared::kByQuery ? s.query_start : s.key_start) + work.first;
    const int row_head = Shared::kByQuery ? work.head : work.kv_head;
    const auto load_rows = [&] {
      if constexpr (Shared::kHasDp) {
        load_next(shared.row_rings[1], rows_at[1], &shared.rows[1], for_dp, s.batch, row_head, row);
      }
      load_next(shared.row_rings[0], rows_at[0], &shared.rows[0], for_s, s.batch, row_head, row);
    };
    // The item before still uses the buffers for rows: these wait in L2 meanwhile.
    if (elect_one()) {
      if constexpr (Shared::kHasDp) shared.rows[1].prefetch(for_dp, s.batch, row_head, row);
      shared.rows[0].prefetch(for_s, s.batch, row_head, row);
    }
    bool needs_rows = true;
#pragma unroll 1
    for (Steps<64> step(params, work); step.remain(); step.advance()) {
      if (step.is_last()) shared.queue.ask();
      const int column = (Shared::kByQuery ? s.key_start : s.query_start) + step.token;
      const int head = Shared::kByQuery ? work.kv_head : step.head;
      load_next(shared.column_ring, at, shared.columns, first, s.batch, head, column);
      load_next(shared.column_ring, at, shared.columns, second, s.batch, head, column);
      if (needs_rows) load_rows();
      needs_rows = false;
    }
    if (needs_rows) {  // Even an item with no steps stages its zeros there.
      shared.queue.ask();
      load_rows();
    }
    shared.queue.release(item);
  }
}

// Warp 1.
template <typename S, Pass kPass>
__device__ __forceinline__ void schedule_wide(const BackwardParams& params, WorkQueue& queue) {
  WorkQueue::Place item;
  for (bool is_first = true;; is_first = false) {
    if constexpr (kPass == Pass::kQueries) {
      post_queries<128, 64, S::kGeneral>(params.problem, params.order, queue, item, is_first);
    } else {
      post_keys<64, 128, S::kGeneral>(params, queue, item, is_first);
    }
    if (!queue.wait(item)) return;
    queue.wait_until_asked(item);
    item.advance();
  }
}

// Warps 2 and 3.
template <typename S, Pass kPass>
__device__ __forceinline__ void bring_sides(const BackwardParams& params,
                                            WideShared<S, kPass>& shared) {
  using Shared = WideShared<S, kPass>;
  const mha_attention_problem& p = params.problem;
  const mha_random_key random = S::drops(p) ? uniform_key(p.rng) : mha_random_key{};
  const int thread = static_cast<int>(threadIdx.x % 64);
  Cursor<Shared::kSideSlots> at;
  for (WorkQueue::Place item; shared.queue.wait(item); item.advance()) {
    const Work& work = shared.queue[item];
#pragma unroll 1
    for (Steps<64> step(params, work); step.remain(); step.advance(), at.advance()) {
      auto& side = shared.side[at.slot];
      [[maybe_unused]] float4 terms = {};
      if constexpr (!Shared::kByQuery) {
        constexpr int kVectors = sizeof side.terms / sizeof terms;
        const uint32_t index = params.tiles.index<64>(p, work.sequence, step.head, step.token);
        if (thread < kVectors)
          terms =
              static_cast<const float4*>(params.tiles.terms)[int64_t{index} * kVectors + thread];
        shared.side_ring.wait_empty(at);
        if (thread < kVectors) reinterpret_cast<float4*>(&side.terms)[thread] = terms;
      } else {
        shared.side_ring.wait_empty(at);
      }
      if constexpr (S::kMayDrop) {
        if (S::drops(p)) {
          side.keep.template draw<64>(p, random, work.sequence.batch, step.head,
                                      Shared::kByQuery ? work.first : step.token,
                                      Shared::kByQuery ? step.token : work.first, thread);
        }
      }
      shared.side_ring.publish(at);
    }
    shared.queue.release(item);
  }
}

template <typename S, Pass kPass>
class WideWarp {
  using T = typename S::T;
  using Shared = WideShared<S, kPass>;
  static constexpr bool kByQuery = Shared::kByQuery;
  static constexpr bool kHasDp = Shared::kHasDp;

 public:
  __device__ __forceinline__ WideWarp(const BackwardParams& params, Shared& shared)
      : params_(params), p_(params.problem), shared_(shared), warp_(warp_index() - 4) {}

  __device__ __forceinline__ void run() {
    for (; shared_.queue.wait(item_); item_.advance(), rows_at_.advance()) {
      begin_item();
      for (Steps<64> steps(params_, work()); steps.remain(); steps.advance()) step(steps);
      if constexpr (kHasDp) shared_.row_rings[1].release(rows_at_);
      store_gradient();
      shared_.queue.release(item_);
    }
  }

 private:
  __device__ __forceinline__ const Work& work() const { return shared_.queue[item_]; }
  __device__ __forceinline__ int first_row() const { return work().first + 16 * warp_; }

  __device__ __forceinline__ void begin_item() {
    const mha_sequence& s = work().sequence;
#pragma unroll
    for (float& x : gradient_) x = 0.0F;
    if constexpr (kByQuery) {
      clear_ = clear_steps<64>(p_, s, first_row(), 16);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = min(first_row() + lane_index() / 4 + 8 * half, s.queries - 1);
        auto& terms = static_cast<RowTerms<64>*>(
            params_.tiles.terms)[params_.tiles.template index<64>(p_, s, work().head, query)];
        row_terms_.lses[half] = terms.lse.of_query(query % 64);
        row_terms_.deltas[half] = terms.delta.of_query(query % 64);
        row_terms_.bias_shifts[half] = terms.bias_shift.of_query(query % 64);
      }
    } else {
      clear_ = {uniform(work().clear.begin), uniform(work().clear.end)};
    }
    if constexpr (kHasDp) shared_.row_rings[1].wait_full(rows_at_);
    shared_.row_rings[0].wait_full(rows_at_);
    // A row of the result depends on no other row, but those of hidden keys must come out as 0.
    if constexpr (kPass == Pass::kKeys) clear_padded_keys(p_, s, work().first, shared_.rows[1]);
  }

  __device__ __forceinline__ auto& next_tile(Cursor<Shared::kSlots> at, int token) {
    shared_.column_ring.wait_full(at);
    if constexpr (kByQuery) {
      clear_padded_keys(p_, work().sequence, token, shared_.columns[at.slot]);
    } else {
      clear_padded_queries(p_, work().sequence, token, shared_.columns[at.slot]);
    }
    return shared_.columns[at.slot];
  }

  __device__ __forceinline__ auto wait_for_terms(int token) {
    if (Shared::has_side(p_)) shared_.side_ring.wait_full(side_at_);
    const auto& side = shared_.side[side_at_.slot];
    if constexpr (kByQuery) {
      if (S::drops(p_)) {
        const uint4 words = side.keep.words[S::kMayDrop ? warp_ : 0]
                                           [mha_score_class(lane_index() / 4, 2 * lane_index())];
        const uint32_t shift = mha_score_bit(lane_index() / 4, 0);
        row_terms_.keep[0] = (token % 128 == 0 ? words.x : words.z) >> shift;
        row_terms_.keep[1] = (token % 128 == 0 ? words.y : words.w) >> shift;
      }
      return row_terms_;
    } else {
      return TermsByColumn<64>{side.terms, side.keep.words, 16 * warp_ + lane_index() / 4};
    }
  }

  __device__ __forceinline__ Visible visible(int token) const {
    return kByQuery ? visible_keys<64>(p_, work().sequence, first_row(), token)
                    : visible_queries(p_, work().sequence, first_row(), token);
  }

  __device__ __forceinline__ void step(const Steps<64>& steps) {
    const Cursor<Shared::kSlots> second_at = first_at_.next();
    uint32_t factors[16];  // the weights or the dscores
    if constexpr (S::kGeneral) {
      find_general_factors(steps, factors);
    } else {
      find_factors(steps.token, factors);
    }
    if (Shared::has_side(p_)) shared_.side_ring.release_after_loads(side_at_);
    side_at_.advance();
    if constexpr (!kHasDp) next_tile(second_at, steps.token);
    multiply<T>(gradient_, factors, shared_.columns[second_at.slot], true);
    wgmma_wait<0>();
    pin_all(gradient_);
    shared_.column_ring.release(second_at);
    first_at_.advance(2);
  }

  __device__ __forceinline__ void issue_products(float (&p)[32], int token) {
    multiply_rows<T>(p, shared_.rows[0], warp_ / 4 * 64,
                     next_tile(kHasDp ? first_at_.next() : first_at_, token));
  }

  __device__ __forceinline__ void find_factors(int token, uint32_t (&factors)[16]) {
    float p[32];
    [[maybe_unused]] float dp[32];
    if constexpr (kHasDp) {
      multiply_rows<T>(dp, shared_.rows[1], warp_ / 4 * 64, next_tile(first_at_, token));
    }
    issue_products(p, token);
    const auto terms = wait_for_terms(token);
    wgmma_wait<0>();
    pin_all(p);
    shared_.column_ring.release(first_at_);
    if (!contains(clear_, token)) hide(p, visible(token));
    exponentiate(p, params_.log2_scale, terms);
    if constexpr (kHasDp) {
      pin_all(dp);
      differentiate<S::kMayDrop>(p, dp, terms);
      pack_all<T>(factors, dp);
    } else {
      pack_all<T>(factors, p);
      if constexpr (S::kMayDrop) drop_weights(factors, terms);
    }
  }

  __device__ __forceinline__ void find_general_factors(const Steps<64>& steps,
                                                       uint32_t (&factors)[16]) {
    const Fragment<32, !kByQuery> at(work().sequence.batch, steps.head, first_row(), steps.token);
    float p[32];
    issue_products(p, steps.token);
    const Visible shown = visible(steps.token);
    const auto terms = wait_for_terms(steps.token);
    uint32_t flatness[16] = {};
    exponentiate_general<T>(p, flatness, p_, work().sequence, at, shown, terms);
    if constexpr (kHasDp) {
      float dp[32];
      multiply_rows<T>(dp, shared_.rows[1], warp_ / 4 * 64, next_tile(first_at_, steps.token));
      wgmma_wait<0>();
      pin_all(dp);
      differentiate_general<T>(p, dp, flatness, p_, kByQuery ? &params_.grads : nullptr, at, shown,
                               terms);
      pack_all<T>(factors, dp);
    } else {
      pack_all<T>(factors, p);
      if (S::drops(p_)) drop_weights(factors, terms);
    }
    shared_.column_ring.release(first_at_);
  }

  // Stages the result in the warp's own rows of the tile for s.
  __device__ __forceinline__ void store_gradient() {
    const mha_sequence& s = work().sequence;
    const mha_token_view& view = kByQuery ? params_.grads.q
                                 : kHasDp ? params_.grads.k
                                          : params_.grads.v;
    const float factor = kHasDp ? p_.scale * p_.keep_scale : p_.keep_scale;
    if (view.data != nullptr) {
      store_rows(
          rows_of<T>(view, s.batch, work().head,
                     (kByQuery ? s.query_start : s.key_start) + first_row(),
                     (kByQuery ? s.queries : s.keys) - first_row(), kHasDp ? p_.dim : p_.value_dim),
          gradient_, factor, factor,
          *reinterpret_cast<Staging*>(shared_.rows[0].chunks[0][16 * warp_]));
    }
    fence_async_shared();
    shared_.row_rings[0].release(rows_at_);
  }

  const BackwardParams& params_;
  const mha_attention_problem& p_;
  Shared& shared_;
  const int warp_;  // among the computing warps

  WorkQueue::Place item_;
  Cursor<1> rows_at_;
  Cursor<Shared::kSlots> first_at_;
  Cursor<Shared::kSideSlots> side_at_;
  mha_interval clear_ = {};
  TermsByRow row_terms_ = {};
  float gradient_[S::kDim / 2] = {};
};

// The passes do not depend on each other, so a later one takes whatever SMs are free. It can start
// only once the first has seen the preparation end, and it waits at its own end instead.
template <typename S, Pass kPass>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    wide_kernel(const __grid_constant__ BackwardParams params) {
  if constexpr (kHasWgmma) {
    auto& shared = *shared_memory<WideShared<S, kPass>>();
    const bool has_side = shared.has_side(params.problem);
    if (threadIdx.x == 0) {
      shared.row_rings[0].init(1, 8);
      shared.row_rings[1].init(1, 8);
      shared.column_ring.init(1, 8);
      shared.side_ring.init(2, 8);
      shared.queue.init(has_side ? 11 : 9);
      fence_async_shared();
    }
    __syncthreads();
    if (params.follows_a_pass) {
      __threadfence();
    } else {
      wait_for_previous_kernel();
    }
    let_next_kernel_start();

    if (warp_index() < 4) {
      shrink_registers<40>();
      if (warp_index() == 0) {
        load_wide(params, shared);
      } else if (warp_index() == 1) {
        schedule_wide<S, kPass>(params, shared.queue);
        wait_for_previous_kernel();
      } else if (has_side) {
        bring_sides(params, shared);
      }
    } else {
      grow_registers<232>();
      WideWarp<S, kPass>(params, shared).run();
    }
  }
}

template <typename S, Pass kPass>
mha_status launch_pass(mha_context* ctx, BackwardParams& params) {
  params.order.next_ticket = ctx->counters + static_cast<int>(kPass);
  MHA_TRY((launch_persistent<WideShared<S, kPass>>(ctx, wide_kernel<S, kPass>, params)));
  params.follows_a_pass = true;
  return MHA_OK;
}

template <typename S>
mha_status launch_wide_backward(mha_context* ctx, const mha_attention_problem& p,
                                const mha_attention_gradients& g) {
  return run_backward<S>(ctx, p, g, 0, [&](BackwardParams params) {
    if (g.v.data != nullptr) MHA_TRY((launch_pass<S, Pass::kValues>(ctx, params)));
    if (g.k.data != nullptr) MHA_TRY((launch_pass<S, Pass::kKeys>(ctx, params)));
    if (g.q.data == nullptr && g.bias.data == nullptr) return mha_status{MHA_OK};
    params.order = mha_hopper_forward_order(ctx, &p, {128, 1});
    params.item_heads = 1;
    MHA_TRY(describe_inputs(ctx, 128, 64, &params));
    return launch_pass<S, Pass::kQueries>(ctx, params);
  });
}

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_WIDE_CUH_
