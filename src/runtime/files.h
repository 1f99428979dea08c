#pragma once

#include <filesystem>
#include <string_view>

namespace ingot::runtime {

/// A file that appears whole on `commit`, or not at all. Throws Error, which names it.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);
  /// Unless `durable` is set, a power cut may leave the file damaged.
  void commit(bool durable = true);

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;  // Empty while the file has no name.
  int descriptor_ = -1;
  bool is_stream_ = false;  // A pipe or a device, which cannot be replaced.
};

void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace ingot::runtime
