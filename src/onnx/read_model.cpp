#include <ingot/error.h>

#include <algorithm>

#include "onnx/fail.h"
#include "onnx/model.h"

namespace ingot::onnx {
namespace {

namespace fs = std::filesystem;

bool lies_under(const fs::path& file, const fs::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

/// The real path of a model's external data. A hub's cache links both the model and its data into
/// one folder of blobs, which is why the real model's folder counts too.
fs::path find_external(const fs::path& model, const std::string& location) {
  const fs::path relative(location);
  if (relative.is_absolute() || std::ranges::count(relative, fs::path("..")) > 0) {
    fail("external data '{}' must be a path inside the model's folder, without '..'", location);
  }
  const fs::path folder = fs::absolute(model).parent_path();
  std::error_code error;
  fs::path real = fs::canonical(folder / relative, error);
  if (error) fail("cannot read {}: {}", (folder / relative).string(), error.message());
  if (!lies_under(real, fs::canonical(folder)) &&
      !lies_under(real, fs::canonical(model).parent_path())) {
    fail("external data '{}' is a link that leaves the model's folder", location);
  }
  return real;
}

}  // namespace

Model read_model(const fs::path& path) {
  const SharedBytes file = map_file(path);
  std::map<std::string, SharedBytes> mapped;
  std::vector<fs::path> external_files;
  const auto read_external = [&](const std::string& location) {
    if (!mapped.contains(location)) {
      external_files.push_back(find_external(path, location));
      mapped[location] = map_file(external_files.back());
    }
    return mapped[location];
  };
  try {
    Model model = parse_model(file.bytes, read_external);
    model.external_files = std::move(external_files);
    return model;
  } catch (const ModelError& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace ingot::onnx
