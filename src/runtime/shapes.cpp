#include "runtime/shapes.h"

#include <ingot/error.h>

#include <algorithm>

#include "runtime/tensors.h"
#include "support/log.h"

namespace ingot::runtime {
namespace {

/// Extents to try for free axes besides the batch. The first divides by most strides and patches.
constexpr std::array<int64_t, 7> kStandIns = {224, 256, 64, 512, 16, 3, 1};
constexpr double kMostStandInElements = 1 << 21;

size_t checked_position(std::span<const TensorInfo> inputs, const std::string& name,
                        const Shape& shape, std::string_view option) {
  try {
    const size_t position = position_of(inputs, name, "input");
    check_shape(inputs[position], shape);
    return position;
  } catch (const InputError& error) {
    throw OptionError(fmt::format("{}: {}", option, error.what()));
  }
}

/// Nothing if that would be too large, or if a rank is free.
std::optional<InputShapes> stand_in(std::span<const TensorInfo> inputs, int64_t extent) {
  constexpr int64_t kColours = 3;
  std::map<std::string, int64_t> chosen;
  InputShapes shapes;
  for (const TensorInfo& input : inputs) {
    if (!input.has_rank) return std::nullopt;
    Shape& shape = shapes.emplace_back();
    double free_elements = 1;
    for (const Axis& axis : input.shape) {
      int64_t value = axis.extent;
      if (axis.is_free()) {
        const bool is_channel = shape.size() == 1 && input.shape.size() == 4;
        const int64_t wanted = shape.empty() ? 1 : is_channel ? std::min(kColours, extent) : extent;
        value = chosen.try_emplace(axis.name, wanted).first->second;
        free_elements *= static_cast<double>(value);
      }
      shape.push_back(value);
    }
    if (free_elements > kMostStandInElements) return std::nullopt;
  }
  return shapes;
}

void check_range(std::span<const TensorInfo> inputs, const std::string& name,
                 const ShapeRange& range) {
  for (const Shape* shape : {&range.low, &range.best, &range.high}) {
    checked_position(inputs, name, *shape, "--profile");
  }
  if (!std::ranges::equal(range.low, range.best, std::less_equal()) ||
      !std::ranges::equal(range.best, range.high, std::less_equal())) {
    throw OptionError(fmt::format("--profile: for '{}', {}, {} and {} do not ascend", name,
                                  text(range.low), text(range.best), text(range.high)));
  }
}

void add_profile(Profile profile, Settings& settings) {
  settings.tuned_shapes.push_back(profile.best);
  if (!settings.profiles) settings.profiles.emplace();
  settings.profiles->push_back(std::move(profile));
}

void add_profiles(std::span<const TensorInfo> inputs, const BuildOptions& options,
                  const std::optional<InputShapes>& usual, Settings& settings) {
  size_t count = 0;
  for (const auto& [name, ranges] : options.profile) {
    for (const ShapeRange& range : ranges) check_range(inputs, name, range);
    count = std::max(count, ranges.size());
  }
  for (size_t n = 0; n < count; ++n) {
    const auto shapes_at = [&](Shape ShapeRange::* end) {
      NamedShapes given;
      for (const auto& [name, ranges] : options.profile) {
        if (!ranges.empty()) given[name] = ranges[std::min(n, ranges.size() - 1)].*end;
      }
      return complete_shapes(inputs, given, usual);
    };
    add_profile(
        {shapes_at(&ShapeRange::low), shapes_at(&ShapeRange::best), shapes_at(&ShapeRange::high)},
        settings);
  }
}

void add_batches(std::span<const TensorInfo> inputs, int64_t most, const InputShapes& usual,
                 Settings& settings) {
  const auto has_batch = [](const TensorInfo& input) {
    return !input.shape.empty() && input.shape[0].is_free();
  };
  if (std::ranges::none_of(inputs, has_batch)) {
    log::warning("--max-batch-size has no effect, since no input has a free first axis");
    return;
  }
  Profile profile{usual, usual, usual};
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!has_batch(inputs[i])) continue;
    profile.low[i][0] = 1;
    profile.best[i][0] = profile.high[i][0] = most;
  }
  add_profile(std::move(profile), settings);
}

/// Declared output shapes are often wrong, so they only lend their names, and confirm an extent
/// that a guard may have fixed.
TensorInfo describe_output(const onnx::ValueInfo& declared, const ir::Value& value,
                           bool is_general) {
  const TensorInfo claimed = describe(declared);
  TensorInfo info{declared.name, value->dtype};
  for (const ir::Dim& dim : value->shape) {
    const size_t a = info.shape.size();
    const Axis claim = claimed.shape.size() == value->shape.size() ? claimed.shape[a] : Axis();
    if (dim.is_static() && (is_general || claim.extent == dim.hint())) {
      info.shape.push_back({dim.hint()});
    } else if (!claim.name.empty() && !(*declared.shape)[a].name.empty()) {
      info.shape.push_back(claim);
    } else {
      info.shape.push_back({-1, dim.is_static() ? fmt::format("{}_{}", info.name, a) : dim.text()});
    }
  }
  return info;
}

void describe_outputs(const onnx::Model& model, const std::optional<Lowering>& lowering,
                      Settings& settings) {
  const bool is_general = lowering && lowering->symbols->describe_guards().empty();
  for (const onnx::ValueInfo& declared : model.graph.outputs) {
    const size_t i = settings.outputs.size();
    settings.outputs.push_back(
        lowering ? describe_output(declared, lowering->graph.outputs[i], is_general)
                 : describe(declared));
  }
}

}  // namespace

void fix_shapes(onnx::Model& model, const NamedShapes& shapes) {
  const std::vector<TensorInfo> inputs = describe_inputs(model);
  for (const auto& [name, shape] : shapes) {
    auto& axes =
        model.graph.inputs[checked_position(inputs, name, shape, "--shape")].shape.emplace();
    for (const int64_t extent : shape) axes.push_back({extent});
  }
}

InputShapes complete_shapes(std::span<const TensorInfo> inputs, const NamedShapes& given,
                            const std::optional<InputShapes>& usual) {
  std::map<std::string, int64_t> extents;
  for (const auto& [name, shape] : given) {
    const TensorInfo& input = inputs[position_of(inputs, name, "input")];
    check_shape(input, shape);
    for (size_t a = 0; a < input.shape.size(); ++a) extents[input.shape[a].name] = shape[a];
  }
  InputShapes shapes;
  for (const TensorInfo& input : inputs) {
    const size_t i = shapes.size();
    if (const auto found = given.find(input.name); found != given.end()) {
      shapes.push_back(found->second);
      continue;
    }
    Shape& shape = shapes.emplace_back(usual ? usual->at(i) : Shape());
    if (input.has_rank) shape.resize(input.shape.size(), -1);
    for (size_t a = 0; a < input.shape.size(); ++a) {
      const Axis& axis = input.shape[a];
      if (!axis.is_free()) shape[a] = axis.extent;
      if (axis.is_free() && extents.contains(axis.name)) shape[a] = extents[axis.name];
    }
    if (std::ranges::count(shape, -1) > 0 || (!usual && !input.has_rank)) {
      throw InputError(fmt::format("the input '{}' has the free shape {}; give one with --shape",
                                   input.name, text(input)));
    }
  }
  return shapes;
}

void settle_shapes(const onnx::Importer& importer, const BuildOptions& options,
                   const std::optional<InputShapes>& sample, Settings& settings) {
  const std::vector<TensorInfo> inputs = describe_inputs(importer.model());
  std::optional<InputShapes>& example = settings.example_shapes;
  std::optional<Lowering> lowering;
  const bool all_fixed = std::ranges::all_of(inputs, is_fixed);
  example = sample ? sample : stand_in(inputs, kStandIns[0]);
  add_profiles(inputs, options, example, settings);
  if (all_fixed) settings.tuned_shapes = {*example};
  if (!settings.tuned_shapes.empty()) example = settings.tuned_shapes[0];

  if (sample || !settings.tuned_shapes.empty()) {
    lowering = lower(importer, inputs, *example);
  } else {
    std::string first_fault;
    for (const int64_t extent : kStandIns) {
      try {
        example = stand_in(inputs, extent);
        if (!example) continue;
        lowering = lower(importer, inputs, *example);
        break;
      } catch (const InputError& error) {
        if (first_fault.empty()) first_fault = error.what();
        example.reset();
      }
    }
    if (!example && !first_fault.empty()) {
      log::warning("no shape that the model takes was found, so give --shape or --profile: {}",
                   first_fault);
    }
  }
  if (options.max_batch_size > 0) {
    if (!example) throw OptionError("--max-batch-size needs --profile for the other free axes");
    add_batches(inputs, options.max_batch_size, *example, settings);
    if (!settings.tuned_shapes.empty()) example = settings.tuned_shapes[0];
  }
  describe_outputs(importer.model(), lowering, settings);
}

}  // namespace ingot::runtime
