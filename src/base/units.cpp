#include "base/units.hpp"

#include <array>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <optional>

#include "base/error.hpp"

namespace millpond::core {
namespace {

std::optional<double> unit_factor(const std::string& unit) {
  if (unit.empty() || unit == "b") return 1;
  const auto power = std::string_view("kmgt").find(unit[0]);
  const std::string rest = unit.substr(1);
  if (power == std::string_view::npos || !(rest.empty() || rest == "ib" || rest == "b")) return {};
  return std::pow(rest == "b" ? 1000.0 : 1024.0, static_cast<double>(power + 1));
}

}  // namespace

std::string format_size(Bytes size) {
  if (size < kKiB) return concat(size, " B");
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double scaled = static_cast<double>(size) / kKiB;
  std::size_t unit = 0;
  for (; scaled >= kKiB; ++unit) scaled /= kKiB;
  return concat(std::fixed, std::setprecision(2), scaled, ' ', kUnits.at(unit));
}

std::string format_address(Address address) { return concat("0x", std::hex, address); }

Bytes parse_size(std::string_view text) {
  text = strip(text);
  long double number = 0;  // Holds every 64-bit number exactly.
  const auto [rest, failure] =
      std::from_chars(text.data(), text.data() + text.size(), number, std::chars_format::fixed);
  const auto factor = unit_factor(lowercase(strip(text.substr(rest - text.data()))));
  if (failure != std::errc{} || !factor || !(number >= 0)) {
    fail(MILLPOND_INVALID_ARGUMENT, "'", text, "' is not a size: write one like 512MiB or 20GiB");
  }
  const long double bytes = number * *factor;
  if (bytes >= 0x1p63) fail(MILLPOND_INVALID_ARGUMENT, "the size '", text, "' is too large");
  if (*factor == 1 && bytes != std::floor(bytes)) {
    fail(MILLPOND_INVALID_ARGUMENT, "the size '", text, "' needs a unit, such as GiB");
  }
  return static_cast<Bytes>(bytes);
}

Limit Limit::parse(std::string_view text) {
  text = strip(text);
  if (!text.ends_with('%')) return Limit(parse_size(text));
  const std::string_view number = strip(text.substr(0, text.size() - 1));
  const char* begin = number.data();
  const char* end = begin + number.size();
  Limit limit(0);
  const auto [rest, failure] =
      std::from_chars(begin, end, limit.percent_, std::chars_format::fixed);
  if (failure != std::errc{} || rest != end || !(limit.percent_ >= 0) || limit.percent_ > 100) {
    fail(MILLPOND_INVALID_ARGUMENT, "'", text, "' is not a percentage from 0% to 100%");
  }
  return limit;
}

Bytes Limit::of(Bytes capacity) const {
  return size_ + static_cast<Bytes>(static_cast<long double>(capacity) * percent_ / 100);
}

}  // namespace millpond::core
