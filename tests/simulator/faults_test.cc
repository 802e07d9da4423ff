// Shows that the simulator catches faults. Each kernel is right until it is told which mistake to
// make, so that a report is known to come from that mistake.
#include <gtest/gtest.h>

#include <set>

#include "mha/kernels/cuda/launch.cuh"
#include "mha/kernels/cuda/ptx_hopper.cuh"
#include "tests/simulator/simulator.h"
#include "tests/support/tester.h"

namespace {

using namespace mha;

enum Mistake {
  kNone,
  kNoBarrier,
  kBarrierCount,
  kNoWait,
  kReadPastEnd,
  kWritePastEnd,
  kPastShared,
  kMisaligned,
  kWrongPhase,
  kWrongBytes,
  kEarlyReuse,
  kEarlyExit,
  kNoFence,
  kTooManyRegisters,
};

constexpr int kCount = 128;  // of threads, and of floats in each buffer

// Every kernel copies `in` to `out` by some detour.
struct Params {
  Mistake mistake;
  const float* in;
  float* out;
};

class Faults : public testing::Test, public mha_test::Tester {
 protected:
  Faults() : Tester(mha_test::Backend::kSimulator) {}

  bool copies(void (*kernel)(Params), Mistake mistake,
              const LaunchShape& shape = {1, kCount, 4096}) {
    const mha_tensor in = input(MHA_F32, {kCount}), out = output(MHA_F32, {kCount});
    const Params params = {mistake, static_cast<float*>(in.data), static_cast<float*>(out.data)};
    EXPECT_TRUE(ok(launch(ctx, kernel, shape, params)));
    return read(in).values == read(out).values;
  }
};

__global__ void through_shared(Params p) {
  float* tile = shared_memory<float>() + 1024 - kCount;
  const int mine = threadIdx.x, other = (mine + 32) % kCount;
  tile[mine + (p.mistake == kPastShared)] = p.in[mine + (p.mistake == kReadPastEnd)];
  if (p.mistake != kNoBarrier) barrier_sync(3, p.mistake == kBarrierCount ? kCount + 32 : kCount);
  p.out[other + (p.mistake == kWritePastEnd)] = tile[other];
}

TEST_F(Faults, MissingBarrierGivesAWrongAnswerOnEverySchedule) {
  for (int schedule = 0; schedule < 20; ++schedule) {
    EXPECT_TRUE(copies(through_shared, kNone));
    EXPECT_FALSE(copies(through_shared, kNoBarrier));
  }
}

TEST_F(Faults, DeadlockSaysWhoWaitsForWhat) {
  EXPECT_DEATH(
      copies(through_shared, kBarrierCount),
      "deadlock in .*through_shared.*threads 0 to 127 wait at barrier 3, where 128 of 160");
}

TEST_F(Faults, AccessOnePastTheEnd) {
  EXPECT_DEATH(copies(through_shared, kReadPastEnd), "through_shared.*thread 127.*READ of size 4");
  EXPECT_DEATH(copies(through_shared, kWritePastEnd), "through_shared.*thread 95.*WRITE of size 4");
  EXPECT_DEATH(copies(through_shared, kPastShared), "offset 4096 is past the end of shared memory");
}

__global__ void in_vectors(Params p) {
  if (threadIdx.x >= kCount / 4) return;
  const float* in = p.in + (p.mistake == kMisaligned && threadIdx.x == 0);
  reinterpret_cast<uint4*>(p.out)[threadIdx.x] = reinterpret_cast<const uint4*>(in)[threadIdx.x];
}

TEST_F(Faults, MisalignedVector) {
  EXPECT_TRUE(copies(in_vectors, kNone));
#ifdef __clang__
  GTEST_SKIP() << "Clang 14 does not check the alignment of a struct that is copied whole";
#endif
  EXPECT_DEATH(copies(in_vectors, kMisaligned), "misaligned address");
}

TEST_F(Faults, EarlyStartWithoutItsWait) {
  EXPECT_DEATH(copies(in_vectors, kNone, {1, kCount, 0, true}), "never called wait_for_previous");
}

__global__ void through_copy_async(Params p) {
  float* tile = shared_memory<float>();
  const int at = 4 * threadIdx.x;
  if (at < kCount) copy_async(tile + at, p.in + at + 4 * (p.mistake == kReadPastEnd));
  copy_async_commit();
  p.mistake == kNoWait ? copy_async_wait<1>() : copy_async_wait<0>();
  __syncthreads();
  p.out[threadIdx.x] = tile[threadIdx.x];
}

TEST_F(Faults, AsynchronousCopy) {
  EXPECT_TRUE(copies(through_copy_async, kNone));
  EXPECT_DEATH(copies(through_copy_async, kNoWait), "target of a copy that nobody has waited for");
  EXPECT_DEATH(copies(through_copy_async, kReadPastEnd), "cp.async: 16 bytes .* outside");
}

// In two halves, through one slot.
__global__ void through_bulk_copies(Params p) {
  constexpr int kBytes = 2 * kCount;
  float* slot = shared_memory<float>();
  uint64_t* full = shared_memory<uint64_t>() + 128;
  if (threadIdx.x != 0) return;
  mbarrier_init(full, 1);
  for (int half = 0; half < 2; ++half) {
    mbarrier_arrive_and_expect(full, p.mistake == kWrongBytes ? 2 * kBytes : kBytes);
    bulk_load(slot, p.in + half * kCount / 2, kBytes, full);
    mbarrier_wait(full, p.mistake == kWrongPhase ? 0 : half);
    bulk_store(p.out + half * kCount / 2, slot, kBytes);
    bulk_commit();
    if (p.mistake == kEarlyExit) return;
    if (p.mistake == kEarlyReuse) slot[0] = 0;
    bulk_wait_read<0>();
  }
}

TEST_F(Faults, BulkCopies) {
  EXPECT_TRUE(copies(through_bulk_copies, kNone));
  EXPECT_DEATH(copies(through_bulk_copies, kWrongPhase), "copy that nobody has waited for");
  EXPECT_DEATH(copies(through_bulk_copies, kWrongBytes),
               "mbarrier at shared offset 1024, whose phase 0 .* 0 of 1 arrivals and 256 bytes");
  EXPECT_DEATH(copies(through_bulk_copies, kEarlyReuse), "source of a bulk store changed");
  EXPECT_DEATH(copies(through_bulk_copies, kEarlyExit), "exits before a bulk store");
}

__global__ void release_a_tile(Params p) {
  uint64_t* empty = shared_memory<uint64_t>() + 128;
  if (threadIdx.x == 0) mbarrier_init(empty, kCount);
  __syncthreads();
  uint32_t pairs[4];
  load_matrices(pairs, shared_memory<uint4>() + threadIdx.x % 32);
  if (p.mistake != kNoFence) fence_async_shared();
  mbarrier_arrive(empty);
  p.out[threadIdx.x] = p.in[threadIdx.x];
}

TEST_F(Faults, ReleaseBeforeTheLoadsAreDone) {
  EXPECT_TRUE(copies(release_a_tile, kNone));
  EXPECT_DEATH(copies(release_a_tile, kNoFence), "no fence_async_shared came after ldmatrix");
}

// Multiplies by a product that comes to 1.
__global__ void through_wgmma(Params p) {
  uint32_t* tile = shared_memory<uint32_t>();
  const uint32_t quarters = pack<f16>(0.25F, 0.25F);
  tile[threadIdx.x] = quarters;
  __syncthreads();
  const uint32_t a[] = {quarters, quarters, quarters, quarters};
  float d[16] = {};
  if (p.mistake != kNoFence) wgmma_fence();
  wgmma<f16, false, false>(d, a, shared_address(tile) / 16, false);
  wgmma_commit();
  if (p.mistake == kEarlyExit) return;
  if (p.mistake == kEarlyReuse) {
    __syncthreads();
    tile[threadIdx.x] = 0;
  }
  p.mistake == kNoWait ? wgmma_wait<1>() : wgmma_wait<0>();
  p.out[threadIdx.x] = d[0] * p.in[threadIdx.x];
  wgmma_wait<0>();
}

TEST_F(Faults, Wgmma) {
  EXPECT_TRUE(copies(through_wgmma, kNone));
  EXPECT_FALSE(copies(through_wgmma, kNoWait));
  EXPECT_DEATH(copies(through_wgmma, kEarlyReuse), "tile in shared memory changed");
  EXPECT_DEATH(copies(through_wgmma, kEarlyExit), "wgmma that it never waited for");
  EXPECT_DEATH(copies(through_wgmma, kNoFence), "no wgmma_fence");
}

__global__ void trade_registers(Params p) {
  if (threadIdx.x >= 256)
    return p.mistake == kNone ? shrink_registers<24>() : shrink_registers<40>();
  grow_registers<240>();
  p.out[threadIdx.x % kCount] = p.in[threadIdx.x % kCount];
}

TEST_F(Faults, MoreRegistersThanThePoolHas) {
  EXPECT_TRUE(copies(trade_registers, kNone, {1, 384}));
  EXPECT_DEATH(copies(trade_registers, kTooManyRegisters, {1, 384}),
               "deadlock.*wait at setmaxnreg");
}

// Blocks take turns: by ticket, or by trusting that blocks start in order.
struct Turns {
  bool by_ticket;
  uint32_t* counters;
};

__global__ void take_turns(Turns p) {
  const uint32_t turn = p.by_ticket ? atomicAdd(&p.counters[0], 1U) : blockIdx.x;
  while (load_acquire(&p.counters[1]) != turn) __nanosleep(20);
  p.counters[2] = 31 * p.counters[2] + blockIdx.x;
  add_release(&p.counters[1], 1);
}

TEST_F(Faults, BlocksStartInAnOrderThatTheSeedDecides) {
  const auto order = [&](uint64_t seed, bool by_ticket) {
    const mha_tensor counters = output_of(MHA_I32, mha_test::Array::zeros({3}));
    simulator::controls()->seed = seed;
    const Turns turns = {by_ticket, static_cast<uint32_t*>(counters.data)};
    EXPECT_TRUE(ok(launch(ctx, take_turns, {64, 1}, turns)));
    return read(counters)[2];
  };
  EXPECT_EQ((std::set{order(1, true), order(2, true), order(1, true), order(3, true)}.size()), 3U);
  EXPECT_DEATH(order(1, false), "deadlock in .*take_turns.*wait at (load_acquire|__nanosleep)");
}

TEST_F(Faults, PosesAsALesserGpu) {
  const simulator::Pose pose(simulator::kTuring);
  Tester turing(backend);
  EXPECT_STREQ(mha_context_device_name(turing.ctx), "Simulated sm_75");
  EXPECT_EQ(mha_cuda_built_architecture(turing.ctx), 75);
  EXPECT_EQ(launch(turing.ctx, in_vectors, {1, 32, 64 * 1024 + 1}, Params{}), MHA_DEVICE_ERROR);
  EXPECT_EQ(launch(turing.ctx, in_vectors, {dim3(1, 65536), 32}, Params{}), MHA_DEVICE_ERROR);
  EXPECT_DEATH(copies(through_copy_async, kNone), "this GPU or build has no cp.async");
}

}  // namespace
