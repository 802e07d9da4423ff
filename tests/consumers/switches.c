// Runs a CUDA library that was built with the switches that leave kernels out, and compares its
// results with the CPU's. Compile this with the same switches. Prints "ok" if all is as documented.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "mha/cache.h"
#include "mha/collective.h"
#include "mha/layers/attention.h"
#include "mha/layers/softmax.h"
#include "mha/scratch.h"

#if defined(MHA_WITHOUT_F16) == defined(MHA_WITHOUT_BF16) || MHA_MAX_TUNED_HEAD_SIZE < 64
#error "leave out one 16-bit dtype, and set MHA_MAX_TUNED_HEAD_SIZE to 64 or more"
#elif defined(MHA_WITHOUT_F16)
enum { kLeftOut = MHA_F16, kKept = MHA_BF16 };
#else
enum { kLeftOut = MHA_BF16, kKept = MHA_F16 };
#endif

enum { kKeys = 24, kFewQueries = 3, kLargest = kKeys * 256, kOutputs = 4 };

typedef struct {
  mha_dtype dtype;
  int64_t dim;
  bool is_softmax;  // in place of attention
  mha_dtype cache;  // if given, a few queries read a cache of this dtype, and there is no backward
  mha_attention_family family;
  float softcap, dropout;
} test_case;

// What one device made of a case. Elements that it did not write are NaN.
typedef struct {
  mha_status status;
  mha_attention_family family;
  mha_tensor outputs[kOutputs];
  float values[kOutputs][kLargest];
} outcome;

// Whole numbers from -2 to 2, which every dtype holds exactly.
static mha_status input(mha_context* ctx, mha_tensor like, uint32_t seed, mha_tensor* t) {
  static float values[kLargest];
  static float converted[kLargest];
  const int64_t count = mha_tensor_count(like);
  for (int64_t i = 0; i < count; ++i) {
    seed = seed * 1664525U + 1013904223U;
    values[i] = (float)((seed >> 16) % 5) - 2;
    ((int8_t*)converted)[i] = (int8_t)values[i];
  }
  if (like.dtype != MHA_I8) mha_collective_convert(converted, like.dtype, values, MHA_F32, count);
  *t = like;
  MHA_TRY(mha_scratch_take_tensor(ctx, t));
  return mha_context_upload(ctx, t->data, converted, mha_tensor_bytes(*t));
}

static mha_status output(mha_context* ctx, mha_tensor like, mha_tensor* t) {
  *t = like;
  MHA_TRY(mha_scratch_take_tensor(ctx, t));
  return mha_context_fill(ctx, t->data, 0xFF, mha_tensor_bytes(*t));
}

static mha_status length(mha_context* ctx, int32_t value, mha_tensor* t) {
  MHA_TRY(output(ctx, mha_tensor_1d(NULL, MHA_I32, 1), t));
  return mha_context_upload(ctx, t->data, &value, sizeof value);
}

static mha_tensor tokens(mha_dtype dtype, int64_t count, int64_t dim) {
  return mha_tensor_4d(NULL, dtype, 1, count, 1, dim);
}

static mha_status softmax(mha_context* ctx, const test_case* c, outcome* o) {
  mha_softmax_args args = {0};
  MHA_TRY(input(ctx, tokens(c->dtype, kKeys, c->dim), 1, &args.x));
  MHA_TRY(output(ctx, args.x, &o->outputs[0]));
  args.out = o->outputs[0];
  return mha_softmax_forward(ctx, &args);
}

static mha_status backward(mha_context* ctx, const mha_attention_args* args, outcome* o) {
  for (int i = 1; i < kOutputs; ++i) MHA_TRY(output(ctx, args->q, &o->outputs[i]));
  mha_attention_grads grads = {.q = o->outputs[1], .k = o->outputs[2], .v = o->outputs[3]};
  MHA_TRY(input(ctx, args->q, 4, &grads.out));
  return mha_attention_backward(ctx, args, &grads);
}

// The last query is padding, which is cleared before any family runs.
static mha_status attention(mha_context* ctx, const test_case* c, outcome* o) {
  const bool cached = c->cache != MHA_ABSENT;
  const int32_t queries = cached ? kFewQueries : kKeys;
  mha_attention_args args = {.softcap = c->softcap, .dropout = c->dropout};
  mha_kv_cache cache = {0};
  if (cached) args.cache = &cache;
  if (mha_context_device(ctx) == MHA_DEVICE_CUDA) args.family = c->family;
  const mha_tensor keys = tokens(cached ? c->cache : c->dtype, kKeys, c->dim);
  MHA_TRY(input(ctx, tokens(c->dtype, queries, c->dim), 1, &args.q));
  MHA_TRY(input(ctx, keys, 2, cached ? &cache.k : &args.k));
  MHA_TRY(input(ctx, keys, 3, cached ? &cache.v : &args.v));
  MHA_TRY(length(ctx, queries - 1, &args.query_lengths));
  MHA_TRY(length(ctx, kKeys, &cache.lengths));
  MHA_TRY(output(ctx, mha_tensor_3d(NULL, MHA_F32, 1, 1, queries), &args.lse));
  MHA_TRY(output(ctx, args.q, &o->outputs[0]));
  args.out = o->outputs[0];

  mha_attention_choice choice;
  MHA_TRY(mha_attention_forward(ctx, &args));
  MHA_TRY(mha_attention_explain(ctx, &args, NULL, &choice));
  o->family = choice.family;
  return cached ? MHA_OK : backward(ctx, &args, o);
}

static mha_status run(mha_context* ctx, const test_case* c, outcome* o) {
  static float raw[kLargest];
  memset(o, 0, sizeof *o);
  o->status = (c->is_softmax ? softmax : attention)(ctx, c, o);
  for (int i = 0; i < kOutputs; ++i) {
    const mha_tensor t = o->outputs[i];
    MHA_TRY(mha_context_download(ctx, raw, t.data, mha_tensor_bytes(t)));
    mha_collective_convert(o->values[i], MHA_F32, raw, t.dtype, mha_tensor_count(t));
  }
  mha_scratch_release(ctx, 0);
  return mha_context_synchronize(ctx);
}

static bool is_untouched(const outcome* o) {
  bool untouched = true;
  for (int64_t i = 0; i < mha_tensor_count(o->outputs[0]); ++i) {
    untouched = untouched && isnan(o->values[0][i]);
  }
  return untouched;
}

// To within a few roundings of each output's largest element.
static bool agree(const outcome* a, const outcome* b, mha_dtype dtype) {
  const float tolerance = dtype == MHA_F32 ? 2e-5F : dtype == MHA_F16 ? 3e-3F : 2e-2F;
  for (int i = 0; i < kOutputs; ++i) {
    float largest = 0;
    for (int j = 0; j < kLargest; ++j) largest = fmaxf(largest, fabsf(b->values[i][j]));
    for (int j = 0; j < kLargest; ++j) {
      if (!(fabsf(a->values[i][j] - b->values[i][j]) <= tolerance * largest)) return false;
    }
  }
  return true;
}

static bool is_tuned(const test_case* c) {
  return c->dtype != MHA_F32 && c->dim <= MHA_MAX_TUNED_HEAD_SIZE;
}

static bool took_its_family(const test_case* c, mha_attention_family family) {
  if (c->cache != MHA_ABSENT) return family == MHA_ATTENTION_DECODE;
  if (!is_tuned(c)) return family == MHA_ATTENTION_GENERIC;
  return family == MHA_ATTENTION_HOPPER || family == MHA_ATTENTION_PORTABLE;
}

// What the message must say; NULL if the case must run.
static const char* refusal_of(const test_case* c) {
  if (c->dtype == kLeftOut) return "this build leaves out";
  return c->family != MHA_ATTENTION_AUTO && !is_tuned(c) ? "above the widest tuned head" : NULL;
}

// NULL if all is well.
static const char* fault_in(mha_context* gpu, mha_context* cpu, const test_case* c) {
  static outcome found;
  static outcome expected;
  if (run(cpu, c, &expected) != MHA_OK || expected.status != MHA_OK) return mha_context_error(cpu);
  if (run(gpu, c, &found) != MHA_OK) return mha_context_error(gpu);
  const char* refusal = refusal_of(c);
  if (refusal != NULL) {
    if (found.status != MHA_UNSUPPORTED) return "it was not refused as unsupported";
    if (strstr(mha_context_error(gpu), refusal) == NULL) return mha_context_error(gpu);
    return is_untouched(&found) ? NULL : "it was refused, but wrote";
  }
  if (found.status != MHA_OK) return mha_context_error(gpu);
  if (!c->is_softmax && !took_its_family(c, found.family)) return "it took the wrong family";
  return agree(&found, &expected, c->dtype) ? NULL : "its results differ from the CPU's";
}

// Every variant that has kernels of its own. Returns the number of failures.
static int check_variants(mha_context* gpu, mha_context* cpu, mha_dtype dtype, int64_t dim) {
  const test_case variants[] = {{.is_softmax = true},
                                {.family = MHA_ATTENTION_AUTO},
                                {.dropout = 0.25F},
                                {.softcap = 3},
                                {.family = MHA_ATTENTION_PORTABLE},
                                {.family = MHA_ATTENTION_PORTABLE, .softcap = 3},
                                {.cache = dtype},
                                {.cache = dtype, .softcap = 3},
                                {.cache = MHA_I8},
                                {.cache = MHA_I8, .softcap = 3}};
  int failures = 0;
  for (size_t i = 0; i < sizeof variants / sizeof variants[0]; ++i) {
    test_case c = variants[i];
    c.dtype = dtype;
    c.dim = dim;
    if (dtype == MHA_F32 && c.family != MHA_ATTENTION_AUTO) continue;
    const char* fault = fault_in(gpu, cpu, &c);
    if (fault == NULL) continue;
    printf("%s, dim %d, variant %zu: %s\n", mha_dtype_name(dtype), (int)dim, i, fault);
    ++failures;
  }
  return failures;
}

int main(void) {
  const mha_context_options options = {.device = MHA_DEVICE_CUDA};
  mha_context* gpu = NULL;
  mha_context* cpu = NULL;
  if (mha_context_create(&options, &gpu) != MHA_OK || mha_context_create(NULL, &cpu) != MHA_OK) {
    puts(mha_context_error(NULL));
    return 1;
  }
  int failures = check_variants(gpu, cpu, kLeftOut, 64) + check_variants(gpu, cpu, MHA_F32, 64);
  const int64_t dims[] = {32, 64, 80, 128, 160, 256};
  for (size_t i = 0; i < sizeof dims / sizeof dims[0]; ++i) {
    failures += check_variants(gpu, cpu, kKept, dims[i]);
  }
  if (failures == 0) puts("ok");
  mha_context_destroy(gpu);
  mha_context_destroy(cpu);
  return failures > 0;
}
