#pragma once

#include "heap/heaps.hpp"

namespace millpond::core {

/// The clusters of the trading heaps that can be split and would give back `least_share` of their
/// bytes, those that give back most for their size first.
std::vector<Cluster> find_sparse_clusters(Heaps& heaps, const PageTable& pages, double least_share);

}  // namespace millpond::core
