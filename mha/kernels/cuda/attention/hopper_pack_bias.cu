// Turns a boolean mask, or a bias that the copy engine cannot read, or both, into one bias that it
// can. That pays where several heads or sequences share them.
#include "mha/kernels/attention_mask.h"
#include "mha/kernels/cuda/attention/hopper_plan.h"
#include "mha/kernels/cuda/launch.cuh"
#include "mha/kernels/cuda/ptx.cuh"
#include "mha/private/divider.h"

namespace mha::hopper {
namespace {

constexpr int kThreads = 256;

struct PackParams {
  mha_score_view bias, mask;
  uint4* packed;
  mha_hopper_extent extent;
  int row_chunks, chunks;  // of 8 keys
  mha_divider by_row_chunks, by_queries, by_heads;
  uint16_t minus_infinity;
};

// Eight elements from `key` on. Past the row's end the last one repeats.
template <typename Element>
struct alignas(8 * sizeof(Element)) Chunk {
  Element elements[8];

  static __device__ __forceinline__ Chunk load(const mha_score_view& view, int batch, int head,
                                               int query, int key, int keys) {
    const Element* first =
        static_cast<const Element*>(view.data) + mha_score_index(&view, batch, head, query, key);
    if (view.key == 1 && key + 8 <= keys && mha_is_aligned(first, sizeof(Chunk))) {
      using Bits = std::conditional_t<sizeof(Element) == 1, uint2, uint4>;
      const Bits bits = *reinterpret_cast<const Bits*>(first);
      return bit_cast<Chunk>(bits);
    }
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < 8; ++i) chunk.elements[i] = first[min(i, keys - 1 - key) * view.key];
    return chunk;
  }
};

// A thread for each chunk.
__global__ void __launch_bounds__(kThreads) pack_bias(const __grid_constant__ PackParams p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (index >= p.chunks) return;
  const int row = static_cast<int>(mha_quotient(index, p.by_row_chunks));
  const int slice = static_cast<int>(mha_quotient(row, p.by_queries));
  const int batch = static_cast<int>(mha_quotient(slice, p.by_heads));
  const int head = slice - batch * p.extent.heads;
  const int query = row - slice * p.extent.tokens;
  const int key = (index - row * p.row_chunks) * 8;
  Chunk<uint16_t> bias = {};
  if (p.bias.data != nullptr)
    bias = Chunk<uint16_t>::load(p.bias, batch, head, query, key, p.extent.dim);
  if (p.mask.data != nullptr) {
    const auto mask = Chunk<uint8_t>::load(p.mask, batch, head, query, key, p.extent.dim);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (mask.elements[i] == 0) bias.elements[i] = p.minus_infinity;
    }
  }
  p.packed[index] = bit_cast<uint4>(bias);
}

}  // namespace
}  // namespace mha::hopper

mha_status mha_hopper_pack_bias(mha_context* ctx, mha_attention_problem* p) {
  using namespace mha::hopper;
  const mha_hopper_extent extent = mha_hopper_bias_extent(p);
  const int64_t row = mha_round_up(extent.dim, 8);
  const int64_t slice = row * extent.tokens;
  const int64_t elements = slice * extent.heads * extent.batch;
  void* packed = nullptr;
  MHA_TRY(mha_scratch_take(ctx, 2 * elements, &packed));
  const PackParams params = {p->bias,
                             p->mask,
                             static_cast<uint4*>(packed),
                             extent,
                             static_cast<int>(row / 8),
                             static_cast<int>(elements / 8),
                             mha_divider_of(row / 8),
                             mha_divider_of(extent.tokens),
                             mha_divider_of(extent.heads),
                             static_cast<uint16_t>(p->dtype == MHA_F16 ? 0xFC00 : 0xFF80)};
  p->mask = {};
  p->bias = {
      packed, p->dtype, extent.batch > 1 ? slice * extent.heads : 0, extent.heads > 1 ? slice : 0,
      row,    1};
  const dim3 grid = mha::grid_for(mha_ceil_div(params.chunks, kThreads));
  return mha::launch(ctx, pack_bias, {grid, kThreads, 0, true}, params);
}
