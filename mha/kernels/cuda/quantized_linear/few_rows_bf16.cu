#include "mha/kernels/cuda/quantized_linear/few_rows.cuh"

#ifndef MHA_WITHOUT_BF16
template mha_status mha::quantized::few_rows<mha::bf16>(mha_context*, const mha_quantized_product&,
                                                        const mha_quantized_plan&);
#endif
