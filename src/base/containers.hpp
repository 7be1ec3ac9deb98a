#pragma once

#include <algorithm>
#include <vector>

namespace millpond::core {

template <class T>
void add_once(std::vector<T>& items, const T& item) {
  if (std::ranges::find(items, item) == items.end()) items.push_back(item);
}

}  // namespace millpond::core
