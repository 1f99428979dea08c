#pragma once

#include <filesystem>
#include <set>
#include <span>
#include <string_view>
#include <vector>

namespace ingot::cli {

/// The files that a command reads, which none of its results may replace.
class ProtectedFiles {
 public:
  void add(const std::filesystem::path& path);
  /// True under any name for the file, links included.
  bool contains(const std::filesystem::path& path) const;
  /// Throws OptionError if writing `path` would replace one of them.
  void check(const std::filesystem::path& path) const;

 private:
  std::set<std::pair<uint64_t, uint64_t>> identities_;
};

/// For each picture, FOLDER/STEM followed by `suffix`. A number after the stem keeps a name apart
/// from the other results and from `inputs`.
std::vector<std::filesystem::path> result_paths(std::span<const std::filesystem::path> pictures,
                                                const std::filesystem::path& folder,
                                                std::string_view suffix,
                                                const ProtectedFiles& inputs);

}  // namespace ingot::cli
