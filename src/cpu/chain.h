#pragma once

#include <optional>

#include "cpu/step.h"
#include "cpu/weights.h"

namespace ingot::cpu {

/// Rows of a matrix with one for each pixel.
struct Band {
  int64_t begin = 0;
  int64_t end = 0;
};

/// A contraction of which one thread can make a part.
class BandedStep : public Step {
 public:
  /// Bands of the result start and end at multiples of this.
  virtual int64_t band_unit() const { return 1; }
  /// What a band of the result reads of the first operand.
  virtual Band band_read(Band band) const { return band; }
  virtual void run_band(Frame& frame, std::byte* scratch, Band band) const = 0;
};

/// Whether a group's step is a BandedStep of this method, with one product.
bool has_bands(const Binding& binding, const std::optional<Weights>& weights,
               Weights::Method method);

/// Neighbouring groups that run as one step.
struct Chain {
  size_t length;
  std::unique_ptr<Step> step;
  /// Touches the buffers that the step does, for laying out the arena.
  plan::Group footprint;
};

/// A footprint for some groups, whose `hidden` buffers need no place in the arena.
plan::Group footprint_of(std::span<const plan::Group> groups, std::span<const int> hidden);

/// An expansion, a depthwise convolution and perhaps a projection, run band by band so that what
/// each passes on stays in a thread's cache, if that pays. They start with `binding.group`, and so
/// do `weights`.
std::optional<Chain> find_chain(const Binding& binding,
                                std::span<const std::optional<Weights>> weights);

/// Stands for a later group of a chain.
std::unique_ptr<Step> make_chained_step();

}  // namespace ingot::cpu
