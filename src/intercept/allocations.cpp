#include "intercept/allocations.hpp"

#include <map>

#include "base/exclusive.hpp"
#include "intercept/open_ranges.hpp"
#include "intercept/serving.hpp"
#include "intercept/state.hpp"
#include "intercept/transports.hpp"
#include "share/range_handle.hpp"

namespace millpond::intercept {
namespace {

using core::Address;
using core::kHostPage;
using core::Pool;
using core::Range;

Range host_pages_under(Range range) {
  const Address begin = core::round_down(range.begin, kHostPage);
  return {begin, core::round_up(range.end(), kHostPage) - begin};
}

/// PyTorch's own allocator cuts tensors from segments, so callers expect the range around one to be
/// whole host pages, and export it as a dma-buf. Other libraries' arrays are allocations of their
/// own, and callers expect the handle of one to open at its first byte.
bool is_tensor(Pool& pool, Range range) {
  const std::optional<millpond_block> block = pool.find(range.begin);
  return block && std::string_view(core::Process::get().name_of(block->library)) == "torch";
}

/// Where callers were told that tensors begin, for those that begin inside a host page. A caller
/// that takes a handle without asking for the range has been told the tensor's own address.
class ToldBeginnings {
 public:
  /// Notes the first answer for a tensor, and says whether that was its host pages.
  bool tell(Range tensor, Question question) {
    if (tensor.begin % kHostPage == 0) return true;
    const Told first{tensor.size, question == Question::kRange};
    Told& told = told_.try_emplace(tensor.begin, first).first->second;
    if (told.size != tensor.size) told = first;
    return told.is_widened;
  }

  /// The tensors, live or not, that were said to begin at this host page. The last comes first.
  std::vector<Range> widened_to(Address page) {
    std::vector<Range> tensors;
    for (auto one = told_.upper_bound(page); one != told_.end() && one->first < page + kHostPage;
         ++one) {
      if (one->second.is_widened) tensors.insert(tensors.begin(), {one->first, one->second.size});
    }
    return tensors;
  }

 private:
  struct Told {
    core::Bytes size;
    bool is_widened;
  };

  std::map<Address, Told> told_;
};

/// The tensor that a caller means by the beginning of its range, where another block or none lies.
std::optional<Range> tensor_told_to_begin_at(Pool& pool, Address address) {
  if (address % kHostPage != 0) return {};
  for (const Range told : core::Exclusive<ToldBeginnings>()->widened_to(address)) {
    const std::optional<Range> live = pool.allocation_at(told.begin);
    if (live && live->begin == told.begin && live->size == told.size) return told;
  }
  return {};
}

std::optional<Allocation> find_in(Pool& pool, int gpu, const Call& call, Address address,
                                  Question question) {
  const std::optional<Range> tensor = tensor_told_to_begin_at(pool, address);
  if (tensor && !is_ucx(call)) {
    return Allocation{gpu, host_pages_under(*tensor), Allocation::kHostPages};
  }
  const std::optional<Range> range = pool.allocation_at(address);
  if (!range) return {};
  const Range pages = host_pages_under(*range);
  const bool is_widened = question != Question::kOther && pages.size != range->size &&
                          !is_ucx(call) && is_tensor(pool, *range) &&
                          core::Exclusive<ToldBeginnings>()->tell(*range, question);
  return is_widened ? Allocation{gpu, pages, Allocation::kHostPages} : Allocation{gpu, *range};
}

std::optional<Allocation> find_allocation(const Call& call, Address address, Question question) {
  if (const auto served = served_at(address)) {
    return Allocation{served->gpu, served->range, Allocation::kBlock, served->number};
  }
  if (const auto open = OpenRanges::get().at(address)) {
    return Allocation{open->gpu, open->range, Allocation::kOpened, open->number};
  }
  std::optional<Allocation> found;
  if (!is_in_force()) return found;
  core::Process::get().any_pool([&](int gpu, Pool& pool) {
    if (gpu >= 0) found = find_in(pool, gpu, call, address, question);
    return found.has_value();
  });
  return found;
}

}  // namespace

std::optional<Allocation> allocation_at(const Call& call, cu::Pointer pointer,
                                        Question question) noexcept {
  std::optional<Allocation> found;
  attempt([&] {
    found = find_allocation(call, pointer, question);
    if (!found || found->kind == Allocation::kOpened) return;
    note_interest(call, found->gpu, found->range, question != Question::kOther);
  });
  return found;
}

std::uint64_t buffer_id_of(const Allocation& allocation) {
  constexpr std::uint64_t kAboveTheDrivers = std::uint64_t{1} << 63;
  const std::optional<core::Backing> pages = pool_of(allocation.gpu).pages_under(allocation.range);
  std::uint64_t id = pages ? core::RangeHandle::digest_of(*pages) : 0;
  for (const std::uint64_t part :
       {allocation.range.begin, allocation.range.size, allocation.number}) {
    id = core::RangeHandle::mixed(id, part);
  }
  return id | kAboveTheDrivers;
}

}  // namespace millpond::intercept
