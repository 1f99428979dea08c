#pragma once

#include <ingot/benchmark.h>
#include <ingot/quantize.h>

#include "cli/model_arguments.h"

/// What the commands do once their arguments are parsed.
namespace ingot::cli {

/// The commands' own arguments. Each uses some.
struct Arguments {
  std::vector<std::string> inputs;
  std::filesystem::path output;
  std::filesystem::path against;
  std::filesystem::path trace;
  BenchmarkOptions benchmark;
  QuantizeOptions quantize;
  bool per_layer = false;
  bool json = false;
};

void build_command(const ModelArguments& model, const Arguments& arguments);
void run_command(const ModelArguments& model, const Arguments& arguments);
void verify_command(const ModelArguments& model, const Arguments& arguments);
void bench_command(const ModelArguments& model, const Arguments& arguments);
void inspect_command(const ModelArguments& model, const Arguments& arguments);
void quantize_command(const ModelArguments& model, const Arguments& arguments);
void devices_command();

/// Adds classify, detect, segment and depth.
void add_vision_commands(CLI::App& app);

}  // namespace ingot::cli
