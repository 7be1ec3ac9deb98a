#include "device/host/host_pages.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

namespace millpond::core {
namespace {

void resize(const Descriptor& file, Bytes size) {
  if (ftruncate(file.get(), static_cast<off_t>(size)) != 0) fail_from_errno("ftruncate");
}

}  // namespace

Descriptor make_memory_file(Bytes size) {
  Descriptor file([] { return memfd_create("millpond", MFD_CLOEXEC); });
  if (!file) fail_from_errno("memfd_create");
  resize(file, size);
  return file;
}

Address map_file(Range at, int file, Bytes offset) {
  void* mapped =
      mmap(reinterpret_cast<void*>(at.begin), at.size, PROT_READ | PROT_WRITE,
           MAP_SHARED | (at.begin != 0 ? MAP_FIXED : 0), file, static_cast<off_t>(offset));
  if (mapped == MAP_FAILED) fail_from_errno("mmap");
  return reinterpret_cast<Address>(mapped);
}

std::optional<PageHandle> HostPages::create(Bytes size, bool is_lone) {
  const std::lock_guard guard(mutex_);
  if (size > capacity_ - in_pages_) return {};
  const PageHandle page{next_offset_};
  if (is_lone) {
    lone_files_.emplace(page, make_memory_file(size));
  } else {
    resize(file_, next_offset_ + size);
  }
  in_pages_ += size;
  next_offset_ += size;
  return page;
}

void HostPages::destroy(PageHandle page, Bytes size) noexcept {
  std::unique_lock guard(mutex_);
  in_pages_ -= size;
  const auto lone = lone_files_.extract(page);
  guard.unlock();
  fallocate(lone ? lone.mapped().get() : file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
            lone ? 0 : static_cast<off_t>(page), static_cast<off_t>(size));
}

HostPages::Place HostPages::place_of(PageHandle page) {
  const std::lock_guard guard(mutex_);
  const auto lone = lone_files_.find(page);
  if (lone != lone_files_.end()) return {lone->second.get(), 0};
  return {file_.get(), static_cast<Bytes>(page)};
}

Bytes HostPages::room() {
  const std::lock_guard guard(mutex_);
  return capacity_ - in_pages_;
}

}  // namespace millpond::core
