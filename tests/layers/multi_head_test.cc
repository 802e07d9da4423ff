#include "mha/layers/multi_head.h"

#include <algorithm>
#include <cmath>

#include "mha/layers/attention_weights.h"
#include "tests/support/multi_head_oracle.h"
#include "tests/support/row_cases.h"

namespace mha_test {
namespace {

struct Sizes {
  int64_t batch, queries, keys;
};

class MultiHead : public RowTest {
 protected:
  // Views for the layer, which may be time-major, and back.
  mha_tensor turned(const mha_tensor& t) const {
    return args.time_major ? mha_tensor_transpose(t, 0, 1) : t;
  }
  Layout token_layout() const { return args.time_major ? Layout().order({1, 0, 2}) : Layout(); }

  // Inputs and outputs for args.shape.
  void set_up(mha_dtype dtype, Sizes sizes) {
    const mha_multi_head_shape& s = args.shape;
    n = sizes;
    const int64_t z_width = s.v_projection > 0 ? s.v_projection : s.heads * s.v_width;
    out_shape = {n.batch, n.queries, s.out_projection > 0 ? s.out_projection : z_width};
    args.q = turned(input(dtype, {n.batch, n.queries, s.q_width}, token_layout()));
    args.k = turned(input(dtype, {n.batch, n.keys, s.k_width}, token_layout()));
    args.v = turned(input(dtype, {n.batch, n.keys, s.v_width}, token_layout()));
    args.out = turned(output(dtype, out_shape, token_layout()));
    grads.out = turned(input(dtype, out_shape, token_layout()));
    int64_t count = 0;
    ASSERT_TRUE(ok(mha_multi_head_weight_count(ctx, &s, &count)));
    args.weights = input_of(dtype, random.normal({count}, 1 / std::sqrt(s.q_width)));
    ASSERT_TRUE(ok(mha_multi_head_saved_bytes(ctx, &args, &args.saved_bytes)));
    args.saved = bytes(args.saved_bytes);
  }

  void add_learned_key() {
    const mha_multi_head_shape& s = args.shape;
    args.bias_k = input(args.q.dtype, {s.k_projection > 0 ? s.k_projection : s.k_width});
    args.bias_v = input(args.q.dtype, {s.v_projection > 0 ? s.v_projection : s.v_width});
  }

  // Cross-attention with every part, in fp32.
  void set_up_everything() {
    args.shape = {2, 6, 5, 4, 8, 8, 6, 6, true, true, true, true};
    set_up(MHA_F32, {2, 4, 3});
    add_learned_key();
    args.add_zero_attn = args.causal = args.residual = args.training = true;
    args.attention_dropout = args.output_dropout = 0.25F;
    grads.q = output(MHA_F32, {2, 4, 6});
    grads.k = output(MHA_F32, {2, 3, 5});
    grads.v = output(MHA_F32, {2, 3, 4});
    grads.weights = output(MHA_F32, {args.weights.shape[0]});
    grads.bias_k = output(MHA_F32, {8});
    grads.bias_v = output(MHA_F32, {6});
  }

  void draw_shape(int64_t size) {
    mha_multi_head_shape& s = args.shape;
    s.heads = random.integer(1, 3);
    const auto side = [&](int64_t head_size, int64_t& width, int64_t& projection, bool& bias) {
      projection = random.chance(0.65) ? s.heads * head_size : 0;
      width = projection > 0 ? random.integer(8, 24) : head_size;
      bias = projection > 0 && random.chance(0.6);
    };
    const int64_t value_size = random.chance(0.5) ? size : 8;
    side(size, s.q_width, s.q_projection, s.q_bias);
    side(size, s.k_width, s.k_projection, s.k_bias);
    side(value_size, s.v_width, s.v_projection, s.v_bias);
    s.out_projection = random.chance(0.3) ? 0 : random.chance(0.7) ? s.q_width : 13;
    s.out_bias = s.out_projection > 0 && random.chance(0.6);
    args.residual = (s.out_projection > 0 ? s.out_projection : s.heads * value_size) == s.q_width &&
                    random.chance(0.6);
  }

  // Gives args random masks, and returns them as one additive mask of this shape.
  Array draw_masks(const Shape& shape) {
    args.causal = random.chance(0.3);
    if (random.chance(0.3)) {
      args.query_lengths = input_of(MHA_I32, random.integers({n.batch}, n.queries / 2, n.queries));
      args.key_lengths = input_of(MHA_I32, random.integers({n.batch}, 0, n.keys));
      args.key_begin = input_of(MHA_I32, random.integers({n.queries}, 0, n.keys / 3));
      args.key_end = input_of(MHA_I32, random.integers({n.queries}, n.keys / 2, n.keys));
    }
    if (random.chance(0.2))
      args.key_mask = input_of(MHA_BOOL, random.booleans({n.batch, n.keys}, 0.8));
    Shape own = {shape[0], shape[1], n.queries, random.chance(0.5) ? n.keys : shape[3]};
    if (random.chance(0.5)) own.erase(own.begin(), own.begin() + 2);
    if (random.chance(0.4)) {
      args.mask = random.chance(0.3) ? input_of(MHA_BOOL, random.booleans(own, 0.8))
                                     : input(own_or_f32(args.q.dtype), own);
    }

    const Array query_lengths = read(args.query_lengths), key_lengths = read(args.key_lengths);
    const Array begin = read(args.key_begin), end = read(args.key_end);
    const Array key_mask = read(args.key_mask), given = read(args.mask);
    Array mask = Array::zeros(shape);
    for_each_score(shape, [&](int64_t b, int64_t h, int64_t i, int64_t j) {
      bool hidden = query_lengths.present() && i >= query_lengths[b];
      if (j < n.keys) {
        hidden |= (args.causal && j > i) || (key_mask.present() && key_mask(b, j) == 0);
        hidden |= begin.present() && (j < begin[i] || j >= end[i] || j >= key_lengths[b]);
      }
      const bool covered = given.present() && j < own.back();
      const bool boolean = args.mask.dtype == MHA_BOOL;
      hidden |= covered && boolean && given(b, h, i, j) == 0;
      mask(b, h, i, j) = hidden ? -kInfinity : covered && !boolean ? given(b, h, i, j) : 0;
    });
    return mask;
  }

  static void for_each_score(const Shape& s,
                             const std::function<void(int64_t, int64_t, int64_t, int64_t)>& visit) {
    for (int64_t i = 0; i < s[0] * s[1] * s[2] * s[3]; ++i) {
      visit(i / s[3] / s[2] / s[1], i / s[3] / s[2] % s[1], i / s[3] % s[2], i % s[3]);
    }
  }

  Array attention_dropout(const Shape& shape) {
    mha_attention_dropout_mask_args mask{};
    mask.keep = output(MHA_BOOL, {n.batch, 2 * shape[1], n.queries, shape[3]});
    mask.dropout = args.training ? args.attention_dropout : 0;
    mask.rng = args.rng;
    mask.batch_offset = args.batch_offset;
    EXPECT_TRUE(ok(mha_attention_dropout_mask(ctx, &mask)));
    const Array keep = read(mask.keep);
    Array factors = Array::zeros(shape);
    for_each_score(shape, [&](int64_t b, int64_t h, int64_t i, int64_t j) {
      factors(b, h, i, j) = (j < n.keys ? keep(b, h, i, j) : keep(b, h + shape[1], i, j - n.keys)) /
                            (1 - mask.dropout);
    });
    return factors;
  }

  Array output_dropout() {
    const float rate = args.training ? args.output_dropout : 0;
    mha_rng rng = args.rng;
    ++rng.site;
    Array factors = reference_keep(out_shape, rate, rng, args.batch_offset * n.queries);
    for (double& factor : factors.values) factor /= 1 - rate;
    return factors;
  }

  void check_random_case(mha_dtype dtype, int64_t size, Sizes sizes) {
    args = {};
    grads = {};
    draw_shape(size);
    args.time_major = random.chance(0.4);
    set_up(dtype, sizes);
    const bool learned = random.chance(0.4);
    if (learned) add_learned_key();
    args.add_zero_attn = random.chance(0.3);
    args.scale = 1 / std::sqrt(size);
    args.training = random.chance(0.7);
    args.attention_dropout = random.chance(0.6) ? 0.25F : 0;
    args.output_dropout = random.chance(0.6) ? 0.25F : 0;
    args.rng.seed = random.bits();
    args.batch_offset = random.integer(0, 2);
    const Shape scores = {n.batch, args.shape.heads, n.queries,
                          n.keys + learned + args.add_zero_attn};
    if (random.chance(0.5)) args.attention_weights = output(own_or_f32(dtype), scores);
    const Array mask = draw_masks(scores);

    const MultiHeadInputs in = {args.shape,
                                read(turned(args.q)),
                                read(turned(args.k)),
                                read(turned(args.v)),
                                read(args.weights),
                                read(args.bias_k),
                                read(args.bias_v),
                                args.residual,
                                args.scale,
                                mask,
                                attention_dropout(scores),
                                output_dropout(),
                                read(turned(grads.out))};
    const MultiHeadResults exact = multi_head_oracle(in, Rounding());
    const MultiHeadResults naive = multi_head_oracle(in, Rounding(dtype));
    ASSERT_TRUE(ok(mha_multi_head_forward(ctx, &args)));
    EXPECT_TRUE(accurate(turned(args.out), exact.out, naive.out));
    if (args.attention_weights.dtype != MHA_ABSENT) {
      EXPECT_TRUE(
          accurate(args.attention_weights, exact.attention_weights, naive.attention_weights));
    }
    dirty_scratch();
    // The scores then have a gradient of exactly 0, as a difference of terms that are about 1.
    check_backward(exact, naive, no_query_sees_two_keys(mask) ? 1 : 0);
  }

  void check_numbered_case(int64_t i) {
    SCOPED_TRACE("case " + std::to_string(i));
    random = Random(i);
    const int64_t size = i % 4 == 0 ? 64 : i % 4 == 1 ? 11 : 16;
    check_random_case(kFloatTypes[i % 3], size, {2, random.integer(9, 24), random.integer(9, 24)});
    clear();
  }

  static bool no_query_sees_two_keys(const Array& mask) {
    const int64_t keys = mask.shape[3];
    for (auto row = mask.values.begin(); row != mask.values.end(); row += keys) {
      if (keys - std::count(row, row + keys, -kInfinity) > 1) return false;
    }
    return true;
  }

  void check_backward(const MultiHeadResults& exact, const MultiHeadResults& naive, double terms) {
    const mha_dtype dtype = args.q.dtype;
    grads.accumulate = random.chance(0.2);
    grads.accumulate_parameters = random.chance(0.2);
    const auto of_tokens = [&](const Array& like) {
      return random.chance(0.9) ? gradient(dtype, like.shape, token_layout(), grads.accumulate)
                                : Gradient{};
    };
    const auto of_parameter = [&](const mha_tensor& t) {
      if (t.dtype == MHA_ABSENT || random.chance(0.1)) return Gradient{};
      return gradient(own_or_f32(dtype), {t.shape[0]}, {},
                      grads.accumulate || grads.accumulate_parameters);
    };
    const Gradient d_q = of_tokens(exact.d_q), d_k = of_tokens(exact.d_k);
    const Gradient d_v = of_tokens(exact.d_v), d_weights = of_parameter(args.weights);
    const Gradient d_bias_k = of_parameter(args.bias_k), d_bias_v = of_parameter(args.bias_v);
    grads.q = turned(d_q.tensor);
    grads.k = turned(d_k.tensor);
    grads.v = turned(d_v.tensor);
    grads.weights = d_weights.tensor;
    grads.bias_k = d_bias_k.tensor;
    grads.bias_v = d_bias_v.tensor;
    ASSERT_TRUE(ok(mha_multi_head_backward(ctx, &args, &grads)));
    EXPECT_TRUE(gained(d_q, exact.d_q, naive.d_q, terms));
    EXPECT_TRUE(gained(d_k, exact.d_k, naive.d_k, terms));
    EXPECT_TRUE(gained(d_v, exact.d_v, naive.d_v));
    EXPECT_TRUE(gained(d_weights, exact.d_weights, naive.d_weights, terms));
    EXPECT_TRUE(gained(d_bias_k, exact.d_bias_k, naive.d_bias_k, terms));
    EXPECT_TRUE(gained(d_bias_v, exact.d_bias_v, naive.d_bias_v));
  }

  mha_multi_head_args args{};
  mha_multi_head_grads grads{};
  Sizes n = {};
  Shape out_shape;
};
MHA_ON_EVERY_BACKEND(MultiHead);

TEST_P(MultiHead, RandomMixesMatchOracle) {
  const int64_t cases = environment_integer("MHA_ROUNDS", 1) * (on_simulator() ? 18 : 90);
  const int64_t first = environment_integer("MHA_FIRST_CASE", 0);
  for (int64_t i = first; i < first + cases && !HasFailure(); ++i) check_numbered_case(i);
}

// In these, the rounding of a 16-bit z would take the gradient of bias_k or of k past its bound.
TEST_P(MultiHead, AnAddedKeyMayHaveMostOfTheWeight) {
  for (const int64_t i : {1394, 1585, 3026, 3283, 3344, 3787, 4256, 5209}) check_numbered_case(i);
}

TEST_P(MultiHead, AHugeMaskLeavesAllWeightToTheAddedKeys) {
  set_up_everything();
  args.attention_weights = output(MHA_F32, {2, 2, 4, 5});
  const auto results_with = [&](double mask) {
    args.mask = input_of(MHA_F32, Array::full({4, 3}, mask));
    EXPECT_TRUE(ok(mha_multi_head_forward(ctx, &args)));
    EXPECT_TRUE(ok(mha_multi_head_backward(ctx, &args, &grads)));
    return read_all({args.out, args.attention_weights, grads.q, grads.k, grads.v, grads.weights,
                     grads.bias_k, grads.bias_v});
  };
  const Array expected = results_with(-kInfinity);
  EXPECT_TRUE(is_same(results_with(-1e9), expected));
}

TEST_P(MultiHead, EmptyInputsMatchOracle) {
  for (const Sizes sizes : {Sizes{0, 3, 4}, Sizes{2, 0, 4}, Sizes{2, 3, 0}}) {
    for (int i = 0; i < 5; ++i) check_random_case(MHA_F32, 8, sizes);
  }
}

TEST_P(MultiHead, GradientsMatchFiniteDifferences) {
  set_up_everything();
  const auto loss = [&] {
    EXPECT_TRUE(ok(mha_multi_head_forward(ctx, &args)));
    return dot(read(args.out), read(grads.out));
  };
  loss();
  ASSERT_TRUE(ok(mha_multi_head_backward(ctx, &args, &grads)));
  EXPECT_TRUE(is_gradient(grads.q, args.q, loss));
  EXPECT_TRUE(is_gradient(grads.k, args.k, loss));
  EXPECT_TRUE(is_gradient(grads.v, args.v, loss));
  EXPECT_TRUE(is_gradient(grads.weights, args.weights, loss));
  EXPECT_TRUE(is_gradient(grads.bias_k, args.bias_k, loss));
  EXPECT_TRUE(is_gradient(grads.bias_v, args.bias_v, loss));
}

TEST_P(MultiHead, WeightsArePackedWithoutGaps) {
  const mha_multi_head_shape shape = {2, 3, 0, 5, 6, 0, 4, 7, true, false, false, true};
  const mha_tensor packed = input(MHA_F32, {3 * 6 + 5 * 4 + 4 * 7 + 6 + 7});
  mha_multi_head_weights parts{};
  ASSERT_TRUE(ok(mha_multi_head_unpack(ctx, &shape, packed, &parts)));
  const Array all = read(packed);
  EXPECT_EQ(read(parts.q_weight)(1, 2), all[8]);
  EXPECT_EQ(read(parts.v_weight)(1, 0), all[18 + 4]);
  EXPECT_EQ(read(parts.out_weight)(3, 6), all[65]);
  EXPECT_EQ(read(parts.q_bias)[0], all[66]);
  EXPECT_EQ(read(parts.out_bias)[6], all[78]);
  EXPECT_EQ(parts.k_weight.dtype, MHA_ABSENT);
  EXPECT_EQ(parts.v_bias.dtype, MHA_ABSENT);
}

TEST_P(MultiHead, BackwardUsesTheRngStateThatForwardFound) {
  set_up_everything();
  args.deterministic = true;
  args.rng = {5, 9, 0, nullptr};
  ASSERT_TRUE(ok(mha_multi_head_forward(ctx, &args)));
  ASSERT_TRUE(ok(mha_multi_head_backward(ctx, &args, &grads)));
  const Array expected = read(grads.weights);
  auto* state = static_cast<uint64_t*>(output_of(MHA_I64, {{2}, {5, 9}}).data);
  args.rng = {0, 0, 0, state};
  ASSERT_TRUE(ok(mha_multi_head_forward(ctx, &args)));
  ASSERT_TRUE(ok(mha_dropout_advance_rng(ctx, state, 1)));
  ASSERT_TRUE(ok(mha_multi_head_backward(ctx, &args, &grads)));
  EXPECT_TRUE(is_same(read(grads.weights), expected));
}

TEST_P(MultiHead, MeasuredScratchIsExactAndInferenceSavesNothing) {
  set_up_everything();
  ASSERT_TRUE(ok(mha_multi_head_forward(ctx, &args)));
  const Array expected = read(args.out);
  args.saved = nullptr;
  args.saved_bytes = 0;
  args.out = output(MHA_F32, out_shape);
  ASSERT_EQ(mha_scratch_begin_measuring(ctx), MHA_OK);
  EXPECT_EQ(mha_multi_head_forward(ctx, &args), MHA_OK);
  const size_t needed = mha_scratch_end_measuring(ctx);
  void* memory = bytes(needed);
  ASSERT_TRUE(ok(mha_scratch_wrap(ctx, memory, needed - 1)));
  EXPECT_TRUE(refuses(mha_multi_head_forward(ctx, &args), "scratch", MHA_OUT_OF_MEMORY));
  ASSERT_TRUE(ok(mha_scratch_wrap(ctx, memory, needed)));
  ASSERT_TRUE(ok(mha_multi_head_forward(ctx, &args)));
  EXPECT_TRUE(is_same(read(args.out), expected));
}

TEST_P(MultiHead, RefusesBadArguments) {
  set_up_everything();
  const mha_tensor wrong_mask = input(MHA_F32, {4, 4});
  const mha_tensor wrong_lengths = input_of(MHA_I32, Array::zeros({3}));
  const mha_tensor scattered = input(MHA_F32, {2, 4, 6}, Layout().order({1, 0, 2}));
  const mha_multi_head_args good = args;
  const auto forward_refuses = [&](const char* field) {
    EXPECT_TRUE(refuses(mha_multi_head_forward(ctx, &args), field));
    args = good;
  };
  args.shape.heads = 4;
  forward_refuses("v_projection");
  args.shape.k_projection = 4;
  forward_refuses("k_projection");
  args.shape.out_projection = 0;
  forward_refuses("out_bias");
  args.shape.out_projection = 7;
  forward_refuses("residual");
  args.shape.q_width = -1;
  forward_refuses("q_width");
  args.weights.shape[0] -= 1;
  forward_refuses("weights");
  args.saved_bytes -= 1;
  forward_refuses("saved_bytes");
  args.saved = nullptr;
  forward_refuses("saved");
  args.bias_v = {};
  forward_refuses("bias_v");
  args.mask = wrong_mask;
  forward_refuses("mask");
  args.key_lengths = wrong_lengths;
  forward_refuses("key_lengths");
  args.q = scattered;
  forward_refuses("q");
  args.out = args.q;
  forward_refuses("out");
  args.output_dropout = 1;
  forward_refuses("output_dropout");

  args.saved_bytes = 0;
  EXPECT_TRUE(refuses(mha_multi_head_backward(ctx, &args, &grads), "saved_bytes"));
  EXPECT_TRUE(refuses(mha_multi_head_backward(ctx, &good, nullptr), "grads"));
}

}  // namespace
}  // namespace mha_test
