#include "mha/kernels/cuda/quantized_linear/few_rows.cuh"

#ifndef MHA_WITHOUT_F16
template mha_status mha::quantized::few_rows<mha::f16>(mha_context*, const mha_quantized_product&,
                                                       const mha_quantized_plan&);
#endif
