#include "share/unpinning.hpp"

#include "base/exclusive.hpp"
#include "base/interruption.hpp"
#include "device/host/host_memory.hpp"
#include "gpus/standstill.hpp"
#include "pool/process.hpp"
#include "share/lifecycle.hpp"

namespace millpond::core {
namespace {

/// A standstill holds the program back for a moment, so most programs should never have one.
constexpr std::size_t kUnpinnedTogether = 16;
/// The more there is to gain, the longer a queue of work is waited for.
constexpr std::chrono::milliseconds kPatiencePerPiece{20};
constexpr Time kMostPatience = std::chrono::seconds(2);

using AwaitingUnpinning = Exclusive<std::vector<Range>>;

/// Empties `pieces` if it can.
void try_to_unpin(std::vector<Range>& pieces) {
  const std::vector<Device*> gpus = Process::get().gpus_in_use();
  const Time patience = std::min<Time>(std::ssize(pieces) * kPatiencePerPiece, kMostPatience);
  interrupt_check = [] { return BeforeExit::is_exiting() ? 1 : 0; };
  try {
    Standstill(Gpus::get()).run(gpus, patience, patience, [&](const CapturePass& pass) {
      for (const Range& piece : std::exchange(pieces, {})) {
        if (!gpus.empty()) gpus.front()->unpin_host_memory(piece, pass);
        host_memory::release(piece);
      }
    });
  } catch (const Error&) {
    // The process is ending, or a GPU has failed.
  }
}

}  // namespace

void unpin_later(Range memory) noexcept {
  std::vector<Range> pieces;
  {
    const AwaitingUnpinning waiting;
    waiting->push_back(memory);
    if (waiting->size() < kUnpinnedTogether) return;
    pieces.swap(*waiting);
  }
  try_to_unpin(pieces);
  const AwaitingUnpinning waiting;
  waiting->insert(waiting->end(), pieces.begin(), pieces.end());
}

}  // namespace millpond::core
