#pragma once

#include "ir/ops.h"
#include "plan/schedule.h"
#include "support/tensors.h"

namespace ingot::test {

/// Builds a graph as an importer would, then optimises and fuses it.
class Passes : public testing::Test {
 protected:
  ir::Value input(const ir::Shape& shape, DType dtype = DType::F32);
  ir::Value weights(const std::vector<int64_t>& shape, double scale = 0.5);
  /// With a bias.
  ir::Value linear(const ir::Value& x, int64_t columns);
  /// On channels-first tensors, with a bias.
  ir::Value conv2d(const ir::Value& x, int64_t channels, int64_t size, int64_t stride = 1,
                   int64_t padding = 0, bool transposed = false);
  ir::Value layer_norm(const ir::Value& x);
  static ir::Value softmax(const ir::Value& x);
  static ir::Value relu(const ir::Value& x);

  /// Expects the results to stay the same, for the hints and for any further bindings.
  void compile(const std::vector<ir::Value>& outputs,
               const std::vector<std::vector<int64_t>>& further = {});
  /// Of the optimised nodes with this name that are not constant.
  int count(std::string_view name) const;
  /// The kinds of the groups in order, such as "conv rows matmul".
  std::string kernels() const;
  double flops() const;

  plan::Target target;
  std::shared_ptr<ir::Symbols> symbols = std::make_shared<ir::Symbols>();
  ir::Graph optimized;
  plan::Schedule schedule;

 private:
  ir::Graph graph_;
  uint64_t seed_ = 0;
};

}  // namespace ingot::test
