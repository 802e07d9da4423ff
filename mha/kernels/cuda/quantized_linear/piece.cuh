// What the two fused kernels share: how a product is divided among blocks.
//
// An item is a strip of features for a block of rows. Blocks take the items in waves, and may split
// the inputs of those in the last wave, so as to fill it. A piece is a whole item or one split.
// Every order of addition is fixed.
#ifndef MHA_KERNELS_CUDA_QUANTIZED_LINEAR_PIECE_CUH_
#define MHA_KERNELS_CUDA_QUANTIZED_LINEAR_PIECE_CUH_

#include "mha/kernels/cuda/quantized_linear/fragment.cuh"
#include "mha/kernels/cuda/quantized_linear/maps.h"

namespace mha::quantized {

struct Schedule {
  unsigned row_blocks;
  unsigned whole_items, split_items, splits;
  unsigned pieces;
  int block_rows, chunks;
  float4* partial_sums;  // [split_items, tiles, splits, block rows / 8, 32]
  uint32_t* arrivals;    // [split_items, tiles]
};

struct QuantizedJob {
  mha_quantized_maps maps;  // if the plan uses the copy engine
  Schedule schedule;
  bool stores_pairs;
  mha_quantized_product product;
};

inline mha_status prepare_job(mha_context* ctx, const mha_quantized_product& p,
                              const mha_quantized_plan& plan, QuantizedJob* job) {
  job->product = p;
  job->stores_pairs = plan.stores_pairs;
  if (plan.uses_copy_engine) MHA_TRY(mha_quantized_describe(ctx, &p, &plan, &job->maps));
  Schedule& s = job->schedule;
  s.row_blocks = mha_ceil_div(p.rows, plan.rows);
  const unsigned items = mha_ceil_div(p.weight.tiles, plan.tiles) * s.row_blocks;
  s.block_rows = mha_quantized_block_rows(&p, &plan);
  s.splits = plan.splits;
  s.split_items = plan.splits > 1 ? items % ctx->gpu.sm_count : 0;
  s.whole_items = items - s.split_items;
  s.pieces = s.whole_items + s.split_items * s.splits;
  s.chunks = mha_ceil_div(p.weight.steps, MHA_CHUNK_STEPS);
  s.arrivals = ctx->counters;
  if (s.split_items == 0) return MHA_OK;
  const size_t piece_bytes = sizeof(float) * plan.rows * plan.tiles * MHA_TILE_FEATURES;
  void* partial_sums = nullptr;
  MHA_TRY(mha_scratch_take(ctx, piece_bytes * s.split_items * s.splits, &partial_sums));
  s.partial_sums = static_cast<float4*>(partial_sums);
  return MHA_OK;
}

// A run of chunks.
struct Share {
  // The first few parts take one more.
  __device__ __forceinline__ Share part(int index, unsigned parts) const {
    const int each = count / parts;
    const int longer = count - each * parts;
    return {first + index * each + mha_min32(index, longer), each + (index < longer)};
  }

  int first, count;
};

// Neighbours take the row blocks of one strip, so that they share its weights in L2.
struct Piece {
  __device__ __forceinline__ Piece(const Schedule& s, unsigned index) : chunks{0, s.chunks} {
    if (index >= s.whole_items) {
      split = (index - s.whole_items) / s.split_items;
      index -= split * s.split_items;
      split_item = index - s.whole_items;
      chunks = chunks.part(split, s.splits);
    }
    strip = s.row_blocks == 1 ? index : index / s.row_blocks;
    first_row = (index - strip * s.row_blocks) * s.block_rows;
  }

  int strip, first_row;
  Share chunks;
  int split_item = -1;
  unsigned split = 0;
};

// A place in a ring of stages, and the parity of the lap.
template <int kStages>
struct RingCursor {
  __device__ __forceinline__ void advance() {
    stage = stage == kStages - 1 ? 0 : stage + 1;
    parity ^= stage == 0;
  }

  int stage = 0;
  uint32_t parity = 0;
};

__device__ __forceinline__ float4 quad_at(const float* sums) {
  return make_float4(sums[0], sums[1], sums[2], sums[3]);
}

__device__ __forceinline__ void add_quad(float* sums, float4 term) {
  sums[0] += term.x;
  sums[1] += term.y;
  sums[2] += term.z;
  sums[3] += term.w;
}

// The splits of an item meet in the scratch. True for a whole item, and in the last of the splits'
// warps to arrive, which then holds the sum of all, added in the order of the splits.
template <int kTiles, int kCount>
__device__ __forceinline__ bool merge_splits(const Schedule& s, const Piece& piece, int warp,
                                             float (&sums)[kCount]) {
  if (piece.split_item < 0) return true;
  constexpr int kQuads = kCount / 4;
  const int lane = threadIdx.x % 32;
  const int meeting = piece.split_item * kTiles + warp;
  float4* partial = s.partial_sums + meeting * s.splits * kQuads * 32 + lane;
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    partial[(piece.split * kQuads + i) * 32] = quad_at(&sums[4 * i]);
  }
  __syncwarp();
  if (!__any_sync(kAllLanes, lane == 0 && arrive_last(&s.arrivals[meeting], s.splits))) {
    return false;
  }
  __syncwarp();
  // The first two terms commute, so either may stay where it is.
  const bool stays = piece.split < 2;
#pragma unroll
  for (float& sum : sums) sum = stays ? sum : 0.0F;
  constexpr int kAtOnce = kQuads > 4 ? 1 : 8 / kQuads;  // splits in one trip to L2
#pragma unroll 1
  for (unsigned first = 0; first < s.splits; first += kAtOnce) {
    if (kAtOnce == 1 && stays && first == piece.split) continue;
#pragma unroll
    for (int n = 0; n < kAtOnce * kQuads; ++n) {
      const unsigned split = first + n / kQuads;
      const bool wanted = kAtOnce == 1 || (split < s.splits && !(stays && split == piece.split));
      const float4 term = wanted ? __ldcg(&partial[(first * kQuads + n) * 32]) : float4{};
      add_quad(&sums[4 * (n % kQuads)], term);
    }
  }
  return true;
}

}  // namespace mha::quantized

#endif  // MHA_KERNELS_CUDA_QUANTIZED_LINEAR_PIECE_CUH_
