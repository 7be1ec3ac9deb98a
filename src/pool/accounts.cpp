#include "pool/accounts.hpp"

namespace millpond::core {

void Accounts::note_release() {
  for (Library library = 0; library < MILLPOND_MAX_LIBRARIES; ++library) {
    grown_[library] = std::min(grown_[library], pages_.committed());
    if (limits_[library] != kUnlimited) update(library);
  }
}

Bytes Accounts::update(Library library) {
  Bytes own = 0;
  Bytes others = 0;
  const auto count = [&](Library owner, Bytes bytes) {
    (owner == library ? own : others) += bytes;
  };
  for (Library owner = 0; owner < MILLPOND_MAX_LIBRARIES; ++owner) {
    if (ledger_.peak_live(owner) > 0) count(owner, ledger_.live(owner));
    count(owner, parking_.bytes_of(owner));
  }
  heaps_.for_each([&](const Heap& heap) {
    heap.lanes().for_each([&](const Lane& lane) { count(lane.library(), lane.idle_bytes()); });
  });
  const Bytes most = excess(pages_.committed(), others);
  return grown_[library] = std::max(std::min(grown_[library], most), own);
}

Bytes Accounts::idle_in_private_pools(Library library) const {
  Bytes bytes = 0;
  for (auto& [id, heap] : heaps_.private_heaps()) {
    heap.for_each_hole([&](const Extent& hole, SizeClass size_class, const Lane* lane) {
      if (lane == nullptr || lane->library() != library) return;
      bytes += round_down(hole.size, page_size_of(size_class));
    });
  }
  return bytes;
}

}  // namespace millpond::core
