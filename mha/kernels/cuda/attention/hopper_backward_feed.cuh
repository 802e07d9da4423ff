// The shapes and shared memory of Hopper's backward kernel, and its first warpgroup, which moves
// data for the two that compute (hopper_backward.cuh):
//
//   warp 0       loads k and v once, and q, dout, the row terms and the bias for each step
//   warp 1       finds work
//   warps 0, 1   draw the keep bits
//   warps 2, 3   take turns at carrying a step's share of dq to its sum in global memory
//
// The key tiles that meet a tile of queries have roles. The first stores its share, so the sum
// needs no clearing. The middle ones add theirs. The last fetches the sum and writes dq itself, so
// the sum needs no converting. A count tells each when it may go: with `deterministic` only after
// all before it. Nobody waits for a later ticket, so this cannot deadlock, however few blocks are
// resident.
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_FEED_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_FEED_CUH_

#include "mha/kernels/cuda/attention/hopper_backward_call.cuh"
#include "mha/kernels/cuda/attention/hopper_bias.cuh"
#include "mha/kernels/cuda/attention/hopper_gradients.cuh"

namespace mha::hopper {

template <typename T, int kDim_, mha_hopper_variant kVariant>
struct BackwardShape : Variant<T, kVariant> {
  static constexpr int kDim = kDim_;
  static constexpr int kKeys = kBackwardKeys;
  // A step's dq is two pieces of 64 x 64, one for each warpgroup. General scores leave no
  // registers for 128 queries; with narrow heads the second piece then goes unused.
  static constexpr int kQueries = kDim == 64 && kVariant != MHA_HOPPER_GENERAL ? 128 : 64;
  static constexpr int kStages = 2;
  static constexpr int kShares =
      kVariant == MHA_HOPPER_BIASED ? 1 : 2;  // a bias takes the room of one
  static constexpr int kFeedRegisters = kVariant == MHA_HOPPER_PLAIN ? 24 : 40;
};

// A step's share of dq, as the accumulators hold it.
struct alignas(1024) Share {
  float4 values[8][8][32];  // by warp, register and lane
};

enum ShareRole : int { kPassOn, kFinishAlone, kFinishSum };

template <typename S>
struct BackwardShared {
  Tile<S::kKeys, S::kDim> k, v;
  Tile<S::kQueries, S::kDim> q[S::kStages], dout[S::kStages];
  Tile<S::kKeys, S::kQueries> dscores;
  Share shares[S::kShares];
  RowTerms<S::kQueries> terms[S::kStages];
  KeepBits<S::kMayDrop ? S::kQueries : 16> keep[S::kStages];
  ShareRole roles[S::kShares];
  Ring<1> k_ring, v_ring, dscores_ring;
  Ring<S::kStages> stage_ring;
  Ring<S::kShares>
      share_ring;  // "full": a carrier has made the buffer ready for the computing warps
  WorkQueue queue;
  Ring<1> bias_ring;
  BiasTileOf<S, S::kQueries> bias;
};

template <typename S>
__device__ __forceinline__ void load_stage(const BackwardParams& params, BackwardShared<S>& shared,
                                           int slot, const mha_sequence& s, int head, int query) {
  if (!elect_one()) return;
  using Terms = RowTerms<S::kQueries>;
  uint64_t* barrier = &shared.stage_ring.full[slot];
  const uint32_t index = params.tiles.index<S::kQueries>(params.problem, s, head, query);
  mbarrier_arrive_and_expect(barrier, 2 * sizeof shared.q[0] + sizeof(Terms));
  shared.q[slot].load(params.q(), s.batch, head, s.query_start + query, barrier);
  shared.dout[slot].load(params.dout(), s.batch, head, s.query_start + query, barrier);
  bulk_load(&shared.terms[slot], static_cast<const Terms*>(params.tiles.terms) + index,
            sizeof(Terms), barrier);
}

// Warps 0 and 1.
template <typename S>
__device__ __forceinline__ void feed_backward(const BackwardParams& params,
                                              BackwardShared<S>& shared) {
  const mha_attention_problem& p = params.problem;
  const bool loads = warp_index() == 0;
  const mha_random_key random = S::drops(p) ? uniform_key(p.rng) : mha_random_key{};
  WorkQueue::Place item;
  Cursor<1> k_at, v_at, bias_at;
  Cursor<S::kStages> stage;
  if (!loads) post_keys<S::kQueries, S::kKeys, S::kGeneral>(params, shared.queue, item, true);
  while (shared.queue.wait(item)) {
    const Work& work = shared.queue[item];
    const mha_sequence& s = work.sequence;
    const int key = s.key_start + work.first;
    // k and v have one buffer each, which the item before still uses: they wait in L2 meanwhile.
    bool needs_keys = loads;
    if (loads && work.steps.begin < work.steps.end && elect_one()) {
      shared.k.prefetch(params.k(), s.batch, work.kv_head, key);
      shared.v.prefetch(params.v(), s.batch, work.kv_head, key);
    }
#pragma unroll 1
    for (Steps<S::kQueries> step(params, work); step.remain(); step.advance()) {
      if (loads && step.is_last()) shared.queue.ask();
      if (loads || S::drops(p)) shared.stage_ring.wait_empty(stage);
      if (loads) load_stage(params, shared, stage.slot, s, step.head, step.token);
      if constexpr (S::kMayDrop) {
        if (S::drops(p)) {
          shared.keep[stage.slot].template draw<64>(p, random, s.batch, step.head, step.token,
                                                    work.first, threadIdx.x);
          shared.stage_ring.publish(stage);
        }
      }
      stage.advance();
      if constexpr (S::kBiased) {
        if (loads && p.bias.data != nullptr) {
          shared.bias_ring.wait_empty(bias_at);
          if (elect_one())
            shared.bias.fetch(params.bias(), s.batch, step.head, step.token, work.first,
                              shared.bias_ring.full);
          bias_at.advance();
        }
      }
      if (needs_keys) {
        load_next(shared.v_ring, v_at, &shared.v, params.v(), s.batch, work.kv_head, key);
        load_next(shared.k_ring, k_at, &shared.k, params.k(), s.batch, work.kv_head, key);
        needs_keys = false;
      }
    }
    if (!loads) {
      shared.queue.wait_until_asked(item);
      post_keys<S::kQueries, S::kKeys, S::kGeneral>(params, shared.queue, item.next(), false);
    } else if (work.steps.begin == work.steps.end) {
      shared.queue.ask();
    }
    shared.queue.release(item);
    item.advance();
  }
}

// One lane carries one step's share through the buffer at `at`.
template <typename S>
__device__ __forceinline__ void carry_share(const BackwardParams& params, BackwardShared<S>& shared,
                                            Cursor<S::kShares> at, const Work& work, int head,
                                            int query) {
  const mha_attention_problem& p = params.problem;
  const uint32_t index = params.tiles.index<S::kQueries>(p, work.sequence, head, query);
  const mha_interval keys = S::kGeneral && mha_has_query_windows(&p)
                                ? params.tiles.keys[index]
                                : keys_of_tile<S::kQueries>(p, work.sequence, query);
  const int before = work.first / S::kKeys - keys.begin / S::kKeys;
  const bool is_last = keys.end <= work.first + S::kKeys;
  uint32_t* count = params.tiles.counts + index;
  float* sum = params.tiles.sums + index * (sizeof(Share) / sizeof(float));
  auto* share = reinterpret_cast<float*>(&shared.shares[at.slot]);
  uint64_t* ready = &shared.share_ring.full[at.slot];

  if (S::kGeneral && (before < 0 || keys.end <= work.first)) {
    // The windows of the queries before and after these reach the keys, but theirs do not.
    shared.roles[at.slot] = kPassOn;
    mbarrier_arrive(ready);
    mbarrier_wait(&shared.share_ring.empty[at.slot], at.lap);
    return;
  }
  const ShareRole role = !is_last ? kPassOn : before == 0 ? kFinishAlone : kFinishSum;
  shared.roles[at.slot] = role;
  if (role != kFinishSum) mbarrier_arrive(ready);
  if (before > 0) {
    const uint32_t turn = is_last || p.deterministic ? before : 1;
    while (load_acquire(count) < turn) {
    }
    fence_async_global();
  }
  if (role == kFinishSum) {
    fence_async_shared();
    mbarrier_arrive_and_expect(ready, sizeof(Share));
    bulk_load(share, sum, sizeof(Share), ready);
  }
  mbarrier_wait(&shared.share_ring.empty[at.slot], at.lap);
  if (role != kPassOn) return;
  if (before == 0) {
    bulk_store(sum, share, sizeof(Share));
  } else {
    bulk_add(sum, share, sizeof(Share));
  }
  bulk_commit();
  bulk_wait<0>();
  fence_async_global();
  add_release(count, 1);
}

// Warps 2 and 3, each with its own buffer.
template <typename S>
__device__ __forceinline__ void carry_shares(const BackwardParams& params,
                                             BackwardShared<S>& shared) {
  const int mine = warp_index() - 2;
  Cursor<S::kShares> at;
  for (WorkQueue::Place item; shared.queue.wait(item); item.advance()) {
    const Work& work = shared.queue[item];
#pragma unroll 1
    for (Steps<S::kQueries> step(params, work); step.remain(); step.advance(), at.advance()) {
      if (at.slot == mine && lane_index() == 0)
        carry_share(params, shared, at, work, step.head, step.token);
      __syncwarp();
    }
    shared.queue.release(item);
  }
}

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_FEED_CUH_
