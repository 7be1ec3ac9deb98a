#include "exchange/layout.hpp"

#include <algorithm>
#include <limits>

#include "base/error.hpp"
#include "millpond/millpond.h"

namespace millpond::core {
namespace {

constexpr int kMostAxes = 64;
constexpr Bytes kByteBits = 8;

template <class... Parts>
void require(bool holds, const Parts&... fault) {
  if (!holds) fail(MILLPOND_UNREPRESENTABLE, "not a valid array: ", fault...);
}

std::int64_t product(std::int64_t left, std::int64_t right) {
  std::int64_t result = 0;
  require(!__builtin_mul_overflow(left, right, &result), "its size overflows 64 bits");
  return result;
}

bool fits(std::int64_t stride, std::int64_t extent, std::int64_t item_size) {
  std::int64_t span = 0;
  return !__builtin_mul_overflow(stride, item_size, &span) &&
         !__builtin_mul_overflow(span, extent, &span);
}

}  // namespace

Layout::Layout(const millpond_dl_tensor& tensor, std::uint64_t flags)
    : tensor_(tensor), flags_(flags & (MILLPOND_DL_READ_ONLY | MILLPOND_DL_SUBBYTE_PADDED)) {
  const int rank = tensor.ndim;
  const auto [code, bits, lanes] = tensor.dtype;
  require(rank >= 0 && rank <= kMostAxes, "it has ", rank, " dimensions; 0 to 64 are possible");
  require(rank == 0 || tensor.shape != nullptr, "it has dimensions but no shape");
  require(code <= MILLPOND_DL_LAST_CODE && bits > 0 && lanes > 0, "its data type has code ", +code,
          ", ", +bits, " bits and ", lanes, " lanes");
  require(tensor.device.type > 0 && tensor.device.id >= 0, "its device is (", tensor.device.type,
          ", ", tensor.device.id, ")");

  extents_.resize(2 * static_cast<std::size_t>(rank));
  std::int64_t dense = 1;
  const bool is_empty = std::count(tensor.shape, tensor.shape + rank, 0) > 0;
  for (int axis = rank; axis-- > 0;) {
    const std::int64_t extent = extents_[axis] = tensor.shape[axis];
    require(extent >= 0, "dimension ", axis, " is negative (", extent, ")");
    extents_[rank + axis] = tensor.strides != nullptr ? tensor.strides[axis] : dense;
    // A stride that is never taken may be anything, and consumers multiply it all the same.
    const bool is_taken = extent > 1 && !is_empty;
    if (!fits(extents_[rank + axis], extent, bits * lanes / 8 + 1)) {
      require(!is_taken, "the stride of dimension ", axis, " overflows 64 bits");
      extents_[rank + axis] = 0;
    }
    dense = product(dense, std::max<std::int64_t>(extent, 1));
  }
  const auto all_bits = static_cast<Bytes>(product(dense, static_cast<std::int64_t>(item_bits())));
  bytes_ = is_empty ? 0 : round_up(all_bits, kByteBits) / kByteBits;

  tensor_.shape = extents_.data();
  tensor_.strides = extents_.data() + rank;
  tensor_.byte_offset = 0;
  if (tensor.data == nullptr) return;
  const Address base = data();
  place(base + tensor.byte_offset);
  if (is_empty) return;
  const Range all = span();
  require(base <= data() && all.begin <= data() && data() < all.end(),
          "its offset or strides reach outside the address space");
}

Bytes Layout::item_bits() const {
  const Bytes bits = Bytes{tensor_.dtype.bits} * tensor_.dtype.lanes;
  return (flags_ & MILLPOND_DL_SUBBYTE_PADDED) != 0 ? round_up(bits, kByteBits) : bits;
}

Range Layout::span() const {
  std::int64_t before = 0;  // In elements.
  std::int64_t from_first = 1;
  for (int axis = 0; axis < tensor_.ndim; ++axis) {
    const std::int64_t reach = tensor_.strides[axis] * (tensor_.shape[axis] - 1);
    std::int64_t& side = reach < 0 ? before : from_first;
    require(!__builtin_add_overflow(side, std::abs(reach), &side), "its strides overflow 64 bits");
  }
  const auto in_bytes = [&](std::int64_t count) {
    const std::int64_t bits = product(count, static_cast<std::int64_t>(item_bits()));
    return round_up(static_cast<Bytes>(bits), kByteBits) / kByteBits;
  };
  return {data() - in_bytes(before), in_bytes(before) + in_bytes(from_first)};
}

std::optional<int> Layout::device() const {
  switch (tensor_.device.type) {
    case MILLPOND_DL_CPU:
    case MILLPOND_DL_CUDA_HOST:
      return MILLPOND_HOST;
    case MILLPOND_DL_CUDA:
    case MILLPOND_DL_CUDA_MANAGED:
      return tensor_.device.id;
    default:
      return {};
  }
}

Gather Layout::elements() const {
  Gather gather{.from = data(), .item = item_bits() / kByteBits};
  bool is_row_major = true;
  for (int axis = tensor_.ndim; axis-- > 0;) {
    const auto extent = static_cast<std::uint64_t>(tensor_.shape[axis]);
    if (extent == 1) continue;
    const std::int64_t stride = tensor_.strides[axis];
    is_row_major = is_row_major && stride == static_cast<std::int64_t>(gather.count);
    gather.axes.at(gather.rank++) = {extent, stride * static_cast<std::int64_t>(gather.item)};
    gather.count *= extent;
  }
  if (is_row_major) return {.from = data(), .item = bytes_};
  if (item_bits() % kByteBits != 0) {
    fail(MILLPOND_UNREPRESENTABLE, "a strided array of packed ", item_bits(),
         "-bit elements cannot be copied");
  }
  return gather;
}

millpond_dl_device dl_device_of(int device) {
  if (device < MILLPOND_HOST) fail(MILLPOND_NO_DEVICE, "device ", device, " cannot hold arrays");
  if (device == MILLPOND_HOST) return {MILLPOND_DL_CPU, 0};
  return {MILLPOND_DL_CUDA, device};
}

}  // namespace millpond::core
