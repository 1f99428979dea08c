#include "support/log.h"

#include <ingot/error.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace ingot {
namespace {

constexpr std::array<std::string_view, 5> kNames = {"debug", "info", "warning", "error", "off"};

std::atomic<LogLevel>& threshold() {
  static std::atomic<LogLevel> level = [] {
    const char* name = std::getenv("INGOT_LOG_LEVEL");
    return name && *name ? parse_log_level(name) : LogLevel::Warning;
  }();
  return level;
}

std::mutex receiver_mutex;
LogCallback receiver;

}  // namespace

LogLevel parse_log_level(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) {
    throw OptionError(
        fmt::format("the log level '{}' is none of debug, info, warning, error and off", name));
  }
  return static_cast<LogLevel>(found - kNames.begin());
}

std::string_view name_of(LogLevel level) { return kNames.at(static_cast<size_t>(level)); }

LogLevel log_level() { return threshold(); }

void set_log_level(LogLevel level) { threshold() = level; }

void set_log_callback(LogCallback callback) {
  const std::scoped_lock lock(receiver_mutex);
  receiver.swap(callback);
}

void log::write(LogLevel level, std::string_view message) {
  std::unique_lock lock(receiver_mutex);
  const LogCallback callback = receiver;
  lock.unlock();
  if (callback) return callback(level, message);
  const std::string line = level == LogLevel::Info
                               ? fmt::format("ingot: {}\n", message)
                               : fmt::format("ingot: {}: {}\n", name_of(level), message);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace ingot
