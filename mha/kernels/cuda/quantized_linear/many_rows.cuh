// The 4-bit product for many rows on Hopper, whose cost should be that of the tensor cores.
//
// A block computes its pieces transposed: each of its first kTiles warps expands 16 features of the
// weight into the registers that wgmma takes as its first operand, and x is the second. One more
// warp has the copy engine stream x, levels and scales through a ring of stages, a chunk in each.
// The ring runs on from one piece to the next.
#ifndef MHA_KERNELS_CUDA_QUANTIZED_LINEAR_MANY_ROWS_CUH_
#define MHA_KERNELS_CUDA_QUANTIZED_LINEAR_MANY_ROWS_CUH_

#include "mha/kernels/cuda/launch.cuh"
#include "mha/kernels/cuda/ptx_hopper.cuh"
#include "mha/kernels/cuda/quantized_linear/output.cuh"

namespace mha::quantized {

template <typename Element, int kTileCount, int kRowCount>
struct ManyRows {
  using T = Element;
  static constexpr int kTiles = kTileCount;
  static constexpr int kRows = kRowCount;
  // The sums of tall blocks need the registers of the loader, which must then be a warpgroup.
  static constexpr bool kIsTall = kRows > 64;
  static constexpr int kThreads = 32 * kTiles + (kIsTall ? 128 : 32);
  // Where two blocks fit an SM, the next kernel's can get ready while this one runs.
  static constexpr int kBlocks = kTiles == 8 && !kIsTall ? 2 : 1;

  struct Stage {
    uint16_t x[MHA_CHUNK_STEPS][kRows * MHA_STEP_INPUTS];
    uint4 levels[kTiles][MHA_CHUNK_STEPS][32];
    uint2 scales[kTiles * 4 * 8];  // [tiles, groups in a chunk, 8]
  };

  // More than four gain nothing.
  static constexpr int kStages = 4 * sizeof(Stage) < 227 * 1024 ? 4 : 3;

  struct Shared {
    Stage stages[kStages];
    uint64_t full[kStages], empty[kStages];
  };

  struct Cursor : RingCursor<kStages> {
    __device__ __forceinline__ Stage& data() const {
      return shared_memory<Shared>()->stages[this->stage];
    }
    __device__ __forceinline__ uint64_t* full() const {
      return &shared_memory<Shared>()->full[this->stage];
    }
    __device__ __forceinline__ uint64_t* empty() const {
      return &shared_memory<Shared>()->empty[this->stage];
    }
  };
};

// The work of the loading warp.
template <typename C>
__device__ __forceinline__ void load_pieces(const QuantizedJob& job) {
  const mha_quantized_maps& maps = job.maps;
  const int groups = MHA_CHUNK_INPUTS >> job.product.weight.group_shift;
  const int tiles = C::kTiles >> job.product.gated;
  const int bytes = 2 * MHA_CHUNK_INPUTS * job.schedule.block_rows +
                    C::kTiles * (MHA_CHUNK_STEPS * kStepBytes + groups * kGroupBytes);
  typename C::Cursor at;
  prefetch_tensor_map(&maps.x);
  prefetch_tensor_map(&maps.levels);
  prefetch_tensor_map(&maps.scales);
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < job.schedule.pieces; index += gridDim.x) {
    const Piece piece(job.schedule, index);
    const int tile = piece.strip * tiles;
    if (index == blockIdx.x) wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < piece.chunks.count; ++i) {
      const int chunk = piece.chunks.first + i;
      typename C::Stage& stage = at.data();
      mbarrier_wait(at.empty(), at.parity ^ 1);
      if (elect_one()) {
        mbarrier_arrive_and_expect(at.full(), bytes);
        tma_load(stage.levels, &maps.levels, chunk * MHA_CHUNK_STEPS * MHA_STEP_WORDS, tile, 0, 0,
                 at.full());
        tma_load(stage.scales, &maps.scales, chunk * groups * MHA_TILE_FEATURES, tile, 0, 0,
                 at.full());
#pragma unroll
        for (int step = 0; step < MHA_CHUNK_STEPS; ++step) {
          tma_load(stage.x[step], &maps.x, chunk * MHA_CHUNK_INPUTS + step * MHA_STEP_INPUTS,
                   piece.first_row, 0, 0, at.full());
        }
      }
      at.advance();
    }
  }
  let_next_kernel_start();
}

// A lane's share of one step of the weight. It is read early, so that expanding it never waits.
template <typename C>
class StepReader {
 public:
  __device__ __forceinline__ StepReader(const LanePlace<C::kTiles>& place, int group_shift)
      : place_(place),
        group_shift_(group_shift),
        first_pair_(8 * place.slot * (MHA_CHUNK_INPUTS >> group_shift) + place.lane_in_tile / 4) {}

  __device__ __forceinline__ void read(const typename C::Stage& stage, int step) {
    words_ = stage.levels[place_.slot][step][place_.lane_in_tile];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int group = (MHA_STEP_INPUTS * step + 32 * half) >> group_shift_;
      pairs_[half] = stage.scales[first_pair_ + 8 * group];
    }
  }

  __device__ __forceinline__ void expand(uint32_t (&a)[4][4]) const {
    const Group<typename C::T> first(pairs_[0]);
    const Group<typename C::T> second(pairs_[1]);
    first.expand(words_.x, a[0]);
    first.expand(words_.y, a[1]);
    second.expand(words_.z, a[2]);
    second.expand(words_.w, a[3]);
  }

 private:
  LanePlace<C::kTiles> place_;
  int group_shift_, first_pair_;
  uint4 words_ = {};
  uint2 pairs_[2] = {};
};

template <typename T, int kCount>
__device__ __forceinline__ void start_step(float (&sums)[kCount], uint32_t (&a)[4][4],
                                           const uint16_t* x) {
  // Swizzled rows of 128 bytes, in groups of eight that lie 1024 bytes apart.
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{1024 >> 4} << 32;
  const uint32_t address = shared_address(x) >> 4;
#pragma unroll
  for (int i = 0; i < 16; ++i) pin(a[i / 4][i % 4]);
  wgmma_fence();
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    wgmma<T, false, false>(sums, &a[j][0], kLayout | (address + 2 * j), true);
  }
  wgmma_commit();
}

// A step's weights are expanded while the tensor cores work on those of the step before.
template <typename C>
__device__ __forceinline__ void sum_chunks(int chunks, typename C::Cursor& at,
                                           StepReader<C>& weight, float (&sums)[C::kRows / 2]) {
  const bool releases = threadIdx.x % 32 == 0;
  typename C::Cursor previous;
  uint32_t even[4][4];
  uint32_t odd[4][4];
  mbarrier_wait(at.full(), at.parity);
  weight.read(at.data(), 0);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    weight.expand(even);
    weight.read(at.data(), 1);
    start_step<typename C::T>(sums, even, at.data().x[0]);
    wgmma_wait<1>();
    if (chunk > 0 && releases) mbarrier_arrive(previous.empty());
    weight.expand(odd);
    previous = at;
    at.advance();
    start_step<typename C::T>(sums, odd, previous.data().x[1]);
    if (chunk + 1 < chunks) {
      mbarrier_wait(at.full(), at.parity);
      weight.read(at.data(), 0);
    }
    wgmma_wait<1>();
  }
  wgmma_wait<0>();
#pragma unroll
  for (float& sum : sums) pin(sum);
  if (releases) mbarrier_arrive(previous.empty());
}

// The work of the other warps.
template <typename C>
__device__ __forceinline__ void multiply_pieces(const QuantizedJob& job, int warp) {
  const mha_quantized_product& p = job.product;
  const LanePlace<C::kTiles> place(p.gated, warp);
  StepReader<C> weight(place, p.weight.group_shift);
  typename C::Cursor at;
  wait_for_previous_kernel();
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < job.schedule.pieces; index += gridDim.x) {
    const Piece piece(job.schedule, index);
    const ColumnPair<typename C::T> columns(job, piece, place.column(p.gated, piece));
    float sums[C::kRows / 2] = {};
    sum_chunks<C>(piece.chunks.count, at, weight, sums);
    if (merge_splits<C::kTiles>(job.schedule, piece, warp, sums)) {
      columns.store(sums);
    }
  }
}

template <typename C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks)
    many_rows_kernel(const __grid_constant__ QuantizedJob job) {
  if constexpr (kHasWgmma) {
    if (threadIdx.x == 0) {
      auto& shared = *shared_memory<typename C::Shared>();
      for (uint64_t& full : shared.full) mbarrier_init(&full, 1);
      for (uint64_t& empty : shared.empty) mbarrier_init(&empty, C::kTiles);
      fence_async_shared();
    }
    __syncthreads();
    // The shuffle shows the compiler that a warp stays together, without which it serialises wgmma.
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    if (warp >= C::kTiles) {
      if constexpr (C::kIsTall) shrink_registers<32>();
      if (warp == C::kTiles) load_pieces<C>(job);
    } else {
      if constexpr (C::kIsTall) grow_registers<C::kTiles == 8 ? 232 : 160>();
      multiply_pieces<C>(job, warp);
    }
  }
}

template <typename C>
mha_status launch_many_rows(mha_context* ctx, const mha_quantized_product& p,
                            const mha_quantized_plan& plan) {
  QuantizedJob job = {};
  MHA_TRY(prepare_job(ctx, p, plan, &job));
  const dim3 grid(mha_min(job.schedule.pieces, ctx->gpu.sm_count));
  return launch(ctx, many_rows_kernel<C>, {grid, C::kThreads, sizeof(typename C::Shared), true},
                job);
}

template <typename T>
mha_status many_rows(mha_context* ctx, const mha_quantized_product& p,
                     const mha_quantized_plan& plan) {
#define MHA_SHAPE(kTiles, kRows, chunk_ns)                                 \
  if (plan.tiles == (kTiles) && plan.rows == (kRows)) {                    \
    return launch_many_rows<ManyRows<T, (kTiles), (kRows)>>(ctx, p, plan); \
  }
  MHA_MANY_ROWS_SHAPES(MHA_SHAPE)
#undef MHA_SHAPE
  return mha_context_fail(ctx, MHA_UNSUPPORTED, "no kernel has blocks of this shape");
}

}  // namespace mha::quantized

#endif  // MHA_KERNELS_CUDA_QUANTIZED_LINEAR_MANY_ROWS_CUH_
