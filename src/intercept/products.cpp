#include "intercept/products.hpp"

#include <dlfcn.h>

#include <cmath>

#include "intercept/accesses.hpp"
#include "intercept/call.hpp"
#include "intercept/gpus.hpp"
#include "intercept/loaded_objects.hpp"
#include "intercept/streams.hpp"

namespace millpond::intercept {
namespace {

using core::Bytes;

/// Every parameter is an integer or a pointer, and none of these functions has more. One of 32 bits
/// leaves the rest of its word undefined.
using ProductArguments = std::array<std::uintptr_t, 23>;

struct ProductFunction {
  const char* symbol;
  Bytes item;  ///< The size of an element, or 0 if each matrix has its type after its address.
  bool is_batched = false;
  bool is_light = false;  ///< It is cuBLASLt's, whose matrices have descriptors.
};
constexpr std::array<ProductFunction, 14> kProductFunctions{
    {{"cublasHgemm", 2},
     {"cublasSgemm_v2", 4},
     {"cublasDgemm_v2", 8},
     {"cublasCgemm_v2", 8},
     {"cublasZgemm_v2", 16},
     {"cublasSgemmEx", 0},
     {"cublasGemmEx", 0},
     {"cublasHgemmStridedBatched", 2, true},
     {"cublasSgemmStridedBatched", 4, true},
     {"cublasDgemmStridedBatched", 8, true},
     {"cublasCgemmStridedBatched", 8, true},
     {"cublasZgemmStridedBatched", 16, true},
     {"cublasGemmStridedBatchedEx", 0, true},
     {"cublasLtMatmul", 0, false, true}}};

// These three are set before any wrapper that needs them can be found.
std::array<void*, kProductFunctions.size()> product_originals{};
int (*get_handles_stream)(std::uintptr_t handle, cu::Stream* stream) = nullptr;
int (*get_layout_attribute)(std::uintptr_t layout, int attribute, void* value, std::size_t size,
                            std::size_t* written) = nullptr;

/// By cudaDataType. 0 for those that are no whole number of bytes, or not known.
Bytes size_of_type(std::uint32_t type) {
  constexpr std::array<Bytes, 16> kSizes{4, 8, 2, 1, 8, 16, 4, 2, 1, 2, 4, 8, 4, 8, 2, 4};
  constexpr std::uint32_t kFirstOf8BitFloats = 28;
  if (type == kFirstOf8BitFloats || type == kFirstOf8BitFloats + 1) return 1;
  return type < kSizes.size() ? kSizes.at(type) : 0;
}

/// `lines` runs of `length` elements, `pitch` apart, and `count` of those, `stride` apart.
struct Matrix {
  [[nodiscard]] double elements() const {
    return static_cast<double>(length) * static_cast<double>(lines);
  }
  /// Empty if it is empty or makes no sense, which cuBLAS will tell its caller.
  [[nodiscard]] std::optional<core::Operand> as_operand(double reuse) const {
    if (item == 0 || length <= 0 || lines <= 0 || count <= 0 || pitch < length || stride < 0)
      return {};
    const double extent = (static_cast<double>(stride) * static_cast<double>(count - 1) +
                           static_cast<double>(pitch) * static_cast<double>(lines - 1) +
                           static_cast<double>(length)) *
                          static_cast<double>(item);
    if (extent >= 0x1p50) return {};
    const auto distinct = static_cast<double>(stride == 0 ? 1 : count);
    return core::Operand{
        {address, static_cast<Bytes>(extent)},
        static_cast<Bytes>(std::min(elements() * distinct * static_cast<double>(item), extent)),
        static_cast<float>(reuse * static_cast<double>(count) / distinct)};
  }

  core::Address address = 0;
  Bytes item = 0;
  std::int64_t length = 0;
  std::int64_t lines = 0;
  std::int64_t pitch = 0;
  std::int64_t count = 1;
  std::int64_t stride = 0;
};

struct ProductCall {
  std::array<std::size_t, 2> places;  ///< Of the operands' addresses among the arguments.
  std::array<std::optional<core::Operand>, 2> operands;
  core::Address result = 0;
  cu::Stream stream = nullptr;
};

/// (handle, transposes A, transposes B, m, n, k, alpha, A..., B..., beta, C..., count), where a
/// matrix is (address, [type], pitch, [stride]) and lies in columns.
std::optional<ProductCall> read_call(const ProductFunction& function,
                                     const ProductArguments& words) {
  constexpr std::size_t kFirstMatrix = 7;
  const auto number = [&](std::size_t index) { return static_cast<std::int32_t>(words.at(index)); };
  const std::size_t typed = function.item == 0 ? 1 : 0;
  const std::size_t width = 2 + typed + (function.is_batched ? 1 : 0);
  const auto matrix = [&](std::size_t at, bool is_transposed, int rows, int columns) {
    return Matrix{words.at(at),
                  typed != 0 ? size_of_type(number(at + 1)) : function.item,
                  is_transposed ? columns : rows,
                  is_transposed ? rows : columns,
                  number(at + 1 + typed),
                  function.is_batched ? number(kFirstMatrix + 3 * width + 1) : 1,
                  function.is_batched ? static_cast<std::int64_t>(words.at(at + 2 + typed)) : 0};
  };
  const auto [m, n, k] = std::tuple(number(3), number(4), number(5));
  ProductCall call{{kFirstMatrix, kFirstMatrix + width}};
  // CUBLAS_OP_T and CUBLAS_OP_C are the two that transpose.
  const auto transposes = [&](std::size_t index) {
    return number(index) == 1 || number(index) == 2;
  };
  call.operands = {matrix(call.places[0], transposes(1), m, k).as_operand(n),
                   matrix(call.places[1], transposes(2), k, n).as_operand(m)};
  call.result = words.at(kFirstMatrix + 2 * width + 1);
  return get_handles_stream(words[0], &call.stream) == 0 ? std::optional(call) : std::nullopt;
}

/// Its `item` is 0 unless it is a plain matrix in columns or rows.
Matrix read_layout(core::Address address, std::uintptr_t layout) {
  enum Attribute : std::uint8_t {
    kType,
    kOrder,
    kRows,
    kColumns,
    kPitch,
    kCount,
    kStride,
    kPlane,
    kBatchMode
  };
  bool is_read = layout != 0;
  const auto read = [&]<class Value>(Attribute attribute, Value value) {
    std::size_t written = 0;
    // The last attribute is missing before CUDA 12.9, where no batch is an array of pointers.
    is_read =
        is_read && (get_layout_attribute(layout, attribute, &value, sizeof(value), &written) == 0 ||
                    attribute == kBatchMode);
    return value;
  };
  constexpr std::int32_t kShort = 0;
  constexpr std::int64_t kLong = 0;
  Matrix matrix{address,
                size_of_type(read(kType, kShort)),
                read(kRows, kLong),
                read(kColumns, kLong),
                read(kPitch, kLong),
                read(kCount, kShort),
                read(kStride, kLong)};
  const std::int32_t order = read(kOrder, kShort);
  if (order == 1) std::swap(matrix.length, matrix.lines);
  const bool is_plain = order <= 1 && read(kPlane, kLong) == 0 && read(kBatchMode, kShort) == 0;
  if (!is_plain || !is_read) matrix.item = 0;
  return matrix;
}

/// (handle, operation, alpha, A, its layout, B, its, beta, C, its, D, its, algorithm, workspace,
/// its size, stream)
std::optional<ProductCall> read_light_call(const ProductArguments& words) {
  const Matrix a = read_layout(words[3], words[4]);
  const Matrix b = read_layout(words[5], words[6]);
  const Matrix d = read_layout(words[10], words[11]);
  if (d.item == 0 || a.elements() <= 0 || b.elements() <= 0) return {};
  // The three have m k, k n and m n elements.
  const double n = std::sqrt(b.elements() * d.elements() / a.elements());
  return ProductCall{{3, 5},
                     {a.as_operand(n), b.as_operand(d.elements() / std::max(n, 1.0))},
                     d.address,
                     reinterpret_cast<cu::Stream>(words[15])};
}

void begin_product(const ProductFunction& function, ProductArguments& words,
                   std::optional<core::Pool::Product>& product) {
  const core::ForeignCall scope;
  const Context context = current_context();
  core::Pool* pool = existing_pool(context.gpu);
  if (pool == nullptr || !pool->spilling().is_watching() || !is_primary(context)) return;
  const std::optional<ProductCall> call =
      function.is_light ? read_light_call(words) : read_call(function, words);
  if (!call) return;
  const auto& [a, b] = call->operands;
  if (!a || !b) return;
  const auto stream =
      call->stream != nullptr ? handle_of(call->stream) : core::StreamHandle::kLegacy;
  product.emplace(*pool, stream, std::array{*a, *b}, call->result);
  words.at(call->places[0]) = product->addresses()[0];
  words.at(call->places[1]) = product->addresses()[1];
}

[[gnu::noinline]] int multiply(std::size_t index, ProductArguments words) {
  std::optional<core::Pool::Product> product;
  if (core::Spilling::is_any_watching() && !InProduct::is_active()) {
    attempt([&] { begin_product(kProductFunctions.at(index), words, product); });
  }
  std::optional<InProduct> scope;
  if (product) scope.emplace();
  const auto call = [&](auto... each) {
    return reinterpret_cast<int (*)(decltype(each)...)>(product_originals.at(index))(each...);
  };
  return std::apply(call, words);
}

template <std::size_t kIndex,
          class Places = std::make_index_sequence<std::tuple_size_v<ProductArguments>>>
struct ProductWrapper;

template <std::size_t kIndex, std::size_t... kPlace>
struct ProductWrapper<kIndex, std::index_sequence<kPlace...>> {
  static int enter(std::tuple_element_t<kPlace, ProductArguments>... words) {
    return multiply(kIndex, {words...});
  }
};

template <std::size_t... kIndex>
std::array<void*, sizeof...(kIndex)> product_wrappers(std::index_sequence<kIndex...> /*all*/) {
  return {reinterpret_cast<void*>(&ProductWrapper<kIndex>::enter)...};
}

/// Of several loaded releases it taps one. The products of the others read the host directly.
template <class Helper>
void tap_library(const std::string& name, bool is_light, const char* helpers_symbol,
                 Helper*& helper) {
  for (const char* release : {".so.14", ".so.13", ".so.12", ".so.11"}) {
    if (helper != nullptr) return;
    void* loaded = dlopen((name + release).c_str(), RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    if (loaded == nullptr ||
        (helper = reinterpret_cast<Helper*>(dlsym(loaded, helpers_symbol))) == nullptr)
      continue;
    const auto wrappers = product_wrappers(std::make_index_sequence<kProductFunctions.size()>());
    std::vector<Redirection> functions;
    for (std::size_t index = 0; index < wrappers.size(); ++index) {
      const ProductFunction& function = kProductFunctions.at(index);
      void* original = function.is_light == is_light ? dlsym(loaded, function.symbol) : nullptr;
      if (original == nullptr) continue;
      product_originals.at(index) = original;
      const Redirection redirection{function.symbol, original, wrappers.at(index)};
      if (attempt([&] { redirect_symbol(redirection); })) functions.push_back(redirection);
    }
    if (!functions.empty()) rebind_references(functions);
  }
}

}  // namespace

void tap_products() {
  static std::atomic<bool> is_done = false;
  static std::atomic<std::uint64_t> searched_after = 0;
  static std::mutex searching;
  if (is_done) return;
  const std::uint64_t loads = count_of_loads();
  if (searched_after == loads) return;
  const std::unique_lock alone(searching, std::try_to_lock);
  if (!alone) return;
  searched_after = loads;
  tap_library("libcublas", false, "cublasGetStream_v2", get_handles_stream);
  tap_library("libcublasLt", true, "cublasLtMatrixLayoutGetAttribute", get_layout_attribute);
  is_done = get_handles_stream != nullptr && get_layout_attribute != nullptr;
}

}  // namespace millpond::intercept
