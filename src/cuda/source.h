#pragma once

#include <fmt/format.h>

#include <map>

#include "cuda/hardware.h"
#include "cuda/kernel.h"
#include "plan/schedule.h"

namespace ingot::cuda {

/// A group to generate kernels for.
struct Problem {
  const plan::Schedule& schedule;
  const plan::Group& group;
  const Hardware& hardware;
  /// Whether offsets need 64 bits.
  bool is_huge = false;
  /// Whether to offer sparse tensor cores.
  bool is_sparse = false;

  /// Guards the size of the group's tensors.
  static Problem of(const plan::Schedule& schedule, const plan::Group& group,
                    const Hardware& hardware);
  const plan::Buffer& buffer(int index) const { return schedule.buffers[index]; }
  bool uses_tensor_cores() const;
  /// Of a contraction.
  DType sum_type() const;
};

/// Such as "f16".
std::string_view type_name(DType dtype);

template <class... Args>
void append(std::string& code, fmt::format_string<Args...> format, Args&&... args) {
  fmt::format_to(std::back_inserter(code), format, std::forward<Args>(args)...);
  code += '\n';
}

/// Collects a kernel's constants and parameters. The text names no buffer and no model, so equal
/// layers give equal sources.
class Source {
 public:
  /// A `generic` source takes even static sizes as arguments, so that one cubin serves all shapes.
  explicit Source(const Problem& problem, bool generic = false);

  const Problem& problem() const { return problem_; }
  Kernel& kernel() { return kernel_; }

  /// An expression for the element of a buffer at its `base_of`.
  std::string pointer(int buffer);
  /// The lowest offset at which the group's expressions and stores start in a buffer, if that is
  /// plain, or else 0. Kernels that differ only in it, as a loop's rounds do, share a cubin.
  int64_t base_of(int buffer) const;
  /// An expression of type `Index`.
  std::string integer(const Dim& dim);

  /// An expression of type `f32` that is an argument, so that layers which differ only in their
  /// scales share a cubin.
  std::string real(double value);

  // These become members of the parameter `p`.
  void pointer(std::string_view name, DType dtype, Address address);
  void integer(std::string_view name, const Dim& dim);
  void map(std::string_view name, TensorMap map);

  template <class T>
  void constant(std::string_view name, const T& value) {
    append(prelude_, "constexpr auto {} = {};", name, value);
  }
  void type(std::string_view name, DType dtype);
  /// Text that precedes the parameters.
  void declare(std::string_view text);

  struct Shape {
    Dim blocks;
    int threads = 0;
    int shared_bytes = 0;
    int cluster = 1;
    int blocks_per_sm = 1;  // That the registers must leave room for.
  };
  /// `body` follows the parameters, and defines `KERNEL`.
  Kernel finish(std::string_view body, const Shape& shape);

 private:
  const Problem& problem_;
  bool generic_;
  Kernel kernel_;
  std::string prelude_;
  std::string maps_;
  std::string pointers_;
  std::string integers_;
  std::string reals_;
  std::map<int, std::string> buffer_names_;
  std::map<uint64_t, std::string> dim_names_;
};

/// Where an anchor's operand in memory starts.
Address address_of(const Problem& problem, const plan::Access& access);

/// One way to run a group.
struct Candidate {
  std::string label;
  double estimate_us = 0;  // Ranks the candidates before any is timed.
  std::function<Kernel()> generate;
  /// If set, the same main loop for any shape, with a plain store for an epilogue. Since all models
  /// share these cubins, the tuner can afford to time many.
  std::function<Kernel()> generate_probe;
};

/// Every way to run a group, the most promising first. They refer to the problem.
std::vector<Candidate> candidates_for(const Problem& problem);

std::vector<Candidate> pointwise_candidates(const Problem& problem);
std::vector<Candidate> row_candidates(const Problem& problem);
std::vector<Candidate> ordered_candidates(const Problem& problem);
std::vector<Candidate> attention_candidates(const Problem& problem);
std::vector<Candidate> contraction_candidates(const Problem& problem);
// These two give none for a group that they do not serve.
std::vector<Candidate> hopper_contraction_candidates(const Problem& problem);
std::vector<Candidate> depthwise_candidates(const Problem& problem);

}  // namespace ingot::cuda
