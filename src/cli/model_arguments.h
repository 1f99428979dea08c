#pragma once

#include <ingot/engine.h>

namespace CLI {
class App;
}

namespace ingot::cli {

/// A command's MODEL, which is an ONNX file or an engine, with the options to build or load it.
/// It must outlive the parsing of the command line.
class ModelArguments {
 public:
  explicit ModelArguments(CLI::App& command);
  ModelArguments(const ModelArguments&) = delete;
  ModelArguments& operator=(const ModelArguments&) = delete;

  const std::filesystem::path& path() const { return path_; }
  bool is_engine() const;
  /// The config file's options, and then the command line's.
  const BuildOptions& options() const;

  /// Loads the engine, or builds the model through the cache. An engine refuses the build options,
  /// except those that the command itself `handles`.
  Engine open(const std::vector<std::string_view>& handles = {}) const;
  /// Builds the model through the cache, with options that the command has amended.
  Engine build(BuildOptions options) const;

 private:
  std::filesystem::path path_;
  std::vector<std::pair<std::string, std::string>> settings_;
  mutable std::optional<BuildOptions> options_;  // So that a config file is read, and warns, once.
};

}  // namespace ingot::cli
