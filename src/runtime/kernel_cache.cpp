#include "runtime/kernel_cache.h"

#include <ingot/error.h>

#include <atomic>
#include <ctime>

#include "runtime/cache_folder.h"
#include "runtime/files.h"
#include "runtime/interruption.h"
#include "support/log.h"
#include "support/mapped_file.h"

namespace ingot::runtime {
namespace {

constexpr char kKeep = 'K';
constexpr char kPassing = '-';

std::filesystem::path path_of(const std::string& name) {
  return cache_path("kernels", name + ".kernel");
}

// A file is a seal, one of the two marks above, and the blob.
std::string seal(const std::string& name, std::string_view content) {
  return digest(name + digest(content));
}

std::optional<std::string> read_entry(const std::string& name) {
  const std::filesystem::path path = path_of(name);
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) return std::nullopt;
  try {
    const SharedBytes file = map_file(path);
    const std::string_view content = file.bytes.substr(std::min(name.size(), file.bytes.size()));
    if (content.empty() || !file.bytes.starts_with(seal(name, content))) return std::nullopt;
    mark_used(path);
    return std::string(content);
  } catch (const Error& error) {
    log::debug("{}", error.what());
    return std::nullopt;
  }
}

void write_entry(const std::string& name, const std::string& content) {
  const std::filesystem::path path = path_of(name);
  if (path.empty()) return;
  try {
    AtomicFile file(path);
    file.write(seal(name, content) + content);
    file.commit(/*durable=*/false);
  } catch (const Error& error) {
    log::debug("{}", error.what());
  }
}

}  // namespace

KernelCache::~KernelCache() {
  // Trimming reads the whole folder, which is too slow to do for each of many small engines.
  constexpr std::time_t kSecondsBetweenTrims = 60;
  static std::atomic<std::time_t> last_trim = 0;
  const std::time_t now = std::time(nullptr);
  if (!wrote_ || now - last_trim < kSecondsBetweenTrims) return;
  last_trim = now;
  try {
    trim_cache();
  } catch (const Error& error) {
    log::warning("{}", error.what());
  }
}

std::optional<std::string> KernelCache::find(const std::string& key) {
  InterruptionScope::check();
  const std::string name = digest(key);
  {
    const std::scoped_lock lock(mutex_);
    for (const Blobs* blobs : {&stored_, &passing_}) {
      if (const auto found = blobs->find(name); found != blobs->end()) return found->second;
    }
  }
  std::optional<std::string> entry = reads_folder_ ? read_entry(name) : std::nullopt;
  if (!entry) return std::nullopt;
  const bool keep = entry->front() == kKeep;
  entry->erase(0, 1);
  const std::scoped_lock lock(mutex_);
  if (keep) stored_[name] = *entry;
  return entry;
}

void KernelCache::insert(const std::string& key, const std::string& blob, bool keep) {
  InterruptionScope::check();
  const std::string name = digest(key);
  {
    const std::scoped_lock lock(mutex_);
    const auto found = stored_.find(name);
    if (found != stored_.end() && found->second == blob) return;
    if (keep) {
      stored_[name] = blob;
      passing_.erase(name);
    } else if (!reads_folder_) {
      passing_[name] = blob;
    }
    wrote_ = true;
  }
  write_entry(name, (keep ? kKeep : kPassing) + blob);
}

Blobs KernelCache::kept() const {
  const std::scoped_lock lock(mutex_);
  return stored_;
}

}  // namespace ingot::runtime
