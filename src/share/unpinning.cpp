#include "share/unpinning.hpp"

#include "device/host/host_memory.hpp"
#include "gpus/standstill.hpp"
#include "pool/process.hpp"

namespace millpond::core {
namespace {

/// A standstill holds the program back for a moment, so most programs should never have one.
constexpr std::size_t kUnpinnedTogether = 16;
/// The more there is to gain, the longer a queue of work is waited for.
constexpr std::chrono::milliseconds kPatiencePerPiece{20};

struct AwaitingUnpinning {
  std::mutex mutex;
  std::vector<Range> pieces;
};

}  // namespace

void unpin_later(Range memory) noexcept {
  auto& [mutex, pieces] = of_this_process<AwaitingUnpinning>();
  const std::lock_guard guard(mutex);
  pieces.push_back(memory);
  if (pieces.size() < kUnpinnedTogether) return;
  const std::vector<Device*> gpus = Process::get().gpus_in_use();
  const Time patience = static_cast<int>(pieces.size()) * kPatiencePerPiece;
  try {
    Standstill(Gpus::get()).run(gpus, patience, patience, [&](const CapturePass& pass) {
      for (const Range& piece : std::exchange(pieces, {})) {
        if (!gpus.empty()) gpus.front()->unpin_host_memory(piece, pass);
        host_memory::release(piece);
      }
    });
  } catch (const Error&) {
    // A GPU has failed, so the process is about to end.
  }
}

}  // namespace millpond::core
