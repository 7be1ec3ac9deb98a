#pragma once

#include <mutex>

#include "base/of_this_process.hpp"

namespace millpond::core {

/// Sole use of this process's one T, for as long as this object lives. A fork gets a new T.
/// The type names the table, so no two tables may have the same one.
template <class T>
class Exclusive {
 public:
  T* operator->() const { return &shared_.value; }
  T& operator*() const { return shared_.value; }

 private:
  struct Shared {
    std::mutex mutex;
    T value;
  };

  Shared& shared_ = of_this_process<Shared>();
  std::lock_guard<std::mutex> guard_{shared_.mutex};
};

}  // namespace millpond::core
