#pragma once

#include <filesystem>
#include <string>
#include <string_view>

/// The folder that processes share for kernels and finished engines. It may be missing, damaged or
/// read-only at any time, and nothing here throws for that.
namespace ingot::runtime {

/// 128 bits of a hash, in hexadecimal. Covers Ingot's version too.
std::string digest(std::string_view content);

/// A place in the folder, whose parents exist if they can. Empty if there is no such folder.
std::filesystem::path cache_path(std::string_view kind, std::string_view name);

/// Puts off the file's removal by `trim_cache`.
void mark_used(const std::filesystem::path& file);

/// Removes the files used longest ago until the rest fit `$INGOT_CACHE_SIZE`.
void trim_cache();

}  // namespace ingot::runtime
