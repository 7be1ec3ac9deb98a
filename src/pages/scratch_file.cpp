#include "pages/scratch_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.hpp"

namespace millpond::core {

ScratchFile::ScratchFile(const std::filesystem::path& folder, Bytes size)
    : folder_(folder), size_(size) {
  std::string name = folder / "millpond-XXXXXX";
  file_ = Descriptor([&] { return mkostemp(name.data(), O_CLOEXEC); });
  if (!file_) refuse(errno);
  unlink(name.c_str());
  // A write through the mapping to a full disk would end the process.
  if (const int code = posix_fallocate(file_.get(), 0, static_cast<off_t>(size))) refuse(code);
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (mapped == MAP_FAILED) refuse(errno);
  madvise(mapped, size, MADV_DONTFORK);
  data_ = static_cast<std::byte*>(mapped);
}

ScratchFile::~ScratchFile() { munmap(data_, size_); }

void ScratchFile::evict() {
  if (msync(data_, size_, MS_SYNC) != 0) refuse(errno);
  madvise(data_, size_, MADV_DONTNEED);
  posix_fadvise(file_.get(), 0, 0, POSIX_FADV_DONTNEED);
}

void ScratchFile::refuse(int code) const {
  const bool is_full = code == ENOSPC || code == EDQUOT || code == EFBIG || code == ENOMEM;
  fail(is_full ? MILLPOND_OUT_OF_MEMORY : MILLPOND_INVALID_ARGUMENT, format_size(size_),
       " cannot be written to the folder '", folder_.string(),
       "': ", std::generic_category().message(code));
}

}  // namespace millpond::core
