#pragma once

#include <deque>
#include <vector>

namespace millpond::core {

/// Objects with stable addresses that are reused as they were left, without reconstruction.
template <class T>
class Recycler {
 public:
  T* take() {
    if (spare_.empty()) return &storage_.emplace_back();
    T* object = spare_.back();
    spare_.pop_back();
    return object;
  }

  void give_back(T* object) { spare_.push_back(object); }

 private:
  std::deque<T> storage_;
  std::vector<T*> spare_;
};

}  // namespace millpond::core
