#include "intercept/accesses.hpp"

#include <cstring>
#include <unordered_map>

#include "base/exclusive.hpp"
#include "intercept/gpus.hpp"
#include "intercept/loaded_objects.hpp"
#include "pages/pooled_addresses.hpp"

namespace millpond::intercept {
namespace {

/// A parameter of this size is taken to be a list of arrays. PyTorch's lists have about 3 KiB.
constexpr std::size_t kSmallestList = 2048;
/// Few other kernels name more arrays.
constexpr std::size_t kUsualArrays = 8;

struct Kernel {
  bool is_of_library = false;  ///< Its handle is a CUkernel, and no CUfunction.
  bool is_opaque = true;
  bool works_in_tiles = false;
  /// Of its parameters, where no other code can come to have its handle and its name. Asking takes
  /// as long as the launch.
  std::shared_ptr<const std::vector<std::size_t>> sizes;
};

/// A handle may come to mean another kernel, so each has its name with it.
struct KnownKernels {
  std::unordered_map<cu::Function, std::pair<std::string, Kernel>> by_handle;
};

bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](auto part) { return text.find(part) != text.npos; });
}

/// Only code that is known to get everything that it writes as an argument. PyTorch's own kernels
/// have C++ names, unlike those that it compiles for a program. Its grouped products and its
/// collectives take arrays of pointers.
bool names_all_it_writes(std::string_view name, std::string_view file) {
  if (file == "libtorch_cuda.so") {
    return name.starts_with("_Z") &&
           !contains_any(name, {"GroupProblemShape", "c10d", "nccl", "magma"});
  }
  const auto is_prefix = [&](std::string_view prefix) { return name.starts_with(prefix); };
  constexpr std::array kGenerated{"triton_poi_fused", "triton_red_fused", "triton_per_fused",
                                  "triton_tem_fused", "triton_for_fused", "cupy_"};
  return file.starts_with("libcudnn") || std::ranges::any_of(kGenerated, is_prefix);
}

/// Attention, convolutions and products, as the libraries that have them name their kernels.
bool works_in_tiles(std::string_view name) {
  return contains_any(name, {"sdpa", "flash", "fmha", "attn", "attention", "fprop", "dgrad",
                             "wgrad", "convolve", "gemm", "triton_tem_"});
}

/// Null if the driver cannot tell.
std::shared_ptr<const std::vector<std::size_t>> parameter_sizes(cu::Function handle,
                                                                bool is_of_library) {
  const auto describe = is_of_library ? driver().cuKernelGetParamInfo : driver().cuFuncGetParamInfo;
  auto sizes = std::make_shared<std::vector<std::size_t>>();
  std::size_t offset = 0;
  std::size_t size = 0;
  cu::Result result = cu::kSuccess;
  while ((result = describe(handle, sizes->size(), &offset, &size)) == cu::kSuccess)
    sizes->push_back(size);
  return result == cu::kInvalidValue ? sizes : nullptr;
}

/// Empty in that case too.
std::optional<Kernel> kernel_of(cu::Function handle, const void* caller) {
  constexpr std::size_t kMostKernels = 1 << 14;
  if (driver().cuKernelGetParamInfo == nullptr || driver().cuFuncGetParamInfo == nullptr) return {};
  const auto name_as = [&](bool is_of_library) {
    const char* name = nullptr;
    const auto ask = is_of_library ? driver().cuKernelGetName : driver().cuFuncGetName;
    return ask(&name, handle) == cu::kSuccess ? name : nullptr;
  };
  {
    const core::Exclusive<KnownKernels> known;
    if (const auto found = known->by_handle.find(handle); found != known->by_handle.end()) {
      const auto& [known_name, kernel] = found->second;
      const char* name = name_as(kernel.is_of_library);
      if (name != nullptr && known_name == name) return kernel;
    }
  }
  Kernel kernel{.is_of_library = name_as(false) == nullptr};
  const char* name = name_as(kernel.is_of_library);
  if (name == nullptr) return {};
  const std::string_view file = calling_file(caller);
  kernel.is_opaque = !names_all_it_writes(name, file);
  kernel.works_in_tiles = works_in_tiles(name);
  if (file.starts_with("libcublas") || (file == "libtorch_cuda.so" && !kernel.is_opaque)) {
    kernel.sizes = parameter_sizes(handle, kernel.is_of_library);
  }
  const core::Exclusive<KnownKernels> known;
  if (known->by_handle.size() == kMostKernels) known->by_handle.clear();
  known->by_handle[handle] = {name, kernel};
  return kernel;
}

void add_addresses(const Kernel& kernel, std::span<const std::byte> bytes,
                   std::vector<core::Access>& named) {
  const bool is_of_product = InProduct::is_active();
  const bool is_reread = kernel.works_in_tiles && !is_of_product;
  for (; bytes.size() >= sizeof(core::Address); bytes = bytes.subspan(sizeof(core::Address))) {
    core::Address word = 0;
    std::memcpy(&word, bytes.data(), sizeof(word));
    if (!core::PooledAddresses::may_contain(word)) continue;
    named.push_back({word, 0, 1, true, is_of_product, is_reread});
  }
}

/// A kernel that takes a list of arrays works through it in several launches, and leaves the
/// entries that are done in its arguments. Those are not used again.
void discount_repeats(cu::Function kernel, bool takes_list, std::vector<core::Access>& named) {
  struct Last {
    cu::Function kernel = nullptr;
    std::vector<core::Address> addresses;
  };
  const core::Exclusive<Last> last;
  std::vector<core::Address> addresses;
  if (takes_list) {
    for (core::Access& access : named) {
      addresses.push_back(access.address);
      if (kernel == last->kernel && std::ranges::binary_search(last->addresses, access.address))
        access.passes = 0;
    }
    std::ranges::sort(addresses);
  }
  *last = {kernel, std::move(addresses)};
}

/// The parameters are either one pointer each, or one buffer that `extra` describes.
Accesses accesses_of_launch(std::uintptr_t function, std::uintptr_t parameters,
                            std::uintptr_t extra, const void* caller) {
  auto* const handle = reinterpret_cast<cu::Function>(function);
  // Asking about a kernel may load it, which a capture may forbid.
  const bool may_ask = handle != nullptr && !core::Gpus::get().gate().has_announced_capture();
  const std::optional<Kernel> kernel = may_ask ? kernel_of(handle, caller) : std::nullopt;
  if (!kernel) return {};
  Accesses accesses{.is_opaque = kernel->is_opaque && !InProduct::is_active()};
  accesses.named.reserve(kUsualArrays);
  if (const auto* each = reinterpret_cast<const std::byte* const*>(parameters)) {
    const auto sizes =
        kernel->sizes ? kernel->sizes : parameter_sizes(handle, kernel->is_of_library);
    if (!sizes) return {};
    bool takes_list = false;
    for (std::size_t index = 0; index < sizes->size(); ++index) {
      takes_list = takes_list || (*sizes)[index] >= kSmallestList;
      add_addresses(*kernel, {each[index], (*sizes)[index]}, accesses.named);
    }
    if (!InProduct::is_active()) discount_repeats(handle, takes_list, accesses.named);
    return accesses;
  }
  const std::byte* buffer = nullptr;
  std::size_t size = 0;
  for (const auto* key = reinterpret_cast<const std::uintptr_t*>(extra);
       key != nullptr && *key != 0; key += 2) {
    if (*key == cu::kLaunchBuffer) buffer = reinterpret_cast<const std::byte*>(key[1]);
    if (*key == cu::kLaunchBufferSize) size = *reinterpret_cast<const std::size_t*>(key[1]);
  }
  if (buffer != nullptr) add_addresses(*kernel, {buffer, size}, accesses.named);
  return accesses;
}

}  // namespace

Shape shape_of(std::string_view symbol) {
  constexpr std::pair<std::string_view, Shape> kShapes[] = {
      {"cuLaunchKernelEx", Shape::kLaunchWithConfig},
      {"cuLaunchKernel", Shape::kLaunch},
      {"cuLaunchCooperativeKernel", Shape::kCooperativeLaunch},
      {"cuMemcpy", Shape::kCopy},
      {"cuMemcpyHtoD", Shape::kCopy},
      {"cuMemcpyDtoH", Shape::kCopy},
      {"cuMemcpyDtoD", Shape::kCopy},
      {"cuMemsetD8", Shape::kFillOfBytes},
      {"cuMemsetD16", Shape::kFillOfHalves},
      {"cuMemsetD32", Shape::kFillOfWords}};
  for (const std::string_view suffix : {"_ptsz", "_ptds", "_v2", "Async"}) {
    if (symbol.ends_with(suffix)) symbol.remove_suffix(suffix.size());
  }
  const auto* found =
      std::ranges::find(kShapes, symbol, &std::pair<std::string_view, Shape>::first);
  return found != std::end(kShapes) ? found->second : Shape::kUnknown;
}

Accesses accesses_of(Shape shape, const Arguments& arguments, const void* caller) {
  const auto fill = [&](core::Bytes item) {
    return Accesses{{{arguments[0], arguments[2] * item}}, false};
  };
  switch (shape) {
    case Shape::kLaunch:
      return accesses_of_launch(arguments[0], arguments[9], arguments[10], caller);
    case Shape::kCooperativeLaunch:
      return accesses_of_launch(arguments[0], arguments[9], 0, caller);
    case Shape::kLaunchWithConfig:
      return accesses_of_launch(arguments[1], arguments[2], arguments[3], caller);
    case Shape::kCopy:
      return {{{arguments[0], arguments[2]}, {arguments[1], arguments[2], 1, false}}, false};
    case Shape::kFillOfBytes:
      return fill(1);
    case Shape::kFillOfHalves:
      return fill(2);
    case Shape::kFillOfWords:
      return fill(4);
    case Shape::kUnknown:
      break;
  }
  return {};
}

}  // namespace millpond::intercept
