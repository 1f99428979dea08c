#include <ingot/error.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "cli/commands.h"
#include "runtime/devices.h"
#include "runtime/engine_file.h"
#include "runtime/option_table.h"
#include "support/log.h"

namespace ingot::cli {

using runtime::Option;

ModelArguments::ModelArguments(CLI::App& command) {
  command.add_option("MODEL", path_, "An .onnx file, or an engine")->required()->type_name("");
  for (const Option& option : runtime::option_table()) {
    const auto note = [this, &option](const std::string& value) {
      settings_.emplace_back(option.name, value);
    };
    const std::string help(option.help);
    CLI::Option* added = nullptr;
    if (option.value_name.empty()) {
      added = command.add_flag_callback(flag_of(option), [note] { note("true"); }, help);
    } else {
      added = command.add_option_function<std::string>(flag_of(option), note, help);
      added->type_name(std::string(option.value_name))->trigger_on_parse();
    }
    if (!(option.traits & Option::kAtLoad)) added->group("Build options, for an ONNX model");
  }
}

bool ModelArguments::is_engine() const {
  return path_.extension() == ".ingot" || runtime::is_engine_file(path_);
}

const BuildOptions& ModelArguments::options() const {
  if (!options_) options_ = runtime::resolve_options(settings_, path_);
  return *options_;
}

Engine ModelArguments::open(const std::vector<std::string_view>& handles) const {
  if (!is_engine()) return build(options());
  for (const auto& setting : settings_) {
    const Option& option = runtime::find_option(setting.first);
    if (option.traits & Option::kAtLoad || std::ranges::count(handles, option.name) > 0) continue;
    throw OptionError(fmt::format("{} is a build option, and {} is already built", flag_of(option),
                                  path_.string()));
  }
  return load(path_, options());
}

Engine ModelArguments::build(BuildOptions options) const {
  options.cache = true;
  return ingot::build(path_, options);
}

namespace {

constexpr int kUnusable = 1;
constexpr int kWrongUsage = 2;

CLI::App& add_command(CLI::App& app, const Arguments& arguments, const char* name, const char* help,
                      void (*action)(const ModelArguments&, const Arguments&)) {
  CLI::App& command = *app.add_subcommand(name, help);
  const auto model = std::make_shared<ModelArguments>(command);
  command.callback([model, action, &arguments] { action(*model, arguments); });
  return command;
}

void add_engine_commands(CLI::App& app, Arguments& arguments) {
  CLI::App& build =
      add_command(app, arguments, "build", "Compile an ONNX model into an engine", build_command);
  build.add_option("-o,--output", arguments.output, "The engine (default: MODEL with .ingot)")
      ->type_name("FILE");

  CLI::App& run = add_command(app, arguments, "run", "Run a model on files", run_command);
  run.add_option("-o,--output", arguments.output, "The outputs by name")
      ->type_name("OUT.npz")
      ->required();

  CLI::App& verify = add_command(app, arguments, "verify",
                                 "Compare an engine with its ONNX model in FP32", verify_command);
  verify.add_option("--against", arguments.against, "The model")
      ->type_name("MODEL.onnx")
      ->required();

  CLI::App& bench = add_command(app, arguments, "bench", "Time a model", bench_command);
  BenchmarkOptions& timing = arguments.benchmark;
  bench.add_option("--iterations", timing.iterations, "Timed calls (default: a second's worth)")
      ->check(CLI::Range(1, 100'000'000));
  bench.add_option("--warmup", timing.warmup, "Calls before those")->check(CLI::NonNegativeNumber);
  bench.add_option("--streams", timing.streams, "Contexts that a queue runs side by side")
      ->check(CLI::Range(1, 256));
  bench.add_flag("--with-copies", timing.with_copies, "Time calls from and to host memory");
  bench.add_option("--trace", arguments.trace, "Write the kernels' timeline, for Perfetto")
      ->type_name("FILE");

  CLI::App& inspect =
      add_command(app, arguments, "inspect", "Describe a model or an engine", inspect_command);

  CLI::App& quantize = add_command(app, arguments, "quantize",
                                   "Write a model as QDQ ONNX in 8 or 16 bits", quantize_command);
  QuantizeOptions& scheme = arguments.quantize;
  quantize.add_option("-o,--output", arguments.output, "The new model")
      ->type_name("QDQ.onnx")
      ->required();
  quantize.add_flag("--symmetric", scheme.symmetric, "Signed activations with a zero point of 0");
  quantize.add_flag("--power-of-two", scheme.power_of_two, "Symmetric, with such scales");
  quantize
      .add_option("--tensorrt-cache", scheme.tensorrt_cache,
                  "Also write a TensorRT calibration cache for every tensor")
      ->type_name("FILE");

  for (CLI::App* command : {&run, &verify, &bench}) {
    command
        ->add_option("-i,--input", arguments.inputs,
                     "An .npy, an .npz with arrays by input name, or a picture")
        ->type_name("[NAME=]FILE");
  }
  for (CLI::App* command : {&verify, &bench, &inspect}) {
    command->add_flag("--per-layer", arguments.per_layer, "Report each layer too");
    command->add_flag("--json", arguments.json, "Print JSON");
  }
  CLI::App& devices = *app.add_subcommand("devices", "List the devices, and why one is not usable");
  devices.add_option("--threads")->group("");
  devices.callback(devices_command);
}

std::string describe_version() {
  std::string text = fmt::format("ingot {}", version());
  for (const auto& [name, finding] : runtime::gpu_software())
    text += fmt::format("\n{}: {}", name, finding);
  return text;
}

int run_command_line(int argc, char** argv) {
  if (!std::getenv("INGOT_LOG_LEVEL")) set_log_level(LogLevel::Info);
  log_level();  // Refuses a misspelt level before any work.

  CLI::App app("Compiles ONNX models into engines for NVIDIA GPUs and CPUs, and runs them.",
               "ingot");
  app.set_version_flag("--version", describe_version);
  app.require_subcommand(1);
  Arguments arguments;
  add_engine_commands(app, arguments);
  add_vision_commands(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (argc > 1 && argv[1][0] != '-' && app.get_subcommands().empty()) {
      throw OptionError(fmt::format("there is no command '{}'; see `ingot --help`", argv[1]));
    }
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  if (std::fflush(stdout) != 0) throw Error("cannot write to standard output");
  return 0;
}

int fail(const char* message, int status) {
  std::fflush(stdout);
  std::fprintf(stderr, "ingot: error: %s\n", message);
  return status;
}

}  // namespace
}  // namespace ingot::cli

int main(int argc, char** argv) {
  using namespace ingot::cli;
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file size then gives an error that names the file.
  try {
    return run_command_line(argc, argv);
  } catch (const ingot::OptionError& error) {
    return fail(error.what(), kWrongUsage);
  } catch (const std::bad_alloc&) {
    return fail("out of memory", kUnusable);
  } catch (const std::exception& error) {
    return fail(error.what(), kUnusable);
  }
}
