// How a warp of the kernel for few rows streams its chunks through a ring of its own, in shared
// memory. There are two loaders with one interface: Hopper's, and one for any GPU with cp.async.
#ifndef MHA_KERNELS_CUDA_QUANTIZED_LINEAR_CHUNK_RING_CUH_
#define MHA_KERNELS_CUDA_QUANTIZED_LINEAR_CHUNK_RING_CUH_

#include "mha/kernels/cuda/ptx_hopper.cuh"
#include "mha/kernels/cuda/quantized_linear/piece.cuh"

namespace mha::quantized {

// kGroups is how many groups make a chunk.
template <int kTileCount, int kRowCount, int kGroupCount>
struct alignas(1024) ChunkRing {
  static constexpr int kTiles = kTileCount;
  static constexpr int kRows = kRowCount;
  static constexpr int kGroups = kGroupCount;
  static constexpr int kStages = 2;  // with more, the first arrives later
  using Cursor = RingCursor<kStages>;

  // Word w of row r lies at w ^ r % 8, so that eight rows of one word cover all the banks.
  uint4 x[kStages][MHA_CHUNK_STEPS][kRows][8];
  uint4 levels[kStages][kTiles][MHA_CHUNK_STEPS][32];
  uint2 scales[kStages][kTiles][kGroups][8];
  uint64_t full[kStages];  // for the copy engine
};

// Through the copy engine, which spares the lanes their addresses.
template <typename Ring>
class EngineLoader {
 public:
  static constexpr bool kIsCompiled = kHasWgmma;

  __device__ __forceinline__ EngineLoader(const QuantizedJob& job, const Piece& piece, Share chunks,
                                          Ring& ring)
      : maps_(job.maps),
        ring_(ring),
        tile_(piece.strip * (Ring::kTiles >> job.product.gated)),
        row_(piece.first_row),
        chunk_(chunks.first),
        left_(chunks.count),
        bytes_(sizeof ring.levels[0] + sizeof ring.scales[0] +
               2 * MHA_CHUNK_INPUTS * job.schedule.block_rows) {
    if (elect_one()) {
      for (uint64_t& full : ring.full) mbarrier_init(&full, 1);
      fence_async_shared();
      prefetch_tensor_map(&maps_.x);
      // L2 is coherent, so this may come before the previous kernel has ended.
      tma_prefetch(&maps_.levels, chunk_ * kLevelWords, tile_, 0, 0);
      tma_prefetch(&maps_.scales, chunk_ * kScaleWords, tile_, 0, 0);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void load_next(int stage) {
    if (--left_ >= 0 && elect_one()) {
      uint64_t* full = &ring_.full[stage];
      mbarrier_arrive_and_expect(full, bytes_);
      tma_load(ring_.levels[stage], &maps_.levels, chunk_ * kLevelWords, tile_, 0, 0, full);
      tma_load(ring_.scales[stage], &maps_.scales, chunk_ * kScaleWords, tile_, 0, 0, full);
#pragma unroll
      for (int step = 0; step < MHA_CHUNK_STEPS; ++step) {
        tma_load(ring_.x[stage][step], &maps_.x, chunk_ * MHA_CHUNK_INPUTS + step * MHA_STEP_INPUTS,
                 row_, 0, 0, full);
      }
    }
    ++chunk_;
  }

  __device__ __forceinline__ void wait(typename Ring::Cursor at) {
    mbarrier_wait(&ring_.full[at.stage], at.parity);
  }

  // Without the fence, the next load can overtake the warp's reads of the stage.
  __device__ __forceinline__ void release() {
    fence_async_shared();
    __syncwarp();
  }

 private:
  static constexpr int kLevelWords = MHA_CHUNK_STEPS * MHA_STEP_WORDS;
  static constexpr int kScaleWords = Ring::kGroups * MHA_TILE_FEATURES;

  const mha_quantized_maps& maps_;
  Ring& ring_;
  int tile_, row_, chunk_, left_, bytes_;
};

// Each lane copies a part of each chunk.
template <typename Ring>
class LaneLoader {
 public:
  static constexpr bool kIsCompiled = kHasMma;

  __device__ __forceinline__ LaneLoader(const QuantizedJob& job, const Piece& piece, Share chunks,
                                        Ring& ring)
      : ring_(ring),
        lane_(threadIdx.x % 32),
        rows_(mha_min32(job.product.rows - piece.first_row, job.schedule.block_rows)),
        inputs_left_(mha_min32(chunks.count * MHA_CHUNK_INPUTS,
                               job.product.weight.inputs - chunks.first * MHA_CHUNK_INPUTS)) {
    const mha_quantized_product& p = job.product;
#pragma unroll
    for (int slot = 0; slot < Ring::kTiles; ++slot) {
      levels_[slot] = levels_of(p.weight, tile(p, piece, slot)) +
                      int64_t{chunks.first} * MHA_CHUNK_STEPS * kStepBytes + 16 * lane_;
    }
    scales_ = scales_of(p.weight, tile(p, piece, lane_ / kScaleWords % Ring::kTiles)) +
              16 * (int64_t{chunks.first} * kScaleWords + lane_ % kScaleWords);
#pragma unroll
    for (int i = 0; i < kXCopies; ++i) {
      const int row = piece.first_row + 4 * i + lane_ / 8;
      x_[i] = static_cast<const uint16_t*>(p.x.data) + row * p.x.stride[0] +
              chunks.first * MHA_CHUNK_INPUTS + 8 * (lane_ % 8);
    }
    // All of this is to be done before the previous kernel ends, not at its first use.
#pragma unroll
    for (const char*& levels : levels_) pin(levels);
    pin(scales_);
#pragma unroll
    for (const uint16_t*& x : x_) pin(x);
  }

  __device__ __forceinline__ void load_next(int stage) {
    if (inputs_left_ > 0) {
      copy_weight(stage);
      copy_x(stage);
      inputs_left_ -= MHA_CHUNK_INPUTS;
    }
    copy_async_commit();
  }

  __device__ __forceinline__ void wait(typename Ring::Cursor /*at*/) {
    copy_async_wait<Ring::kStages - 1>();
    __syncwarp();  // every lane's copies have arrived
  }

  __device__ __forceinline__ void release() { __syncwarp(); }

 private:
  static constexpr int kScaleWords = Ring::kGroups * kGroupBytes / 16;  // of one tile
  static_assert(Ring::kTiles * kScaleWords <= 32);
  static constexpr int kXCopies = Ring::kRows / 4;

  // When gated, the first half of the slots are gates and the second what they multiply. Slots past
  // the end repeat the last tile, and are not stored.
  static __device__ __forceinline__ int tile(const mha_quantized_product& p, const Piece& piece,
                                             int slot) {
    const int tiles = p.weight.tiles;
    if (!p.gated) return mha_min32(piece.strip * Ring::kTiles + slot, tiles - 1);
    constexpr int kHalf = Ring::kTiles / 2;
    return mha_min32(piece.strip * kHalf + slot % kHalf, tiles / 2 - 1) +
           slot / kHalf * (tiles / 2);
  }

  // With small groups the last chunk may be short. What it lacks reads as zeros.
  __device__ __forceinline__ bool has(int input) const {
    return Ring::kGroups == 1 || input < inputs_left_;
  }

  __device__ __forceinline__ void copy_weight(int stage) {
#pragma unroll
    for (int slot = 0; slot < Ring::kTiles; ++slot) {
      auto& steps = ring_.levels[stage][slot];
      copy_async(&steps[0][lane_], levels_[slot]);
      copy_async(&steps[1][lane_], levels_[slot] + kStepBytes, has(MHA_STEP_INPUTS));
      levels_[slot] += MHA_CHUNK_STEPS * kStepBytes;
    }
    if (lane_ < Ring::kTiles * kScaleWords) {
      copy_async(reinterpret_cast<uint4*>(ring_.scales[stage]) + lane_, scales_,
                 has(lane_ / 4 % Ring::kGroups * (MHA_CHUNK_INPUTS / Ring::kGroups)));
    }
    scales_ += 16 * kScaleWords;
  }

  __device__ __forceinline__ void copy_x(int stage) {
#pragma unroll
    for (int i = 0; i < kXCopies; ++i) {
      const int row = 4 * i + lane_ / 8;
      const int word = (lane_ % 8 ^ lane_ / 8) ^ 4 * (i % 2);
#pragma unroll
      for (int step = 0; step < MHA_CHUNK_STEPS; ++step) {
        const int input = step * MHA_STEP_INPUTS;
        if (row < rows_) {
          copy_async(&ring_.x[stage][step][row][word], x_[i] + input, has(input + 8 * (lane_ % 8)));
        }
      }
      x_[i] += MHA_CHUNK_INPUTS;
    }
  }

  Ring& ring_;
  unsigned lane_;
  int rows_, inputs_left_;
  const char* levels_[Ring::kTiles];
  const char* scales_;
  const uint16_t* x_[kXCopies];
};

}  // namespace mha::quantized

#endif  // MHA_KERNELS_CUDA_QUANTIZED_LINEAR_CHUNK_RING_CUH_
