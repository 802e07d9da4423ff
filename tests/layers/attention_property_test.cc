// Draws shapes, strides, dtypes and mixes of features, and compares every family with the oracle.
// MHA_CASES sets how many, and MHA_FIRST_CASE the seed of the first. A failure prints its line,
// which attention_test runs alone.
#include <sstream>

#include "tests/support/attention_fixture.h"

namespace mha_test {
namespace {

class LineDrawer {
 public:
  LineDrawer(int64_t seed, mha_attention_family family)
      : random_(seed), tuned_(family != MHA_ATTENTION_CPU && family != MHA_ATTENTION_GENERIC) {
    line_ << "seed=" << seed;
    draw_sizes(family == MHA_ATTENTION_DECODE);
    // Some cases have one feature or none, and some have most.
    richness_ = pick<double>({0.3, 1, 1, 2.5});
    draw_masks();
    draw_scores();
    draw_outputs(family == MHA_ATTENTION_DECODE);
  }

  std::string line() const { return line_.str(); }

 private:
  template <typename T = const char*>
  T pick(std::initializer_list<T> values) {
    return values.begin()[random_.bits() % values.size()];
  }

  template <typename T>
  T set(const char* name, T value) {
    line_ << " " << name << "=" << value;
    return value;
  }

  template <typename T = int>
  bool maybe(double chance, const char* name, T value = 1) {
    const bool drawn = random_.chance(chance * richness_);
    if (drawn) set(name, value);
    return drawn;
  }

  // Mostly short, and otherwise next to the edge of some family's tile.
  int64_t length() {
    if (random_.chance(0.02)) return 0;
    if (random_.chance(0.75)) return random_.integer(1, 40);
    return pick({48, 64, 96, 128, 192, 256, 384}) + random_.integer(-1, 2);
  }

  int64_t head_size() {
    if (random_.chance(0.6)) return pick({8, 16, 32, 64});
    if (tuned_) return 8 * random_.integer(1, 32);
    return random_.integer(1, random_.chance(0.9) ? 70 : 512);
  }

  void draw_sizes(bool few_queries) {
    set("dtype", tuned_ ? pick({"f16", "bf16"}) : pick({"f32", "f32", "f16", "bf16"}));
    const int64_t queries = set("queries", few_queries ? random_.integer(1, 16) : length());
    keys_ = !few_queries && random_.chance(0.4) ? queries : length();
    // Few queries against many keys are what the tuned families split.
    if (tuned_ && queries <= 40 && random_.chance(0.06)) keys_ = random_.integer(1025, 2600);
    set("keys", keys_);
    const int64_t dim = set("dim", head_size());
    const int64_t value_dim = set("value_dim", random_.chance(0.8) ? dim : head_size());
    const bool large = queries * keys_ * (dim + value_dim) > 200000;
    set("batch", random_.integer(1, large ? 2 : 4));
    const int64_t kv_heads = set("kv_heads", large ? 1 : random_.integer(1, 2));
    set("heads", kv_heads * random_.integer(1, large ? 2 : 3));
    const char* aligned = pick({"head_major", "time_major", "padded"});
    maybe(0.5, "layout", tuned_ ? aligned : pick({aligned, "offset", "strided"}));
  }

  void draw_masks() {
    maybe(0.35, "causal");
    maybe(0.15, "top_left");
    maybe(0.15, "window_left", random_.integer(1, keys_ + 2));
    maybe(0.1, "window_right", random_.integer(1, keys_ + 2));
    maybe(0.15, "query_lengths");
    maybe(0.2, "key_lengths");
    if (maybe(0.2, "packed", pick({"1", "1", "q", "k"}))) maybe(0.15, "unbounded");
    maybe(0.15, "key_mask", pick({"right", "left", "holes"}));
    maybe(0.08, "key_begin");
    maybe(0.08, "key_end");
    maybe(0.15, "mask", axes());
  }

  std::string axes() {
    std::string letters = "bhqk";
    for (char& letter : letters) letter = random_.chance(0.3) ? '1' : letter;
    return letters.substr(random_.chance(0.7) ? 0 : random_.integer(1, 3));
  }

  void draw_scores() {
    maybe(0.15, "scale", pick({0.05, 0.3, -0.1}));
    maybe(0.1, "spread", pick({0.01, 3.0}));
    maybe(0.12, "softcap", pick({1.5, 30.0}));
    maybe(0.12, "alibi");
    maybe(0.15, "sinks");
    if (maybe(0.25, "bias", axes())) {
      maybe(0.3, "bias_f32");
      maybe(0.3, "bias_hides", pick({"inf", "huge"}));
    }
  }

  void draw_outputs(bool forward_only) {
    maybe(0.1, "batch_invariant");
    if (keys_ > 0 && random_.chance(forward_only ? 0.6 : 0.08)) {
      set("cache", pick({"contiguous", "1", "3", "16", "128"}));
      set("cache_queries", pick({0, 2}));
      if (maybe(0.3, "cache_dtype", pick({"i8", "u8"})))
        set("cache_scales", pick({"head", "token"}));
      return;
    }
    if (forward_only) {
      set("grads", "none");
      return;
    }
    if (maybe(0.25, "dropout", pick({0.1, 0.5}))) {
      maybe(0.3, "device_rng");
      maybe(0.3, "batch_offset", random_.integer(1, 1 << 29));
      maybe(0.3, "head_offset", random_.integer(1, 1 << 22));
    }
    maybe(0.15, "grads", pick({"q", "k", "v", "kv", "qbs"}));
    maybe(0.15, "d_lse");
    maybe(0.1, "accumulate");
    maybe(0.2, "deterministic");
    maybe(0.05, "weights");
  }

  Random random_;
  const bool tuned_;
  double richness_ = 1;
  int64_t keys_ = 0;
  std::ostringstream line_;
};

using AttentionProperty = FamilyTest;
MHA_ON_EVERY_FAMILY(AttentionProperty);

TEST_P(AttentionProperty, AgreesWithTheOracle) {
  const int64_t count = environment_integer("MHA_CASES", on_simulator() ? 25 : on_cpu() ? 200 : 60);
  const int64_t first = environment_integer("MHA_FIRST_CASE", 0);
  int64_t ran = 0;
  for (int64_t seed = first; seed < first + count; ++seed)
    ran += check(LineDrawer(seed, family).line());
  EXPECT_GE(2 * ran, count) << "the family passed over most cases";
  std::cout << ran << " cases ran\n";
}

}  // namespace
}  // namespace mha_test
