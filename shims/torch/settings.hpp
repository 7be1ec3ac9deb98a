#pragma once

#include <c10/util/env.h>

#include "core.hpp"

namespace millpond::shim {

/// "millpond", unless PyTorch's settings name a backend. PyTorch asserts, whenever it parses them,
/// that the allocator has that name.
std::string backend_name();
/// Makes `backend_name` follow the settings that are given at run time too, from 2.11 on.
void follow_settings();

/// Whether the environment turns PyTorch's caching off. As in PyTorch, the first answer stays.
inline bool is_caching_forbidden() {
  static const bool is_forbidden = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
  return is_forbidden;
}

/// Expandable segments give memory back without a wait for other streams.
bool asks_for_expandable_segments();
/// graph_capture_record_stream_reuse.
bool asks_to_reuse_joined_blocks();

cca::AllocatorConfigInfo allocator_settings();

}  // namespace millpond::shim
