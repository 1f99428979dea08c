#include "runtime/cache_folder.h"

#include <ingot/engine.h>

#include <algorithm>
#include <cstdlib>

#include "runtime/option_table.h"
#include "support/hash.h"
#include "support/log.h"

namespace ingot::runtime {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 32;

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

fs::path cache_folder() {
  if (const auto chosen = environment("INGOT_CACHE_DIR"); !chosen.empty()) return chosen;
  const std::string_view home = environment("HOME");
  return home.empty() ? fs::path() : fs::path(home) / ".cache" / "ingot";
}

/// The user may have chosen a folder that holds other things, which must survive.
bool is_ours(const fs::path& file) {
  const std::string stem = file.stem().string();
  return stem.size() == kDigestLength && stem.find_first_not_of("0123456789abcdef") == stem.npos &&
         (file.extension() == ".ingot" || file.extension() == ".kernel");
}

}  // namespace

std::string digest(std::string_view content) {
  const uint64_t seed = hash_text(version());
  return fmt::format("{:016x}{:016x}", hash_text(content, seed), hash_text(content, ~seed));
}

fs::path cache_path(std::string_view kind, std::string_view name) {
  const fs::path folder = cache_folder();
  if (folder.empty()) return {};
  std::error_code ignored;
  fs::create_directories(folder / kind, ignored);
  return folder / kind / name;
}

void mark_used(const fs::path& file) {
  std::error_code ignored;
  fs::last_write_time(file, fs::file_time_type::clock::now(), ignored);
}

void trim_cache() {
  const std::string_view chosen = environment("INGOT_CACHE_SIZE");
  const uint64_t limit = parse_size(chosen.empty() ? "10G" : chosen, "INGOT_CACHE_SIZE");
  const fs::path folder = cache_folder();
  if (folder.empty()) return;

  std::vector<std::tuple<fs::file_time_type, uint64_t, fs::path>> files;
  uint64_t total = 0;
  for (const char* kind : {"engines", "kernels"}) {
    std::error_code error;
    for (fs::directory_iterator entry(folder / kind, error), end; !error && entry != end;
         entry.increment(error)) {
      std::error_code gone;
      const uint64_t size = entry->file_size(gone);
      if (gone || !is_ours(entry->path())) continue;
      files.emplace_back(entry->last_write_time(gone), size, entry->path());
      total += size;
    }
  }
  std::ranges::sort(files);
  for (const auto& [time, size, path] : files) {
    if (total <= limit) break;
    std::error_code ignored;
    fs::remove(path, ignored);
    total -= size;
  }
}

}  // namespace ingot::runtime
