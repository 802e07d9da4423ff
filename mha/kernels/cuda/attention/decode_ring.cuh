// One warp's stream of keys and values, through its own ring of stages in shared memory.
//
// Keys are looked up in runs that lie in one page: of 16 if the page size allows, and otherwise of
// one. Each lane finds a run, so the page table is consulted once for 32 of them. It is read one
// such turn ahead, since a load queues behind the copies and the ring would drain meanwhile.
#ifndef MHA_KERNELS_CUDA_ATTENTION_DECODE_RING_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_DECODE_RING_CUH_

#include "mha/kernels/attention_keys.h"
#include "mha/kernels/cuda/attention/decode_split.cuh"

namespace mha::portable {

struct alignas(16) Quantizers {
  mha_quantizer k, v;
};

template <int kDim, bool kGeneral, int kElementBytes, int kKeys>
class DecodeRing {
 public:
  static constexpr bool kQuantized = kElementBytes == 1;
  static constexpr int kRowBytes = MHA_DECODE_ROW_BYTES(kDim, kElementBytes);

  struct Stage {
    SharedTile<kKeys> k, v;
    Quantizers* quantizers;  // of 8 bits: one for each key
  };

  __device__ __forceinline__ DecodeRing(const mha_attention_problem& problem,
                                        const mha_decode_plan& plan, const DecodeWork& work)
      : p_(problem), plan_(plan), work_(work) {
    read_page_id(own_run(0));
  }

  __device__ __forceinline__ Stage stage(int step) const {
    constexpr int kStageBytes = kKeys * (2 * kRowBytes + (kQuantized ? sizeof(Quantizers) : 0));
    unsigned char* base =
        work_.memory() + static_cast<unsigned>(step) % MHA_DECODE_STAGES * kStageBytes;
    return {{base},
            {base + kKeys * kRowBytes},
            reinterpret_cast<Quantizers*>(base + 2 * kKeys * kRowBytes)};
  }

  // Starts to fill a step's stage, as one group of copies. Steps must come in order.
  __device__ __forceinline__ void fetch(int step) {
    const int first_key = work_.first_key + step * work_.stride;
    if (first_key < work_.keys.end) {
      const int runs = run_keys() == 1 ? kKeys : kKeys / MHA_DECODE_RUN;  // of a step
      const int lane = step * runs & 31;
      if (lane == 0) {
        look_up(own_run(step));
        read_page_id(own_run(step + 32 * run_keys() / kKeys));
      }
      if (kGeneral && run_keys() == 1) {
        copy_step<1>(stage(step), first_key, lane);
      } else {
        copy_step<MHA_DECODE_RUN>(stage(step), first_key, lane);
      }
      if (kQuantized) copy_quantizers(stage(step), first_key, lane);
    }
    copy_async_commit();
  }

 private:
  __device__ __forceinline__ int run_keys() const {
    return kGeneral ? plan_.run_keys : MHA_DECODE_RUN;
  }

  // The first key of the lane's run, in the turn that begins with `step`.
  __device__ __forceinline__ int own_run(int step) const {
    const int ahead = lane_index() * run_keys();
    return work_.first_key + (step + ahead / kKeys) * work_.stride + ahead % kKeys;
  }

  __device__ __forceinline__ bool is_cached() const { return kQuantized || mha_has_cache(&p_); }

  __device__ __forceinline__ void read_page_id(int key) {
    if (is_cached() && key < work_.keys.end)
      page_id_ = mha_cache_page_id(&p_.cache, &work_.sequence.cached, key);
  }

  __device__ __forceinline__ void look_up(int key) {
    const mha_sequence& s = work_.sequence;
    k_ = v_ = nullptr;
    slot_.page = -1;
    if (key >= work_.keys.end || key + run_keys() <= work_.keys.begin) return;
    if (kGeneral && s.has_holes && mha_key_is_padding(&p_, &s, key))
      return;  // Runs are then of one key.
    if (!is_cached()) {
      k_ = mha_kv_row_of(&p_, &s, false, key, work_.kv_head).data;
      v_ = mha_kv_row_of(&p_, &s, true, key, work_.kv_head).data;
      return;
    }
    slot_ = mha_cache_slot_in(&p_.cache, page_id_, key, p_.fault);
    if (slot_.page < 0) return;
    k_ = mha_cache_row(&p_.cache.k, slot_, work_.kv_head);
    v_ = mha_cache_row(&p_.cache.v, slot_, work_.kv_head);
  }

  // Any other key may hold NaN, and becomes zeros.
  __device__ __forceinline__ bool is_in_range(int key) const {
    return key >= work_.keys.begin && key < work_.keys.end;
  }

  // Eight lanes to a row. `lane` holds the step's first run.
  template <int kRun>
  __device__ __forceinline__ void copy_step(const Stage& stage, int first_key, int lane) const {
    const int own_row = lane_index() / 8;
    const int chunk = lane_index() % 8;
    const unsigned char* k = nullptr;
    const unsigned char* v = nullptr;
    bool found = false;
#pragma unroll
    for (int r = 0; r < kKeys; r += 4) {
      if (r % kRun == 0) {
        const int holder = lane + (kRun == 1 ? r + own_row : r / kRun);
        const int64_t within = kRun == 1 ? 0 : own_row;
        k = shuffle_pointer(static_cast<const unsigned char*>(k_), holder);
        v = shuffle_pointer(static_cast<const unsigned char*>(v_), holder);
        found = k != nullptr;
        k += within * plan_.k_token_bytes + chunk * 16;
        v += within * plan_.v_token_bytes + chunk * 16;
      }
      const bool valid = found && (kRun == 1 || is_in_range(first_key + r + own_row));
      const auto copy_row = [&](SharedTile<kKeys> tile, const unsigned char* source, int dim) {
        unsigned char* target = tile.from(r / 8 * 8).chunk(r % 8 + own_row, chunk);
#pragma unroll
        for (int c = 0; c < kRowBytes / 16; c += 8) {
          copy_async(target + c / 8 * tile.kPanelBytes, source + c * 16,
                     valid && (chunk + c) * 16 < dim * kElementBytes);
        }
      };
      copy_row(stage.k, k, p_.dim);
      copy_row(stage.v, v, p_.value_dim);
      k += 4 * plan_.k_token_bytes;
      v += 4 * plan_.v_token_bytes;
    }
  }

  __device__ __forceinline__ void copy_quantizers(const Stage& stage, int first_key,
                                                  int lane) const {
    const int key = lane_index() % kKeys;
    const int holder = lane + (run_keys() == 1 ? key : key / MHA_DECODE_RUN);
    const mha_cache_slot slot = {
        __shfl_sync(kAllLanes, slot_.page, holder),
        __shfl_sync(kAllLanes, slot_.row, holder) + (key & (run_keys() - 1))};
    if (lane_index() >= kKeys) return;
    Quantizers& own = stage.quantizers[key];
    if (slot.page < 0 || !is_in_range(first_key + key)) {
      own = {};
      return;
    }
    const auto copy = [&](float* target, const mha_scale_view& view, float absent) {
      if (view.data != nullptr) {
        copy_async_float(target, mha_scale_at(&view, slot, work_.kv_head));
      } else {
        *target = absent;
      }
    };
    copy(&own.k.scale, p_.cache.k.scale, 1.0F);
    copy(&own.k.zero_point, p_.cache.k.zero_point, 0.0F);
    copy(&own.v.scale, p_.cache.v.scale, 1.0F);
    copy(&own.v.zero_point, p_.cache.v.zero_point, 0.0F);
  }

  const mha_attention_problem& p_;
  const mha_decode_plan& plan_;
  const DecodeWork& work_;
  // The lane's run: NULL and a negative page if it is not read.
  const void* k_ = nullptr;
  const void* v_ = nullptr;
  mha_cache_slot slot_ = {-1, 0};
  int page_id_ = -1;  // of its next run
};

}  // namespace mha::portable

#endif  // MHA_KERNELS_CUDA_ATTENTION_DECODE_RING_CUH_
