// cp.async, memory barriers and the copy engine. A copy takes its target away when it is issued,
// and delivers only when a thread waits for it: both extremes of what the hardware may do.
#include <algorithm>
#include <array>
#include <cstdio>

#include "tests/simulator/machine.h"

namespace mha::simulator {
namespace {

std::vector<Store> unawaited_stores;  // of threads that have exited

void take_away(void* shared, size_t bytes) {
  allow(shared, bytes);
  memset(shared, kPoison, bytes);
  forbid(shared, bytes);
}

template <int kBytes>
void start_copy(void* shared, const void* global, bool valid) {
  require_level(80, "cp.async");
  check_shared_range("cp.async", shared, kBytes, kBytes);
  if (valid) check_global("cp.async", global, kBytes, kBytes);
  take_away(shared, kBytes);
  current->copies.push_back({current->copy_commits, kBytes, shared, valid ? global : nullptr});
}

// ---- Memory barriers

MemoryBarrier& barrier_at(const uint64_t* address) {
  check_shared_range("mbarrier", address, 8, 8);
  auto& barriers = current_block().memory_barriers;
  if (*address >= barriers.size() || barriers[*address].address != address) {
    fail("the mbarrier at shared offset %u is used before mbarrier_init",
         shared_address(address) - kSharedStart);
  }
  return barriers[*address];
}

void complete_phase_if_due(MemoryBarrier& barrier) {
  if (barrier.missing > 0) return;
  while (barrier.bytes > 0 && !barrier.waiting.empty() && !barrier.loads.empty()) {
    const Load& load = barrier.loads.front();
    allow(load.shared, load.bytes);
    load.read();
    barrier.bytes -= load.bytes;
    barrier.loads.pop_front();
  }
  if (barrier.bytes != 0) return;
  ++barrier.phase;
  barrier.missing = barrier.arrivals;
  for (Thread* thread : barrier.waiting) wake(*thread->warp, 1U << thread->lane);
  barrier.waiting.clear();
  note_progress();
}

// ---- The copy engine

struct TensorMap {
  uint64_t signature;
  char* base;
  uint32_t rank, element_bytes, swizzle_bytes;
  std::array<int64_t, 4> sizes, strides;  // strides in bytes
  std::array<int, 4> box;

  int row_bytes() const { return box[0] * element_bytes; }
  int bytes() const { return row_bytes() * box[1] * box[2] * box[3]; }
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));
constexpr uint64_t kEncoded = 0x70614D726F736E54;

using Corner = std::array<int, 4>;

TensorMap decode(const CUtensorMap* encoded, const Corner& corner) {
  if (reinterpret_cast<uintptr_t>(encoded) % 64 != 0)
    fail("TMA: the map is not aligned to 64 bytes");
  TensorMap map;
  memcpy(static_cast<void*>(&map), encoded, sizeof map);
  if (map.signature != kEncoded) fail("TMA: the tensor map was never encoded");
  if (map.rank != 4) fail("TMA: four coordinates for a tensor map of rank %u", map.rank);
  if (corner[0] * static_cast<int>(map.element_bytes) % 16 != 0) {
    fail("TMA: inner coordinate %d is not at a multiple of 16 bytes", corner[0]);
  }
  if (map.swizzle_bytes > 16 && map.row_bytes() != static_cast<int>(map.swizzle_bytes)) {
    fail("TMA: a box narrower than its swizzle is not simulated");
  }
  return map;
}

// Calls visit(global, offset in the tile, bytes) for what each 16-byte unit has inside the tensor.
template <typename Visit>
void for_each_unit(const TensorMap& map, const Corner& corner, uint32_t address, Visit visit) {
  const int64_t begin = int64_t{corner[0]} * map.element_bytes;
  const int64_t end = std::min(begin + map.row_bytes(), map.sizes[0] * map.element_bytes);
  const int64_t first = std::max<int64_t>(begin, 0);
  for (int row = 0; row < map.box[1] * map.box[2] * map.box[3]; ++row) {
    bool inside = first < end;
    int64_t offset = 0;
    for (int axis = 1, rest = row; axis < 4; rest /= map.box[axis++]) {
      const int64_t index = int64_t{corner[axis]} + rest % map.box[axis];
      inside = inside && index >= 0 && index < map.sizes[axis];
      if (inside) offset += index * map.strides[axis];
    }
    if (!inside) continue;
    check_global("TMA", map.base + offset + first, end - first, 16);
    for (int64_t byte = first; byte < end; byte += 16) {
      const uint32_t unit = address + row * map.row_bytes() + (byte - begin);
      visit(map.base + offset + byte, swizzled(unit, map.swizzle_bytes) - address,
            std::min<int64_t>(end - byte, 16));
    }
  }
}

void check_bulk(const char* instruction, const void* global, int bytes) {
  if (bytes < 0 || bytes % 16 != 0)
    fail("%s: %d bytes, expected a multiple of 16", instruction, bytes);
  check_global(instruction, global, bytes, 16);
}

void start_load(uint64_t* address, Load load, size_t alignment) {
  require_level(90, "bulk copies");
  check_shared("a bulk load", load.shared, load.bytes, alignment);
  take_away(load.shared, load.bytes);
  MemoryBarrier& barrier = barrier_at(address);
  barrier.loads.push_back(std::move(load));
  complete_phase_if_due(barrier);
}

void start_store(const void* shared, int bytes, size_t alignment,
                 std::function<void(const char*)> write) {
  require_level(90, "bulk copies");
  check_shared("a bulk store", shared, bytes, alignment);
  const char* source = static_cast<const char*>(shared);
  current->stores.push_back(
      {current->store_commits, source, {source, source + bytes}, std::move(write)});
}

CUresult refuse(const char* rule) {
  fprintf(stderr, "simulator: a tensor map needs %s\n", rule);
  return CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

void wait_for_copies(int pending) {
  auto& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < current->copy_commits - pending; ++copy) {
    static constexpr char kZeros[16] = {};
    allow(copy->shared, copy->bytes);
    memcpy(copy->shared, copy->global == nullptr ? kZeros : copy->global, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

void wait_for_stores(int pending, bool written) {
  auto& stores = current->stores;
  auto store = stores.begin();
  for (; store != stores.end() && store->group < current->store_commits - pending; ++store) {
    if (store->shared != nullptr) {
      check_shared("the source of a bulk store", store->shared, store->data.size(), 16);
      if (!std::equal(store->data.begin(), store->data.end(), store->shared)) {
        fail("the source of a bulk store changed between its issue and its wait");
      }
      store->shared = nullptr;
    }
    if (written) store->write(store->data.data());
  }
  if (written) stores.erase(stores.begin(), store);
}

void finish_thread_copies(Thread& thread) {
  thread.copies.clear();
  for (Store& store : thread.stores) {
    if (store.shared != nullptr) fail("the thread exits before a bulk store has read its source");
    unawaited_stores.push_back(std::move(store));
  }
  thread.stores.clear();
}

void finish_block_copies(Block& block) {
  for (const MemoryBarrier& barrier : block.memory_barriers) {
    if (barrier.loads.empty()) continue;
    fail("the block exits while a bulk load to shared offset %td is in flight",
         barrier.loads.front().shared - block.shared);
  }
}

void finish_kernel_copies() {
  for (const Store& store : unawaited_stores) store.write(store.data.data());
  unawaited_stores.clear();
}

}  // namespace mha::simulator

using namespace mha::simulator;

namespace mha {

void copy_async(void* shared, const void* global, bool valid) {
  start_copy<16>(shared, global, valid);
}
void copy_async_float(float* shared, const float* global) { start_copy<4>(shared, global, true); }
void copy_async_commit() { ++current->copy_commits; }

// The word in shared memory holds the number of the barrier's record.
void mbarrier_init(uint64_t* barrier, int arrivals) {
  require_level(90, "mbarrier");
  check_shared_range("mbarrier_init", barrier, 8, 8);
  if (arrivals < 1 || arrivals >= 1 << 20) fail("mbarrier_init: %d arrivals", arrivals);
  auto& barriers = current_block().memory_barriers;
  *barrier = barriers.size();
  forbid(barrier, 8);
  barriers.push_back({barrier, arrivals, arrivals, 0, 0, {}, {}});
}

void fence_async_shared() { current->loaded_matrices = false; }

// On an H200, a copy that such an arrival sets off can overtake the loads.
void mbarrier_arrive(uint64_t* barrier) {
  if (current->loaded_matrices) fail("mbarrier_arrive: no fence_async_shared came after ldmatrix");
  mbarrier_arrive_and_expect(barrier, 0);
}

void mbarrier_arrive_and_expect(uint64_t* barrier, int bytes) {
  MemoryBarrier& state = barrier_at(barrier);
  if (state.missing-- == 0) {
    fail("one arrival too many at the mbarrier at shared offset %u: phase %u may not be over",
         shared_address(barrier) - kSharedStart, state.phase);
  }
  state.bytes += bytes;
  complete_phase_if_due(state);
}

void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  if (parity > 1) fail("mbarrier_wait: parity is %u, expected 0 or 1", parity);
  MemoryBarrier& state = barrier_at(barrier);
  // Asks again when woken, so that a thread which sleeps through two phases hangs, as it would.
  while (state.phase % 2 == parity) {
    state.waiting.push_back(current);
    complete_phase_if_due(state);
    suspend("the mbarrier", barrier);
  }
}

void tma_load(void* shared, const CUtensorMap* map, int c0, int c1, int c2, int c3,
              uint64_t* barrier) {
  const Corner corner = {c0, c1, c2, c3};
  const TensorMap tensor = decode(map, corner);
  char* tile = static_cast<char*>(shared);
  const auto read = [=, address = shared_address(shared)] {
    memset(tile, 0, tensor.bytes());
    for_each_unit(tensor, corner, address, [&](const char* global, uint32_t offset, int bytes) {
      bytes == 16 ? memcpy(tile + offset, global, 16) : memmove(tile + offset, global, bytes);
    });
  };
  start_load(barrier, {tile, tensor.bytes(), read}, 128);
}

void tma_store(const CUtensorMap* map, int c0, int c1, int c2, int c3, const void* shared) {
  if (std::min({c0, c1, c2, c3}) < 0) fail("TMA: a store has a negative coordinate");
  const Corner corner = {c0, c1, c2, c3};
  const TensorMap tensor = decode(map, corner);
  start_store(shared, tensor.bytes(), 128, [=, address = shared_address(shared)](const char* tile) {
    for_each_unit(tensor, corner, address, [&](char* global, uint32_t offset, int bytes) {
      memcpy(global, tile + offset, bytes);
    });
  });
}

void bulk_load(void* shared, const void* global, int bytes, uint64_t* barrier) {
  check_bulk("bulk_load", global, bytes);
  start_load(barrier, {static_cast<char*>(shared), bytes, [=] { memcpy(shared, global, bytes); }},
             16);
}

void bulk_store(void* global, const void* shared, int bytes) {
  check_bulk("bulk_store", global, bytes);
  start_store(shared, bytes, 16, [=](const char* data) { memcpy(global, data, bytes); });
}

void bulk_add(float* global, const float* shared, int bytes) {
  check_bulk("bulk_add", global, bytes);
  start_store(shared, bytes, 16, [=](const char* data) {
    for (int i = 0; i < bytes / 4; ++i) global[i] += reinterpret_cast<const float*>(data)[i];
  });
}

void bulk_commit() { ++current->store_commits; }

}  // namespace mha

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* base, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (must_fail()) return CUDA_ERROR_INVALID_VALUE;
  if (reinterpret_cast<uintptr_t>(map) % 64 != 0) return refuse("a map aligned to 64 bytes");
  if (reinterpret_cast<uintptr_t>(base) % 16 != 0) return refuse("data aligned to 16 bytes");
  if (rank < 1 || rank > 5) return refuse("a rank of 1 to 5");
  TensorMap tensor = {kEncoded, static_cast<char*>(base), rank, 2, 16U << swizzle, {}, {}, {}};
  if (type == CU_TENSOR_MAP_DATA_TYPE_UINT8) tensor.element_bytes = 1;
  if (type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32) tensor.element_bytes = 4;
  for (uint32_t axis = 0; axis < rank; ++axis) {
    const uint64_t stride = axis == 0 ? 0 : strides[axis - 1];
    if (sizes[axis] < 1 || sizes[axis] > 1ULL << 32) return refuse("sizes of 1 to 2^32");
    if (stride % 16 != 0 || stride >= 1ULL << 40)
      return refuse("strides of 16 n bytes, below 2^40");
    if (box[axis] < 1 || box[axis] > 256) return refuse("box sides of 1 to 256");
    if (steps[axis] < 1 || steps[axis] > 8) return refuse("element strides of 1 to 8");
    if (steps[axis] > 1) fail("element strides above 1 are not simulated");
    if (axis == 4) break;
    tensor.sizes[axis] = sizes[axis];
    tensor.strides[axis] = stride;
    tensor.box[axis] = box[axis];
  }
  if (tensor.row_bytes() % 16 != 0) return refuse("box rows of 16 n bytes");
  if (swizzle != CU_TENSOR_MAP_SWIZZLE_NONE && tensor.row_bytes() > 16 << swizzle) {
    return refuse("box rows no wider than the swizzle");
  }
  memcpy(map, &tensor, sizeof tensor);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* base) {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (must_fail()) return CUDA_ERROR_INVALID_VALUE;
  TensorMap tensor;
  memcpy(&tensor, map, sizeof tensor);
  if (tensor.signature != kEncoded) return refuse("encoding before its address is replaced");
  if (reinterpret_cast<uintptr_t>(base) % 16 != 0) return refuse("data aligned to 16 bytes");
  tensor.base = static_cast<char*>(base);
  memcpy(map, &tensor, sizeof tensor);
  return CUDA_SUCCESS;
}
