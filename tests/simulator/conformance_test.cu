// Holds the simulator to the hardware. This file is built by nvcc for the GPU and by the host
// compiler for the simulator, and both must give exactly the results below: products use small
// integers, so nothing is rounded. The expected values share no code with the simulator.
#include <cudaTypedefs.h>

#include <algorithm>
#include <numeric>

#include "mha/kernels/cuda/launch.cuh"
#include "mha/kernels/cuda/ptx_hopper.cuh"
#include "tests/support/tester.h"

namespace {

using namespace mha;
using mha_test::Array;
using mha_test::Layout;
using Words = std::vector<uint32_t>;

struct Buffers {
  const uint32_t* in;
  uint32_t* out;
};

template <typename T>
constexpr mha_dtype kDtype = std::is_same_v<T, f16> ? MHA_F16 : MHA_BF16;

Words counting(size_t count) {
  Words words(count);
  std::iota(words.begin(), words.end(), 0);
  return words;
}

// a times the transpose of b.
std::vector<double> product(const Array& a, const Array& b) {
  Array d = Array::zeros({a.shape[0], b.shape[0]});
  for (int i = 0; i < a.shape[0]; ++i) {
    for (int j = 0; j < b.shape[0]; ++j) {
      for (int k = 0; k < a.shape[1]; ++k) d(i, j) += a(i, k) * b(j, k);
    }
  }
  return d.values;
}

template <int kLevel>
class Conformance : public mha_test::BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (ctx != nullptr && mha_cuda_built_architecture(ctx) < kLevel) {
      GTEST_SKIP() << "this GPU or build lacks these instructions";
    }
  }

  uint32_t* upload(const Words& words) {
    void* memory = bytes(4 * words.size());
    EXPECT_TRUE(ok(mha_context_upload(ctx, memory, words.data(), 4 * words.size())));
    return static_cast<uint32_t*>(memory);
  }

  Words download(const void* memory, size_t count) {
    Words words(count);
    EXPECT_TRUE(ok(mha_context_download(ctx, words.data(), memory, 4 * count)));
    return words;
  }

  // The output starts as zeros.
  Words run(void (*kernel)(Buffers), const LaunchShape& shape, size_t count, const Words& in = {}) {
    const Buffers buffers = {upload(in), upload(Words(count))};
    EXPECT_TRUE(ok(launch(ctx, kernel, shape, buffers)));
    return download(buffers.out, count);
  }
};

// ---- Every GPU

using Threads = Conformance<75>;

__global__ void exchange_in_warp(Buffers p) {
  const unsigned lane = threadIdx.x;
  uint32_t* out = p.out + 10 * lane;
  out[0] = __shfl_sync(kAllLanes, lane, lane + 11, 8);
  out[1] = __shfl_xor_sync(kAllLanes, lane, 9, 8);
  out[2] = __shfl_up_sync(kAllLanes, lane, 3, 16);
  out[3] = __shfl_down_sync(kAllLanes, lane, 3, 16);
  out[4] = __shfl_sync(kAllLanes, uint64_t{lane} << 32, 31 - lane) >> 32;
  out[5] = __ballot_sync(kAllLanes, lane % 3 == 0);
  out[6] = __any_sync(kAllLanes, lane == 7) + 2 * __all_sync(kAllLanes, lane != 7);
  const unsigned half = lane < 16 ? 0xFFFF : 0xFFFF0000;
  out[7] = __ballot_sync(half, lane % 2);
  out[8] = __all_sync(half, lane != 7);
  shared_memory<uint32_t>()[lane] = lane;
  __syncwarp();
  out[9] = shared_memory<uint32_t>()[lane ^ 21];
}

TEST_P(Threads, ShufflesAndVotes) {
  Words expected;
  for (uint32_t l = 0; l < 32; ++l) {
    expected.insert(expected.end(), {l / 8 * 8 + (l + 11) % 8, l & 8 ? l ^ 9 : l,
                                     l % 16 < 3 ? l : l - 3, l % 16 > 12 ? l : l + 3, 31 - l,
                                     0x49249249, 1, l < 16 ? 0xAAAA : 0xAAAA0000, l >= 16, l ^ 21});
  }
  EXPECT_EQ(run(exchange_in_warp, {1, 32, 128}, 320), expected);
}

// Warp 1 hands five values to warp 0 through one slot, and warp 2 leaves before the last barrier.
__global__ void meet_at_barriers(Buffers p) {
  uint32_t* slot = shared_memory<uint32_t>();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int votes = 100 * __syncthreads_count(lane < 3) +
                    10 * !!__syncthreads_or(threadIdx.x == 70) +
                    !!__syncthreads_and(threadIdx.x != 70);
  if (warp == 2) return;
  for (int turn = 0; turn < 5; ++turn) {
    if (warp == 1) {
      slot[lane] = 32 * turn + lane;
      barrier_arrive(1, 64);
      barrier_sync(2, 64);
    } else {
      barrier_sync(1, 64);
      p.out[32 * turn + lane] = slot[lane];
      barrier_arrive(2, 64);
    }
  }
  __syncthreads();
  if (threadIdx.x == 40) p.out[160] = votes;
}

TEST_P(Threads, Barriers) {
  Words expected = counting(160);
  expected.push_back(910);
  EXPECT_EQ(run(meet_at_barriers, {1, 96, 128}, 161), expected);
}

// Three blocks of each four leave a value with the first; the fourth just exits.
__global__ void meet_in_clusters(Buffers p) {
  const uint32_t rank = blockIdx.x % 4;
  if (rank == 3) return;
  cluster_arrive<false>();
  cluster_wait();
  float* values = in_first_block(shared_memory<float>());
  if (threadIdx.x == 40) values[rank] = static_cast<float>(blockIdx.x);
  __syncwarp();
  cluster_arrive();
  if (rank != 0) return;
  cluster_wait();
  if (threadIdx.x < 3)
    p.out[blockIdx.x / 4 * 3 + threadIdx.x] = static_cast<uint32_t>(values[threadIdx.x]);
}

TEST_P(Threads, Clusters) {
  if (mha_cuda_built_architecture(ctx) < 90) GTEST_SKIP() << "this GPU or build has no clusters";
  EXPECT_EQ(run(meet_in_clusters, {8, 64, 16, false, 4}, 6), Words({0, 1, 2, 4, 5, 6}));
}

// Blocks draw tickets, and take turns at a sum that depends on their order.
__global__ void take_turns(Buffers p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint32_t ticket = atomicAdd(&p.out[0], 1U);
  while (load_acquire(&p.out[1]) != ticket) __nanosleep(20);
  p.out[2] = 2 * p.out[2] + ticket % 2;
  add_release(&p.out[1], 1);
  if (arrive_last(&p.out[3], gridDim.x * gridDim.y)) p.out[4] = p.out[2];
  atomicMax(&p.out[5], blockIdx.x + 10 * blockIdx.y);
  atomicOr(&p.out[6], 1U << ticket);
  atomicInc(&p.out[7], 4U);
  atomicCAS(&p.out[8], 0U, 77U);
  atomicAdd(reinterpret_cast<float*>(&p.out[9]), 0.5F);
  atomicMin(reinterpret_cast<int*>(&p.out[10]), -static_cast<int>(ticket));
  atomicSub(&p.out[11], 1U);
  atomicExch(&p.out[12], 5U);
}

TEST_P(Threads, AtomicsAndFlags) {
  EXPECT_EQ(run(take_turns, {dim3(4, 3), 1, 0, true}, 13),
            (Words{12, 12, 0x555, 0, 0x555, 23, 0xFFF, 2, 77, 0x40C00000, -11U, -12U, 5}));
}

// Each line gives a result and what it should be. The input is 0, which the compiler cannot know.
__global__ void compute_known_answers(Buffers p) {
  const uint32_t zero = p.in[0], low = 0x83828100 + zero, high = 0x07060504;
  const float one = 1.0F + zero;
  const auto bits = [](float x) { return __float_as_uint(x); };
  const uint32_t answers[][2] = {
      {permute_bytes(low, high, 0x7C91), 0x0700FF81},
      {__byte_perm(low, high, 0x7C91), 0x07048181},
      {mask_and_fill(low, 0x0F0F0F0F, 0x64006400), 0x67026500},
      {__funnelshift_r(low, high, 40), 0x04838281},
      {__funnelshift_l(low, high, 8), 0x06050483},
      {__umulhi(low, 0x100), 0x83},
      {static_cast<uint32_t>(__popc(low) + 100 * __clz(zero) + 10000 * __ffs(low)), 93207},
      {bits(fast_exp2(3 * one)), bits(8)},
      {bits(fast_exp2(-130 * one)), 0},
      {bits(fast_exp2(-INFINITY * one)), 0},
      {bits(fast_tanh(-100 * one)), bits(-1.0F)},
      {fabsf(fast_tanh(0.5F * one) / 0.46211716F - 1) < 0x1p-11F ? 1U : 0U, 1},
      {bits(fast_reciprocal(4 * one)), bits(0.25F)},
      {bits(fast_reciprocal(__uint_as_float(zero + 0x400000))), bits(INFINITY)},
      {static_cast<uint32_t>(__float2int_rn(2.5F * one)), 2},
      {static_cast<uint32_t>(__float2int_rn(1e20F * one)), 0x7FFFFFFF},
      {static_cast<uint32_t>(__float2int_rn(NAN * one)), 0},
      {bits(max(NAN * one, 2.0F) + min(3.0F, NAN * one)), bits(5)},
      {pack<f16>(NAN * one, 65520 * one), 0x7C007FFF},
      {pack<bf16>(NAN * one, -one), 0xBF807FFF},
  };
  for (const auto& answer : answers) {
    p.out[p.out[63]++] = answer[0] ^ answer[1];
  }
}

TEST_P(Threads, Arithmetic) {
  Words expected(64);
  expected[63] = 20;
  EXPECT_EQ(run(compute_known_answers, {1, 1}, 64, {0}), expected);
}

template <typename T>
__global__ void convert(Buffers p) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  p.out[i] = __float_as_uint(unpack<T>(pack<T>(0, __uint_as_float(p.in[i]))).y);
}

// Every exponent, on and next to each place where a tie can lie.
TEST_P(Threads, Conversions) {
  Words in;
  for (uint32_t exponent = 0; exponent < 255; ++exponent) {
    for (uint32_t bit = 7; bit < 23; ++bit) {
      const uint32_t tie = bit % 2 << 31 | exponent << 23 | 1U << bit;
      in.insert(in.end(), {tie, tie + 1, tie - 1, tie | (2U << bit & 0x7FFFFF)});
    }
  }
  for (const mha_dtype dtype : {MHA_F16, MHA_BF16}) {
    Words expected = in;
    for (uint32_t& word : expected) {
      float value = 0;
      memcpy(&value, &word, 4);
      value = static_cast<float>(mha_test::Rounding(dtype)(value));
      memcpy(&word, &value, 4);
    }
    const auto kernel = dtype == MHA_F16 ? convert<f16> : convert<bf16>;
    EXPECT_EQ(run(kernel, {255, 64}, in.size(), in), expected) << mha_dtype_name(dtype);
  }
}

// ---- sm_80

using Ampere = Conformance<80>;

template <int kWords>
__global__ void copy_in_groups(Buffers p) {
  if constexpr (kHasMma) {
    uint32_t* tile = shared_memory<uint32_t>();
    const int at = 4 * threadIdx.x;
    copy_async(tile + at, p.in + at, threadIdx.x % 3 != 0);
    copy_async_commit();
    copy_async(tile + 128 + at, p.in + 128 + at, threadIdx.x % 3 != 1);
    copy_async_float(shared_memory<float>() + 256 + threadIdx.x,
                     reinterpret_cast<const float*>(p.in) + 256 + threadIdx.x);
    copy_async_commit();
    copy_async_commit();  // An empty group counts too.
    copy_async_wait<2>();
    for (int i = at; i < at + 4; ++i) p.out[i] = tile[i];
    copy_async_wait<1>();
    __syncthreads();
    for (int i = 128 + threadIdx.x; i < kWords; i += 32) p.out[i] = tile[i];
  }
}

TEST_P(Ampere, AsynchronousCopies) {
  Words expected = counting(288);
  for (int i = 0; i < 256; ++i) expected[i] *= i % 128 / 4 % 3 != i / 128;
  EXPECT_EQ(run(copy_in_groups<288>, {1, 32, 4 * 288}, 288, counting(288)), expected);
}

template <typename T>
__global__ void subtract(Buffers p) {
  if constexpr (kHasMma) p.out[0] = subtract_pairs<T>(p.in[0], p.in[1]);
}

// (1027, 1) - (1024, 1) and (131, 1) - (128, 2).
TEST_P(Ampere, SubtractPairs) {
  EXPECT_EQ(run(subtract<f16>, {1, 1}, 1, {0x3C006403, 0x3C006400}), Words{0x00004200});
  EXPECT_EQ(run(subtract<bf16>, {1, 1}, 1, {0x3F804303, 0x40004300}), Words{0xBF804040});
}

template <bool kTranspose>
__global__ void load_numbered_matrices(Buffers p) {
  uint16_t* tile = shared_memory<uint16_t>();
  for (int i = threadIdx.x; i < 256; i += 32) tile[i] = i;
  __syncwarp();
  uint32_t r[4];
  load_matrices<kTranspose>(r, tile + 8 * (31 - threadIdx.x));
  for (int i = 0; i < 4; ++i) p.out[4 * threadIdx.x + i] = r[i];
}

TEST_P(Ampere, LoadMatrices) {
  const auto at = [](int matrix, int row, int column) {
    return 8 * (31 - 8 * matrix - row) + column;
  };
  Words plain, transposed;
  for (int i = 0; i < 128; ++i) {
    const int matrix = i % 4, g = i / 16, c = i / 4 % 4 * 2;
    plain.push_back(at(matrix, g, c) | at(matrix, g, c + 1) << 16);
    transposed.push_back(at(matrix, c, g) | at(matrix, c + 1, g) << 16);
  }
  EXPECT_EQ(run(load_numbered_matrices<false>, {1, 32, 512}, 128), plain);
  EXPECT_EQ(run(load_numbered_matrices<true>, {1, 32, 512}, 128), transposed);
}

// a has 16 rows and b has 8, of eight words each: pairs of 16-bit values, or floats.
struct Matrices {
  const uint32_t *a, *b;
  float* d;
};

template <typename T>
__global__ void multiply_in_warp(Matrices p) {
  if constexpr (kHasMma) {
    const int g = threadIdx.x / 4, t = threadIdx.x % 4;
    uint32_t a[4];
    for (int i = 0; i < 4; ++i) a[i] = p.a[8 * (g + 8 * (i % 2)) + t + 4 * (i / 2)];
    float d[4] = {100, 100, 100, 100};
    const uint32_t b0 = p.b[8 * g + t], b1 = p.b[8 * g + t + 4];
    if constexpr (std::is_same_v<T, float>) {
      float values[4];
      // The low 13 bits must not count, not even by rounding.
      for (int i = 0; i < 4; ++i) values[i] = __uint_as_float(a[i] | 0x1FFF);
      mma_tf32(d, values, __uint_as_float(b0 | 0x1FFF), __uint_as_float(b1));
    } else {
      mma<T>(d, a, b0, b1);
    }
    for (int i = 0; i < 4; ++i) p.d[8 * (g + 8 * (i / 2)) + 2 * t + i % 2] = d[i] - 100;
  }
}

TEST_P(Ampere, Mma) {
  for (const mha_dtype dtype : mha_test::kFloatTypes) {
    const int depth = dtype == MHA_F32 ? 8 : 16;
    const Array a = random.integers({16, depth}, -9, 9), b = random.integers({8, depth}, -9, 9);
    const mha_tensor d = output(MHA_F32, {16, 8});
    const Matrices matrices = {static_cast<uint32_t*>(input_of(dtype, a).data),
                               static_cast<uint32_t*>(input_of(dtype, b).data),
                               static_cast<float*>(d.data)};
    const auto kernel = dtype == MHA_F32   ? multiply_in_warp<float>
                        : dtype == MHA_F16 ? multiply_in_warp<f16>
                                           : multiply_in_warp<bf16>;
    ASSERT_TRUE(ok(launch(ctx, kernel, {1, 32}, matrices)));
    EXPECT_TRUE(near(d, product(a, b))) << mha_dtype_name(dtype);
  }
}

// ---- sm_90a

struct MapArguments {
  void* base;
  cuuint64_t sizes[4], strides[3];
  cuuint32_t box[4];
  int width;  // of the swizzle in bytes; 16 for none
};

class Hopper : public Conformance<MHA_SM_90A> {
 protected:
  static CUresult encode(CUtensorMap* map, const MapArguments& a) {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault,
                                     nullptr);
    const cuuint32_t steps[] = {1, 1, 1, 1};
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function)(
        map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, a.base, a.sizes, a.strides, a.box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CUtensorMapSwizzle(__builtin_ctz(a.width / 16)),
        CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }

  // In boxes of `width` bytes by `rows`, on the tensor's last two axes.
  static CUtensorMap map_of(const mha_tensor& x, int width, int rows) {
    MapArguments arguments = {x.data, {1, 1, 1, 1}, {16, 16, 16}, {1, 1, 1, 1}, width};
    for (int axis = 0; axis < x.rank; ++axis) {
      arguments.sizes[axis] = x.shape[x.rank - 1 - axis];
      if (axis > 0) arguments.strides[axis - 1] = 2 * x.stride[x.rank - 1 - axis];
    }
    arguments.box[0] = width / 2;
    arguments.box[1] = rows;
    CUtensorMap map;
    EXPECT_EQ(encode(&map, arguments), CUDA_SUCCESS);
    return map;
  }

  template <typename T, bool kTransposeA, bool kTransposeB, bool kFromRegisters, int kColumns>
  void check_wgmma();
};

TEST_P(Hopper, TensorMapRules) {
  using A = MapArguments;
  const auto accepts = [base = bytes(256)](void (*change)(A&)) {
    A arguments = {base, {64, 8, 2, 2}, {128, 1024, 2048}, {64, 8, 1, 1}, 128};
    change(arguments);
    CUtensorMap map;
    return encode(&map, arguments) == CUDA_SUCCESS;
  };
  EXPECT_TRUE(accepts([](A&) {}));
  EXPECT_TRUE(accepts([](A& a) { a.strides[1] = 0; }));
  EXPECT_TRUE(accepts([](A& a) { a.strides[0] = 4096; }));
  EXPECT_TRUE(accepts([](A& a) { a.box[1] = 256; }));
  EXPECT_TRUE(accepts([](A& a) { a.sizes[3] = 1ULL << 32; }));
  EXPECT_FALSE(accepts([](A& a) { a.base = static_cast<char*>(a.base) + 8; }));
  EXPECT_FALSE(accepts([](A& a) { a.sizes[2] = 0; }));
  EXPECT_FALSE(accepts([](A& a) { a.sizes[3] = (1ULL << 32) + 1; }));
  EXPECT_FALSE(accepts([](A& a) { a.strides[0] = 136; }));
  EXPECT_FALSE(accepts([](A& a) { a.strides[2] = 1ULL << 40; }));
  EXPECT_FALSE(accepts([](A& a) { a.box[1] = 257; }));
  EXPECT_FALSE(accepts([](A& a) { a.box[1] = 0; }));
  EXPECT_FALSE(accepts([](A& a) { a.box[0] = 60; }));
  EXPECT_FALSE(accepts([](A& a) { a.width = 64; }));
}

// In shared memory, behind the tiles.
constexpr int kBarrierOffset = 40 * 1024;
constexpr int kHopperShared = kBarrierOffset + 16;

template <int kArrivals>
__device__ uint64_t* new_barrier(int index) {
  uint64_t* barrier = shared_memory<uint64_t>() + kBarrierOffset / 8 + index;
  if (threadIdx.x == 0) mbarrier_init(barrier, kArrivals);
  fence_async_shared();
  __syncthreads();
  return barrier;
}

struct Transfer {
  CUtensorMap from, to;
  int width;
  uint16_t* image;
};

// Loads a box of 16 rows that overhangs on three sides, shows it as it lies, and stores it.
template <int kRows>
__global__ void move_box(const __grid_constant__ Transfer p) {
  if constexpr (kHasWgmma) {
    uint16_t* tile = shared_memory<uint16_t>() + 64;  // The swizzle goes by address, not by row.
    uint64_t* barrier = new_barrier<1>(0);
    if (elect_one()) {
      prefetch_tensor_map(&p.from);
      tma_prefetch(&p.from, 8, 0, 1, 1);
      mbarrier_arrive_and_expect(barrier, kRows * p.width);
      tma_load(tile, &p.from, 8, -2, 1, 1, barrier);
    }
    mbarrier_wait(barrier, 0);
    for (int i = threadIdx.x; i < kRows * p.width / 2; i += 32) p.image[i] = tile[i];
    if (elect_one()) {
      tma_store(&p.to, 0, 1, 0, 0, tile);
      bulk_commit();
      bulk_wait_read<0>();
    }
  }
}

TEST_P(Hopper, TmaSwizzlesFillsAndClips) {
  for (const int width : {16, 32, 64, 128}) {
    const int columns = width / 2;
    const Array x = random.integers({2, 3, 11, columns + 5}, 1, 2000);
    const mha_tensor from = input_of(MHA_F16, x, Layout().pad(3));
    const int kept = std::max(columns - 8, 8);
    const mha_tensor to = output_of(MHA_F16, Array::full({10, kept}, -1), Layout().pad(8));
    const mha_tensor image = output(MHA_F16, {16, columns});
    const Transfer transfer = {map_of(from, width, 16), map_of(to, width, 16), width,
                               static_cast<uint16_t*>(image.data)};
    ASSERT_TRUE(ok(launch(ctx, move_box<16>, {1, 32, kHopperShared}, transfer)));

    Array swizzled = Array::zeros({16, columns}), stored = Array::full({10, kept}, -1);
    for (int row = 0; row < 16; ++row) {
      const int line = 1 + row * width / 128;  // of 128 bytes, in shared memory
      for (int c = 0; c < columns; ++c) {
        const double value = row >= 2 && row < 13 && c < columns - 3 ? x(1, 1, row - 2, c + 8) : 0;
        swizzled(row, c ^ line % (width / 16) * 8) = value;
        if (row < 9 && c < kept) stored(row + 1, c) = value;
      }
    }
    EXPECT_TRUE(near(image, swizzled.values)) << width;
    EXPECT_TRUE(near(to, stored.values)) << width;
  }
}

// A producer feeds five rows of floats through one slot. The consumers double each and have it
// stored, and added to a sixth row.
template <int kWords>
__global__ void __launch_bounds__(384, 1) pipe_rows(Buffers p) {
  if constexpr (kHasWgmma) {
    float* slot = shared_memory<float>();
    float* out = reinterpret_cast<float*>(p.out);
    uint64_t* full = new_barrier<1>(0);
    uint64_t* empty = new_barrier<1>(1);
    if (threadIdx.x >= 256) {
      shrink_registers<24>();
      for (int row = 0; row < 5 && threadIdx.x == 256; ++row) {
        mbarrier_wait(empty, (row + 1) % 2);
        mbarrier_arrive_and_expect(full, 4 * kWords);
        bulk_load(slot, p.in + row * kWords, 16, full);
        bulk_load(slot + 4, p.in + row * kWords + 4, 4 * kWords - 16, full);
      }
      return;
    }
    grow_registers<240>();
    for (int row = 0; row < 5; ++row) {
      mbarrier_wait(full, row % 2);
      slot[threadIdx.x] *= 2;
      fence_async_shared();
      barrier_sync(1, 256);
      if (threadIdx.x != 0) continue;
      bulk_store(out + row * kWords, slot, 4 * kWords);
      bulk_add(out + 5 * kWords, slot, 4 * kWords);
      bulk_commit();
      bulk_wait<0>();
      fence_async_global();
      mbarrier_arrive(empty);
    }
  }
}

TEST_P(Hopper, BulkCopiesInAPipeline) {
  const Array x = random.integers({5, 256}, -99, 99);
  const mha_tensor y = output_of(MHA_F32, Array::full({6, 256}, 1));
  const Buffers buffers = {static_cast<uint32_t*>(input_of(MHA_F32, x).data),
                           static_cast<uint32_t*>(y.data)};
  ASSERT_TRUE(ok(launch(ctx, pipe_rows<256>, {1, 384, kHopperShared}, buffers)));
  Array expected = Array::full({6, 256}, 1);
  for (int i = 0; i < x.size(); ++i) expected(5, i % 256) += expected[i] = 2 * x[i];
  EXPECT_TRUE(near(y, expected.values));
}

template <int kWords>
__global__ void store_numbered_matrices(Buffers p) {
  if constexpr (kHasWgmma) {
    uint32_t* tile = shared_memory<uint32_t>();
    const uint32_t first = 4 * threadIdx.x;
    store_matrices(tile + 4 * (31 - threadIdx.x), first, first + 1, first + 2, first + 3);
    __syncwarp();
    for (int i = threadIdx.x; i < kWords; i += 32) p.out[i] = tile[i];
    if (elect_one()) atomicAdd(&p.out[kWords], 1 + threadIdx.x);
  }
}

TEST_P(Hopper, StoreMatricesAndElect) {
  Words expected(129, 1);
  for (int i = 0; i < 128; ++i) expected[4 * (31 - i % 4 * 8 - i / 16) + i / 4 % 4] = i;
  EXPECT_EQ(run(store_numbered_matrices<128>, {1, 32, 512}, 129), expected);
}

// A matrix in shared memory, as panels that are one swizzle wide.
struct Tile {
  unsigned char* start;
  int rows, columns, width;

  __device__ void load(const CUtensorMap* map, uint64_t* barrier) const {
    mbarrier_arrive_and_expect(barrier, 2 * rows * columns);
    for (int c = 0; c < columns; c += width / 2)
      tma_load(start + 2 * c * rows, map, c, 0, 0, 0, barrier);
  }

  __device__ uint64_t descriptor(bool transposed, int step) const {
    const int panel = rows * width, eight_rows = 8 * width;
    const int offset =
        transposed ? 16 * step * width : 32 * step / width * panel + 32 * step % width;
    const bool swapped = transposed && width == 16;
    const uint64_t leading = swapped ? eight_rows : panel, stride = swapped ? panel : eight_rows;
    const uint64_t mode = width == 16 ? 0 : width == 128 ? 1 : width == 64 ? 2 : 3;
    return (shared_address(start) + offset) / 16 | leading / 16 << 16 | stride / 16 << 32 |
           mode << 62;
  }
};

struct Operands {
  CUtensorMap a, b;
  int width;
  const uint32_t* a_pairs;
  float* d;
};

// d (64 x kColumns) = a * b, summed over 64.
template <typename T, bool kTransposeA, bool kTransposeB, bool kFromRegisters, int kColumns>
__global__ void __launch_bounds__(128) multiply_in_warpgroup(const __grid_constant__ Operands p) {
  if constexpr (kHasWgmma) {
    const Tile a = {shared_memory(), 64, 64, p.width};
    Tile b = {shared_memory() + 8192, kColumns, 64, p.width};
    if (kTransposeB) b = {b.start, 64, kColumns, p.width};
    uint64_t* barrier = new_barrier<2>(0);
    if (threadIdx.x == 0) a.load(&p.a, barrier);
    if (threadIdx.x == 32) b.load(&p.b, barrier);
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    uint32_t fragments[16];
    float d[kColumns / 2];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      fragments[i] = p.a_pairs[32 * (row + 8 * (i % 2)) + t + 4 * (i / 2)];
      pin(fragments[i]);
    }
#pragma unroll
    for (float& x : d) pin(x = NAN);
    [[maybe_unused]] uint64_t a_steps[4], b_steps[4];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      a_steps[step] = a.descriptor(kTransposeA, step);
      b_steps[step] = b.descriptor(kTransposeB, step);
    }
    mbarrier_wait(barrier, 0);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if constexpr (kFromRegisters) {
        wgmma<T, false, kTransposeB>(d, &fragments[4 * step], b_steps[step], step > 0);
      } else {
        wgmma<T, kTransposeA, kTransposeB>(d, a_steps[step], b_steps[step], step > 0);
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      pin(d[i]);
      p.d[kColumns * (row + 8 * (i / 2 % 2)) + 8 * (i / 4) + 2 * t + i % 2] = d[i];
    }
  }
}

template <typename T, bool kTransposeA, bool kTransposeB, bool kFromRegisters, int kColumns>
void Hopper::check_wgmma() {
  const Array a = random.integers({64, 64}, -9, 9), b = random.integers({kColumns, 64}, -9, 9);
  const std::vector<double> expected = product(a, b);
  const auto stored = [&](const Array& values, bool transposed) {
    if (!transposed) return input_of(kDtype<T>, values);
    return mha_tensor_transpose(input_of(kDtype<T>, values, Layout().order({1, 0})), 0, 1);
  };
  const mha_tensor x = stored(a, kTransposeA), y = stored(b, kTransposeB);
  for (const int width : {16, 32, 64, 128}) {
    const mha_tensor d = output(MHA_F32, {64, kColumns});
    const Operands operands = {map_of(x, width, 64), map_of(y, width, y.shape[0]), width,
                               static_cast<uint32_t*>(x.data), static_cast<float*>(d.data)};
    const auto kernel =
        multiply_in_warpgroup<T, kTransposeA, kTransposeB, kFromRegisters, kColumns>;
    ASSERT_TRUE(ok(launch(ctx, kernel, {1, 128, kHopperShared}, operands)));
    EXPECT_TRUE(near(d, expected)) << "swizzle of " << width << " bytes";
  }
}

TEST_P(Hopper, Wgmma) { check_wgmma<f16, false, false, false, 80>(); }
TEST_P(Hopper, WgmmaTransposedA) { check_wgmma<bf16, true, false, false, 32>(); }
TEST_P(Hopper, WgmmaTransposedB) { check_wgmma<f16, false, true, false, 128>(); }
TEST_P(Hopper, WgmmaFromRegisters) {
  check_wgmma<bf16, false, true, true, 64>();
  check_wgmma<f16, false, false, true, 144>();
  check_wgmma<bf16, false, false, true, 208>();
  check_wgmma<f16, false, false, true, 224>();
}

MHA_ON_CUDA_BACKEND(Threads);
MHA_ON_CUDA_BACKEND(Ampere);
MHA_ON_CUDA_BACKEND(Hopper);

}  // namespace
