#include "mha/layers/quantized_linear.h"

#include "mha/kernels/gemm.h"
#include "mha/private/quantized_linear.h"

// How many weights are expanded at a time: what a CPU's cache holds, and on a GPU enough for the
// product to fill it.
enum { kCpuSlab = 1 << 19, kGpuSlab = 1 << 27 };

static const mha_tensor kAbsent = {0};

static mha_status view_rows(mha_context* ctx, const mha_operand* operand, mha_tensor* matrix) {
  const mha_tensor* t = operand->tensor;
  if (!mha_is_present(t)) return MHA_OK;
  const int64_t shape[] = {mha_row_count(t), t->shape[t->rank - 1]};
  if (shape[0] >= 1 << 30) {
    return mha_context_fail(ctx, MHA_UNSUPPORTED,
                            "%s has %" PRId64 " rows, expected fewer than 2^30", operand->name,
                            shape[0]);
  }
  *matrix = mha_tensor_reshape(*t, 2, shape);
  MHA_REQUIRE(ctx, matrix->rank == 2,
              "%s has unevenly spaced rows, expected leading axes that can be viewed as one",
              operand->name);
  return MHA_OK;
}

static mha_status check_product(mha_context* ctx, const mha_quantized_linear_args* args,
                                mha_quantized_product* p) {
  const mha_tensor* x = &args->x;
  const mha_operand input = {"x", x, MHA_INPUT, MHA_FLOATS, MHA_ANY, {0}, {0}};
  MHA_TRY(mha_check_operands(ctx, &input, 1));
  MHA_REQUIRE(ctx, x->rank >= 1, "x has rank 0, expected 1 to 4");
  mha_operand weight[2];
  MHA_TRY(mha_check_quantized_weight(ctx, &args->weight, MHA_INPUT, weight, &p->weight));
  weight[1].dtypes = MHA_ONLY(x->dtype);
  MHA_TRY(mha_collective_check(ctx, args->collective));
  const bool summed = mha_collective_size(args->collective) > 1;
  const int32_t features = p->weight.features;
  MHA_REQUIRE(ctx, !args->gated || features % 2 == 0,
              "out_features is %d, expected an even number when gated", (int)features);
  MHA_REQUIRE(
      ctx, !args->gated || !summed,
      "gated is set with a collective, expected whole sums to gate: split by output features");

  p->gated = args->gated;
  p->columns = args->gated ? features / 2 : features;
  mha_operand operands[] = {
      mha_rows_like("x", x, MHA_INPUT, x, p->weight.inputs),
      mha_rows_like("out", &args->out, MHA_OUTPUT | (summed ? MHA_CONTIGUOUS : 0), x, p->columns),
      mha_rows_like("residual", &args->residual, MHA_OPTIONAL, x, p->columns),
      {"bias",
       &args->bias,
       MHA_OPTIONAL,
       MHA_ONLY(x->dtype) | MHA_ONLY(MHA_F32),
       1,
       {features},
       {0}},
      weight[0],
      weight[1],
  };
  operands[1].in_place[0] = &args->residual;
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  MHA_TRY(view_rows(ctx, &operands[0], &p->x));
  MHA_TRY(view_rows(ctx, &operands[1], &p->out));
  MHA_TRY(view_rows(ctx, &operands[2], &p->residual));
  p->rows = (int32_t)p->x.shape[0];
  if (mha_is_present(&args->bias)) p->bias = args->bias;
  // What all ranks hold must enter their sum once.
  if (mha_collective_rank(args->collective) > 0) p->bias = p->residual = kAbsent;
  return MHA_OK;
}

// Features [first, first + count), where `first` starts a tile.
static mha_packed_weight slice_features(mha_packed_weight w, int32_t first, int32_t count) {
  const int64_t scale_bytes = mha_scale_place(&w, first, 0) * (int64_t)mha_dtype_size(w.dtype);
  w.levels = mha_offset_pointer(w.levels, 4 * mha_level_place(&w, first, 0).word);
  w.scales = mha_offset_pointer(w.scales, scale_bytes);
  w.features = count;
  w.tiles = (int32_t)mha_ceil_div(count, MHA_TILE_FEATURES);
  return w;
}

// The product without gating, through the ordinary GEMM, a slab of features at a time.
static mha_status expand_and_multiply(mha_context* ctx, const mha_quantized_product* p) {
  const mha_packed_weight* w = &p->weight;
  const int64_t most = mha_context_device(ctx) == MHA_DEVICE_CPU ? kCpuSlab : kGpuSlab;
  const int64_t slab = mha_min(mha_round_up(most / (w->inputs + 1) + 1, 256), w->features);
  mha_tensor dense = mha_tensor_2d(NULL, w->dtype, slab, w->inputs);
  MHA_TRY(mha_scratch_take_tensor(ctx, &dense));
  for (int64_t first = 0; first < w->features; first += slab) {
    const int64_t count = mha_min(slab, w->features - first);
    const mha_conversion expansion = {.task = MHA_EXPAND,
                                      .packed = slice_features(*w, (int32_t)first, (int32_t)count),
                                      .dense = mha_tensor_slice(dense, 0, 0, count)};
    MHA_TRY(mha_quantized_convert(ctx, &expansion));
    const mha_gemm gemm = {
        .a = mha_gemm_operand(p->x),
        .b = mha_gemm_transposed(mha_gemm_operand(expansion.dense)),
        .out = mha_gemm_operand(mha_tensor_slice(p->out, 1, first, count)),
        .addend = mha_gemm_operand(mha_tensor_slice(p->residual, 1, first, count)),
        .bias = mha_tensor_slice(p->bias, 0, first, count),
        .alpha = 1,
        .beta = 1};
    MHA_TRY(mha_gemm_run(ctx, &gemm));
  }
  return MHA_OK;
}

static mha_status run_expanded(mha_context* ctx, const void* user) {
  const mha_quantized_product* p = user;
  if (!p->gated) return expand_and_multiply(ctx, p);
  mha_quantized_product sums = {.weight = p->weight, .x = p->x};
  sums.out = mha_tensor_2d(NULL, p->x.dtype, p->rows, p->weight.features);
  MHA_TRY(mha_scratch_take_tensor(ctx, &sums.out));
  MHA_TRY(expand_and_multiply(ctx, &sums));
  return MHA_ON_DEVICE(ctx, mha_quantized_gate_cpu, mha_quantized_gate_cuda)(ctx, p, &sums.out);
}

mha_status mha_quantized_linear_forward(mha_context* ctx, const mha_quantized_linear_args* args) {
  MHA_REQUIRE_POINTER(ctx, args);
  mha_quantized_product p = {0};
  MHA_TRY(check_product(ctx, args, &p));
  if (p.rows == 0 || p.columns == 0) return MHA_OK;
  bool done = false;
  const size_t mark = mha_scratch_mark(ctx);
  const mha_status status =
      MHA_ON_DEVICE(ctx, mha_quantized_fused_cpu, mha_quantized_fused_cuda)(ctx, &p, &done);
  mha_scratch_release(ctx, mark);
  MHA_TRY(status);
  if (!done) MHA_TRY(mha_scratch_run_block(ctx, run_expanded, &p));
  if (mha_collective_size(args->collective) == 1) return MHA_OK;
  return mha_collective_all_reduce(ctx, args->collective, args->out);
}
