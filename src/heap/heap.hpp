#pragma once

#include <unordered_set>

#include "base/tag.hpp"
#include "heap/lanes.hpp"
#include "heap/planner.hpp"
#include "heap/regions.hpp"
#include "heap/tag_users.hpp"
#include "heap/traits.hpp"
#include "pages/page_source.hpp"
#include "policy/tuning.hpp"

namespace millpond::core {

/// What all heaps of a pool make their records from, so that a freed record stays readable.
class HeapStorage {
 public:
  HeapStorage(const PageTable& pages, NameOf name_of)
      : pages_(pages), name_of_(std::move(name_of)), planner_(pages) {
    const Recycler<Block> blocks;
    while (shards_.size() < kShards) shards_.push_back({extents_.sibling(), blocks.sibling()});
  }

 private:
  friend class Heap;
  struct alignas(kCacheLine) Shard {
    Extents extents;
    Recycler<Block> blocks;
  };

  const PageTable& pages_;
  std::vector<Shard> shards_;
  Extents extents_;
  Recycler<Lane> lanes_;
  NameOf name_of_;
  Planner planner_;
};

/// Large pages that live blocks join to each other and to no others. To *split* them is to put
/// small pages under those blocks alone. Each block and each view then still has pages of one size.
struct Cluster {
  [[nodiscard]] Bytes size() const { return pages.size() * kLargePage; }
  [[nodiscard]] Bytes gain() const { return size() - kept; }

  Heap* heap = nullptr;
  std::vector<PageId> pages;
  std::vector<Block*> blocks;
  std::vector<Extent*> pieces;  ///< Of those blocks, from the bottom up.
  Bytes kept = 0;               ///< The small pages that they touch.
  // Its holes, while it is being split.
  std::vector<Extent*> kept_holes;
  std::vector<Extent*> dropped_holes;
};

/// The owner of addresses: the blocks and holes on the pages of one source. It knows time only as
/// epochs, and calls no driver. Until a block takes it, a hole usually goes:
///
///     its lane's, or withheld, or an orphan -> shared -> back to the source
class Heap {
 public:
  struct Need {
    Bytes size;
    SizeClass size_class;
    /// Of new pages and views. A view has pages of one size, and so has any block.
    Bytes page_size = page_size_of(size_class);
    bool may_use_shared = true;
    bool may_stitch = true;
    bool is_over_budget = false;  ///< It may take the fresh memory of other bands.
    bool has_no_room = false;     ///< It looks at every hole.
    bool is_contended = false;    ///< It grows in its lane's area, whatever its band.
  };
  /// Pages on their way back to the source.
  struct Shrinking {
    Removal removal;
    std::vector<Extent*> extents;
    std::vector<Range> regions;
  };
  /// Keeps a lane and its heap as they are while a request has the pool unlocked.
  using Pin = std::unique_ptr<Lane, void (*)(Lane*)>;

  Heap(HeapId id, const HeapTraits& traits, std::shared_ptr<PageSource> source,
       HeapStorage& storage, const Tuning& tuning);

  [[nodiscard]] HeapId id() const { return id_; }
  [[nodiscard]] const HeapTraits& traits() const { return traits_; }
  /// Of a private heap, from now on: MILLPOND_PRIVATE_NO_SPLIT and its like.
  void set_flags(unsigned flags) { traits_ = private_heap_with(flags); }
  [[nodiscard]] const std::shared_ptr<PageSource>& source() const { return source_; }
  /// Regions that do not grow, and segments, are there so that a transport can register them.
  [[nodiscard]] bool may_lie_on_host() const {
    return traits_.grows_regions && source_->traits().is_paged;
  }
  [[nodiscard]] Tag tag() const { return tag_; }
  void set_tag(Tag tag) { (users_ = {}).note_use(tag_ = tag); }
  [[nodiscard]] const TagUsers& users() const { return users_; }
  TagUsers& users() { return users_; }

  // ---- Lanes

  [[nodiscard]] Lane* find_lane(StreamHandle handle, Library library) const {
    return lanes_.find(handle, library);
  }
  Lane& lane(const StreamRef& stream, Library library) { return lanes_.get(stream, library); }
  [[nodiscard]] const Lanes& lanes() const { return lanes_; }
  static Pin pin(Lane& lane);
  std::vector<Lane*> end_lanes(const Stream& stream) { return lanes_.end(stream); }
  /// Gives up every lane's holes, and those still to come back, as if freed in `epoch`.
  void retire_all_lanes(Epoch epoch) { lanes_.retire_all(retired_in_ = epoch); }
  void move_block(Block& block, Lane& to);

  // ---- Blocks. For a lane's own holes, these need only the lock of its shard.

  /// The tightest hole that `lane` may use at once, or null.
  [[nodiscard]] Extent* best_hole(const Lane& lane, SizeClass size_class, Bytes size,
                                  bool may_use_shared) const {
    if (!traits_.splits && !traits_.trades_holes) [[unlikely]]
      return whole_region_for(lane, size_class, size);
    Extent* own = own_hole(lane, size_class, size);
    if (!may_use_shared || (own != nullptr && (size_class == kSmall || own->size == size))) {
      return own;
    }
    Extent* other = shared_[size_class].best_fit(size);
    return own == nullptr || (other != nullptr && other->size < own->size) ? other : own;
  }
  [[nodiscard]] static Extent* own_hole(const Lane& lane, SizeClass size_class, Bytes size) {
    return (*lane.holes_)[size_class].best_fit(size);
  }
  /// Whether `best_hole` would prefer one to this large hole of a lane's.
  [[nodiscard]] bool has_tighter_shared_hole(const Extent& own, Bytes size) const {
    const Extent* other =
        shared_[kLarge].bytes() >= size ? shared_[kLarge].best_fit(size) : nullptr;
    return other != nullptr && other->size < own.size;
  }
  [[nodiscard]] bool is_shared(const Extent& hole, SizeClass size_class) const {
    return hole.set == &shared_[size_class];
  }

  /// The two ways to take holes. `pieces` go from the top down, and make up `range`.
  Block* take(Lane& lane, SizeClass size_class, Range range, std::span<const Run> pieces) {
    Extent* chain = nullptr;
    for (const Run& piece : pieces) {
      Extent* taken = shard_of(lane).extents.take(piece.from, piece);
      taken->next = std::exchange(chain, taken);
    }
    return make_block(lane, shard_of(lane), size_class, range, chain);
  }
  Block* take_front(Lane& lane, SizeClass size_class, Extent* hole, Bytes size) {
    HeapStorage::Shard& shard = shard_of(lane);
    Extent* taken = shard.extents.take_front(hole, size);
    return make_block(lane, shard, size_class, *taken, taken);
  }
  /// A block over a freed range of a private heap, in the lane of its region. Null if not free.
  Block* take_at(Range range);

  /// The two ways to return them. No recorded stream may still use the block.
  void give_back(Block* block) {
    Lane& lane = *block->lane;
    HoleSet& holes = block->reuse == Block::kAtOnce && lane.holes_ && !is_frozen_
                         ? (*lane.holes_)[block->size_class]
                         : unusual_holes_for(*block);
    for (Extent* piece = block->pieces; piece != nullptr;) {
      shard_of(lane).extents.release(std::exchange(piece, piece->next), holes, block->freed);
    }
    end_block(lane, shard_of(lane), block);
    lanes_.drop_block(lane);
  }
  /// For a block in one piece, which its lane may use again at once.
  void give_back_plain(Lane& lane, Block* block, Epoch freed) {
    HeapStorage::Shard& shard = shard_of(lane);
    Extent* piece = block->pieces;
    HoleSet& holes = (*lane.holes_)[block->size_class];
    end_block(lane, shard, block);
    --lane.blocks_;
    shard.extents.release(piece, holes, freed);
  }

  // ---- Holes that change hands

  /// Makes the holes of `least` bytes or more that were freed up to `safe` shared, and says whether
  /// there were any. Those of a private heap's lanes stay theirs.
  bool promote_safe_holes(SizeClass size_class, Epoch safe, Bytes least = 0);
  /// Gives a lane the holes that its library freed on earlier streams with the same handle, if
  /// `may_inherit` holds for their lanes. Stock allocators know a stream only by its handle.
  void inherit_holes(Lane& heir, const std::function<bool(Lane&)>& may_inherit) {
    if (traits_.trades_holes && heir.stream_) lanes_.inherit(heir, may_inherit);
  }
  /// Makes orphans of up to `wanted` bytes of pages at the ends of the lanes' large holes. A lane
  /// keeps what it has needed since the last call, as far as Lane::note_idle tells.
  void set_aside_idle_pages(Bytes wanted);
  /// Gives a lane the largest shared holes in its area, unless another library shares that area.
  void return_home_holes(Lane& lane);
  /// Makes a lane's holes of `least` bytes or more wait for the other streams, as if their blocks
  /// had left its library.
  void withhold_holes(Lane& lane, SizeClass size_class, Bytes least);
  /// Calls `visit` with the addresses of what lies beside each of a lane's holes, until it is true.
  static bool any_beside_holes(const Lane& lane, SizeClass size_class,
                               const std::function<bool(Address)>& visit);
  /// Gives a lane its withheld holes that were freed up to `safe`.
  void return_withheld_holes(Lane& lane, SizeClass size_class, Epoch safe);
  /// The same for the holes of all libraries on its stream.
  void take_holes_on_stream(Lane& lane, SizeClass size_class, Epoch safe);
  Bytes bytes_on_stream(const Lane& lane, SizeClass size_class);
  /// Makes the largest hole freed up to `safe` the lane's own, if it has `size` bytes.
  void adopt_largest_hole(Lane& lane, SizeClass size_class, Bytes size, Epoch safe);

  /// What `lane` could have once the streams have passed a fence.
  Bytes pending_bytes(const Lane& lane, SizeClass size_class, bool may_use_shared);
  [[nodiscard]] static Bytes withheld_bytes(const Lane& lane, SizeClass size_class) {
    return lane.withheld_ ? (*lane.withheld_)[size_class].bytes() : 0;
  }
  Bytes orphan_bytes() { return lanes_.orphans(kSmall).bytes() + lanes_.orphans(kLarge).bytes(); }
  Bytes idle_bytes(SizeClass size_class);
  /// The part of that which lies on the host.
  Bytes idle_on_host(SizeClass size_class);
  /// The part of `idle_bytes` in whole pages within the largest holes.
  Bytes idle_pages_bytes(SizeClass size_class);

  // ---- Holes that are set aside: those of a pause, and those on the host, which are a last resort

  /// Whether any of its pages may be frozen.
  [[nodiscard]] bool is_frozen() const { return is_frozen_; }
  [[nodiscard]] bool frees_need_whole_lock() const { return is_frozen_ || is_splitting_; }
  /// From a pause until its resume, also if all of its pages were on the host and so stay there.
  [[nodiscard]] bool is_paused() const { return is_paused_ || is_frozen_; }
  void set_paused(bool is_paused) { is_paused_ = is_paused; }
  [[nodiscard]] bool lies_on_frozen_pages(const Block& block) const;
  /// Throws an error that says how to resume `what`, which is of this heap.
  [[noreturn]] void refuse_as_paused(const char* what) const;
  /// The same for a frozen heap that keeps its holes, which lie on the frozen pages.
  void refuse_if_paused() const {
    if (is_frozen_ && traits_.keeps_holes) refuse_as_paused("the private pool");
  }
  /// Sets aside its holes, and those that come back on frozen pages. A private heap's stay with
  /// their lanes, since graphs use them, so it must serve no request meanwhile.
  void freeze();
  /// Sets aside the parts of a hole that lie on the host, or of all holes of that class.
  void set_aside_on_host(SizeClass size_class, Extent* hole);
  void set_aside_on_host(SizeClass size_class);
  [[nodiscard]] Bytes bytes_set_aside(SizeClass size_class) const {
    return frozen_[size_class].bytes();
  }
  /// Makes orphans of `wanted` bytes of what was set aside, as far as its pages are not frozen.
  void thaw_holes(SizeClass size_class, Bytes wanted);
  void thaw_holes() {
    for (const SizeClass size_class : kSizeClasses) thaw_holes(size_class, kUnlimited);
  }
  /// The same, once no transfer is under way.
  void thaw() {
    thaw_holes();
    is_frozen_ = storage_.pages_.paused_by(id_) > 0;
  }

  // ---- Growing and shrinking, each in two halves around the source's call

  Plan plan(Lane& lane, const Need& need);
  /// Where `size` bytes of pages can go, if they need not lie beside any hole.
  Extension any_extension(Lane& lane, const Need& need, Bytes size);
  /// Gives the order for the source, and sets the addresses aside as `extension.gap`.
  Growth begin_growth(const Need& need, Extension& extension, Bytes capacity);
  void end_growth(Lane& lane, const Need& need, const Extension& extension, const Supply& supply);

  using Pieces = std::unordered_set<const Extent*>;
  /// Calls `visit` with each page that has only holes and `parked` pieces on it.
  void for_each_idle_page(const Pieces& parked, const std::function<void(const Page&)>& visit);
  /// Takes at least `wanted` bytes of wholly shared pages out of the table, if there are that many.
  /// No work may be left on shared holes. Pages that are not held do not count.
  Shrinking begin_shrinking(PageTable& pages, SizeClass size_class, Bytes wanted,
                            bool (*is_chosen)(const Page&) = nullptr);
  void end_shrinking(const Shrinking& shrinking);
  [[nodiscard]] bool can_split_pages() const {
    return traits_.trades_holes && traits_.splits && source_->traits().is_paged && !is_frozen_;
  }
  /// Whether a large block has ever lain on small pages. Its small holes may then be such blocks'.
  [[nodiscard]] bool has_mixed_sizes() const { return has_mixed_sizes_; }
  void note_mixed_sizes() { has_mixed_sizes_ = true; }
  /// No work may be left on the cluster, and none of its blocks be freed before `end_split`.
  void begin_split(Cluster& cluster);
  /// Its blocks and holes are then of the small class, so that no new block spans both page sizes.
  void end_split(const Cluster& cluster, bool is_done);
  /// Whether it has no lane, no region and no call in progress.
  [[nodiscard]] bool is_unused() const {
    return lanes_.is_empty() && regions_.all().empty() && shrinkings_ == 0;
  }

  // ---- For observers

  [[nodiscard]] const Regions& regions() const { return regions_; }
  /// Calls `visit` with each hole, its class, and its lane or null.
  void for_each_hole(const std::function<void(const Extent&, SizeClass, const Lane*)>& visit);
  /// Returns the bytes that are no hole and no gap: blocks, and pages on their way in or out.
  Bytes check_invariants(const PageTable& pages);

 private:
  HeapStorage::Shard& shard_of(const Lane& lane) { return storage_.shards_[lane.shard_]; }
  static Block* make_block(Lane& lane, HeapStorage::Shard& shard, SizeClass size_class, Range range,
                           Extent* pieces) {
    Block* block = shard.blocks.take();
    static_cast<Range&>(*block) = range;
    block->lane = &lane;
    block->pieces = pieces;
    block->view = nullptr;
    block->size_class = size_class;
    block->reuse = Block::kAtOnce;
    block->seen = Block::kNever;
    block->may_be_busy = false;
    block->site = nullptr;
    ++lane.blocks_;
    return block;
  }
  static void end_block(Lane& lane, HeapStorage::Shard& shard, Block* block) {
    lane.oldest_freed_ = std::min(lane.oldest_freed_, block->allocated_in);
    shard.blocks.give_back(block);
  }
  [[nodiscard]] Extent* whole_region_for(const Lane& lane, SizeClass size_class, Bytes size) const;
  std::vector<HoleSet*> other_sets_on_stream(const Lane& lane, SizeClass size_class);
  [[gnu::noinline]] HoleSet& unusual_holes_for(Block& block);
  /// Moves a part of a hole to another set.
  void move_part(Extent* hole, Range part, HoleSet& to);
  /// Calls `visit` with each set of holes that is not frozen, and its lane or null.
  template <class Visit>
  void for_each_set(SizeClass size_class, const Visit& visit) {
    visit(shared_[size_class], nullptr);
    lanes_.for_each_set(size_class, visit);
    for (auto& [key, zone] : zones_) {
      if (size_class == kLarge) visit(zone.fresh, nullptr);
    }
  }
  [[nodiscard]] bool keeps_bands(SizeClass size_class) const;
  std::size_t area_for(const StreamRef& stream);
  Zone& zone_for(Lane& lane, const Need& need);

  HeapStorage& storage_;
  HeapTraits traits_;
  bool is_frozen_ = false;
  bool is_splitting_ = false;
  bool has_mixed_sizes_ = false;
  bool is_paused_ = false;
  const HeapId id_;
  const std::shared_ptr<PageSource> source_;
  const Tuning& tuning_;
  Lanes lanes_;
  Regions regions_;
  /// By area or a private lane's stream, that lane's library, band and page size.
  std::map<std::tuple<std::uint64_t, Library, Bytes, Bytes>, Zone> zones_;
  std::size_t areas_given_ = 0;
  Tag tag_ = nullptr;
  TagUsers users_;
  Epoch retired_in_ = 0;
  int shrinkings_ = 0;
  PerClass<HoleSet> shared_;  ///< Past their grace period: any lane may have them.
  PerClass<HoleSet> frozen_;
};

}  // namespace millpond::core
