#include "mha/kernels/cuda/quantized_linear/many_rows.cuh"

#ifndef MHA_WITHOUT_F16
template mha_status mha::quantized::many_rows<mha::f16>(mha_context*, const mha_quantized_product&,
                                                        const mha_quantized_plan&);
#endif
