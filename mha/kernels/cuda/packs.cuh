// What the row-wise kernels load and store: a pack of neighbouring columns. It is 16 bytes where
// the layout allows that, and else one element, for which any strides and alignment will do.
#ifndef MHA_KERNELS_CUDA_PACKS_CUH_
#define MHA_KERNELS_CUDA_PACKS_CUH_

#include <initializer_list>

#include "mha/kernels/cuda/numeric.cuh"
#include "mha/kernels/cuda/ptx.cuh"
#include "mha/kernels/rows.h"

namespace mha {

template <int N>
struct Floats {
  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
  __device__ __forceinline__ void operator+=(const Floats& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += other[i];
  }
  __device__ __forceinline__ void operator*=(const Floats& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= other[i];
  }

  float values[N];
};

template <typename T, int N>
struct Pack {
  using Element = T;
  using Values = Floats<N>;
  static constexpr int kSize = N;

  static __device__ __forceinline__ Pack of(const Values& v) {
    if constexpr (N == 1) {
      return {from_float<T>(v[0])};
    } else if constexpr (N == 4) {
      return {bit_cast<uint4>(v)};
    } else {
      return {make_uint4(pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]),
                         pack<T>(v[6], v[7]))};
    }
  }

  __device__ __forceinline__ Values floats() const {
    if constexpr (N == 1) {
      return {{to_float(bits)}};
    } else if constexpr (N == 4) {
      return bit_cast<Values>(bits);
    } else {
      const float2 a = unpack<T>(bits.x), b = unpack<T>(bits.y);
      const float2 c = unpack<T>(bits.z), d = unpack<T>(bits.w);
      return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
    }
  }

  std::conditional_t<N == 1, T, uint4> bits;
};

// N floats as packs of f32, the form in which they move through shared memory.
template <int N>
using FloatPack = Pack<float, N == 1 ? 1 : 4>;

template <int N>
__device__ __forceinline__ void store_floats(FloatPack<N>* to, int stride, const Floats<N>& v) {
  if constexpr (N == 8) {
    to[0].bits = FloatPack<N>::of({{v[0], v[1], v[2], v[3]}}).bits;
    to[stride].bits = FloatPack<N>::of({{v[4], v[5], v[6], v[7]}}).bits;
  } else {
    to->bits = FloatPack<N>::of(v).bits;
  }
}

template <int N>
__device__ __forceinline__ Floats<N> load_floats(const FloatPack<N>* from, int stride) {
  const auto low = FloatPack<N>{from[0].bits}.floats();
  if constexpr (N == 8) {
    const auto high = FloatPack<N>{from[stride].bits}.floats();
    return {{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}};
  } else {
    return low;
  }
}

// One row of a tensor in global memory.
template <typename P>
class Row {
 public:
  using T = typename P::Element;
  using Values = typename P::Values;

  __device__ __forceinline__ Row(const mha_rows& rows, uint32_t row)
      : data_(static_cast<T*>(rows.data) + mha_row_start(&rows, row)),
        step_(rows.step),
        stride_(static_cast<int64_t>(rows.stride)) {}

  // The row so many further down, in a tensor without gaps.
  __device__ __forceinline__ Row below(int rows) const {
    Row row = *this;
    row.data_ += rows * stride_;
    return row;
  }

  __device__ __forceinline__ T* element(int64_t column) const {
    return data_ + (P::kSize == 1 ? column * step_ : column);
  }
  __device__ __forceinline__ P* address(int64_t column) const {
    return reinterpret_cast<P*>(element(column));
  }
  __device__ __forceinline__ P load(int64_t column) const { return {address(column)->bits}; }
  __device__ __forceinline__ void store(int64_t column, P pack) const {
    address(column)->bits = pack.bits;
  }
  __device__ __forceinline__ void store(int64_t column, Values v, bool accumulate = false) const {
    if (accumulate) v += load(column).floats();
    store(column, P::of(v));
  }

 private:
  T* data_;
  int64_t step_, stride_;
};

// From a tensor that has either the pack's type or f32, as parameters and additive masks do.
template <typename P>
__device__ __forceinline__ typename P::Values load_either(const mha_rows& rows, int64_t start,
                                                          int64_t column) {
  using T = typename P::Element;
  const int64_t index = start + (P::kSize == 1 ? column * rows.step : column);
  if (std::is_same_v<T, float> || rows.dtype != MHA_F32) {
    return P{reinterpret_cast<const P*>(static_cast<const T*>(rows.data) + index)->bits}.floats();
  }
  const float* data = static_cast<const float*>(rows.data) + index;
  return load_floats<P::kSize>(reinterpret_cast<const FloatPack<P::kSize>*>(data), 1);
}

// From a vector that has the pack's type.
template <typename P>
__device__ __forceinline__ P load_vector(const mha_rows& vector, int64_t column) {
  const auto* data = static_cast<const typename P::Element*>(vector.data);
  return {reinterpret_cast<const P*>(data + (P::kSize == 1 ? column * vector.step : column))->bits};
}

template <typename P>
__device__ __forceinline__ typename P::Values load_parameter(const mha_rows& vector,
                                                             int64_t column) {
  return load_either<P>(vector, 0, column);
}

// Bit i keeps column + i, as far as the end of a pack.
__device__ __forceinline__ uint32_t keep_bits(const mha_row_dropout& dropout, mha_random_key key,
                                              uint32_t row, int64_t column) {
  const uint64_t global = dropout.column_offset + column;
  return mha_keep_8_columns(key, dropout.threshold, dropout.row_offset + row, global / 8) >>
         global % 8;
}

template <int N>
__device__ __forceinline__ void drop(const mha_row_dropout& dropout, mha_random_key key,
                                     uint32_t row, int64_t column, Floats<N>& v) {
  if (!dropout.active) return;
  if constexpr (N == 8) {
    // The decisions of mha_keep_8_columns, with each 16 bits compared at the top of a word.
    const mha_words random =
        mha_random_8_columns(key, dropout.row_offset + row, (dropout.column_offset + column) / 8);
    const uint32_t last_kept = (dropout.threshold << 16) - 1;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t bits = random.word[i / 2] << (i % 2 == 0 ? 16 : 0);
      v[i] = bits <= last_kept ? v[i] * dropout.scale : 0;
    }
  } else {
    const uint32_t keep = keep_bits(dropout, key, row, column);
#pragma unroll
    for (int i = 0; i < N; ++i) v[i] = (keep >> i & 1) != 0 ? v[i] * dropout.scale : 0;
  }
}

__device__ __forceinline__ float sigmoid(float x) {
  return fast_reciprocal(1 + fast_exp2(-kLog2E * x));
}

// ---- On the host

inline int wide_pack_size(mha_dtype dtype) { return dtype == MHA_F32 ? 4 : 8; }

// Whether every row of these tensors is a whole number of aligned packs of `size` columns.
inline bool has_whole_packs(int64_t size, int64_t width,
                            std::initializer_list<const mha_rows*> tensors) {
  bool whole = width % size == 0;
  for (const mha_rows* t : tensors) {
    if (!mha_has(t)) continue;
    const int64_t alignment = mha_min(16, size * static_cast<int64_t>(mha_dtype_size(t->dtype)));
    whole = whole && t->step == 1 && (t->stride | t->gap[0] | t->gap[1]) % size == 0 &&
            mha_is_aligned(t->data, alignment);
  }
  return whole;
}

// Calls run(P()) with the wide or the one-element pack of a dtype.
template <typename Run>
mha_status with_pack(mha_context* ctx, mha_dtype dtype, bool wide, Run run) {
  return with_float_type(ctx, dtype, [&](auto zero) {
    using T = decltype(zero);
    return wide ? run(Pack<T, 16 / sizeof(T)>()) : run(Pack<T, 1>());
  });
}

// The same, with the widest pack that suits the tensors. The first one gives the dtype.
template <typename Run>
mha_status with_pack_for(mha_context* ctx, int64_t width, uint64_t column_offset,
                         std::initializer_list<const mha_rows*> tensors, Run run) {
  const mha_dtype dtype = (*tensors.begin())->dtype;
  const int size = wide_pack_size(dtype);
  return with_pack(ctx, dtype, column_offset % size == 0 && has_whole_packs(size, width, tensors),
                   run);
}

}  // namespace mha

#endif  // MHA_KERNELS_CUDA_PACKS_CUH_
