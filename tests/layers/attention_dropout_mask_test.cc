// The keep mask that attention's dropout draws, as mha_attention_dropout_mask gives it.
#include <cmath>

#include "mha/layers/attention_weights.h"
#include "tests/support/tester.h"

namespace mha_test {
namespace {

using AttentionDropoutMask = BackendTest;
MHA_ON_EVERY_BACKEND(AttentionDropoutMask);

Array dropout_mask(Tester* t, const Shape& shape, mha_attention_dropout_mask_args args) {
  args.keep = t->output(MHA_BOOL, shape, Layout().pad(3));
  EXPECT_TRUE(t->ok(mha_attention_dropout_mask(t->ctx, &args)));
  return t->read(args.keep);
}

TEST_P(AttentionDropoutMask, ARanksMaskIsASliceOfTheCpusWholeMask) {
  Tester cpu(Backend::kCpu);
  mha_attention_dropout_mask_args args = {{}, 0.5F, {11, 12, 13, nullptr}, 0, 0};
  const Array whole = dropout_mask(&cpu, {3, 4, 40, 300}, args);
  args.batch_offset = 1, args.head_offset = 2;
  const Array part = dropout_mask(this, {2, 2, 21, 131}, args);
  Array expected = part;
  for (int64_t i = 0; i < part.size(); ++i) {
    expected[i] = whole(1 + i / 131 / 21 / 2, 2 + i / 131 / 21 % 2, i / 131 % 21, i % 131);
  }
  EXPECT_TRUE(is_same(part, expected));
}

TEST_P(AttentionDropoutMask, MasksHaveTheRateAndNoPattern) {
  const Shape shape = {2, 2, 128, 512};
  for (const float rate : {0.0F, 0.002F, 0.1F, 0.5F}) {
    const Array keep = dropout_mask(this, shape, {{}, rate, {1, 2, 3, nullptr}, 0, 0});
    const auto n = static_cast<double>(keep.size());
    const double variance = rate * (1 - rate);
    EXPECT_NEAR(1 - dot(keep, keep) / n, rate, 5 * std::sqrt(variance / n)) << rate;
    // Neighbours along each axis, and at the distances of the generator's layout.
    for (const int64_t step :
         {1, 2, 8, 32, 128, 512, 2 * 512, 8 * 512, 16 * 512, 128 * 512, 256 * 512}) {
      double covariance = 0;
      for (int64_t i = step; i < keep.size() && rate >= 0.1F; ++i) {
        covariance += (keep[i] - 1 + rate) * (keep[i - step] - 1 + rate) / n;
      }
      EXPECT_NEAR(covariance, 0, 5 * variance / std::sqrt(n)) << rate << " at " << step;
    }
  }
}

}  // namespace
}  // namespace mha_test
