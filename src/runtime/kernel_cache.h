#pragma once

#include <mutex>

#include "plan/backend.h"

namespace ingot::runtime {

/// Blobs by the digests of their keys.
using Blobs = std::map<std::string, std::string>;

/// One engine's kernels and tuning: first those from its file, then those in the cache folder.
class KernelCache : public plan::BlobCache {
 public:
  /// What is `stored` never reaches the folder, so a file can affect only its own engine.
  KernelCache(Blobs stored, bool reads_folder)
      : stored_(std::move(stored)), reads_folder_(reads_folder) {}
  ~KernelCache() override;

  std::optional<std::string> find(const std::string& key) override;
  void insert(const std::string& key, const std::string& blob, bool keep) override;

  /// What the engine's file should carry.
  Blobs kept() const;

 private:
  mutable std::mutex mutex_;
  Blobs stored_;
  Blobs passing_;  // Made here, but needed by no plan so far.
  bool reads_folder_;
  bool wrote_ = false;
};

}  // namespace ingot::runtime
