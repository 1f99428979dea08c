#include "fuzz/readers.h"

#include <ingot/ingot.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "onnx/import.h"
#include "quantize/cache.h"
#include "runtime/engine_file.h"
#include "runtime/models.h"
#include "runtime/npy.h"
#include "runtime/program.h"
#include "support/hash.h"

namespace ingot::test {
namespace {

namespace fs = std::filesystem;
using Files = std::vector<std::string>;

/// For the readers that take a path.
fs::path file_of(std::string_view bytes) {
  static const fs::path path = "/proc/self/fd/" + std::to_string(memfd_create("fuzz", 0));
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

void import_model(std::string_view bytes) {
  const onnx::Importer importer(onnx::parse_model(bytes));
  const std::vector<TensorInfo> inputs = runtime::describe_inputs(importer.model());
  std::vector<Shape> shapes;
  for (const TensorInfo& input : inputs) {
    Shape& shape = shapes.emplace_back();
    for (const Axis& axis : input.shape) shape.push_back(axis.is_free() ? 2 : axis.extent);
  }
  runtime::lower(importer, inputs, shapes);
}

std::string convolution() {
  const Tensor weights(DType::F32, {2, 1, 3, 3});
  std::ranges::fill(weights.values<float>(), 1);
  const std::vector<int64_t> twos = {2, 2};
  onnx::Model model{.ir_version = 9, .opsets = {{"", 18}}};
  model.graph = {
      .nodes = {{"Conv", {"x", "w"}, {"a"}, {{"pads", std::vector<int64_t>{1, 1, 1, 1}}}},
                {"MaxPool", {"a"}, {"b"}, {{"kernel_shape", twos}, {"strides", twos}}},
                {"Flatten", {"b"}, {"c"}, {{"axis", int64_t{1}}}},
                {"Softmax", {"c"}, {"y"}}},
      .initializers = {{"w", weights}},
      .inputs = {{"x", onnx::ElementType::F32, {{{std::nullopt, "batch"}, {1}, {6}, {6}}}}},
      .outputs = {{"y", onnx::ElementType::F32}}};
  return onnx::serialize_model(model);
}

/// The checksum is put right first, or nothing would get past it.
void load_engine(std::string_view original) {
  std::string bytes(original);
  if (bytes.size() >= sizeof(uint64_t)) {
    const size_t checked = bytes.size() - sizeof(uint64_t);
    const uint64_t checksum = hash_bytes(bytes.data(), checked);
    std::memcpy(&bytes[checked], &checksum, sizeof checksum);
  }
  load(bytes_of(bytes), {.device = "cpu", .threads = 1});
}

Files engines() {
  BuildOptions options;
  options.device = "cpu";
  options.max_batch_size = 4;
  return {build(bytes_of(row_sums()), options).serialize(),
          build(bytes_of(convolution()), options).serialize()};
}

void read_arrays(std::string_view bytes) {
  if (bytes.starts_with("PK")) {
    runtime::read_npz(file_of(bytes));
  } else {
    runtime::parse_npy(bytes);
  }
}

Files arrays() {
  const Tensor array(DType::I16, {3, 5});
  std::ranges::fill(array.values<int16_t>(), 7);
  const fs::path path = fs::temp_directory_path() / ("ingot-fuzz-" + std::to_string(getpid()));
  runtime::write_npz(path, {{"a", array}, {"b", array.reshaped({15})}});
  const std::string npz(map_file(path).bytes);
  const std::string npy = npz.substr(npz.find("\x93NUMPY"), 200);  // Members are not compressed.
  fs::remove(path);
  std::string turned = npy;
  turned.replace(turned.find("False"), 5, " True").replace(turned.find('<'), 1, ">");
  return {npz, npy, turned};
}

Files pictures() {
  return {"P6\n2 1\n255\nabcdef", "P5 # grey\r\n1 2 65535\nabcd", "P3\n1 1\n15\n1 2 3\n",
          "P2 2 2 1000 0 1 999 1000"};
}

Files calibration_caches() {
  return {"TRT-8601-X\na:b: 3c010a14\r\n", "INGOT-RANGES-1\na:b: -1.5 2e3\n\nc: 0 1\n"};
}

}  // namespace

std::span<const Reader> readers() {
  static const std::vector<Reader> all = {
      {"onnx", import_model, [] { return Files{row_sums(), convolution()}; }},
      {"engine", load_engine, engines},
      {"arrays", read_arrays, arrays},
      {"ppm", [](std::string_view bytes) { decode_image(bytes); }, pictures},
      {"calibration", [](std::string_view bytes) { quantization::read_ranges(file_of(bytes)); },
       calibration_caches}};
  return all;
}

}  // namespace ingot::test
