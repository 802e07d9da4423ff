// What the files of the decode layer share.
#ifndef MHA_PRIVATE_DECODE_LAYER_H_
#define MHA_PRIVATE_DECODE_LAYER_H_

#include "mha/layers/decode_layer.h"

// Refuses a call in which `out` or the cache overlaps another argument. The layers below cannot see
// that, since each gets only some of them. The cache must have been checked.
mha_status mha_decode_layer_check_overlap(mha_context* ctx, const mha_decode_layer_args* args);

#endif  // MHA_PRIVATE_DECODE_LAYER_H_
