#include "quantize/sites.h"

#include <algorithm>
#include <ranges>

#include "runtime/model_edits.h"

namespace ingot::quantization {
namespace {

/// Whether each of a node's results is one of its operand's values.
bool moves_values(const onnx::Node& node) {
  static const std::set<std::string_view> kMovers = {"Concat", "MaxPool", "Split", "Slice",
                                                     "Identity"};
  if (node.op_type == "Resize" || node.op_type == "Upsample") {
    return runtime::attribute_or<std::string>(node, "mode", "nearest") == "nearest" &&
           runtime::attribute_or(node, "extrapolation_value", 0.0F) == 0;
  }
  return kMovers.contains(node.op_type);
}

class Placer {
 public:
  Placer(const Survey& survey, std::span<const Layer* const> layers,
         const std::function<bool(size_t)>& is_narrow)
      : survey_(survey), is_narrow_(is_narrow) {
    for (const Layer* layer : layers) {
      layers_[layer->node] = layer;
      for (const std::string& input : layer->inputs) {
        measured_site(input).readers.insert(layer->node);
        if (layer->is_convolution) convolved_.insert(input);
      }
    }
    for (const auto& pair : summed_projections(survey, layers)) merged_.insert(pair[0]->name);
  }

  /// All read a rounded result, or the rounding could not be fused into the layer.
  void round_results() {
    for (const Layer* layer : layers_ | std::views::values) {
      if (layer->result.empty()) continue;
      const std::span<const size_t> readers = survey_.readers(layer->result);
      measured_site(layer->result).readers.insert(readers.begin(), readers.end());
      results_.insert(layer->result);
    }
  }

  /// Keeps the tensors between convolutions in 8 bits alone, where all their readers can do with
  /// it.
  void extend_streams() {
    for (const size_t i : survey_.order() | std::views::reverse) {
      const onnx::Node& node = survey_.node(i);
      for (const std::string& output : node.outputs) share_with_sums(output);
      if (moves_values(node) && is_narrow_(i)) round_before(i);
    }
    for (const size_t i : survey_.order()) {
      if (is_sum(i) && is_narrow_(i) && !merged_.contains(survey_.node(i).inputs[0]))
        round_shortcut(i);
    }
  }

  Sites finish(const Scheme& scheme) {
    for (auto& [tensor, site] : sites_) {
      site.may_be_smoothed = scheme.format == Format::Int8 && !moved_.contains(tensor) &&
                             !results_.contains(tensor) && weights_take_factors(site) &&
                             (scheme.is_for_engine() || is_made_by(tensor, "LayerNormalization"));
    }
    return std::move(sites_);
  }

 private:
  Site& site(const std::string& tensor) {
    Site& found = sites_[tensor];
    if (!found.covered) found.covered = std::make_shared<std::set<std::string>>();
    return found;
  }

  Site& measured_site(const std::string& tensor) {
    site(tensor).covered->insert(tensor);
    return site(tensor);
  }

  void share_grid(const std::string& a, const std::string& b) {
    const auto kept = site(a).covered;
    const auto dropped = site(b).covered;
    moved_.insert({a, b});
    if (kept == dropped) return;
    kept->merge(*dropped);
    for (Site& other : sites_ | std::views::values) {
      if (other.covered == dropped) other.covered = kept;
    }
  }

  bool is_made_by(const std::string& tensor, std::string_view op_type) const {
    const std::optional<size_t> producer = survey_.producer(tensor);
    return producer && survey_.node(*producer).op_type == op_type;
  }

  bool weights_take_factors(const Site& site) const {
    std::set<bool> kinds;
    for (const size_t reader : site.readers) {
      const auto found = layers_.find(reader);
      if (found == layers_.end()) return false;
      const Layer& layer = *found->second;
      if (!layer.weight || !layer.weight->input_axis) return false;
      kinds.insert(layer.is_convolution);
    }
    return kinds.size() == 1;
  }

  bool is_sum(size_t position) const {
    const onnx::Node& node = survey_.node(position);
    return node.op_type == "Add" && survey_.is_activation(node.inputs[0]) &&
           survey_.is_activation(node.inputs[1]);
  }

  /// Whether nothing needs the original of a tensor that convolutions read.
  bool is_only_levels(const std::string& tensor) const {
    if (!convolved_.contains(tensor) || survey_.is_output(tensor)) return false;
    const std::set<size_t>& rounded = sites_.at(tensor).readers;
    return std::ranges::all_of(survey_.readers(tensor),
                               [&](size_t reader) { return rounded.contains(reader); });
  }

  /// Lets residual sums and pools read the levels, if that leaves no reader of the original.
  void share_with_sums(const std::string& tensor) {
    if (!convolved_.contains(tensor) || survey_.is_output(tensor)) return;
    Site& own = site(tensor);
    const std::span<const size_t> readers = survey_.readers(tensor);
    const auto can_do_with_levels = [&](size_t reader) {
      const std::string& op_type = survey_.node(reader).op_type;
      return own.readers.contains(reader) ||
             (is_narrow_(reader) && (is_sum(reader) || op_type.ends_with("Pool")));
    };
    // A grid that is only borrowed may clip what a slice or a pool has dropped.
    if (own.covered->contains(tensor) && std::ranges::all_of(readers, can_do_with_levels)) {
      own.readers.insert(readers.begin(), readers.end());
    }
  }

  /// Rounds the operands of a node that only moves values, on the grid of its results.
  void round_before(size_t position) {
    const onnx::Node& node = survey_.node(position);
    const std::span operands(node.inputs.data(), node.op_type == "Concat" ? node.inputs.size() : 1);
    if (!std::ranges::all_of(node.outputs, [&](const auto& x) { return is_only_levels(x); }) ||
        !std::ranges::all_of(operands, [&](const auto& x) { return survey_.is_activation(x); })) {
      return;
    }
    for (const std::string& output : node.outputs) share_grid(node.outputs[0], output);
    for (const std::string& operand : operands) {
      share_grid(node.outputs[0], operand);
      site(operand).readers.insert(position);
      convolved_.insert(operand);
    }
  }

  /// How many layers lie in a row before a tensor that nothing else reads. The last is a
  /// convolution, which only a scale and a shift may follow.
  int branch_length(std::string tensor) const {
    int length = 0;
    while (survey_.only_reader(tensor) && survey_.producer(tensor)) {
      const size_t position = *survey_.producer(tensor);
      const onnx::Node& node = survey_.node(position);
      const auto layer = layers_.find(position);
      const bool is_affine =
          node.op_type == "BatchNormalization" || node.op_type == "Mul" || node.op_type == "Add";
      if (layer != layers_.end() && layer->second->is_convolution) {
        ++length;
      } else if (length == 0 && (!is_affine || survey_.is_activation(node.inputs[1]))) {
        break;
      }
      if (node.inputs.empty()) break;
      tensor = node.inputs[0];
    }
    return length;
  }

  /// Of two convolutions that meet in a sum, the longer branch absorbs the sum. The other's result
  /// is stored, in 8 bits if the stream is.
  void round_shortcut(size_t position) {
    const onnx::Node& node = survey_.node(position);
    std::string result = node.outputs[0];
    const std::optional<size_t> next = survey_.only_reader(result);
    if (next && survey_.node(*next).op_type == "Relu") result = survey_.node(*next).outputs[0];
    const int first = branch_length(node.inputs[0]);
    const int second = branch_length(node.inputs[1]);
    if (!is_only_levels(result) || first == 0 || second == 0) return;
    measured_site(node.inputs[first < second ? 0 : 1]).readers.insert(position);
  }

  const Survey& survey_;
  const std::function<bool(size_t)>& is_narrow_;
  std::map<size_t, const Layer*> layers_;
  Sites sites_;
  std::set<std::string> convolved_;  // Those whose levels reach a convolution.
  std::set<std::string> merged_;
  std::set<std::string> moved_;
  std::set<std::string> results_;
};

}  // namespace

std::vector<std::array<const Layer*, 2>> summed_projections(const Survey& survey,
                                                            std::span<const Layer* const> layers) {
  std::map<size_t, std::vector<const Layer*>> terms;
  for (const Layer* layer : layers) {
    const std::optional<size_t> sum = survey.only_reader(layer->name);
    if (layer->is_convolution && layer->is_projection && !layer->inputs.empty() && sum &&
        survey.node(*sum).op_type == "Add") {
      terms[*sum].push_back(layer);
    }
  }
  std::vector<std::array<const Layer*, 2>> pairs;
  for (auto& [sum, pair] : terms) {
    if (pair.size() != 2 || survey.shape(pair[0]->name) != survey.shape(pair[1]->name)) continue;
    if (pair[0]->name != survey.node(sum).inputs[0]) std::swap(pair[0], pair[1]);
    pairs.push_back({pair[0], pair[1]});
  }
  return pairs;
}

Grid grid_of(const std::string& tensor, const Site& site, const Ranges& ranges,
             const Scheme& scheme) {
  if (const auto own = ranges.find(tensor); own != ranges.end() && !own->second.factors.empty()) {
    return scheme.grid(own->second.smoothed_range);
  }
  Range joint;
  bool is_symmetric = false;  // If one is to do without a zero point, so is the whole.
  for (const std::string& covered : *site.covered) {
    const Range range = ranges.at(covered).range;
    joint = {std::min(joint.low, range.low), std::max(joint.high, range.high)};
    is_symmetric |= range.is_symmetric();
  }
  return scheme.grid(is_symmetric ? joint.symmetric() : joint);
}

Sites place_rounding(const Survey& survey, std::span<const Layer* const> layers,
                     const Scheme& scheme, const std::function<bool(size_t)>& is_narrow) {
  Placer placer(survey, layers, is_narrow);
  if (scheme.is_for_engine()) {
    placer.extend_streams();
  } else {
    placer.round_results();
  }
  return placer.finish(scheme);
}

}  // namespace ingot::quantization
