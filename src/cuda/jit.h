#pragma once

#include <string>

namespace ingot::cuda {

/// Covers the source, the kernel headers and the architecture.
std::string cubin_key(const std::string& source, int architecture);

struct Compiled {
  std::string cubin;
  std::string report;  // The assembler's registers, spills and warnings.
};

/// Needs NVRTC but no GPU. Safe from many threads.
Compiled compile_source(const std::string& source, int architecture);

}  // namespace ingot::cuda
