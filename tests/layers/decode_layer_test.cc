#include "mha/layers/decode_layer.h"

#include <cmath>

#include "mha/layers/attention.h"
#include "mha/layers/kv_cache.h"
#include "tests/support/cache_builder.h"
#include "tests/support/cuda_graph.h"
#include "tests/support/gemm_oracle.h"
#include "tests/support/inference_oracle.h"

namespace mha_test {
namespace {

using Counts = std::vector<int64_t>;

constexpr int64_t kHidden = 64;

Array rows_of(const Array& matrix, int64_t first, int64_t count) {
  const auto start = matrix.values.begin() + first * matrix.shape[1];
  return Array({count, matrix.shape[1]}, {start, start + count * matrix.shape[1]});
}

// A model and a batch of sequences, which are fed to the layer a chunk at a time.
class DecodeLayer : public BackendTest {
 protected:
  void create_model(mha_dtype type, int64_t heads, int64_t kv_heads, int64_t dim) {
    clear();
    dtype = type;
    args = {};
    model = {};
    model.heads = args.heads = heads;
    model.kv_heads = args.kv_heads = kv_heads;
    model.dim = dim;
    const int64_t width = (heads + 2 * kv_heads) * dim;
    args.qkv.weight = input_of(dtype, random.normal({width, kHidden}, 0.125));
    args.qkv.bias = input_of(dtype, random.normal({width}, 0.25));
    args.output.weight =
        input_of(dtype, random.normal({kHidden, heads * dim}, 0.125), Layout().order({1, 0}));
    args.output.bias = input(dtype, {kHidden});
    model.qkv_weight = read(args.qkv.weight);
    model.qkv_bias = read(args.qkv.bias);
    model.output_weight = read(args.output.weight);
    model.output_bias = read(args.output.bias);
  }

  // Returns the weights that the levels stand for.
  Array quantize(mha_projection& projection) {
    const mha_tensor dense = projection.weight;
    mha_quantized_weight& w = projection.quantized;
    EXPECT_EQ(mha_quantized_weight_describe(ctx, dtype, dense.shape[0], dense.shape[1], 32, &w),
              MHA_OK);
    w.levels.data = bytes(mha_tensor_bytes(w.levels));
    w.scales.data = bytes(mha_tensor_bytes(w.scales));
    projection.weight = {};
    const mha_quantize_args in = {dense, w};
    const mha_quantize_args out = {output(MHA_F32, {dense.shape[0], dense.shape[1]}), w};
    EXPECT_TRUE(ok(mha_quantize_weight(ctx, &in)));
    EXPECT_TRUE(ok(mha_dequantize_weight(ctx, &out)));
    return read(out.dense);
  }

  void create_batch(CacheForm form, mha_dtype cache_type, const Counts& tokens, int64_t page_size) {
    cache =
        BuiltCache(*this, form, cache_type, tokens, page_size, args.kv_heads, model.dim, model.dim)
            .cache;
    args.cache = &cache;
    sequences.clear();
    for (int64_t count : tokens)
      sequences.push_back({Rounding(dtype)(random.normal({count, kHidden})), {}, {}});
  }

  // Sets up x, out and the lengths for the next counts[b] tokens of each sequence.
  void stage(const Counts& counts, bool packed) {
    const int64_t batch = counts.size();
    const int64_t longest = *std::max_element(counts.begin(), counts.end());
    offsets = {0};
    for (int64_t count : counts) offsets.push_back(offsets.back() + (packed ? count : longest));
    const Shape shape = packed         ? Shape{1, offsets.back() + 1, kHidden}
                        : longest == 1 ? Shape{batch, kHidden}
                                       : Shape{batch, longest, kHidden};
    args.x = args.residual = args.out = output(dtype, shape);
    args.token_offsets = packed ? input_of(MHA_I32, integers(offsets)) : mha_tensor{};
    args.max_tokens = packed ? longest : 0;
    const bool even = *std::min_element(counts.begin(), counts.end()) == longest;
    const bool plain = packed || even || (longest == 1 && cache.finished.dtype != MHA_ABSENT);
    args.token_lengths = plain ? mha_tensor{} : input_of(MHA_I32, integers(counts));
    fill(counts);
  }

  // Sequences without a token count as finished, and rows without one are zero.
  void fill(const Counts& counts) {
    Array x = Array::zeros(read(args.x).shape);
    Counts lengths, finished;
    for (size_t b = 0; b < counts.size(); ++b) {
      lengths.push_back(sequences[b].chunk_starts.size());
      finished.push_back(counts[b] == 0);
      const Array chunk = rows_of(sequences[b].x, lengths[b], counts[b]);
      std::copy(chunk.values.begin(), chunk.values.end(), x.values.begin() + offsets[b] * kHidden);
    }
    write(args.x, x);
    write(cache.lengths, integers(lengths));
    if (cache.finished.dtype != MHA_ABSENT) write(cache.finished, integers(finished));
  }

  void collect(const Counts& counts) {
    const Array out = as_rows(read(args.out));
    for (size_t b = 0; b < counts.size(); ++b) {
      Sequence& s = sequences[b];
      const Array chunk = rows_of(out, offsets[b], counts[b]);
      s.out.insert(s.out.end(), chunk.values.begin(), chunk.values.end());
      s.chunk_starts.insert(s.chunk_starts.end(), counts[b], s.chunk_starts.size());
      for (int64_t row = offsets[b] + counts[b]; row < offsets[b + 1]; ++row) {
        EXPECT_TRUE(is_same(reshaped(rows_of(out, row, 1), {kHidden}), model.output_bias));
      }
    }
  }

  void feed(const Counts& counts, bool packed = false) {
    stage(counts, packed);
    dirty_scratch();
    ASSERT_TRUE(ok(mha_decode_layer_forward(ctx, &args)));
    collect(counts);
  }

  // An empty history, chunked prefill in both layouts, a draft of a few tokens, and single steps.
  void feed_schedule() {
    feed({1, 1, 1});
    feed({9, 0, 20}, true);
    feed({3, 1, 2});
    feed({2, 2, 2});
    feed({1, 0, 1});
  }
  const Counts kScheduled = {16, 4, 26};

  void check_sequences() {
    for (Sequence& s : sequences) {
      ASSERT_EQ(s.out.size(), s.x.values.size());
      if (args.quantize_new_tokens) s.chunk_starts.assign(s.chunk_starts.size(), s.x.shape[0]);
      EXPECT_TRUE(is_accurate(Array(s.x.shape, s.out), dtype,
                              decoder_oracle(model, s.x, s.chunk_starts, Rounding()),
                              decoder_oracle(model, s.x, s.chunk_starts, Rounding(dtype))));
    }
  }

  struct Sequence {
    Array x;
    std::vector<double> out;
    Counts chunk_starts;  // for each token fed so far
  };

  mha_dtype dtype = MHA_F32;
  DecoderModel model;
  mha_decode_layer_args args{};
  mha_kv_cache cache{};
  std::vector<Sequence> sequences;
  Counts offsets;  // of the sequences among the rows of x
};
MHA_ON_EVERY_BACKEND(DecodeLayer);

TEST_P(DecodeLayer, PrefillsAndDecodesInEveryForm) {
  int turn = 0;
  for (CacheForm form : kCacheForms) {
    for (mha_dtype type : kFloatTypes) {
      SCOPED_TRACE(testing::Message()
                   << "form " << static_cast<int>(form) << " " << mha_dtype_name(type));
      create_model(type, 4, 1 << turn % 2, turn % 5 == 0 ? 20 : 32);
      create_batch(form, type, kScheduled, 3 + turn % 2);
      args.skip_rotation = turn == 7;
      if (args.skip_rotation) model.rotary.frequencies = Array::zeros({model.dim / 2});
      if (++turn % 4 == 0) cache.finished = input_of(MHA_BOOL, integers({0, 0, 0}));
      feed_schedule();
      check_sequences();
    }
  }
}

TEST_P(DecodeLayer, TakesFourBitWeightsWindowsAndSinks) {
  for (mha_dtype type : kFloatTypes) {
    create_model(type, 2, 1, 64);
    model.qkv_weight = quantize(args.qkv);
    model.output_weight = quantize(args.output);
    args.rotation.layout = MHA_ROTARY_HALVES;
    model.rotary.halves = true;
    model.window = args.window_left = 6;
    args.sinks = input(MHA_F32, {2});
    model.sinks = read(args.sinks);
    create_batch(CacheForm::kPageIds, type, kScheduled, 16);
    feed_schedule();
    check_sequences();
  }
}

TEST_P(DecodeLayer, SeesNewTokensUnquantizedUnlessAsked) {
  for (mha_dtype type : kFloatTypes) {
    for (int variant = 0; variant < 3; ++variant) {
      SCOPED_TRACE(testing::Message() << "variant " << variant << " " << mha_dtype_name(type));
      create_model(type, 2, 1, 32);
      model.window = args.window_left = 12;
      model.softcap = args.softcap = 3;
      model.alibi_slopes = Array({2}, {0.25, 0.0625});
      args.alibi_slopes = input_of(MHA_F32, model.alibi_slopes);
      args.sinks = input(MHA_F32, {2});
      model.sinks = read(args.sinks);
      create_batch(CacheForm::kPageIds, variant == 0 ? MHA_U8 : MHA_I8, kScheduled, 4);
      model.cache_scale = 0.0625;
      cache.k_scale = cache.v_scale = input_of(MHA_F32, Array({1}, {model.cache_scale}));
      if (variant == 1) cache.finished = input_of(MHA_BOOL, integers({0, 0, 0}));
      args.quantize_new_tokens = variant == 2;
      feed_schedule();
      check_sequences();
    }
  }
}

// The tables are exactly as wide as needed, and all else in the pool is NaN.
TEST_P(DecodeLayer, ReadsNothingBeyondTheLastToken) {
  for (const auto& [page_size, lengths] :
       {std::pair{4, Counts{13}}, {16, Counts{15, 16, 17, 32}}}) {
    create_model(MHA_F16, 2, 1, 64);
    create_batch(CacheForm::kPageIds, MHA_F16, lengths, page_size);
    Counts prompts = lengths;
    for (int64_t& count : prompts) --count;
    feed(prompts);
    feed(Counts(lengths.size(), 1));
    check_sequences();
  }
}

TEST_P(DecodeLayer, ReportsAFullCacheAndABadPage) {
  create_model(MHA_F16, 2, 1, 64);
  create_batch(CacheForm::kPageIds, MHA_F16, {32}, 16);
  feed({32});
  args.x = args.residual = args.out = output_of(MHA_F16, random.normal({1, kHidden}));
  write(cache.lengths, integers({32}));
  EXPECT_TRUE(faults(mha_decode_layer_forward(ctx, &args), "capacity"));
  write(cache.lengths, integers({20}));
  write(cache.page_ids, Array({1, 2}, {3, 3}));
  EXPECT_TRUE(faults(mha_decode_layer_forward(ctx, &args), "page"));
}

TEST_P(DecodeLayer, OneGraphServesEveryStep) {
  if (on_cpu()) GTEST_SKIP() << "graphs are CUDA's";
  for (bool four_bits : {false, true}) {
    create_model(MHA_BF16, 4, 2, 32);
    if (four_bits) model.qkv_weight = quantize(args.qkv);
    create_batch(CacheForm::kPageIds, MHA_BF16, {9, 6}, 4);
    cache.finished = input_of(MHA_BOOL, integers({0, 0}));
    Graph graph(ctx);
    feed({1, 1});
    ASSERT_EQ(graph.capture([&] { return mha_decode_layer_forward(ctx, &args); }), MHA_OK);
    for (int step = 1; step < 9; ++step) {
      const Counts counts = {1, step < 6};
      fill(counts);
      ASSERT_TRUE(ok(graph.replay()));
      collect(counts);
    }
    check_sequences();
  }
}

TEST_P(DecodeLayer, NeedsExactlyTheMeasuredScratch) {
  create_model(MHA_F16, 64, 4, 16);
  cache = {};
  cache.k = output_of(MHA_F16, random.normal({1, 1100, 4, 16}));
  cache.v = output_of(MHA_F16, random.normal({1, 1100, 4, 16}));
  cache.lengths = input_of(MHA_I32, integers({1099}));
  args.cache = &cache;
  args.x = input(MHA_F16, {1, kHidden});
  args.out = output(MHA_F16, {1, kHidden});
  ASSERT_TRUE(ok(mha_decode_layer_forward(ctx, &args)));
  const Array expected = read(args.out);
  args.out = output(MHA_F16, {1, kHidden});

  ASSERT_EQ(mha_scratch_begin_measuring(ctx), MHA_OK);
  EXPECT_EQ(mha_decode_layer_forward(ctx, &args), MHA_OK);
  const size_t needed = mha_scratch_end_measuring(ctx);
  void* memory = nullptr;
  ASSERT_EQ(mha_context_allocate(ctx, needed, &memory), MHA_OK);
  ASSERT_EQ(mha_scratch_wrap(ctx, memory, needed - 1), MHA_OK);
  EXPECT_TRUE(refuses(mha_decode_layer_forward(ctx, &args), "scratch", MHA_OUT_OF_MEMORY));
  ASSERT_EQ(mha_scratch_wrap(ctx, memory, needed), MHA_OK);
  EXPECT_TRUE(ok(mha_decode_layer_forward(ctx, &args)));
  EXPECT_TRUE(is_same(read(args.out), expected));
  EXPECT_EQ(mha_scratch_wrap(ctx, nullptr, 0), MHA_OK);
  mha_context_free(ctx, memory);
}

// The ranks run one after another, and the collective keeps a running sum, which is whole at the
// last.
TEST_P(DecodeLayer, RanksGiveTheOneRankResult) {
  struct Sum {
    Tester* tester;
    Array total;
  } sum = {this, {}};
  const auto add = [](void* user, mha_context*, void* data, int64_t count,
                      mha_dtype type) -> mha_status {
    Sum& s = *static_cast<Sum*>(user);
    const Array part = s.tester->read(mha_tensor_2d(data, type, count / kHidden, kHidden));
    s.total = s.total.present() ? s.total + part : part;
    return MHA_OK;
  };
  for (const auto& [ranks, four_bits] : {std::pair{2, false}, {8, false}, {4, true}}) {
    create_model(MHA_F32, 8, 2, 16);
    const mha_decode_layer_args whole = args;
    if (four_bits) model.output_weight = quantize(args.output);
    const Array x = Rounding(dtype)(random.normal({5, kHidden}));
    sum.total = {};
    for (int32_t rank = 0; rank < ranks; ++rank) {
      const mha_collective collective = {rank, ranks, &sum, add, nullptr};
      args = whole;
      args.collective = &collective;
      const int64_t rows = (8 / ranks + 2) * 16;
      args.qkv.weight = output(dtype, {rows, kHidden});
      args.qkv.bias = output(dtype, {rows});
      const mha_share_qkv_args weight = {whole.qkv.weight, args.qkv.weight, 8, 2, &collective};
      const mha_share_qkv_args bias = {whole.qkv.bias, args.qkv.bias, 8, 2, &collective};
      ASSERT_TRUE(ok(mha_decode_layer_share_qkv(ctx, &weight)));
      ASSERT_TRUE(ok(mha_decode_layer_share_qkv(ctx, &bias)));
      args.output.weight = mha_collective_share(&collective, whole.output.weight, 1);
      if (four_bits) quantize(args.output);
      cache = BuiltCache(*this, CacheForm::kPageIds, dtype, {5}, 4, 1, 16, 16).cache;
      args.cache = &cache;
      args.x = args.residual = input_of(dtype, reshaped(x, {1, 5, kHidden}));
      args.out = output(dtype, {1, 5, kHidden});
      ASSERT_TRUE(ok(mha_decode_layer_forward(ctx, &args)));
    }
    const Array exact = decoder_oracle(model, x, Counts(5), Rounding());
    EXPECT_TRUE(is_accurate(sum.total, dtype, exact, exact));
  }
}

// A constant outlier cancels in the exact softmax, but takes all the levels of its token.
TEST_P(DecodeLayer, AttentionMatchesTheDequantizedCacheDespiteAnOutlier) {
  Array keys = random.uniform({1, 24, 1, 128}, -1, 1);
  for (int64_t t = 0; t < 24; ++t) keys(t, 0, 0) = 200;
  for (bool per_token : {false, true}) {
    cache = BuiltCache(*this, CacheForm::kPageIds, MHA_I8, {24}, 16, 1, 128, 128).cache;
    const auto scales = [&] {
      return per_token ? output(MHA_F32, {3, 16, 1}) : input_of(MHA_F32, Array({1}, {1.0 / 32}));
    };
    cache.k_scale = scales();
    cache.v_scale = scales();
    const mha_kv_cache_append_args append = {
        &cache, input_of(MHA_F16, keys), input(MHA_F16, {1, 24, 1, 128}), {}, {}, per_token};
    ASSERT_TRUE(ok(mha_kv_cache_append(ctx, &append)));
    write(cache.lengths, integers({24}));
    const mha_kv_cache_gather_args stored = {&cache, output(MHA_F32, {1, 24, 1, 128}),
                                             output(MHA_F32, {1, 24, 1, 128})};
    ASSERT_TRUE(ok(mha_kv_cache_gather(ctx, &stored)));
    EXPECT_NEAR(read(stored.k)[0], per_token ? 200 : 127.0 / 32, 1e-4);

    mha_attention_args attention{};
    attention.q = input(MHA_F16, {1, 1, 1, 128});
    attention.out = output(MHA_F16, {1, 1, 1, 128});
    attention.cache = &cache;
    ASSERT_TRUE(ok(mha_attention_forward(ctx, &attention)));
    const auto oracle = [&](const mha_tensor& k, const mha_tensor& v, Rounding round) {
      Array p = round(scaled(linear_oracle(as_rows(read(attention.q)), round(as_rows(read(k)))),
                             1 / std::sqrt(128)));
      for (double& score : p.values) score = std::exp(score);
      p = round(scaled(p, 1 / std::accumulate(p.values.begin(), p.values.end(), 0.0)));
      return reshaped(round(matmul(p, round(as_rows(read(v))))), {1, 1, 1, 128});
    };
    const Array exact = oracle(stored.k, stored.v, Rounding());
    EXPECT_TRUE(accurate(attention.out, exact, oracle(stored.k, stored.v, Rounding(MHA_F16))));
    // The drift from the unquantised result, relative to its length.
    const Array original = oracle(append.k, append.v, Rounding());
    const Array error = exact + scaled(original, -1);
    const double drift = std::sqrt(dot(error, error) / dot(original, original));
    std::printf("drift with %s: %.3f\n", per_token ? "a scale per token" : "a clipping scale",
                drift);
    EXPECT_TRUE(per_token || drift < 0.03);  // Clipping spares the other channels.
  }
}

TEST_P(DecodeLayer, RefusesBadArgumentsBeforeWriting) {
  create_model(MHA_F16, 6, 2, 8);
  create_batch(CacheForm::kPageIds, MHA_F16, {4}, 4);
  stage({1}, false);
  const mha_collective four = {
      0, 4, nullptr,
      [](void*, mha_context*, void*, int64_t, mha_dtype) -> mha_status { return MHA_OK; }, nullptr};
  const auto refused = [&](const char* field, auto change) {
    mha_decode_layer_args bad = args;
    change(bad);
    return refuses(mha_decode_layer_forward(ctx, &bad), field);
  };
  EXPECT_TRUE(refused("cache", [](auto& a) { a.cache = nullptr; }));
  EXPECT_TRUE(refused("x", [](auto& a) { a.x = {}; }));
  EXPECT_TRUE(refused("kv_heads", [](auto& a) { a.kv_heads = 3; }));
  EXPECT_TRUE(refused("4 ranks", [&](auto& a) { a.collective = &four; }));
  EXPECT_TRUE(refused("qkv.weight", [](auto& a) { a.heads = 4; }));
  EXPECT_TRUE(refused("qkv", [](auto& a) { a.qkv.weight = {}; }));
  EXPECT_TRUE(refused("output", [](auto& a) { a.output.bias.shape[0] = 3; }));
  EXPECT_TRUE(refused("rotation.width", [](auto& a) { a.rotation.width = 16; }));
  EXPECT_TRUE(refused("softcap", [](auto& a) { a.softcap = -1; }));
}

TEST_P(DecodeLayer, RefusesOverlappingArguments) {
  create_model(MHA_F32, 2, 1, 32);
  create_batch(CacheForm::kPageIds, MHA_F32, {4}, 4);
  stage({1}, false);
  // Room for anything of out's size.
  const auto roomy = [&](mha_tensor t) { return t.data = bytes(2 * kHidden * sizeof(float)), t; };
  args.x = roomy(args.x);
  args.residual = roomy(args.x);
  args.sinks = roomy(input(MHA_F32, {2}));
  args.alibi_slopes = roomy(args.sinks);
  args.token_lengths = roomy(cache.lengths);
  args.rotation.frequencies = roomy(input(MHA_F32, {16}));
  cache.lengths = roomy(cache.lengths);
  cache.page_ids = roomy(cache.page_ids);
  const auto refused = [&](mha_tensor& moved, const mha_tensor& onto, const std::string& message,
                           int64_t offset = 0) {
    void* const own = moved.data;
    moved.data = static_cast<float*>(onto.data) + offset;
    const mha_status status = mha_decode_layer_forward(ctx, &args);
    moved.data = own;
    return refuses(status, message);
  };
  for (const auto& [name, onto] : {std::pair{"cache.k", cache.k},
                                   {"cache.v", cache.v},
                                   {"cache.lengths", cache.lengths},
                                   {"cache.page_ids", cache.page_ids},
                                   {"qkv.weight", args.qkv.weight},
                                   {"qkv.bias", args.qkv.bias},
                                   {"output.weight", args.output.weight},
                                   {"output.bias", args.output.bias},
                                   {"rotation.frequencies", args.rotation.frequencies},
                                   {"token_lengths", args.token_lengths},
                                   {"alibi_slopes", args.alibi_slopes},
                                   {"sinks", args.sinks}}) {
    EXPECT_TRUE(refused(args.out, onto, std::string("out overlaps ") + name));
  }
  EXPECT_TRUE(refused(args.out, args.x, "out overlaps x", 1));
  EXPECT_TRUE(refused(args.out, args.residual, "out overlaps residual", 1));
  EXPECT_TRUE(refused(args.residual, cache.k, "cache.k overlaps residual"));
  EXPECT_TRUE(refused(args.output.bias, cache.v, "cache.v overlaps output.bias"));
  quantize(args.qkv);
  EXPECT_TRUE(refused(args.out, args.qkv.quantized.levels, "out overlaps qkv.quantized.levels"));
}

}  // namespace
}  // namespace mha_test
