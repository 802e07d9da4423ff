#include "mha/kernels/cpu/attention_tile.h"

#include "mha/kernels/attention_keys.h"
#include "mha/kernels/cpu/threads.h"

enum { kScoresPerThread = 1 << 13 };  // fewer take less time than waking a thread does

// Keys are copied when they lie in pages, or when hidden ones, which may hold NaN, lie among them.
static bool may_stage_keys(const mha_attention_problem* p) {
  return mha_has_cache(p) || p->key_mask.data != NULL;
}

mha_status mha_cpu_run_tiles(mha_context* ctx, const mha_attention_problem* p, int64_t tasks,
                             int64_t own_floats, mha_tile_task run, const void* job) {
  const int64_t scores = mha_size_mul((int64_t)p->batch * p->heads * p->keys.max_length,
                                      p->queries.max_length + INT64_C(8));
  const int64_t threads =
      mha_min(mha_min(omp_get_max_threads(), tasks), scores / kScoresPerThread + 1);
  const int64_t longest = mha_max(mha_max(p->dim, p->value_dim), MHA_TILE_KEYS);
  const int64_t staged = may_stage_keys(p) ? MHA_TILE_KEYS : 0;
  const int64_t own = mha_min(p->queries.max_length, MHA_TILE_QUERIES) * MHA_TILE_STRIDE;
  const int64_t staged_k = own + mha_round_up(own_floats, MHA_CHUNK);
  const int64_t staged_v = staged_k + staged * p->dim;
  const int64_t gemm = staged_v + staged * p->value_dim;
  const int64_t floats =
      gemm + (int64_t)mha_cpu_gemm_workspace_bytes(longest, longest, longest) / 4;

  char* memory = NULL;
  enum { kLine = 64 };
  MHA_TRY(
      mha_scratch_take(ctx, (size_t)(threads * floats) * sizeof(float) + kLine, (void**)&memory));
  if (mha_scratch_is_measuring(ctx) || tasks == 0) return MHA_OK;
  float* const aligned = (float*)(memory + (0 - (uintptr_t)memory) % kLine);

#ifdef _OPENMP
#pragma omp parallel num_threads((int)threads)
#endif
  {
    mha_cpu_tile tile;
    tile.p = p;
    if (mha_has_dropout(p)) tile.random = mha_random_key_of(&p->rng);
    tile.scores = aligned + omp_get_thread_num() * floats;
    tile.own = tile.scores + own;
    tile.staged_k = tile.scores + staged_k;
    tile.staged_v = tile.scores + staged_v;
    tile.gemm_workspace = tile.scores + gemm;
#ifdef _OPENMP
#pragma omp for schedule(dynamic)
#endif
    for (int64_t task = 0; task < tasks; ++task) run(&tile, job, task);
  }
  return MHA_OK;
}

// Tall tiles reuse the packed keys more, but waste more along the edge of a band.
int32_t mha_cpu_tile_height(const mha_attention_problem* p, const mha_sequence* s) {
  if (p->window_left == MHA_NO_WINDOW && p->window_right == MHA_NO_WINDOW) return MHA_TILE_QUERIES;
  const int64_t band = mha_min(s->keys, (int64_t)p->window_left + p->window_right);
  return MHA_TILE_QUERIES / (band > 2048 ? 1 : band > 512 ? 2 : 4);
}

void mha_cpu_tile_start(mha_cpu_tile* tile, int32_t head, int32_t first) {
  const mha_attention_problem* p = tile->p;
  tile->head = head;
  tile->kv_head = head / (p->heads / p->kv_heads);
  tile->first_query = first;
  tile->queries = mha_min32(mha_cpu_tile_height(p, &tile->s), tile->s.queries - first);
  tile->reach = (mha_interval){tile->s.keys, 0};
  for (int32_t i = 0; i < tile->queries; ++i) {
    tile->rows[i] = mha_score_row_of(p, &tile->s, head, first + i);
    const mha_interval keys = tile->rows[i].keys;
    if (keys.end <= keys.begin) continue;
    tile->reach.begin = mha_min32(tile->reach.begin, keys.begin);
    tile->reach.end = mha_max32(tile->reach.end, keys.end);
  }
  tile->keys.end = tile->reach.begin;
}

static mha_matrix rows_of(const mha_attention_problem* p, const mha_token_view* view, int32_t batch,
                          int32_t token, int32_t head) {
  const int64_t bytes = mha_token_index(view, batch, token, head) * (p->dtype == MHA_F32 ? 4 : 2);
  return (mha_matrix){(const char*)view->data + bytes, p->dtype, view->token, view->dim};
}

mha_matrix mha_cpu_tile_queries(const mha_cpu_tile* tile, const mha_token_view* view) {
  return rows_of(tile->p, view, tile->s.batch, tile->s.query_start + tile->first_query, tile->head);
}

mha_matrix mha_cpu_tile_columns(const mha_cpu_tile* tile, const float* array) {
  return (mha_matrix){array + (tile->keys.begin - tile->first_key), MHA_F32, MHA_TILE_STRIDE, 1};
}

static mha_matrix load_keys(const mha_cpu_tile* t, bool is_value) {
  const mha_attention_problem* p = t->p;
  const mha_token_view* view = is_value ? &p->v : &p->k;
  if (!mha_has_cache(p) && !t->s.has_holes) {
    return rows_of(p, view, t->s.batch, t->s.key_start + t->keys.begin, t->kv_head);
  }
  const mha_cache_side* side = is_value ? &p->cache.v : &p->cache.k;
  const bool plain_floats = mha_has_cache(p) ? side->dtype == MHA_F32 && side->dim == 1
                                             : p->dtype == MHA_F32 && view->dim == 1;
  const int32_t dim = is_value ? p->value_dim : p->dim;
  float* const staged = is_value ? t->staged_v : t->staged_k;
  for (int32_t key = t->keys.begin; key < t->keys.end; ++key) {
    float* to = staged + (key - t->keys.begin) * dim;
    mha_kv_row row = {0};
    if (!mha_key_is_padding(p, &t->s, key))
      row = mha_kv_row_of(p, &t->s, is_value, key, t->kv_head);
    if (plain_floats && row.data != NULL) {
      memcpy(to, row.data, (size_t)dim * sizeof(float));
    } else {
      for (int32_t d = 0; d < dim; ++d) to[d] = mha_kv_element(p, is_value, &row, d);
    }
  }
  return (mha_matrix){staged, MHA_F32, dim, 1};
}

void mha_cpu_tile_multiply(const mha_cpu_tile* tile, int64_t m, int64_t n, int64_t k, float alpha,
                           mha_matrix a, mha_matrix b, float beta, mha_matrix out) {
  const mha_cpu_gemm_args args = {
      .m = m, .n = n, .k = k, .a = a, .b = b, .out = out, .alpha = alpha, .beta = beta};
  mha_cpu_gemm(&args, tile->gemm_workspace);
}

// The GEMM routine would transpose the keys, which for one query costs more than the product.
MHA_WIDEST_VECTORS static void multiply_one_query(const float* restrict q, mha_matrix k,
                                                  int32_t keys, int32_t dim, float scale,
                                                  float* restrict scores) {
  for (int32_t key = 0; key < keys; ++key) {
    const float* row = (const float*)k.data + key * k.row_stride;
    float sums[8] = {0};
    for (int32_t d = 0; d < dim; d += 8) {
      MHA_ONE_VECTOR(j, 8) sums[j] += q[d + j] * row[d + j];
    }
    MHA_ONE_VECTOR(j, 4) sums[j] += sums[j + 4];
    scores[key] = scale * ((sums[0] + sums[2]) + (sums[1] + sums[3]));
  }
}

bool mha_cpu_tile_next(mha_cpu_tile* tile) {
  const mha_attention_problem* p = tile->p;
  const int32_t begin = tile->keys.end;
  if (begin >= tile->reach.end) return false;
  tile->first_key = begin / MHA_TILE_KEYS * MHA_TILE_KEYS;
  tile->keys = (mha_interval){begin, mha_min32(tile->reach.end, tile->first_key + MHA_TILE_KEYS)};
  tile->k = load_keys(tile, false);
  tile->v = load_keys(tile, true);
  const int32_t keys = tile->keys.end - begin;
  const mha_matrix q = mha_cpu_tile_queries(tile, &p->q);
  const mha_matrix scores = mha_cpu_tile_columns(tile, tile->scores);
  if (tile->queries == 1 && p->dim % 8 == 0 && mha_has_float_rows(q) &&
      mha_has_float_rows(tile->k)) {
    multiply_one_query(q.data, tile->k, keys, p->dim, p->scale, (float*)scores.data);
  } else {
    mha_cpu_tile_multiply(tile, tile->queries, keys, p->dim, p->scale, q,
                          mha_cpu_transposed(tile->k), 0, scores);
  }
  return true;
}

MHA_WIDEST_VECTORS static void draw_slab(mha_cpu_tile* t, uint32_t query, uint32_t column) {
  const uint32_t first_key = (uint32_t)t->first_key + column;
  for (uint32_t pair = 0; pair < 4; ++pair) {
    for (uint32_t key = 0; key < 8; key += 2) {
      const mha_words words = mha_attention_keep(t->p, t->random, t->s.batch, t->head,
                                                 query + 2 * pair, first_key + key);
      for (uint32_t j = key; j < 128; j += 8) {
        const uint32_t word = words.word[mha_score_word(j)];
        t->keep[pair][column + j] = word >> mha_score_bit(0, j);
        t->keep[pair][column + j + 1] = word >> mha_score_bit(0, j + 1);
      }
    }
  }
}

void mha_cpu_tile_draw(mha_cpu_tile* tile, int32_t i) {
  if (!mha_has_dropout(tile->p) || i % 16 != 0) return;
  for (int32_t column = (tile->keys.begin - tile->first_key) / 128 * 128;
       tile->first_key + column < tile->keys.end; column += 128) {
    draw_slab(tile, (uint32_t)(tile->first_query + i), (uint32_t)column);
  }
}

// Lanes [begin, end) of a chunk of bias; the others may lie outside the tensor.
static void add_bias(const mha_score_view* view, int64_t start, mha_interval lanes, float shift,
                     float* restrict scores) {
  float bias[MHA_CHUNK] = {0};
  if (view->dtype == MHA_F32 && view->key == 1 && lanes.end - lanes.begin == MHA_CHUNK) {
    MHA_EACH_LANE (j) bias[j] = ((const float*)view->data)[start + j];
  } else {
    for (int32_t j = lanes.begin; j < lanes.end; ++j) {
      bias[j] = mha_load(view->data, view->dtype, start + j * view->key);
    }
  }
  MHA_EACH_LANE (j) {
    scores[j] = mha_choose(bias[j] == -INFINITY, -INFINITY, scores[j] + (bias[j] - shift));
  }
}

static void apply_mask(const mha_score_view* view, int64_t start, mha_interval lanes,
                       float* restrict scores) {
  const uint8_t* mask = view->data;
  if (view->key == 1 && lanes.end - lanes.begin == MHA_CHUNK) {
    MHA_EACH_LANE (j) scores[j] = mha_choose(mask[start + j] != 0, scores[j], -INFINITY);
    return;
  }
  for (int32_t j = lanes.begin; j < lanes.end; ++j) {
    scores[j] = mha_choose(mask[start + j * view->key] != 0, scores[j], -INFINITY);
  }
}

static void hide_holes(const uint32_t* words, float* restrict scores) {
  for (int half = 0; half < MHA_CHUNK; half += 32) {
    const uint32_t bits = words[half / 32];
    for (int j = 0; j < 32; ++j) {
      scores[half + j] = mha_choose((bits >> j & 1) != 0, scores[half + j], -INFINITY);
    }
  }
}

MHA_WIDEST_VECTORS static void general_scores(const mha_cpu_tile* t, const mha_score_row* row,
                                              int32_t key, float* restrict scores,
                                              float* restrict slopes) {
  const mha_attention_problem* p = t->p;
  const int32_t batch = t->s.batch;
  const mha_interval lanes = {mha_max32(row->keys.begin - key, 0),
                              mha_min32(row->keys.end - key, MHA_CHUNK)};
  if (p->softcap != 0) {
    mha_chunk_fill(slopes, 0);
    for (int32_t j = lanes.begin; j < lanes.end; ++j) {
      scores[j] = mha_soft_cap(scores[j], p->softcap);
      slopes[j] = mha_soft_cap_slope(scores[j], p->softcap);
    }
  }
  if (p->alibi_slopes.data != NULL) {
    const int32_t distance = row->query + t->s.shift - key;
    const float slope = row->alibi_slope;
    MHA_EACH_LANE (j) scores[j] = mha_alibi(scores[j], slope, distance - j);
  }
  if (p->bias.data != NULL) {
    add_bias(&p->bias, mha_score_index(&p->bias, batch, row->head, row->query, key), lanes,
             row->bias_shift, scores);
  }
  if (p->mask.data != NULL) {
    apply_mask(&p->mask, mha_score_index(&p->mask, batch, row->head, row->query, key), lanes,
               scores);
  }
  if (t->s.has_holes) hide_holes(p->key_bits + (int64_t)batch * p->key_words + key / 32, scores);
}

void mha_cpu_tile_general_scores(const mha_cpu_tile* tile, int32_t i, int32_t column,
                                 float* restrict scores, float* restrict slopes) {
  general_scores(tile, &tile->rows[i], tile->first_key + column, scores, slopes);
}

MHA_WIDEST_VECTORS static void store_floats(float* restrict to, const float* restrict row,
                                            int32_t dim, float factor) {
  int32_t d = 0;
  for (; d + 16 <= dim; d += 16) {
    MHA_ONE_VECTOR(j, 16) to[d + j] = factor * row[d + j];
  }
  for (; d < dim; ++d) to[d] = factor * row[d];
}

void mha_cpu_store_row(const mha_attention_problem* p, const mha_token_view* view, int64_t start,
                       const float* row, int32_t dim, float factor) {
  if (p->dtype == MHA_F32 && view->dim == 1) {
    store_floats((float*)view->data + start, row, dim, factor);
    return;
  }
  for (int32_t d = 0; d < dim; ++d) {
    mha_store(view->data, p->dtype, start + d * view->dim, factor * row[d]);
  }
}

float mha_cpu_delta(const mha_attention_problem* p, const mha_attention_gradients* grads,
                    const mha_sequence* s, int32_t head, int32_t query) {
  const int64_t out = mha_token_index(&p->out, s->batch, s->query_start + query, head);
  const int64_t d_out = mha_token_index(&grads->out, s->batch, s->query_start + query, head);
  float sums[8] = {0};
  int32_t d = 0;
  if (p->dtype == MHA_F32 && p->out.dim == 1 && grads->out.dim == 1) {
    const float* a = (const float*)p->out.data + out;
    const float* b = (const float*)grads->out.data + d_out;
    for (; d + 8 <= p->value_dim; d += 8) {
      MHA_ONE_VECTOR(j, 8) sums[j] += a[d + j] * b[d + j];
    }
  }
  for (; d < p->value_dim; ++d) {
    sums[d % 8] += mha_load(p->out.data, p->dtype, out + d * p->out.dim) *
                   mha_load(grads->out.data, p->dtype, d_out + d * grads->out.dim);
  }
  float delta = grads->lse.data != NULL ? -*mha_row_of(&grads->lse, s, head, query) : 0;
  for (int j = 0; j < 8; ++j) delta += sums[j];
  return delta;
}
