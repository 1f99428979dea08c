#include "runtime/settings.h"

#include <ingot/error.h>

#include "runtime/tensors.h"
#include "support/checked_json.h"

namespace ingot {

using Json = CheckedJson;

static void to_json(Json& json, Precision precision) { json = name_of(precision); }
static void from_json(const Json& json, Precision& precision) {
  precision = parse_precision(json.get<std::string>());
}
static void to_json(Json& json, DType dtype) { json = name_of(dtype); }
static void from_json(const Json& json, DType& dtype) {
  dtype = runtime::parse_dtype(json.get<std::string>());
}

NLOHMANN_JSON_SERIALIZE_ENUM(Judge,
                             {{Judge::Outputs, "outputs"}, {Judge::Detections, "detections"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Selector, pattern, may_match_nothing)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LayerPrecision, selector, precision)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Axis, extent, name)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TensorInfo, name, dtype, shape, has_rank)

namespace runtime {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Profile, low, best, high)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(InputRange, input, low, high, least_magnitude)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TrialScript, values, plans)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Rehearsal, trials, digest, shortfall)

namespace {

template <class T>
void put(Json& json, const char* key, const T& value) {
  json[key] = value;
}
template <class T>
void put(Json& json, const char* key, const std::optional<T>& value) {
  if (value) json[key] = *value;
}
template <class T>
void take(const Json& json, const char* key, T& value) {
  json.at(key).get_to(value);
}
template <class T>
void take(const Json& json, const char* key, std::optional<T>& value) {
  if (json.contains(key)) value = json.at(key).get<T>();
}

/// The keys are part of the file format.
template <class S, class Visit>
void for_each_field(S& settings, Visit visit) {
  visit("name", settings.name);
  visit("precision", settings.precision);
  visit("layer_precision", settings.pins);
  visit("all_layers_wide", settings.widening.everything);
  visit("wide_layers", settings.widening.layers);
  visit("tolerance", settings.accuracy.tolerance);
  visit("judge", settings.judge);
  visit("error", settings.accuracy.error);
  visit("widened_by_check", settings.accuracy.widened_layers);
  visit("checked_magnitudes", settings.checked_magnitudes);
  visit("calibrated_inputs", settings.calibrated_inputs);
  visit("disable_ops", settings.disabled_ops);
  visit("min_subgraph_size", settings.min_subgraph_size);
  visit("max_batch_size", settings.max_batch_size);
  visit("optimization_level", settings.optimization_level);
  visit("sparse", settings.sparse);
  visit("workspace_size", settings.workspace_size);
  visit("outputs", settings.outputs);
  visit("tuned_shapes", settings.tuned_shapes);
  visit("profiles", settings.profiles);
  visit("rehearsals", settings.rehearsals);
  visit("example_shapes", settings.example_shapes);
  visit("vision", settings.vision);
  visit("built_for", settings.built_for);
  visit("built_by", settings.built_by);
}

}  // namespace

std::string to_json(const Settings& settings) {
  Json json;
  for_each_field(settings, [&](const char* key, const auto& value) { put(json, key, value); });
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Settings parse_settings(std::string_view text) {
  try {
    const Json json = Json::parse(text);
    Settings settings;
    for_each_field(settings, [&](const char* key, auto& value) { take(json, key, value); });
    return settings;
  } catch (const std::exception& error) {
    throw ModelError(std::string("its settings are invalid: ") + error.what());
  }
}

}  // namespace runtime
}  // namespace ingot
