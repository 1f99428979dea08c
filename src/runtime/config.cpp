#include <fmt/ranges.h>
#include <ingot/error.h>
#include <toml++/toml.h>

#include <algorithm>

#include "runtime/option_table.h"
#include "runtime/tensors.h"
#include "support/log.h"
#include "support/mapped_file.h"
#include "vision/settings.h"

namespace ingot {
namespace {

using runtime::Option;
using runtime::Setting;

[[noreturn]] void fail(const toml::source_region& place, std::string_view message) {
  throw OptionError(fmt::format("{}, line {}: {}", *place.path, place.begin.line, message));
}

/// In the file's order, since the last matching selector wins.
std::vector<std::pair<std::string, const toml::node*>> entries(const toml::node& node,
                                                               std::string_view name) {
  if (!node.is_table()) fail(node.source(), fmt::format("'{}' must be a table", name));
  std::vector<std::pair<std::string, const toml::node*>> all;
  for (const auto& [key, value] : *node.as_table()) all.emplace_back(key.str(), &value);
  std::ranges::sort(all, [](const auto& a, const auto& b) {
    return a.second->source().begin < b.second->source().begin;
  });
  return all;
}

/// A value as the command line would give it.
std::string text_of(const toml::node& node, const Option& option) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* flag = node.as_boolean()) return fmt::to_string(flag->get());
  if (const auto* integer = node.as_integer()) return fmt::to_string(integer->get());
  if (const auto* real = node.as_floating_point()) return fmt::to_string(real->get());
  const toml::array* array = node.as_array();
  if (!array) fail(node.source(), fmt::format("'{}' cannot take such a value", option.name));
  std::vector<std::string> parts;
  for (const toml::node& part : *array) parts.push_back(text_of(part, option));
  const bool lists_shapes = option.name == "profile" && !array->is_homogeneous<int64_t>();
  return fmt::to_string(fmt::join(parts, lists_shapes ? ":" : ","));
}

std::vector<Setting> read_table(const toml::node& table, std::string_view name,
                                const std::filesystem::path& folder) {
  std::vector<Setting> settings;
  for (const auto& [key, value] : entries(table, name)) {
    std::vector<std::string> texts;
    const Option* option = nullptr;
    try {
      option = &runtime::find_option(key);
    } catch (const OptionError& error) {
      fail(value->source(), error.what());
    }
    if (option->traits & Option::kCommand) {
      fail(value->source(), fmt::format("'{}' cannot be set in a config file", key));
    }
    if (value->is_table() && (option->traits & Option::kRepeats)) {
      for (const auto& [inner, part] : entries(*value, key)) {
        texts.push_back(inner + "=" + text_of(*part, *option));
      }
    } else {
      const std::string text = text_of(*value, *option);
      texts.push_back(option->traits & Option::kPath ? (folder / text).string() : text);
    }
    for (std::string& text : texts) {
      try {
        BuildOptions alone;
        alone.set(key, text);
        // The files of other models' tables need not exist.
        if (!(option->traits & Option::kPath)) vision::resolve_settings(alone.vision);
      } catch (const OptionError& error) {
        fail(value->source(), error.what());
      }
      settings.emplace_back(key, std::move(text));
    }
  }
  return settings;
}

}  // namespace

BuildOptions read_config(const std::filesystem::path& file, const std::string& model_name,
                         bool required) {
  toml::table root;
  try {
    root = toml::parse(map_file(file).bytes, file.string());
  } catch (const toml::parse_error& error) {
    fail(error.source(), error.description());
  }

  std::vector<Setting> defaults;
  std::vector<Setting> own;
  std::vector<std::string> models;
  for (const auto& [key, value] : entries(root, "")) {
    if (key == "defaults") {
      defaults = read_table(*value, key, file.parent_path());
    } else if (key == "models") {
      for (const auto& [name, table] : entries(*value, key)) {
        std::vector<Setting> settings = read_table(*table, name, file.parent_path());
        if (name == model_name) own = std::move(settings);
        models.push_back(name);
      }
    } else {
      fail(value->source(),
           fmt::format("'{}' is unknown; options go under [defaults] or [models.\"NAME\"]", key));
    }
  }
  if (std::ranges::count(models, model_name) == 0) {
    const std::string lack =
        fmt::format("{} has no table for the model '{}'", file.string(), model_name);
    const std::string hint = runtime::suggest(model_name, models);
    if (required) throw OptionError(lack + hint);
    if (!models.empty()) log::warning("{}, so only [defaults] apply{}", lack, hint);
  }

  BuildOptions options;
  runtime::apply(options, defaults);
  for (LayerPrecision& pin : options.layer_precision) pin.selector.may_match_nothing = true;
  for (Selector& selector : options.disable_ops) selector.may_match_nothing = true;
  runtime::apply(options, own);
  options.model_name = model_name;
  return options;
}

}  // namespace ingot
