#include "quantize/cache.h"

#include <fmt/ranges.h>
#include <ingot/error.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <ranges>

#include "runtime/files.h"
#include "support/mapped_file.h"

namespace ingot::quantization {
namespace {

constexpr std::string_view kHeader = "INGOT-RANGES-1";
constexpr std::string_view kTensorRtHeader = "TRT-8601-EntropyCalibration2";
constexpr std::string_view kBar = " | ";
constexpr float kTensorRtLevels = 127;

template <class T, class... Base>
bool parse(std::string_view text, T& value, Base... base) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base...);
  return error == std::errc() && end == text.end();
}

bool is_valid(Range range) {
  return range.low <= 0 && range.high >= 0 && std::isfinite(range.high - range.low);
}

std::optional<Calibrated> parse_tensorrt_entry(std::string_view text) {
  uint32_t bits = 0;
  if (!parse(text, bits, 16)) return std::nullopt;
  const float reach = std::bit_cast<float>(bits) * kTensorRtLevels;
  if (!is_valid({-reach, reach})) return std::nullopt;
  return Calibrated{{-reach, reach}};
}

/// None, unless all words are finite numbers.
std::vector<float> parse_numbers(std::string_view text) {
  std::vector<float> numbers;
  for (const auto word : std::views::split(text, ' ')) {
    float& number = numbers.emplace_back();
    if (!parse({word.begin(), word.end()}, number) || !std::isfinite(number)) return {};
  }
  return numbers;
}

/// A range, and for a smoothed tensor another one and the factors. After a bar, the noise and the
/// channels' means may follow.
std::optional<Calibrated> parse_entry(std::string_view text) {
  const size_t bar = text.find(kBar);
  const std::vector<float> numbers = parse_numbers(text.substr(0, bar));
  if (numbers.size() != 2 && numbers.size() <= 4) return std::nullopt;
  Calibrated entry{{numbers[0], numbers[1]}};
  if (numbers.size() > 2) {
    entry.smoothed_range = {numbers[2], numbers[3]};
    entry.factors.assign(numbers.begin() + 4, numbers.end());
  }
  if (bar != text.npos) {
    const std::vector<float> statistics = parse_numbers(text.substr(bar + kBar.size()));
    if (statistics.empty() || statistics[0] < 0) return std::nullopt;
    entry.noise = statistics[0];
    entry.channel_means.assign(statistics.begin() + 1, statistics.end());
  }
  const bool is_sound =
      is_valid(entry.range) && is_valid(entry.smoothed_range) &&
      std::ranges::all_of(entry.factors, [](float x) { return x > 0 && std::isnormal(x); });
  return is_sound ? std::optional(entry) : std::nullopt;
}

std::string_view trim(std::string_view text) {
  const size_t start = text.find_first_not_of(" \t\r");
  return start == text.npos ? "" : text.substr(start, text.find_last_not_of(" \t\r") + 1 - start);
}

template <class Describe>
void write_lines(const std::filesystem::path& file, std::string_view header, const Ranges& ranges,
                 Describe describe) {
  std::string text = fmt::format("{}\n", header);
  for (const auto& [name, entry] : ranges) {
    if (name.find('\n') != name.npos) {
      throw ModelError(fmt::format("{} cannot hold the tensor name {:?}", file.string(), name));
    }
    text += fmt::format("{}: {}\n", name, describe(entry));
  }
  runtime::write_file(file, text);
}

}  // namespace

Ranges read_ranges(const std::filesystem::path& file) {
  const SharedBytes content = map_file(file);
  std::string_view text = content.bytes;
  if (constexpr std::string_view mark = "\xEF\xBB\xBF"; text.starts_with(mark)) {
    text.remove_prefix(mark.size());
  }
  Ranges ranges;
  std::optional<bool> is_tensorrt;
  int number = 0;
  for (const auto piece : std::views::split(text, '\n')) {
    const std::string_view line = trim({piece.begin(), piece.end()});
    ++number;
    if (line.empty()) continue;
    const auto fail = [&](std::string_view wanted) {
      throw InputError(fmt::format("{}, line {}: expected {}", file.string(), number, wanted));
    };
    if (!is_tensorrt) {
      is_tensorrt = line.starts_with("TRT-");
      if (!*is_tensorrt && line != kHeader) fail("the header of a calibration cache");
      continue;
    }
    const size_t colon = line.rfind(':');
    const std::string_view value = colon == line.npos ? "" : trim(line.substr(colon + 1));
    const auto entry = *is_tensorrt ? parse_tensorrt_entry(value) : parse_entry(value);
    if (!entry) fail(*is_tensorrt ? "NAME: HEXADECIMAL_SCALE" : "NAME: LOW HIGH");
    ranges[std::string(line.substr(0, colon))] = *entry;
  }
  return ranges;
}

void write_ranges(const std::filesystem::path& file, const Ranges& ranges) {
  write_lines(file, kHeader, ranges, [](const Calibrated& entry) {
    std::vector<float> grid = {entry.range.low, entry.range.high};
    if (!entry.factors.empty()) {
      grid.insert(grid.end(), {entry.smoothed_range.low, entry.smoothed_range.high});
      grid.insert(grid.end(), entry.factors.begin(), entry.factors.end());
    }
    std::vector<float> statistics = {entry.noise};
    statistics.insert(statistics.end(), entry.channel_means.begin(), entry.channel_means.end());
    return fmt::format("{}{}{}", fmt::join(grid, " "), kBar, fmt::join(statistics, " "));
  });
}

void write_tensorrt_cache(const std::filesystem::path& file, const Ranges& ranges) {
  write_lines(file, kTensorRtHeader, ranges, [](const Calibrated& entry) {
    const float scale = Scheme{.symmetric = true}.grid(entry.range).scale;
    return fmt::format("{:08x}", std::bit_cast<uint32_t>(scale));
  });
}

}  // namespace ingot::quantization
