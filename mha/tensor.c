#include "mha/tensor.h"

#include "mha/private/size.h"

static const struct {
  const char* name;
  size_t size;
} kDtypes[] = {{"absent", 0}, {"f32", 4}, {"f16", 2}, {"bf16", 2}, {"i32", 4},
               {"i64", 8},    {"i8", 1},  {"u8", 1},  {"bool", 1}};

static bool is_known(mha_dtype dtype) {
  return dtype >= 0 && (size_t)dtype < sizeof kDtypes / sizeof kDtypes[0];
}

size_t mha_dtype_size(mha_dtype dtype) { return is_known(dtype) ? kDtypes[dtype].size : 0; }

const char* mha_dtype_name(mha_dtype dtype) {
  return is_known(dtype) ? kDtypes[dtype].name : "unknown";
}

static mha_tensor malformed(mha_tensor tensor) {
  if (tensor.dtype != MHA_ABSENT) tensor.rank = -1;
  return tensor;
}

static bool is_rank(int32_t rank) { return rank >= 0 && rank <= MHA_MAX_RANK; }

static bool has_axis(const mha_tensor* tensor, int32_t axis) {
  return tensor->dtype != MHA_ABSENT && is_rank(tensor->rank) && axis >= 0 && axis < tensor->rank;
}

// The stride of the axis before one with this stride and extent.
static int64_t stride_over(int64_t stride, int64_t extent) {
  return extent > 0 ? mha_size_mul(stride, extent) : stride;
}

// Extents beyond the rank are 0. It has no loop, so that the view is written once and in place:
// callers build several for each call.
static inline mha_tensor row_major(const void* data, mha_dtype dtype, int32_t rank, int64_t n0,
                                   int64_t n1, int64_t n2, int64_t n3) {
  const int64_t s2 = stride_over(1, n3);
  const int64_t s1 = stride_over(s2, n2);
  const int64_t s0 = stride_over(s1, n1);
  return (mha_tensor){(void*)data,
                      dtype,
                      rank,
                      {n0, n1, n2, n3},
                      {rank > 0 ? s0 : 0, rank > 1 ? s1 : 0, rank > 2 ? s2 : 0, rank > 3 ? 1 : 0}};
}

mha_tensor mha_tensor_nd(const void* data, mha_dtype dtype, int32_t rank, const int64_t* shape) {
  if (!is_rank(rank) || (rank > 0 && shape == NULL)) {
    return malformed((mha_tensor){.data = (void*)data, .dtype = dtype, .rank = rank});
  }
  int64_t n[MHA_MAX_RANK] = {0};
  for (int32_t axis = 0; axis < rank; ++axis) n[axis] = shape[axis];
  return row_major(data, dtype, rank, n[0], n[1], n[2], n[3]);
}

mha_tensor mha_tensor_1d(const void* data, mha_dtype dtype, int64_t n0) {
  return row_major(data, dtype, 1, n0, 0, 0, 0);
}

mha_tensor mha_tensor_2d(const void* data, mha_dtype dtype, int64_t n0, int64_t n1) {
  return row_major(data, dtype, 2, n0, n1, 0, 0);
}

mha_tensor mha_tensor_3d(const void* data, mha_dtype dtype, int64_t n0, int64_t n1, int64_t n2) {
  return row_major(data, dtype, 3, n0, n1, n2, 0);
}

mha_tensor mha_tensor_4d(const void* data, mha_dtype dtype, int64_t n0, int64_t n1, int64_t n2,
                         int64_t n3) {
  return row_major(data, dtype, 4, n0, n1, n2, n3);
}

mha_tensor mha_tensor_slice(mha_tensor tensor, int32_t axis, int64_t start, int64_t count) {
  if (!has_axis(&tensor, axis) || start < 0 || count < 0 || start > tensor.shape[axis] ||
      count > tensor.shape[axis] - start) {
    return malformed(tensor);
  }
  const int64_t elements = mha_size_mul(start, tensor.stride[axis]);
  const int64_t bytes = mha_size_mul(elements, (int64_t)mha_dtype_size(tensor.dtype));
  if (bytes == MHA_TOO_LARGE) return malformed(tensor);
  tensor.data = mha_offset_pointer(tensor.data, bytes);
  tensor.shape[axis] = count;
  return tensor;
}

mha_tensor mha_tensor_select(mha_tensor tensor, int32_t axis, int64_t index) {
  tensor = mha_tensor_slice(tensor, axis, index, 1);
  if (!has_axis(&tensor, axis)) return tensor;
  --tensor.rank;
  for (; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = tensor.shape[axis + 1];
    tensor.stride[axis] = tensor.stride[axis + 1];
  }
  tensor.shape[tensor.rank] = tensor.stride[tensor.rank] = 0;
  return tensor;
}

mha_tensor mha_tensor_transpose(mha_tensor tensor, int32_t axis_a, int32_t axis_b) {
  if (!has_axis(&tensor, axis_a) || !has_axis(&tensor, axis_b)) return malformed(tensor);
  mha_tensor result = tensor;
  result.shape[axis_a] = tensor.shape[axis_b];
  result.shape[axis_b] = tensor.shape[axis_a];
  result.stride[axis_a] = tensor.stride[axis_b];
  result.stride[axis_b] = tensor.stride[axis_a];
  return result;
}

mha_tensor mha_tensor_reshape(mha_tensor tensor, int32_t rank, const int64_t* shape) {
  if (tensor.dtype == MHA_ABSENT) return tensor;
  mha_tensor result = mha_tensor_nd(tensor.data, tensor.dtype, rank, shape);
  const int64_t count = mha_tensor_count(tensor);
  if (count < 0 || count != mha_tensor_count(result)) return malformed(result);
  if (count == 0) return result;

  // From the innermost axis out, each new axis is cut from a run of evenly spaced elements. When
  // the run does not divide, the next old axis has to continue it.
  int32_t old_axis = tensor.rank;
  int64_t run = 1;
  int64_t step = 1;
  for (int32_t axis = rank - 1; axis >= 0; --axis) {
    while (run % shape[axis] != 0) {
      --old_axis;
      if (tensor.shape[old_axis] == 1) continue;
      if (run == 1) step = tensor.stride[old_axis];
      if (tensor.stride[old_axis] != mha_size_mul(step, run)) return malformed(result);
      run *= tensor.shape[old_axis];
    }
    result.stride[axis] = step;
    step = mha_size_mul(step, shape[axis]);
    run /= shape[axis];
  }
  return result;
}

mha_tensor mha_tensor_broadcast(mha_tensor tensor, int32_t rank, const int64_t* shape) {
  if (tensor.dtype == MHA_ABSENT) return tensor;
  mha_tensor result = mha_tensor_nd(tensor.data, tensor.dtype, rank, shape);
  if (!is_rank(tensor.rank) || result.rank < tensor.rank) return malformed(result);
  for (int32_t axis = 0; axis < result.rank; ++axis) {
    const int32_t old_axis = axis - (rank - tensor.rank);
    const bool repeats = old_axis < 0 || tensor.shape[old_axis] == 1;
    if (!repeats && tensor.shape[old_axis] != shape[axis]) return malformed(result);
    result.stride[axis] = repeats ? 0 : tensor.stride[old_axis];
  }
  return result;
}

int64_t mha_tensor_count(mha_tensor tensor) {
  if (tensor.dtype == MHA_ABSENT) return 0;
  if (!is_rank(tensor.rank)) return -1;
  int64_t count = 1;
  bool empty = false;
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) {
      empty = true;
    } else {
      count = mha_size_mul(count, tensor.shape[axis]);
    }
  }
  if (count == MHA_TOO_LARGE) return -1;
  return empty ? 0 : count;
}

size_t mha_tensor_bytes(mha_tensor tensor) {
  const int64_t count = mha_tensor_count(tensor);
  return count < 0 ? SIZE_MAX : (size_t)count * mha_dtype_size(tensor.dtype);
}

bool mha_tensor_is_contiguous(mha_tensor tensor) {
  const int64_t count = mha_tensor_count(tensor);
  if (count <= 0) return count == 0;
  int64_t stride = 1;
  for (int32_t axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.stride[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}
