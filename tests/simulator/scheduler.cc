// Runs a kernel's threads as fibers, with one block resident on each SM.
//
// A lane runs until it has to wait, then the rest of its warp does, and only then another warp,
// picked at random. Warps thus drift as far apart as their barriers let them.
#include <algorithm>
#include <cstdlib>
#include <list>
#include <numeric>
#include <random>

#include "tests/simulator/machine.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace mha::simulator {

Thread* current = nullptr;
const Launch* running = nullptr;

namespace {

// Rounds in which only polling threads ran and nothing changed, before that counts as a deadlock.
constexpr int kIdleLimit = 10000;

Fiber host;
std::minstd_rand random_bits;
std::vector<Warp*> queue;  // has every warp with a ready lane, except perhaps the running one
std::vector<Thread*> sleepers;
int idle_rounds = 0;

void wake_sleepers() {
  for (Thread* thread : sleepers) wake(*thread->warp, 1U << thread->lane);
  sleepers.clear();
}

Warp* pick_warp() {
  if (random_bits() % 16 == 0 && !queue.empty()) wake_sleepers();
  while (!queue.empty()) {
    std::swap(queue[random_bits() % queue.size()], queue.back());
    Warp* warp = queue.back();
    queue.pop_back();
    warp->queued = false;
    warp->downwards = random_bits() % 2 == 0;
    if (warp->ready != 0) return warp;
  }
  return nullptr;
}

// Continues a ready lane of the warp, or the host if there is no warp.
void transfer(Fiber& from, Warp* warp) {
  if (warp == nullptr) {
    current = nullptr;
    return from.switch_to(host);
  }
  const int lane = warp->downwards ? 31 - __builtin_clz(warp->ready) : __builtin_ctz(warp->ready);
  warp->ready &= ~(1U << lane);
  current = &warp->lanes[lane];
  threadIdx.x = 32 * warp->index + lane;
  blockIdx = warp->block->index;
  if (&current->fiber != &from) from.switch_to(current->fiber);
}

// Executes the collective at which this thread waits, if all its lanes have come or exited.
bool try_collective(const Thread& thread) {
  Warp& warp = *thread.warp;
  const uint32_t lanes = thread.mask & warp.live;
  if ((lanes & ~warp.gathered) != 0) return false;
  for (const int lane : Bits{lanes}) {
    const Thread& other = warp.lanes[lane];
    if (other.collective != thread.collective || other.mask != thread.mask) return false;
  }
  warp.gathered &= ~lanes;
  if (thread.collective->execute(warp, lanes)) wake(warp, lanes);
  return true;
}

void thread_main() {
  running->signature.call(running->kernel, running->params);

  Thread& thread = *current;
  Warp& warp = *thread.warp;
  if (thread.products_pending > 0) fail("the thread exits with a wgmma that it never waited for");
  finish_thread_copies(thread);
  note_progress();
  warp.live &= ~(1U << thread.lane);
  for (const int lane : Bits{warp.gathered}) {
    if ((warp.gathered >> lane & 1) != 0) try_collective(warp.lanes[lane]);
  }
  if (warp.live == 0) {
    if (--warp.block->live_warps == 0) transfer(thread.fiber, nullptr);
    release_barrier_if_complete(*warp.block, 0);
  }
  suspend("nothing");
}

void start_warp(Block& block, int index) {
  if (index == static_cast<int>(block.warps.size()))
    block.warps.push_back(std::make_unique<Warp>());
  Warp& warp = *block.warps[index];
  warp.block = &block;
  warp.index = index;
  warp.live = kWholeWarp >> std::max(32 * (index + 1) - running->threads, 0);
  // What the compiler gives a kernel that has an SM's 64K registers to itself.
  warp.registers = std::min(2048 / warps_in_block(), 255) / 8 * 8;
  warp.registers_wanted = warp.cluster_arrivals = 0;
  for (const int lane : Bits{warp.live}) {
    Thread& thread = warp.lanes[lane];
    thread.warp = &warp;
    thread.lane = lane;
    thread.copy_commits = thread.store_commits = thread.product_commits = 0;
    thread.fenced = thread.loaded_matrices = false;
    thread.fiber.reset(thread_main);
  }
  wake(warp, warp.live);
}

void start_block(Block& block, uint64_t number) {
  const dim3 grid = running->grid;
  block.index = dim3(number % grid.x, number / grid.x % grid.y, number / grid.x / grid.y);
  block.live_warps = warps_in_block();
  block.free_registers = 0;
  block.waited_for_previous_kernel = false;
  block.memory_barriers.clear();
  std::fill_n(block.barriers, 16, Barrier{});
  allow(block.shared, running->shared_bytes);
  memset(block.shared, kPoison, running->shared_bytes);
  for (int index = 0; index < warps_in_block(); ++index) start_warp(block, index);
}

void finish_block(Block& block) {
  blockIdx = block.index;
  finish_block_copies(block);
  if (running->early_start && !block.waited_for_previous_kernel) {
    fail("launched with early_start, but the block never called wait_for_previous_kernel");
  }
}

// The room for a block on an SM, which lasts from launch to launch, and so do its stacks.
Block& room_on_sm(size_t sm) {
  static auto& rooms = *new std::deque<Block>;
  if (sm == rooms.size()) {
    rooms.emplace_back().shared = static_cast<char*>(aligned_alloc(1024, kSharedSpace));
  }
  forbid(rooms[sm].shared, kSharedSpace);
  return rooms[sm];
}

// Blocks start and leave a cluster at a time. Without clusters, each is one by itself.
using Cluster = std::vector<Block*>;

void start_cluster(const Cluster& cluster, std::vector<uint64_t>& unstarted) {
  uint64_t number = unstarted.back() * cluster.size();
  unstarted.pop_back();
  for (Block* block : cluster) {
    block->cluster = &cluster;
    start_block(*block, number++);
  }
}

bool has_exited(const Cluster& cluster) {
  return std::all_of(cluster.begin(), cluster.end(),
                     [](const Block* block) { return block->live_warps == 0; });
}

Cluster blocks_of(const std::list<Cluster>& clusters) {
  Cluster all;
  for (const Cluster& cluster : clusters) all.insert(all.end(), cluster.begin(), cluster.end());
  return all;
}

}  // namespace

void run_kernel(const Launch& launch, uint64_t seed) {
  running = &launch;
  if (launch.shared_bytes > kSharedSpace)
    fail("more than 256 KiB of shared memory is not simulated");
  gridDim = launch.grid;
  blockDim = dim3(launch.threads);
  threadIdx = dim3(0, 0, 0);
  random_bits.seed(seed * 0x9E3779B97F4A7C15 >> 33);
  std::vector<uint64_t> unstarted(uint64_t{gridDim.x} * gridDim.y * gridDim.z / launch.cluster);
  std::iota(unstarted.begin(), unstarted.end(), 0);
  std::shuffle(unstarted.begin(), unstarted.end(), random_bits);

  std::list<Cluster> resident;
  for (int sm = 0; !unstarted.empty() && sm < launch.gpu.sm_count;) {
    Cluster& cluster = resident.emplace_back(launch.cluster);
    for (Block*& block : cluster) block = &room_on_sm(sm++);
    start_cluster(cluster, unstarted);
  }
  // The host has control whenever a block has finished or no thread is ready.
  while (!resident.empty()) {
    Warp* warp = pick_warp();
    if (warp == nullptr) {
      if (sleepers.empty() || ++idle_rounds > kIdleLimit) fail_with_deadlock(blocks_of(resident));
      wake_sleepers();
      continue;
    }
    transfer(host, warp);
    const auto done = std::find_if(resident.begin(), resident.end(), has_exited);
    if (done == resident.end()) continue;
    for (Block* block : *done) finish_block(*block);
    if (unstarted.empty()) {
      resident.erase(done);
    } else {
      start_cluster(*done, unstarted);
    }
  }
  pick_warp();  // Empties the queue, so that the next schedule depends on its seed alone.
  finish_kernel_copies();
  running = nullptr;
}

void suspend(const char* what, const void* address) {
  current->waits_for = what;
  current->waits_on = address;
  transfer(current->fiber, current->warp->ready != 0 ? current->warp : pick_warp());
}

void wake(Warp& warp, uint32_t lanes) {
  warp.ready |= lanes;
  if (!warp.queued) queue.push_back(&warp);
  warp.queued = true;
}

void join(const Collective& collective, uint32_t mask, void* operands) {
  Thread& thread = *current;
  Warp& warp = *thread.warp;
  if ((mask >> thread.lane & 1) == 0)
    fail("%s: mask %#x leaves out the caller", collective.name, mask);
  thread.collective = &collective;
  thread.mask = mask;
  warp.operands[thread.lane] = operands;
  warp.gathered |= 1U << thread.lane;
  if (try_collective(thread) && random_bits() % 64 == 0) {
    thread.waits_for = collective.name;
    thread.waits_on = nullptr;
    return transfer(thread.fiber, pick_warp());
  }
  suspend(collective.name);
}

void note_progress() { idle_rounds = 0; }

void* shared_base() { return current_block().shared; }

void poll(const char* what, const void* address) {
  sleepers.push_back(current);
  suspend(what, address);
}

}  // namespace mha::simulator
