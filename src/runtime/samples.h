#pragma once

#include "onnx/model.h"
#include "runtime/cases.h"
#include "runtime/settings.h"

/// Inputs for a model: generated ones, and those in users' files.
namespace ingot::runtime {

/// Host tensors on which most models behave as they do on real data. Indices are in range.
std::vector<Tensor> generate_inputs(const onnx::Model& model, std::span<const Shape> shapes,
                                    uint64_t seed);

/// The arrays of an .npz, or else an .npy or a picture for the input `name`, which may be empty if
/// there is only one. Throws InputError.
NamedTensors read_input_file(const std::filesystem::path& file, std::string_view name,
                             std::span<const TensorInfo> inputs, const std::string& vision);

/// The samples that `--calibration` names, in a fixed order, each read when it is needed.
class Calibration {
 public:
  /// Takes at most `frames`, unless that is zero. Throws InputError if there is no sample.
  Calibration(std::filesystem::path path, int frames, std::vector<TensorInfo> inputs,
              std::string vision);

  size_t size() const { return size_; }
  /// Throws InputError, naming the file.
  std::vector<Tensor> at(size_t index) const;
  /// The files that the samples come from.
  const std::vector<std::filesystem::path>& files() const { return files_; }

 private:
  void split_archive();

  std::filesystem::path path_;
  std::vector<TensorInfo> inputs_;
  std::string vision_;
  std::vector<std::filesystem::path> files_;
  std::vector<Tensor> stacked_;  // Of a single file: all samples of each input.
  size_t size_ = 0;
};

/// None without calibration data, which must otherwise outlive them.
Samples samples_of(const std::optional<Calibration>& calibration);

}  // namespace ingot::runtime
