// The entries to few_rows.cuh and many_rows.cuh. Each is compiled in a file for each type, so that
// no file takes long.
#include "mha/kernels/cuda/numeric.cuh"
#include "mha/kernels/cuda/quantized_linear/plan.h"

namespace mha::quantized {

template <typename T>
mha_status few_rows(mha_context* ctx, const mha_quantized_product& p,
                    const mha_quantized_plan& plan);

template <typename T>
mha_status many_rows(mha_context* ctx, const mha_quantized_product& p,
                     const mha_quantized_plan& plan);

}  // namespace mha::quantized

mha_status mha_quantized_few_rows(mha_context* ctx, const mha_quantized_product* p,
                                  const mha_quantized_plan* plan) {
  return mha::with_half_type(ctx, p->weight.dtype, [&](auto zero) {
    return mha::quantized::few_rows<decltype(zero)>(ctx, *p, *plan);
  });
}

mha_status mha_quantized_many_rows(mha_context* ctx, const mha_quantized_product* p,
                                   const mha_quantized_plan* plan) {
  return mha::with_half_type(ctx, p->weight.dtype, [&](auto zero) {
    return mha::quantized::many_rows<decltype(zero)>(ctx, *p, *plan);
  });
}
