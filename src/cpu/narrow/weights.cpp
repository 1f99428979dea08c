#include "cpu/narrow/weights.h"

#include <cstring>
#include <numeric>

#include "ir/elements.h"
#include "support/hash.h"

namespace ingot::cpu::narrow {
namespace {

using Allocate = std::function<std::shared_ptr<std::byte>(size_t)>;

/// Deals rows of `row_bytes` out to the lanes of one panel, and fills it up with zeros.
template <size_t kLaneBytes>
void deal_rows(const std::byte* rows, int64_t row_bytes, int64_t count, int64_t width,
               int64_t steps, std::byte* panel) {
  constexpr int64_t kStepsInCache = 64;
  const int64_t whole = row_bytes / static_cast<int64_t>(kLaneBytes);
  const int64_t first_partial = count < width ? 0 : whole;
  std::memset(panel + first_partial * width * kLaneBytes, 0,
              (steps - first_partial) * width * kLaneBytes);
  for (int64_t first = 0; first < whole; first += kStepsInCache) {
    const int64_t end = std::min(whole, first + kStepsInCache);
    for (int64_t column = 0; column < count; ++column) {
      for (int64_t step = first; step < end; ++step) {
        std::memcpy(panel + (step * width + column) * kLaneBytes,
                    rows + column * row_bytes + step * kLaneBytes, kLaneBytes);
      }
    }
  }
  for (int64_t column = 0; column < count && row_bytes % kLaneBytes != 0; ++column) {
    std::memcpy(panel + (whole * width + column) * kLaneBytes,
                rows + column * row_bytes + whole * kLaneBytes, row_bytes % kLaneBytes);
  }
}

void pack_panels(const Weights& weights, const std::byte* rows, int64_t depth, int64_t columns,
                 std::byte* panels) {
  const Multiplier& multiplier = *weights.multiplier;
  const int64_t row_bytes = depth * multiplier.weight_bytes();
  const auto deal =
      multiplier.terms() * multiplier.weight_bytes() == 2 ? deal_rows<2> : deal_rows<4>;
  for (int64_t column = 0; column < columns; column += multiplier.panel_width) {
    const int64_t count = std::min(multiplier.panel_width, columns - column);
    deal(rows + column * row_bytes, row_bytes, count, weights.padded(count), weights.steps,
         panels + column * weights.column_bytes());
  }
}

int64_t sum_of(const int8_t* weights, int64_t count) {
  constexpr int64_t kRun = 128;  // A fixed length lets the compiler use vectors.
  int64_t sum = 0;
  for (; count >= kRun; count -= kRun, weights += kRun) {
    int16_t part = 0;
    for (int64_t i = 0; i < kRun; ++i) part = static_cast<int16_t>(part + weights[i]);
    sum += part;
  }
  return std::accumulate(weights, weights + count, sum);
}

int64_t steps_for(const Multiplier& multiplier, int64_t depth) {
  return round_up(divide_up(depth, multiplier.terms()), multiplier.step_unit);
}

void pack_direct(const Binding& binding, const ConvShape& shape, const Tensor& values,
                 const Allocate& allocate, Weights& weights) {
  const int64_t depth = shape.taps() * shape.channels;
  const int64_t padded = weights.padded(shape.filters);
  const int64_t blocks = divide_up(shape.filters, kBlockColumns);
  weights.steps = steps_for(*weights.multiplier, depth);
  weights.starts.resize(shape.groups * padded);
  weights.sums.resize(shape.groups * padded);
  const std::shared_ptr<std::byte> data = allocate(shape.groups * padded * weights.column_bytes());
  const int threads = binding.threads_for(static_cast<double>(values.size()) / 4);
  parallel_for(shape.groups * blocks, threads, [&](int64_t task) {
    const int64_t column = task % blocks * kBlockColumns;
    const int64_t columns = std::min(kBlockColumns, shape.filters - column);
    const int64_t place = task / blocks * padded + column;
    const std::byte* rows =
        static_cast<const std::byte*>(values.data()) +
        (task / blocks * shape.filters + column) * depth * size_of(values.dtype());
    pack_panels(weights, rows, depth, columns, data.get() + place * weights.column_bytes());
    for (int64_t c = 0; c < columns && values.dtype() == DType::I8; ++c) {
      const int64_t sum = sum_of(reinterpret_cast<const int8_t*>(rows) + c * depth, depth);
      weights.sums[place + c] = static_cast<int32_t>(sum);
      weights.starts[place + c] =
          static_cast<int32_t>(binding.group.operand_type == DType::I8 ? -128 * sum : 0);
    }
  });
  weights.data = data;
  weights.are_small =
      weights.multiplier->prepare &&
      std::ranges::all_of(values.values<int8_t>(), [](int8_t x) { return std::abs(x) <= 64; });
}

/// One filter's points, each `stride` after the last.
void transform_filter(const IntegerWinograd& scheme, const int8_t* taps, int64_t channels,
                      int16_t* points, int64_t stride) {
  for (int64_t c = 0; c < channels; ++c) {
    const auto tap = [&](int y, int x) { return int{taps[(3 * y + x) * channels + c]}; };
    for (int64_t i = 0; i < scheme.points; ++i) {
      const auto [top, middle, bottom] = scheme.filter[i];
      std::array<int, 3> line;
      for (int x = 0; x < 3; ++x)
        line[x] = top * tap(0, x) + middle * tap(1, x) + bottom * tap(2, x);
      for (int64_t j = 0; j < scheme.points; ++j) {
        const auto [left, centre, right] = scheme.filter[j];
        points[(i * scheme.points + j) * stride + c] =
            static_cast<int16_t>(left * line[0] + centre * line[1] + right * line[2]);
      }
    }
  }
}

void pack_winograd(const Binding& binding, const ConvShape& shape, const Tensor& values,
                   const Allocate& allocate, Weights& weights) {
  const IntegerWinograd& scheme = *weights.winograd;
  const int64_t points = scheme.points * scheme.points;
  const int64_t width = weights.multiplier->panel_width;
  weights.steps = steps_for(*weights.multiplier, shape.channels);
  weights.starts.resize(kBlockColumns);
  const int64_t column_bytes = weights.column_bytes();
  const std::shared_ptr<std::byte> data =
      allocate(points * weights.padded(shape.filters) * column_bytes);
  parallel_for(divide_up(shape.filters, width), binding.threads, [&](int64_t panel) {
    const int64_t column = panel * width;
    const int64_t columns = std::min(width, shape.filters - column);
    // An odd number of cache lines keeps the points out of one another's cache sets.
    const int64_t stride = (divide_up(columns * shape.channels, 32) | 1) * 32;
    std::vector<int16_t> rows(points * stride);
    for (int64_t c = 0; c < columns; ++c) {
      transform_filter(scheme, &values.values<int8_t>()[(column + c) * 9 * shape.channels],
                       shape.channels, &rows[c * shape.channels], stride);
    }
    const int64_t block = column / kBlockColumns * kBlockColumns;
    const int64_t block_columns = weights.padded(std::min(kBlockColumns, shape.filters - block));
    for (int64_t point = 0; point < points; ++point) {
      const int64_t place = block * points + point * block_columns + column - block;
      pack_panels(weights, reinterpret_cast<const std::byte*>(&rows[point * stride]),
                  shape.channels, columns, data.get() + place * column_bytes);
    }
  });
  weights.data = data;
}

void pack_depthwise(const ConvShape& shape, const Tensor& values, const Allocate& allocate,
                    Weights& weights) {
  const int64_t padded = weights.padded(shape.groups);
  const std::vector<double> taps = ir::to_reals(values);
  const std::shared_ptr<std::byte> data = allocate(shape.taps() * padded * sizeof(float));
  auto* floats = reinterpret_cast<float*>(data.get());
  for (int64_t tap = 0; tap < shape.taps(); ++tap) {
    for (int64_t c = 0; c < padded; ++c) {
      *floats++ = c < shape.groups ? static_cast<float>(taps[c * shape.taps() + tap]) : 0;
    }
  }
  weights.data = data;
}

/// The largest magnitude that any filter's sum can have, for levels of either type.
int64_t largest_sum(const Tensor& values, int64_t filters) {
  const int64_t depth = values.size() / filters;
  int64_t largest = 0;
  for (int64_t filter = 0; filter < filters; ++filter) {
    int64_t total = 0;
    int64_t magnitude = 0;
    for (const int8_t weight : values.values<int8_t>().subspan(filter * depth, depth)) {
      total += weight;
      magnitude += std::abs(weight);
    }
    largest = std::max(largest, 128 * (magnitude + std::abs(total)));
  }
  return largest;
}

/// About the cycles that a 3x3 convolution takes on one core, directly if there is no scheme.
double cycles_with(const ConvShape& shape, const Multiplier& multiplier,
                   const IntegerWinograd* scheme) {
  constexpr double kBytesPerCycle = 6;
  const auto matrix = static_cast<double>(shape.channels * shape.filters);
  if (scheme == nullptr) {
    return static_cast<double>(9 * shape.pixels()) * matrix / multiplier.products_per_cycle;
  }
  const auto each = static_cast<double>(scheme->points * scheme->points);
  const double points = each * static_cast<double>(shape.batch * winograd_tiles(shape.y, *scheme) *
                                                   winograd_tiles(shape.x, *scheme));
  const double streaming = 2 * each * matrix / kBytesPerCycle;
  // The last term has larger weights earn the memory that they take.
  return std::max(points * matrix / multiplier.products_per_cycle, streaming) +
         points * static_cast<double>(shape.channels + 2 * shape.filters) /
             static_cast<double>(multiplier.lanes) +
         streaming / 2;
}

/// The schemes that beat the direct method, the fastest first. They multiply words, which VNNI and
/// AMX leave far behind.
std::vector<const IntegerWinograd*> faster_schemes(const ConvShape& shape,
                                                   const Multiplier& multiplier) {
  const auto suits = [](const ConvShape::Axis& axis) {
    return axis.kernel == 3 && axis.stride == 1;
  };
  const Multiplier& words = *multipliers(DType::I16)[0];
  if (multiplier.kind == Multiplier::Kind::BF16ByBF16 ||
      multiplier.products_per_cycle > 2 * words.products_per_cycle ||
      shape.input.shape.size() != 4 || shape.groups != 1 || shape.channels < kWinogradChannels ||
      !suits(shape.y) || !suits(shape.x)) {
    return {};
  }
  const auto cycles = [&](const IntegerWinograd* one) {
    return cycles_with(shape, one ? words : multiplier, one);
  };
  std::vector<const IntegerWinograd*> schemes;
  for (const IntegerWinograd& scheme : winograd_schemes()) {
    if (cycles(&scheme) < cycles(nullptr)) schemes.push_back(&scheme);
  }
  std::ranges::sort(schemes, {}, cycles);
  return schemes;
}

const Multiplier* choose_multiplier(const ConvShape& shape, DType dtype) {
  constexpr int64_t kFewestTerms = 64;
  constexpr int64_t kColours = 4;
  // Preparing rows counts on small levels, which pictures do not have, and on some work to save.
  const bool may_prepare =
      shape.channels > kColours && shape.taps() * shape.channels >= kFewestTerms;
  const std::vector<const Multiplier*> all = multipliers(is_float(dtype) ? dtype : DType::U8);
  return *std::ranges::find_if(all,
                               [&](const Multiplier* one) { return may_prepare || !one->prepare; });
}

}  // namespace

int64_t winograd_tiles(const ConvShape::Axis& axis, const IntegerWinograd& scheme) {
  return divide_up(axis.output, scheme.outputs * axis.dilation) * axis.dilation;
}

Packing choose_packing(const Binding& binding) {
  const ConvShape shape = shape_of(binding);
  const DType dtype = binding.group.operand_type;
  const bool is_depthwise = shape.groups > 1 && shape.filters == 1;
  const Multiplier* multiplier = choose_multiplier(shape, dtype);
  const std::vector<const IntegerWinograd*> schemes = faster_schemes(shape, *multiplier);
  const std::array<uintptr_t, 4> layout = {
      static_cast<uintptr_t>(dtype), static_cast<uintptr_t>(shape.groups),
      reinterpret_cast<uintptr_t>(multiplier),
      reinterpret_cast<uintptr_t>(schemes.empty() ? nullptr : schemes[0])};

  const auto pack = [=, &binding](const Tensor& values, const Allocate& allocate) {
    auto weights = std::make_shared<Weights>();
    const int64_t largest = schemes.empty() ? 0 : largest_sum(values, shape.filters);
    const auto exact = std::ranges::find_if(
        schemes, [&](const IntegerWinograd* scheme) { return largest <= scheme->largest_sum; });
    if (is_depthwise) {
      pack_depthwise(shape, values, allocate, *weights);
    } else if (exact != schemes.end()) {
      *weights = {multipliers(DType::I16)[0], *exact};
      pack_winograd(binding, shape, values, allocate, *weights);
    } else {
      weights->multiplier = multiplier;
      pack_direct(binding, shape, values, allocate, *weights);
    }
    return weights;
  };
  return {hash_bytes(layout.data(), sizeof layout,
                     operands_of(binding.group)[1]->constant->fingerprint),
          pack};
}

}  // namespace ingot::cpu::narrow
