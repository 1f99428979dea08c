#include "runtime/samples.h"

#include <fmt/format.h>
#include <ingot/error.h>
#include <ingot/image.h>

#include <algorithm>
#include <random>

#include "runtime/constants.h"
#include "runtime/interruption.h"
#include "runtime/model_edits.h"
#include "runtime/npy.h"
#include "runtime/program.h"
#include "runtime/tensors.h"
#include "vision/input.h"

namespace ingot::runtime {
namespace {

namespace fs = std::filesystem;

/// An input this small is taken to hold settings, such as a size or a threshold.
constexpr int64_t kMostSettings = 4;

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

std::string extension_of(const fs::path& file) { return lower_case(file.extension().string()); }

/// The rows of the smallest stored table that an input picks from, or 0 if there is none.
int64_t rows_indexed_by(const onnx::Graph& graph, const std::string& input) {
  static const std::set<std::string_view> kKeepValues = {"Cast",    "Identity",  "Reshape",
                                                         "Squeeze", "Unsqueeze", "Flatten"};
  std::set<std::string> carriers = {input};
  std::map<std::string, Shape> tables;
  for (const onnx::Initializer& weight : graph.initializers) {
    tables[weight.name] = weight.tensor.shape();
  }
  int64_t rows = 0;
  for (const onnx::Node& node : graph.nodes) {
    if (node.inputs.empty() || node.outputs.empty()) continue;
    const auto table = tables.find(node.inputs[0]);
    if (kKeepValues.contains(node.op_type) && carriers.contains(node.inputs[0])) {
      carriers.insert(node.outputs[0]);
    } else if (table != tables.end() && (node.op_type == "Cast" || node.op_type == "Mul")) {
      tables[node.outputs[0]] = table->second;
    } else if (node.op_type == "Gather" && node.inputs.size() == 2 &&
               carriers.contains(node.inputs[1])) {
      const bool is_known = table != tables.end() && !table->second.empty() &&
                            attribute_or<int64_t>(node, "axis", 0) == 0;
      const int64_t extent = is_known ? table->second[0] : 1;
      rows = rows == 0 ? extent : std::min(rows, extent);
    }
  }
  return rows;
}

Tensor generate(const onnx::Graph& graph, const TensorInfo& info, const Shape& shape,
                std::mt19937_64& random) {
  checked_bytes(info.dtype, shape);
  const Tensor drawn(DType::F32, shape);
  const std::span<float> values = drawn.values<float>();
  const bool is_small = drawn.size() <= kMostSettings;
  const auto draw_below = [&](uint64_t count) {
    for (float& value : values) value = static_cast<float>(random() % count);
  };
  if (lower_case(info.name).find("mask") != std::string::npos) {
    // Padded at the end, since a mask's large negative numbers show only where it is zero.
    const size_t row = shape.empty() ? 1 : shape.back();
    for (size_t i = 0; i < values.size(); ++i) values[i] = i % row < row - row / 8 ? 1 : 0;
  } else if (is_float(info.dtype) && is_small) {
    std::uniform_real_distribution<float> uniform(0.5F, 1.5F);
    for (float& value : values) value = uniform(random);
  } else if (is_float(info.dtype)) {
    std::normal_distribution<float> normal;
    for (float& value : values) value = normal(random);
  } else if (const int64_t rows = rows_indexed_by(graph, info.name); rows > 0) {
    draw_below(std::min<int64_t>(rows, size_of(info.dtype) < 4 ? 128 : 1 << 24));
  } else if (is_small) {
    std::ranges::fill(values, 1);
  } else {
    draw_below(info.dtype == DType::U8 ? 256 : 2);
  }
  return convert(drawn, info.dtype);
}

int64_t batch_of(const TensorInfo& input) {
  return input.shape.empty() ? 1 : std::max<int64_t>(input.shape[0].extent, 1);
}

}  // namespace

std::vector<Tensor> generate_inputs(const onnx::Model& model, std::span<const Shape> shapes,
                                    uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Tensor> tensors;
  for (const TensorInfo& info : describe_inputs(model)) {
    tensors.push_back(generate(model.graph, info, shapes[tensors.size()], random));
  }
  return tensors;
}

NamedTensors read_input_file(const fs::path& file, std::string_view name,
                             std::span<const TensorInfo> inputs, const std::string& vision) {
  if (extension_of(file) == ".npz") {
    NamedTensors arrays = read_npz(file);
    if (name.empty()) return arrays;
    const auto found = arrays.size() == 1 ? arrays.begin() : arrays.find(std::string(name));
    if (found != arrays.end()) return {{std::string(name), found->second}};
    throw InputError(fmt::format("{} has no array '{}'", file.string(), name));
  }
  if (name.empty() && inputs.size() != 1) {
    throw InputError(fmt::format("{} could be for any of the inputs {}; use NAME=FILE or an .npz",
                                 file.string(), list_names(inputs)));
  }
  const TensorInfo& input = inputs[name.empty() ? 0 : position_of(inputs, name, "input")];
  if (extension_of(file) == ".npy") return {{input.name, read_npy(file)}};
  return {{input.name, vision::load_input(file, input, vision)}};
}

Calibration::Calibration(fs::path path, int frames, std::vector<TensorInfo> inputs,
                         std::string vision)
    : path_(std::move(path)), inputs_(std::move(inputs)), vision_(std::move(vision)) {
  std::error_code error;
  if (fs::is_directory(path_, error)) {
    files_ = list_images(path_);
    for (const fs::directory_entry& entry : fs::directory_iterator(path_, error)) {
      const std::string extension = extension_of(entry.path());
      if ((extension == ".npy" || extension == ".npz") && !entry.is_directory(error) &&
          !entry.path().filename().string().starts_with('.')) {
        files_.push_back(entry.path());
      }
    }
    std::ranges::sort(files_);
    size_ = files_.size();
  } else {
    files_ = {path_};
    split_archive();
  }
  if (size_ == 0) {
    throw InputError(
        fmt::format("--calibration: {} holds no sample; it takes pictures, .npy or .npz files",
                    path_.string()));
  }
  if (frames > 0) size_ = std::min<size_t>(size_, frames);
  files_.resize(std::min(size_, files_.size()));
}

void Calibration::split_archive() {
  const NamedTensors arrays = read_input_file(path_, "", inputs_, vision_);
  try {
    stacked_ = by_position(inputs_, arrays, "input");
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path_.string(), error.what()));
  }
  for (size_t i = 0; i < stacked_.size(); ++i) {
    const Shape& shape = stacked_[i].shape();
    const auto count = static_cast<size_t>(shape.empty() ? 0 : shape[0] / batch_of(inputs_[i]));
    if (i > 0 && count != size_) {
      throw InputError(fmt::format("{} has {} samples of '{}', but {} of '{}'", path_.string(),
                                   size_, inputs_[0].name, count, inputs_[i].name));
    }
    size_ = count;
  }
}

std::vector<Tensor> Calibration::at(size_t index) const {
  InterruptionScope::check();
  const fs::path& file = stacked_.empty() ? files_[index] : path_;
  NamedTensors arrays;
  if (stacked_.empty()) arrays = read_input_file(file, "", inputs_, vision_);
  for (size_t i = 0; i < stacked_.size(); ++i) {
    const Tensor& all = stacked_[i];
    Shape shape = all.shape();
    shape[0] = batch_of(inputs_[i]);
    const size_t offset = index * checked_bytes(all.dtype(), shape);
    if (inputs_[i].has_rank && shape.size() == inputs_[i].shape.size() + 1 && shape[0] == 1) {
      shape.erase(shape.begin());  // The input has no batch axis to replace.
    }
    arrays[inputs_[i].name] = Tensor(all.dtype(), shape, static_cast<char*>(all.data()) + offset,
                                     {}, std::make_shared<Tensor>(all));
  }
  try {
    std::vector<Tensor> sample = by_position(inputs_, arrays, "input");
    for (size_t i = 0; i < sample.size(); ++i) {
      check_type(inputs_[i], sample[i].dtype(), "input");
      check_shape(inputs_[i], sample[i].shape());
    }
    return sample;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", file.string(), error.what()));
  }
}

Samples samples_of(const std::optional<Calibration>& calibration) {
  if (!calibration) return {};
  return {calibration->size(), [&all = *calibration](size_t i) { return all.at(i); }};
}

}  // namespace ingot::runtime
