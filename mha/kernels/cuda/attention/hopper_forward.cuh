// Attention forward on Hopper.
//
// A work item is 64 queries for each computing warpgroup, or for fewer, and a step is one tile of
// keys.
//
//   warpgroup 0    warp 0 has the copy engine load q, k and v, and warp 1 finds work;
//                  with dropout all four warps draw the keep bits
//   the others     each step: issue q * k, and p * v of the step before; turn the new scores into p
//                  while those run; rescale the output if need be
//
// The warpgroups do not wait for each other: one's exponentials and stores run under another's
// products, and one with shorter rows moves on to the next item.
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_FORWARD_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_FORWARD_CUH_

#include "mha/kernels/cuda/attention/hopper_bias.cuh"
#include "mha/kernels/cuda/attention/hopper_general.cuh"
#include "mha/kernels/cuda/attention/hopper_keep.cuh"
#include "mha/kernels/cuda/attention/hopper_softmax.cuh"
#include "mha/kernels/cuda/attention/hopper_work.cuh"
#include "mha/kernels/cuda/launch.cuh"

namespace mha::hopper {

struct ForwardParams : Inputs {
  using Inputs::Inputs;
  mha_hopper_order order;
  float log2_scale;  // what the softmax multiplies its input by
  float headroom;
};

struct BiasedForwardParams : ForwardParams {
  using ForwardParams::ForwardParams;
  CUtensorMap bias_map = {};

  __device__ __forceinline__ Source bias() const { return {bias_map, problem.bias}; }
};

template <typename T, int kDim_, mha_hopper_variant kVariant, int kKeys_, int kQuerySlots_,
          int kKeySlots_>
struct ForwardShape : Variant<T, kVariant> {
  using Params =
      std::conditional_t<kVariant == MHA_HOPPER_BIASED, BiasedForwardParams, ForwardParams>;
  static constexpr int kDim = kDim_;
  static constexpr int kGroups = MHA_HOPPER_GROUPS(kDim, kVariant);
  static constexpr int kQueries = 64 * kGroups;
  static constexpr int kKeys = kKeys_;
  static constexpr int kQuerySlots = kQuerySlots_;
  static constexpr int kKeySlots = kKeySlots_;  // k and v alternate in one ring
  static constexpr int kKeepSlots = kVariant == MHA_HOPPER_PLAIN ? 1 : 3;
  static constexpr int kThreads = kGroupThreads * (1 + kGroups);
  static constexpr bool kQueriesInRegisters = kGroups == 2 && kDim <= 128;  // where they fit
  // Whether the softmax takes the products as they are, and applies the scale itself.
  static constexpr bool kKeepsProducts = kVariant <= MHA_HOPPER_DROPOUT;
};

template <typename S>
struct ForwardShared {
  Tile<S::kQueries, S::kDim> q[S::kQuerySlots];
  Tile<S::kKeys, S::kDim> kv[S::kKeySlots];
  Staging staging[4 * S::kGroups];
  KeepBits<S::kMayDrop ? S::kQueries : 16> keep[S::kKeepSlots];
  Ring<S::kQuerySlots> q_ring;
  Ring<S::kKeySlots> kv_ring;
  Ring<S::kKeepSlots> keep_ring;
  WorkQueue queue;
  // Each computing warp fetches its own rows of the bias.
  uint64_t bias_arrived[4 * S::kGroups];
  BiasTileOf<S, 16> bias[4 * S::kGroups];
};

// ---- Warpgroup 0

template <typename S>
__device__ __forceinline__ void feed_forward(const ForwardParams& params,
                                             ForwardShared<S>& shared) {
  const mha_attention_problem& p = params.problem;
  const bool loads = warp_index() == 0;
  const bool schedules = warp_index() == 1;
  if (!loads && !schedules && !S::drops(p)) return;
  const mha_random_key random = S::drops(p) ? uniform_key(p.rng) : mha_random_key{};
  WorkQueue::Place item;
  Cursor<S::kQuerySlots> q_at;
  Cursor<S::kKeySlots> kv_at;
  Cursor<S::kKeepSlots> keep_at;
  if (schedules)
    post_queries<S::kQueries, S::kKeys, S::kGeneral>(p, params.order, shared.queue, item, true);
  while (shared.queue.wait(item)) {
    const Work& work = shared.queue[item];
    const mha_sequence& s = work.sequence;
    const int kv_head = work.kv_head;
    if (loads) {
      load_next(shared.q_ring, q_at, shared.q, params.q(), s.batch, work.head, work.query_row);
    }
    const int ask_at = max(work.steps.begin, work.steps.end - 2 * S::kKeys);
#pragma unroll 1
    for (int key = work.steps.begin; key < work.steps.end; key += S::kKeys) {
      if (loads && key == ask_at) shared.queue.ask();
      if (loads) {
        load_next(shared.kv_ring, kv_at, shared.kv, params.k(), s.batch, kv_head,
                  s.key_start + key);
      }
      if constexpr (S::kMayDrop) {
        if (S::drops(p)) {
          shared.keep_ring.wait_empty(keep_at);
          shared.keep[keep_at.slot].template draw<kGroupThreads>(p, random, s.batch, work.head,
                                                                 work.first, key, threadIdx.x);
          shared.keep_ring.publish(keep_at);
          keep_at.advance();
        }
      }
      if (loads) {
        load_next(shared.kv_ring, kv_at, shared.kv, params.v(), s.batch, kv_head,
                  s.key_start + key);
      }
      if (schedules && key == ask_at) {
        shared.queue.wait_until_asked(item);
        post_queries<S::kQueries, S::kKeys, S::kGeneral>(p, params.order, shared.queue, item.next(),
                                                         false);
      }
    }
    shared.queue.release(item);
    item.advance();
  }
}

// ---- The computing warpgroups

template <typename S>
class ForwardWarp {
  using T = typename S::T;

 public:
  __device__ __forceinline__ ForwardWarp(const typename S::Params& params, ForwardShared<S>& shared)
      : params_(params), p_(params.problem), shared_(shared), warp_(warp_index() - 4) {}

  __device__ __forceinline__ void run() {
    while (shared_.queue.wait(item_)) {
      find_steps();
      if (key_ < end_) {
        run_steps();
      } else {
        shared_.q_ring.wait_full(q_at_);
        release_queries();
      }
      skip_rest();
    }
  }

 private:
  __device__ __forceinline__ const Work& work() const { return shared_.queue[item_]; }

  __device__ __forceinline__ int first_query() const { return work().first + 16 * slab_; }

  __device__ __forceinline__ void run_steps() {
    begin_item();
    shared_.kv_ring.wait_full(k_at_);
    issue_scores();
    softmax_.reset();
    float factor[2];
    weigh_scores<0>(true, factor);
    pack_weights();

    bool has_output = false;
    for (wait_for_values(); (key_ += S::kKeys) < end_; wait_for_values()) {
      shared_.kv_ring.wait_full(k_at_);
      issue_scores();
      multiply<T>(output_, weights_, shared_.kv[v_at_.slot], has_output);
      const bool rescales = weigh_scores<1>(false, factor);
      finish_output();
      pack_weights();
      if (rescales) {
#pragma unroll
        for (int i = 0; i < S::kDim / 2; ++i) output_[i] *= factor[half_of(i)];
      }
      has_output = true;
    }

    multiply<T>(output_, weights_, shared_.kv[v_at_.slot], has_output);
    close_softmax(factor);
    finish_output();
    store_output(factor);
  }

  // The warpgroup's steps: none if it has no queries, and otherwise at least one.
  __device__ __forceinline__ void find_steps() {
    // The warpgroups rotate, so that under a causal mask each gets its share of the long rows.
    static_assert(WorkQueue::kSlots % S::kGroups == 0);
    slab_ = (warp_ + 4 * item_.slot) % (4 * S::kGroups);
    const mha_sequence& s = work().sequence;
    const int first = work().first + slab_ / 4 * 64;
    const int begin = work().steps.begin;
    key_ = uniform(begin);
    end_ = uniform(first < s.queries
                       ? max(min(keys_of_tile<64>(p_, s, first).end, work().steps.end), begin + 1)
                       : begin);
  }

  // Lets the item's remaining steps go by.
  __device__ __forceinline__ void skip_rest() {
    for (const int end = uniform(work().steps.end); key_ < end; key_ += S::kKeys) {
      shared_.kv_ring.wait_full(k_at_);
      shared_.kv_ring.release(k_at_);
      k_at_.advance(2);
      if (S::drops(p_)) {
        shared_.keep_ring.wait_full(keep_at_);
        shared_.keep_ring.release(keep_at_);
        keep_at_.advance();
      }
      shared_.kv_ring.wait_full(v_at_);
      shared_.kv_ring.release(v_at_);
      v_at_.advance(2);
    }
    shared_.queue.release(item_);
    item_.advance();
  }

  __device__ __forceinline__ void begin_item() {
    clear_ = clear_steps<S::kKeys>(p_, work().sequence, first_query(), 16);
    if constexpr (S::kBiased) {
      if (p_.bias.data != nullptr) fetch_bias(key_);
    }
    if constexpr (S::kGeneral || S::kBiased) {
      const mha_sequence& s = work().sequence;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = min(first_query() + lane_index() / 4 + 8 * half, s.queries - 1);
        shift_[half] = mha_bias_shift(&p_, &s, work().head, query);
      }
    }
    shared_.q_ring.wait_full(q_at_);
    if constexpr (S::kQueriesInRegisters) {
#pragma unroll
      for (int step = 0; step < S::kDim / 16; ++step) {
        uint32_t block[4];
        load_matrices(block, shared_.q[q_at_.slot].block(16 * slab_, step));
#pragma unroll
        for (int i = 0; i < 4; ++i) queries_[4 * step + i] = block[i];
      }
      shared_.q_ring.release_after_loads(q_at_);
      q_at_.advance();
    }
  }

  __device__ __forceinline__ void fetch_bias(int key) {
    __syncwarp();
    if (!elect_one()) return;
    shared_.bias[warp_].fetch(params_.bias(), work().sequence.batch, work().head, first_query(),
                              key, &shared_.bias_arrived[warp_]);
  }

  __device__ __forceinline__ void make_biased_scores() {
    const float scale = cap_products(scores_, p_);
    if (p_.bias.data != nullptr) {
      mbarrier_wait(&shared_.bias_arrived[warp_], bias_lap_);
      bias_lap_ ^= 1;
      shared_.bias[warp_].template add_to<T, false>(scores_, 0, scale, [&](int i) {
        return pack<T>(shift_[half_of(i)], shift_[half_of(i)]);
      });
      shared_.bias[warp_].template hide_nans<T>(scores_);
      fence_async_shared();  // lest the next tile overtake the loads of this one
      if (key_ + S::kKeys < end_) fetch_bias(key_ + S::kKeys);
    } else {
      scale_all(scores_, scale);
    }
    if (p_.alibi_slopes.data != nullptr) add_alibi(scores_, p_, work().sequence, fragment());
  }

  __device__ __forceinline__ Fragment<S::kKeys / 2, false> fragment() const {
    return {work().sequence.batch, work().head, first_query(), key_};
  }

  __device__ __forceinline__ void release_queries() {
    shared_.q_ring.release(q_at_);
    q_at_.advance();
  }

  __device__ __forceinline__ void issue_scores() {
    if constexpr (S::kQueriesInRegisters) {
      multiply_rows<T>(scores_, queries_, shared_.kv[k_at_.slot]);
    } else {
      multiply_rows<T>(scores_, shared_.q[q_at_.slot], slab_ / 4 * 64, shared_.kv[k_at_.slot]);
    }
  }

  // Waits for the step's products, with kPending later ones in flight, and exponentiates them.
  template <int kPending>
  __device__ __forceinline__ bool weigh_scores(bool is_first, float (&rescale)[2]) {
    const bool masks =
        !contains(clear_, key_) || (S::kGeneral && first_query() + 16 > work().sequence.queries);
    Visible visible = {~0U, ~0U};
    if (masks) visible = visible_keys<S::kKeys>(p_, work().sequence, first_query(), key_);
    [[maybe_unused]] float terms[S::kKeys / 2];
    if constexpr (S::kGeneral) {
      load_terms<T>(terms, p_, work().sequence, fragment(), visible,
                    [&](int i) { return shift_[half_of(i)]; });
    }

    wgmma_wait<kPending>();
    pin_all(scores_);
    shared_.kv_ring.release(k_at_);
    k_at_.advance(2);
    if (!S::kQueriesInRegisters && key_ + S::kKeys >= end_) release_queries();

    if constexpr (S::kBiased) make_biased_scores();
    if constexpr (S::kGeneral) {
      const float scale = cap_products(scores_, p_);
#pragma unroll
      for (int i = 0; i < S::kKeys / 2; ++i)
        scores_[i] = mha_add_bias(scores_[i] * scale, terms[i], 0);
    } else if (masks) {
      hide(scores_, visible);
    }
    return softmax_.step(scores_, params_.log2_scale, params_.headroom, is_first, rescale);
  }

  __device__ __forceinline__ void pack_weights() {
    pack_all<T>(weights_, scores_);
    if constexpr (S::kMayDrop) {
      if (!S::drops(p_)) return;
      shared_.keep_ring.wait_full(keep_at_);
      const int score_class = lane_index() / 8 * 4 + lane_index() % 4;
      drop_packed(weights_, shared_.keep[keep_at_.slot].words[slab_][score_class], key_);
      shared_.keep_ring.release(keep_at_);
      keep_at_.advance();
    }
  }

  __device__ __forceinline__ void wait_for_values() {
    shared_.kv_ring.wait_full(v_at_);
    clear_padded_keys(p_, work().sequence, key_, shared_.kv[v_at_.slot]);
  }

  __device__ __forceinline__ void finish_output() {
    wgmma_wait<0>();
    pin_all(output_);
    shared_.kv_ring.release(v_at_);
    v_at_.advance(2);
  }

  // Writes lse and gives the factors for the output. Even lanes take the upper row, odd the lower.
  __device__ __forceinline__ void close_softmax(float (&factor)[2]) {
    const Work& done = work();
    const bool lower = lane_index() % 2 != 0;
    const int query = done.first + 16 * slab_ + lane_index() / 4 + (lower ? 8 : 0);
    const bool exists = query < done.sequence.queries;
    const float totals[2] = {softmax_.total(0), softmax_.total(1)};
    const float reference = lower ? softmax_.reference(1) : softmax_.reference(0);
    const float shift = lower ? shift_[1] : shift_[0];
    const float top = S::kKeepsProducts ? reference * p_.scale : reference;
    const float total = lower ? totals[1] : totals[0];
    const mha_softmax_result result = mha_close_softmax(&p_, done.head, shift, top, total);
    if (exists && lane_index() % 4 < 2 && p_.lse.data != nullptr) {
      float* lse = mha_row_of(&p_.lse, &done.sequence, done.head, query);
      const bool is_part = params_.order.parts > 1;  // see mha_hopper_take_parts
      lse[0] = is_part ? top : result.lse;
      if (is_part) lse[1] = total;
    }
    const float other = __shfl_xor_sync(kAllLanes, result.factor, 1);
    factor[0] = lower ? other : result.factor;
    factor[1] = lower ? result.factor : other;
  }

  __device__ __forceinline__ void store_output(const float (&factor)[2]) {
    const Work& done = work();
    const mha_sequence& s = done.sequence;
    const int query = done.first + 16 * slab_;
    store_rows(rows_of<T>(p_.out, s.batch, done.head, s.query_start + query, s.queries - query,
                          p_.value_dim),
               output_, factor[0], factor[1], shared_.staging[warp_]);
  }

  const typename S::Params& params_;
  const mha_attention_problem& p_;
  ForwardShared<S>& shared_;
  const int warp_;  // among the computing warps

  WorkQueue::Place item_;
  Cursor<S::kQuerySlots> q_at_;
  Cursor<S::kKeySlots> k_at_ = {0, 0}, v_at_ = {1, 0};
  Cursor<S::kKeepSlots> keep_at_;
  uint32_t bias_lap_ = 0;
  int slab_ = 0;  // which 16 rows of the item are this warp's
  int key_ = 0, end_ = 0;
  mha_interval clear_ = {};

  float shift_[2] = {};  // of the bias
  RunningSoftmax softmax_ = {};
  uint32_t queries_[S::kDim / 4] = {};
  float scores_[S::kKeys / 2] = {};
  uint32_t weights_[S::kKeys / 4] = {};
  float output_[S::kDim / 2] = {};
};

template <typename S>
__global__ void __launch_bounds__(S::kThreads, 1)
    forward_kernel(const __grid_constant__ typename S::Params params) {
  if constexpr (kHasWgmma) {
    auto& shared = *shared_memory<ForwardShared<S>>();
    if (threadIdx.x == 0) {
      prefetch_tensor_map(&params.q_map);
      prefetch_tensor_map(&params.k_map);
      prefetch_tensor_map(&params.v_map);
      constexpr int kWarps = 4 * S::kGroups;
      shared.q_ring.init(1, kWarps);
      shared.kv_ring.init(1, kWarps);
      shared.keep_ring.init(4, kWarps);
      shared.queue.init(kWarps + (S::drops(params.problem) ? 4 : 2));
      if constexpr (S::kBiased) {
        if (params.problem.bias.data != nullptr) prefetch_tensor_map(&params.bias_map);
        for (uint64_t& barrier : shared.bias_arrived) mbarrier_init(&barrier, 1);
      }
      fence_async_shared();
    }
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();

    if (warp_index() < 4) {
      shrink_registers<S::kGroups == 3 ? 32 : 40>();
      feed_forward<S>(params, shared);
    } else {
      grow_registers<S::kGroups == 3 ? 160 : 232>();
      ForwardWarp<S>(params, shared).run();
    }
  }
}

template <typename S>
mha_status launch_forward(mha_context* ctx, const mha_attention_problem& p, mha_hopper_cut cut) {
  static_assert(sizeof(ForwardShared<S>) <= 227 * 1024);
  typename S::Params params(p);
  MHA_TRY(mha_hopper_describe(ctx, &p, S::kQueries, S::kKeys, nullptr,
                              {&params.q_map, &params.k_map, &params.v_map, nullptr}));
  if constexpr (S::kBiased) MHA_TRY(mha_hopper_describe_bias(ctx, &p, 16, &params.bias_map));
  params.order = mha_hopper_forward_order(ctx, &p, cut);
  params.log2_scale = kLog2E * (S::kKeepsProducts ? p.scale : 1.0F);
  params.headroom = RunningSoftmax::kLog2Headroom / params.log2_scale;
  const auto blocks = static_cast<unsigned>(mha_min(params.order.tickets, ctx->gpu.sm_count));
  return launch(ctx, forward_kernel<S>, {blocks, S::kThreads, sizeof(ForwardShared<S>), true},
                params);
}

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_FORWARD_CUH_
