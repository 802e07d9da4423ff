// Cache blocking after Goto and van de Geijn (2008). A block of b is packed as fp32 panels, one
// tile wide, that stay in the L2 cache; six rows of a stay in L1 while they meet every panel.
#include "mha/kernels/cpu/gemm.h"

#include <stdbool.h>
#include <string.h>

#include "mha/kernels/cpu/gemm_tile.h"
#include "mha/kernels/element.h"
#include "mha/private/size.h"

enum {
  kDepth = 256,                     // of a block, along k
  kColumns = 512,                   // the most that an engine packs at a time
  kPackedRows = 8 * MHA_TILE_ROWS,  // of a, where it cannot be read in place
  kStagedRows = 8 * kPackedRows,    // of out, where it cannot be summed in place
  kCachedFloats = 16384,            // a block that spans no more than this gains nothing by packing
  kLineFloats = 16
};

typedef struct {
  float* a;
  float* b;
  float* out;
} buffers;

static int64_t a_floats(int64_t k) { return kPackedRows * mha_round_up(mha_min(k, kDepth), 16); }

static int64_t b_floats(int64_t n, int64_t k) {
  return mha_min(k, kDepth) * mha_round_up(mha_min(n, kColumns), MHA_WIDEST_TILE);
}

size_t mha_cpu_gemm_workspace_bytes(int64_t m, int64_t n, int64_t k) {
  // The product may be transposed, which swaps m and n.
  const int64_t longer = mha_min(mha_max(m, n), kColumns);
  const int64_t out_floats = mha_round_up(mha_min(longer, kStagedRows) * longer, kLineFloats);
  return (size_t)(kLineFloats + a_floats(k) + b_floats(longer, k) + out_floats) * sizeof(float);
}

static mha_matrix corner(mha_matrix x, int64_t row, int64_t column) {
  const int64_t element_bytes = x.dtype == MHA_F32 ? 4 : 2;
  x.data = (const char*)x.data + (row * x.row_stride + column * x.column_stride) * element_bytes;
  return x;
}

// For a matrix that may be absent or empty.
static mha_matrix optional_corner(mha_matrix x, int64_t row, int64_t column) {
  return x.data != NULL ? corner(x, row, column) : x;
}

static void read_row(mha_matrix x, int64_t columns, float* to) {
  if (mha_has_float_rows(x)) {
    const float* from = x.data;
    int64_t j = 0;
    // Copies of a fixed size become vector moves, which a short call to memcpy cannot match.
    for (; j + 16 <= columns; j += 16) memcpy(to + j, from + j, 16 * sizeof(float));
    for (; j < columns; ++j) to[j] = from[j];
  } else {
    for (int64_t j = 0; j < columns; ++j) to[j] = mha_load(x.data, x.dtype, j * x.column_stride);
  }
}

// Copies a block to fp32 rows `stride` apart, and reads along the source's own lines if it can.
static void pack(const mha_gemm_engine* engine, mha_matrix x, int64_t rows, int64_t columns,
                 float* to, int64_t stride) {
  if (x.row_stride != 1 || x.column_stride == 1) {
    for (int64_t i = 0; i < rows; ++i) read_row(corner(x, i, 0), columns, to + i * stride);
    return;
  }
  for (int64_t j = 0; j < columns; j += 8) {
    int64_t i = 0;
    for (; x.dtype == MHA_F32 && j + 8 <= columns && i + 8 <= rows; i += 8) {
      engine->transpose_8x8(corner(x, i, j).data, x.column_stride, to + i * stride + j, stride);
    }
    for (; i < rows; ++i) read_row(corner(x, i, j), mha_min(8, columns - j), to + i * stride + j);
  }
}

// Panel p, [depth, width], starts at panels + p * depth * width. The last is padded with zeros.
static void pack_b(const mha_gemm_engine* engine, mha_matrix b, int64_t depth, int64_t columns,
                   float* panels) {
  for (int64_t j = 0; j < columns; j += engine->width) {
    float* panel = panels + j * depth;
    const int64_t count = mha_min(engine->width, columns - j);
    if (count % engine->lanes != 0)
      memset(panel, 0, (size_t)(depth * engine->width) * sizeof(float));
    pack(engine, corner(b, 0, j), depth, count, panel, engine->width);
  }
}

// The block as fp32: itself if the tiles can read that well, or else a copy in the same order.
static mha_matrix pack_a(const mha_gemm_engine* engine, mha_matrix a, int64_t rows, int64_t depth,
                         float* buffer) {
  if (a.dtype == MHA_F32 && a.column_stride <= kCachedFloats / depth) return a;
  if (a.row_stride == 1) {
    pack(engine, mha_cpu_transposed(a), depth, rows, buffer, kPackedRows);
    return (mha_matrix){buffer, MHA_F32, 1, kPackedRows};
  }
  pack(engine, a, rows, depth, buffer, depth);
  return (mha_matrix){buffer, MHA_F32, depth, 1};
}

// For a block of at most kDepth by the engine's block_columns, whose out has float rows.
static void multiply_block(const mha_gemm_engine* engine, const mha_cpu_gemm_args* g,
                           const buffers* buffer) {
  const bool b_in_place = mha_has_float_rows(g->b) && g->n % engine->lanes == 0 &&
                          (g->m <= MHA_TILE_ROWS || g->b.row_stride <= kCachedFloats / g->k);
  if (!b_in_place) pack_b(engine, g->b, g->k, g->n, buffer->b);
  mha_gemm_tile tile = {.depth = g->k,
                        .b_stride = b_in_place ? g->b.row_stride : engine->width,
                        .out_stride = g->out.row_stride,
                        .alpha = g->alpha,
                        .beta = g->beta};
  for (int64_t first = 0; first < g->m; first += kPackedRows) {
    const int64_t rows = mha_min(kPackedRows, g->m - first);
    const mha_matrix a = pack_a(engine, corner(g->a, first, 0), rows, g->k, buffer->a);
    tile.a_row_stride = a.row_stride;
    tile.a_depth_stride = a.column_stride;
    for (int64_t i = 0; i < rows; i += MHA_TILE_ROWS) {
      tile.rows = mha_min(MHA_TILE_ROWS, rows - i);
      tile.a = corner(a, i, 0).data;
      for (int64_t j = 0; j < g->n; j += engine->width) {
        tile.columns = mha_min(engine->width, g->n - j);
        tile.b = b_in_place ? (const float*)g->b.data + j : buffer->b + j * g->k;
        tile.out = (float*)corner(g->out, first + i, j).data;
        engine->multiply(&tile);
      }
    }
  }
}

// sums = beta * addend + bias. The addend may be `sums` itself.
static void start_sums(const mha_cpu_gemm_args* g, mha_matrix sums) {
  float addend[kColumns] = {0};
  float bias[kColumns] = {0};
  for (int64_t i = 0; i < g->m; ++i) {
    if (g->beta != 0) read_row(corner(g->addend, i, 0), g->n, addend);
    const bool fresh_bias = g->bias.data != NULL && (i == 0 || g->bias.row_stride != 0);
    if (fresh_bias) read_row(corner(g->bias, i, 0), g->n, bias);
    float* sum = (float*)corner(sums, i, 0).data;
    for (int64_t j = 0; j < g->n; ++j) sum[j] = g->beta * addend[j] + bias[j];
  }
}

// For at most the engine's block_columns, and at most kStagedRows unless out has float rows.
static void multiply_strip(const mha_gemm_engine* engine, const mha_cpu_gemm_args* g,
                           const buffers* buffer) {
  const bool staged = !mha_has_float_rows(g->out);
  mha_cpu_gemm_args block = *g;
  if (staged) block.out = (mha_matrix){buffer->out, MHA_F32, g->n, 1};
  const bool tiles_can_start = g->beta == 0 || (!staged && g->addend.data == g->out.data);
  if (g->k == 0 || g->bias.data != NULL || !tiles_can_start) {
    start_sums(g, block.out);
    block.beta = 1;
  }
  for (int64_t p = 0; p < g->k; p += kDepth) {
    block.k = mha_min(kDepth, g->k - p);
    block.a = corner(g->a, 0, p);
    block.b = corner(g->b, p, 0);
    multiply_block(engine, &block, buffer);
    block.beta = 1;
  }
  for (int64_t i = 0; staged && i < g->m; ++i) {
    void* out = (void*)corner(g->out, i, 0).data;
    for (int64_t j = 0; j < g->n; ++j) {
      mha_store(out, g->out.dtype, j * g->out.column_stride, buffer->out[i * g->n + j]);
    }
  }
}

mha_cpu_gemm_args mha_cpu_gemm_part(const mha_cpu_gemm_args* args, int64_t row, int64_t rows,
                                    int64_t column, int64_t columns) {
  mha_cpu_gemm_args part = *args;
  part.m = mha_min(rows, args->m - row);
  part.n = mha_min(columns, args->n - column);
  part.a = optional_corner(args->a, row, 0);
  part.b = optional_corner(args->b, 0, column);
  part.out = corner(args->out, row, column);
  part.addend = optional_corner(args->addend, row, column);
  part.bias = optional_corner(args->bias, row, column);
  return part;
}

// The same product with out transposed.
static mha_cpu_gemm_args mirrored(const mha_cpu_gemm_args* g) {
  mha_cpu_gemm_args mirror = *g;
  mirror.m = g->n;
  mirror.n = g->m;
  mirror.a = mha_cpu_transposed(g->b);
  mirror.b = mha_cpu_transposed(g->a);
  mirror.out = mha_cpu_transposed(g->out);
  mirror.addend = mha_cpu_transposed(g->addend);
  mirror.bias = mha_cpu_transposed(g->bias);
  return mirror;
}

void mha_cpu_gemm_on(const mha_gemm_engine* engine, const mha_cpu_gemm_args* args,
                     void* workspace) {
  const bool column_major = args->out.row_stride == 1 && args->out.column_stride != 1;
  mha_cpu_gemm_args g = column_major ? mirrored(args) : *args;
  if (g.addend.data == NULL) g.addend = g.out;

  buffers buffer;
  buffer.a = (float*)((char*)workspace + (0 - (uintptr_t)workspace) % 64);
  buffer.b = buffer.a + a_floats(g.k);
  buffer.out = buffer.b + b_floats(g.n, g.k);

  const int64_t rows = mha_has_float_rows(g.out) ? g.m : kStagedRows;
  for (int64_t i = 0; i < g.m; i += rows) {
    for (int64_t j = 0; j < g.n; j += engine->block_columns) {
      const mha_cpu_gemm_args strip = mha_cpu_gemm_part(&g, i, rows, j, engine->block_columns);
      multiply_strip(engine, &strip, &buffer);
    }
  }
}

void mha_cpu_gemm(const mha_cpu_gemm_args* args, void* workspace) {
  mha_cpu_gemm_on(mha_gemm_engine_at(0), args, workspace);
}
