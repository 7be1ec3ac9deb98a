#include "inspect/recording.hpp"

#include <charconv>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <iomanip>

#include "base/error.hpp"
#include "millpond/inspect.h"

namespace millpond::core {
namespace {

constexpr std::string_view kHeader =
    "# millpond recording 2\nop,id,bytes,stream,library,device,time,held,pool,stack\n";
/// A row's op, numbers and commas.
constexpr std::size_t kLongestWithoutText = 256;

std::string quoted(std::string_view text) { return concat(std::quoted(text, '"', '"')); }

/// Writes CSV fields, each with its comma, where there is known to be room.
struct Fields {
  void text(std::string_view text) {
    end = std::ranges::copy(text, end).out;
    *end++ = ',';
  }
  template <class Number>
  void number(bool is_given, Number number) {
    constexpr int kMostDigits = 20;
    if (is_given) end = std::to_chars(end, end + kMostDigits, number).ptr;
    *end++ = ',';
  }

  char* end;
};

}  // namespace

Recording::Recording(const std::string& path, unsigned flags)
    : path_(std::filesystem::absolute(path)), wants_stacks_((flags & MILLPOND_RECORD_STACKS) != 0) {
  if ((flags & MILLPOND_RECORD_IF_USED) == 0) open();
}

void Recording::open() { journal_.emplace(path_).append(kHeader); }

std::uint64_t Recording::number_of(Site site) {
  if (site == nullptr || !wants_stacks_) return 0;
  const auto [entry, is_new] = stacks_.try_emplace(site, stacks_.size() + 1);
  if (is_new)
    journal_.value().append(
        concat("stack,", entry->second, ",,,,,,,,", quoted(std::string_view(*site)), "\n"));
  return entry->second;
}

void Recording::write_role(const Entry& entry) {
  const Row& row = entry.row;
  const std::uint64_t block = row.id.value_or(0);
  const std::pair role{row.op, row.module};
  if (std::exchange(roles_[block], role) == role) return;
  journal_.value().append(concat(row.op, ',', block, ",,,,", entry.device, ',', entry.time.count(),
                                 ",,,", quoted(std::string_view(*row.module)), '\n'));
}

void Recording::write(const Entry& entry) noexcept {
  const auto& [row, device, held, time] = entry;
  if (has_failed_) return;
  try {
    if (!journal_) open();
    if (row.module != nullptr) return write_role(entry);
    if (!roles_.empty() && row.id) roles_.erase(*row.id);
    const std::uint64_t stack = number_of(row.site);
    const StreamHandle stream = row.stream.value_or(StreamHandle::kLegacy);
    const std::string_view name = row.library;
    line_.resize(std::max(line_.size(), kLongestWithoutText + 2 * name.size()));

    Fields fields{line_.data()};
    fields.text(row.op);
    fields.number(row.id.has_value(), row.id.value_or(0));
    fields.number(row.bytes.has_value(), row.bytes.value_or(0));
    fields.number(row.stream.has_value(),
                  stream == StreamHandle::kLegacy ? 0 : static_cast<std::uintptr_t>(stream));
    if (std::strpbrk(row.library, ",\"\r\n") == nullptr) {
      fields.text(name);
    } else {
      fields.text(quoted(name));
    }
    fields.number(true, device);
    fields.number(true, time.count());
    fields.number(row.op != kOutside && std::exchange(last_held_[device], held) != held, held);
    fields.number(row.private_pool != 0, row.private_pool);
    fields.number(stack != 0, stack);
    fields.end[-1] = '\n';
    journal_.value().append({line_.data(), fields.end});
  } catch (const std::exception& error) {
    has_failed_ = true;
    std::fprintf(stderr, "millpond: the recording %s ends early: %s\n", path_.c_str(),
                 error.what());
  }
}

}  // namespace millpond::core
