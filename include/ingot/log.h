#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace ingot {

enum class LogLevel : uint8_t { Debug, Info, Warning, Error, Off };

/// Parses "debug", "info", "warning", "error" or "off". Throws OptionError.
LogLevel parse_log_level(std::string_view name);
std::string_view name_of(LogLevel level);

/// The least level that is reported: `$INGOT_LOG_LEVEL` at first, or else Warning.
LogLevel log_level();
void set_log_level(LogLevel level);

/// Receives messages in place of standard error, on any thread. Null restores the default.
using LogCallback = std::function<void(LogLevel, std::string_view)>;
void set_log_callback(LogCallback callback);

}  // namespace ingot
