// Attention backward on Hopper, for heads up to 128 wide.
//
// A work item is 128 keys of one key head, 64 for each computing warpgroup, whose dk and dv stay in
// registers. A step is one tile of queries. Scores are held transposed, keys along the rows, so
// that p and ds feed the next products straight from registers:
//
//   s = k * q',  p = exp(s - lse)        dv += p * dout
//   dp = v * dout',  ds = p * (dp - delta)     dk += ds * q
//
// Only dq = ds' * k needs both warpgroups' ds, and goes through shared memory. The scale and the
// dropout's factor wait until the results are stored.
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_CUH_

#include "mha/kernels/cuda/attention/hopper_backward_feed.cuh"

namespace mha::hopper {

template <typename S>
class BackwardWarp {
  using T = typename S::T;
  static constexpr int kCount = S::kQueries / 2;  // scores of a thread

 public:
  __device__ __forceinline__ BackwardWarp(const BackwardParams& params, BackwardShared<S>& shared)
      : params_(params), p_(params.problem), shared_(shared), warp_(warp_index() - 4) {}

  __device__ __forceinline__ void run() {
    for (; shared_.queue.wait(item_); item_.advance()) {
#pragma unroll
      for (int i = 0; i < S::kDim / 2; ++i) dk_[i] = dv_[i] = 0.0F;
      Steps<S::kQueries> steps(params_, work());
      if (steps.remain()) {
        begin_item();
        do {
          step(steps);
          steps.advance();
        } while (steps.remain());
        keys_at_.advance();
      }
      store_keys();
      shared_.queue.release(item_);
    }
  }

 private:
  __device__ __forceinline__ int group() const { return warp_ / 4; }
  __device__ __forceinline__ const Work& work() const { return shared_.queue[item_]; }
  __device__ __forceinline__ int first_key() const { return work().first + 16 * warp_; }

  __device__ __forceinline__ void begin_item() {
    clear_ = {uniform(work().clear.begin), uniform(work().clear.end)};
    shared_.v_ring.wait_full(keys_at_);
    shared_.k_ring.wait_full(keys_at_);
    clear_padded_keys(p_, work().sequence, work().first, shared_.k, shared_.v);
  }

  __device__ __forceinline__ void step(const Steps<S::kQueries>& steps) {
    shared_.stage_ring.wait_full(stage_);
    auto& q = shared_.q[stage_.slot];
    auto& dout = shared_.dout[stage_.slot];
    clear_padded_queries(p_, work().sequence, steps.token, q, dout);
    uint32_t weights[kCount / 2];
    uint32_t dscores[kCount / 2];
    find_dscores(steps, weights, dscores);
    if (steps.is_last()) shared_.v_ring.release(keys_at_);

    shared_.dscores_ring.wait_empty(dscores_at_);
#pragma unroll
    for (int i = 0; i < kCount / 2; i += 4) {
      store_matrices(shared_.dscores.block(16 * warp_, i / 4), dscores[i], dscores[i + 1],
                     dscores[i + 2], dscores[i + 3]);
    }
    fence_async_shared();
    shared_.dscores_ring.publish(dscores_at_);

    // dv's product covers the wait for the other warpgroup, and dk's the handing over of dq.
    float dq[32];
    multiply<T>(dv_, weights, dout, true);
    shared_.dscores_ring.wait_full(dscores_at_);
    multiply_columns<T>(dq, shared_.dscores, query_piece(), shared_.k,
                        S::kDim > 64 ? dim_piece() : 0);
    multiply<T>(dk_, dscores, q, true);
    wgmma_wait<1>();
    pin_all(dq);
    shared_.dscores_ring.release(dscores_at_);
    dscores_at_.advance();
    if (steps.is_last()) shared_.k_ring.release(keys_at_);
    hand_over(dq, steps);
    wgmma_wait<0>();
    pin_all(dk_);
    pin_all(dv_);
    shared_.stage_ring.release(stage_);
    stage_.advance();
  }

  // Which 64 queries and which 64 columns of a step's dq are this warpgroup's.
  __device__ __forceinline__ int query_piece() const { return S::kQueries > 64 ? group() : 0; }
  __device__ __forceinline__ int dim_piece() const { return S::kQueries > 64 ? 0 : group(); }

  __device__ __forceinline__ Fragment<kCount, true> fragment(
      const Steps<S::kQueries>& steps) const {
    return {work().sequence.batch, steps.head, first_key(), steps.token};
  }

  // Whether every score of a step is visible. For queries beyond the length an lse of +inf is not
  // enough where there is a bias, which may hold NaN for them.
  __device__ __forceinline__ bool is_whole(const Steps<S::kQueries>& steps) const {
    return contains(clear_, steps.token) && steps.token + S::kQueries <= work().sequence.queries;
  }

  __device__ __forceinline__ void find_dscores(const Steps<S::kQueries>& steps,
                                               uint32_t (&weights)[kCount / 2],
                                               uint32_t (&dscores)[kCount / 2]) {
    const TermsByColumn<S::kQueries> terms = {
        shared_.terms[stage_.slot], shared_.keep[stage_.slot].words, 16 * warp_ + lane_index() / 4};
    const auto visible = [&] {
      return visible_queries(p_, work().sequence, first_key(), steps.token);
    };
    float p[kCount];
    float dp[kCount];
    multiply_rows<T>(p, shared_.k, 64 * group(), shared_.q[stage_.slot]);
    if constexpr (S::kBiased) {
      multiply_rows<T>(dp, shared_.v, 64 * group(), shared_.dout[stage_.slot]);
      wgmma_wait<1>();
      pin_all(p);
      make_biased_scores(p, steps, terms);
      if (!is_whole(steps)) hide(p, visible());
      exponentiate(p, kLog2E, terms);
      wgmma_wait<0>();
      pin_all(dp);
      differentiate(p, dp, terms, S::drops(p_));
      if (params_.grads.bias.data != nullptr) {
        store_dbias<T>(params_.grads, fragment(steps), visible(), dp, p_.keep_scale);
      }
    } else if constexpr (S::kGeneral) {
      const Fragment<kCount, true> at = fragment(steps);
      const Visible shown = is_whole(steps) ? Visible{~0U, ~0U} : visible();
      uint32_t flatness[kCount / 2] = {};
      exponentiate_general<T>(p, flatness, p_, work().sequence, at, shown, terms);
      multiply_rows<T>(dp, shared_.v, 64 * group(), shared_.dout[stage_.slot]);
      wgmma_wait<0>();
      pin_all(dp);
      differentiate_general<T>(p, dp, flatness, p_, &params_.grads, at, shown, terms);
    } else {
      multiply_rows<T>(dp, shared_.v, 64 * group(), shared_.dout[stage_.slot]);
      wgmma_wait<1>();
      pin_all(p);
      if (!contains(clear_, steps.token)) hide(p, visible());
      exponentiate(p, params_.log2_scale, terms);
      wgmma_wait<0>();
      pin_all(dp);
      differentiate<S::kMayDrop>(p, dp, terms);
    }
    pack_all<T>(weights, p);
    pack_all<T>(dscores, dp);
  }

  __device__ __forceinline__ void make_biased_scores(float (&scores)[kCount],
                                                     const Steps<S::kQueries>& steps,
                                                     const TermsByColumn<S::kQueries>& terms) {
    if (p_.bias.data != nullptr) {
      shared_.bias_ring.wait_full(bias_at_);
      shared_.bias.template add_to<T, true>(scores, warp_, p_.scale, [&](int i) {
        return pack<T>(terms.bias_shift(i), terms.bias_shift(i + 1));
      });
      shared_.bias_ring.release_after_loads(bias_at_);
      bias_at_.advance();
    } else {
      scale_all(scores, p_.scale);
    }
    if (p_.alibi_slopes.data != nullptr) add_alibi(scores, p_, work().sequence, fragment(steps));
  }

  // Gives the step's share of dq to a carrier, or finishes dq.
  __device__ __forceinline__ void hand_over(float (&dq)[32], const Steps<S::kQueries>& steps) {
    if (params_.grads.q.data == nullptr) return;
    shared_.share_ring.wait_full(share_at_);
    auto& mine = shared_.shares[share_at_.slot].values[warp_];
    const ShareRole role = shared_.roles[share_at_.slot];
    if (role == kPassOn) {
#pragma unroll
      for (int i = 0; i < 32; i += 4) {
        mine[i / 4][lane_index()] = make_float4(dq[i], dq[i + 1], dq[i + 2], dq[i + 3]);
      }
      fence_async_shared();
    } else {
      if (role == kFinishSum) {
#pragma unroll
        for (int i = 0; i < 32; i += 4) {
          const float4 sum = mine[i / 4][lane_index()];
          dq[i] += sum.x;
          dq[i + 1] += sum.y;
          dq[i + 2] += sum.z;
          dq[i + 3] += sum.w;
        }
      }
      __syncwarp();
      const mha_sequence& s = work().sequence;
      const int query = steps.token + 64 * query_piece() + 16 * (warp_ % 4);
      Rows<T> to = rows_of<T>(params_.grads.q, s.batch, steps.head, s.query_start + query,
                              s.queries - query, p_.dim - 64 * dim_piece());
      to.first += 64 * dim_piece();
      const float factor = p_.scale * p_.keep_scale;
      store_rows(to, dq, factor, factor, reinterpret_cast<Staging&>(mine));
    }
    shared_.share_ring.release(share_at_);
    share_at_.advance();
  }

  __device__ __forceinline__ void store_keys() {
    // The warp's own rows of dscores serve for staging, once the other warpgroup has read them.
    shared_.dscores_ring.wait_empty(dscores_at_);
    auto& staging = *reinterpret_cast<Staging*>(shared_.dscores.chunks[0][16 * warp_]);
    const mha_sequence& s = work().sequence;
    const auto store = [&](const mha_token_view& view, const auto& values, int dim, float factor) {
      if (view.data == nullptr) return;
      store_rows(rows_of<T>(view, s.batch, work().head, s.key_start + first_key(),
                            s.keys - first_key(), dim),
                 values, factor, factor, staging);
    };
    store(params_.grads.v, dv_, p_.value_dim, p_.keep_scale);
    store(params_.grads.k, dk_, p_.dim, p_.scale * p_.keep_scale);
  }

  const BackwardParams& params_;
  const mha_attention_problem& p_;
  BackwardShared<S>& shared_;
  const int warp_;  // among the computing warps

  WorkQueue::Place item_;
  Cursor<1> keys_at_, dscores_at_, bias_at_;
  Cursor<S::kStages> stage_;
  Cursor<S::kShares> share_at_;
  mha_interval clear_ = {};

  float dk_[S::kDim / 2] = {};
  float dv_[S::kDim / 2] = {};
};

template <typename S>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  if constexpr (kHasWgmma) {
    auto& shared = *shared_memory<BackwardShared<S>>();
    const bool carries = params.grads.q.data != nullptr;
    if (threadIdx.x == 0) {
      prefetch_tensor_map(&params.q_map);
      prefetch_tensor_map(&params.k_map);
      prefetch_tensor_map(&params.v_map);
      prefetch_tensor_map(&params.dout_map);
      const bool drops = S::drops(params.problem);
      shared.k_ring.init(1, 8);
      shared.v_ring.init(1, 8);
      shared.dscores_ring.init(8, 8);
      shared.stage_ring.init(drops ? 3 : 1, 8);
      shared.share_ring.init(1, 8);
      if constexpr (S::kBiased) {
        if (params.problem.bias.data != nullptr) prefetch_tensor_map(&params.bias_map);
        shared.bias_ring.init(1, 8);
      }
      shared.queue.init(8 + 2 + (carries ? 2 : 0));
      fence_async_shared();
    }
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();

    if (warp_index() < 4) {
      shrink_registers<S::kFeedRegisters>();
      if (warp_index() < 2) {
        feed_backward<S>(params, shared);
      } else if (carries) {
        carry_shares<S>(params, shared);
      }
    } else {
      grow_registers<(504 - S::kFeedRegisters) / 2>();
      BackwardWarp<S>(params, shared).run();
    }
  }
}

template <typename S>
mha_status launch_backward(mha_context* ctx, const mha_attention_problem& p,
                           const mha_attention_gradients& g) {
  const bool needs_sums = g.q.data != nullptr && p.keys.max_length > S::kKeys;
  return run_backward<S>(
      ctx, p, g, needs_sums ? sizeof(Share) : 0, [&](const BackwardParams& params) {
        return launch_persistent<BackwardShared<S>>(ctx, backward_kernel<S>, params);
      });
}

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_BACKWARD_CUH_
