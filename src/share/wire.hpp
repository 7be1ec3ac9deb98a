#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "base/error.hpp"

namespace millpond::core {

/// A request is its kind, a sequence number, and the fields named here. A reply is that number, a
/// status, and either the fields after the arrow or the text of an error. The sequence number of an
/// open names the lease that it makes. A Permit is a lease, or else 0 and the handle of an export.
enum class Request : std::uint64_t {
  kOpen,       ///< Handle -> Parcel
  kCancel,     ///< Handle ->
  kWatch,      ///< Permit -> the receiver's number, (the shared file, a socket for recalls)
  kPages,      ///< Permit, first index, serials -> the words (and descriptors) of the first tickets
  kRelease,    ///< leases; it has no reply
  kLease,      ///< an export's Handle, a send's number ->
  kDecline,    ///< The same; it has no reply
  kOpenRange,  ///< RangeHandle -> Parcel
};

/// Values in this machine's own layout, and perhaps descriptors.
class Message {
 public:
  static constexpr std::size_t kMostBytes = std::size_t{128} << 10;
  static constexpr std::size_t kMostDescriptors = 64;

  template <class... Values>
  Message& put(const Values&... values) {
    (put_one(values), ...);
    return *this;
  }

  template <class T>
  T take() {
    T value{};
    take_into(value);
    return value;
  }

  std::string bytes;
  std::vector<std::shared_ptr<const Descriptor>> descriptors;

 private:
  template <class T>
  static constexpr bool kIsPlain = std::is_trivially_copyable_v<T>;

  template <class T>
  void put_one(const T& value) {
    if constexpr (kIsPlain<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
    } else {
      put_one(std::uint64_t{value.size()});
      for (const auto& element : value) put_one(element);
    }
  }

  template <class T>
  void take_into(T& value) {
    if constexpr (kIsPlain<T>) {
      if (bytes.size() - taken_ < sizeof(value)) fail(MILLPOND_INTERNAL_ERROR, "a short message");
      std::memcpy(static_cast<void*>(&value), bytes.data() + taken_, sizeof(value));
      taken_ += sizeof(value);
    } else {
      for (auto left = take<std::uint64_t>(); left > 0; --left) {
        value.push_back(take<typename T::value_type>());
      }
    }
  }

  std::size_t taken_ = 0;
};

}  // namespace millpond::core
