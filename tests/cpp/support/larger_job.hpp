#pragma once

#include <atomic>

#include "pool/pool.hpp"
#include "sim/sim.hpp"
#include "support/cuda.hpp"

namespace millpond::test {

/// The pool looks at every submission, and only the job's own pace ends a calm or has a use
/// counted.
constexpr SpillTuning kByTheJobsPace{.calm_time = std::chrono::hours(1),
                                     .time_to_read_a_gib = std::chrono::hours(1),
                                     .time_between_looks = Time{},
                                     .patience = std::chrono::milliseconds(200),
                                     .asked_patience = std::chrono::milliseconds(400)};

/// A job on a simulated GPU, and the tap between the two. Each read checks that it gets the value
/// that was written last.
class LargerJob {
 public:
  struct Array : Range {
    std::uint64_t value = 0;
  };
  /// kUnreported stands for a tap that trusts a kernel which it should not.
  enum Code : std::uint8_t { kTransparent, kOpaque, kUnreported };

  explicit LargerJob(Pool& pool) : pool_(pool) { pool.gpus().submissions().note_all_are_seen(); }

  Array allocate(Bytes size, StreamHandle stream = kLegacy) {
    return {{pool_.allocate(size, stream, 0), size}};
  }
  /// A new array that a kernel computes from these.
  Array compute(Bytes size, const std::vector<Array>& inputs = {}, StreamHandle stream = kLegacy) {
    Array result = allocate(size, stream);
    run(inputs, {&result}, stream);
    return result;
  }
  void free(const Array& array) { pool_.free(array.begin); }

  void run(const std::vector<Array>& inputs, const std::vector<Array*>& outputs,
           StreamHandle stream = kLegacy, Code code = kTransparent) {
    sim::Kernel kernel{"kernel"};
    std::vector<Access> accesses;
    for (const Array& input : inputs) {
      kernel.reads.emplace_back(input, input.value);
      accesses.push_back({input.begin});
    }
    for (Array* output : outputs) {
      kernel.writes.emplace_back(*output, output->value = ++last_value);
      if (code == kTransparent) accesses.push_back({output->begin});
    }
    pool_.look_at_spilled();
    const SubmissionGate::Passage passage(pool_.gpus().submission_gate());
    const Spilling::Submitting submitting(pool_.spilling(), {stream, accesses, code == kOpaque});
    sim::run(raw(stream), kernel);
  }

  /// Says whether the product read `weight` at its own address.
  bool multiply(const Array& weight, const Array& input, Array& result,
                StreamHandle stream = kLegacy, float reuse = 4096) {
    const Pool::Product product(
        pool_, stream, {{{weight, weight.size, reuse}, {input, input.size, reuse}}}, result.begin);
    const auto [a, b] = product.addresses();
    const SubmissionGate::Passage passage(pool_.gpus().submission_gate());
    sim::run(raw(stream), {"product",
                           {{{a, weight.size}, weight.value}, {{b, input.size}, input.value}},
                           {{result, result.value = ++last_value}}});
    return a == weight.begin;
  }

 private:
  static inline std::atomic<std::uint64_t> last_value = 0;

  Pool& pool_;
};

}  // namespace millpond::test
