#include "mha/layers/quantized_linear.h"

#include <algorithm>
#include <cmath>

#include "mha/private/context.h"
#include "tests/simulator/simulator.h"
#include "tests/support/gemm_oracle.h"
#include "tests/support/inference_oracle.h"
#include "tests/support/tester.h"

namespace mha_test {
namespace {

mha_quantized_weight empty_weight(Tester& t, mha_dtype dtype, int64_t out, int64_t in,
                                  int64_t group) {
  mha_quantized_weight w{};
  EXPECT_EQ(mha_quantized_weight_describe(t.ctx, dtype, out, in, group, &w), MHA_OK);
  w.levels.data = t.bytes(mha_tensor_bytes(w.levels));
  w.scales.data = t.bytes(mha_tensor_bytes(w.scales));
  return w;
}

mha_quantized_weight repack(Tester& t, mha_dtype dtype, const Levels& clear) {
  const int64_t in = clear.levels.shape[1];
  mha_repack_awq_args args{};
  args.qweight = t.input_of(MHA_I32, awq_words(transposed(clear.levels)), Layout().pad(1));
  args.qzeros = t.input_of(MHA_I32, awq_words(clear.zero_points));
  args.scales = t.input_of(dtype, clear.scales, Layout().order({1, 0}));
  args.packed = empty_weight(t, dtype, clear.levels.shape[0], in, in / clear.scales.shape[0]);
  EXPECT_TRUE(t.ok(mha_repack_awq(t.ctx, &args)));
  return args.packed;
}

enum {
  kGated = 1,
  kBias = 2,
  kResidual = 4,
  kMisaligned = 8,
  kOddOut = 16,
  kOneRowRepeated = 32,  // which Hopper's copy engine cannot read
  kAll = kGated | kBias | kResidual
};

struct Case {
  int64_t rows, out, in, group;
  int flags;
};

void check_product(Tester& t, mha_dtype dtype, const Case& c) {
  SCOPED_TRACE(testing::Message() << mha_dtype_name(dtype) << " " << c.rows << "x" << c.out << "x"
                                  << c.in << " group " << c.group << " flags " << c.flags);
  // AWQ has only multiples of 8 features; the layer is told of the first c.out.
  const Levels clear = random_levels(t.random, (c.out + 7) / 8 * 8, c.in, c.group, dtype);
  const Array whole = clear.weight();
  Array weight = Array::zeros({c.out, c.in});
  for (int64_t i = 0; i < weight.size(); ++i) weight[i] = whole[i];
  const auto layout_if = [&](int odd) {
    return c.flags & odd ? Layout().pad(3).offset(1) : Layout().pad(8);
  };
  const Layout layout = layout_if(kOddOut);
  mha_quantized_linear_args args{};
  args.gated = c.flags & kGated;
  args.weight = repack(t, dtype, clear);
  args.weight.out_features = c.out;
  args.x = t.input(dtype, {c.rows, c.in}, layout_if(kMisaligned));
  if (c.flags & kOneRowRepeated) args.x.stride[0] = 0;
  const Shape shape = {c.rows, c.out / (args.gated ? 2 : 1)};
  args.out = t.output(dtype, shape, layout);
  if (c.flags & kBias) args.bias = t.input(c.rows % 2 ? MHA_F32 : dtype, {c.out});
  if (c.flags & kResidual)
    args.out = args.residual = t.output_of(dtype, t.random.normal(shape), layout);
  const auto oracle = [&](Rounding round) {
    return product_oracle(t.read(args.x), weight, t.read(args.bias), t.read(args.residual),
                          args.gated, round);
  };
  const Array exact = oracle(Rounding());
  const Array naive = oracle(Rounding(dtype));
  t.dirty_scratch();
  ASSERT_TRUE(t.ok(mha_quantized_linear_forward(t.ctx, &args)));
  EXPECT_TRUE(t.accurate(args.out, exact, naive));
  t.clear();
}

using QuantizedLinear = BackendTest;
MHA_ON_EVERY_BACKEND(QuantizedLinear);

const Case kFewRows[] = {
    {1, 16, 64, 64, 0},
    {1, 40, 96, 32, kBias},
    {2, 96, 576, 64, kAll},
    {7, 72, 2688, 128, kResidual},
    {8, 32, 4224, 128, kAll},
    {9, 136, 160, 32, kBias},
    {16, 24, 8192, 64, kResidual},
    {16, 160, 384, 128, kGated},
    {17, 48, 256, 128, kBias},
    {32, 96, 224, 32, kAll},
    {3, 48, 128, 64, kAll},
    {4, 96, 192, 64, kAll | kOddOut},
    {5, 40, 128, 32, kAll | kMisaligned | kOddOut},
    {7, 96, 1120, 32, kAll | kOneRowRepeated},
    {70, 40, 4224, 128, kBias | kOneRowRepeated},
};

TEST_P(QuantizedLinear, MatchesOracleWithFewRows) {
  for (mha_dtype dtype : kFloatTypes) {
    for (const Case& c : kFewRows) check_product(*this, dtype, c);
  }
}

TEST_P(QuantizedLinear, MatchesOracleWithManyRows) {
  const Case cases[] = {
      {33, 136, 704, 64, kBias | kResidual},
      {100, 416, 544, 32, kAll},
      {250, 392, 128, 128, 0},
      {490, 160, 448, 64, kGated},
      {40, 96, 4160, 64, kAll},
      {380, 256, 448, 64, kResidual},
      {128, 40, 4096, 128, kBias | kOddOut},
      {130, 24, 64, 32, kBias | kResidual | kMisaligned},
  };
  for (mha_dtype dtype : kFloatTypes) {
    for (const Case& c : cases) check_product(*this, dtype, c);
  }
  // The CPU expands this one in two slabs.
  if (on_cpu()) check_product(*this, MHA_F32, {3, 264, 2176, 128, kBias | kResidual});
}

// Hopper's kernel picks its blocks by how they fill the SMs. On four, these sizes give each shape
// of block several waves, and the last three split a wave.
TEST_P(QuantizedLinear, MatchesOracleWithEveryShapeOfBlock) {
  if (on_cpu()) GTEST_SKIP() << "the CPU has no blocks";
  ctx->gpu.sm_count = 4;
  const Case cases[] = {
      {33, 800, 32, 32, kAll},        {73, 795, 32, 32, kBias | kResidual},
      {103, 800, 32, 32, kGated},     {1033, 32, 32, 32, kAll},
      {1153, 32, 32, 32, kBias},      {323, 416, 32, 32, kAll | kOddOut},
      {393, 416, 32, 32, kResidual},  {213, 800, 32, 32, kAll},
      {183, 800, 32, 32, kBias},      {243, 800, 32, 32, kAll},
      {33, 1056, 32, 32, kResidual},  {73, 1056, 32, 32, kBias},
      {393, 288, 32, 32, kAll},       {583, 288, 32, 32, 0},
      {1043, 288, 32, 32, kAll},      {23, 1568, 1312, 32, kAll},
      {73, 32, 2688, 128, kResidual}, {833, 32, 4224, 64, kBias},
  };
  int turn = 0;
  for (const Case& c : cases) {
    check_product(*this, ++turn % 2 == 0 ? MHA_F16 : MHA_BF16, c);
  }
}

TEST_P(QuantizedLinear, FusedKernelsDoWithoutScratch) {
  if (on_cpu()) GTEST_SKIP() << "the CPU expands the weight in the scratch";
  Tester bare(backend);
  ASSERT_EQ(mha_scratch_wrap(bare.ctx, bytes(16), 16), MHA_OK);
  // With scratch, either kernel would split these inputs.
  for (int64_t rows : {2, 40}) check_product(bare, MHA_F16, {rows, 32, 8192, 128, kAll});
}

TEST_P(QuantizedLinear, RunsOnOlderGpus) {
  if (!on_simulator()) GTEST_SKIP() << "only the simulator can pose as another GPU";
  for (const auto& gpu : {mha::simulator::kTuring, mha::simulator::kAda}) {
    const mha::simulator::Pose pose(gpu);
    Tester older(backend);
    for (int64_t rows : {16, 70, 129}) check_product(older, MHA_BF16, {rows, 64, 192, 32, kAll});
    for (const Case& c : kFewRows) check_product(older, MHA_F16, c);
  }
}

TEST_P(QuantizedLinear, GivesTheSameBitsOnEveryRun) {
  mha_quantized_linear_args args{};
  args.weight = repack(*this, MHA_F16, random_levels(random, 16, 8192, 128, MHA_F16));
  for (int64_t rows : {2, 20}) {  // either kernel splits the inputs
    args.x = input(MHA_F16, {2, rows, 8192});
    args.out = output(MHA_F16, {2, rows, 16});
    ASSERT_TRUE(ok(mha_quantized_linear_forward(ctx, &args)));
    const Array first = read(args.out);
    for (int run = 0; run < 5; ++run) {
      dirty_scratch();
      ASSERT_TRUE(ok(mha_quantized_linear_forward(ctx, &args)));
      EXPECT_TRUE(is_same(read(args.out), first));
    }
  }
}

TEST_P(QuantizedLinear, ExpandsAwqExactly) {
  for (mha_dtype dtype : kFloatTypes) {
    const Levels clear = random_levels(random, 24, 544, 32, dtype);
    for (const Layout& layout : {Layout(), Layout().order({1, 0})}) {
      const mha_quantize_args args = {output(dtype, {24, 544}, layout),
                                      repack(*this, dtype, clear)};
      ASSERT_TRUE(ok(mha_dequantize_weight(ctx, &args)));
      EXPECT_TRUE(is_same(read(args.dense), Rounding(dtype)(clear.weight())));
    }
  }
}

TEST_P(QuantizedLinear, PacksTheDocumentedFormat) {
  const Levels clear = random_levels(random, 32, 128, 64, MHA_F16);
  const mha_quantized_weight w = repack(*this, MHA_F16, clear);
  const Array words = read(w.levels);
  const Array scales = read(w.scales);
  for (int64_t o = 0; o < 32; ++o) {
    for (int64_t i = 0; i < 128; ++i) {
      const auto word = static_cast<int64_t>(
          words(o / 16, i / 64, 16 * (o % 16 / 2) + 4 * (i % 8 / 2) + i % 64 / 16));
      ASSERT_EQ(word >> 4 * (o % 2 + 2 * (i % 16 / 8) + 4 * (i % 2)) & 15, clear.levels(o, i));
      ASSERT_EQ(scales(o / 16, i / 64, o % 16, 0), clear.scales(i / 64, o));
      ASSERT_EQ(scales(o / 16, i / 64, o % 16, 1), clear.zero_points(i / 64, o));
    }
  }
}

TEST_P(QuantizedLinear, QuantizesToWithinHalfALevel) {
  for (mha_dtype dtype : kFloatTypes) {
    for (int64_t group : {32, 64, 128}) {
      Array values = random.normal({19, 256});
      for (int64_t i = 0; i < 256; ++i) {
        values(0, i) = 0;
        values(1, i) = 3;
        values(2, i) = -std::abs(values(2, i)) - 5;
      }
      mha_quantize_args args = {input_of(dtype, values, Layout().order({1, 0})),
                                empty_weight(*this, dtype, 19, 256, group)};
      values = read(args.dense);
      ASSERT_TRUE(ok(mha_quantize_weight(ctx, &args)));
      args.dense = output(MHA_F32, {19, 256});
      ASSERT_TRUE(ok(mha_dequantize_weight(ctx, &args)));
      const Array rounded = read(args.dense);
      for (int64_t i = 0; i < values.size(); ++i) {
        const double* first = &values[i / group * group];
        const auto [low, high] = std::minmax_element(first, first + group);
        const double range = std::max(*high, 0.0) - std::min(*low, 0.0);
        // The stored scale is itself rounded, which moves the outermost level.
        ASSERT_NEAR(rounded[i], values[i], range * (1.0 / 30 + 2 * unit_roundoff(dtype))) << i;
      }
      clear();
    }
  }
}

TEST_P(QuantizedLinear, TakesEmptyAndOddShapes) {
  mha_quantized_linear_args args{};
  args.weight = empty_weight(*this, MHA_F16, 3, 0, 32);
  args.x = input(MHA_F16, {0});
  args.bias = input_of(MHA_F16, Array({3}, {1, 2, 3}));
  args.out = output(MHA_F16, {3});
  ASSERT_TRUE(ok(mha_quantized_linear_forward(ctx, &args)));
  EXPECT_TRUE(near(args.out, {1, 2, 3}));

  const mha_quantize_args ones = {input_of(MHA_F32, Array::full({3, 32}, 15)),
                                  empty_weight(*this, MHA_F16, 3, 32, 32)};
  ASSERT_TRUE(ok(mha_quantize_weight(ctx, &ones)));
  args.weight = ones.packed;
  args.x = input_of(MHA_F16, Array::full({32}, 1));
  ASSERT_TRUE(ok(mha_quantized_linear_forward(ctx, &args)));
  EXPECT_TRUE(near(args.out, {481, 482, 483}));

  args.x = input(MHA_F16, {0, 32});
  args.out = output(MHA_F16, {0, 3});
  EXPECT_TRUE(ok(mha_quantized_linear_forward(ctx, &args)));
}

TEST_P(QuantizedLinear, RefusesBadArguments) {
  mha_quantized_weight w{};
  EXPECT_TRUE(refuses(mha_quantized_weight_describe(ctx, MHA_F16, 16, 96, 48, &w), "group_size"));
  EXPECT_TRUE(refuses(mha_quantized_weight_describe(ctx, MHA_F16, 16, 96, 64, &w), "in_features"));
  EXPECT_TRUE(refuses(mha_quantized_weight_describe(ctx, MHA_I8, 16, 64, 64, &w), "dtype"));
  EXPECT_TRUE(refuses(mha_quantized_weight_describe(ctx, MHA_F16, 1 << 30, 64, 64, &w),
                      "out_features", MHA_UNSUPPORTED));
  mha_quantized_linear_args good{};
  good.weight = empty_weight(*this, MHA_F16, 15, 64, 64);
  good.x = input(MHA_F16, {2, 64});
  good.out = output(MHA_F16, {2, 15});
  const auto refused = [&](const char* field, auto change) {
    mha_quantized_linear_args args = good;
    change(args);
    return refuses(mha_quantized_linear_forward(ctx, &args), field);
  };
  EXPECT_TRUE(refused("x", [](auto& a) { a.x.shape[1] = 32; }));
  EXPECT_TRUE(refused("weight.scales", [](auto& a) { a.x.dtype = a.out.dtype = MHA_BF16; }));
  EXPECT_TRUE(refused("weight.levels", [](auto& a) { a.weight.out_features = 17; }));
  EXPECT_TRUE(refused("out_features", [](auto& a) { a.gated = true; }));
  EXPECT_TRUE(refused("overlaps", [](auto& a) { a.out.data = a.x.data; }));
  EXPECT_TRUE(refuses(mha_quantized_linear_forward(ctx, nullptr), "args"));
}

}  // namespace
}  // namespace mha_test
