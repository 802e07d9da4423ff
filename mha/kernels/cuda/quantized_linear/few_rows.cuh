// The 4-bit product for few rows, whose cost should be that of reading the weight once.
//
// The weight is the 16-row operand of mma and x the 8-column one, so eight rows waste nothing. A
// block takes one piece. Each of its warps takes a run of the inputs, for all the block's tiles,
// and streams levels, scales and x through a ring of its own: the main loop has no block barrier.
//
// Hopper's memory leaves only 30 to 40 cycles for each operand, so instructions count. A warp takes
// a chunk at a time, and scales multiply the fp32 sums of a group, not the weights.
#ifndef MHA_KERNELS_CUDA_QUANTIZED_LINEAR_FEW_ROWS_CUH_
#define MHA_KERNELS_CUDA_QUANTIZED_LINEAR_FEW_ROWS_CUH_

#include "mha/kernels/cuda/launch.cuh"
#include "mha/kernels/cuda/quantized_linear/chunk_ring.cuh"
#include "mha/kernels/cuda/quantized_linear/output.cuh"

namespace mha::quantized {

constexpr int kMaxWarps = 8;

// A chunk in registers, which frees its stage before the arithmetic starts.
template <typename T, typename Ring>
struct Chunk {
  static constexpr int kRowTiles = Ring::kRows / 8;
  static constexpr int kOperands = MHA_CHUNK_INPUTS / 16;

  // Rows of x that do not exist hold anything, but each has its own sums, which are not stored.
  __device__ __forceinline__ Chunk(const Ring& ring, int stage) {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int slot = 0; slot < Ring::kTiles; ++slot) {
#pragma unroll
      for (int g = 0; g < Ring::kGroups; ++g)
        scales[slot][g] = ring.scales[stage][slot][g][lane / 4];
#pragma unroll
      for (int step = 0; step < MHA_CHUNK_STEPS; ++step) {
        const uint4 words = ring.levels[stage][slot][step][lane];
        memcpy(&levels[slot][4 * step], &words, sizeof words);
      }
    }
#pragma unroll
    for (int i = 0; i < kRowTiles * kOperands / 2; ++i) {
      const int r = i % kRowTiles;
      const int pair = i / kRowTiles;
      const int word = (pair % 2 * 4 + lane / 8) ^ lane % 8;
      load_matrices(x[r][pair], &ring.x[stage][pair / 2][8 * r + lane % 8][word]);
    }
  }

  __device__ __forceinline__ void multiply(int slot, float (&sums)[4 * kRowTiles]) const {
#pragma unroll
    for (int g = 0; g < Ring::kGroups; ++g) {
      const Group<T> group(scales[slot][g]);
      float unscaled[kRowTiles][4] = {};
#pragma unroll
      for (int j = g * kOperands / Ring::kGroups; j < (g + 1) * kOperands / Ring::kGroups; ++j) {
        uint32_t a[4];
        group.centre(levels[slot][j], a);
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
          mma<T>(unscaled[r], a, x[r][j / 2][j % 2 * 2], x[r][j / 2][j % 2 * 2 + 1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kRowTiles; ++i) {
        sums[i] += group.scale(i % 4 / 2) * unscaled[i / 4][i % 4];
      }
    }
  }

  uint32_t levels[Ring::kTiles][kOperands];
  uint2 scales[Ring::kTiles][Ring::kGroups];
  uint32_t x[kRowTiles][kOperands / 2][4];
};

// Where a warp leaves four of its sums: in its ring, which has run dry.
template <typename Ring>
__device__ __forceinline__ float4& shared_sums(int warp, int slot, int quad, int lane) {
  auto* first = reinterpret_cast<float4*>(shared_memory<Ring>()[warp].x);
  return first[(slot * (Ring::kRows / 8) + quad) * 32 + lane];
}

template <typename Ring, int kCount>
__device__ __forceinline__ void add_up_warps(const LanePlace<Ring::kTiles>& place, int warps,
                                             float (&sums)[kCount]) {
#pragma unroll
  for (int warp = 0; warp < kMaxWarps; ++warp) {
#pragma unroll
    for (int quad = 0; quad < kCount / 4; ++quad) {
      float4 term = {};
      if (warp < warps) term = shared_sums<Ring>(warp, place.slot, quad, place.lane_in_tile);
      add_quad(&sums[4 * quad], term);
    }
  }
}

template <typename T, typename Ring, typename Loader>
__global__ void __launch_bounds__(32 * kMaxWarps, Ring::kRows > 16 ? 1 : 2)
    few_rows_kernel(const __grid_constant__ QuantizedJob job) {
  if constexpr (Loader::kIsCompiled) {
    const int warps = blockDim.x / 32;
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);  // so that it counts as uniform
    const Piece piece(job.schedule, blockIdx.x);
    const Share chunks = piece.chunks.part(warp, warps);
    Ring& ring = shared_memory<Ring>()[warp];
    Loader loader(job, piece, chunks, ring);
    wait_for_previous_kernel();

#pragma unroll
    for (int stage = 0; stage < Ring::kStages; ++stage) loader.load_next(stage);
    const LanePlace<Ring::kTiles> place(job.product.gated, warp % Ring::kTiles);
    const ColumnPair<T> columns(job, piece, place.column(job.product.gated, piece));
    float sums[Ring::kTiles][Ring::kRows / 2] = {};
    typename Ring::Cursor at;
#pragma unroll 1
    for (int left = chunks.count; left > 0; --left, at.advance()) {
      loader.wait(at);
      const Chunk<T, Ring> chunk(ring, at.stage);
      loader.release();
      loader.load_next(at.stage);
      // Any earlier, and what the next kernel prefetches would delay these loads.
      if (left <= Ring::kStages + 1) let_next_kernel_start();
#pragma unroll
      for (int slot = 0; slot < Ring::kTiles; ++slot) chunk.multiply(slot, sums[slot]);
    }

#pragma unroll
    for (int slot = 0; slot < Ring::kTiles; ++slot) {
#pragma unroll
      for (int quad = 0; quad < Ring::kRows / 8; ++quad) {
        shared_sums<Ring>(warp, slot, quad, threadIdx.x % 32) = quad_at(&sums[slot][4 * quad]);
      }
    }
    __syncthreads();
    if (warp >= Ring::kTiles) return;
    float total[Ring::kRows / 2] = {};
    add_up_warps<Ring>(place, warps, total);
    if (merge_splits<Ring::kTiles>(job.schedule, piece, warp, total)) {
      columns.store(total);
    }
  }
}

template <typename T, typename Ring>
mha_status launch_few_rows(mha_context* ctx, const mha_quantized_product& p,
                           const mha_quantized_plan& plan) {
  QuantizedJob job = {};
  MHA_TRY(prepare_job(ctx, p, plan, &job));
  const int warps = mha_min32(plan.warps, ctx->gpu.shared_bytes / sizeof(Ring));
  const int bytes = mha_max32(warps * sizeof(Ring), plan.least_shared_bytes);
  const auto kernel = plan.uses_copy_engine ? few_rows_kernel<T, Ring, EngineLoader<Ring>>
                                            : few_rows_kernel<T, Ring, LaneLoader<Ring>>;
  return launch(ctx, kernel, {job.schedule.pieces, 32 * warps, bytes, true}, job);
}

template <typename T, int kGroups>
mha_status few_rows_in_groups(mha_context* ctx, const mha_quantized_product& p,
                              const mha_quantized_plan& plan) {
  if (plan.rows == 8) return launch_few_rows<T, ChunkRing<2, 8, kGroups>>(ctx, p, plan);
  if (plan.rows == 16) return launch_few_rows<T, ChunkRing<2, 16, kGroups>>(ctx, p, plan);
  return launch_few_rows<T, ChunkRing<2, 32, kGroups>>(ctx, p, plan);
}

template <typename T>
mha_status few_rows(mha_context* ctx, const mha_quantized_product& p,
                    const mha_quantized_plan& plan) {
  if (p.weight.group_shift == 7) return few_rows_in_groups<T, 1>(ctx, p, plan);
  if (p.weight.group_shift == 6) return few_rows_in_groups<T, 2>(ctx, p, plan);
  return few_rows_in_groups<T, 4>(ctx, p, plan);
}

}  // namespace mha::quantized

#endif  // MHA_KERNELS_CUDA_QUANTIZED_LINEAR_FEW_ROWS_CUH_
