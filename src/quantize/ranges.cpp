#include "quantize/ranges.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <ranges>

#include "runtime/files.h"
#include "runtime/weights.h"
#include "support/mapped_file.h"

namespace ingot::quantization {
namespace {

constexpr std::string_view kHeader = "INGOT-RANGES-1";
constexpr std::string_view kTensorRtHeader = "TRT-8601-EntropyCalibration2";
constexpr float kTensorRtLevels = 127;
constexpr float kLeastReach = 0x1p-60F;
constexpr float kLargest = 0x1p100F;

template <class T, class... Base>
bool parse(std::string_view text, T& value, Base... base) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base...);
  return error == std::errc() && end == text.end();
}

std::optional<Range> parse_range(std::string_view text, bool is_tensorrt) {
  Range range;
  if (is_tensorrt) {
    uint32_t bits = 0;
    if (!parse(text, bits, 16)) return std::nullopt;
    range.high = std::bit_cast<float>(bits) * kTensorRtLevels;
    range.low = -range.high;
  } else if (const size_t space = text.find(' '); space == text.npos ||
                                                  !parse(text.substr(0, space), range.low) ||
                                                  !parse(text.substr(space + 1), range.high)) {
    return std::nullopt;
  }
  const bool is_valid = range.low <= 0 && range.high >= 0 && std::isfinite(range.high - range.low);
  return is_valid ? std::optional(range) : std::nullopt;
}

std::string_view trim(std::string_view text) {
  const size_t start = text.find_first_not_of(" \t\r");
  return start == text.npos ? "" : text.substr(start, text.find_last_not_of(" \t\r") + 1 - start);
}

template <class Format>
void write_lines(const std::filesystem::path& file, std::string_view header, const Ranges& ranges,
                 Format format) {
  std::string text = fmt::format("{}\n", header);
  for (const auto& [name, range] : ranges) {
    if (name.find('\n') != name.npos) {
      throw ModelError(fmt::format("{} cannot hold the tensor name {:?}", file.string(), name));
    }
    text += fmt::format("{}: {}\n", name, format(range));
  }
  runtime::write_file(file, text);
}

}  // namespace

Grid Scheme::grid(Range range) const {
  const float span = symmetric ? std::max(-range.low, range.high) : range.high - range.low;
  Grid grid{span > kLeastReach ? span / static_cast<float>(highest()) : 1};
  if (power_of_two) grid.scale = runtime::round_up_to_power_of_two(grid.scale);
  if (!symmetric) grid.zero_point = static_cast<int>(std::lround(-range.low / grid.scale));
  return grid;
}

void Histogram::add(std::span<const float> values) {
  Range seen = seen_;
  for (const float value : values) {
    const float usable = std::abs(value) < kLargest ? value : 0;
    seen = {std::min(seen.low, usable), std::max(seen.high, usable)};
  }
  seen_ = seen;
  const float largest = std::max({-seen.low, seen.high, kLeastReach});
  if (reach_ == 0) reach_ = runtime::round_up_to_power_of_two(largest);
  for (; reach_ <= largest; reach_ *= 2) {
    std::vector<double> merged(kBins);
    for (int bin = 0; bin < kBins; ++bin) merged[kBins / 4 + bin / 2] += counts_[bin];
    counts_ = std::move(merged);
  }
  const float reach = reach_;
  const float bins_per_unit = kBins / (2 * reach);
  for (const float value : values) {
    // Every grid holds zero exactly, so zeros tell nothing.
    if (value == 0 || !(std::abs(value) < reach)) continue;
    ++counts_[std::min(static_cast<int>((value + reach) * bins_per_unit), kBins - 1)];
  }
}

double Histogram::squared_error(const Scheme& scheme, Range range) const {
  const Grid grid = scheme.grid(range);
  const double low = static_cast<double>(scheme.lowest() - grid.zero_point) * grid.scale;
  const double high = static_cast<double>(scheme.highest() - grid.zero_point) * grid.scale;
  const double rounding = static_cast<double>(grid.scale) * grid.scale / 12;
  double error = 0;
  for (int bin = 0; bin < kBins; ++bin) {
    const double value = (2 * (bin + 0.5) / kBins - 1) * reach_;
    const double clipped = value - std::clamp(value, low, high);
    error += counts_[bin] * (rounding + clipped * clipped);
  }
  return error;
}

Range Histogram::best_range(const Scheme& scheme) const {
  constexpr int kSteps = 32;
  constexpr float kStep = 0.93F;
  if (scheme.bits > 8) return seen_;
  Range best = seen_;
  double least = squared_error(scheme, best);
  const auto try_shrinking = [&](float low_step, float high_step) {
    Range range = best;
    for (int step = 0; step < kSteps; ++step) {
      range = {range.low * low_step, range.high * high_step};
      const double error = squared_error(scheme, range);
      if (error < least) std::tie(best, least) = std::pair(range, error);
    }
  };
  if (scheme.symmetric) {
    try_shrinking(kStep, kStep);
  } else {
    try_shrinking(1, kStep);
    try_shrinking(kStep, 1);
  }
  return best;
}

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
    const auto range =
        colon == line.npos ? std::nullopt : parse_range(trim(line.substr(colon + 1)), *is_tensorrt);
    if (!range) fail(*is_tensorrt ? "NAME: HEXADECIMAL_SCALE" : "NAME: LOW HIGH");
    ranges[std::string(line.substr(0, colon))] = *range;
  }
  return ranges;
}

void write_ranges(const std::filesystem::path& file, const Ranges& ranges) {
  write_lines(file, kHeader, ranges,
              [](Range range) { return fmt::format("{} {}", range.low, range.high); });
}

void write_tensorrt_cache(const std::filesystem::path& file, const Ranges& ranges) {
  write_lines(file, kTensorRtHeader, ranges, [](Range range) {
    return fmt::format("{:08x}", std::bit_cast<uint32_t>(Scheme{8, true}.grid(range).scale));
  });
}

}  // namespace ingot::quantization
