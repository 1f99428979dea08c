#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

namespace ingot {

/// Read-only memory, and whatever keeps it alive.
struct SharedBytes {
  std::string_view bytes;
  std::shared_ptr<void> owner;
};

/// Maps a regular file. Throws ModelError, naming the file, if it cannot be read.
SharedBytes map_file(const std::filesystem::path& path);

}  // namespace ingot
