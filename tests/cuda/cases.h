#pragma once

#include <functional>
#include <ostream>

#include "cuda/source.h"
#include "ir/graph.h"
#include "plan/schedule.h"

namespace ingot::test {

/// A small graph that exercises one corner of the CUDA kernels.
struct CudaCase {
  std::string name;
  std::function<ir::Graph()> make;
  DType float_type = DType::F16;
  bool tf32 = false;

  plan::Schedule schedule(const ir::Graph& graph) const;
  /// Those that the case is about.
  std::vector<cuda::Candidate> candidates(cuda::Problem& problem) const;
  double tolerance() const;
};

inline std::ostream& operator<<(std::ostream& out, const CudaCase& c) { return out << c.name; }

std::vector<CudaCase> cuda_cases();

}  // namespace ingot::test
