#include "cuda/transfer.h"

#include <algorithm>
#include <utility>

#include "support/host_copy.h"

namespace ingot::cuda {
namespace {

constexpr size_t kPiece = size_t{1} << 20;
/// The driver sends an upload this small among its commands, which is quicker than a transfer.
constexpr size_t kMostInline = size_t{64} << 10;
/// More than this does not stay in the cores' own caches from one call to the next.
constexpr size_t kMostCached = size_t{4} << 20;
/// The driver stages anything larger by itself, which bounds the memory that stays locked.
constexpr size_t kMostStaged = size_t{256} << 20;

bool is_pageable(const void* host) {
  return pointer_attribute<unsigned>(host, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) == 0;
}

size_t piece_of(size_t bytes) { return std::max(kPiece, bytes / 8 / kPiece * kPiece); }

}  // namespace

std::byte* Transfers::stage(size_t bytes) {
  bytes = (bytes + 255) / 256 * 256;
  if (used_ + bytes > capacity_) {
    const size_t capacity = std::max(2 * capacity_, used_ + bytes);
    buffers_.push_back(context_.allocate_host(capacity));
    capacity_ = capacity;
  }
  return static_cast<std::byte*>(buffers_.back().get()) + std::exchange(used_, used_ + bytes);
}

void Transfers::upload(void* device, const void* host, size_t bytes) {
  if (bytes <= kMostInline || used_ + bytes > kMostStaged || !is_pageable(host)) {
    copy_async(device, host, bytes, stream_);
    return;
  }
  std::byte* staged = stage(bytes);
  for (size_t at = 0; at < bytes; at += piece_of(bytes)) {
    const size_t count = std::min(piece_of(bytes), bytes - at);
    copy_for_device(staged + at, static_cast<const std::byte*>(host) + at, count, threads_);
    copy_async(static_cast<std::byte*>(device) + at, staged + at, count, stream_);
  }
}

void Transfers::download(void* host, const void* device, size_t bytes) {
  if (bytes == 0 || used_ + bytes > kMostStaged || !is_pageable(host)) {
    copy_async(host, device, bytes, stream_);
    return;
  }
  std::byte* staged = stage(bytes);
  for (size_t at = 0; at < bytes; at += piece_of(bytes)) {
    const size_t count = std::min(piece_of(bytes), bytes - at);
    mark_arrival();
    copy_async(staged + at, static_cast<const std::byte*>(device) + at, count, stream_);
    downloads_.push_back({static_cast<std::byte*>(host) + at, staged + at, count});
  }
}

void Transfers::mark_arrival() {
  if (downloads_.empty() || downloads_.back().bytes < kPiece / 2) return;
  while (events_.size() < downloads_.size()) {
    events_.push_back(context_.create_event(CU_EVENT_DISABLE_TIMING));
  }
  CUevent arrived = events_[downloads_.size() - 1].get();
  check(driver().cuEventRecord(arrived, stream_), "record an event");
  downloads_.back().arrived = arrived;
}

void Transfers::prepare(std::span<const Download> downloads) const {
  size_t bytes = 0;
  for (const Download& download : downloads) bytes += download.bytes;
  for (const Download& download : downloads) {
    if (bytes <= kMostCached) evict_from_caches(download.staged, download.bytes, threads_);
    touch_pages(download.host, download.bytes, threads_);
  }
}

void Transfers::finish() {
  const std::vector<Download> downloads = std::exchange(downloads_, {});
  prepare(downloads);
  const auto complete = [&](const Download& download) {
    copy_on_host(download.host, download.staged, download.bytes, threads_);
  };
  for (const Download& download : downloads) {
    if (download.arrived == nullptr) continue;
    check(driver().cuEventSynchronize(download.arrived), "run kernels");
    complete(download);
  }
  check(driver().cuStreamSynchronize(stream_), "run kernels");
  for (const Download& download : downloads) {
    if (download.arrived == nullptr) complete(download);
  }
  used_ = 0;
  if (buffers_.size() > 1) buffers_ = {buffers_.back()};
}

}  // namespace ingot::cuda
