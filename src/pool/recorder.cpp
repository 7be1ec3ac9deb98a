#include "pool/recorder.hpp"

#include <bit>
#include <charconv>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <iomanip>

#include "base/error.hpp"

namespace millpond::core {
namespace {

constexpr std::string_view kHeader =
    "# millpond recording 1\nop,id,bytes,stream,library,device,time,held,pool,stack\n";
/// A row's op, numbers and commas.
constexpr std::size_t kLongestWithoutText = 256;

std::string quoted(std::string_view text) { return concat(std::quoted(text, '"', '"')); }

/// The digits of a number under 10^8, in the order of their bytes, and not yet as characters.
std::uint64_t eight_digits(std::uint64_t number) {
  static_assert(std::endian::native == std::endian::little);
  // Each step halves every group at once, dividing by a multiplication and a shift.
  const std::uint64_t fours = number / 10'000 | number % 10'000 << 32;
  const std::uint64_t hundreds = fours * 5243 >> 19 & 0x0000007f'0000007f;
  const std::uint64_t twos = hundreds | (fours - 100 * hundreds) << 16;
  const std::uint64_t tens = twos * 103 >> 10 & 0x000f000f'000f000f;
  return tens | (twos - 10 * tens) << 8;
}

/// Returns the end of the number, and may write up to seven bytes past it. With std::to_chars,
/// addresses and times would be most of what recording costs a job.
char* write_decimal(char* at, std::uint64_t number) {
  constexpr std::uint64_t kGroup = 100'000'000;
  const auto write = [&](std::uint64_t digits, int skipped) {
    const std::uint64_t characters = (digits + 0x30303030'30303030) >> 8 * skipped;
    std::memcpy(at, &characters, sizeof(characters));
    at += sizeof(characters) - skipped;
  };
  const auto write_first = [&](std::uint64_t digits) {
    write(digits, std::countr_zero(digits) / 8);
  };
  if (number < 10) {
    write(number << 56, 7);
  } else if (number < kGroup) {
    write_first(eight_digits(number));
  } else if (number < kGroup * kGroup) {
    write_first(eight_digits(number / kGroup));
    write(eight_digits(number % kGroup), 0);
  } else {
    constexpr int kMostDigits = 20;
    at = std::to_chars(at, at + kMostDigits, number).ptr;
  }
  return at;
}

/// Writes CSV fields, each with its comma, where there is known to be room.
struct Fields {
  void text(std::string_view text) {
    end = std::ranges::copy(text, end).out;
    *end++ = ',';
  }
  void number(bool is_given, std::uint64_t number) {
    if (is_given) end = write_decimal(end, number);
    *end++ = ',';
  }

  char* end;
};

}  // namespace

Recorder::Recorder(const std::string& path, unsigned flags)
    : path_(std::filesystem::absolute(path)),
      wants_stacks_((flags & MILLPOND_RECORD_STACKS) != 0),
      line_(kLongestWithoutText, '\0') {
  if ((flags & MILLPOND_RECORD_IF_USED) == 0) open();
}

void Recorder::open() { journal_.emplace(path_).append(kHeader); }

std::uint64_t Recorder::number_of(Site site) {
  if (site == nullptr || !wants_stacks_) return 0;
  const auto [entry, is_new] = stacks_.try_emplace(site, stacks_.size() + 1);
  if (is_new)
    journal_->append(
        concat("stack,", entry->second, ",,,,,,,,", quoted(std::string_view(*site)), "\n"));
  return entry->second;
}

std::string_view Recorder::field_of(const char* library) {
  if (library == nullptr) return {};
  if (library != last_library_) {
    const std::string_view name = library;
    const bool is_plain = name.find_first_of(",\"\r\n") == std::string_view::npos;
    library_field_ = is_plain ? std::string(name) : quoted(name);
    line_.resize(kLongestWithoutText + library_field_.size());
    last_library_ = library;
  }
  return library_field_;
}

bool Recorder::is_news(int device, Bytes held) {
  const auto index = static_cast<std::size_t>(device - MILLPOND_HOST);
  if (index >= last_held_.size()) last_held_.resize(index + 1);
  return std::exchange(last_held_[index], held) != held;
}

void Recorder::write(const Row& row, int device, Bytes held) noexcept {
  const std::lock_guard guard(lock_);
  if (has_failed_) return;
  try {
    if (!journal_) open();
    const std::uint64_t stack = number_of(row.site);
    const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - start_;
    const StreamHandle stream = row.stream.value_or(StreamHandle::kLegacy);
    const std::string_view library = field_of(row.library);

    Fields fields{line_.data()};
    fields.text(row.op);
    fields.number(row.id.has_value(), row.id.value_or(0));
    fields.number(row.bytes.has_value(), row.bytes.value_or(0));
    fields.number(row.stream.has_value(),
                  stream == StreamHandle::kLegacy ? 0 : static_cast<std::uintptr_t>(stream));
    fields.text(library);
    if (device < 0) *fields.end++ = '-';
    fields.number(true, std::abs(device));
    fields.number(true, time.count());
    fields.number(is_news(device, held), held);
    fields.number(row.private_pool != 0, row.private_pool);
    fields.number(stack != 0, stack);
    fields.end[-1] = '\n';
    journal_->append({line_.data(), fields.end});
  } catch (const std::exception& error) {
    has_failed_ = true;
    std::fprintf(stderr, "millpond: the recording %s ends early: %s\n", path_.c_str(),
                 error.what());
  }
}

}  // namespace millpond::core
