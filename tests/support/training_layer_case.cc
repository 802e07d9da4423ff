#include "tests/support/training_layer_case.h"

#include <cmath>

#include "mha/layers/attention_weights.h"
#include "mha/layers/dropout.h"
#include "tests/support/gemm_oracle.h"

namespace mha_test {
namespace {

// Each rank in turn puts its values into a sum of zeros, which is exact, and all compare.
void expect_same_on_all_ranks(Tester* t, const mha_collective* collective, const Array& own) {
  for (int32_t rank = 0; rank < collective->size; ++rank) {
    const mha_tensor sum =
        t->output_of(MHA_F32, rank == collective->rank ? own : Array::zeros(own.shape));
    EXPECT_TRUE(t->ok(mha_collective_all_reduce(t->ctx, collective, sum)));
    EXPECT_TRUE(is_same(t->read(sum), own)) << "against rank " << rank;
  }
}

}  // namespace

void expect_ranks_to_match_one(Tester* tester, const mha_collective* collective) {
  const int64_t size = collective->size;
  for (const mha_dtype dtype : kFloatTypes) {
    const mha_tensor sum = tester->output_of(dtype, Array::full({1001}, collective->rank + 0.5));
    EXPECT_TRUE(tester->ok(mha_collective_all_reduce(tester->ctx, collective, sum)));
    EXPECT_TRUE(
        is_same(tester->read(sum), Array::full({1001}, 0.5 * static_cast<double>(size * size))));
  }
  const LayerSetup setups[] = {LayerSetup(MHA_F32, 20, size, size, 8).causal(),
                               LayerSetup(MHA_F32, 12, 2 * size, size, 4).post_norm().key_lengths(),
                               LayerSetup(MHA_F32, 12, size, size % 4 == 0 ? 2 : 1, 4).rms_norm(),
                               LayerSetup(MHA_BF16, 32, size, 1, 64).causal().f32_parameters()};
  for (LayerSetup setup : setups) {
    SCOPED_TRACE(testing::Message() << "rank " << collective->rank << " of " << size << ", setup "
                                    << setup.options.hidden << " x " << setup.options.heads);
    // Without output dropout, bias and residual take another path: through rank 0's GEMM.
    LayerCase c(tester, setup.dropout(0.2F, setup.options.rms_norm ? 0 : 0.5F), collective);
    c.args.batch_offset = 2;
    const int64_t allocations = tester->allocation_count();
    EXPECT_TRUE(tester->ok(c.step()));
    EXPECT_TRUE(c.is_right());
    c.grads.accumulate = true;
    EXPECT_TRUE(tester->ok(c.backward()));
    EXPECT_TRUE(c.is_right(2));
    EXPECT_EQ(tester->allocation_count(), allocations);
    expect_same_on_all_ranks(tester, collective, c.replicated_results());
    tester->clear();
  }
}

mha_tensor& member(mha_training_layer_weights& weights, int index) {
  mha_tensor* const members[] = {&weights.qkv_weight, &weights.qkv_bias,    &weights.out_weight,
                                 &weights.out_bias,   &weights.norm_weight, &weights.norm_bias};
  return *members[index];
}

LayerSetup::LayerSetup(mha_dtype dtype, int64_t hidden, int64_t heads, int64_t kv_heads,
                       int64_t head_size) {
  options.dtype = dtype;
  options.hidden = hidden;
  options.heads = heads;
  options.kv_heads = kv_heads;
  options.head_size = head_size;
}

LayerSetup& LayerSetup::dropout(float attention, float output) {
  options.attention_dropout = attention;
  options.output_dropout = output;
  return *this;
}

LayerCase::LayerCase(Tester* tester, const LayerSetup& setup, const mha_collective* collective)
    : t_(tester), options_(setup.options) {
  options_.collective = collective;
  if (options_.max_tokens == 0) {
    options_.max_batch = setup.batch;
    options_.max_length = setup.length;
  }
  EXPECT_TRUE(t_->ok(mha_training_layer_create(t_->ctx, &options_, &layer)));
  EXPECT_EQ(
      mha_collective_share_heads(t_->ctx, collective, options_.heads, options_.kv_heads, &share_),
      MHA_OK);
  Random random(setup.seed);
  add_weights(setup, &random);

  const Shape shape = {setup.batch, setup.length, options_.hidden};
  args.layer = layer;
  args.x = t_->input_of(options_.dtype, random.normal(shape));
  args.out = t_->output(options_.dtype, shape);
  args.saved_bytes = mha_training_layer_saved_bytes(layer, setup.batch, setup.length);
  args.saved = t_->bytes(args.saved_bytes);
  args.training = true;
  args.causal = setup.is_causal;
  if (setup.has_lengths) {
    args.key_lengths = t_->input_of(MHA_I32, random.integers({setup.batch}, 0, setup.length));
  }
  if (setup.has_mask)
    args.key_mask = t_->input_of(MHA_BOOL, random.booleans({setup.batch, setup.length}, 0.7));
  args.rng = {setup.seed + 40, 3, 5, nullptr};
  grads.out = t_->input_of(options_.dtype, random.normal(shape));
  grads.x = t_->output(options_.dtype, shape);
}

void LayerCase::add_weights(const LayerSetup& setup, Random* random) {
  const mha_training_layer_options& o = options_;
  const int64_t qkv = (o.heads + 2 * o.kv_heads) * o.head_size;
  const Shape shapes[] = {{qkv, o.hidden}, {qkv},      {o.hidden, o.heads * o.head_size},
                          {o.hidden},      {o.hidden}, {o.hidden}};
  for (int i = 0; i < kLayerWeights; ++i) {
    const bool matrix = shapes[i].size() == 2;
    if (!matrix && !setup.has_vectors) continue;
    const double deviation = matrix ? 1 / std::sqrt(static_cast<double>(shapes[i][1])) : 0.3;
    const Array values = random->normal(shapes[i], deviation, i == kNormWeight ? 1 : 0);
    const mha_dtype dtype = setup.wide && !matrix ? MHA_F32 : o.dtype;
    member(whole_, i) = t_->input_of(dtype, values);
    member(args.weights, i) = t_->output(dtype, share_of(i, values).shape);
    member(grads.weights, i) =
        t_->output(setup.wide ? MHA_F32 : o.dtype, share_of(i, values).shape);
  }
  EXPECT_TRUE(t_->ok(mha_training_layer_cut_weights(t_->ctx, layer, &whole_, &args.weights)));
}

// Keeps the features of this rank's query heads, and of the key heads that those read.
Array LayerCase::share_of(int index, const Array& whole) const {
  if (index > kOutWeight) return whole;
  const mha_training_layer_options& o = options_;
  const int64_t group = o.heads / o.kv_heads;
  const int64_t first =
      o.heads * mha_collective_rank(o.collective) / mha_collective_size(o.collective);
  const int64_t last = first + o.heads / mha_collective_size(o.collective) - 1;
  const Array by_feature = index == kOutWeight ? transposed(whole) : whole;
  const int64_t per_head = by_feature.size() / by_feature.shape[0] * o.head_size;
  Array kept;
  for (int64_t i = 0; i < by_feature.size(); ++i) {
    const int64_t head = i / per_head;
    const int64_t kv_head = (head - o.heads) % o.kv_heads;
    const bool own = head < o.heads ? head >= first && head <= last
                                    : kv_head >= first / group && kv_head <= last / group;
    if (own) kept.values.push_back(by_feature[i]);
  }
  kept.shape = by_feature.shape;
  kept.shape[0] = kept.size() / per_head * o.head_size;
  return index == kOutWeight ? transposed(kept) : kept;
}

mha_status LayerCase::step() const {
  MHA_TRY(forward());
  return backward();
}

Array LayerCase::results() const {
  const mha_training_layer_weights& d = grads.weights;
  return t_->read_all({args.out, grads.x, d.qkv_weight, d.qkv_bias, d.out_weight, d.out_bias,
                       d.norm_weight, d.norm_bias});
}

Array LayerCase::replicated_results() const {
  const mha_training_layer_weights& d = grads.weights;
  const int64_t rows = options_.kv_heads == 1 ? 2 * options_.head_size : 0;
  const int64_t first = share_.heads * options_.head_size;
  return t_->read_all({args.out, grads.x, d.out_bias, d.norm_weight, d.norm_bias,
                       mha_tensor_slice(d.qkv_weight, 0, first, rows),
                       mha_tensor_slice(d.qkv_bias, 0, first, rows)});
}

LayerInputs LayerCase::oracle_inputs() const {
  LayerInputs in;
  in.options = options_;
  in.x = t_->read(args.x);
  in.d_out = t_->read(grads.out);
  mha_training_layer_weights whole = whole_;
  for (int i = 0; i < kLayerWeights; ++i) in.weights[i] = t_->read(member(whole, i));
  in.causal = args.causal;
  in.key_lengths = t_->read(args.key_lengths);
  in.key_mask = t_->read(args.key_mask);
  if (!args.training) return in;

  // The masks of the whole layer on one CPU, whatever the rank and the device.
  Tester cpu(Backend::kCpu);
  const int64_t length = in.x.shape[1];
  mha_attention_dropout_mask_args attention{};
  attention.keep = cpu.output(MHA_BOOL, {in.x.shape[0], options_.heads, length, length});
  attention.dropout = options_.attention_dropout;
  attention.rng = args.rng;
  attention.batch_offset = args.batch_offset;
  EXPECT_TRUE(cpu.ok(mha_attention_dropout_mask(cpu.ctx, &attention)));
  in.attention_keep = cpu.read(attention.keep);
  mha_dropout_args output{};
  output.out = cpu.output(MHA_BOOL, in.x.shape);
  output.rate = options_.output_dropout;
  output.rng = args.rng;
  output.rng.site += 1;
  output.row_offset = args.batch_offset * length;
  EXPECT_TRUE(cpu.ok(mha_dropout_mask(cpu.ctx, &output)));
  in.output_keep = cpu.read(output.out);
  return in;
}

testing::AssertionResult LayerCase::is_right(int passes) const {
  const LayerInputs in = oracle_inputs();
  const LayerResults exact = training_layer_oracle(in);
  const LayerResults naive = training_layer_oracle(in, Rounding(options_.dtype));
  // Like the tensor that it stands for, the naive sum is rounded on each pass.
  const auto check = [&](const mha_tensor& actual, const Array& right, const Array& rough,
                         int times) {
    Array sum = rough;
    for (int i = 1; i < times; ++i) sum = Rounding(options_.dtype)(sum + rough);
    return t_->accurate(actual, scaled(right, times), sum, kGradient);
  };
  testing::AssertionResult result = t_->accurate(args.out, exact.out, naive.out);
  if (!result) return result << " in out";
  if (grads.x.dtype != MHA_ABSENT)
    result = check(grads.x, exact.d_x, naive.d_x, grads.accumulate ? passes : 1);
  if (!result) return result << " in grads.x";
  mha_training_layer_weights d = grads.weights;
  for (int i = 0; i < kLayerWeights; ++i) {
    if (member(d, i).dtype == MHA_ABSENT) continue;
    result = check(member(d, i), share_of(i, exact.d_weights[i]), share_of(i, naive.d_weights[i]),
                   passes);
    if (!result) return result << " in the gradient of weight " << i;
  }
  return result;
}

}  // namespace mha_test
