// The 4-bit product for few rows, whose cost should be that of reading the weight once.
//
// The weight is the 16-row operand of mma and x the 8-column one, so eight rows waste nothing. Each
// warp of a block takes a run of the inputs, for all the block's tiles, and streams levels, scales
// and x through a ring of its own: the main loop has no block barrier.
//
// Hopper's memory leaves only 30 to 40 cycles for each operand, so instructions count. A warp takes
// two steps at a time, a chunk, and scales multiply the fp32 sums of a group, not the weights.
#include "mha/kernels/cuda/quantized_linear/block.cuh"

namespace mha {
namespace {

// kGroups is how many groups make a chunk.
template <typename Element, int kTileCount, int kRowCount, int kGroupCount, int kStageCount>
struct FewRows {
  using T = Element;
  using Block = QuantizedBlock<T, kTileCount, kRowCount>;
  static constexpr int kTiles = kTileCount;
  static constexpr int kRows = kRowCount;
  static constexpr int kGroups = kGroupCount;
  static constexpr int kStages = kStageCount;
  static constexpr int kMaxWarps = kRows > 16 ? 8 : 16;  // as registers allow

  struct Stage {
    uint4 levels[kTiles][MHA_CHUNK_STEPS][32];
    uint2 scales[kTiles][kGroups][8];
    // Word w of row r lies at w ^ r % 8, so that eight rows of one word cover all the banks.
    uint4 x[MHA_CHUNK_STEPS][kRows][8];
  };
  static constexpr int kRingBytes = kStages * sizeof(Stage);
  static_assert(Block::kSumBytes <= kRingBytes, "the sums take the place of the rings");
};

// What one lane copies of each of its warp's chunks.
template <typename C>
class ChunkLoader {
 public:
  __device__ __forceinline__ ChunkLoader(const mha_quantized_product& p,
                                         const typename C::Block& block, Share chunks)
      : lane_(threadIdx.x % 32),
        rows_(block.rows),
        inputs_left_(mha_min32(chunks.count * MHA_CHUNK_INPUTS,
                               p.weight.inputs - chunks.first * MHA_CHUNK_INPUTS)) {
#pragma unroll
    for (int slot = 0; slot < C::kTiles; ++slot) {
      levels_[slot] = levels_of(p.weight, block.tile(slot)) +
                      int64_t{chunks.first} * MHA_CHUNK_STEPS * kStepBytes + 16 * lane_;
    }
#pragma unroll
    for (int i = 0; i < kScaleCopies; ++i) {
      const int slot = (32 * i + lane_) / kScaleWords % C::kTiles;
      scales_[i] = scales_of(p.weight, block.tile(slot)) +
                   16 * (int64_t{chunks.first} * kScaleWords + lane_ % kScaleWords);
    }
#pragma unroll
    for (int i = 0; i < kXCopies; ++i) {
      const int row = block.first_row + 4 * i + lane_ / 8;
      x_[i] = static_cast<const uint16_t*>(p.x.data) + row * p.x.stride[0] +
              chunks.first * MHA_CHUNK_INPUTS + 8 * (lane_ % 8);
    }
    // All of this is to be done before the previous kernel ends, not at its first use.
#pragma unroll
    for (const char*& levels : levels_) pin(levels);
#pragma unroll
    for (const char*& scales : scales_) pin(scales);
#pragma unroll
    for (const uint16_t*& x : x_) pin(x);
  }

  __device__ __forceinline__ void load_next(typename C::Stage& stage) {
    if (inputs_left_ > 0) {
      copy_weight(stage);
      copy_x(stage);
      inputs_left_ -= MHA_CHUNK_INPUTS;
    }
    copy_async_commit();
  }

 private:
  static constexpr int kScaleWords = C::kGroups * kGroupBytes / 16;  // of one tile
  static constexpr int kScaleCopies = (C::kTiles * kScaleWords + 31) / 32;
  static constexpr int kXCopies = C::kRows / 4;

  // With small groups the last chunk may be short. What it lacks reads as zeros.
  __device__ __forceinline__ bool has(int input) const {
    return C::kGroups == 1 || input < inputs_left_;
  }

  __device__ __forceinline__ void copy_weight(typename C::Stage& stage) {
#pragma unroll
    for (int slot = 0; slot < C::kTiles; ++slot) {
      copy_async(&stage.levels[slot][0][lane_], levels_[slot]);
      copy_async(&stage.levels[slot][1][lane_], levels_[slot] + kStepBytes, has(MHA_STEP_INPUTS));
      levels_[slot] += MHA_CHUNK_STEPS * kStepBytes;
    }
#pragma unroll
    for (int i = 0; i < kScaleCopies; ++i) {
      if (lane_ < C::kTiles * kScaleWords) {
        copy_async(reinterpret_cast<uint4*>(stage.scales) + 32 * i + lane_, scales_[i],
                   has(lane_ / 4 % C::kGroups * (MHA_CHUNK_INPUTS / C::kGroups)));
      }
      scales_[i] += 16 * kScaleWords;
    }
  }

  __device__ __forceinline__ void copy_x(typename C::Stage& stage) {
#pragma unroll
    for (int i = 0; i < kXCopies; ++i) {
      const int row = 4 * i + lane_ / 8;
      const int word = (lane_ % 8 ^ lane_ / 8) ^ 4 * (i % 2);
#pragma unroll
      for (int step = 0; step < MHA_CHUNK_STEPS; ++step) {
        const int input = step * MHA_STEP_INPUTS;
        if (row < rows_) {
          copy_async(&stage.x[step][row][word], x_[i] + input, has(input + 8 * (lane_ % 8)));
        }
      }
      x_[i] += MHA_CHUNK_INPUTS;
    }
  }

  unsigned lane_;
  int rows_, inputs_left_;
  const char* levels_[C::kTiles];
  const char* scales_[kScaleCopies];
  const uint16_t* x_[kXCopies];
};

// A chunk in registers, which frees its stage before the arithmetic starts.
template <typename C>
struct Chunk {
  static constexpr int kRowTiles = C::kRows / 8;
  static constexpr int kOperands = MHA_CHUNK_INPUTS / 16;

  // Rows of x that do not exist hold anything, but each has its own sums, which are not stored.
  __device__ __forceinline__ explicit Chunk(const typename C::Stage& stage) {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int slot = 0; slot < C::kTiles; ++slot) {
#pragma unroll
      for (int g = 0; g < C::kGroups; ++g) scales[slot][g] = stage.scales[slot][g][lane / 4];
#pragma unroll
      for (int step = 0; step < MHA_CHUNK_STEPS; ++step) {
        const uint4 words = stage.levels[slot][step][lane];
        memcpy(&levels[slot][4 * step], &words, sizeof words);
      }
    }
#pragma unroll
    for (int i = 0; i < kRowTiles * kOperands / 2; ++i) {
      const int r = i % kRowTiles;
      const int pair = i / kRowTiles;
      load_matrices(x[r][pair],
                    &stage.x[pair / 2][8 * r + lane % 8][(pair % 2 * 4 + lane / 8) ^ lane % 8]);
    }
  }

  __device__ __forceinline__ void multiply(int slot, float (&sums)[4 * kRowTiles]) const {
#pragma unroll
    for (int g = 0; g < C::kGroups; ++g) {
      const Group<typename C::T> group(scales[slot][g]);
      float unscaled[kRowTiles][4] = {};
#pragma unroll
      for (int j = g * kOperands / C::kGroups; j < (g + 1) * kOperands / C::kGroups; ++j) {
        uint32_t a[4];
        group.centre(levels[slot][j], a);
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
          mma<typename C::T>(unscaled[r], a, x[r][j / 2][j % 2 * 2], x[r][j / 2][j % 2 * 2 + 1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kRowTiles; ++i) {
        sums[i] += group.scale(i % 4 / 2) * unscaled[i / 4][i % 4];
      }
    }
  }

  uint32_t levels[C::kTiles][kOperands];
  uint2 scales[C::kTiles][C::kGroups];
  uint32_t x[kRowTiles][kOperands / 2][4];
};

template <typename C>
__global__ void __launch_bounds__(32 * C::kMaxWarps, 1) few_rows_kernel(const QuantizedJob job) {
  if constexpr (kHasMma) {
    const typename C::Block block(job);
    const int warps = blockDim.x / 32;
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);  // so that it counts as uniform
    const Share chunks(job, blockIdx.y * warps + warp);
    ChunkLoader<C> loader(job.product, block, chunks);
    auto* ring = shared_memory<typename C::Stage>() + warp * C::kStages;
    wait_for_previous_kernel();
    let_next_kernel_start();

#pragma unroll
    for (int stage = 0; stage < C::kStages; ++stage) loader.load_next(ring[stage]);
    float sums[C::kTiles][C::kRows / 2] = {};
#pragma unroll 1
    for (int i = 0, stage = 0; i < chunks.count; ++i) {
      copy_async_wait<C::kStages - 1>();
      __syncwarp();  // every lane's copies have arrived
      const Chunk<C> chunk(ring[stage]);
      __syncwarp();  // and every lane has read them
      loader.load_next(ring[stage]);
#pragma unroll
      for (int slot = 0; slot < C::kTiles; ++slot) chunk.multiply(slot, sums[slot]);
      stage = stage == C::kStages - 1 ? 0 : stage + 1;
    }
    __syncthreads();  // the rings are no longer read
#pragma unroll
    for (int slot = 0; slot < C::kTiles; ++slot) block.share(warp, slot, sums[slot]);
    block.finish(warps);
  }
}

template <typename C>
mha_status launch_few_rows(mha_context* ctx, const mha_quantized_product& p,
                           const mha_quantized_plan& plan) {
  const int warps =
      mha_min32(mha_min32(plan.warps, C::kMaxWarps), ctx->gpu.shared_bytes / C::kRingBytes);
  QuantizedJob job;
  dim3 grid;
  MHA_TRY(
      prepare_job(ctx, p, plan, mha_ceil_div(p.weight.steps, MHA_CHUNK_STEPS), warps, &job, &grid));
  return launch(ctx, few_rows_kernel<C>, {grid, 32 * warps, warps * C::kRingBytes, true}, job);
}

template <typename T, int kGroups>
mha_status choose_instance(mha_context* ctx, const mha_quantized_product& p,
                           const mha_quantized_plan& plan) {
  if (plan.rows == 8) return launch_few_rows<FewRows<T, 2, 8, kGroups, 3>>(ctx, p, plan);
  if (plan.rows == 16) return launch_few_rows<FewRows<T, 2, 16, kGroups, 2>>(ctx, p, plan);
  return launch_few_rows<FewRows<T, 2, 32, kGroups, 2>>(ctx, p, plan);
}

}  // namespace
}  // namespace mha

mha_status mha_quantized_few_rows(mha_context* ctx, const mha_quantized_product* p,
                                  const mha_quantized_plan* plan) {
  return mha::with_half_type(ctx, p->weight.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (p->weight.group_shift == 7) return mha::choose_instance<T, 1>(ctx, *p, *plan);
    if (p->weight.group_shift == 6) return mha::choose_instance<T, 2>(ctx, *p, *plan);
    return mha::choose_instance<T, 4>(ctx, *p, *plan);
  });
}
