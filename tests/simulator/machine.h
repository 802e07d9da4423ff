// The state of the simulated GPU, shared by the files that implement its instructions. They are
// compiled without AddressSanitizer, for speed, and check the addresses that they are given.
#ifndef TESTS_SIMULATOR_MACHINE_H_
#define TESTS_SIMULATOR_MACHINE_H_

#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tests/simulator/fiber.h"
#include "tests/simulator/instructions.h"
#include "tests/simulator/simulator.h"

#if defined(__x86_64__) && !defined(__clang__)
#define MHA_VECTORISED __attribute__((target_clones("arch=x86-64-v3", "default"), optimize("O3")))
#else
#define MHA_VECTORISED
#endif

namespace mha::simulator {

constexpr uint32_t kWholeWarp = 0xFFFFFFFF;
constexpr int kPoison = 0xFF;             // NaN in every floating-point type, and -1 as an index
constexpr uint32_t kSharedStart = 1024;   // the address of a block's first byte, as on sm_90
constexpr int kSharedSpace = 256 * 1024;  // all that a wgmma descriptor can address

struct Warp;
struct Block;

// An instruction that the lanes of a mask execute together, once the last of them has reached it.
struct Collective {
  const char* name;
  // Reads and writes the lanes' operands. Returns false if it will wake them itself, later.
  bool (*execute)(Warp& warp, uint32_t lanes);
};

// Asynchronous work carries the number of commits that its thread had made before it.
struct Copy {
  int group, bytes;
  void* shared;
  const void* global;  // null for zeros
};

struct Store {
  int group;
  const char* shared;  // null once it has been read
  std::vector<char> data;
  std::function<void(const char* data)> write;
};

struct Load {
  char* shared;
  int bytes;
  std::function<void()> read;
};

struct Product {
  int group;
  ProductShape shape;
  bool a_in_registers;
  int lanes_issued;
  float* d[32];
  uint16_t a[16 * 16], b[16 * 256];  // as they were when the product was issued
};

struct Thread {
  Fiber fiber;
  Warp* warp;
  int lane;
  const char* waits_for;
  const void* waits_on;
  const Collective* collective;
  uint32_t mask;
  int copy_commits, store_commits, product_commits, products_pending;
  bool fenced;
  bool loaded_matrices;  // since its last fence_async_shared
  std::vector<Copy> copies;
  std::vector<Store> stores;
};

struct Warp {
  Block* block;
  int index;
  uint32_t live, ready, gathered;  // masks of lanes; the last wait at a collective
  bool queued, downwards;
  int registers, registers_wanted;
  int cluster_arrivals;
  void* operands[32];
  Thread lanes[32];
  std::vector<std::unique_ptr<Product>> products;  // pending ones first, then spares
};

struct Barrier {
  int expected, arrived, votes;
  uint32_t waiting_warps;
};

struct MemoryBarrier {
  const uint64_t* address;
  int arrivals, missing, bytes;
  uint32_t phase;
  std::deque<Load> loads;
  std::vector<Thread*> waiting;
};

struct Block {
  dim3 index;
  const std::vector<Block*>* cluster;
  char* shared;
  int live_warps, free_registers;
  bool waited_for_previous_kernel;
  std::vector<std::unique_ptr<Warp>> warps;  // those past the launch's count are spares
  Barrier barriers[16];
  std::deque<MemoryBarrier> memory_barriers;
};

struct Launch {
  const void* kernel;
  Signature signature;
  alignas(128) char params[4096];
  dim3 grid;
  int threads, shared_bytes, cluster;
  bool early_start;
  Gpu gpu;
};

// ---- scheduler.cc

extern Thread* current;  // null on the host
extern const Launch* running;

void run_kernel(const Launch& launch, uint64_t seed);
// Runs other threads until this one has been woken. The arguments serve the report of a deadlock.
void suspend(const char* what, const void* address = nullptr);
// The same for a thread that polls, which the scheduler wakes from time to time.
void poll(const char* what, const void* address);
void wake(Warp& warp, uint32_t lanes);
void join(const Collective& collective, uint32_t mask, void* operands);

inline Block& current_block() { return *current->warp->block; }
inline int warps_in_block() { return (running->threads + 31) / 32; }

// The numbers of the set bits: for (int lane : Bits{mask}).
struct Bits {
  uint32_t mask;
  Bits begin() const { return *this; }
  Bits end() const { return {0}; }
  int operator*() const { return __builtin_ctz(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator!=(Bits other) const { return mask != other.mask; }
};

// ---- report.cc

// Prints the fault, the thread and its stack, and aborts.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);
[[noreturn]] void fail_with_deadlock(const std::vector<Block*>& blocks);
std::string name_of(const void* kernel);

// While a range is forbidden, AddressSanitizer reports any access that a kernel makes to it.
void forbid(const void* memory, size_t bytes);
void allow(const void* memory, size_t bytes);
void check_global(const char* instruction, const void* memory, size_t bytes, size_t alignment);
// Shared memory of this block; check_shared also refuses what is forbidden.
void check_shared_range(const char* instruction, const void* memory, size_t bytes,
                        size_t alignment);
void check_shared(const char* instruction, const void* memory, size_t bytes, size_t alignment);

inline void require_level(int level, const char* instruction) {
  if (running->gpu.built_for < level) fail("this GPU or build has no %s", instruction);
}

// ---- What the instructions need to hear of, and what they share

void release_barrier_if_complete(Block& block, int id);
void finish_thread_copies(Thread& thread);
void finish_block_copies(Block& block);
void finish_kernel_copies();

void widen(Format format, const uint16_t* bits, int count, float* values);

// The 16-byte units of each `width`-byte row trade places, by the address's bits from 7 up.
inline uint32_t swizzled(uint32_t address, uint32_t width) {
  return address ^ ((address >> 3) & (width - 16));
}

template <typename To, typename From>
To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

// ---- runtime.cc

// One device call: runs the work now, or adds it to the graph that the stream is capturing.
cudaError_t enqueue(cudaStream_t stream, const std::function<void()>& work, bool is_launch);
// Counts a device call, and says whether it is the one that Controls::fail_call picked.
bool must_fail();

}  // namespace mha::simulator

#endif  // TESTS_SIMULATOR_MACHINE_H_
