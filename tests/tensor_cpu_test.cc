// Views, their overlap, the checks on operands, and the 16-bit conversions.
#include "mha/tensor.h"

#include <algorithm>
#include <cmath>

#include "mha/kernels/element.h"
#include "mha/private/check.h"
#include "tests/support/tester.h"

namespace mha_test {
namespace {

alignas(16) char memory[1 << 14];

Shape shape_of(const mha_tensor& t) { return {t.shape, t.shape + t.rank}; }
Shape strides_of(const mha_tensor& t) { return {t.stride, t.stride + t.rank}; }

// Where each element starts in `memory`, in row-major order.
Shape offsets_of(const mha_tensor& t) {
  Shape offsets = {static_cast<char*>(t.data) - memory};
  const auto size = static_cast<int64_t>(mha_dtype_size(t.dtype));
  for (int axis = 0; axis < t.rank; ++axis) {
    Shape longer;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < t.shape[axis]; ++i)
        longer.push_back(offset + i * t.stride[axis] * size);
    }
    offsets = longer;
  }
  return offsets;
}

mha_tensor random_view(Random& random, int64_t largest_stride) {
  constexpr mha_dtype kDtypes[] = {MHA_U8, MHA_F16, MHA_F32};
  mha_tensor t = {memory + random.integer(0, 40),
                  kDtypes[random.integer(0, 2)],
                  static_cast<int32_t>(random.integer(0, 4)),
                  {},
                  {}};
  for (int axis = 0; axis < t.rank; ++axis) {
    t.shape[axis] = random.integer(1, 4);
    t.stride[axis] = random.integer(0, largest_stride);
  }
  return t;
}

TEST(Tensor, NamesAndSizesOfDtypes) {
  std::string all;
  for (mha_dtype dtype = -1; dtype <= 9; ++dtype) {
    all += mha_dtype_name(dtype) + (":" + std::to_string(mha_dtype_size(dtype)) + " ");
  }
  EXPECT_EQ(all, "unknown:0 absent:0 f32:4 f16:2 bf16:2 i32:4 i64:8 i8:1 u8:1 bool:1 unknown:0 ");
}

TEST(Tensor, HelpersGiveTheViewsThatNumPyWould) {
  const mha_tensor x = mha_tensor_4d(memory, MHA_F16, 2, 3, 4, 5);
  EXPECT_EQ(strides_of(x), (Shape{60, 20, 5, 1}));
  EXPECT_EQ(mha_tensor_bytes(x), 240U);
  EXPECT_TRUE(mha_tensor_is_contiguous(x));

  const mha_tensor y =
      mha_tensor_transpose(mha_tensor_select(mha_tensor_slice(x, 2, 1, 2), 1, 2), 0, 2);
  EXPECT_EQ(y.data, memory + 2 * (5 + 40));
  EXPECT_EQ(shape_of(y), (Shape{5, 2, 2}));
  EXPECT_EQ(strides_of(y), (Shape{1, 5, 60}));
  EXPECT_FALSE(mha_tensor_is_contiguous(y));
  EXPECT_TRUE(
      mha_tensor_is_contiguous(mha_tensor_transpose(mha_tensor_2d(memory, MHA_I8, 1, 7), 0, 1)));

  const int64_t wide[] = {2, 3, 4};
  EXPECT_EQ(strides_of(mha_tensor_broadcast(mha_tensor_2d(memory, MHA_F32, 3, 1), 3, wide)),
            (Shape{0, 1, 0}));
  EXPECT_EQ(mha_tensor_count(mha_tensor_slice(x, 0, 2, 0)), 0);
  EXPECT_EQ(mha_tensor_count(mha_tensor_nd(memory, MHA_F32, 0, nullptr)), 1);
}

TEST(Tensor, BadArgumentsGiveAMalformedViewThatStaysSo) {
  const mha_tensor x = mha_tensor_2d(memory, MHA_F32, 3, 4);
  const int64_t shape[] = {5, 4, 1, 1, 1}, negative[] = {-3, -4};
  for (const mha_tensor& bad :
       {mha_tensor_slice(x, 2, 0, 1), mha_tensor_slice(x, -1, 0, 1), mha_tensor_slice(x, 0, -1, 1),
        mha_tensor_slice(x, 0, 2, 2), mha_tensor_slice(x, 0, 1, INT64_MAX),
        mha_tensor_select(x, 1, 4), mha_tensor_transpose(x, 0, 2), mha_tensor_reshape(x, 2, shape),
        mha_tensor_reshape(x, 2, negative), mha_tensor_reshape(x, 2, nullptr),
        mha_tensor_broadcast(x, 2, shape), mha_tensor_broadcast(x, 1, shape),
        mha_tensor_nd(memory, MHA_F32, 5, shape)}) {
    EXPECT_EQ(bad.rank, -1);
    EXPECT_EQ(mha_tensor_bytes(bad), SIZE_MAX);
    EXPECT_EQ(mha_tensor_select(bad, 0, 0).rank, -1);
    EXPECT_EQ(mha_tensor_broadcast(bad, 2, shape).rank, -1);
  }
  EXPECT_EQ(mha_tensor_count(mha_tensor_2d(memory, MHA_F32, 1LL << 32, 1LL << 32)), -1);
  EXPECT_EQ(mha_tensor_count(mha_tensor_2d(memory, MHA_F32, 0, -1)), -1);
}

TEST(Tensor, AbsentViewsAndNullDataStaySo) {
  const int64_t shape[] = {2, 2};
  for (const mha_tensor& t :
       {mha_tensor_slice({}, 1, 1, 1), mha_tensor_select({}, 0, 0), mha_tensor_transpose({}, 0, 1),
        mha_tensor_reshape({}, 2, shape), mha_tensor_broadcast({}, 2, shape)}) {
    EXPECT_EQ(t.dtype, MHA_ABSENT);
    EXPECT_EQ(mha_tensor_count(t), 0);
  }
  EXPECT_EQ(mha_tensor_select(mha_tensor_2d(nullptr, MHA_F32, 3, 4), 0, 2).data, nullptr);
}

TEST(Tensor, ReshapeSucceedsExactlyWhenStridesCanExpressIt) {
  Random random;
  int successes = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const mha_tensor x = random_view(random, 4);
    Shape shape(random.integer(1, 4), 1);
    for (int64_t rest = mha_tensor_count(x), factor = 2; rest > 1; ++factor) {
      for (; rest % factor == 0; rest /= factor) shape[random.bits() % shape.size()] *= factor;
    }
    // The only candidate for each stride is the distance to the first neighbour along its axis.
    const Shape offsets = offsets_of(x);
    mha_tensor candidate = mha_tensor_nd(x.data, x.dtype, shape.size(), shape.data());
    for (int axis = 0; axis < candidate.rank; ++axis) {
      int64_t& stride = candidate.stride[axis];
      if (shape[axis] > 1)
        stride = (offsets[stride] - offsets[0]) / int64_t(mha_dtype_size(x.dtype));
    }
    const mha_tensor y = mha_tensor_reshape(x, candidate.rank, shape.data());
    ASSERT_EQ(y.rank >= 0, offsets_of(candidate) == offsets) << "trial " << trial;
    if (y.rank < 0) continue;
    ASSERT_EQ(offsets_of(y), offsets) << "trial " << trial;
    ++successes;
  }
  EXPECT_GT(successes, 500);
  EXPECT_LT(successes, 2500);
}

TEST(Tensor, OverlapMatchesBruteForce) {
  Random random;
  int overlaps = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const mha_tensor a = random_view(random, 40), b = random_view(random, 40);
    std::vector<char> taken(sizeof memory);
    for (const int64_t at : offsets_of(a)) std::fill_n(&taken[at], mha_dtype_size(a.dtype), 1);
    bool shared = false;
    for (const int64_t at : offsets_of(b)) {
      shared |= std::count(&taken[at], &taken[at + mha_dtype_size(b.dtype)], 1) > 0;
    }
    ASSERT_EQ(mha_tensors_overlap(&a, &b), shared) << "trial " << trial;
    ASSERT_EQ(mha_tensors_overlap(&b, &a), shared) << "trial " << trial;
    overlaps += shared;
  }
  EXPECT_GT(overlaps, 500);
  EXPECT_LT(overlaps, 4500);
}

TEST(Tensor, PartsOfAHugePackedTensorDoNotOverlap) {
  const mha_tensor qkv = mha_tensor_4d(memory, MHA_BF16, 512, 1 << 20, 96, 128);
  const mha_tensor q = mha_tensor_slice(qkv, 2, 0, 32), k = mha_tensor_slice(qkv, 2, 32, 32);
  const mha_tensor straddling = mha_tensor_transpose(mha_tensor_slice(qkv, 2, 31, 2), 1, 2);
  EXPECT_FALSE(mha_tensors_overlap(&q, &k));
  EXPECT_TRUE(mha_tensors_overlap(&straddling, &k));
}

TEST(Operands, EachFaultIsRefusedByName) {
  Tester t(Backend::kCpu);
  const mha_tensor good_x = t.input(MHA_F32, {3, 4}), good_y = t.output(MHA_F32, {3, 4});
  mha_tensor x, y;
  const auto check = [&](const std::function<void()>& spoil) {
    x = good_x;
    y = good_y;
    spoil();
    const mha_operand operands[] = {
        {"x", &x, MHA_INPUT, MHA_FLOATS, 2, {MHA_ANY, 4}, {}},
        {"y", &y, MHA_OUTPUT | MHA_OPTIONAL, MHA_ONLY(x.dtype), 2, {x.shape[0], 4}, {&x}}};
    return mha_check_operands(t.ctx, operands, 2);
  };
  EXPECT_TRUE(t.ok(check([&] { y = {}; })));
  EXPECT_TRUE(t.ok(check([&] { y = x; })));
  EXPECT_TRUE(t.ok(check([&] { x.stride[0] = 0; })));
  EXPECT_TRUE(t.ok(check([&] { x = y = mha_tensor_2d(nullptr, MHA_F16, 0, 4); })));
  EXPECT_TRUE(t.refuses(check([&] { x = {}; }), "x is absent"));
  EXPECT_TRUE(t.refuses(check([&] { x.dtype = 77; }), "x has dtype unknown, expected f32 or f16"));
  EXPECT_TRUE(t.refuses(check([&] { y.dtype = MHA_F16; }), "y has dtype f16, expected f32"));
  EXPECT_TRUE(t.refuses(check([&] { x.rank = 9; }), "x has rank 9"));
  EXPECT_TRUE(t.refuses(check([&] { y.shape[0] = 2; }), "y has shape [2, 4], expected 3"));
  EXPECT_TRUE(t.refuses(check([&] { x.shape[0] = INT64_MIN; }), "x has shape"));
  EXPECT_TRUE(t.refuses(check([&] { x.stride[0] = -4; }), "x has strides"));
  EXPECT_TRUE(t.refuses(check([&] { x.stride[0] = INT64_MAX; }), "x has strides"));
  EXPECT_TRUE(t.refuses(check([&] { y.stride[0] = 3; }), "does not overlap itself"));
  EXPECT_TRUE(t.refuses(check([&] { x.data = nullptr; }), "x.data is NULL"));
  EXPECT_TRUE(t.refuses(check([&] { x.data = memory + 2; }), "aligned"));
  EXPECT_TRUE(t.refuses(check([&] { y.data = static_cast<float*>(x.data) + 1; }), "y overlaps x"));
}

// Every 16-bit value, and the floats at and beside the tie between it and the next.
TEST(Element, ConversionsAreExactAndRoundToEven) {
  for (const mha_dtype dtype : {MHA_F16, MHA_BF16}) {
    const auto narrowed = [&](float value) {
      uint16_t bits = 0;
      mha_store(&bits, dtype, 0, value);
      return bits;
    };
    const uint16_t infinity = dtype == MHA_F16 ? 0x7C00 : 0x7F80;
    for (uint32_t pattern = 0; pattern < 1 << 16; ++pattern) {
      const uint16_t bits = pattern, next = bits + 1, previous = bits - 1;
      const double value = load_element(&bits, dtype);
      const float widened = mha_load(&bits, dtype, 0);
      if (std::isnan(value)) {
        ASSERT_TRUE(std::isnan(widened) && (narrowed(widened) & 0x7FFF) > infinity) << bits;
        continue;
      }
      ASSERT_TRUE(widened == value && narrowed(widened) == bits) << bits;
      if (std::isinf(value)) continue;
      const double step = (next & 0x7FFF) == infinity ? value - load_element(&previous, dtype)
                                                      : load_element(&next, dtype) - value;
      const auto tie = static_cast<float>(value + step / 2);
      ASSERT_EQ(narrowed(tie), bits % 2 == 0 ? bits : next);
      ASSERT_EQ(narrowed(mha_float_from_bits(mha_bits_from_float(tie) - 1)), bits);
      ASSERT_EQ(narrowed(mha_float_from_bits(mha_bits_from_float(tie) + 1)), next);
    }
    EXPECT_GT(narrowed(mha_float_from_bits(0x7F800001)), infinity) << "the least NaN stays one";
  }
}

}  // namespace
}  // namespace mha_test
