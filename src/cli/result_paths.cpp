#include "cli/result_paths.h"

#include <fmt/format.h>
#include <ingot/error.h>
#include <sys/stat.h>

#include <map>
#include <optional>

namespace ingot::cli {
namespace {

namespace fs = std::filesystem;

std::optional<std::pair<uint64_t, uint64_t>> identity_of(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return std::nullopt;
  return std::pair(status.st_dev, status.st_ino);
}

}  // namespace

void ProtectedFiles::add(const fs::path& path) {
  if (const auto identity = identity_of(path)) identities_.insert(*identity);
}

bool ProtectedFiles::contains(const fs::path& path) const {
  const auto identity = identity_of(path);
  return identity && identities_.contains(*identity);
}

void ProtectedFiles::check(const fs::path& path) const {
  if (contains(path))
    throw OptionError(fmt::format("{} is an input; give -o another name", path.string()));
}

std::vector<fs::path> result_paths(std::span<const fs::path> pictures, const fs::path& folder,
                                   std::string_view suffix, const ProtectedFiles& inputs) {
  std::vector<fs::path> paths;
  std::set<fs::path> taken;
  std::map<std::string, int> last_numbers;
  for (const fs::path& picture : pictures) {
    const std::string stem = picture.stem().string();
    fs::path path;
    do {
      const int number = ++last_numbers[stem];
      const std::string name = number == 1 ? stem : fmt::format("{}-{}", stem, number);
      path = folder / (name + std::string(suffix));
    } while (inputs.contains(path) || !taken.insert(path).second);
    paths.push_back(path);
  }
  return paths;
}

}  // namespace ingot::cli
