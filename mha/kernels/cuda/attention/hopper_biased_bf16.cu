#include "mha/kernels/cuda/attention/hopper_instances.cuh"

#ifndef MHA_WITHOUT_BF16
template mha_status mha::hopper::forward<mha::bf16, MHA_HOPPER_BIASED>(mha_context*,
                                                                       const mha_attention_problem&,
                                                                       mha_hopper_cut);
template mha_status mha::hopper::backward<mha::bf16, MHA_HOPPER_BIASED>(
    mha_context*, const mha_attention_problem&, const mha_attention_gradients&);
#endif
