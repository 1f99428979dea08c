#pragma once

#include <ingot/tensor.h>

#include <string>

namespace ingot::cuda {

/// One warpgroup product of 64 rows and 32 bytes of each. `b` describes shared memory.
struct Wgmma {
  enum class Left : uint8_t {
    Shared,
    Registers,  // `a` points at four words, and `b` has its columns contiguous.
    Sparse,     // `a` describes shared memory, and `b` is 64 bytes deep.
  };

  DType a = DType::F16;
  DType b = DType::F16;
  int columns = 0;
  Left left = Left::Shared;
};

/// The definition of `name(sums, a, b, accumulate)`. A sparse one also takes the word of positions,
/// and has a template argument that says which pair of every four threads gives it.
std::string wgmma_function(std::string_view name, const Wgmma& product);

}  // namespace ingot::cuda
