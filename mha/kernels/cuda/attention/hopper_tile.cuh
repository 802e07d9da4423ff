// Tiles of 16-bit elements in shared memory: loading them, multiplying them and storing results.
//
// A warpgroup's accumulator of 64 rows is a float array. Element i of a thread lies in row
// 16 * warp + lane / 4 + 8 * half_of(i) and column 2 * (lane % 4) + column_of(i).
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_TILE_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_TILE_CUH_

#include "mha/kernels/attention_mask.h"
#include "mha/kernels/cuda/attention/hopper_inputs.cuh"
#include "mha/kernels/cuda/attention/hopper_ring.cuh"

namespace mha::hopper {

__device__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// Panels of 64 columns. Within a row of a panel the eight 16-byte chunks are permuted by the row's
// number (the 128-byte swizzle), so that rows and columns alike are read without bank conflicts.
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanels = (kColumns + 63) / 64;
  static constexpr int kPanelBytes = kRows * 128;
  uint4 chunks[kPanels][kRows][8];

  __device__ __forceinline__ uint4* chunk(int row, int index) {
    return &chunks[index / 8][row][(index % 8) ^ (row % 8)];
  }

  // Where a lane points load_matrices or store_matrices for the 16 x 16 block at (row, 16 * step).
  __device__ __forceinline__ uint4* block(int row, int step) {
    return &chunks[step / 4][row + lane_index() % 16]
                  [(step % 4 * 2 + lane_index() / 16) ^ (lane_index() % 8)];
  }

  // One lane calls this. The barrier must expect sizeof(Tile) bytes.
  __device__ __forceinline__ void load(Source source, int batch, int head, int token,
                                       uint64_t* barrier, int column = 0) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      tma_load(chunks[panel], source.map, column + 64 * panel, token, head * source.head_step,
               batch * source.batch_step, barrier);
    }
  }

  static __device__ __forceinline__ void prefetch(Source source, int batch, int head, int token) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      tma_prefetch(source.map, 64 * panel, token, head * source.head_step,
                   batch * source.batch_step);
    }
  }

  __device__ __forceinline__ void clear_row(int row) {
#pragma unroll 1
    for (int index = 0; index < 8 * kPanels; ++index) *chunk(row, index) = make_uint4(0, 0, 0, 0);
  }

  // The wgmma descriptor of the part that starts at this row and panel; see advance().
  __device__ __forceinline__ uint32_t describe(int row = 0, int panel = 0) const {
    return (shared_address(chunks[panel][row]) & 0x3FFFF) >> 4 | (kPanelBytes >> 4) << 16;
  }
};

// Only a descriptor's low word varies. The high one says: swizzled, 8 rows every 1024 bytes.
__device__ __forceinline__ uint64_t advance(uint32_t descriptor, int bytes) {
  return uint64_t{1} << 62 | uint64_t{1024 >> 4} << 32 | (descriptor + (bytes >> 4));
}

// All threads of a computing warpgroup call this, each for its own row.
template <typename... Tiles>
__device__ __forceinline__ void clear_rows_if(bool clears, int row, Tiles&... tiles) {
  if (clears) (tiles.clear_row(row), ...);
  fence_async_shared();
  barrier_sync(warp_index() / 4, kGroupThreads);
}

// The loading warp fills the ring's next slot with a tile.
template <typename Tile, int kSlots>
__device__ __forceinline__ void load_next(Ring<kSlots>& ring, Cursor<kSlots>& at, Tile* tiles,
                                          Source source, int batch, int head, int token) {
  ring.wait_empty(at);
  if (elect_one()) {
    mbarrier_arrive_and_expect(&ring.full[at.slot], sizeof(Tile));
    tiles[at.slot].load(source, batch, head, token, &ring.full[at.slot]);
  }
  at.advance();
}

template <typename Register, int kCount>
__device__ __forceinline__ void pin_all(Register (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(registers[i]);
}

// Each product below is issued as one group, to be waited for with wgmma_wait.

// d = (64 rows of a, from `row`) * transpose(b)
template <typename T, int kRowsA, int kRowsB, int kDim>
__device__ __forceinline__ void multiply_rows(float (&d)[kRowsB / 2], const Tile<kRowsA, kDim>& a,
                                              int row, const Tile<kRowsB, kDim>& b) {
  const uint32_t from_a = a.describe(row);
  const uint32_t from_b = b.describe();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    wgmma<T, false, false>(d, advance(from_a, step % 4 * 32 + step / 4 * kRowsA * 128),
                           advance(from_b, step % 4 * 32 + step / 4 * kRowsB * 128), step > 0);
  }
  wgmma_commit();
}

// The same with a in registers.
template <typename T, int kRowsB, int kDim>
__device__ __forceinline__ void multiply_rows(float (&d)[kRowsB / 2], uint32_t (&a)[kDim / 4],
                                              const Tile<kRowsB, kDim>& b) {
  const uint32_t from_b = b.describe();
  pin_all(a);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    wgmma<T, false, false>(d, &a[4 * step],
                           advance(from_b, step % 4 * 32 + step / 4 * kRowsB * 128), step > 0);
  }
  wgmma_commit();
}

// d = a * b, plus d if `add`
template <typename T, int kRowsB, int kDim>
__device__ __forceinline__ void multiply(float (&d)[kDim / 2], uint32_t (&a)[kRowsB / 4],
                                         const Tile<kRowsB, kDim>& b, bool add) {
  const uint32_t from_b = b.describe();
  pin_all(a);
  pin_all(d);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kRowsB / 16; ++step) {
    wgmma<T, false, true>(d, &a[4 * step], advance(from_b, step * 2048), add || step > 0);
  }
  wgmma_commit();
}

// d = transpose(one panel of a) * (one panel of b)
template <typename T, int kRows, int kColumnsA, int kColumnsB>
__device__ __forceinline__ void multiply_columns(float (&d)[32], const Tile<kRows, kColumnsA>& a,
                                                 int panel_a, const Tile<kRows, kColumnsB>& b,
                                                 int panel_b) {
  const uint32_t from_a = a.describe(0, panel_a);
  const uint32_t from_b = b.describe(0, panel_b);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step) {
    wgmma<T, true, true>(d, advance(from_a, step * 2048), advance(from_b, step * 2048), step > 0);
  }
  wgmma_commit();
}

// An accumulator rounded to 16 bits is, with no shuffle, the a of the next product.
template <typename T, int kCount>
__device__ __forceinline__ void pack_all(uint32_t (&packed)[kCount / 2], const float (&d)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) packed[i] = pack<T>(d[2 * i], d[2 * i + 1]);
}

// Where a warp's 16 rows go in global memory, and how much of them exists there.
template <typename T>
struct Rows {
  T* first;
  int64_t stride;
  int rows, columns;
};

template <typename T>
__device__ __forceinline__ Rows<T> rows_of(const mha_token_view& view, int batch, int head,
                                           int token, int rows, int columns) {
  return {static_cast<T*>(view.data) + mha_token_index(&view, batch, token, head), view.token, rows,
          columns};
}

// A warp's own room for turning fragments into whole 128-byte lines.
using Staging = Tile<16, 64>;

// Stores the warp's part of an accumulator, its upper and lower eight rows each times a factor.
template <typename T, int kCount>
__device__ __forceinline__ void store_rows(const Rows<T>& to, const float (&d)[kCount], float upper,
                                           float lower, Staging& staging) {
  const int row = lane_index() / 8;
  const int chunk = lane_index() % 8;
  T* const mine = to.first + row * to.stride + 8 * chunk;
#pragma unroll
  for (int panel = 0; panel < (kCount + 31) / 32; ++panel) {
#pragma unroll
    for (int i = 32 * panel; i < 32 * panel + 32 && i < kCount; i += 8) {
      store_matrices(staging.block(0, i / 8 % 4), pack<T>(d[i] * upper, d[i + 1] * upper),
                     pack<T>(d[i + 2] * lower, d[i + 3] * lower),
                     pack<T>(d[i + 4] * upper, d[i + 5] * upper),
                     pack<T>(d[i + 6] * lower, d[i + 7] * lower));
    }
    __syncwarp();
#pragma unroll
    for (int down = 0; down < 16; down += 4) {
      const uint4 line = *staging.chunk(row + down, chunk);
      if (row + down < to.rows && 64 * panel + 8 * chunk < to.columns) {
        *reinterpret_cast<uint4*>(mine + down * to.stride + 64 * panel) = line;
      }
    }
    __syncwarp();
  }
}

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_TILE_CUH_
