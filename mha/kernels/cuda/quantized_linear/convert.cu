// The kernels of one item for each thread: packing, expanding, and gating an ordinary product.
#include "mha/kernels/cuda/launch.cuh"
#include "mha/kernels/cuda/quantized_linear/fragment.cuh"

namespace mha {
namespace {

constexpr int kThreads = 256;

template <typename Run>
__device__ __forceinline__ void for_each_item(int64_t items, Run run) {
  wait_for_previous_kernel();
  for (int64_t item = blockIdx.x * kThreads + threadIdx.x; item < items;
       item += gridDim.x * kThreads) {
    run(item);
  }
}

__global__ void __launch_bounds__(kThreads) convert_kernel(const mha_conversion c) {
  for_each_item(mha_conversion_items(&c), [&](int64_t item) {
    if (c.task == MHA_FIT_SCALES) {
      mha_fit_scale(&c, item);
    } else if (c.task == MHA_PACK_LEVELS) {
      mha_pack_word(&c, item);
    } else {
      mha_expand_item(&c, item / (c.packed.inputs / 8), item % (c.packed.inputs / 8) * 8);
    }
  });
}

// Expansion at the speed of memory, for a large product. A thread takes the four words that hold 16
// inputs of two features; blockIdx.x is the tile.
template <typename T>
__device__ __forceinline__ void expand_words(const mha_conversion& c) {
  const mha_packed_weight& w = c.packed;
  const int feature = blockIdx.x * MHA_TILE_FEATURES + threadIdx.x / 32 * 2;
  const int input = (blockIdx.y * 32 + threadIdx.x % 32) * 16;
  if (input >= w.inputs) return;
  const uint32_t* words = w.levels + mha_level_place(&w, feature, input).word;
  const T* scales =
      static_cast<const T*>(w.scales) + mha_scale_place(&w, feature, input >> w.group_shift);
  const Group<T> group(*reinterpret_cast<const uint2*>(scales));
  uint32_t a[4][4];
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) group.expand(words[4 * lane], a[lane]);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (feature + i % 2 >= w.features) continue;
    T* row = static_cast<T*>(c.dense.data) + (feature + i % 2) * c.dense.stride[0];
    *reinterpret_cast<uint4*>(row + input + i / 2 * 8) =
        make_uint4(a[0][i], a[1][i], a[2][i], a[3][i]);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) expand_kernel(const mha_conversion c) {
  wait_for_previous_kernel();
  if constexpr (kHasMma) expand_words<T>(c);  // bf16 arithmetic is as new as mma
}

struct GateParams {
  mha_quantized_product product;
  mha_tensor sums;
};

__global__ void __launch_bounds__(kThreads) gate_kernel(const GateParams params) {
  const mha_quantized_product& p = params.product;
  for_each_item(int64_t{p.rows} * p.columns,
                [&](int64_t item) { mha_quantized_gate_item(&p, &params.sums, item); });
}

}  // namespace
}  // namespace mha

mha_status mha_quantized_convert_cuda(mha_context* ctx, const mha_conversion* c) {
  using namespace mha;
  const mha_tensor& dense = c->dense;
  const dim3 grid(c->packed.tiles, mha_ceil_div(c->packed.inputs, 32 * 16));
  if (c->task != MHA_EXPAND || dense.dtype == MHA_F32 || dense.dtype != c->packed.dtype ||
      !mha_tensor_is_contiguous(dense) || !mha_is_aligned(dense.data, 16) || grid.y > 65535 ||
      mha_cuda_built_architecture(ctx) < 80) {
    return launch(ctx, convert_kernel, striding_shape(mha_conversion_items(c), kThreads), *c);
  }
  return with_half_type(ctx, dense.dtype, [&](auto zero) {
    return launch(ctx, expand_kernel<decltype(zero)>, {grid, kThreads, 0, true}, *c);
  });
}

mha_status mha_quantized_gate_cuda(mha_context* ctx, const mha_quantized_product* p,
                                   const mha_tensor* sums) {
  using namespace mha;
  return launch(ctx, gate_kernel, striding_shape(int64_t{p->rows} * p->columns, kThreads),
                GateParams{*p, *sums});
}
