#pragma once

#include <fmt/format.h>
#include <ingot/log.h>

namespace ingot::log {

void write(LogLevel level, std::string_view message);

template <class... Args>
void at(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  if (level >= log_level()) write(level, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
  at(LogLevel::Debug, format, std::forward<Args>(args)...);
}

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  at(LogLevel::Info, format, std::forward<Args>(args)...);
}

template <class... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  at(LogLevel::Warning, format, std::forward<Args>(args)...);
}

}  // namespace ingot::log
