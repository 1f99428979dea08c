#pragma once

#include <vector>

#include "plan/backend.h"

namespace ingot::runtime {

/// A transfer costs microseconds at any size. Up to this one, copying on the host is quicker.
constexpr size_t kSmallTensorBytes = size_t{16} << 10;

/// Small host tensors that go to the device in one transfer.
class Parcel {
 public:
  explicit Parcel(plan::Backend& backend) : backend_(backend) {}

  void clear() { on_host_.clear(); }
  /// Gives the tensor's place on the device, or null if it is to travel alone.
  void* add(const Tensor& tensor);
  void upload(plan::Stream& stream) const;

 private:
  plan::Backend& backend_;
  std::shared_ptr<void> on_device_;
  std::vector<std::byte> on_host_;
};

}  // namespace ingot::runtime
