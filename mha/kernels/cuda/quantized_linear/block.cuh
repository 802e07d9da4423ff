// A block's part of the product in the kernel for few rows, and how its sums become out.
//
// The sums first go through shared memory, which turns them back into rows and brings gates and
// their partners together. If several blocks split the steps, they meet again in the scratch, where
// the last to arrive adds them up. Every order of addition is fixed.
#ifndef MHA_KERNELS_CUDA_QUANTIZED_LINEAR_BLOCK_CUH_
#define MHA_KERNELS_CUDA_QUANTIZED_LINEAR_BLOCK_CUH_

#include "mha/kernels/cuda/launch.cuh"
#include "mha/kernels/cuda/quantized_linear/fragment.cuh"
#include "mha/kernels/cuda/quantized_linear/plan.h"

namespace mha {

struct QuantizedJob {
  mha_quantized_product product;
  unsigned row_blocks;
  // Each of the parts that share the inputs takes part_units of them; the first few take one more.
  int part_units, longer_parts;
  bool stores_vectors;
  float4* partial_sums;  // with splits: [gridDim.x, gridDim.y, block rows, block features / 4]
  uint32_t* arrivals;    // [gridDim.x]
};

// The inputs are cut into `units`, and one block divides its own among `parts`.
inline mha_status prepare_job(mha_context* ctx, const mha_quantized_product& p,
                              const mha_quantized_plan& plan, int units, int parts,
                              QuantizedJob* job, dim3* grid) {
  const unsigned row_blocks = mha_ceil_div(p.rows, plan.rows);
  *grid = dim3(mha_ceil_div(p.weight.tiles, plan.tiles) * row_blocks, plan.splits);
  void* partial_sums = nullptr;
  if (plan.splits > 1) {
    const size_t block_bytes = sizeof(float) * plan.rows * plan.tiles * MHA_TILE_FEATURES;
    MHA_TRY(mha_scratch_take(ctx, block_bytes * grid->x * grid->y, &partial_sums));
  }
  parts *= plan.splits;
  *job = {p,
          row_blocks,
          units / parts,
          units % parts,
          plan.stores_vectors,
          static_cast<float4*>(partial_sums),
          ctx->counters};
  return MHA_OK;
}

// The run of units that one part takes.
struct Share {
  __device__ __forceinline__ Share(const QuantizedJob& job, int part)
      : first(part * job.part_units + mha_min32(part, job.longer_parts)),
        count(job.part_units + (part < job.longer_parts)) {}
  int first, count;
};

template <typename T, int kTiles, int kRows>
class QuantizedBlock {
 public:
  static constexpr int kFeatures = kTiles * MHA_TILE_FEATURES;
  static constexpr int kSumStride = kFeatures + 4;  // padded against bank conflicts
  static constexpr int kSumBytes = sizeof(float) * kRows * kSumStride;

  __device__ __forceinline__ explicit QuantizedBlock(const QuantizedJob& job)
      : strip(job.row_blocks == 1 ? blockIdx.x : blockIdx.x / job.row_blocks),
        first_row((blockIdx.x - strip * job.row_blocks) * kRows),
        rows(mha_min32(job.product.rows - first_row, kRows)),
        job_(job) {}

  // When gated, the first half of the slots are gates and the second what they multiply. Slots past
  // the end repeat the last tile, and are not stored.
  __device__ __forceinline__ int tile(int slot) const {
    const int tiles = job_.product.weight.tiles;
    if (!job_.product.gated) return mha_min32(strip * kTiles + slot, tiles - 1);
    constexpr int kHalf = kTiles / 2;
    return mha_min32(strip * kHalf + slot % kHalf, tiles / 2 - 1) + slot / kHalf * (tiles / 2);
  }

  // Puts a warp's sums of one tile, laid out as mma's, into copy `copy` of the block's.
  static __device__ __forceinline__ void share(int copy, int slot, const float* sums) {
    const int lane = threadIdx.x % 32;
    float* first = shared_sums(copy, 2 * (lane % 4), MHA_TILE_FEATURES * slot + 2 * (lane / 4));
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const int at = 4 * (i / 2) + i % 2;
      *reinterpret_cast<float2*>(first + (8 * (i / 2) + i % 2) * kSumStride) =
          make_float2(sums[at], sums[at + 2]);
    }
  }

  // All threads call this, after share().
  __device__ __forceinline__ void finish(int copies) const {
    __syncthreads();
    if (gridDim.y == 1 || merge_splits(copies)) store(gridDim.y == 1 ? copies : 1);
  }

  const int strip, first_row, rows;

 private:
  static __device__ __forceinline__ float* shared_sums(int copy, int row, int feature) {
    return shared_memory<float>() + (copy * kRows + row) * kSumStride + feature;
  }

  static __device__ __forceinline__ float4 add(float4 a, float4 b) {
    return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
  }

  // Four loads at a time, with no loop for a remainder.
  template <typename Term>
  static __device__ __forceinline__ float4 add_up(int count, Term term) {
    float4 sum = {};
#pragma unroll 1
    for (int first = 0; first < count; first += 4) {
      float4 terms[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < count) terms[i] = term(first + i);
      }
      sum = add(add(add(sum, terms[0]), terms[1]), add(terms[2], terms[3]));
    }
    return sum;
  }

  static __device__ __forceinline__ float4 block_sum(int copies, int row, int feature) {
    return add_up(copies, [&](int copy) {
      return *reinterpret_cast<const float4*>(shared_sums(copy, row, feature));
    });
  }

  // True in the last of the blocks to arrive, whose first copy then holds the sums of all.
  __device__ __forceinline__ bool merge_splits(int copies) const {
    constexpr int kQuads = kFeatures / 4;
    float4* partial = job_.partial_sums + blockIdx.x * gridDim.y * kRows * kQuads;
#pragma unroll 1
    for (int quad = threadIdx.x; quad < rows * kQuads; quad += blockDim.x) {
      partial[blockIdx.y * kRows * kQuads + quad] =
          block_sum(copies, quad / kQuads, quad % kQuads * 4);
    }
    __syncthreads();
    const bool is_last = threadIdx.x == 0 && arrive_last(&job_.arrivals[blockIdx.x], gridDim.y);
    if (!__syncthreads_or(is_last)) return false;
#pragma unroll 1
    for (int quad = threadIdx.x; quad < rows * kQuads; quad += blockDim.x) {
      *reinterpret_cast<float4*>(shared_sums(0, quad / kQuads, quad % kQuads * 4)) = add_up(
          gridDim.y, [&](int split) { return __ldcg(&partial[split * kRows * kQuads + quad]); });
    }
    __syncthreads();
    return true;
  }

  __device__ __forceinline__ float4 load_bias(int feature) const {
    const mha_quantized_product* p = &job_.product;
    if (p->bias.data == nullptr) return {};
    const auto load = [&](auto* bias) {
      const int64_t step = p->bias.stride[0];
      bias += feature * step;
      return make_float4(to_float(bias[0]), to_float(bias[step]), to_float(bias[2 * step]),
                         to_float(bias[3 * step]));
    };
    return p->bias.dtype == MHA_F32 ? load(static_cast<const float*>(p->bias.data))
                                    : load(static_cast<const T*>(p->bias.data));
  }

  __device__ __forceinline__ uint2* four_at(const mha_tensor& t, int row, int column) const {
    return reinterpret_cast<uint2*>(static_cast<T*>(t.data) + (first_row + row) * t.stride[0] +
                                    column);
  }

  // A thread stores four columns at a time.
  __device__ __forceinline__ void store(int copies) const {
    if (!job_.stores_vectors) return store_singly(copies);
    const mha_quantized_product& p = job_.product;
    const int width = kFeatures >> p.gated;
#pragma unroll 1
    for (int item = 4 * threadIdx.x; item < rows * width; item += 4 * blockDim.x) {
      const int row = (item << p.gated) / kFeatures;
      const int feature = item - row * width;
      const int column = strip * width + feature;
      if (column >= p.columns) continue;
      const uint2 residual = p.residual.data ? *four_at(p.residual, row, column) : uint2{};
      float4 y = add(load_bias(column), block_sum(copies, row, feature));
      if (p.gated) {
        y = gate(y, add(load_bias(p.columns + column), block_sum(copies, row, width + feature)));
      }
      const float2 low = unpack<T>(residual.x);
      const float2 high = unpack<T>(residual.y);
      *four_at(p.out, row, column) =
          make_uint2(pack<T>(y.x + low.x, y.y + low.y), pack<T>(y.z + high.x, y.w + high.y));
    }
  }

  static __device__ __forceinline__ float4 gate(float4 g, float4 up) {
    return make_float4(fast_silu(g.x) * up.x, fast_silu(g.y) * up.y, fast_silu(g.z) * up.z,
                       fast_silu(g.w) * up.w);
  }

  __device__ __forceinline__ void store_singly(int copies) const {
    const mha_quantized_product& p = job_.product;
    const int width = kFeatures >> p.gated;
#pragma unroll 1
    for (int item = threadIdx.x; item < rows * kFeatures; item += blockDim.x) {
      const int row = item / kFeatures;
      const int feature = item % kFeatures;
      if (feature >= width || strip * width + feature >= p.columns) continue;
      float sum = 0;
      float up_sum = 0;
#pragma unroll 1
      for (int copy = 0; copy < copies; ++copy) {
        sum += *shared_sums(copy, row, feature);
        up_sum += *shared_sums(copy, row, kFeatures - width + feature);
      }
      mha_quantized_finish(&p, first_row + row, strip * width + feature, sum, up_sum);
    }
  }

  const QuantizedJob& job_;
};

}  // namespace mha

#endif  // MHA_KERNELS_CUDA_QUANTIZED_LINEAR_BLOCK_CUH_
