// The seam of the rotary embedding, and its arithmetic, which both devices share.
#ifndef MHA_KERNELS_ROTARY_H_
#define MHA_KERNELS_ROTARY_H_

#include <math.h>

#include "mha/kernels/element.h"
#include "mha/kernels/tokens.h"

#ifdef __cplusplus
extern "C" {
#endif

// q or k. Backward is the same work with the opposite angle, from one gradient to the other.
typedef struct {
  mha_tensor from, to;
  int32_t heads;  // 0 if it is absent
} mha_rotary_part;

typedef struct {
  mha_dtype dtype;
  mha_token_rows rows;
  mha_rotary_part q, k;
  int32_t dim, width;
  bool halves, backward, accumulate;
  double log2_base, turns_per_radian;  // the second includes the linear factor
  const float *bases, *frequencies;
  int64_t base_stride, frequency_stride;
  float magnitude;
  int64_t logn_length;
  mha_integers starts;
  mha_tensor positions;  // [outer, token], or NULL data
  int32_t* fault;
} mha_rotary_problem;

typedef mha_status mha_rotary_kernel(mha_context* ctx, const mha_rotary_problem* p);
mha_rotary_kernel mha_rotary_cpu, mha_rotary_cuda;

// What happens to one pair of every head of a row. Elements beyond the width are paired up too, and
// do not turn; the last pair of an odd head has first == second.
typedef struct {
  mha_token_place place;
  int32_t first, second;
  bool turns;
  float cosine, sine, q_scale;
} mha_rotary_pair;

MHA_INLINE int32_t mha_rotary_pairs(const mha_rotary_problem* p) { return (p->dim + 1) / 2; }

MHA_INLINE int64_t mha_rotary_position(const mha_rotary_problem* p, mha_token_place place) {
  if (p->positions.data != NULL) {
    return ((const int32_t*)p->positions.data)[mha_head_index(&p->positions, place, 0)];
  }
  return (int64_t)place.index + (p->starts.data ? mha_integer_at(p->starts, place.sequence) : 0);
}

MHA_INLINE double mha_rotary_frequency(const mha_rotary_problem* p, int32_t sequence, int32_t i) {
  if (p->frequencies != NULL) return p->frequencies[i * p->frequency_stride];
  const double log2_base =
      p->bases != NULL ? log2((double)p->bases[sequence * p->base_stride]) : p->log2_base;
  return exp2(log2_base * (-2.0 * i / p->width));
}

// Whole turns go in double precision, which leaves float an angle within half a turn.
MHA_INLINE void mha_sincos_of_turns(double turns, float* sine, float* cosine) {
  const double half_turns = 2.0 * (turns - rint(turns));
#ifdef __CUDA_ARCH__
  sincospif((float)half_turns, sine, cosine);  // fast math leaves this one alone
#else
  *sine = (float)sin(half_turns * 3.14159265358979323846);
  *cosine = (float)cos(half_turns * 3.14159265358979323846);
#endif
}

MHA_INLINE mha_rotary_pair mha_rotary_pair_of(const mha_rotary_problem* p, mha_token_place place,
                                              int32_t i) {
  mha_rotary_pair pair = {place, 2 * i, mha_min32(2 * i + 1, p->dim - 1), false, 1.0F, 0.0F, 1.0F};
  if (place.sequence < 0) return pair;
  const int64_t position = mha_rotary_position(p, place);
  if (p->logn_length > 0 && position >= p->logn_length) {
    pair.q_scale = (float)(log2((double)position + 1.0) / log2((double)p->logn_length));
  }
  if (2 * i >= p->width) return pair;
  pair.turns = true;
  if (p->halves) {
    pair.first = i;
    pair.second = i + p->width / 2;
  }
  const double frequency = mha_rotary_frequency(p, place.sequence, i);
  mha_sincos_of_turns((double)position * frequency * p->turns_per_radian, &pair.sine, &pair.cosine);
  pair.cosine *= p->magnitude;
  pair.sine *= p->backward ? -p->magnitude : p->magnitude;
  return pair;
}

// Turns the pair in heads [begin, end) of one part, four at a time: `to` may be `from`, so the
// compiler cannot overlap the loads of one head with the stores of another by itself. For
// the same reason a GPU kernel passes the dtype as a constant.
MHA_INLINE void mha_rotary_turn(const mha_rotary_problem* p, mha_dtype dtype,
                                const mha_rotary_part* part, const mha_rotary_pair* pair,
                                float scale, int32_t begin, int32_t end) {
  enum { kAtOnce = 4 };
  const mha_tensor* from = &part->from;
  const mha_tensor* to = &part->to;
  for (int32_t head = begin; head < end; head += kAtOnce) {
    float a[kAtOnce], b[kAtOnce];
    MHA_UNROLL
    for (int32_t n = 0; n < kAtOnce; ++n) {
      const int64_t at = mha_head_index(from, pair->place, mha_min32(head + n, end - 1));
      a[n] = mha_load(from->data, dtype, at + pair->first * from->stride[3]) * scale;
      b[n] = mha_load(from->data, dtype, at + pair->second * from->stride[3]) * scale;
    }
    MHA_UNROLL
    for (int32_t n = 0; n < kAtOnce; ++n) {
      if (head + n >= end) break;
      const int64_t at = mha_head_index(to, pair->place, head + n);
      const int64_t first = at + pair->first * to->stride[3];
      const int64_t second = at + pair->second * to->stride[3];
      float x = pair->turns ? a[n] * pair->cosine - b[n] * pair->sine : a[n];
      float y = pair->turns ? b[n] * pair->cosine + a[n] * pair->sine : b[n];
      if (p->accumulate) {
        x += mha_load(to->data, dtype, first);
        y += mha_load(to->data, dtype, second);
      }
      mha_store(to->data, dtype, first, x);
      mha_store(to->data, dtype, second, y);
    }
  }
}

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_ROTARY_H_
