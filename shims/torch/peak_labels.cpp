// How the peak of PyTorch's live bytes divides among labels that Python gives to blocks.
#include "blocks.hpp"

namespace millpond::shim {
namespace {

/// Of one GPU. A block may get its label after the peak, as long as it lives. Label 0 is none.
class PeakLabels {
 public:
  void on_allocate(size_t address, uint64_t size) {
    blocks_[address] = {++allocations_, size};
    live_ += size;
    if (live_ <= peak_) return;
    peak_ = live_;
    allocations_at_peak_ = allocations_;
    freed_since_peak_.clear();
  }

  void on_free(size_t address) {
    const auto freed = blocks_.extract(address);
    if (!freed) return;
    const Labelled& block = freed.mapped();
    live_ -= block.size;
    if (block.number <= allocations_at_peak_) freed_since_peak_[block.label] += block.size;
  }

  void label(size_t address, size_t label) {
    if (const auto block = blocks_.find(address); block != blocks_.end()) {
      block->second.label = label;
    }
  }

  [[nodiscard]] std::map<size_t, uint64_t> bytes_at_peak() const {
    std::map<size_t, uint64_t> bytes = freed_since_peak_;
    for (const auto& [address, block] : blocks_) {
      if (block.number <= allocations_at_peak_) bytes[block.label] += block.size;
    }
    return bytes;
  }

 private:
  struct Labelled {
    uint64_t number = 0;
    uint64_t size = 0;
    size_t label = 0;
  };

  std::unordered_map<size_t, Labelled> blocks_;
  std::map<size_t, uint64_t> freed_since_peak_;
  uint64_t allocations_ = 0;
  uint64_t allocations_at_peak_ = 0;
  uint64_t live_ = 0;
  uint64_t peak_ = 0;
};

void with_peak_labels(int device, const std::function<void(PeakLabels&)>& use) {
  static std::mutex mutex;
  static auto* const by_device = new std::map<int, PeakLabels>;  // Frees come after exit, too.
  const std::lock_guard guard(mutex);
  use((*by_device)[device]);
}

}  // namespace

extern "C" {

/// Call it once, before PyTorch allocates. It lasts as long as the process.
MILLPOND_API void millpond_torch_follow_peaks() {
  Blocks::get().history.listen([](const cca::TraceEntry& entry) {
    with_peak_labels(entry.device_, [&](PeakLabels& peak) {
      if (entry.action_ == Action::ALLOC) peak.on_allocate(entry.addr_, entry.size_);
      if (entry.action_ == Action::FREE_REQUESTED) peak.on_free(entry.addr_);
    });
  });
}

MILLPOND_API void millpond_torch_label(int device, size_t block, size_t label) {
  with_peak_labels(device, [&](PeakLabels& peak) { peak.label(block, label); });
}

/// Adds each label's bytes to its place among `count`, or to the first if it has none.
MILLPOND_API void millpond_torch_bytes_at_peak(int device, uint64_t* bytes, size_t count) {
  with_peak_labels(device, [&](const PeakLabels& peak) {
    for (const auto& [label, size] : peak.bytes_at_peak()) bytes[label < count ? label : 0] += size;
  });
}

}  // extern "C"
}  // namespace millpond::shim
