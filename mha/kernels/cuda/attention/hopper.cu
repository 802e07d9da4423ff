// The Hopper family's entry points. hopper_instances.cuh defines what they call.
#include <array>

#include "mha/kernels/cuda/attention/hopper_plan.h"
#include "mha/kernels/cuda/numeric.cuh"

namespace mha::hopper {

template <typename T, mha_hopper_variant kVariant>
mha_status forward(mha_context* ctx, const mha_attention_problem& p, mha_hopper_cut cut);
template <typename T, mha_hopper_variant kVariant>
mha_status backward(mha_context* ctx, const mha_attention_problem& p,
                    const mha_attention_gradients& g);

namespace {

struct Call {
  const mha_attention_problem* problem;
  const mha_attention_gradients* grads;  // NULL in forward
  mha_hopper_variant variant;
  mha_hopper_cut cut;  // of forward
};

template <typename T, mha_hopper_variant kVariant>
mha_status launch_as(mha_context* ctx, const Call& call) {
  return call.grads == nullptr ? forward<T, kVariant>(ctx, *call.problem, call.cut)
                               : backward<T, kVariant>(ctx, *call.problem, *call.grads);
}

mha_status launch_variant(mha_context* ctx, const Call& call) {
  return with_half_type(ctx, call.problem->dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr std::array kVariants = {
        launch_as<T, MHA_HOPPER_PLAIN>, launch_as<T, MHA_HOPPER_DROPOUT>,
        launch_as<T, MHA_HOPPER_GENERAL>, launch_as<T, MHA_HOPPER_BIASED>};
    return kVariants[call.variant](ctx, call);
  });
}

bool packs(const Call& call) {
  return call.variant == MHA_HOPPER_BIASED && mha_hopper_must_pack_bias(call.problem);
}

// Packs the bias, or cuts the keys into parts, or both.
mha_status launch_through_scratch(mha_context* ctx, const void* user) {
  const Call& call = *static_cast<const Call*>(user);
  const int parts = call.cut.parts;
  mha_attention_problem p = *call.problem;
  if (parts > 1) MHA_TRY(mha_hopper_take_parts(ctx, parts, &p));
  if (packs(call)) MHA_TRY(mha_hopper_pack_bias(ctx, &p));
  MHA_TRY(launch_variant(ctx, {&p, call.grads, call.variant, call.cut}));
  return parts > 1 ? mha_hopper_merge_parts(ctx, parts, &p, call.problem) : MHA_OK;
}

mha_status run(mha_context* ctx, const mha_attention_problem* p,
               const mha_attention_gradients* grads) {
  Call call = {p, grads, mha_hopper_variant_of(p, grads != nullptr), {0, 1}};
  if (grads == nullptr) call.cut = mha_hopper_choose_cut(ctx, p, call.variant);
  if (packs(call) || call.cut.parts > 1) {
    if (mha_scratch_affords(ctx, launch_through_scratch, &call))
      return launch_through_scratch(ctx, &call);
    if (packs(call)) call.variant = MHA_HOPPER_GENERAL;
    call.cut.parts = 1;
  }
  return launch_variant(ctx, call);
}

}  // namespace
}  // namespace mha::hopper

mha_status mha_attention_hopper_forward(mha_context* ctx, const mha_attention_problem* problem) {
  return mha::hopper::run(ctx, problem, nullptr);
}

mha_status mha_attention_hopper_backward(mha_context* ctx, const mha_attention_problem* problem,
                                         const mha_attention_gradients* grads) {
  return mha::hopper::run(ctx, problem, grads);
}
