#include "mha/kernels/cuda/attention/hopper_instances.cuh"

#ifndef MHA_WITHOUT_F16
template mha_status mha::hopper::forward<mha::f16, MHA_HOPPER_PLAIN>(mha_context*,
                                                                     const mha_attention_problem&,
                                                                     mha_hopper_cut);
template mha_status mha::hopper::forward<mha::f16, MHA_HOPPER_DROPOUT>(mha_context*,
                                                                       const mha_attention_problem&,
                                                                       mha_hopper_cut);
#endif
