// Threads with models that do not fit, on both GPUs, through the tap and under an interpreter's
// lock. A move stops every GPU, so each thread's moves meet the others' captures, pauses and trims.
#include <thread>

#include "interpreter.hpp"
#include "millpond/pause.h"
#include "sim/blas/blas.hpp"
#include "support/chooser.hpp"
#include "support/seeds.hpp"
#include "tapped.hpp"

namespace millpond {
namespace {

class SpillingThreads : public Tapped {
 protected:
  class Model;
};

class SpillingThreads::Model : test::Chooser {
 public:
  Model(std::uint64_t seed, int thread)
      : Chooser(seed * 8 + thread),
        gpu_(thread % 2),
        tag_("model " + std::to_string(thread)),
        scratch_tag_("scratch " + std::to_string(thread)) {}

  void run() {
    enter(gpu_);
    stream_ = new_stream();
    Interpreter::enter();
    while (weights_.size() < 12) weights_.push_back(new_weight());
    for (int step = 0; step < 6; ++step) forward();
    for (const Matrix& weight : weights_) drop(weight);
    Interpreter::leave();
    call("cuStreamDestroy_v2", stream_);
  }

 private:
  static constexpr int kWidth = 2500;
  static constexpr int kRows = 512;
  struct Matrix : core::Range {
    std::uint64_t value = 0;
  };

  /// Libraries let go of the interpreter's lock around the driver's slow calls.
  static void unlocked(const std::function<void()>& body) {
    Interpreter::leave();
    body();
    Interpreter::enter();
  }

  Matrix new_matrix(int rows, const char* tag = nullptr) {
    void* pointer = nullptr;
    check(millpond_set_tag(tag));
    check(millpond_allocate(gpu_, sizeof(float) * kWidth * rows, stream_, 0, &pointer));
    check(millpond_set_tag(nullptr));
    Matrix made{{reinterpret_cast<core::Address>(pointer), sizeof(float) * kWidth * rows}};
    write(made, "cupy_fill");
    return made;
  }
  Matrix new_weight() {
    return new_matrix(kWidth, weights_.empty() || chance(3) ? tag_.c_str() : nullptr);
  }
  void write(Matrix& matrix, const char* kernel, bool hides_pointer = false) {
    sim::run(stream_, {kernel, {}, {{matrix, matrix.value = sim::new_owner()}}, hides_pointer});
  }
  void drop(const Matrix& matrix) {
    check(millpond_record_stream(reinterpret_cast<void*>(matrix.begin), stream_));
    check(millpond_free(reinterpret_cast<void*>(matrix.begin)));
  }

  void forward() {
    Matrix input = new_matrix(kRows);
    for (Matrix& weight : weights_) {
      if (chance(3)) disturb(pick(weights_));
      Matrix result = new_matrix(kRows);
      const std::array values{weight.value, input.value, result.value = sim::new_owner()};
      const auto multiply = [&] {
        cublasSgemm_v2(stream_, 0, 0, kWidth, kRows, kWidth, &values, weight.begin, kWidth,
                       input.begin, kWidth, 0, result.begin, kWidth);
      };
      chance(4) ? multiply() : unlocked(multiply);
      drop(std::exchange(input, result));
    }
    drop(input);
  }

  /// Such a call fails during another thread's capture, and can then be repeated.
  static void despite_captures(const std::function<millpond_status()>& move) {
    millpond_status status = MILLPOND_OK;
    while ((status = move()) == MILLPOND_UNSUPPORTED) unlocked(std::this_thread::yield);
    check(status);
  }

  void capture() {
    unlocked([&] { call("cuStreamBeginCapture_v2", stream_, cu::kGlobalMode); });
    check(millpond_free(reinterpret_cast<void*>(new_matrix(kWidth).begin)));
    unlocked([&] {
      cu::Graph graph = nullptr;
      call("cuStreamEndCapture", stream_, &graph);
      call("cuGraphDestroy", graph);
    });
  }

  void change_stream() {
    unlocked([&] {
      const cu::Stream last = std::exchange(stream_, new_stream());
      sim::follow(stream_, sim::work_on(last));
      call("cuStreamDestroy_v2", last);
    });
  }

  void pause_scratch() {
    const char* tag = scratch_tag_.c_str();
    Matrix scratch = new_matrix(kWidth, tag);
    despite_captures([&] { return millpond_pause(&tag, 1, MILLPOND_PAUSE_DISCARD); });
    despite_captures([&] { return millpond_resume(&tag, 1); });
    write(scratch, "cupy_fill");
    drop(scratch);
  }

  void disturb(Matrix& weight) {
    const char* tag = tag_.c_str();
    switch (below(9)) {
      case 0:
        return write(weight, "cupy_add");
      case 1:
        return write(weight, "anybodys_kernel", true);
      case 2:
        return drop(std::exchange(weight, new_weight()));
      case 3:
        return capture();
      case 4:
        return change_stream();
      case 5:
        return check(millpond_trim(static_cast<int>(below(2))));
      case 6:
        return despite_captures(
            [&] { return (chance(2) ? millpond_offload : millpond_resume)(&tag, 1); });
      case 7:
        return pause_scratch();
      default:
        for (std::size_t left = below(30); left > 0; --left)
          sim::run(stream_, {"cupy_sum", {{weight, weight.value}}});
    }
  }

  const int gpu_;
  const std::string tag_;
  const std::string scratch_tag_;
  cu::Stream stream_ = nullptr;
  std::vector<Matrix> weights_;
};

TEST_F(SpillingThreads, ReadOnlyRightValuesAndAllFinish) {
  constexpr Bytes kLimit = 384 * kMiB;
  start("watch,limit=384MiB,spill=4GiB");
  Interpreter::install();
  for (auto [seed, last] = test::seeds(4); seed <= last; ++seed) {
    {
      std::array<std::jthread, 4> threads;
      for (int number = 0; std::jthread & thread : threads)
        thread = std::jthread([number = number++, seed = seed] { Model(seed, number).run(); });
    }
    ASSERT_THAT(sim::take_violations(), testing::IsEmpty()) << "seed " << seed;
  }
  for (const int gpu : {0, 1}) {
    millpond_spill_stats costs{.struct_size = sizeof(costs)};
    check(millpond_get_spill_stats(gpu, &costs));
    EXPECT_GT(costs.moved_bytes, 0U);
    EXPECT_LE(stats(gpu).peak_held_bytes, kLimit);
    trim(gpu);
    EXPECT_EQ(stats(gpu).held_bytes + stats(gpu).spilled_bytes, 0U);
  }
}

}  // namespace
}  // namespace millpond
