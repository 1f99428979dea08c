#pragma once

#include "onnx/model.h"
#include "runtime/kernel_cache.h"
#include "runtime/settings.h"

/// The format that docs/engine-format.md describes.
namespace ingot::runtime {

struct EngineFile {
  Settings settings;
  onnx::Model model;
  Blobs kernels;
};

/// Hands the file's bytes to `write`, in order.
void write_engine(const EngineFile& engine, const std::function<void(std::string_view)>& write);

/// The weights refer to `content`. Throws ModelError.
EngineFile parse_engine(const SharedBytes& content);

/// Whether a file starts as an engine does. Never throws.
bool is_engine_file(const std::filesystem::path& path);

}  // namespace ingot::runtime
