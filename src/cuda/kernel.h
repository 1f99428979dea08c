#pragma once

#include "plan/group.h"

namespace ingot::cuda {

using ir::Dim;

/// Memory that a kernel is given: a buffer of the schedule, or a constant to evaluate and upload.
struct Address {
  /// A buffer that only exists while tuning.
  static constexpr int kScratch = -2;

  int buffer = -1;
  ir::Value constant;
  Dim byte_offset;
};

/// How the tensor copy engine sees a tensor. Axes go from the innermost out.
struct TensorMap {
  /// Makes it an im2col map, whose box is {channels, pixels}. Each is {x, y, z}.
  struct Window {
    std::array<int, 3> lower;
    std::array<int, 3> upper;
    std::array<uint32_t, 3> strides;
  };

  Address address;
  DType dtype = DType::F16;
  std::vector<Dim> extents;
  std::vector<Dim> strides;   // In elements, from the second axis on.
  std::vector<uint32_t> box;  // Its rows, of 32, 64 or 128 bytes, are swizzled.
  std::optional<Window> window;
};

/// The source of one kernel, and what to launch it with. Its one parameter is a struct of the maps,
/// a `LaunchHeader`, the pointers, the integers and the reals, in that order.
struct Kernel {
  std::string source;
  std::vector<TensorMap> maps;
  std::vector<Address> pointers;
  std::vector<Dim> integers;
  bool wide_integers = false;
  std::vector<float> reals;

  Dim blocks;
  int64_t most_blocks = 0;  // If it is not 0, the kernel is persistent and gets no more than this.
  int threads = 0;
  int shared_bytes = 0;
  ir::Value weights;         // Worth bringing into L2 before it starts.
  int streamed_buffer = -1;  // Of which it needs each part only for a moment.
  Dim scratch_bytes;
};

/// What every kernel is told about its launch.
struct LaunchHeader {
  static constexpr const char* kDeclaration =
      "Faults* faults; u64* start_time; const u8* prefetch; u32 prefetch_bytes; u16 release; "
      "u8 is_reversed; u8 drops_input;";

  void* faults = nullptr;
  void* start_time = nullptr;
  const void* prefetch = nullptr;
  uint32_t prefetch_bytes = 0;
  uint16_t release = 1;  // A `Manner::Release`.
  uint8_t is_reversed = 0;
  uint8_t drops_input = 0;  // Nothing reads the streamed buffer later, so it may leave L2 first.
};

}  // namespace ingot::cuda
