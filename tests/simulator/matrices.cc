// ldmatrix, stmatrix, mma and wgmma. Each is computed once for its warp, from all the lanes'
// registers. A wgmma delivers its result only at the wait that covers it.
#include <algorithm>
#include <numeric>

#include "tests/simulator/machine.h"

namespace mha::simulator {
namespace {

void require_whole_warp(uint32_t lanes, const char* instruction) {
  if (lanes != kWholeWarp) fail("%s needs the whole warp, but has lanes %#x", instruction, lanes);
}

// ---- Moving 8x8 matrices

struct MatrixRows {
  char* row;
  uint32_t* registers;
};

MatrixRows& rows_of(Warp& warp, int lane) { return *static_cast<MatrixRows*>(warp.operands[lane]); }

template <bool kTranspose>
bool execute_load(Warp& warp, uint32_t lanes) {
  require_whole_warp(lanes, "ldmatrix");
  uint16_t matrices[4][8][8];
  for (int lane = 0; lane < 32; ++lane) {
    check_shared("ldmatrix", rows_of(warp, lane).row, 16, 16);
    memcpy(matrices[lane / 8][lane % 8], rows_of(warp, lane).row, 16);
  }
  for (int lane = 0; lane < 32; ++lane) {
    const int g = lane / 4, c = 2 * (lane % 4);
    uint32_t* registers = rows_of(warp, lane).registers;
    for (const auto& m : matrices) {
      *registers++ = kTranspose ? m[c][g] | uint32_t{m[c + 1][g]} << 16
                                : m[g][c] | uint32_t{m[g][c + 1]} << 16;
    }
  }
  return true;
}

bool execute_store(Warp& warp, uint32_t lanes) {
  require_whole_warp(lanes, "stmatrix");
  for (int lane = 0; lane < 32; ++lane) {
    char* row = rows_of(warp, lane).row;
    check_shared("stmatrix", row, 16, 16);
    for (int pair = 0; pair < 4; ++pair) {
      memcpy(row + 4 * pair, &rows_of(warp, 4 * (lane % 8) + pair).registers[lane / 8], 4);
    }
  }
  return true;
}

// ---- Products of 16 rows, summed over 16

// Puts a lane's four registers into a[k][row].
void place_a(int lane, const uint32_t* registers, uint16_t* a) {
  for (int i = 0; i < 4; ++i) {
    uint16_t* element = a + 16 * (2 * (lane % 4) + 8 * (i / 2)) + lane / 4 + 8 * (i % 2);
    element[0] = registers[i];
    element[16] = registers[i] >> 16;
  }
}

// a is [k][row]; b is [column][k] or, transposed, [k][column]; d has each lane's accumulators.
MHA_VECTORISED void multiply(const ProductShape& shape, const uint16_t* a_bits,
                             const uint16_t* b_bits, float* const* d) {
  using Rows = float __attribute__((vector_size(32), may_alias));
  alignas(32) float a[16 * 16];
  float b[16 * 256];
  widen(shape.format, a_bits, 16 * 16, a);
  widen(shape.format, b_bits, 16 * shape.columns, b);
  const int k_step = shape.transpose_b ? shape.columns : 1;
  const int column_step = shape.transpose_b ? 1 : 16;
  // Two columns at a time, which are eight lanes' d[0] to d[3].
  for (int column = 0; column < shape.columns; column += 2) {
    Rows sums[4] = {};
    for (int k = 0; k < 16; ++k) {
      const Rows* rows = reinterpret_cast<const Rows*>(a + 16 * k);
      const float* factors = b + k * k_step + column * column_step;
      for (int i = 0; i < 4; ++i) sums[i] += rows[i / 2] * factors[i % 2 * column_step];
    }
    for (int g = 0; g < 8; ++g) {
      float* out = d[4 * g + column % 8 / 2] + column / 8 * 4;
      for (int i = 0; i < 4; ++i) out[i] = shape.add ? out[i] + sums[i][g] : sums[i][g];
    }
  }
}

struct MmaOperands {
  Format format;
  float* d;
  const uint32_t* a;
  uint32_t b[2];
};

bool execute_mma(Warp& warp, uint32_t lanes) {
  require_whole_warp(lanes, "mma");
  uint16_t a[16 * 16], b[8 * 16];
  float* d[32];
  for (int lane = 0; lane < 32; ++lane) {
    const auto& operands = *static_cast<MmaOperands*>(warp.operands[lane]);
    place_a(lane, operands.a, a);
    for (int i = 0; i < 2; ++i)
      memcpy(&b[lane / 4 * 16 + 8 * i + 2 * (lane % 4)], &operands.b[i], 4);
    d[lane] = operands.d;
  }
  multiply({static_cast<MmaOperands*>(warp.operands[0])->format, false, false, true, 8, 0, 0}, a, b,
           d);
  return true;
}

struct Tf32Operands {
  float* d;
  const float* a;
  float b[2];
};

bool execute_tf32(Warp& warp, uint32_t lanes) {
  require_whole_warp(lanes, "mma");
  const auto cut = [](float x) { return bits_as<float>(bits_as<uint32_t>(x) & ~0x1FFFU); };
  float a[16][8], b[8][8];
  for (int lane = 0; lane < 32; ++lane) {
    const auto& operands = *static_cast<Tf32Operands*>(warp.operands[lane]);
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 4; ++i) a[g + 8 * (i % 2)][t + 4 * (i / 2)] = cut(operands.a[i]);
    for (int i = 0; i < 2; ++i) b[g][t + 4 * i] = cut(operands.b[i]);
  }
  for (int lane = 0; lane < 32; ++lane) {
    float* d = static_cast<Tf32Operands*>(warp.operands[lane])->d;
    for (int i = 0; i < 4; ++i) {
      const float* row = a[lane / 4 + 8 * (i / 2)];
      d[i] += std::inner_product(row, row + 8, b[2 * (lane % 4) + i % 2], 0.0F);
    }
  }
  return true;
}

// ---- wgmma

// Reads `count` rows of a or columns of b, from `first` on, out of the tile that a descriptor
// names: as [index][k] or, if it is transposed, as [k][index].
void read_tile(uint64_t descriptor, bool transposed, int first, int count, uint16_t* tile) {
  if ((descriptor & 0x3FFFC000C000C000) != 0) {
    fail("wgmma: descriptor %#llx has a base offset or a field that overflowed",
         static_cast<unsigned long long>(descriptor));
  }
  const uint32_t start = (descriptor & 0x3FFF) * 16;
  const uint32_t leading = (descriptor >> 16 & 0x3FFF) * 16;
  const uint32_t stride = (descriptor >> 32 & 0x3FFF) * 16;
  const uint32_t width = descriptor >> 62 == 0 ? 16 : 256 >> (descriptor >> 62);
  const auto read_unit = [&](uint32_t offset) {
    const char* unit = current_block().shared + swizzled(start + offset, width) - kSharedStart;
    check_shared("wgmma", unit, 16, 16);
    memcpy(tile, unit, 16);
    tile += 8;
  };
  if (!transposed) {
    for (int index = first; index < first + count; ++index) {
      const uint32_t row = index / 8 * stride + index % 8 * width;
      read_unit(row);
      read_unit(row + (width == 16 ? leading : 16));
    }
    return;
  }
  const uint32_t k_step = width == 16 ? leading : stride;
  const uint32_t panel_step = width == 16 ? stride : leading;
  const int panel_shift = __builtin_ctz(width);
  for (int k = 0; k < 16; ++k) {
    for (int byte = 2 * first; byte < 2 * (first + count); byte += 16) {
      read_unit(k / 8 * k_step + k % 8 * width + (byte >> panel_shift) * panel_step +
                (byte & (width - 1)));
    }
  }
}

void read_tiles(const Warp& warp, const Product& product, uint16_t* a, uint16_t* b) {
  const ProductShape& shape = product.shape;
  read_tile(shape.b, shape.transpose_b, 0, shape.columns, b);
  if (product.a_in_registers) return;
  read_tile(shape.a, shape.transpose_a, 16 * (warp.index % 4), 16, a);
  for (int row = 0; row < 16 && !shape.transpose_a; ++row) {
    for (int k = 0; k < row; ++k) std::swap(a[16 * row + k], a[16 * k + row]);
  }
}

// The GPU may read the tiles at any time between the issue and the wait, so they must not change.
void complete(const Warp& warp, const Product& product) {
  uint16_t a[16 * 16], b[16 * 256];
  read_tiles(warp, product, a, b);
  if (memcmp(b, product.b, 32 * product.shape.columns) != 0 ||
      (!product.a_in_registers && memcmp(a, product.a, sizeof a) != 0)) {
    fail("wgmma: a tile in shared memory changed between the product and its wait");
  }
  multiply(product.shape, product.a, product.b, product.d);
}

bool execute_wait(Warp& warp, uint32_t lanes) {
  require_whole_warp(lanes, "wgmma_wait");
  const int issued = warp.lanes[0].products_pending;
  const int groups = warp.lanes[0].product_commits - *static_cast<int*>(warp.operands[0]);
  for (const Thread& thread : warp.lanes) {
    if (thread.products_pending != issued) fail("wgmma: only some lanes issued a product");
  }
  int done = 0;
  for (; done < issued && warp.products[done]->group < groups; ++done) {
    complete(warp, *warp.products[done]);
    warp.products[done]->lanes_issued = 0;
  }
  std::rotate(warp.products.begin(), warp.products.begin() + done, warp.products.end());
  for (Thread& thread : warp.lanes) thread.products_pending -= done;
  return true;
}

}  // namespace

void load_matrices(bool transpose, uint32_t* r, const void* shared) {
  require_level(75, "ldmatrix");
  static constexpr Collective kLoads[] = {{"ldmatrix", execute_load<false>},
                                          {"ldmatrix.trans", execute_load<true>}};
  MatrixRows rows = {static_cast<char*>(const_cast<void*>(shared)), r};
  current->loaded_matrices = true;
  join(kLoads[transpose], kWholeWarp, &rows);
}

void mma(Format format, float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  require_level(80, "mma");
  static constexpr Collective kMma = {"mma", execute_mma};
  MmaOperands operands = {format, d, a, {b0, b1}};
  join(kMma, kWholeWarp, &operands);
}

// Each lane adds its operands to the warp's record and runs on; they meet at the wait.
void wgmma(const ProductShape& shape, float* d, const uint32_t* a_registers) {
  require_level(91, "wgmma");
  Thread& thread = *current;
  Warp& warp = *thread.warp;
  if (!thread.fenced) fail("wgmma: no wgmma_fence came before the first product");
  const size_t index = thread.products_pending++;
  if (index == warp.products.size()) warp.products.push_back(std::make_unique<Product>());
  Product& product = *warp.products[index];
  if (product.lanes_issued++ == 0) {
    product.group = thread.product_commits;
    product.shape = shape;
    product.a_in_registers = a_registers != nullptr;
  } else if (shape.a != product.shape.a || shape.b != product.shape.b ||
             shape.add != product.shape.add) {
    fail("wgmma: the lanes of a warp give different descriptors or flags");
  }
  product.d[thread.lane] = d;
  if (a_registers != nullptr) place_a(thread.lane, a_registers, product.a);
  if (product.lanes_issued == 32) read_tiles(warp, product, product.a, product.b);
}

void wait_for_products(int pending) {
  static constexpr Collective kWait = {"wgmma_wait", execute_wait};
  join(kWait, kWholeWarp, &pending);
}

}  // namespace mha::simulator

namespace mha {

using namespace simulator;

void store_matrices(void* shared, uint32_t r0, uint32_t r1, uint32_t r2, uint32_t r3) {
  require_level(90, "stmatrix");
  static constexpr Collective kStore = {"stmatrix", execute_store};
  uint32_t registers[] = {r0, r1, r2, r3};
  MatrixRows rows = {static_cast<char*>(shared), registers};
  join(kStore, kWholeWarp, &rows);
}

void mma_tf32(float (&d)[4], const float (&a)[4], float b0, float b1) {
  require_level(80, "mma");
  static constexpr Collective kMma = {"mma.tf32", execute_tf32};
  Tf32Operands operands = {d, a, {b0, b1}};
  join(kMma, kWholeWarp, &operands);
}

void wgmma_fence() { current->fenced = true; }
void wgmma_commit() { ++current->product_commits; }

}  // namespace mha
