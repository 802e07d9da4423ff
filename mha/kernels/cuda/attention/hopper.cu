// The Hopper family's entry points. hopper_instances.cuh defines what they call.
#include <array>

#include "mha/kernels/cuda/attention/hopper_plan.h"
#include "mha/kernels/cuda/numeric.cuh"

namespace mha::hopper {

template <typename T, mha_hopper_variant kVariant>
mha_status forward(mha_context* ctx, const mha_attention_problem& p);
template <typename T, mha_hopper_variant kVariant>
mha_status backward(mha_context* ctx, const mha_attention_problem& p,
                    const mha_attention_gradients& g);

namespace {

struct Call {
  const mha_attention_problem* problem;
  const mha_attention_gradients* grads;  // NULL in forward
};

template <typename T, mha_hopper_variant kVariant>
mha_status run_as(mha_context* ctx, const Call& call) {
  return call.grads == nullptr ? forward<T, kVariant>(ctx, *call.problem)
                               : backward<T, kVariant>(ctx, *call.problem, *call.grads);
}

mha_status run_variant(mha_context* ctx, mha_hopper_variant variant, const Call& call) {
  return with_half_type(ctx, call.problem->dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr std::array kVariants = {run_as<T, MHA_HOPPER_PLAIN>, run_as<T, MHA_HOPPER_DROPOUT>,
                                      run_as<T, MHA_HOPPER_GENERAL>, run_as<T, MHA_HOPPER_BIASED>};
    return kVariants[variant](ctx, call);
  });
}

mha_status pack_and_run(mha_context* ctx, const void* user) {
  const Call& call = *static_cast<const Call*>(user);
  mha_attention_problem packed = *call.problem;
  MHA_TRY(mha_hopper_pack_bias(ctx, &packed));
  return run_variant(ctx, MHA_HOPPER_BIASED, {&packed, call.grads});
}

mha_status run(mha_context* ctx, const Call& call) {
  const mha_hopper_variant variant = mha_hopper_variant_of(call.problem, call.grads != nullptr);
  if (variant != MHA_HOPPER_BIASED || !mha_hopper_must_pack_bias(call.problem)) {
    return run_variant(ctx, variant, call);
  }
  return mha_scratch_affords(ctx, pack_and_run, &call) ? pack_and_run(ctx, &call)
                                                       : run_variant(ctx, MHA_HOPPER_GENERAL, call);
}

}  // namespace
}  // namespace mha::hopper

mha_status mha_attention_hopper_forward(mha_context* ctx, const mha_attention_problem* problem) {
  return mha::hopper::run(ctx, {problem, nullptr});
}

mha_status mha_attention_hopper_backward(mha_context* ctx, const mha_attention_problem* problem,
                                         const mha_attention_gradients* grads) {
  return mha::hopper::run(ctx, {problem, grads});
}
