#pragma once

#include <gtest/gtest.h>

#include "ir/graph.h"
#include "plan/backend.h"

namespace ingot::test {

/// A graph compiled for the CPU, without the optimising passes.
class CpuRun {
 public:
  /// With the reference interpreter for constants.
  static std::shared_ptr<plan::Backend> make_backend(int threads = 3);

  explicit CpuRun(const ir::Graph& graph, ir::Bindings hints = {}, DType float_type = DType::F32,
                  std::shared_ptr<plan::Backend> backend = make_backend());

  std::vector<Tensor> operator()(const std::vector<Tensor>& inputs, ir::Bindings bindings = {});
  /// Of the last call.
  plan::Faults faults() const { return faults_; }
  /// The names of the kernels, joined.
  std::string kernels(const std::vector<Tensor>& inputs);
  const plan::Schedule& schedule() const { return executable_->schedule(); }

 private:
  ir::Graph graph_;
  std::shared_ptr<const plan::Executable> executable_;
  std::unique_ptr<plan::Stream> stream_;
  plan::Faults faults_;
};

/// The names of the kernels that a graph gets with any instruction set that the CPU has.
std::string kernels_of(const ir::Graph& graph);

/// Whether the CPU agrees with the reference interpreter, with each instruction set that it has.
/// Without inputs it uses random ones.
testing::AssertionResult matches_reference(const ir::Graph& graph, std::vector<Tensor> inputs = {},
                                           double tolerance = 1e-4);

}  // namespace ingot::test
