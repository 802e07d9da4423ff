// Each of the library's own calls to malloc fails once. ASan's leak check covers what the failures
// leave behind. CUDA's share runs on the simulator alone: a real driver calls malloc too.
#include <cstdio>

#include "mha/layers/linear.h"
#include "mha/layers/sequence.h"
#include "mha/layers/training_layer.h"
#include "tests/support/failing_malloc.h"
#include "tests/support/tester.h"

namespace mha_test {
namespace {

class HostMemory : public BackendTest {
 protected:
  void SetUp() override {
    if (!FailingMalloc::kIsAvailable) GTEST_SKIP() << "replacing malloc needs glibc";
    if (on_gpu()) GTEST_SKIP() << "the driver's allocations would fail too";
  }

  static mha_status without_memory(const std::function<mha_status()>& call) {
    const FailingMalloc failing(0);
    return call();
  }
};
MHA_ON_EVERY_BACKEND(HostMemory);

// Makes all that lives on the host, and goes on from wherever an earlier attempt stopped.
mha_status create_all(mha_device device, mha_context** ctx, mha_training_layer** layer) {
  mha_context_options place{};
  place.device = device;
  if (*ctx == nullptr) MHA_TRY(mha_context_create(&place, ctx));
  mha_training_layer_options options{};
  options.dtype = MHA_F32, options.max_tokens = 4, options.hidden = 8, options.heads = 2;
  if (*layer == nullptr) MHA_TRY(mha_training_layer_create(*ctx, &options, layer));
  return mha_scratch_reserve(*ctx, 1 << 26);
}

TEST_P(HostMemory, EachAllocationOfACreationFailsOnce) {
  const mha_device device = mha_context_device(ctx);
  int successes = 0;
  for (bool has_failed = true; has_failed; ++successes) {
    mha_context* fresh = nullptr;
    mha_training_layer* layer = nullptr;
    mha_status status = MHA_OK;
    {
      const FailingMalloc failing(successes);
      status = create_all(device, &fresh, &layer);
      has_failed = FailingMalloc::has_failed();
    }
    EXPECT_EQ(status, has_failed ? MHA_OUT_OF_MEMORY : MHA_OK) << successes;
    EXPECT_TRUE(!has_failed || mha_context_error(fresh)[0] != '\0') << successes;
    EXPECT_EQ(create_all(device, &fresh, &layer), MHA_OK) << successes;
    mha_training_layer_destroy(layer);
    mha_context_destroy(fresh);
  }
  EXPECT_GT(successes, 6);
}

TEST_P(HostMemory, TheFirstProductMayFindNoRoomForItsPlans) {
  if (on_cpu()) GTEST_SKIP() << "the CPU keeps no plans";
  mha_linear_args args{};
  args.x = input_of(MHA_F32, Array({1, 2}, {1, 2}));
  args.weight = input_of(MHA_F32, Array({2, 2}, {3, 4, 5, 6}));
  args.out = output(MHA_F32, {1, 2});
  const auto multiply = [&] { return mha_linear_forward(ctx, &args); };
  EXPECT_TRUE(refuses(without_memory(multiply), "plans", MHA_OUT_OF_MEMORY));
  ASSERT_TRUE(ok(multiply()));
  EXPECT_TRUE(near(args.out, {11, 17}));
}

TEST_P(HostMemory, ADumpWithoutRoomPrintsNothing) {
  mha_dump_args args{};
  args.tensor = input(MHA_F16, {3, 5});
  args.file = std::tmpfile();
  ASSERT_NE(args.file, nullptr);
  const auto dump = [&] { return mha_dump(ctx, &args); };
  EXPECT_TRUE(refuses(without_memory(dump), "dump", MHA_OUT_OF_MEMORY));
  EXPECT_EQ(std::ftell(args.file), 0);
  EXPECT_TRUE(ok(dump()));
  EXPECT_GT(std::ftell(args.file), 0);
  std::fclose(args.file);
}

}  // namespace
}  // namespace mha_test
