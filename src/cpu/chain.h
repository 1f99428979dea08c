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

/// Neighbouring groups that run band by band, so that what each passes to the next stays in a
/// thread's cache: an expansion, a depthwise convolution, and perhaps a projection.
struct Chain {
  size_t length;
  std::unique_ptr<Step> step;
  /// Touches the buffers that the step does, for laying out the arena.
  plan::Group footprint;
};

/// The chain that starts with `binding.group`, if one pays. `weights` start with that group's too.
std::optional<Chain> find_chain(const Binding& binding,
                                std::span<const std::optional<Weights>> weights);

/// Stands for a later group of a chain.
std::unique_ptr<Step> make_chained_step();

}  // namespace ingot::cpu
