#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace millpond::core {

/// Goes up by one in each forked child.
std::uint64_t fork_generation();

/// A device and an inode.
using FileId = std::pair<std::uint64_t, std::uint64_t>;

/// Owns a file descriptor. A forked child's copy is closed at once: a socket left open there would
/// hide this process's death from its peers.
class Descriptor {
 public:
  Descriptor() = default;
  /// Takes what `open` returns, which is negative for none. Forks wait for `open`, so it must not
  /// block. errno is left as `open` set it.
  explicit Descriptor(const std::function<int()>& open);
  /// The same for several at once.
  static std::vector<Descriptor> all(const std::function<std::vector<int>()>& open);
  Descriptor(Descriptor&& other) noexcept { *this = std::move(other); }
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    std::swap(file_, other.file_);
    std::swap(generation_, other.generation_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }
  /// False once the program has closed it, as one that closes all descriptors does. The number may
  /// then be the program's own, so it is never closed again.
  [[nodiscard]] bool is_intact() const;

 private:
  int number_ = -1;
  FileId file_;
  std::uint64_t generation_ = 0;
};

/// Throws the error that errno names.
[[noreturn]] void fail_from_errno(const char* call);

}  // namespace millpond::core
