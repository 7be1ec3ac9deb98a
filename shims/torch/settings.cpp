#include "settings.hpp"

namespace millpond::shim {
namespace {

std::atomic<const char*> named_backend = nullptr;

void note_backend(std::string settings) {
  const auto is_space = [](unsigned char letter) { return std::isspace(letter) != 0; };
  settings.erase(std::remove_if(settings.begin(), settings.end(), is_space), settings.end());
  for (const char* name : {"native", "cudaMallocAsync"}) {
    if (settings.find(std::string("backend:") + name) != std::string::npos) named_backend = name;
  }
}

}  // namespace

std::string backend_name() {
  if (named_backend == nullptr) {
    // Read anew, since a program may set them at any time before PyTorch parses them.
    auto settings = c10::utils::get_env("PYTORCH_CUDA_ALLOC_CONF");
    if (!settings) settings = c10::utils::get_env("PYTORCH_ALLOC_CONF");
    note_backend(settings.value_or(""));
  }
  const char* name = named_backend;
  return name != nullptr ? name : "millpond";
}

void follow_settings() {
#if MILLPOND_TORCH_MINOR >= 11
  auto& hook = Config::getConfigParserHook();
  if (!hook) return;
  hook = [parse = hook](const std::string& settings) {
    CudaConfig::instance();  // It parses the environment, whose backend may be another.
    note_backend(settings);
    parse(settings);
  };
#endif
}

bool asks_for_expandable_segments() {
#if MILLPOND_TORCH_MINOR >= 10
  return Config::use_expandable_segments();
#else
  return Config::expandable_segments();
#endif
}

bool asks_to_reuse_joined_blocks() {
#if MILLPOND_TORCH_MINOR >= 9
  return CudaConfig::graph_capture_record_stream_reuse();
#else
  return false;
#endif
}

cca::AllocatorConfigInfo allocator_settings() {
  cca::AllocatorConfigInfo settings{};
  settings.garbage_collection_threshold = Config::garbage_collection_threshold();
  settings.max_split_size = Config::max_split_size();
  settings.pinned_num_register_threads = CudaConfig::pinned_num_register_threads();
  settings.expandable_segments = asks_for_expandable_segments();
  settings.release_lock_on_malloc = CudaConfig::release_lock_on_cudamalloc();
  settings.pinned_use_host_register = CudaConfig::pinned_use_cuda_host_register();
#if MILLPOND_TORCH_MINOR >= 9
  settings.graph_capture_record_stream_reuse = asks_to_reuse_joined_blocks();
#endif
  settings.last_allocator_settings = Config::last_allocator_settings();
  settings.roundup_power2_divisions = Config::roundup_power2_divisions();
  return settings;
}

}  // namespace millpond::shim
