#include "runtime/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <ingot/error.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <random>

namespace ingot::runtime {
namespace {

namespace fs = std::filesystem;

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

fs::path temporary_beside(const fs::path& path) {
  return folder_of(path) / fmt::format(".ingot-{}-{:08x}.part", getpid(), std::random_device()());
}

}  // namespace

AtomicFile::AtomicFile(fs::path path) : path_(std::move(path)) {
  std::error_code ignored;
  const fs::file_status status = fs::status(path_, ignored);
  is_stream_ = fs::exists(status) && !fs::is_regular_file(status);
  if (is_stream_) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    if (fs::exists(status) && fs::is_symlink(path_, ignored)) path_ = fs::canonical(path_);
    // A file without a name leaves nothing behind a killed process. Naming it later takes /proc.
    if (access("/proc/self/fd", F_OK) == 0) {
      descriptor_ = open(folder_of(path_).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    }
    if (descriptor_ < 0) {
      temporary_ = temporary_beside(path_);
      descriptor_ = open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    }
  }
  if (descriptor_ < 0) fail();
  if (fs::is_regular_file(status)) fchmod(descriptor_, static_cast<mode_t>(status.permissions()));
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail();
    if (written > 0) bytes.remove_prefix(static_cast<size_t>(written));
  }
}

void AtomicFile::commit(bool durable) {
  if (is_stream_) return;
  if (durable && fdatasync(descriptor_) != 0) fail();
  if (temporary_.empty()) {
    temporary_ = temporary_beside(path_);
    const std::string self = fmt::format("/proc/self/fd/{}", descriptor_);
    if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0)
      fail();
  }
  if (rename(temporary_.c_str(), path_.c_str()) != 0) fail();
  temporary_.clear();
}

void AtomicFile::fail() const {
  throw Error(fmt::format("cannot write {}: {}", path_.string(), std::strerror(errno)));
}

void write_file(const fs::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

}  // namespace ingot::runtime
