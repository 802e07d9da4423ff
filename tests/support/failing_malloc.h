// Replaces malloc and calloc, so that a test can make one of them fail. Only one file of a binary
// may include it.
#ifndef MHA_TESTS_SUPPORT_FAILING_MALLOC_H_
#define MHA_TESTS_SUPPORT_FAILING_MALLOC_H_

#include <cstdlib>

namespace mha_test {

// While it lives, this thread's allocation fails once, after `successes` others.
class FailingMalloc {
 public:
#ifdef __GLIBC__
  static constexpr bool kIsAvailable = true;
#else
  static constexpr bool kIsAvailable = false;
#endif

  explicit FailingMalloc(int successes) { successes_left_ = successes; }
  ~FailingMalloc() { successes_left_ = -1; }
  FailingMalloc(const FailingMalloc&) = delete;
  FailingMalloc& operator=(const FailingMalloc&) = delete;

  static bool has_failed() { return successes_left_ < 0; }

  // The replacements also run before ASan has set up its shadow memory.
  __attribute__((no_sanitize("address", "undefined"))) static bool must_fail() {
    return successes_left_ >= 0 && successes_left_-- == 0;
  }

 private:
  // Any other model may call malloc to reach the variable.
  __attribute__((tls_model("initial-exec"))) static inline thread_local int successes_left_ = -1;
};

}  // namespace mha_test

#ifdef __GLIBC__
// NOLINTBEGIN(misc-definitions-in-headers): an inline function replaces nothing.
extern "C" {
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
// A sanitizer's own, where there is one: its free will be given the memory.
__attribute__((weak)) void* __interceptor_malloc(size_t size);
__attribute__((weak)) void* __interceptor_calloc(size_t count, size_t size);

void* malloc(size_t size) noexcept {
  if (mha_test::FailingMalloc::must_fail()) return nullptr;
  return __interceptor_malloc != nullptr ? __interceptor_malloc(size) : __libc_malloc(size);
}

void* calloc(size_t nmemb, size_t size) noexcept {
  if (mha_test::FailingMalloc::must_fail()) return nullptr;
  return __interceptor_calloc != nullptr ? __interceptor_calloc(nmemb, size)
                                         : __libc_calloc(nmemb, size);
}
}
// NOLINTEND(misc-definitions-in-headers)
#endif

#endif  // MHA_TESTS_SUPPORT_FAILING_MALLOC_H_
