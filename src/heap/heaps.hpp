#pragma once

#include "heap/heap.hpp"
#include "placement/address_index.hpp"

namespace millpond::core {

/// A pool's heaps, and the index of their live blocks.
class Heaps {
 public:
  Heaps(const PageTable& pages, std::shared_ptr<PageSource> paged, std::shared_ptr<PageSource> lone,
        NameOf name_of, const Tuning& tuning)
      : pages_(pages),
        tuning_(tuning),
        storage_(pages, std::move(name_of)),
        main_(kMainHeap, kMainTraits, std::move(paged), storage_, tuning),
        own_pages_(kOwnPagesHeap, kOwnPagesTraits, std::move(lone), storage_, tuning),
        fitted_(open_trading(main_.source(), kFittedTraits)) {}

  Heap& main() { return main_; }
  /// The main heap's blocks that have a page of their own size.
  Heap& fitted() { return fitted_; }
  [[nodiscard]] bool is_main_or_fitted(const Heap& heap) const {
    return &heap == &main_ || &heap == &fitted_;
  }
  Heap& own_pages() { return own_pages_; }
  AddressIndex<Block>& live() { return live_; }
  /// The live block that contains `address`, or null.
  [[nodiscard]] Block* block_at(Address address) const {
    Block* block = live_.find_start(address);
    return block != nullptr ? block : live_.find(address);
  }
  /// The same, for a call that is about to use its contents. Throws if it is paused.
  [[nodiscard]] Block* usable_block_at(Address address) const {
    Block* block = block_at(address);
    if (block != nullptr && block->lane->heap().lies_on_frozen_pages(*block)) {
      block->lane->heap().refuse_as_paused("the array");
    }
    return block;
  }
  /// The private heap with a mapped or paused page at `address`, or null.
  Heap* paged_private_heap_at(Address address) {
    Heap* heap = nullptr;
    pages_.for_each_under({address, 1}, [&](PageId page) { heap = find(pages_[page].heap); });
    const bool is_it =
        heap != nullptr && heap->traits().keeps_holes && heap->source()->traits().is_paged;
    return is_it ? heap : nullptr;
  }
  template <class Visit>
  void for_each_block(const Visit& visit) {
    for_each([&](const Heap& heap) {
      for (const auto& [end, region] : heap.regions().all()) {
        for (const Extent* extent = region.first; extent != nullptr; extent = extent->above) {
          if (extent->set == nullptr) live_.for_each_in(*extent, visit);
        }
      }
    });
    pages_.for_each_view([&](Range view) { live_.for_each_in(view, visit); });
  }

  /// With no source, a private heap gets its pages where the main one does.
  Heap& open(const std::shared_ptr<PageSource>& source) {
    ++last_id_;
    return private_
        .try_emplace(last_id_, last_id_, private_heap_with(0), source ? source : main_.source(),
                     storage_, tuning_)
        .first->second;
  }
  Heap& private_heap(HeapId id) {
    const auto found = private_.find(id);
    if (found == private_.end()) fail(MILLPOND_INVALID_ARGUMENT, "there is no private pool ", id);
    return found->second;
  }
  /// The heap of a tag, which is opened if need be and never closed. With no tag, `untagged`.
  Heap& of_tag(Tag tag) {
    if (tag == nullptr) return *untagged_;
    Heap*& heap = by_tag_[tag];
    if (heap == nullptr) (heap = &open_trading(main_.source()))->set_tag(tag);
    return *heap;
  }
  /// The main heap, until a trading one with another source takes its place for new blocks.
  Heap& untagged() { return *untagged_; }
  [[nodiscard]] bool supersedes_main(const Heap& heap) const {
    return &heap == untagged_ && &heap != &main_;
  }
  void serve_untagged_from(const std::shared_ptr<PageSource>& source) {
    untagged_ = &open_trading(source);
  }
  /// The fast path does not serve such a heap.
  Heap& open_trading(const std::shared_ptr<PageSource>& source,
                     const HeapTraits& traits = kTradingTraits) {
    --last_trading_id_;
    return trading_
        .try_emplace(last_trading_id_, last_trading_id_, traits, source, storage_, tuning_)
        .first->second;
  }
  /// The main heap first. `visit` may unlock the pool.
  template <class Visit>
  void for_each_trading(const Visit& visit) {
    visit(main_);
    for (auto& [id, heap] : trading_) visit(heap);
  }
  std::map<HeapId, Heap>& private_heaps() { return private_; }
  /// Null once it has gone.
  Heap* find(HeapId id) {
    if (id == kMainHeap || id == kOwnPagesHeap) return id == kMainHeap ? &main_ : &own_pages_;
    auto& heaps = id >= last_trading_id_ ? trading_ : private_;
    const auto found = heaps.find(id);
    return found != heaps.end() ? &found->second : nullptr;
  }

  void close(Heap& heap) { add_once(closed_, &heap); }
  /// The closed heaps that still have memory, or a call in progress.
  [[nodiscard]] const std::vector<Heap*>& closed() const { return closed_; }
  /// Drops the others. Their sources are returned, to be dropped with no lock held.
  std::vector<std::shared_ptr<PageSource>> drop_unused() {
    std::vector<std::shared_ptr<PageSource>> sources;
    std::erase_if(closed_, [&](const Heap* heap) {
      if (!heap->is_unused()) return false;
      if (heap->source() != main_.source()) sources.push_back(heap->source());
      private_.erase(HeapId{heap->id()});
      return true;
    });
    return sources;
  }

  template <class Visit>
  void for_each(const Visit& visit) {
    for_each_trading(visit);
    visit(own_pages_);
    for (auto& [id, heap] : private_) visit(heap);
  }

 private:
  const PageTable& pages_;
  const Tuning& tuning_;
  AddressIndex<Block> live_;
  HeapStorage storage_;
  Heap main_;
  Heap own_pages_;
  Heap* untagged_ = &main_;
  std::map<HeapId, Heap> private_;
  std::map<HeapId, Heap> trading_;
  std::map<Tag, Heap*> by_tag_;
  std::vector<Heap*> closed_;
  HeapId last_id_ = 0;
  HeapId last_trading_id_ = kOwnPagesHeap;  ///< Counts down, while private pools' numbers count up.
  Heap& fitted_;
};

}  // namespace millpond::core
