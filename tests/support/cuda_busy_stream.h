// A stream for a CUDA context that the default stream does not wait for, and that can be kept busy.
// Work that goes to another stream by mistake then runs before what was queued here.
#ifndef MHA_TESTS_SUPPORT_CUDA_BUSY_STREAM_H_
#define MHA_TESTS_SUPPORT_CUDA_BUSY_STREAM_H_

#include "mha/context.h"

namespace mha_test {

class BusyStream {
 public:
  // The context uses the new stream for as long as this lives.
  explicit BusyStream(mha_context* ctx);
  ~BusyStream();
  BusyStream(const BusyStream&) = delete;
  BusyStream& operator=(const BusyStream&) = delete;

  // Queues some milliseconds of work; nothing on the simulator, which ends each launch at once.
  mha_status delay();

 private:
  mha_context* ctx_;
  void* stream_ = nullptr;
  void* ballast_ = nullptr;
};

}  // namespace mha_test

#endif  // MHA_TESTS_SUPPORT_CUDA_BUSY_STREAM_H_
