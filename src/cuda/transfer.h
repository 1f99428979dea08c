#pragma once

#include <span>
#include <vector>

#include "cuda/driver.h"

namespace ingot::cuda {

/// Copies between the GPU and any host memory on one stream. Pageable memory goes through
/// page-locked buffers, in pieces, so that the host's copying overlaps the GPU's.
class Transfers {
 public:
  Transfers(const Context& context, CUstream stream, int threads)
      : context_(context), stream_(stream), threads_(threads) {}

  void upload(void* device, const void* host, size_t bytes);
  void download(void* host, const void* device, size_t bytes);
  /// Waits for the stream, and completes the downloads.
  void finish();

 private:
  struct Download {
    std::byte* host;
    const std::byte* staged;
    size_t bytes;
    CUevent arrived = nullptr;  // Without one, it waits for the whole stream.
  };

  std::byte* stage(size_t bytes);
  /// Lets the host copy the latest piece while the next one travels, if that is worth an event.
  void mark_arrival();
  /// Uses the time that the GPU works: new memory has no pages yet, and a transfer is slower into
  /// memory that the previous call left in the cores' caches.
  void prepare(std::span<const Download> downloads) const;

  Context context_;
  CUstream stream_;
  int threads_;
  std::vector<std::shared_ptr<void>> buffers_;  // The last is in use; the others were outgrown.
  size_t capacity_ = 0;
  size_t used_ = 0;
  std::vector<std::shared_ptr<CUevent_st>> events_;
  std::vector<Download> downloads_;
};

}  // namespace ingot::cuda
