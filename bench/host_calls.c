// usage: host_calls cpu|cuda CALLS ROUNDS JOB...
//
// Prints a line for each round, with the microseconds that one call of each job cost the host.
// bench/host.py builds and runs it.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "mha/layers/attention.h"
#include "mha/layers/dropout.h"

enum { kHeads = 2, kDim = 64, kLength = 128, kTensors = 9, kTensorBytes = 1 << 20 };

typedef struct {
  mha_context* ctx;
  char* memory;
  int64_t calls;
} bench;

static void* slot(const bench* b, int64_t index) { return b->memory + index * kTensorBytes; }

static mha_status attend(const bench* b, int64_t queries, int64_t keys, bool backward) {
  const mha_attention_args args = {
      .q = mha_tensor_4d(slot(b, 0), MHA_BF16, 1, queries, kHeads, kDim),
      .k = mha_tensor_4d(slot(b, 1), MHA_BF16, 1, keys, kHeads, kDim),
      .v = mha_tensor_4d(slot(b, 2), MHA_BF16, 1, keys, kHeads, kDim),
      .out = mha_tensor_4d(slot(b, 3), MHA_BF16, 1, queries, kHeads, kDim),
      .lse = mha_tensor_3d(slot(b, 4), MHA_F32, 1, kHeads, queries),
      .causal = true};
  if (!backward) return mha_attention_forward(b->ctx, &args);
  mha_attention_grads grads = {.out = args.out, .q = args.q, .k = args.k, .v = args.v};
  grads.out.data = slot(b, 5);
  grads.q.data = slot(b, 6);
  grads.k.data = slot(b, 7);
  grads.v.data = slot(b, 8);
  return mha_attention_backward(b->ctx, &args, &grads);
}

// A job names a pass and a contender. A bare launch is the least that a call can cost: one kernel
// with a few bytes of arguments, and nothing to check.
static mha_status run_job(const bench* b, const char* job, int64_t round) {
  const bool bare = strstr(job, "bare launch") != NULL;
  const bool backward = strstr(job, "backward") != NULL;
  const int64_t step = strstr(job, "new shapes") != NULL;
  const int64_t keys = kLength + step * round % 1024;
  for (int64_t i = 0; i < b->calls; ++i) {
    MHA_TRY(bare ? mha_dropout_advance_rng(b->ctx, slot(b, 8), 1)
                 : attend(b, kLength + step * i % 1024, keys, backward));
  }
  return MHA_OK;
}

static double microseconds_since(struct timespec start) {
  struct timespec now;
  (void)timespec_get(&now, TIME_UTC);
  return 1e6 * (double)(now.tv_sec - start.tv_sec) + 1e-3 * (double)(now.tv_nsec - start.tv_nsec);
}

static mha_status run_rounds(bench* b, int64_t rounds, char** jobs) {
  const size_t bytes = (size_t)kTensors * kTensorBytes;
  MHA_TRY(mha_context_allocate(b->ctx, bytes, (void**)&b->memory));
  MHA_TRY(mha_context_fill(b->ctx, b->memory, 0x3C, bytes));
  for (int64_t round = 0; round < rounds; ++round) {
    for (char** job = jobs; *job != NULL; ++job) {
      struct timespec start;
      (void)timespec_get(&start, TIME_UTC);
      MHA_TRY(run_job(b, *job, round));
      printf("%f ", microseconds_since(start) / (double)b->calls);
      MHA_TRY(mha_context_synchronize(b->ctx));
    }
    puts("");
  }
  return MHA_OK;
}

int main(int argc, char** argv) {
  if (argc < 5) {
    (void)fputs("usage: host_calls cpu|cuda CALLS ROUNDS JOB...\n", stderr);
    return 2;
  }
  const mha_context_options options = {.device = strcmp(argv[1], "cuda") == 0 ? MHA_DEVICE_CUDA
                                                                              : MHA_DEVICE_CPU};
  bench b = {.calls = strtol(argv[2], NULL, 10)};
  mha_status status = mha_context_create(&options, &b.ctx);
  if (status == MHA_OK) status = run_rounds(&b, strtol(argv[3], NULL, 10), argv + 4);
  if (status != MHA_OK) (void)fprintf(stderr, "%s\n", mha_context_error(b.ctx));
  mha_context_free(b.ctx, b.memory);
  mha_context_destroy(b.ctx);
  return status != MHA_OK;
}
