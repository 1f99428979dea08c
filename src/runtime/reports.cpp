#include "runtime/reports.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/engine_state.h"

namespace ingot::runtime {
namespace {

using Json = nlohmann::ordered_json;

/// Names in a model need not be valid UTF-8.
std::string dump(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

Json json_of(const TensorInfo& info) {
  Json shape = info.has_rank ? Json::array() : Json();
  for (const Axis& axis : info.shape)
    shape.push_back(axis.is_free() ? Json(axis.name) : Json(axis.extent));
  return {{"name", info.name}, {"dtype", name_of(info.dtype)}, {"shape", shape}};
}

Json json_of(const Layer& layer) {
  Json json = {{"summary", layer.summary}, {"nodes", layer.nodes}, {"op_types", layer.op_types},
               {"flops", layer.flops},     {"bytes", layer.bytes}, {"bound_us", layer.bound_us}};
  if (layer.flops > 0) json["operand_type"] = name_of(layer.operand_type);
  if (layer.duration_us > 0 || !layer.kernel.empty()) {
    json["kernel"] = layer.kernel;
    json["start_us"] = layer.start_us;
    json["duration_us"] = layer.duration_us;
  }
  return json;
}

/// An infinite error becomes null.
Json json_of(const Comparison& row) {
  Json json = {{"name", row.tensor},
               {"error", row.deviation.error},
               {"worst_element", row.deviation.worst},
               {"passed", row.passed}};
  if (!row.op_type.empty()) {
    json["node"] = row.node;
    json["op_type"] = row.op_type;
  }
  return json;
}

template <class Row>
Json json_of(const std::vector<Row>& rows) {
  Json array = Json::array();
  for (const Row& row : rows) array.push_back(json_of(row));
  return array;
}

void add_footprint(Json& json, const Footprint& footprint) {
  json["kernels"] = footprint.kernels;
  json["memory_bytes"] = footprint.weight_bytes + footprint.context_bytes;
  json["weight_bytes"] = footprint.weight_bytes;
  json["context_bytes"] = footprint.context_bytes;
}

}  // namespace

std::string to_json(const Inspection& inspection) {
  Json json = {{"name", inspection.name},
               {"inputs", json_of(inspection.inputs)},
               {"outputs", json_of(inspection.outputs)}};
  if (!inspection.engine) return dump(json);
  const Engine& engine = *inspection.engine;
  json["device"] = name_of(engine.device());
  json["device_name"] = engine.device_name();
  json["built_for"] = engine.state()->settings().built_for;
  json["precision"] = name_of(engine.precision());
  json["tolerance"] = engine.accuracy().tolerance;
  json["judge"] = engine.state()->settings().judge == Judge::Detections ? "detections" : "outputs";
  json["error"] = engine.accuracy().error ? Json(*engine.accuracy().error) : Json();
  json["widened_layers"] = engine.accuracy().widened_layers;
  json["share_in_8_bits"] = inspection.share_in_8_bits;
  json["shapes"] = inspection.example_shapes;
  json["kernels"] = json["memory_bytes"] = nullptr;
  if (inspection.footprint) add_footprint(json, *inspection.footprint);
  if (!inspection.layers.empty()) json["layers"] = json_of(inspection.layers);
  return dump(json);
}

std::string to_json(const Benchmark& benchmark) {
  Json json = {{"device", benchmark.device},
               {"device_name", benchmark.device_name},
               {"precision", name_of(benchmark.precision)},
               {"shapes", benchmark.shapes},
               {"iterations", benchmark.iterations},
               {"streams", benchmark.streams},
               {"with_copies", benchmark.with_copies},
               {"min_ms", benchmark.min_ms},
               {"median_ms", benchmark.median_ms},
               {"mean_ms", benchmark.mean_ms},
               {"p99_ms", benchmark.p99_ms},
               {"throughput_per_s", benchmark.throughput_per_s},
               {"flops", benchmark.flops}};
  add_footprint(json, benchmark.footprint);
  if (!benchmark.layers.empty()) json["layers"] = json_of(benchmark.layers);
  return dump(json);
}

std::string to_json(const Verification& verification) {
  Json json = {{"passed", verification.passed},
               {"tolerance", verification.tolerance},
               {"outputs", json_of(verification.outputs)}};
  if (!verification.layers.empty()) {
    const auto first = std::ranges::find(verification.layers, false, &Comparison::passed);
    json["first_diverging_layer"] = first == verification.layers.end() ? Json() : Json(first->node);
    json["layers"] = json_of(verification.layers);
  }
  return dump(json);
}

std::string to_trace(const Benchmark& benchmark) {
  Json events = Json::array();
  std::vector<double> track_ends;  // Kernels that overlap go on different tracks.
  for (const Layer& layer : benchmark.layers) {
    constexpr double kRounding = 1e-6;
    auto track = std::ranges::find_if(
        track_ends, [&](double end) { return end <= layer.start_us + kRounding; });
    if (track == track_ends.end()) track = track_ends.insert(track, 0);
    *track = layer.start_us + layer.duration_us;
    events.push_back({{"name", layer.summary},
                      {"ph", "X"},
                      {"pid", 1},
                      {"tid", track - track_ends.begin() + 1},
                      {"ts", layer.start_us},
                      {"dur", layer.duration_us},
                      {"args", json_of(layer)}});
  }
  return dump({{"traceEvents", events}});
}

}  // namespace ingot::runtime
