#include "tests/support/attention_case.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdlib>
#include <sstream>

#include "mha/layers/attention_weights.h"

namespace mha_test {
namespace {

constexpr char kNames[] =
    " dtype batch queries keys heads kv_heads dim value_dim seed causal top_left scale window_left"
    " window_right softcap dropout batch_offset head_offset deterministic batch_invariant"
    " accumulate query_lengths key_lengths key_begin key_end alibi sinks d_lse device_rng lengths"
    " packed islands unbounded key_mask mask bias bias_f32 bias_hides spread layout cache"
    " cache_dtype cache_scales cache_queries cache_pointers cache_full grads no_lse weights ";

mha_dtype dtype_named(const std::string& name) {
  for (mha_dtype dtype = MHA_F32; dtype <= MHA_BOOL; ++dtype) {
    if (name == mha_dtype_name(dtype)) return dtype;
  }
  ADD_FAILURE() << "no such dtype: " << name;
  return MHA_F32;
}

double largest_of(const Array& array) {
  double largest = 0;
  for (const double x : array.values)
    largest = std::max(largest, std::isfinite(x) ? std::fabs(x) : 0);
  return largest;
}

Array as_vector(const std::vector<double>& values) {
  return {{static_cast<int64_t>(values.size())}, values};
}

}  // namespace

Description::Description(const std::string& line) {
  std::istringstream words(line);
  for (std::string word; words >> word;) {
    const size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    EXPECT_NE(std::string(kNames).find(" " + name + " "), std::string::npos) << "unknown: " << name;
    values_[name] = equals == std::string::npos ? "1" : word.substr(equals + 1);
  }
}

std::string Description::text(const std::string& name, const std::string& otherwise) const {
  const auto found = values_.find(name);
  return found != values_.end() ? found->second : otherwise;
}

double Description::number(const std::string& name, double otherwise) const {
  return has(name) ? std::strtod(text(name).c_str(), nullptr) : otherwise;
}

int64_t Description::integer(const std::string& name, int64_t otherwise) const {
  return has(name) ? std::strtoll(text(name).c_str(), nullptr, 10) : otherwise;
}

// The queries or the keys of all sequences.
struct AttentionCase::Side {
  std::vector<TokenRows> rows;
  int64_t slices, tokens;  // the first two extents of the tensors
  mha_tensor lengths, offsets;
};

// The first sequence is the longest possible, and some of the others are empty.
AttentionCase::Side AttentionCase::draw_side(const std::string& name, int64_t longest, bool packed,
                                             bool has_lengths) {
  const bool shared = description.has("lengths");
  Random random(description.integer("seed") * 2 + (shared || name == "queries" ? 0 : 1));
  const auto draw = [&](int64_t most, int64_t batch) {
    if (batch == 0 && batch_ > 1) return most;
    return random.chance(batch > 1 ? 0.2 : 0.03) ? 0
                                                 : random.integer(std::min<int64_t>(most, 1), most);
  };
  Side side = {{}, packed ? 1 : batch_, packed ? random.integer(0, 2) : longest, {}, {}};
  std::vector<double> lengths;
  std::vector<double> offsets = {static_cast<double>(side.tokens)};
  for (int64_t batch = 0; batch < batch_; ++batch) {
    const int64_t room = packed ? draw(longest, batch) : longest;
    const int64_t count = has_lengths ? draw(room, batch) : room;
    side.rows.push_back({packed ? 0 : batch, packed ? side.tokens : 0, count});
    if (packed) side.tokens += room;
    lengths.push_back(static_cast<double>(count));
    offsets.push_back(static_cast<double>(side.tokens));
  }
  const Layout spacing = Layout().step(description.text("layout") == "strided" ? 3 : 1);
  if (has_lengths) side.lengths = t_.input_of(MHA_I32, as_vector(lengths), spacing);
  if (packed) side.offsets = t_.input_of(MHA_I32, as_vector(offsets), spacing);
  if (packed) side.tokens += random.integer(0, 3);
  return side;
}

AttentionCase::AttentionCase(Tester* tester, const std::string& line, mha_attention_family family)
    : description(line),
      t_(*tester),
      dtype_(dtype_named(description.text("dtype", "bf16"))),
      batch_(description.integer("batch", 2)),
      queries_(description.integer("queries", 70)),
      keys_(description.integer("keys", queries_)),
      heads_(description.integer("heads", 2)),
      kv_heads_(description.integer("kv_heads", heads_)),
      dim_(description.integer("dim", 64)),
      value_dim_(description.integer("value_dim", dim_)) {
  const Description& d = description;
  t_.random = Random(d.integer("seed"));
  args.family = family;
  args.deterministic = d.has("deterministic");
  args.batch_invariant = d.has("batch_invariant");
  inputs.causal = args.causal = d.has("causal");
  args.top_left = d.has("top_left");
  inputs.window_left = args.window_left = d.integer("window_left");
  inputs.window_right = args.window_right = d.integer("window_right");
  inputs.softcap = args.softcap = static_cast<float>(d.number("softcap"));
  args.scale = static_cast<float>(d.number("scale"));
  inputs.scale = args.scale != 0 ? args.scale : 1 / std::sqrt(std::max<double>(dim_, 1));

  const std::string packed = d.text("packed");
  const bool cached = d.has("cache");
  const Side queries = draw_side("queries", queries_, packed == "1" || packed == "q",
                                 d.has("query_lengths") || (d.has("lengths") && packed.empty()));
  const Side keys = draw_side("keys", keys_, !cached && (packed == "1" || packed == "k"),
                              (cached && !d.has("cache_full")) || d.has("key_lengths") ||
                                  (d.has("lengths") && packed.empty()));
  args.query_lengths = queries.lengths;
  args.query_offsets = queries.offsets;
  if (!cached) args.key_lengths = keys.lengths;
  args.key_offsets = keys.offsets;
  if (queries.offsets.dtype != MHA_ABSENT) {
    args.max_query_length = d.has("unbounded") ? 0 : queries_;
    if (args.max_query_length == 0) queries_ = queries.tokens;
  }
  if (keys.offsets.dtype != MHA_ABSENT) {
    args.max_key_length = d.has("unbounded") ? 0 : keys_;
    if (args.max_key_length == 0) keys_ = keys.tokens;
  }
  const int64_t standing = d.integer("cache_queries");
  for (int64_t batch = 0; batch < batch_; ++batch) {
    Sequence s = {queries.rows[batch], keys.rows[batch], 0};
    if (standing == MHA_QUERIES_APPENDED) s.keys.count = std::max(s.keys.count, s.queries.count);
    s.shift = s.keys.count - (standing == MHA_QUERIES_UNCACHED ? 0 : s.queries.count);
    if (args.top_left) s.shift = 0;
    inputs.sequences.push_back(s);
  }

  draw_masks();
  if (d.has("bias")) draw_bias();
  if (d.has("dropout") || d.has("weights")) draw_dropout();
  draw_data(queries, keys);
  if (!cached && !d.has("no_lse") && d.text("grads") != "none") draw_gradients();
  EXPECT_TRUE(t_.ok(MHA_OK));
}

Shape AttentionCase::score_shape(const std::string& axes) const {
  const Shape full = {batch_, heads_, queries_, keys_};
  Shape shape;
  for (size_t i = 0; i < axes.size(); ++i) {
    shape.push_back(axes[i] == '1' ? 1 : full[i + 4 - axes.size()]);
  }
  return shape;
}

// For tensors shaped like q. Different variants get different strides.
Layout AttentionCase::layout(int64_t variant) const {
  const std::string name = description.text("layout");
  if (name == "head_major") return Layout().order({0, 2, 1, 3});
  if (name == "time_major") return Layout().order({1, 0, 2, 3});
  if (name == "padded") return Layout().pad(8 + 8 * (variant % 3)).offset(8 * variant);
  if (name == "offset") return Layout().pad(variant % 2).offset(1 + variant % 3);
  if (name != "strided") return {};
  return variant % 2 == 0 ? Layout().step(2).order({2, 1, 0, 3}) : Layout().order({0, 3, 2, 1});
}

void AttentionCase::draw_masks() {
  const Description& d = description;
  Random& random = t_.random;
  const Layout spacing = Layout().step(d.text("layout") == "strided" ? 2 : 1);
  if (d.has("key_mask")) {
    const std::string kind = d.text("key_mask");
    inputs.key_mask = random.booleans({batch_, keys_}, kind == "holes" ? 0.7 : 1);
    for (int64_t batch = 0; batch < batch_; ++batch) {
      const int64_t hidden = batch == 2 ? keys_ : random.integer(0, keys_ * 3 / 4);
      const int64_t first = kind == "left"    ? 0
                            : kind == "right" ? keys_ - hidden
                                              : (keys_ - hidden) / 2;
      for (int64_t j = first; j < first + hidden; ++j) inputs.key_mask(batch, j) = 0;
    }
    args.key_mask = t_.input_of(MHA_BOOL, inputs.key_mask, spacing);
  }
  if (d.has("key_begin")) inputs.key_begin = random.integers({batch_, queries_}, -2, keys_ / 2);
  if (d.has("key_end")) inputs.key_end = random.integers({queries_}, keys_ / 3, keys_ + 2);
  if (d.has("islands")) {
    inputs.key_begin = random.integers({batch_, queries_}, 0, 3);
    inputs.key_end = inputs.key_begin;
    for (int64_t i = 0; i < inputs.key_begin.size(); ++i) {
      const int64_t run = i / queries_ + i % queries_ / 64;
      inputs.key_begin[i] += static_cast<double>(run * 270 % keys_);
      inputs.key_end[i] = inputs.key_begin[i] + static_cast<double>(run % 4 * 70);
    }
  }
  if (d.has("mask")) inputs.mask = random.booleans(score_shape(d.text("mask")), 0.7);
  for (double& x : inputs.mask.values) x *= static_cast<double>(random.integer(1, 255));
  const Rounding f32(MHA_F32);
  if (d.has("alibi")) inputs.alibi_slopes = f32(random.uniform({batch_, heads_}, 0, 0.1));
  if (d.has("sinks")) inputs.sinks = f32(random.normal({heads_}, 2, 2));
  args.key_begin = t_.input_of(MHA_I32, inputs.key_begin, spacing);
  args.key_end = t_.input_of(MHA_I32, inputs.key_end, spacing);
  args.mask = t_.input_of(MHA_BOOL, inputs.mask, spacing);
  args.alibi_slopes = t_.input_of(MHA_F32, inputs.alibi_slopes, spacing);
  args.sinks = t_.input_of(MHA_F32, inputs.sinks, spacing);
}

void AttentionCase::draw_bias() {
  const std::string axes = description.text("bias");
  const std::string hides = description.text("bias_hides");
  const mha_dtype dtype = description.has("bias_f32") ? MHA_F32 : dtype_;
  const double huge = dtype == MHA_F32 ? -FLT_MAX : dtype == MHA_F16 ? -65504 : -1e9;
  Array& bias = inputs.bias = t_.random.normal(score_shape(axes));
  bool hides_row = false;
  for (int64_t i = 0; i < bias.size() && !hides.empty(); ++i) {
    if (i % bias.shape.back() == 0) hides_row = t_.random.chance(0.2);
    if (hides_row || t_.random.chance(0.3)) bias[i] = hides == "inf" ? -kInfinity : huge;
  }
  for (int64_t i = 0; i < bias.size() && axes == "bhqk"; ++i) {
    const Sequence& s = inputs.sequences[i / keys_ / queries_ / heads_];
    if (i % keys_ >= s.keys.count || i / keys_ % queries_ >= s.queries.count) bias[i] = kNaN;
  }
  bias = Rounding(dtype)(bias);
  args.bias =
      t_.input_of(dtype, bias, Layout().step(description.text("layout") == "strided" ? 2 : 1));
}

void AttentionCase::draw_dropout() {
  inputs.dropout = args.dropout = static_cast<float>(description.number("dropout"));
  args.rng = {t_.random.bits(), t_.random.bits(), 3, nullptr};
  args.batch_offset = description.integer("batch_offset");
  args.head_offset = description.integer("head_offset");
  const mha_attention_dropout_mask_args mask = {t_.output(MHA_BOOL, score_shape("bhqk")),
                                                args.dropout, args.rng, args.batch_offset,
                                                args.head_offset};
  EXPECT_TRUE(t_.ok(mha_attention_dropout_mask(t_.ctx, &mask)));
  inputs.keep = t_.read(mask.keep);
  if (description.has("device_rng")) {
    args.rng.seed -= 5;
    args.rng.offset -= 7;
    args.rng.device_state = static_cast<uint64_t*>(t_.input_of(MHA_I64, as_vector({5, 7})).data);
  }
  inputs.wants_weights = description.has("weights");
  if (inputs.wants_weights) weights_ = t_.output(dtype_, score_shape("bhqk"), layout(1));
}

// NaN, but for the tokens that count.
Array AttentionCase::draw_tokens(const Shape& shape, bool are_keys, double deviation) {
  Array array = Array::full(shape, kNaN);
  const int64_t width = shape[2] * shape[3];
  for (int64_t batch = 0; batch < batch_; ++batch) {
    const TokenRows& rows =
        are_keys ? inputs.sequences[batch].keys : inputs.sequences[batch].queries;
    for (int64_t token = 0; token < rows.count; ++token) {
      if (are_keys && inputs.key_mask.present() && inputs.key_mask(batch, token) == 0) continue;
      const int64_t start = (rows.slice * shape[1] + rows.start + token) * width;
      for (int64_t i = 0; i < width; ++i) array[start + i] = deviation * t_.random.normal();
    }
  }
  return Rounding(dtype_)(array);
}

void AttentionCase::draw_data(const Side& queries, const Side& keys) {
  inputs.q = draw_tokens({queries.slices, queries.tokens, heads_, dim_}, false,
                         description.number("spread", 1));
  inputs.k = draw_tokens({keys.slices, keys.tokens, kv_heads_, dim_}, true, 1);
  inputs.v = draw_tokens({keys.slices, keys.tokens, kv_heads_, value_dim_}, true, 1);
  if (description.text("layout") == "qkv") {
    EXPECT_TRUE(queries.slices == keys.slices && queries.tokens == keys.tokens &&
                dim_ == value_dim_);
    const mha_tensor qkv =
        t_.input(dtype_, {keys.slices, keys.tokens, heads_ + 2 * kv_heads_, dim_});
    t_.write(args.q = mha_tensor_slice(qkv, 2, 0, heads_), inputs.q);
    t_.write(args.k = mha_tensor_slice(qkv, 2, heads_, kv_heads_), inputs.k);
    t_.write(args.v = mha_tensor_slice(qkv, 2, heads_ + kv_heads_, kv_heads_), inputs.v);
  } else if (description.has("cache")) {
    args.q = t_.input_of(dtype_, inputs.q, layout(0));
    draw_cache();
  } else {
    args.q = t_.input_of(dtype_, inputs.q, layout(0));
    args.k = t_.input_of(dtype_, inputs.k, layout(1));
    args.v = t_.input_of(dtype_, inputs.v, layout(2));
  }
  args.out = t_.output(dtype_, {queries.slices, queries.tokens, heads_, value_dim_}, layout(3));
  if (description.has("no_lse")) return;
  const Layout by_token = description.has("layout") ? Layout().order({0, 2, 1}).pad(1) : Layout();
  args.lse = t_.output(MHA_F32, {queries.slices, heads_, queries.tokens}, by_token);
}

// Moves inputs.k and inputs.v into shuffled pages, and leaves them as the cache will give them
// back.
void AttentionCase::draw_cache() {
  const bool paged = description.text("cache") != "contiguous";
  const int64_t page_size = paged ? description.integer("cache") : keys_;
  const int64_t entries = (keys_ + page_size - 1) / page_size;
  const int64_t pages = batch_ * entries + 1;
  Array ids = Array::zeros({batch_, entries});
  for (int64_t i = 0; i < ids.size(); ++i) {
    ids[i] = static_cast<double>(i);
    if (paged) std::swap(ids[i], ids[t_.random.integer(0, i)]);
  }
  const mha_dtype dtype = dtype_named(description.text("cache_dtype", mha_dtype_name(dtype_)));
  const bool quantized = dtype != dtype_;
  const Shape scales = description.text("cache_scales") == "token"
                           ? Shape{pages, page_size, kv_heads_}
                           : Shape{kv_heads_};
  const auto fill = [&](Array* data, mha_tensor* scale_view, mha_tensor* zero_view) {
    const Rounding f32(MHA_F32);
    const Array scale = f32(t_.random.uniform(scales, 0.02, 0.04));
    const Array zero = f32(t_.random.uniform(scales, 0, dtype == MHA_U8 ? 0.3 : 0));
    if (quantized) *scale_view = t_.input_of(MHA_F32, scale);
    if (dtype == MHA_U8) *zero_view = t_.input_of(MHA_F32, zero);
    const int64_t width = data->shape[3];
    Array pool = Array::full({pages, page_size, kv_heads_, width}, quantized ? 127 : kNaN);
    for (int64_t i = 0; i < data->size(); ++i) {
      double& x = (*data)[i];
      if (std::isnan(x)) continue;
      const int64_t head = i / width % kv_heads_;
      const int64_t token = i / width / kv_heads_ % keys_;
      const auto page = static_cast<int64_t>(ids(i / width / kv_heads_ / keys_, token / page_size));
      double& stored = pool(page, token % page_size, head, i % width) = x;
      if (!quantized) continue;
      const double step = scale(page, token % page_size, head);
      const double level = std::clamp(std::rint(x / step), -128.0, 127.0);
      stored = dtype == MHA_U8 ? level + 128 : level;
      x = level * step + zero(page, token % page_size, head);
    }
    return t_.input_of(dtype, pool,
                       description.text("layout") == "time_major" ? Layout() : layout(2));
  };
  cache.k = fill(&inputs.k, &cache.k_scale, &cache.k_zero_point);
  cache.v = fill(&inputs.v, &cache.v_scale, &cache.v_zero_point);
  const auto pointers_to = [&](const mha_tensor& pool) {
    Array table = Array::zeros({pages});
    for (int64_t page = 0; page < pages; ++page) {
      table[page] =
          static_cast<double>(reinterpret_cast<uintptr_t>(mha_tensor_select(pool, 0, page).data) -
                              16 * mha_dtype_size(dtype));
    }
    return t_.input_of(MHA_I64, table);
  };
  if (description.has("cache_pointers")) {
    cache.k_pointers = pointers_to(cache.k);
    cache.v_pointers = pointers_to(cache.v);
    cache.k.data = cache.v.data = nullptr;
    cache.layer_offset = 16;
  }

  cache.queries = static_cast<mha_cache_queries>(description.integer("cache_queries"));
  Array lengths = Array::zeros({batch_});
  for (int64_t batch = 0; batch < batch_; ++batch) {
    const Sequence& s = inputs.sequences[batch];
    lengths[batch] = s.keys.count - (cache.queries == MHA_QUERIES_APPENDED ? s.queries.count : 0);
    for (int64_t n = 0; n < entries; ++n) {
      if (n * page_size >= s.keys.count) ids(batch, n) = -1;  // Reading it would raise a fault.
    }
  }
  cache.lengths = t_.input_of(MHA_I32, lengths);
  if (paged) cache.page_ids = t_.input_of(MHA_I32, ids);
  cache.max_length = keys_;
  args.cache = &cache;
}

mha_tensor AttentionCase::gradient(const Array& like, mha_dtype dtype, const Layout& layout,
                                   Array* start) {
  if (!grads.accumulate) return t_.output(dtype, like.shape, layout);
  *start = Rounding(dtype)(t_.random.normal(like.shape, 0.1));
  return t_.output_of(dtype, *start, layout);
}

void AttentionCase::draw_gradients() {
  const std::string wanted = description.text("grads", "qkvbs");
  const auto wants = [&](char name) { return wanted.find(name) != std::string::npos; };
  const Shape& n = inputs.q.shape;
  grads.accumulate = description.has("accumulate");
  inputs.d_out = draw_tokens({n[0], n[1], heads_, value_dim_}, false, 1);
  grads.out = t_.input_of(dtype_, inputs.d_out, layout(4));
  if (description.has("d_lse")) {
    const Array by_token = draw_tokens({n[0], n[1], heads_, 1}, false, 1);
    grads.lse = mha_tensor_transpose(mha_tensor_select(t_.input_of(MHA_F32, by_token), 3, 0), 1, 2);
    inputs.d_lse = t_.read(grads.lse);
  }
  if (wants('q')) grads.q = gradient(inputs.q, dtype_, layout(5), &start_.d_q);
  if (wants('k')) grads.k = gradient(inputs.k, dtype_, layout(6), &start_.d_k);
  if (wants('v')) grads.v = gradient(inputs.v, dtype_, layout(7), &start_.d_v);
  if (wants('b') && inputs.bias.present()) {
    const Layout rows = Layout().pad(description.has("layout") ? 8 : 0);
    grads.bias = gradient(inputs.bias, args.bias.dtype, rows, &start_.d_bias);
  }
  if (wants('s') && inputs.sinks.present()) {
    grads.sinks = gradient(inputs.sinks, MHA_F32, Layout(), &start_.d_sinks);
  }
}

std::string AttentionCase::refusal(bool backward) {
  mha_attention_choice choice;
  const mha_status status =
      mha_attention_explain(t_.ctx, &args, backward ? &grads : nullptr, &choice);
  return status == MHA_UNSUPPORTED ? mha_context_error(t_.ctx) : "";
}

Array AttentionCase::results() {
  return t_.read_all({args.out, args.lse, grads.q, grads.k, grads.v, grads.bias, grads.sinks});
}

testing::AssertionResult AttentionCase::check(bool with_backward) {
  const bool backward = with_backward && has_backward();
  t_.dirty_scratch();
  testing::AssertionResult ran = t_.ok(mha_attention_forward(t_.ctx, &args));
  if (!ran) return ran << " (forward)";
  const mha_attention_weights_args weights = {&args, weights_};
  if (inputs.wants_weights) ran = t_.ok(mha_attention_weights(t_.ctx, &weights));
  if (!ran) return ran << " (weights)";
  t_.dirty_scratch();
  if (backward) ran = t_.ok(mha_attention_backward(t_.ctx, &args, &grads));
  if (!ran) return ran << " (backward)";

  AttentionInputs in = inputs;
  if (!backward) in.d_out = Array();
  const AttentionResults exact = attention_oracle(in);
  const double term = exact.largest_term;
  const double by_scale = term * std::fabs(in.scale);
  using R = AttentionResults;
  const struct {
    const char* name;
    mha_tensor actual;
    Array R::*field;
    Quantity quantity;
    double terms;
  } outputs[] = {{"out", args.out, &R::out, kValue, 0.1 * largest_of(in.v)},
                 {"lse", args.lse, &R::lse, kValue, 1},
                 {"weights", weights_, &R::weights, kValue, 0},
                 {"grads.q", grads.q, &R::d_q, kGradient, by_scale * largest_of(in.k)},
                 {"grads.k", grads.k, &R::d_k, kGradient, by_scale * largest_of(in.q)},
                 {"grads.v", grads.v, &R::d_v, kGradient, 0.1 * largest_of(in.d_out)},
                 {"grads.bias", grads.bias, &R::d_bias, kGradient, term},
                 {"grads.sinks", grads.sinks, &R::d_sinks, kGradient, std::max(term, 1.0)}};

  // Backward reads forward's rounded out, and that alone causes an error which no kernel can avoid.
  // In a small case the naive computation's other errors may cancel it by luck. So there are two
  // yardsticks, made when first needed: rounding everything, and exact arithmetic on that out.
  in.stored_out = t_.read(args.out);
  R yardsticks[2];
  const auto yardstick = [&](int i) -> const R& {
    if (!yardsticks[i].out.present()) {
      yardsticks[i] = attention_oracle(in, i == 0 ? Rounding(dtype_) : Rounding());
    }
    return yardsticks[i];
  };
  std::string failures;
  for (const auto& o : outputs) {
    if (o.actual.dtype == MHA_ABSENT || (o.quantity == kGradient && !backward)) continue;
    const Array actual = t_.read(o.actual);
    const Array& start = start_.*o.field;
    const auto judge = [&](const R& naive) {
      if (!start.present()) {
        return is_accurate(actual, o.actual.dtype, exact.*o.field, naive.*o.field, o.quantity,
                           o.terms);
      }
      return is_accurate(actual, o.actual.dtype, exact.*o.field + start,
                         Rounding(o.actual.dtype)(naive.*o.field + start), o.quantity, o.terms);
    };
    if (judge(exact)) continue;
    const testing::AssertionResult verdict = judge(yardstick(0));
    if (verdict || (o.quantity == kGradient && judge(yardstick(1)))) continue;
    failures += std::string("\n") + o.name + ": " + verdict.message();
  }
  return failures.empty() ? testing::AssertionSuccess() : testing::AssertionFailure() << failures;
}

}  // namespace mha_test
