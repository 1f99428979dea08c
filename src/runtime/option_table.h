#pragma once

#include <ingot/options.h>

#include <span>

/// The options by name, as the command line, config files and Python all give them.
namespace ingot::runtime {

struct Option {
  enum Trait : uint8_t {
    kRepeats = 1,
    kPath = 2,     // In a config file, it is relative to that file.
    kAtLoad = 4,   // A saved engine takes it too.
    kCommand = 8,  // It picks a config file's table, so that file cannot hold it.
  };

  std::string_view name;        // With `_`.
  std::string_view value_name;  // Empty for a flag, whose text is "true" or "false".
  std::string_view help;
  void (*set)(BuildOptions&, std::string_view);
  int traits = 0;
};

std::span<const Option> option_table();
/// Takes `-` for `_`. Throws OptionError, with the nearest name.
const Option& find_option(std::string_view name);
/// Such as "--layer-precision".
std::string flag_of(const Option& option);

/// An option's name and its text.
using Setting = std::pair<std::string, std::string>;

/// Applies one source of settings over those of an earlier one.
void apply(BuildOptions& options, std::span<const Setting> settings);
/// The config file that the settings name, if they do, and then the settings.
BuildOptions resolve_options(std::span<const Setting> settings, const std::filesystem::path& model);

/// Such as "4G" or "512MiB". Throws OptionError, naming `source`.
uint64_t parse_size(std::string_view text, std::string_view source);

}  // namespace ingot::runtime
