// Blocks are persistent: one warp draws tickets, turns them into work items and posts those to the
// others. hopper_plan.h gives the order.
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_WORK_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_WORK_CUH_

#include "mha/kernels/attention_mask.h"
#include "mha/kernels/cuda/attention/hopper_plan.h"
#include "mha/kernels/cuda/attention/hopper_ring.cuh"

namespace mha::hopper {

struct Work {
  mha_sequence sequence;
  int head;  // negative: there is no more work
  int kv_head;
  int first;           // the tile's first token
  mha_interval steps;  // the tokens of the other side to go through, in whole tiles
  mha_interval clear;  // for a tile of keys: the steps that start in this range need no mask
  int query_row;       // for a tile of queries: where it starts on the token axis of q
};

class WorkQueue {
 public:
  static constexpr int kSlots = 6;
  using Place = Cursor<kSlots>;

  __device__ __forceinline__ void init(int readers) {
    ring_.init(1, readers);
    mbarrier_init(&wanted_, 1);
  }

  // Finding work takes microseconds, so another warp than the loading one does it, and is asked a
  // little ahead. Asking any earlier would spoil the balance between blocks.
  __device__ __forceinline__ void ask() {
    if (elect_one()) mbarrier_arrive(&wanted_);
  }
  __device__ __forceinline__ void wait_until_asked(Place current) {
    static_assert(kSlots % 2 == 0);
    mbarrier_wait(&wanted_, current.slot % 2);
  }

  __device__ __forceinline__ void post(Place at, const Work& work) {
    ring_.wait_empty(at);
    if (lane_index() == 0) items_[at.slot] = work;
    ring_.publish(at);
  }

  // Whether there is work at this place. It stays readable until it is released.
  __device__ __forceinline__ bool wait(Place at) {
    ring_.wait_full(at);
    return uniform(items_[at.slot].head) >= 0;
  }
  __device__ __forceinline__ const Work& operator[](Place at) const { return items_[at.slot]; }
  __device__ __forceinline__ void release(Place at) { ring_.release(at); }

 private:
  Ring<kSlots> ring_;
  uint64_t wanted_;
  Work items_[kSlots];
};

// The counter wraps to zero at the launch's last draw, ready for the next launch.
__device__ __forceinline__ uint32_t draw_ticket(const mha_hopper_order& order, uint32_t draws) {
  uint32_t ticket = 0;
  if (lane_index() == 0) ticket = atomicInc(order.next_ticket, draws - 1);
  return __shfl_sync(kAllLanes, ticket, 0);
}

__device__ __forceinline__ int whole_tiles_in(int tokens, const mha_hopper_order& order) {
  return static_cast<int>(mha_quotient(tokens, order.by_tile));
}

// The first slot of a packed sequence.
__device__ __forceinline__ int first_slot(const mha_token_layout& layout,
                                          const mha_hopper_order& order, int batch) {
  const int start = layout.offsets[batch * layout.offset_stride];
  return whole_tiles_in(min(max(start, 0), layout.rows), order) + batch;
}

// The last packed sequence that starts at or before a slot. The warp probes 32 places at a time.
__device__ __forceinline__ int find_sequence(const mha_token_layout& layout,
                                             const mha_hopper_order& order, int sequences,
                                             int slot) {
  int low = 0;
  for (int count = sequences; count > 1;) {
    const int stride = (count + 31) / 32;
    const int probe = lane_index() * stride;
    const bool before = probe < count && first_slot(layout, order, low + probe) <= slot;
    const int skipped =
        (31 - __clz(static_cast<int>(__ballot_sync(kAllLanes, before) | 1))) * stride;
    low += skipped;
    count = min(stride, count - skipped);
  }
  return low;
}

// Fills in an item's sequence, head and first token. That token may lie outside the sequence.
template <bool kLastTileFirst>
__device__ __forceinline__ Work find_work(const mha_attention_problem& p,
                                          const mha_token_layout& layout,
                                          const mha_hopper_order& order, uint32_t item) {
  const uint32_t group = mha_quotient(item + order.missing * order.slots, order.by_group_tickets);
  const uint32_t width = group == 0 ? order.group - order.missing : order.group;
  const uint32_t first_pair = group == 0 ? 0 : group * order.group - order.missing;
  const uint32_t within = item - first_pair * order.slots;
  const uint32_t round = mha_quotient(within, group == 0 ? order.by_first_group : order.by_group);
  const uint32_t pair = first_pair + within - round * width;
  const uint32_t run = mha_quotient(pair, order.by_sequences);
  const uint32_t lap = mha_quotient(run, order.by_heads);
  const uint32_t head = run - lap * order.heads;
  int slot = static_cast<int>(kLastTileFirst ? order.slots - 1 - round : round);
  int batch = static_cast<int>(lap + pair - run * order.sequences);
  if (layout.offsets != nullptr) {
    batch = find_sequence(layout, order, p.batch, slot);
    slot -= first_slot(layout, order, batch);
  }
  const bool inside = slot >= 0 && slot <= whole_tiles_in(layout.max_length, order);
  Work work = {};
  work.sequence = mha_sequence_of(&p, batch);
  work.head = static_cast<int>(head);
  work.kv_head = static_cast<int>(mha_quotient(head, order.by_heads_per_kv_head));
  work.first = inside ? slot * order.tile : layout.max_length;
  return work;
}

// The keys that some query of a tile may see.
template <int kQueries>
__device__ __forceinline__ mha_interval keys_of_tile(const mha_attention_problem& p,
                                                     const mha_sequence& s, int first_query) {
  return {mha_key_band(&p, &s, first_query).begin,
          mha_key_band(&p, &s, min(first_query + kQueries, s.queries) - 1).end};
}

// The smallest interval around those of all lanes; empty ones do not count.
__device__ __forceinline__ mha_interval warp_hull(mha_interval mine) {
  if (mine.begin >= mine.end) mine = {MHA_NO_WINDOW, 0};
#pragma unroll
  for (int step = 16; step > 0; step /= 2) {
    mine = {min(mine.begin, __shfl_xor_sync(kAllLanes, mine.begin, step)),
            max(mine.end, __shfl_xor_sync(kAllLanes, mine.end, step))};
  }
  return mine;
}

// As keys_of_tile, but narrowed by the per-query windows. The whole warp takes part.
template <int kQueries>
__device__ __forceinline__ mha_interval windows_of_tile(const mha_attention_problem& p,
                                                        const mha_sequence& s, int first_query) {
  if (!mha_has_query_windows(&p)) return keys_of_tile<kQueries>(p, s, first_query);
  mha_interval hull = {MHA_NO_WINDOW, 0};
#pragma unroll 1
  for (int query = first_query + lane_index(); query < min(first_query + kQueries, s.queries);
       query += 32) {
    const mha_interval keys = mha_key_interval(&p, &s, query);
    if (keys.begin < keys.end) hull = {min(hull.begin, keys.begin), max(hull.end, keys.end)};
  }
  return warp_hull(hull);
}

template <int kTile>
__device__ __forceinline__ mha_interval whole_tiles(mha_interval tokens) {
  return {tokens.begin / kTile * kTile, (tokens.end + kTile - 1) / kTile * kTile};
}

// One part's share of the steps. A part that has none takes one that no query sees.
template <int kKeys>
__device__ __forceinline__ mha_interval share_of(mha_interval steps, const mha_hopper_order& order,
                                                 int part) {
  const int count = (steps.end - steps.begin) / kKeys;
  const int each = static_cast<int>(mha_quotient(count + order.parts - 1, order.by_parts)) * kKeys;
  const int begin = min(steps.begin + part * each, steps.end);
  return {begin, max(min(begin + each, steps.end), begin + kKeys)};
}

// Draws tickets until one holds a tile of queries, and posts it or the end. A block's first ticket
// is its own number.
template <int kQueries, int kKeys, bool kGeneral>
__device__ __forceinline__ void post_queries(const mha_attention_problem& p,
                                             const mha_hopper_order& order, WorkQueue& queue,
                                             WorkQueue::Place at, bool is_first) {
  Work work = {};
  int part = 0;
  do {
    const uint32_t ticket = is_first ? blockIdx.x : gridDim.x + draw_ticket(order, order.tickets);
    is_first = false;
    if (ticket >= order.tickets) {
      work.head = -1;
      break;
    }
    const uint32_t item = mha_quotient(ticket, order.by_parts);
    part = static_cast<int>(ticket - item * order.parts);
    work = find_work<true>(p, p.queries, order, item);
  } while (work.first >= work.sequence.queries);

  if (work.head >= 0) {
    // To the computing warps, the sequence ends with the tile, and lies where the results go.
    mha_sequence& s = work.sequence;
    work.query_row = s.query_start + work.first;
    s.queries = min(s.queries, work.first + order.tile);
    s.query_start += part * p.queries.rows;
    const mha_interval keys = kGeneral ? windows_of_tile<kQueries>(p, s, work.first)
                                       : keys_of_tile<kQueries>(p, s, work.first);
    // Queries that see nothing take one step, all masked, and so need no path of their own.
    work.steps = share_of<kKeys>(
        whole_tiles<kKeys>(keys.begin < keys.end ? keys : mha_interval{0, 1}), order, part);
  }
  queue.post(at, work);
}

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_WORK_CUH_
