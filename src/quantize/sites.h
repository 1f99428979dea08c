#pragma once

#include <array>

#include "quantize/layers.h"

/// Where activations are rounded, and who reads them so.
namespace ingot::quantization {

struct Site {
  /// The nodes that read the rounded tensor. Others read the original.
  std::set<size_t> readers;
  /// The tensors whose ranges its grid covers. Sites on one grid have the same ones, so that levels
  /// pass between them unchanged.
  std::shared_ptr<std::set<std::string>> covered;
  /// Whether only layers with weights read it, which may then take over a factor for each channel.
  bool may_be_smoothed = false;
};

using Sites = std::map<std::string, Site>;

/// The pairs of 1x1 convolutions whose results are only added to each other. If their products have
/// the same scale, an engine runs them as one.
std::vector<std::array<const Layer*, 2>> summed_projections(const Survey& survey,
                                                            std::span<const Layer* const> layers);

/// The grid of a site, once all that it covers has a range.
Grid grid_of(const std::string& tensor, const Site& site, const Ranges& ranges,
             const Scheme& scheme);

/// `is_narrow` says whether a node that is not a layer may read rounded values.
Sites place_rounding(const Survey& survey, std::span<const Layer* const> layers,
                     const Scheme& scheme, const std::function<bool(size_t)>& is_narrow);

}  // namespace ingot::quantization
