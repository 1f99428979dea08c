#include "cli/printing.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/devices.h"
#include "runtime/engine_state.h"
#include "runtime/tensors.h"

namespace ingot::cli {
namespace {

using runtime::text;

/// Keeps a name from a model from steering the terminal.
std::string printable(std::string name) {
  std::ranges::replace_if(name, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return name;
}

std::string size_text(size_t bytes) {
  const auto value = static_cast<double>(bytes);
  return bytes < 1 << 20 ? fmt::format("{:.1f} KiB", value / 0x1p10)
                         : fmt::format("{:.1f} MiB", value / 0x1p20);
}

std::string shapes_text(const NamedShapes& shapes) {
  std::vector<std::string> parts;
  for (const auto& [name, shape] : shapes) parts.push_back(printable(name) + " " + text(shape));
  return fmt::to_string(fmt::join(parts, ", "));
}

/// The first node, and the op types of all.
std::string nodes_text(const Layer& layer) {
  constexpr size_t kMostTypes = 6;
  if (layer.nodes.empty()) return "";
  std::vector<std::string> types;
  for (const std::string& type : layer.op_types) {
    if (std::ranges::count(types, type) == 0) types.push_back(type);
  }
  if (types.size() > kMostTypes) {
    types.resize(kMostTypes);
    types.emplace_back("...");
  }
  return printable(fmt::format("{} ({})", layer.nodes[0], fmt::join(types, " ")));
}

/// The first `numbers` columns are aligned to the right.
void print_table(const std::vector<std::vector<std::string>>& rows, size_t numbers) {
  std::vector<size_t> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t c = 0; c + 1 < row.size(); ++c) widths[c] = std::max(widths[c], row[c].size());
  }
  for (const auto& row : rows) {
    for (size_t c = 0; c < row.size(); ++c) {
      fmt::print(fmt::runtime(c < numbers ? "{:>{}}" : "{:<{}}"), row[c], widths[c]);
      fmt::print("{}", c + 1 < row.size() ? "  " : "\n");
    }
  }
}

void print_timed_layers(std::span<const Layer> layers) {
  std::vector<std::vector<std::string>> rows = {
      {"#", "us", "bound", "GFLOP/s", "GB/s", "layer", "kernel", "nodes"}};
  std::map<std::string, std::pair<int, double>> kinds;
  double total_us = 0;
  for (const Layer& layer : layers) {
    const auto rate = [&](double amount) {
      return layer.duration_us > 0 ? fmt::format("{:.0f}", amount / layer.duration_us / 1e3) : "-";
    };
    rows.push_back({fmt::to_string(rows.size() - 1), fmt::format("{:.1f}", layer.duration_us),
                    layer.bound_us > 0 ? fmt::format("{:.1f}", layer.bound_us) : "-",
                    rate(layer.flops), rate(layer.bytes), layer.summary, layer.kernel,
                    nodes_text(layer)});
    auto& [count, microseconds] = kinds[layer.summary.substr(0, layer.summary.find(' '))];
    ++count;
    microseconds += layer.duration_us;
    total_us += layer.duration_us;
  }
  print_table(rows, 5);
  fmt::print("\n");
  for (const auto& [kind, sums] : kinds) {
    fmt::print("{:<12}{:>5} kernels {:>10.1f} us {:>5.1f}%\n", kind, sums.first, sums.second,
               100 * sums.second / total_us);
  }
  fmt::print("\n");
}

void print_comparisons(std::span<const runtime::Comparison> comparisons) {
  std::vector<std::vector<std::string>> rows = {{"error", "worst element", "", "tensor"}};
  for (const runtime::Comparison& row : comparisons) {
    rows.push_back({fmt::format("{:.2e}", row.deviation.error),
                    fmt::format("{:.2e}", row.deviation.worst), row.passed ? "ok" : "FAILED",
                    printable(row.tensor + (row.op_type.empty() ? "" : " (" + row.op_type + ")"))});
  }
  print_table(rows, 2);
}

}  // namespace

void print(const runtime::Inspection& inspection) {
  std::vector<std::vector<std::string>> rows = {{"name", printable(inspection.name)}};
  for (const auto* infos : {&inspection.inputs, &inspection.outputs}) {
    for (const TensorInfo& info : *infos) {
      rows.push_back(
          {infos == &inspection.inputs ? "input" : "output",
           printable(fmt::format("{} {} {}", info.name, name_of(info.dtype), text(info)))});
    }
  }
  if (const auto& engine = inspection.engine) {
    const Accuracy& accuracy = engine->accuracy();
    rows.push_back(
        {"device", fmt::format("{} ({})", name_of(engine->device()), engine->device_name())});
    rows.push_back({"precision", std::string(name_of(engine->precision()))});
    if (accuracy.error) {
      const bool of_detections = engine->state()->settings().judge == Judge::Detections;
      rows.push_back(
          {"error", fmt::format("{:.2g} against FP32{}, within a tolerance of {}", *accuracy.error,
                                of_detections ? "'s detections" : "", accuracy.tolerance)});
    }
    for (const bool is_fp32 : {false, true}) {
      std::vector<std::string> names = accuracy.widened_layers;
      std::erase_if(names, [&](const std::string& name) {
        return engine->state()->settings().widening.layers.contains(name) != is_fp32;
      });
      if (names.empty()) continue;
      rows.push_back(
          {is_fp32 ? "in FP32" : "in 16 bits", printable(fmt::to_string(fmt::join(names, ", ")))});
    }
    if (inspection.share_in_8_bits > 0 || engine->precision() == Precision::Int8 ||
        engine->precision() == Precision::Fp8) {
      rows.push_back({"in 8 bits",
                      fmt::format("{:.1f}% of the arithmetic", 100 * inspection.share_in_8_bits)});
    }
  }
  if (const auto& footprint = inspection.footprint) {
    rows.push_back({"kernels", fmt::format("{} for {}", footprint->kernels,
                                           shapes_text(inspection.example_shapes))});
    rows.push_back({"memory", fmt::format("{} of weights, and {} for each context",
                                          size_text(footprint->weight_bytes),
                                          size_text(footprint->context_bytes))});
  }
  print_table(rows, 0);
  if (inspection.layers.empty()) return;
  rows = {{"#", "MFLOP", "MB", "layer", "nodes"}};
  for (const Layer& layer : inspection.layers) {
    rows.push_back({fmt::to_string(rows.size() - 1), fmt::format("{:.1f}", layer.flops / 1e6),
                    fmt::format("{:.2f}", layer.bytes / 1e6), layer.summary, nodes_text(layer)});
  }
  fmt::print("\n");
  print_table(rows, 3);
}

void print(const runtime::Verification& verification) {
  if (!verification.layers.empty()) {
    print_comparisons(verification.layers);
    const auto first = std::ranges::find(verification.layers, false, &runtime::Comparison::passed);
    fmt::print("{}\n\n", first == verification.layers.end()
                             ? "no layer diverges"
                             : printable(fmt::format("the first layer that diverges is {} ({})",
                                                     first->node, first->op_type)));
  }
  print_comparisons(verification.outputs);
  fmt::print("{} the tolerance of {}\n", verification.passed ? "passed: within" : "FAILED: beyond",
             verification.tolerance);
}

void print(const Benchmark& benchmark) {
  if (!benchmark.layers.empty()) print_timed_layers(benchmark.layers);
  print_table(
      {{"device", fmt::format("{} ({}), {}", benchmark.device, benchmark.device_name,
                              name_of(benchmark.precision))},
       {"inputs", shapes_text(benchmark.shapes)},
       {"latency", fmt::format("median {:.3f} ms, min {:.3f}, p99 {:.3f}, over {} calls{}",
                               benchmark.median_ms, benchmark.min_ms, benchmark.p99_ms,
                               benchmark.iterations, benchmark.with_copies ? " with copies" : "")},
       {"throughput", fmt::format("{:.1f} calls/s on {} stream{}", benchmark.throughput_per_s,
                                  benchmark.streams, benchmark.streams > 1 ? "s" : "")},
       {"work", fmt::format("{} kernels, {:.3g} GFLOP, {:.0f} GFLOP/s", benchmark.footprint.kernels,
                            benchmark.flops / 1e9, benchmark.flops / benchmark.median_ms / 1e6)}},
      0);
}

void print(std::span<const DeviceInfo> devices) {
  std::vector<std::vector<std::string>> rows;
  for (const DeviceInfo& info : devices) {
    std::vector<std::string> facts;
    if (!info.name.empty()) {
      facts = {info.name,
               fmt::format("{:.0f} GiB", static_cast<double>(info.memory_bytes) / 0x1p30)};
    }
    if (!info.problem.empty()) facts.push_back("not usable: " + info.problem);
    rows.push_back({info.name.empty() ? "cuda" : name_of(info.device),
                    fmt::to_string(fmt::join(facts, ", "))});
  }
  for (const auto& [name, finding] : runtime::gpu_software()) rows.push_back({name, finding});
  print_table(rows, 0);
}

}  // namespace ingot::cli
