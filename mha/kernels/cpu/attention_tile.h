// What the CPU's attention kernels share: a tile of scores, some queries of one head by some keys.
// Matrix products go to the one GEMM routine. Between them the kernels work along each row, a
// chunk of keys at a time, in loops that compilers vectorise.
#ifndef MHA_KERNELS_CPU_ATTENTION_TILE_H_
#define MHA_KERNELS_CPU_ATTENTION_TILE_H_

#include "mha/kernels/attention_support.h"
#include "mha/kernels/cpu/chunk.h"
#include "mha/kernels/cpu/gemm.h"

// Multiples of the GEMM's 6 rows and of dropout's 16 by 128. A tile starts at a multiple of its
// size, and its rows lie a little further apart than they are long, which spreads them in the
// cache.
enum { MHA_TILE_QUERIES = 192, MHA_TILE_KEYS = 256, MHA_TILE_STRIDE = MHA_TILE_KEYS + 16 };

// A loop of one vector's length. Left to itself, GCC at -O3 unrolls it first and then fails to
// vectorise it.
#if defined(__GNUC__) && !defined(__clang__)
#define MHA_ONE_VECTOR(j, lanes) _Pragma("GCC unroll 1") for (int j = 0; j < lanes; ++j)
#else
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is declared here
#define MHA_ONE_VECTOR(j, lanes) for (int j = 0; j < lanes; ++j)
#endif

typedef struct {
  const mha_attention_problem* p;
  mha_sequence s;
  int32_t head, kv_head;
  int32_t first_query, queries;
  mha_score_row rows[MHA_TILE_QUERIES];
  mha_interval reach;  // the keys that any of these queries may see

  int32_t first_key;  // that of column 0
  mha_interval keys;  // the part of `reach` that the tile holds
  mha_matrix k, v;    // their rows

  // For dropout: the keep bits of 16 queries, by pair of queries and by column.
  mha_random_key random;
  uint32_t keep[4][MHA_TILE_KEYS];

  // One thread's scratch.
  float* scores;
  float* own;  // what the kernel asked for
  float* staged_k;
  float* staged_v;
  void* gemm_workspace;
} mha_cpu_tile;

// Calls run(tile, job, task) for each task, on as many threads as pay.
typedef void (*mha_tile_task)(mha_cpu_tile* tile, const void* job, int64_t task);
mha_status mha_cpu_run_tiles(mha_context* ctx, const mha_attention_problem* p, int64_t tasks,
                             int64_t own_floats, mha_tile_task run, const void* job);

// The queries of one tile: at most MHA_TILE_QUERIES, and a divisor of it.
int32_t mha_cpu_tile_height(const mha_attention_problem* p, const mha_sequence* s);
// Moves to the queries from `first` on, of tile->s, and to before their first keys.
void mha_cpu_tile_start(mha_cpu_tile* tile, int32_t head, int32_t first);
// Moves to the next keys and fills `scores` with scale * dot(q, k); false if there are none.
bool mha_cpu_tile_next(mha_cpu_tile* tile);
// Makes `keep` serve row i. Rows are taken in order.
void mha_cpu_tile_draw(mha_cpu_tile* tile, int32_t i);

// The tile's rows of q, out or a gradient of theirs.
mha_matrix mha_cpu_tile_queries(const mha_cpu_tile* tile, const mha_token_view* view);
// The columns that hold tile->keys, in an array laid out like `scores`.
mha_matrix mha_cpu_tile_columns(const mha_cpu_tile* tile, const float* array);
// out[m, n] = alpha * a[m, k] * b[k, n] + beta * out
void mha_cpu_tile_multiply(const mha_cpu_tile* tile, int64_t m, int64_t n, int64_t k, float alpha,
                           mha_matrix a, mha_matrix b, float beta, mha_matrix out);

// Writes factor * row to one head of one token.
void mha_cpu_store_row(const mha_attention_problem* p, const mha_token_view* view, int64_t start,
                       const float* row, int32_t dim, float factor);
// dot(out, d_out) - d_lse: what the gradients of a query's scores have in common.
float mha_cpu_delta(const mha_attention_problem* p, const mha_attention_gradients* grads,
                    const mha_sequence* s, int32_t head, int32_t query);

// The chunks, as columns, that hold the keys of an interval which lie in the tile.
static inline mha_interval mha_cpu_tile_chunks(const mha_cpu_tile* t, mha_interval keys) {
  const int32_t begin = mha_max32(keys.begin, t->keys.begin);
  const int32_t end = mha_min32(keys.end, t->keys.end);
  if (end <= begin) return (mha_interval){0, 0};
  return (mha_interval){(begin - t->first_key) / MHA_CHUNK * MHA_CHUNK,
                        (int32_t)mha_round_up(end - t->first_key, MHA_CHUNK)};
}

// Zeroes the chunks of a row that the tile uses, but for those of `used`.
static inline void mha_cpu_tile_zero_beside(const mha_cpu_tile* t, mha_interval used, float* row) {
  const mha_interval all = mha_cpu_tile_chunks(t, t->keys);
  for (int32_t c = all.begin; c < all.end; c += MHA_CHUNK) {
    if (c < used.begin || c >= used.end) mha_chunk_fill(row + c, 0);
  }
}

// The steps of mha_score after the scale, over the chunk of row i that starts at `column`. With a
// soft cap, `slopes` gets its derivative.
void mha_cpu_tile_general_scores(const mha_cpu_tile* tile, int32_t i, int32_t column,
                                 float* restrict scores, float* restrict slopes);

static inline void mha_cpu_tile_score(const mha_cpu_tile* t, int32_t i, int32_t column,
                                      float* restrict scores, float* restrict slopes) {
  if (t->s.has_holes || mha_has_general_scores(t->p)) {
    mha_cpu_tile_general_scores(t, i, column, scores, slopes);
  }
  const int32_t begin = t->rows[i].keys.begin - (t->first_key + column);
  const int32_t end = t->rows[i].keys.end - (t->first_key + column);
  if (begin <= 0 && end >= MHA_CHUNK) return;
  MHA_EACH_LANE (j) scores[j] = mha_choose((j >= begin) & (j < end), scores[j], -INFINITY);
}

// Multiplies the kept lanes of that chunk by `factor`, and zeroes the others.
static inline void mha_cpu_tile_drop(const mha_cpu_tile* t, int32_t i, int32_t column, float factor,
                                     float* restrict chunk) {
  const uint32_t* keep = t->keep[i % 8 / 2] + column;
  const uint32_t bit = 1U << mha_score_bit((uint32_t)i, 0);
  MHA_EACH_LANE (j) chunk[j] = mha_choose((keep[j] & bit) != 0, chunk[j] * factor, 0);
}

// Turns a chunk of scores into the weights before dropout.
static inline void mha_cpu_weigh(float* chunk, float lse) {
  const float base = lse == -INFINITY ? 0 : lse;
  MHA_EACH_LANE (j) chunk[j] = mha_lane_exp(chunk[j] - base);
}

#endif  // MHA_KERNELS_CPU_ATTENTION_TILE_H_
