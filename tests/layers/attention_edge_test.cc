// Faults that users have met in attention libraries, on every family. Most take q = 0, which makes
// an output the mean of the visible values.
#include <sys/mman.h>

#include <cfloat>
#include <cmath>

#include "mha/layers/attention_merge.h"
#include "tests/support/attention_fixture.h"
#include "tests/support/cuda_busy_stream.h"
#include "tests/support/cuda_graph.h"

namespace mha_test {
namespace {

constexpr int64_t kDim = 8;

// Gigabytes of zeros, which on the host cost only the pages that are written.
class VastMemory {
 public:
  VastMemory(const Tester& t, size_t bytes) : bytes_(bytes) {
    if (t.on_gpu()) {
      mha_context_options options{};
      options.device = MHA_DEVICE_CUDA;
      (void)mha_context_create(&options, &gpu_);
      if (mha_context_allocate(gpu_, bytes, &data) != MHA_OK) return;
      EXPECT_EQ(mha_context_fill(gpu_, data, 0, bytes), MHA_OK);
      EXPECT_EQ(mha_context_synchronize(gpu_), MHA_OK);
    } else {
      data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (data == MAP_FAILED) data = nullptr;
    }
  }
  ~VastMemory() {
    if (gpu_ == nullptr && data != nullptr) munmap(data, bytes_);
    mha_context_free(gpu_, data);
    mha_context_destroy(gpu_);
  }

  void* data = nullptr;

 private:
  size_t bytes_;
  mha_context* gpu_ = nullptr;
};

class AttentionEdge : public FamilyTest {
 protected:
  // [1, tokens, 1, kDim], with one value all along each token.
  mha_tensor tokens(const std::vector<double>& values) {
    Array array = Array::zeros({1, static_cast<int64_t>(values.size()), 1, kDim});
    for (int64_t i = 0; i < array.size(); ++i) array[i] = values[i / kDim];
    return input_of(dtype, array);
  }

  // The other way round.
  testing::AssertionResult holds(const mha_tensor& t, const std::vector<double>& expected) {
    return near(mha_tensor_select(t, 3, kDim - 1), expected, 1e-3);
  }

  mha_tensor integers(const std::vector<double>& values, mha_dtype type = MHA_I32) {
    return input_of(type, Array({static_cast<int64_t>(values.size())}, values));
  }
  mha_tensor output_like(const mha_tensor& t) {
    return output(t.dtype, Shape(t.shape, t.shape + t.rank));
  }

  // Sets up `a` and `g`.
  void use(const mha_tensor& q, const mha_tensor& k, const mha_tensor& v) {
    a = {};
    a.q = q, a.k = k, a.v = v, a.out = output_like(q), a.family = family;
    a.lse = output(MHA_F32, {q.shape[0], q.shape[2], q.shape[1]});
    g = {};
    g.out = input(q.dtype, Shape(q.shape, q.shape + 4));
    g.q = output_like(q), g.k = output_like(k), g.v = output_like(v);
  }
  void average(int64_t queries, const std::vector<double>& values) {
    const mha_tensor v = tokens(values);
    use(tokens(std::vector<double>(queries)), input(dtype, {1, v.shape[1], 1, kDim}), v);
  }

  testing::AssertionResult forward() { return ok(mha_attention_forward(ctx, &a)); }
  testing::AssertionResult backward() { return ok(mha_attention_backward(ctx, &a, &g)); }
  bool has_backward() const { return family != MHA_ATTENTION_DECODE; }
  // Forward, and backward where the family has one.
  mha_status step(const mha_attention_args& args, const mha_attention_grads& grads,
                  mha_context* on = nullptr) {
    MHA_TRY(mha_attention_forward(on != nullptr ? on : ctx, &args));
    return has_backward() ? mha_attention_backward(on != nullptr ? on : ctx, &args, &grads)
                          : MHA_OK;
  }
  Array results() { return read_all({a.out, a.lse, g.q, g.k, g.v}); }
  // A line of a size that the family takes.
  std::string sized(const std::string& line) const {
    return (has_backward() ? "deterministic " : "") + line +
           (has_backward() ? "" : " queries=2 dropout=0");
  }

  bool is_finite(const mha_tensor& t) {
    const Array values = read(t);
    return std::isfinite(dot(values, values));
  }

  const bool takes_f32 = family == MHA_ATTENTION_CPU || family == MHA_ATTENTION_GENERIC;
  mha_dtype dtype = takes_f32 ? MHA_F32 : MHA_F16;
  mha_attention_args a{};
  mha_attention_grads g{};
};
MHA_ON_EVERY_FAMILY(AttentionEdge);

TEST_P(AttentionEdge, FullyMaskedRowsAreZeroAndGiveNoGradient) {
  use(input(dtype, {1, 8, 1, kDim}), input(dtype, {1, 8, 1, kDim}), input(dtype, {1, 8, 1, kDim}));
  Array mask = Array::zeros({8, 8});
  for (int i = 0; i < 16; ++i) mask(i / 4, i % 4) = 1;
  a.mask = input_of(MHA_BOOL, mask);
  ASSERT_TRUE(ok(step(a, g)));
  const std::vector<double> zeros(4 * kDim);
  EXPECT_TRUE(near(mha_tensor_slice(a.out, 1, 4, 4), zeros));
  EXPECT_TRUE(near(mha_tensor_slice(a.lse, 2, 4, 4), std::vector<double>(4, -kInfinity)));
  if (!has_backward()) return;
  for (const mha_tensor& t : {g.q, g.k, g.v})
    EXPECT_TRUE(near(mha_tensor_slice(t, 1, 4, 4), zeros));
  const Array before = results();
  write(mha_tensor_slice(g.out, 1, 4, 4), Array::full({4, kDim}, 1000));
  ASSERT_TRUE(backward());
  EXPECT_TRUE(is_same(results(), before));
}

TEST_P(AttentionEdge, FiniteBiasNeverMasksAndInfiniteBiasDoes) {
  average(4, {1, 3});
  a.bias = input_of(MHA_F32, Array({4, 1}, {-FLT_MAX, -kInfinity, FLT_MAX, -1e9}));
  g.out = tokens({1, 1, 1, 1});
  ASSERT_TRUE(ok(step(a, g)));
  EXPECT_TRUE(holds(a.out, {2, 0, 2, 2}));
  EXPECT_TRUE(near(a.lse, {-FLT_MAX, -kInfinity, FLT_MAX, -1e9}));
  EXPECT_TRUE(!has_backward() || holds(g.v, {1.5, 1.5}));
}

TEST_P(AttentionEdge, KeysOfEmptySequencesGetZeroGradients) {
  use(input(MHA_BF16, {1, 3, 1, 256}), input(MHA_BF16, {1, 9, 1, 256}),
      input(MHA_BF16, {1, 9, 1, 256}));
  a.query_offsets = integers({0, 0, 3, 3});
  a.key_offsets = integers({0, 4, 7, 9});
  ASSERT_TRUE(ok(step(a, g)));
  EXPECT_TRUE(is_finite(a.out));
  if (!has_backward()) return;
  for (const mha_tensor& t : {g.k, g.v}) {
    EXPECT_TRUE(is_finite(t));
    EXPECT_TRUE(is_same(read(mha_tensor_slice(t, 1, 0, 4)), Array::zeros({4, 256})));
    EXPECT_TRUE(is_same(read(mha_tensor_slice(t, 1, 7, 2)), Array::zeros({2, 256})));
  }
}

TEST_P(AttentionEdge, NoKeysGiveAnEmptyResultThatMergesWithItself) {
  average(2, {});
  const mha_attention_merge_args merge = {
      a.out, a.lse, a.out, a.lse, output_like(a.out), output_like(a.lse)};
  ASSERT_TRUE(forward());
  ASSERT_TRUE(ok(mha_attention_merge(ctx, &merge)));
  for (const mha_tensor& out : {a.out, merge.out}) EXPECT_TRUE(holds(out, {0, 0}));
  for (const mha_tensor& lse : {a.lse, merge.lse}) EXPECT_TRUE(near(lse, {-kInfinity, -kInfinity}));
}

TEST_P(AttentionEdge, TheCallerChoosesTheCausalCorner) {
  average(2, {0, 1, 2, 3, 4});
  a.causal = true;
  ASSERT_TRUE(forward());
  EXPECT_TRUE(holds(a.out, {1.5, 2}));
  a.top_left = true;
  ASSERT_TRUE(forward());
  EXPECT_TRUE(holds(a.out, {0, 0.5}));
}

TEST_P(AttentionEdge, CausalWithMoreQueriesThanKeys) {
  dtype = MHA_F16;
  average(5, {1, 3});
  a.causal = true;
  ASSERT_TRUE(ok(step(a, g)));
  EXPECT_TRUE(holds(a.out, {0, 0, 0, 1, 2}));
  EXPECT_TRUE(!has_backward() || (is_finite(g.q) && is_finite(g.k) && is_finite(g.v)));
}

TEST_P(AttentionEdge, WindowsCountTheQueryItself) {
  average(4, {0, 1, 2, 3});
  a.causal = true, a.window_left = 2;
  ASSERT_TRUE(forward());
  EXPECT_TRUE(holds(a.out, {0, 0.5, 1.5, 2.5}));
  a.causal = false, a.window_left = a.window_right = INT64_MAX;
  a.key_begin = integers({INT32_MIN, 2, INT32_MAX, 0});
  a.key_end = integers({INT32_MAX, INT32_MAX, INT32_MAX, INT32_MIN});
  ASSERT_TRUE(forward());
  EXPECT_TRUE(holds(a.out, {1.5, 2.5, 0, 0}));
}

TEST_P(AttentionEdge, PaddingChangesNoBit) {
  use(input(MHA_F16, {2, 3, 1, 64}), input(MHA_F16, {2, 3, 1, 64}), input(MHA_F16, {2, 3, 1, 64}));
  a.query_lengths = a.key_lengths = integers({1, 3});
  Array expected;
  for (const double padding : {0.0, kNaN, kInfinity, -kInfinity}) {
    for (const mha_tensor& t : {a.q, a.k, a.v, g.out}) {
      write(mha_tensor_slice(mha_tensor_select(t, 0, 0), 0, 1, 2), Array::full({2, 64}, padding));
    }
    ASSERT_TRUE(ok(step(a, g)));
    if (padding == 0) expected = results();
    EXPECT_TRUE(is_same(results(), expected)) << padding;
  }
}

TEST_P(AttentionEdge, EveryKindOfMaskHidesANaNKey) {
  for (int kind = 0; kind < 5; ++kind) {
    use(tokens({1, 2}), tokens({1, kNaN}), tokens({5, 7}));
    if (kind == 0) a.mask = input_of(MHA_BOOL, Array({2, 2}, {1, 0, 1, 0}));
    if (kind == 1) a.key_mask = integers({1, 0}, MHA_BOOL);
    if (kind == 2) a.bias = integers({0, -kInfinity}, dtype);
    if (kind == 3) a.key_end = integers({1});
    if (kind == 4) a.key_lengths = integers({1});
    ASSERT_TRUE(forward());
    EXPECT_TRUE(holds(a.out, {5, 5})) << kind;
  }
}

TEST_P(AttentionEdge, AVisibleNaNShows) {
  use(tokens({1, 2}), tokens({1, kNaN}), tokens({5, 7}));
  a.causal = true;
  ASSERT_TRUE(forward());
  EXPECT_TRUE(holds(a.out, {5, kNaN}));
}

TEST_P(AttentionEdge, RowsPastTheLastPackedSequenceAreZero) {
  const mha_tensor x = tokens({1, 0, 1, 0, 1, kNaN, kNaN, kNaN});
  use(x, x, x);
  a.query_offsets = a.key_offsets = integers({0, 5});
  ASSERT_TRUE(ok(step(a, g)));
  for (const mha_tensor& t : {a.out, g.q, g.k, g.v}) {
    EXPECT_TRUE(is_finite(t));
    EXPECT_TRUE(holds(mha_tensor_slice(t, 1, 5, 3), {0, 0, 0}));
    if (!has_backward()) break;
  }
}

TEST_P(AttentionEdge, OffsetsBeyond32Bits) {
  const int64_t far = (INT64_C(1) << 31) + 1024;
  const VastMemory memory(*this, 2 * (far + 1024));
  if (memory.data == nullptr) GTEST_SKIP() << "there is no room for 4 GiB";
  for (int axis = 0; axis < 3; ++axis) {
    Shape shape = {1, 1, 1, 64};
    shape[axis] = 2;
    use(input(MHA_BF16, shape), input(MHA_BF16, shape), input(MHA_BF16, shape));
    ASSERT_TRUE(ok(step(a, g)));
    const Array compact = results();
    auto* next = static_cast<uint16_t*>(memory.data);
    for (mha_tensor* t : {&a.q, &a.k, &a.v, &g.out, &a.out, &g.q, &g.k, &g.v}) {
      const bool is_written =
          t == &a.out || (has_backward() && (t == &g.q || t == &g.k || t == &g.v));
      for (int64_t i = 0; i < 2; ++i) {
        ASSERT_EQ(
            mha_context_copy(ctx, next + i * far, static_cast<uint16_t*>(t->data) + 64 * i, 128),
            MHA_OK);
        ASSERT_EQ(mha_context_fill(ctx, next + i * far, 0xFF, is_written ? 128 : 0), MHA_OK);
      }
      t->data = next, t->stride[axis] = far, next += 64;
    }
    ASSERT_TRUE(ok(step(a, g)));
    Array spread = Array::zeros({0});
    for (const mha_tensor& t : {a.out, a.lse, g.q, g.k, g.v}) {
      const int own_axis = t.rank == 4 ? axis : 0;
      for (int64_t i = 0; i < t.shape[own_axis]; ++i) {
        for (const double x : read(mha_tensor_select(t, own_axis, i)).values)
          spread.values.push_back(x);
      }
    }
    spread.shape = compact.shape;
    EXPECT_TRUE(is_same(spread, compact)) << "axis " << axis;
  }
}

// A window of kDim keys keeps this linear. With one-hot values and d_out, both out and the gradient
// of v then show the weights themselves.
TEST_P(AttentionEdge, BiasAndDropoutBeyond32Bits) {
  if (!has_backward()) GTEST_SKIP() << "for many queries";
  const int64_t length = on_simulator() ? 160 : 73728;
  const int64_t stride = on_simulator() ? 1 << 25 : length;
  const VastMemory memory(*this, 2 * length * stride);
  if (memory.data == nullptr) GTEST_SKIP() << "there is no room for 10 GiB";
  Array one_hot = Array::zeros({1, length, 1, kDim});
  for (int64_t i = 0; i < length; ++i) one_hot(i, 0, i % kDim) = 1;
  const mha_tensor zeros = input_of(MHA_BF16, Array::zeros(one_hot.shape));
  use(zeros, zeros, input_of(MHA_BF16, one_hot));
  g.out = a.v;
  a.causal = true, a.window_left = kDim, a.dropout = 0.5F;
  a.bias = mha_tensor_2d(memory.data, MHA_BF16, length, length);
  a.bias.stride[0] = stride;
  // The last 16 queries hide half of their keys.
  const mha_tensor hide = input_of(MHA_BF16, Array::full({4}, -kInfinity));
  for (int64_t i = length - 16; i < length; ++i) {
    ASSERT_EQ(mha_context_copy(ctx, static_cast<uint16_t*>(memory.data) + i * stride + i - 3,
                               hide.data, 8),
              MHA_OK);
  }
  ASSERT_TRUE(ok(step(a, g)));
  const Array out = read(a.out);
  const Array d_v = read(g.v);
  int kept = 0;
  for (int64_t i = length - 16; i < length; ++i) {
    for (int64_t j = i - kDim + 1; j <= i; ++j) {
      const double weight = out(i, 0, j % kDim);
      EXPECT_TRUE(weight == 0 || (weight == 0.5 && j < i - 3)) << i << ", " << j << ": " << weight;
      EXPECT_EQ(d_v(j, 0, i % kDim), weight) << i << ", " << j;
      kept += weight != 0;
    }
  }
  EXPECT_NEAR(kept, 32, 16);
}

TEST_P(AttentionEdge, OddHeadSizesAndMisalignedData) {
  check_all(
      {"dim=8", "dim=32", "dim=40", "dim=72", "dim=80", "dim=96", "dim=100",
       "dtype=f32 layout=offset heads=4"},
      has_backward() ? "dtype=f16 batch=1 heads=1 queries=17" : "dtype=f16 queries=2 keys=17");
}

TEST_P(AttentionEdge, SumsThatOverflowSixteenBits) {
  dtype = MHA_F16;
  // Each dot product is 720,000, and the values add up to 18,000,000.
  use(tokens({300, -300}), tokens(std::vector<double>(300, 300)),
      tokens(std::vector<double>(300, 60000)));
  ASSERT_TRUE(forward());
  EXPECT_TRUE(near(a.out, std::vector<double>(2 * kDim, 60000), 32));
  const double score = 720000 / std::sqrt(8.0);
  EXPECT_TRUE(near(a.lse, {score + std::log(300), std::log(300) - score}, 0.1));
}

TEST_P(AttentionEdge, HugeScoresPickOneKey) {
  dtype = takes_f32 ? MHA_F32 : MHA_BF16;
  for (const double size : {1e2, 1e3, 1e4, 1e8, 1e15}) {
    use(tokens({size, -size}), tokens({size, 2 * size, -size}), tokens({1, 2, 3}));
    g.out = tokens({1, 1});
    ASSERT_TRUE(ok(step(a, g)));
    EXPECT_TRUE(holds(a.out, {2, 3})) << size;
    // The tuned families state a limit for backward: scores up to 2^24, which lse holds to a unit.
    if (!has_backward() || (!takes_f32 && size > 1e3)) continue;
    EXPECT_TRUE(is_finite(g.q) && is_finite(g.k) && is_finite(g.v)) << size;
  }
}

TEST_P(AttentionEdge, MoreSequencesOrHeadsThanAGridHasRows) {
  if (!on_gpu()) GTEST_SKIP() << "for a GPU only";
  check_all({"batch=65600 heads=1 key_lengths", "batch=1 heads=65600"}, "queries=1 keys=2 dim=8");
}

TEST_P(AttentionEdge, BadLengthsAndOffsetsAreReportedAndStayInBounds) {
  const Shape shape = {2, 6, 1, kDim};
  for (const double bad : {-1.0, 7.0, 2e9, -2e9}) {
    use(input(dtype, shape), input(dtype, shape), input(dtype, shape));
    (bad > 0 ? a.key_lengths : a.query_lengths) = integers({3, bad});
    EXPECT_TRUE(faults(step(a, g), "lengths")) << bad;
    std::swap(a.key_lengths, a.query_lengths);
    EXPECT_TRUE(faults(step(a, g), "lengths")) << bad;
  }
  const Shape packed = {1, 6, 1, kDim};
  for (const std::vector<double>& bad :
       {std::vector<double>{0, 5, 2}, {-1, 2, 4}, {0, 3, 7}, {0, 1, 6}, {2e9, -2e9, 2e9}}) {
    use(input(dtype, packed), input(dtype, packed), input(dtype, packed));
    a.max_query_length = a.max_key_length = 4;
    a.query_offsets = integers(bad);
    a.key_offsets = integers({0, 3, 6});
    EXPECT_TRUE(faults(step(a, g), "offsets"));
    std::swap(a.key_offsets, a.query_offsets);
    EXPECT_TRUE(faults(step(a, g), "offsets"));
    clear();
  }
  // Several tiles a sequence, which in backward take turns that must not wait for a lost tile.
  if (!has_backward()) return;
  const Shape tiles = {1, 610, 1, kDim};
  use(input(dtype, tiles), input(dtype, tiles), input(dtype, tiles));
  a.query_offsets = integers({0, 600, 100, 110});
  a.key_offsets = integers({0, 300, 310, 320});
  EXPECT_TRUE(faults(step(a, g), "offsets"));
  std::swap(a.key_offsets, a.query_offsets);
  EXPECT_TRUE(faults(step(a, g), "offsets"));
}

TEST_P(AttentionEdge, RecomputationDrawsTheSameMask) {
  if (!has_backward()) GTEST_SKIP() << "the family has no dropout";
  AttentionCase first(this, "dropout=0.1 deterministic queries=40", family);
  AttentionCase second(this, "dropout=0.1 seed=1 queries=40", family);
  ASSERT_TRUE(ok(step(first.args, first.grads)));
  const Array expected = first.results();
  ASSERT_TRUE(ok(mha_attention_forward(ctx, &second.args)));
  ASSERT_TRUE(ok(step(first.args, first.grads)));
  EXPECT_TRUE(is_same(first.results(), expected));
}

TEST_P(AttentionEdge, DeterministicRunsGiveTheSameBits) {
  // The simulator starts blocks in another order on each launch.
  const std::string size =
      on_gpu() ? "queries=1024 heads=8 kv_heads=2" : "queries=140 keys=270 heads=2 kv_heads=1";
  for (const char* features : {" dim=128", " dim=256 causal", " dim=8 batch=2 bias=qk sinks"}) {
    AttentionCase c(this, sized("batch=1 keys=1024 " + size + features), family);
    std::vector<char> first;
    for (int run = 0; run < (on_gpu() ? 100 : 2); ++run) {
      ASSERT_EQ(step(c.args, c.grads), MHA_OK) << mha_context_error(ctx);
      std::vector<char> bits;
      for (const mha_tensor& t :
           {c.args.out, c.grads.q, c.grads.k, c.grads.v, c.grads.bias, c.grads.sinks}) {
        bits.resize(bits.size() + mha_tensor_bytes(t));
        ASSERT_EQ(mha_context_download(ctx, bits.data() + bits.size() - mha_tensor_bytes(t), t.data,
                                       mha_tensor_bytes(t)),
                  MHA_OK);
      }
      if (run == 0) first = bits;
      ASSERT_TRUE(bits == first) << features << ", run " << run;
    }
    clear();
  }
}

TEST_P(AttentionEdge, BatchMatesChangeNoBit) {
  if (!has_backward()) GTEST_SKIP() << "the family is invariant only over a cache";
  const int64_t keys = on_gpu() ? 4096 : 300;
  const int64_t queries = keys;
  const int64_t mates = on_gpu() ? 63 : 7;
  const int64_t mate = 3;  // queries of each; they have 3 keys
  const Shape kv = {1, keys + 3 * mates, 1, 64};
  use(input(MHA_BF16, {1, queries + mate * mates, 2, 64}), input(MHA_BF16, kv),
      input(MHA_BF16, kv));
  a.causal = a.batch_invariant = true;
  a.max_query_length = queries, a.max_key_length = keys;
  std::vector<double> query_offsets;
  std::vector<double> key_offsets;
  for (int64_t i = 0; i <= mates + 1; ++i) {
    query_offsets.push_back(static_cast<double>(i > mates ? mate * mates + queries : mate * i));
    key_offsets.push_back(static_cast<double>(i > mates ? 3 * mates + keys : 3 * i));
  }
  a.query_offsets = integers(query_offsets);
  a.key_offsets = integers(key_offsets);
  ASSERT_TRUE(ok(step(a, g)));
  // The last sequence alone, and not packed.
  a.query_offsets = a.key_offsets = {};
  for (mha_tensor* t : {&a.q, &a.out, &g.out, &g.q})
    *t = mha_tensor_slice(*t, 1, mate * mates, queries);
  for (mha_tensor* t : {&a.k, &a.v, &g.k, &g.v}) *t = mha_tensor_slice(*t, 1, 3 * mates, keys);
  a.lse = mha_tensor_slice(a.lse, 2, mate * mates, queries);
  const Array among_others = results();
  const mha_tensor d_out = g.out;
  use(mha_tensor(a.q), mha_tensor(a.k), mha_tensor(a.v));
  g.out = d_out;
  a.causal = a.batch_invariant = true;
  ASSERT_TRUE(ok(step(a, g)));
  EXPECT_TRUE(is_same(results(), among_others));
}

TEST_P(AttentionEdge, TheMeasuredScratchIsExact) {
  AttentionCase c(
      this, sized("keys=600 kv_heads=1 key_mask=holes query_lengths bias=1hqk accumulate"), family);
  for (const bool is_backward : {false, true}) {
    if (is_backward && !has_backward()) break;
    const auto call = [&](const mha_attention_args& args) {
      return is_backward ? mha_attention_backward(ctx, &args, &c.grads)
                         : mha_attention_forward(ctx, &args);
    };
    mha_attention_args unplaced = c.args;
    for (mha_tensor* t : {&unplaced.q, &unplaced.out, &unplaced.bias, &unplaced.key_mask})
      t->data = nullptr;
    ASSERT_EQ(mha_scratch_begin_measuring(ctx), MHA_OK);
    ASSERT_EQ(call(unplaced), MHA_OK) << mha_context_error(ctx);
    const size_t needed = mha_scratch_end_measuring(ctx);
    void* memory = bytes(needed);
    ASSERT_EQ(mha_scratch_wrap(ctx, memory, needed - 1), MHA_OK);
    EXPECT_TRUE(refuses(call(c.args), "scratch", MHA_OUT_OF_MEMORY));
    ASSERT_EQ(mha_scratch_wrap(ctx, memory, needed), MHA_OK);
    EXPECT_TRUE(ok(call(c.args)));
  }
}

TEST_P(AttentionEdge, AGraphHoldsEveryLaunchAndDrawsFreshMasks) {
  if (on_cpu()) GTEST_SKIP() << "the CPU has no graphs";
  AttentionCase c(
      this, sized("queries=40 keys=100 dropout=0.5 lengths key_mask=holes bias=qk sinks"), family);
  const mha_tensor state = input_of(MHA_I64, Array({2}, {1, 0}));
  c.args.rng.device_state = static_cast<uint64_t*>(state.data);
  const std::vector<Array> states = {Array({2}, {1, 0}), Array({2}, {1, 1}), Array({2}, {1, 2}),
                                     Array({2}, {9, 0})};
  std::vector<Array> eager;
  for (const Array& values : states) {
    write(state, values);
    ASSERT_TRUE(ok(step(c.args, c.grads)));
    eager.push_back(c.results());
  }
  EXPECT_TRUE(!has_backward() || !is_same(eager[0], eager[1]));
  // q too arrives within the graph, so a launch on another stream would find it missing.
  const mha_tensor q = c.args.q;
  c.args.q = output_like(q);
  Graph graph(ctx);
  ASSERT_EQ(graph.capture([&] {
    MHA_TRY(mha_context_copy(ctx, c.args.q.data, q.data, mha_tensor_bytes(q)));
    MHA_TRY(step(c.args, c.grads));
    return mha_context_fill(ctx, c.args.q.data, 0xFF, mha_tensor_bytes(q));
  }),
            MHA_OK)
      << mha_context_error(ctx);
  for (size_t i = 0; i < states.size(); ++i) {
    write(state, states[i]);
    write(c.args.out, Array::full({mha_tensor_count(c.args.out)}, kNaN));
    ASSERT_TRUE(ok(graph.replay()));
    EXPECT_TRUE(is_same(c.results(), eager[i])) << i;
  }
}

TEST_P(AttentionEdge, WaitsForAQueryThatArrivesLateOnItsStream) {
  if (on_cpu()) GTEST_SKIP() << "the CPU has no streams";
  for (const char* features : {"", " lengths key_mask=holes bias=qk sinks"}) {
    AttentionCase c(this, sized(std::string("queries=40 keys=100") + features), family);
    ASSERT_TRUE(ok(step(c.args, c.grads)));
    const Array expected = c.results();
    const mha_tensor q = c.args.q;
    c.args.q = output_like(q);
    c.args.out = output_like(c.args.out);
    dirty_scratch();
    BusyStream stream(ctx);
    ASSERT_EQ(stream.delay(), MHA_OK);
    ASSERT_EQ(mha_context_copy(ctx, c.args.q.data, q.data, mha_tensor_bytes(q)), MHA_OK);
    ASSERT_TRUE(ok(step(c.args, c.grads)));
    EXPECT_TRUE(is_same(c.results(), expected)) << features;
  }
}

TEST_P(AttentionEdge, TwoStreamsShareNothing) {
  if (on_cpu()) GTEST_SKIP() << "the CPU has no streams";
  Tester other(backend);
  const std::string line =
      sized(on_gpu() ? "queries=600 keys=2048 key_mask=holes" : "key_mask=holes");
  AttentionCase cases[] = {{this, line, family}, {&other, line + " seed=1", family}};
  Tester* const testers[] = {this, &other};
  const Graph streams[] = {Graph(ctx), Graph(other.ctx)};
  Array serial[2];
  for (int i = 0; i < 2; ++i) {
    ASSERT_TRUE(testers[i]->ok(step(cases[i].args, cases[i].grads, testers[i]->ctx)));
    serial[i] = cases[i].results();
  }
  for (int i = 0; i < (on_gpu() ? 200 : 2); ++i) {
    ASSERT_EQ(step(cases[i % 2].args, cases[i % 2].grads, testers[i % 2]->ctx), MHA_OK);
  }
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(is_same(cases[i].results(), serial[i]));
}

TEST_P(AttentionEdge, ASecondGpuGivesTheSameBits) {
  Tester second(backend, 1);
  if (on_cpu() || second.ctx == nullptr) GTEST_SKIP() << "there is no second GPU";
  const std::string line = sized("dtype=f16 batch=1 heads=1 dim=128 keys=200");
  AttentionCase here(this, line, family);
  AttentionCase there(&second, line, family);
  ASSERT_TRUE(ok(step(here.args, here.grads)));
  ASSERT_TRUE(second.ok(step(there.args, there.grads, second.ctx)));
  EXPECT_TRUE(is_same(there.results(), here.results()));
}

}  // namespace
}  // namespace mha_test
