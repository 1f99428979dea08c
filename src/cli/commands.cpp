#include "cli/commands.h"

#include <ingot/error.h>

#include <algorithm>
#include <chrono>

#include "cli/printing.h"
#include "runtime/engine_state.h"
#include "runtime/files.h"
#include "runtime/npy.h"
#include "runtime/samples.h"
#include "runtime/tensors.h"
#include "support/log.h"

namespace ingot::cli {
namespace {

namespace fs = std::filesystem;

/// Each argument is FILE or NAME=FILE, and both parts may hold `=`.
std::vector<Tensor> read_inputs(const Engine& engine, std::span<const std::string> arguments) {
  NamedTensors tensors;
  for (const std::string& argument : arguments) {
    size_t equals = std::string::npos;
    std::error_code ignored;
    if (!fs::exists(argument, ignored)) {
      equals = argument.find('=');
      for (const TensorInfo& input : engine.inputs()) {
        if (argument.starts_with(input.name + "=")) equals = input.name.size();
      }
    }
    const std::string name = equals == std::string::npos ? "" : argument.substr(0, equals);
    NamedTensors more = runtime::read_input_file(argument.substr(equals + 1), name, engine.inputs(),
                                                 engine.vision_settings());
    tensors.merge(more);
    if (!more.empty()) {
      throw InputError(fmt::format("the input '{}' is given twice", more.begin()->first));
    }
  }
  return runtime::by_position(engine.inputs(), tensors, "input");
}

std::vector<Tensor> given_or_random_inputs(const Engine& engine, const ModelArguments& model,
                                           const Arguments& arguments, uint64_t seed) {
  if (!arguments.inputs.empty()) return read_inputs(engine, arguments.inputs);
  return engine.random_inputs(model.options().shape, seed);
}

/// Fails before the long work, if the file cannot be written or would replace what is read.
void check_output(const fs::path& output, const ModelArguments& model, const Arguments& arguments) {
  std::vector<fs::path> sources(arguments.inputs.begin(), arguments.inputs.end());
  for (const std::string& input : arguments.inputs) {
    sources.emplace_back(input.substr(input.find('=') + 1));
  }
  sources.push_back(model.path());
  for (const fs::path& source : sources) {
    std::error_code ignored;
    if (!fs::equivalent(source, output, ignored)) continue;
    throw OptionError(fmt::format("the output {} would replace an input", output.string()));
  }
  if (output.extension() == ".onnx") {
    throw OptionError(fmt::format("the output {} is named as an ONNX model, which it would not be",
                                  output.string()));
  }
  std::error_code ignored;
  if (!fs::is_fifo(output, ignored)) const runtime::AtomicFile probe(output);
}

std::string error_note(std::optional<double> error) {
  return error ? fmt::format(", error {:.2g} against FP32", *error) : "";
}

template <class Report>
void report(const Report& result, const Arguments& arguments) {
  if (arguments.json) {
    fmt::print("{}\n", runtime::to_json(result));
  } else {
    print(result);
  }
}

}  // namespace

void build_command(const ModelArguments& model, const Arguments& arguments) {
  const auto start = std::chrono::steady_clock::now();
  const fs::path output = arguments.output.empty()
                              ? fs::path(model.path()).replace_extension(".ingot")
                              : arguments.output;
  const BuildOptions& options = model.options();
  check_output(output, model, arguments);
  const Engine engine = model.build(options);
  engine.save(output);
  log::info("wrote {} ({}{}) in {:.1f} s", output.string(),
            name_of(engine.state()->settings().widening.everything &&
                            engine.precision() != Precision::Int8
                        ? Precision::Fp32
                        : engine.state()->settings().precision),
            error_note(engine.accuracy().error),
            std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}

void run_command(const ModelArguments& model, const Arguments& arguments) {
  check_output(arguments.output, model, arguments);
  const Engine engine = model.open();
  runtime::write_npz(
      arguments.output,
      runtime::by_name(engine.outputs(), engine.run(read_inputs(engine, arguments.inputs))));
}

void verify_command(const ModelArguments& model, const Arguments& arguments) {
  const Engine engine = model.open({"tolerance", "shape"});
  // The build was checked on seed 0, so other inputs tell more.
  const runtime::Verification result = runtime::verify(
      engine, arguments.against, given_or_random_inputs(engine, model, arguments, 1),
      model.options().tolerance, arguments.per_layer);
  report(result, arguments);
  if (result.passed) return;
  const auto failed = std::ranges::find(result.outputs, false, &runtime::Comparison::passed);
  const Precision precision = engine.state()->settings().precision;
  const bool is_calibrated = precision == Precision::Int8 || precision == Precision::Fp8;
  const char* advice = arguments.per_layer ? "" : "; --per-layer shows where that begins";
  if (is_calibrated && arguments.inputs.empty()) {
    advice = "; generated inputs may exceed its calibrated ranges, so give real ones with --input";
  }
  throw Error(fmt::format("the output '{}' of {} differs from that of {}{}", failed->tensor,
                          model.path().string(), arguments.against.string(), advice));
}

void bench_command(const ModelArguments& model, const Arguments& arguments) {
  if (!arguments.trace.empty()) check_output(arguments.trace, model, arguments);
  const Engine engine = model.open({"shape"});
  BenchmarkOptions options = arguments.benchmark;
  options.per_layer = arguments.per_layer || !arguments.trace.empty();
  Benchmark result =
      benchmark(engine, given_or_random_inputs(engine, model, arguments, 0), options);
  if (!arguments.trace.empty()) runtime::write_file(arguments.trace, runtime::to_trace(result));
  if (!arguments.per_layer) result.layers.clear();
  report(result, arguments);
}

void inspect_command(const ModelArguments& model, const Arguments& arguments) {
  const BuildOptions& options = model.options();
  report(model.is_engine() || arguments.per_layer
             ? runtime::inspect(model.open({"shape"}), options.shape, arguments.per_layer)
             : runtime::inspect(model.path(), options),
         arguments);
}

void quantize_command(const ModelArguments& model, const Arguments& arguments) {
  const QuantizeReport result =
      quantize(model.path(), arguments.output, model.options(), arguments.quantize);
  log::info("wrote {} ({} integer layers{})", arguments.output.string(), result.quantized_layers,
            error_note(result.error));
}

void devices_command() { print(devices()); }

}  // namespace ingot::cli
