// What every public layer owes when things go wrong.
#include <algorithm>
#include <cmath>
#include <future>

#include "tests/simulator/simulator.h"
#include "tests/support/cuda_busy_stream.h"
#include "tests/support/cuda_graph.h"
#include "tests/support/samples.h"

namespace mha_test {
namespace {

using Robustness = BackendTest;
MHA_ON_EVERY_BACKEND(Robustness);

Array reference_results(Backend backend, const std::string& name) {
  Tester tester(backend);
  Sample sample(&tester, name);
  EXPECT_TRUE(tester.ok(sample.run()));
  return sample.results();
}

// The tester's destructor finds leaks.
void expect_recovery(Sample* sample, const Array& expected) {
  Tester& t = sample->t;
  EXPECT_STRNE(mha_context_error(t.ctx), "");
  EXPECT_EQ(mha_scratch_mark(t.ctx), 0U);
  EXPECT_FALSE(mha_scratch_is_measuring(t.ctx));
  ASSERT_TRUE(t.ok(sample->run()));
  EXPECT_TRUE(is_same(sample->results(), expected));
}

TEST_P(Robustness, EachAllocationFailsOnce) {
  int failures = 0;
  for (const std::string& name : Sample::names()) {
    const Array expected = reference_results(backend, name);
    for (int64_t successes = 0;; ++successes, ++failures) {
      SCOPED_TRACE(name + ", allocation " + std::to_string(successes));
      Tester tester(backend);
      Sample sample(&tester, name);
      const int64_t before = tester.allocation_count();
      tester.fail_allocation_after(successes);
      const mha_status status = sample.run();
      if (status == MHA_OK) {
        EXPECT_EQ(tester.allocation_count() - before, successes) << "a failure went unreported";
        break;
      }
      ASSERT_EQ(status, MHA_OUT_OF_MEMORY) << mha_context_error(tester.ctx);
      expect_recovery(&sample, expected);
    }
  }
  EXPECT_GE(failures, 5);
}

TEST_P(Robustness, EachDeviceCallFailsOnce) {
  if (!on_simulator()) GTEST_SKIP() << "only the simulator can make a device call fail";
  mha::simulator::Controls& controls = *mha::simulator::controls();
  for (const std::string& name : Sample::names()) {
    // Hopper's large tiles are slow to simulate, and attention's own sample covers its calls.
    const mha::simulator::Pose pose(name == "attention" ? mha::simulator::kHopper
                                                        : mha::simulator::kAda);
    const Array expected = reference_results(backend, name);
    for (int64_t call = 1;; ++call) {
      SCOPED_TRACE(name + ", device call " + std::to_string(call));
      Tester tester(backend);
      Sample sample(&tester, name);
      controls.fail_call = call;
      const mha_status status = sample.run();
      const bool has_failed = controls.fail_call == 0;
      controls.fail_call = 0;
      if (!has_failed) {
        EXPECT_EQ(status, MHA_OK);
        EXPECT_GT(call, 1);
        break;
      }
      EXPECT_TRUE(status == MHA_DEVICE_ERROR || status == MHA_OUT_OF_MEMORY)
          << mha_status_name(status) << ": " << mha_context_error(tester.ctx);
      expect_recovery(&sample, expected);
    }
  }
}

TEST_P(Robustness, WarmCallsNeitherAllocateNorDependOnTheScratch) {
  for (const std::string& name : Sample::names()) {
    SCOPED_TRACE(name);
    Sample sample(this, name);
    ASSERT_TRUE(ok(sample.run()));
    const Array expected = sample.results();
    const int64_t allocations = allocation_count();
    for (const auto& call : sample.calls) {
      dirty_scratch();
      ASSERT_TRUE(ok(call()));
    }
    EXPECT_TRUE(is_same(sample.results(), expected));
    EXPECT_EQ(allocation_count(), allocations);
    clear();
  }
}

// A server hands its contexts to workers, which may never have called CUDA.
TEST_P(Robustness, EachCallMayBeTheFirstOfItsThread) {
  for (const std::string& name : Sample::names()) {
    SCOPED_TRACE(name);
    Sample sample(this, name);
    ASSERT_TRUE(ok(sample.run()));
    const auto results_of = [&](std::launch where) {
      for (const mha_tensor& t : sample.outputs) write(t, Array::full({mha_tensor_count(t)}, 1));
      for (const auto& call : sample.calls) EXPECT_TRUE(ok(std::async(where, call).get()));
      return sample.results();
    };
    const Array on_this_thread = results_of(std::launch::deferred);
    EXPECT_TRUE(is_same(results_of(std::launch::async), on_this_thread));
    clear();
  }
}

// A context remembers what the driver calls its kernels, and that holds in one CUcontext only.
TEST_P(Robustness, TheThreadAndTheStreamMayBeInAnotherCudaContext) {
  if (!on_simulator()) GTEST_SKIP() << "only the simulator offers a second CUcontext";
  int& current = mha::simulator::controls()->context;
  Sample sample(this, "attention");
  const Array expected = reference_results(backend, "attention");
  for (const auto& [of_thread, of_stream] : {std::pair(1, 1), {0, 0}, {0, 1}, {1, 0}, {0, 0}}) {
    current = of_stream;
    const BusyStream stream(ctx);
    current = of_thread;
    for (const mha_tensor& t : sample.outputs) write(t, Array::full({mha_tensor_count(t)}, 1));
    EXPECT_TRUE(ok(sample.run())) << "thread in " << of_thread << ", stream in " << of_stream;
    EXPECT_TRUE(is_same(sample.results(), expected));
  }
}

// Makes a sample's calls on copies of its inputs, which hold NaN but from just before the calls to
// just after them, in the order of the context's stream.
class FleetingInputs {
 public:
  explicit FleetingInputs(Sample* sample) : sample_(*sample) {
    for (mha_tensor* field : sample->tensors) {
      const auto is_it = [&](const mha_tensor& t) { return t.data == field->data; };
      if ((field->dtype != MHA_F32 && field->dtype != MHA_BF16) ||
          std::any_of(sample->outputs.begin(), sample->outputs.end(), is_it)) {
        continue;
      }
      const mha_tensor original = *field;
      field->data = sample->t.bytes(mha_tensor_bytes(original));
      inputs_.push_back({original, field->data});
    }
  }

  mha_status run() const {
    mha_context* ctx = sample_.t.ctx;
    for (const auto& [original, copy] : inputs_) {
      MHA_TRY(mha_context_copy(ctx, copy, original.data, mha_tensor_bytes(original)));
    }
    for (const auto& call : sample_.calls) MHA_TRY(call());
    for (const auto& [original, copy] : inputs_) {
      MHA_TRY(mha_context_fill(ctx, copy, 0xFF, mha_tensor_bytes(original)));
    }
    return MHA_OK;
  }

 private:
  Sample& sample_;
  std::vector<std::pair<mha_tensor, void*>> inputs_;
};

TEST_P(Robustness, EveryLaunchWaitsForLateInputsOnTheContextsStream) {
  if (on_cpu()) GTEST_SKIP() << "the CPU has no streams";
  for (const std::string& name : Sample::names()) {
    SCOPED_TRACE(name);
    Sample sample(this, name);
    const auto results_of = [&](const std::function<mha_status()>& run) {
      for (const mha_tensor& t : sample.outputs) write(t, Array::full({mha_tensor_count(t)}, 1));
      dirty_scratch();
      EXPECT_TRUE(ok(run()));
      return sample.results();
    };
    const Array expected = results_of([&] { return sample.run(); });
    const FleetingInputs late(&sample);
    const auto behind_a_delay = [&] {
      BusyStream stream(ctx);
      MHA_TRY(stream.delay());
      return late.run();
    };
    EXPECT_TRUE(is_same(results_of(behind_a_delay), expected));
    {
      Graph graph(ctx);
      ASSERT_EQ(graph.capture([&] { return late.run(); }), MHA_OK) << mha_context_error(ctx);
      EXPECT_TRUE(is_same(results_of([&] { return graph.replay(); }), expected));
    }
    clear();
  }
}

// Gives fields of a sample values that are likely to be wrong, and puts them back at its end.
class Spoiler {
 public:
  Spoiler(Sample* sample, Random* random) : sample_(*sample), random_(*random) {}
  ~Spoiler() {
    for (; !undo_.empty(); undo_.pop_back()) undo_.back()();
  }

  void spoil() {
    const int64_t kind = random_.integer(0, 9);
    if (kind == 0 && !sample_.integers.empty()) {
      keep(sample_.integers) = integer();
    } else if (kind == 1 && !sample_.floats.empty()) {
      keep(sample_.floats) = pick<float>({NAN, INFINITY, -INFINITY, -1, 0, 1, 1e38F, 1e-44F});
    } else if (kind == 2 && !sample_.enums.empty()) {
      keep(sample_.enums) = small_integer();
    } else if (kind == 3 && !sample_.flags.empty()) {
      keep(sample_.flags) = random_.chance(0.5);
    } else {
      spoil_tensor(keep(sample_.tensors));
    }
  }

 private:
  template <typename T>
  T pick(const std::vector<T>& values) {
    return values[random_.bits() % values.size()];
  }

  template <typename T>
  T& keep(const std::vector<T*>& fields) {
    T* field = pick(fields);
    undo_.push_back([field, old = *field] { *field = old; });
    return *field;
  }

  int64_t integer() {
    constexpr int64_t kOne = 1;
    return pick<int64_t>({0, 1, -1, 2, 3, 7, 513, kOne << 23, (kOne << 30) - 1, kOne << 31,
                          kOne << 32, kOne << 55, kOne << 62, INT64_MAX, INT64_MIN});
  }

  int32_t small_integer() {
    return pick<int32_t>({-1, 0, 1, 2, 3, 4, 5, 6, 8, 9, 33, INT32_MAX, INT32_MIN});
  }

  void spoil_tensor(mha_tensor& t) {
    const int64_t axis = random_.integer(0, 3);
    switch (random_.integer(0, 7)) {
      case 0:
        t.dtype = small_integer();
        break;
      case 1:
        t.rank = small_integer();
        break;
      case 2:
        t.shape[axis] = integer();
        break;
      case 3:
        t.stride[axis] = integer();
        break;
      case 4:
        t.data = random_.chance(0.5) ? nullptr : static_cast<char*>(sample_.outputs[0].data) + axis;
        break;
      case 5:
        t = *pick(sample_.tensors);
        break;
      case 6:  // the same change throughout, which gets past the comparisons of shapes
        resize_all(t.shape[axis], integer());
        break;
      default:
        for (int64_t& n : t.shape) n = integer();
        for (int64_t& n : t.stride) n = integer();
    }
  }

  void resize_all(int64_t from, int64_t to) {
    for (mha_tensor* tensor : sample_.tensors) {
      mha_tensor& t = keep<mha_tensor>({tensor});
      for (int64_t& n : t.shape) n = n == from ? to : n;
    }
  }

  Sample& sample_;
  Random& random_;
  std::vector<std::function<void()>> undo_;
};

// The call's status from its checks alone, with nothing launched.
mha_status rehearse(mha_context* ctx, const std::function<mha_status()>& call) {
  struct Trial {
    const std::function<mha_status()>& call;
    mutable mha_status status;
  } trial = {call, MHA_OK};
  const mha_block stop_after_checks = [](mha_context*, const void* user) -> mha_status {
    const auto* t = static_cast<const Trial*>(user);
    t->status = t->call();
    return MHA_UNSUPPORTED;
  };
  (void)mha_scratch_run_block(ctx, stop_after_checks, &trial);
  return trial.status;
}

// A spoilt struct may still be well formed, and describe memory that is not there: no check can
// know that. So only the calls that a rehearsal refuses are made in earnest.
TEST_P(Robustness, InvalidArgumentsAreRefusedAndWriteNothing) {
  const int64_t trials = environment_integer("MHA_TRIALS", on_simulator() ? 300 : 2000);
  for (const std::string& name : Sample::names()) {
    Sample sample(this, name);
    ASSERT_TRUE(ok(sample.run())) << name;
    // A call that ran after all would otherwise write what is there already.
    for (const mha_tensor& t : sample.outputs) write(t, Array::full({mha_tensor_count(t)}, 77));
    int64_t refusals = 0;
    for (int64_t trial = 0; trial < trials; ++trial) {
      SCOPED_TRACE(name + ", trial " + std::to_string(trial));
      Random choices(trial);
      Spoiler spoiler(&sample, &choices);
      for (int64_t n = choices.integer(1, 3); n > 0; --n) spoiler.spoil();
      for (const auto& call : sample.calls) {
        const mha_status status = rehearse(ctx, call);
        if (status == MHA_OK) continue;
        ++refusals;
        (void)mha_context_fail(ctx, MHA_OK, "%s", "");
        ASSERT_EQ(call(), status) << mha_context_error(ctx);
        ASSERT_STRNE(mha_context_error(ctx), "");
        ASSERT_EQ(mha_scratch_mark(ctx), 0U);
      }
    }
    EXPECT_GT(refusals, trials / 4) << name;
    EXPECT_TRUE(unchanged()) << name;
    clear();
  }
}

}  // namespace
}  // namespace mha_test
