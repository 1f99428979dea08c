#pragma once

#include <span>
#include <vector>

#include "plan/backend.h"

namespace ingot::runtime {

/// Small host tensors that cross the bus as one, since a transfer costs microseconds at any size.
class Parcel {
 public:
  explicit Parcel(plan::Backend& backend) : backend_(backend) {}

  void clear();
  /// Gives the tensor's place on the device, or null if it is to travel alone.
  void* add(const Tensor& tensor);

  void upload(plan::Stream& stream);
  /// Once the stream has been waited for, `unpack` fills the tensors.
  void download(plan::Stream& stream);
  void unpack() const;

 private:
  struct Part {
    std::span<std::byte> memory;
    size_t offset;
  };

  plan::Backend& backend_;
  std::shared_ptr<void> on_device_;
  std::vector<std::byte> on_host_;
  std::vector<Part> parts_;
};

}  // namespace ingot::runtime
