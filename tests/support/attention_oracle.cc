#include "tests/support/attention_oracle.h"

#include <algorithm>
#include <cmath>

namespace mha_test {
namespace {

// Both are unrolled by hand: the tests spend most of their time here.
double dot_product(const double* a, const double* b, int64_t n) {
  double s0 = 0;
  double s1 = 0;
  double s2 = 0;
  double s3 = 0;
  for (; n >= 4; n -= 4, a += 4, b += 4) {
    s0 += a[0] * b[0], s1 += a[1] * b[1], s2 += a[2] * b[2], s3 += a[3] * b[3];
  }
  while (n-- > 0) s0 += a[n] * b[n];
  return s0 + s1 + s2 + s3;
}

void add_multiple(double* to, double factor, const double* x, int64_t n) {
  for (; n >= 4; n -= 4, to += 4, x += 4) {
    to[0] += factor * x[0], to[1] += factor * x[1], to[2] += factor * x[2], to[3] += factor * x[3];
  }
  while (n-- > 0) to[n] += factor * x[n];
}

template <typename A>
auto* row_of(A& array, const TokenRows& rows, int64_t token, int64_t head) {
  const Shape& n = array.shape;
  return array.values.data() + ((rows.slice * n[1] + rows.start + token) * n[2] + head) * n[3];
}

Array zeros_like(const Array& a) { return a.present() ? Array::zeros(a.shape) : Array(); }

// One query of one head.
class Query {
 public:
  Query(const AttentionInputs& in, const Rounding& round, int64_t batch, int64_t head,
        int64_t query)
      : in_(in),
        round_(round),
        s_(in.sequences[batch]),
        b_(batch),
        h_(head),
        i_(query),
        kv_head_(head / (in.q.shape[2] / in.k.shape[2])) {}

  void forward(AttentionResults* results);
  void backward(AttentionResults* results) const;

 private:
  struct Key {
    int64_t j;
    double bias, score, slope, p, keep;
  };

  bool is_visible(int64_t j) const;
  double find_scores();

  const AttentionInputs& in_;
  const Rounding& round_;
  const Sequence& s_;
  const int64_t b_, h_, i_, kv_head_;
  std::vector<Key> keys_;  // the visible ones
  double sink_share_ = 0;
};

bool Query::is_visible(int64_t j) const {
  const int64_t position = i_ + s_.shift;
  return (!in_.causal || j <= position) &&
         (in_.window_left == 0 || j > position - in_.window_left) &&
         (in_.window_right == 0 || j < position + in_.window_right) &&
         (!in_.key_mask.present() || in_.key_mask(b_, j) != 0) &&
         (!in_.key_begin.present() || j >= in_.key_begin(b_, i_)) &&
         (!in_.key_end.present() || j < in_.key_end(b_, i_)) &&
         (!in_.mask.present() || in_.mask(b_, h_, i_, j) != 0) &&
         (!in_.bias.present() || in_.bias(b_, h_, i_, j) != -kInfinity);
}

// Softmax ignores a constant, so a huge bias that all keys share is left out, and returned: it
// would swallow the scores even in float64.
double Query::find_scores() {
  double common = -kInfinity;
  for (int64_t j = 0; j < s_.keys.count; ++j) {
    if (!is_visible(j)) continue;
    const double bias = in_.bias.present() ? in_.bias(b_, h_, i_, j) : 0;
    const double keep = in_.dropout > 0 ? in_.keep(b_, h_, i_, j) / (1 - in_.dropout) : 1;
    keys_.push_back({j, bias, 0, 1, 0, keep});
    common = std::max(common, bias);
  }
  if (std::fabs(common) < 1000 || keys_.empty()) common = 0;
  for (Key& key : keys_) {
    const double product = dot_product(row_of(in_.q, s_.queries, i_, h_),
                                       row_of(in_.k, s_.keys, key.j, kv_head_), in_.q.shape[3]);
    key.score = round_(in_.scale * round_(product));
    if (in_.softcap != 0) {
      const double ratio = round_(std::tanh(key.score / in_.softcap));
      key.score = round_(in_.softcap * ratio);
      key.slope = 1 - ratio * ratio;
    }
    if (in_.alibi_slopes.present()) {
      const double distance = std::fabs(static_cast<double>(i_ + s_.shift - key.j));
      key.score = round_(key.score - in_.alibi_slopes(b_, h_) * distance);
    }
    if (in_.bias.present()) key.score = round_(key.score + (key.bias - common));
  }
  return common;
}

void Query::forward(AttentionResults* results) {
  const double common = find_scores();
  const double sink = in_.sinks.present() ? in_.sinks(0, h_) : -kInfinity;
  double max = sink - common;
  for (const Key& key : keys_) max = std::max(max, key.score);
  if (max == -kInfinity) return;
  double sum = std::exp(sink - common - max);
  for (Key& key : keys_) sum += key.p = std::exp(key.score - max);
  sink_share_ = std::exp(sink - common - max) / sum;
  results->lse(s_.queries.slice, h_, s_.queries.start + i_) =
      (max == sink - common ? sink : common + max) + std::log(sum);

  const int64_t width = in_.v.shape[3];
  double* out = row_of(results->out, s_.queries, i_, h_);
  for (Key& key : keys_) {
    key.p = round_(key.p / sum);
    const double weight = key.keep == 1 ? key.p : round_(key.p * key.keep);
    add_multiple(out, weight, row_of(in_.v, s_.keys, key.j, kv_head_), width);
    if (in_.wants_weights) results->weights(b_, h_, i_, key.j) = weight;
  }
  for (int64_t d = 0; d < width; ++d) out[d] = round_(out[d]);
}

void Query::backward(AttentionResults* results) const {
  const int64_t dim = in_.q.shape[3];
  const int64_t width = in_.v.shape[3];
  const double* d_out = row_of(in_.d_out, s_.queries, i_, h_);
  const Array& out = in_.stored_out.present() ? in_.stored_out : results->out;
  double delta = dot_product(d_out, row_of(out, s_.queries, i_, h_), width);
  if (in_.d_lse.present()) delta -= in_.d_lse(s_.queries.slice, h_, s_.queries.start + i_);
  if (in_.sinks.present()) results->d_sinks(0, h_) -= sink_share_ * delta;

  for (const Key& key : keys_) {
    const double* v = row_of(in_.v, s_.keys, key.j, kv_head_);
    const double d_p = round_(dot_product(d_out, v, width) * key.keep);
    const double d_score = round_(key.p * (d_p - delta));
    const double d_dot = round_(d_score * key.slope * in_.scale);
    const double weight = key.keep == 1 ? key.p : round_(key.p * key.keep);
    add_multiple(row_of(results->d_q, s_.queries, i_, h_), d_dot,
                 row_of(in_.k, s_.keys, key.j, kv_head_), dim);
    add_multiple(row_of(results->d_k, s_.keys, key.j, kv_head_), d_dot,
                 row_of(in_.q, s_.queries, i_, h_), dim);
    add_multiple(row_of(results->d_v, s_.keys, key.j, kv_head_), weight, d_out, width);
    if (in_.bias.present()) results->d_bias(b_, h_, i_, key.j) += d_score;
    results->largest_term =
        std::max(results->largest_term, key.p * std::max(std::fabs(d_p), std::fabs(delta)));
  }
}

}  // namespace

AttentionResults attention_oracle(const AttentionInputs& in, const Rounding& round) {
  const Shape& n = in.q.shape;
  AttentionResults results;
  results.out = Array::zeros({n[0], n[1], n[2], in.v.shape[3]});
  results.lse = Array::full({n[0], n[2], n[1]}, -kInfinity);
  if (in.wants_weights) results.weights = zeros_like(in.keep);
  results.d_q = zeros_like(in.q);
  results.d_k = zeros_like(in.k);
  results.d_v = zeros_like(in.v);
  results.d_bias = zeros_like(in.bias);
  results.d_sinks = zeros_like(in.sinks);
  for (size_t batch = 0; batch < in.sequences.size(); ++batch) {
    for (int64_t head = 0; head < n[2]; ++head) {
      for (int64_t i = 0; i < in.sequences[batch].queries.count; ++i) {
        Query query(in, round, static_cast<int64_t>(batch), head, i);
        query.forward(&results);
        if (in.d_out.present()) query.backward(&results);
      }
    }
  }
  for (Array* gradient : {&results.d_q, &results.d_k, &results.d_v, &results.d_bias}) {
    *gradient = round(*gradient);
  }
  return results;
}

}  // namespace mha_test
