#include "mha/layers/training_layer.h"

#include <algorithm>
#include <utility>

#include "mha/layers/dropout.h"
#include "tests/simulator/simulator.h"
#include "tests/support/cuda_graph.h"
#include "tests/support/gemm_oracle.h"
#include "tests/support/training_layer_case.h"

namespace mha_test {
namespace {

using TrainingLayer = BackendTest;
MHA_ON_EVERY_BACKEND(TrainingLayer);
using TrainingLayerOnStreams = BackendTest;
MHA_ON_CUDA_BACKEND(TrainingLayerOnStreams);

// Gives the same bits on every run.
LayerSetup small(mha_dtype dtype = MHA_F32) {
  LayerSetup setup = LayerSetup(dtype, 24, 2, 2, 12).dropout(0.1F, 0.2F).causal();
  setup.options.deterministic = true;
  return setup;
}

// In a form that the tuned GPU kernels take.
LayerSetup tuned() {
  LayerSetup setup = LayerSetup(MHA_BF16, 64, 2, 1, 64).shape(2, 33).dropout(0.1F, 0.1F).causal();
  setup.options.deterministic = true;
  return setup;
}

TEST_P(TrainingLayer, MatchesOracle) {
  for (const mha_dtype dtype : kFloatTypes) {
    const LayerSetup setups[] = {
        LayerSetup(dtype, 32, 2, 2, 16),
        LayerSetup(dtype, 21, 3, 3, 7).shape(3, 5).dropout(0.3F, 0.2F).causal().key_lengths(),
        LayerSetup(dtype, 16, 4, 2, 8).dropout(0, 0.5F).rms_norm().key_mask().f32_parameters(),
        LayerSetup(dtype, 40, 2, 1, 8)
            .shape(1, 19)
            .dropout(0.25F, 0)
            .no_vectors()
            .causal()
            .key_mask(),
        LayerSetup(dtype, 16, 2, 2, 8).shape(9, 1)};
    for (LayerSetup setup : setups) {
      for (const bool post_norm : {false, true}) {
        SCOPED_TRACE(testing::Message()
                     << mha_dtype_name(dtype) << " hidden " << setup.options.hidden << " batch "
                     << setup.batch << " post_norm " << post_norm);
        const LayerCase c(this, setup.post_norm(post_norm));
        ASSERT_TRUE(ok(c.step()));
        EXPECT_TRUE(c.is_right());
        clear();
      }
    }
  }
}

TEST_P(TrainingLayer, MatchesOracleAcrossTiles) {
  const LayerCase c(this, LayerSetup(MHA_BF16, 64, 1, 1, 64)
                              .shape(1, on_simulator() ? 150 : 530)
                              .dropout(0.1F, 0.1F)
                              .causal()
                              .key_mask());
  ASSERT_TRUE(ok(c.step()));
  EXPECT_TRUE(c.is_right());
}

TEST_P(TrainingLayer, MatchesOracleWhenWideEnoughToHalveBackward) {
  const LayerCase c(this,
                    LayerSetup(MHA_BF16, 8, 32, 4, 128).shape(1, 6).dropout(0.3F, 0).causal());
  ASSERT_TRUE(ok(c.step()));
  EXPECT_TRUE(c.is_right());
}

TEST_P(TrainingLayer, AWideLayerOnManyTokensAgreesWithItsTwoHalves) {
  if (!on_gpu()) GTEST_SKIP() << "too slow without a GPU";
  const LayerCase c(this, LayerSetup(MHA_BF16, 16, 32, 4, 128).shape(512, 16).dropout(0.3F, 0.1F));
  ASSERT_TRUE(ok(c.step()));
  const Array whole = read(c.grads.x);
  for (const int64_t first : {0, 256}) {
    mha_training_layer_args args = c.args;
    mha_training_layer_grads grads = c.grads;
    for (mha_tensor* tensor : {&args.x, &args.out, &grads.out, &grads.x}) {
      *tensor = mha_tensor_slice(*tensor, 0, first, 256);
    }
    args.batch_offset = first;
    ASSERT_TRUE(ok(mha_training_layer_forward(ctx, &args)));
    ASSERT_TRUE(ok(mha_training_layer_backward(ctx, &args, &grads)));
  }
  EXPECT_TRUE(is_accurate(read(c.grads.x), MHA_BF16, whole, scaled(whole, 1 + 0x1p-8)));
}

TEST_P(TrainingLayer, MatchesFiniteDifferences) {
  for (const bool post_norm : {false, true}) {
    LayerCase c(
        this, LayerSetup(MHA_F32, 8, 2, 1, 4).shape(1, 5).dropout(0.2F, 0.2F).post_norm(post_norm));
    ASSERT_TRUE(ok(c.step()));
    const auto loss = [&] {
      EXPECT_TRUE(ok(c.forward()));
      return dot(read(c.args.out), read(c.grads.out));
    };
    EXPECT_TRUE(is_gradient(c.grads.x, c.args.x, loss));
    for (int i = 0; i < kLayerWeights; ++i) {
      EXPECT_TRUE(is_gradient(member(c.grads.weights, i), member(c.args.weights, i), loss)) << i;
    }
  }
}

TEST_P(TrainingLayer, EvaluationDropsNothingAndNeedsNoSavedState) {
  LayerCase c(this, small());
  c.args.training = false;
  ASSERT_TRUE(ok(c.step()));
  EXPECT_TRUE(c.is_right());
  const Array with_state = read(c.args.out);
  c.args.saved = nullptr;
  c.args.saved_bytes = 0;
  ASSERT_TRUE(ok(c.forward()));
  EXPECT_TRUE(is_same(read(c.args.out), with_state));
  EXPECT_TRUE(refuses(c.backward(), "saved"));
}

TEST_P(TrainingLayer, AccumulatesAndSkipsGradients) {
  for (const bool post_norm : {false, true}) {
    LayerCase c(this, small().post_norm(post_norm));
    ASSERT_TRUE(ok(c.step()));
    c.grads.accumulate = true;
    ASSERT_TRUE(ok(c.backward()));
    EXPECT_TRUE(c.is_right(2));
    c.grads.accumulate = false;
    c.grads.accumulate_parameters = true;
    ASSERT_TRUE(ok(c.backward()));
    EXPECT_TRUE(c.is_right(3));
    c.grads.x = c.grads.weights.out_weight = c.grads.weights.norm_bias = {};
    ASSERT_TRUE(ok(c.backward()));
    EXPECT_TRUE(c.is_right(4));
  }
}

TEST_P(TrainingLayer, AnEmptyBatchGivesZeroGradients) {
  for (const LayerSetup& setup : {small().shape(0, 5), small().shape(3, 0).post_norm()}) {
    const LayerCase c(this, setup);
    ASSERT_TRUE(ok(c.step()));
    const Array results = c.results();
    EXPECT_TRUE(is_same(results, Array::zeros(results.shape)));
  }
}

TEST_P(TrainingLayer, APartOfABatchDrawsItsPartOfTheMasks) {
  LayerCase c(this, small().shape(3, 6));
  ASSERT_TRUE(ok(c.forward()));
  const Array last = read(mha_tensor_slice(c.args.out, 0, 2, 1));
  c.args.x = mha_tensor_slice(c.args.x, 0, 2, 1);
  c.args.out = mha_tensor_slice(c.args.out, 0, 0, 1);
  c.args.batch_offset = 2;
  ASSERT_TRUE(ok(c.forward()));
  EXPECT_TRUE(is_near(read(c.args.out), last, 1e-5));
}

TEST_P(TrainingLayer, MicroBatchesInFlightAndRecomputationKeepTheirBits) {
  const LayerCase a(this, tuned());
  LayerCase b(this, tuned().shape(1, 20));
  b.args.layer = a.layer;
  b.args.rng.offset += 1;
  ASSERT_TRUE(ok(a.step()));
  ASSERT_TRUE(ok(b.step()));
  const Array alone[] = {a.results(), b.results()};

  ASSERT_TRUE(ok(a.forward()));
  ASSERT_TRUE(ok(b.forward()));
  ASSERT_TRUE(ok(a.backward()));
  EXPECT_TRUE(is_same(a.results(), alone[0]));
  ASSERT_TRUE(ok(mha_context_fill(ctx, a.args.saved, 0xFF, a.args.saved_bytes)));
  ASSERT_TRUE(ok(a.forward()));
  ASSERT_TRUE(ok(b.backward()));
  ASSERT_TRUE(ok(a.backward()));
  EXPECT_TRUE(is_same(a.results(), alone[0]));
  EXPECT_TRUE(is_same(b.results(), alone[1]));
}

TEST_P(TrainingLayer, UnlikeLayersShareOneDirtyScratch) {
  const LayerSetup setups[] = {small().post_norm(), tuned()};
  const LayerCase cases[] = {{this, setups[0]}, {this, setups[1]}};
  EXPECT_EQ(live_allocations(), Tester(backend).live_allocations() + 1);
  EXPECT_EQ(mha_scratch_capacity(mha_context_scratch(ctx)),
            std::max(mha_training_layer_scratch_bytes(cases[0].layer),
                     mha_training_layer_scratch_bytes(cases[1].layer)));
  for (const auto pass : {&LayerCase::forward, &LayerCase::backward}) {
    for (const LayerCase& c : cases) {
      dirty_scratch();
      ASSERT_TRUE(ok((c.*pass)()));
    }
  }
  for (int i = 0; i < 2; ++i) {
    Tester own(backend);
    const LayerCase alone(&own, setups[i]);
    ASSERT_TRUE(own.ok(alone.step()));
    EXPECT_TRUE(is_same(cases[i].results(), alone.results()));
  }
}

// Hands out memory of another context, and counts what is not back yet.
struct Lender {
  static void* allocate(void* user, size_t bytes) {
    void* memory = nullptr;
    static_cast<Lender*>(user)->lent += 1;
    mha_context_allocate(static_cast<Lender*>(user)->ctx, bytes, &memory);
    return memory;
  }
  static void deallocate(void* user, void* memory) {
    static_cast<Lender*>(user)->lent -= 1;
    mha_context_free(static_cast<Lender*>(user)->ctx, memory);
  }
  mha_context* ctx;
  int lent;
};

TEST_P(TrainingLayer, TheLastOwnerFreesTheScratchInAnyOrder) {
  int order[] = {0, 1, 2};
  do {
    Lender lender = {ctx, 0};
    mha_context_options device{};
    device.device = mha_context_device(ctx);
    device.allocator = {Lender::allocate, Lender::deallocate, &lender};
    mha_context* owner = nullptr;
    ASSERT_EQ(mha_context_create(&device, &owner), MHA_OK);
    mha_training_layer* layers[2] = {};
    mha_training_layer_options options = small().options;
    for (mha_training_layer*& layer : layers) {
      options.max_tokens += 8;
      ASSERT_EQ(mha_training_layer_create(owner, &options, &layer), MHA_OK);
    }
    for (const int victim : order) {
      EXPECT_GT(lender.lent, 0);
      victim == 2 ? mha_context_destroy(owner) : mha_training_layer_destroy(layers[victim]);
    }
    EXPECT_EQ(lender.lent, 0);
  } while (std::next_permutation(order, order + 3));
}

TEST_P(TrainingLayer, NoCallWithinTheBoundsNeedsMoreThanWasReserved) {
  for (LayerSetup setup :
       {tuned(), tuned().post_norm(), small(), small(MHA_F16).f32_parameters()}) {
    setup.options.max_tokens = 700;
    setup.options.max_length = 300;
    LayerCase c(this, setup);
    ASSERT_EQ(mha_scratch_begin_measuring(ctx), MHA_OK);
    for (int round = 0; round < 200; ++round) {
      const int64_t length = random.integer(1, round % 2 == 0 ? 300 : 20);
      const int64_t batch = random.integer(1, 700 / length);
      c.args.x = c.args.out = c.grads.out = c.grads.x =
          mha_tensor_3d(nullptr, setup.options.dtype, batch, length, setup.options.hidden);
      c.args.saved = nullptr;
      c.args.saved_bytes = random.chance(0.5) ? 0 : SIZE_MAX;
      c.args.training = random.chance(0.5);
      c.args.causal = random.chance(0.5);
      c.args.key_lengths = mha_tensor_1d(nullptr, random.chance(0.5) ? MHA_I32 : MHA_ABSENT, batch);
      c.grads.accumulate = random.chance(0.5);
      EXPECT_EQ(c.step(), MHA_OK) << mha_context_error(ctx);
    }
    EXPECT_LE(mha_scratch_end_measuring(ctx), mha_training_layer_scratch_bytes(c.layer));
  }
}

// Attention alone would cut such keys into parts, and into more of them when they are causal.
TEST_P(TrainingLayer, OneLongSequenceOfFewHeadsFitsTheReserve) {
  const mha::simulator::Pose pose({90, 91, 132});
  Tester t(backend);
  for (const int64_t heads : {1, 2, 4}) {
    LayerCase c(&t, LayerSetup(MHA_BF16, 16, heads, 1, 256).shape(1, 2048));
    c.args.saved = nullptr;
    c.args.saved_bytes = 0;
    c.args.causal = true;
    ASSERT_EQ(mha_scratch_begin_measuring(t.ctx), MHA_OK);
    for (int64_t length = 1024; length <= 2048; length += 64) {
      c.args.x = c.args.out = mha_tensor_3d(nullptr, MHA_BF16, 1, length, 16);
      EXPECT_EQ(c.forward(), MHA_OK) << mha_context_error(t.ctx);
    }
    EXPECT_LE(mha_scratch_end_measuring(t.ctx), mha_training_layer_scratch_bytes(c.layer));
  }
}

TEST_P(TrainingLayer, AllocatesNothingAfterCreation) {
  const LayerCase c(this, tuned().key_mask());
  const int64_t before = allocation_count();
  ASSERT_TRUE(ok(c.step()));
  EXPECT_EQ(allocation_count(), before);
}

TEST_P(TrainingLayer, MemoryIsLinearInLength) {
  double bytes[2] = {};
  for (const int tenfold : {0, 1}) {
    mha_training_layer_options options =
        LayerSetup(MHA_BF16, 1024, 16, 16, 64).dropout(0.1F, 0.1F).options;
    const int64_t length = tenfold == 1 ? 81920 : 8192;
    mha_training_layer* layer = nullptr;
    ASSERT_TRUE(ok(mha_training_layer_create(ctx, &options, &layer)));
    mha_training_layer_args args{};
    mha_training_layer_grads grads{};
    args.layer = layer;
    args.x = args.out = grads.out = grads.x = mha_tensor_3d(nullptr, MHA_BF16, 1, length, 1024);
    args.weights.qkv_weight = mha_tensor_2d(nullptr, MHA_BF16, 3072, 1024);
    args.weights.out_weight = mha_tensor_2d(nullptr, MHA_BF16, 1024, 1024);
    args.training = true;
    ASSERT_EQ(mha_scratch_begin_measuring(ctx), MHA_OK);
    EXPECT_EQ(mha_training_layer_backward(ctx, &args, &grads), MHA_OK) << mha_context_error(ctx);
    bytes[tenfold] = static_cast<double>(mha_scratch_end_measuring(ctx) +
                                         mha_training_layer_saved_bytes(layer, 1, length));
    EXPECT_EQ(mha_training_layer_saved_bytes(layer, INT64_MAX / 2, length), SIZE_MAX);
    mha_training_layer_destroy(layer);
  }
  EXPECT_NEAR(bytes[1] / bytes[0], 9.5, 1);
}

TEST_P(TrainingLayer, BackwardFindsTheMasksOfForwardAfterTheDeviceStateMoved) {
  LayerCase c(this, small());
  ASSERT_TRUE(ok(c.step()));
  const Array expected = c.results();
  auto* state = static_cast<uint64_t*>(output_of(MHA_I64, Array({2}, {1, 2})).data);
  c.args.rng = {c.args.rng.seed - 1, c.args.rng.offset - 2, c.args.rng.site, state};
  ASSERT_TRUE(ok(c.forward()));
  ASSERT_TRUE(ok(mha_dropout_advance_rng(ctx, state, 1)));
  ASSERT_TRUE(ok(c.backward()));
  EXPECT_TRUE(is_same(c.results(), expected));
}

TEST_P(TrainingLayer, RefusesBadOptions) {
  const mha_training_layer_options good = small().options;
  mha_training_layer_options o = good;
  const auto create_refuses = [&](const char* field, mha_status status = MHA_INVALID_ARGUMENT) {
    mha_training_layer* layer = nullptr;
    EXPECT_TRUE(refuses(mha_training_layer_create(ctx, &o, &layer), field, status));
    EXPECT_EQ(layer, nullptr);
    o = good;
  };
  o.dtype = MHA_I8, create_refuses("dtype");
  o.hidden = 0, create_refuses("hidden");
  o.hidden = 25, o.head_size = 0, create_refuses("hidden");
  o.heads = -1, create_refuses("heads");
  o.kv_heads = 3, create_refuses("kv_heads");
  o.head_size = 513, create_refuses("head_size", MHA_UNSUPPORTED);
  o.max_length = -1, create_refuses("max_length");
  o.max_tokens = INT64_MAX, create_refuses("max_tokens");
  o.max_batch = o.max_length = 1 << 20, create_refuses("max_tokens", MHA_UNSUPPORTED);
  o.attention_dropout = 1, create_refuses("attention_dropout");
  o.output_dropout = static_cast<float>(kNaN), create_refuses("output_dropout");
  o.epsilon = -1, create_refuses("epsilon");
  fail_allocation_after(0);
  o.max_tokens = 8, create_refuses("allocate", MHA_OUT_OF_MEMORY);
}

TEST_P(TrainingLayer, RefusesBadCallsAndWritesNothing) {
  LayerCase c(this, small());
  mha_training_layer_args a = c.args;
  mha_training_layer_grads g = c.grads;
  const auto forward_refuses = [&](const char* field) {
    EXPECT_TRUE(refuses(mha_training_layer_forward(ctx, &a), field));
    a = c.args;
  };
  const auto backward_refuses = [&](const char* field) {
    EXPECT_TRUE(refuses(mha_training_layer_backward(ctx, &c.args, &g), field));
    g = c.grads;
  };
  a.layer = nullptr, forward_refuses("layer");
  a.x.dtype = MHA_F16, forward_refuses("x");
  a.x = input(MHA_F32, {2, 8, 24}), forward_refuses("max_length");
  a.x = input(MHA_F32, {3, 2, 24}), forward_refuses("max_batch");
  a.x = input(MHA_F32, {2, 7, 24}, Layout().pad(1)), forward_refuses("x");
  a.out = a.x, forward_refuses("out");
  a.out.data = a.saved, forward_refuses("saved");
  a.saved_bytes -= 1, forward_refuses("saved_bytes");
  a.saved = nullptr, forward_refuses("saved");
  a.saved = static_cast<char*>(a.saved) + 4, forward_refuses("saved");
  a.weights.out_weight = {}, forward_refuses("weights.out_weight");
  a.weights.out_bias.shape[0] = 23, forward_refuses("weights.out_bias");
  a.key_lengths = input(MHA_F32, {2}), forward_refuses("key_lengths");
  a.key_mask = output(MHA_BOOL, {2, 6}), forward_refuses("key_mask");
  a.batch_offset = -1, forward_refuses("batch_offset");
  EXPECT_TRUE(refuses(mha_training_layer_backward(ctx, &c.args, nullptr), "grads"));
  g.out = {}, backward_refuses("grads.out");
  g.x = g.out, backward_refuses("grads.x");
  g.weights.norm_bias = g.weights.out_bias, backward_refuses("grads.weights.norm_bias");

  const size_t too_few = 256;
  ASSERT_TRUE(ok(mha_scratch_wrap(ctx, bytes(too_few), too_few)));
  EXPECT_TRUE(refuses(c.forward(), "scratch", MHA_OUT_OF_MEMORY));
}

// Without a warm-up: creation has reserved the scratch, and the capture forbids synchronising.
TEST_P(TrainingLayerOnStreams, AReplayedStepDrawsTheMasksOfEagerSteps) {
  LayerCase captured(this, tuned());
  LayerCase eager(this, tuned());
  const mha_tensor words = output_of(MHA_I64, Array::zeros({2}));
  auto* state = static_cast<uint64_t*>(words.data);
  captured.args.rng.device_state = state;
  Graph graph(ctx);
  ASSERT_TRUE(ok(graph.capture([&] {
    MHA_TRY(captured.forward());
    MHA_TRY(mha_dropout_advance_rng(ctx, state, 1));
    return captured.backward();
  })));
  for (int replay = 0; replay < 4; ++replay) {
    if (replay == 3) {
      write(words, Array({2}, {9, 0}));
      eager.args.rng.seed += 9;
      eager.args.rng.offset = captured.args.rng.offset;
    }
    const Array before = read(captured.args.out);
    ASSERT_TRUE(ok(graph.replay()));
    ASSERT_TRUE(ok(eager.step()));
    EXPECT_TRUE(is_same(captured.results(), eager.results()));
    EXPECT_FALSE(is_same(read(captured.args.out), before));
    eager.args.rng.offset += 1;
  }
}

TEST_P(TrainingLayerOnStreams, AStepTakesFewLaunchesAndReportsAnyThatFails) {
  mha::simulator::Controls* controls = mha::simulator::controls();
  if (controls == nullptr) GTEST_SKIP() << "only the simulator counts launches and fails on demand";
  const LayerCase c(this, tuned().shape(1, 8));
  const mha::simulator::Controls before = *controls;
  ASSERT_EQ(c.step(), MHA_OK);
  EXPECT_LE(controls->launches - before.launches, 18);
  EXPECT_EQ(controls->synchronizations, before.synchronizations);
  for (int64_t call = 1;; ++call) {
    controls->fail_call = call;
    const mha_status status = c.step();
    if (std::exchange(controls->fail_call, 0) > 0) break;
    EXPECT_EQ(status, MHA_DEVICE_ERROR) << "device call " << call;
    EXPECT_EQ(mha_scratch_mark(ctx), 0U);
  }
  EXPECT_TRUE(c.is_right());
}

TEST_P(TrainingLayerOnStreams, TwoContextsDoNotDisturbEachOther) {
  Tester other(backend);
  LayerSetup setup = tuned();
  const LayerCase first(this, setup);
  setup.seed += 1;
  const LayerCase second(&other, setup);
  ASSERT_TRUE(ok(first.step()));
  ASSERT_TRUE(other.ok(second.step()));
  const Array serial[] = {first.results(), second.results()};
  const Graph streams[] = {Graph(ctx), Graph(other.ctx)};
  for (int round = 0; round < (on_gpu() ? 100 : 1); ++round) {
    ASSERT_EQ(first.step(), MHA_OK);
    ASSERT_EQ(second.step(), MHA_OK);
    ASSERT_TRUE(is_same(first.results(), serial[0]));
    ASSERT_TRUE(is_same(second.results(), serial[1]));
  }
}

}  // namespace
}  // namespace mha_test
