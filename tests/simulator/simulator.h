// How a test steers the simulator. It needs no CUDA header and links with the real library too,
// where controls() is null. See docs/simulator.md.
#ifndef TESTS_SIMULATOR_SIMULATOR_H_
#define TESTS_SIMULATOR_SIMULATOR_H_

#include <cstddef>
#include <cstdint>

namespace mha::simulator {

// A context reads these when it is created, so change them before that.
struct Gpu {
  int architecture = 90;
  int built_for = 91;  // as mha_cuda_built_architecture; 0 is a build with no code for this GPU
  int sm_count = 4;    // few, so that persistent kernels go round their loops at small sizes
  int shared_bytes = 227 * 1024;
  int l2_bytes = 50 << 20;
  int count = 2;  // of GPUs
};

constexpr Gpu kHopper = {};
constexpr Gpu kAmpere = {80, 80, 4, 163 * 1024, 40 << 20};
constexpr Gpu kAda = {89, 80, 4, 99 * 1024, 48 << 20};
constexpr Gpu kTuring = {75, 75, 4, 64 * 1024, 4 << 20};

struct Controls {
  Gpu gpu;
  uint64_t seed = 1;  // of the scheduler; moves on with each launch
  // If n > 0, the nth device call from now fails. Every call counts it down, so a value that is
  // still positive afterwards means that nothing failed.
  int64_t fail_call = 0;
  int context = 0;  // which of a GPU's CUcontexts is current; each has its own CUfunctions

  // Running totals.
  int64_t launches = 0;  // kernels and cuBLASLt products
  int64_t allocations = 0;
  int64_t frees = 0;
  int64_t synchronizations = 0;
};

extern "C" __attribute__((weak)) Controls* mha_simulator_controls();
// Until it is freed, a kernel that touches the first or last `guard` bytes of this allocation
// fails.
extern "C" __attribute__((weak)) void mha_simulator_guard(void* allocation, size_t bytes,
                                                          size_t guard);

inline Controls* controls() {
  return mha_simulator_controls == nullptr ? nullptr : mha_simulator_controls();
}

// Poses as another GPU while it lives. Does nothing on the real library.
class Pose {
 public:
  explicit Pose(const Gpu& gpu) {
    if (controls() == nullptr) return;
    before_ = controls()->gpu;
    controls()->gpu = gpu;
  }
  ~Pose() {
    if (controls() != nullptr) controls()->gpu = before_;
  }
  Pose(const Pose&) = delete;
  Pose& operator=(const Pose&) = delete;

 private:
  Gpu before_;
};

}  // namespace mha::simulator

#endif  // TESTS_SIMULATOR_SIMULATOR_H_
