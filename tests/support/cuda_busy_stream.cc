#include "tests/support/cuda_busy_stream.h"

#include <gtest/gtest.h>

#ifdef MHA_WITH_CUDA
#include <cuda_runtime_api.h>

#include "tests/simulator/simulator.h"

namespace mha_test {

BusyStream::BusyStream(mha_context* ctx) : ctx_(ctx) {
  EXPECT_EQ(mha_context_synchronize(ctx), MHA_OK);  // The new stream waits for nothing.
  cudaStream_t stream = nullptr;
  EXPECT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  stream_ = stream;
  EXPECT_EQ(mha_context_set_stream(ctx, stream), MHA_OK);
}

BusyStream::~BusyStream() {
  EXPECT_EQ(cudaStreamSynchronize(static_cast<cudaStream_t>(stream_)), cudaSuccess);
  EXPECT_EQ(mha_context_set_stream(ctx_, nullptr), MHA_OK);
  cudaFree(ballast_);
  cudaStreamDestroy(static_cast<cudaStream_t>(stream_));
}

mha_status BusyStream::delay() {
  if (mha::simulator::controls() != nullptr) return MHA_OK;
  constexpr size_t kBytes = size_t{512} << 20;
  if (ballast_ == nullptr && cudaMalloc(&ballast_, kBytes) != cudaSuccess) return MHA_OUT_OF_MEMORY;
  for (int i = 0; i < 100; ++i) MHA_TRY(mha_context_fill(ctx_, ballast_, i, kBytes));
  return MHA_OK;
}

}  // namespace mha_test

#else
namespace mha_test {

BusyStream::BusyStream(mha_context* ctx) : ctx_(ctx) { ADD_FAILURE() << "this build has no CUDA"; }
BusyStream::~BusyStream() { (void)ctx_, (void)stream_, (void)ballast_; }
mha_status BusyStream::delay() { return MHA_UNSUPPORTED; }

}  // namespace mha_test
#endif
