#include "share/torch_format.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <charconv>
#include <set>

#include "base/exclusive.hpp"
#include "device/host/host_memory.hpp"
#include "device/host/host_pages.hpp"
#include "share/lifecycle.hpp"

namespace millpond::core {
namespace {

constexpr std::string_view kNamePrefix = "/millpond_";
/// From this PyTorch on, a handle of pages says which kind of descriptor it has.
constexpr int kFirstMinorWithKind = 13;
using NoteBytes = std::array<std::uint8_t, sizeof(SendNote)>;

[[noreturn]] void fail_for_damage() {
  fail(MILLPOND_INVALID_ARGUMENT, "the fields of the shared tensor are truncated or altered");
}

/// The files of reference counts that exist.
using Files = Exclusive<std::set<std::string>>;

}  // namespace

std::string MemoryField::encode(std::span<const Ticket> tickets, int torch_minor) const {
  Message field;
  if (pages.header.is_segment != 0) {
    field.put('\1', 'c', tickets.front().words);
  } else {
    const bool has_kind = torch_minor >= kFirstMinorWithKind;
    field.put(has_kind ? '\3' : '\1', 'e', std::int32_t{getpid()}, std::int32_t{0});
    field.put(pages.header.page_size, std::uint64_t{tickets.size()});
    if (has_kind) field.put(std::int32_t{1}, std::int32_t{0});
    for (const Ticket& ticket : tickets)
      field.put(ticket.descriptor ? ticket.descriptor->get() : -1);
  }
  const std::uint64_t ours_begin = field.bytes.size();
  pages.put_into(field.put(sender, part_size));
  return field.put(ours_begin).bytes;
}

MemoryField MemoryField::decode(std::string_view field) {
  std::uint64_t ours_begin = 0;
  if (field.size() < sizeof(ours_begin)) fail_for_damage();
  field.copy(reinterpret_cast<char*>(&ours_begin), sizeof(ours_begin),
             field.size() - sizeof(ours_begin));
  if (ours_begin > field.size()) fail_for_damage();
  Message ours;
  ours.bytes = field.substr(ours_begin);
  try {
    return {ours.take<Secret>(), ours.take<Bytes>(), PageList::take_from(ours)};
  } catch (const Error&) {
    fail_for_damage();
  }
}

std::string encode_counter_field(const std::string& file_name, const SendNote& note) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string field = file_name + '\0';
  for (const std::uint8_t byte : std::bit_cast<NoteBytes>(note)) {
    field.append({kDigits[byte / 16], kDigits[byte % 16]});
  }
  return field;
}

bool has_send_note(std::string_view field) {
  return field.starts_with(kNamePrefix) && field.find('\0') != std::string_view::npos;
}

SendNote send_note_in(std::string_view field) {
  NoteBytes bytes{};
  const std::string_view digits = field.substr(field.find('\0') + 1);
  if (digits.size() != 2 * bytes.size()) fail_for_damage();
  for (std::size_t index = 0; index < bytes.size(); ++index) {
    const char* pair = &digits[2 * index];
    if (std::from_chars(pair, pair + 2, bytes.at(index), 16).ptr != pair + 2) fail_for_damage();
  }
  const auto note = std::bit_cast<SendNote>(bytes);
  Handle::parse(&note.handle, sizeof(note.handle));
  return note;
}

ReferenceCounts::ReferenceCounts()
    : name_(concat(kNamePrefix, getpid(), "_", std::hex, make_secret()[0])) {
  const Descriptor file([&] { return shm_open(name_.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600); });
  if (!file) fail_from_errno("shm_open");
  try {
    // With a plain truncation, a full /dev/shm would kill the process at a later write.
    errno = posix_fallocate(file.get(), 0, sizeof(File));
    if (errno != 0) fail_from_errno("allocating in /dev/shm");
    file_ = reinterpret_cast<File*>(map_file({0, sizeof(File)}, file.get(), 0));
  } catch (const Error&) {
    shm_unlink(name_.c_str());
    throw;
  }
  file_->users = 1;
  [[maybe_unused]] static const int unlinks_at_exit = std::atexit([] {
    for (const Files files; const std::string& name : *files) shm_unlink(name.c_str());
  });
  Files()->insert(name_);
}

ReferenceCounts::~ReferenceCounts() {
  host_memory::release({reinterpret_cast<Address>(file_), sizeof(File)});
  // A receiver may have the file open, but never as its last user, since we keep our count.
  shm_unlink(name_.c_str());
  Files()->erase(name_);
}

std::size_t ReferenceCounts::add() {
  file_->counts.at(used_) = 1;
  return used_++;
}

}  // namespace millpond::core
