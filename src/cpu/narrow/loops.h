#pragma once

#include <ingot/tensor.h>

#include <array>
#include <cstddef>
#include <span>

/// The inner loops around the products: what prepares their operands, and finishes their sums.
namespace ingot::cpu::narrow {

/// No loop reads or writes further than this beyond what it was asked for, in bytes.
constexpr int64_t kOverrun = 64;

/// Runs of elements to convert. Strides count bytes.
struct Runs {
  const std::byte* from;
  int64_t from_stride;
  std::byte* to;
  int64_t to_stride;
  int64_t count;
  int64_t length;
  const std::byte* end;  // Nothing is read from here on.
};

using ConvertFunction = void (*)(const Runs& runs);

/// From U8 or I8 to U8, I16 or F32, and from BF16 to BF16 or F32. I8 gains 128 unless it becomes
/// F32.
ConvertFunction find_conversion(DType from, DType to);

/// Rows are finished, and a depthwise convolution's pixels are made, so many at a time. Tables and
/// sums need room for that many beyond their last row.
constexpr int64_t kStripRows = 8;

/// sums[p][c] = sum over t of input[pixels[p] + taps[t] + c] * weights[t][c], for whole vectors.
struct Stencil {
  const float* input;
  std::span<const int32_t> pixels;
  std::span<const int32_t> taps;
  const float* weights;
  int64_t weights_stride;
  int64_t channels;
  int32_t* sums;
  int64_t sums_stride;
  bool is_integer;  // Otherwise the sums are the bits of F32.
};

void apply_stencil(const Stencil& stencil);

/// to[r / 2][c] takes from[r][c] and from[r + 1][c], or 0 for a row that is missing.
struct RowPairs {
  const uint16_t* from;
  int64_t from_stride;
  int64_t rows;
  int64_t columns;
  uint32_t* to;
  int64_t to_stride;
};

void pair_rows(const RowPairs& pairs);

/// weights = exp(scores * scale + bias - each row's maximum), in BF16, with each row's total.
/// Scores and weights need room for two vectors beyond the padded keys, whose weights are 0.
struct Scores {
  float* scores;
  int64_t stride;
  int64_t rows;
  int64_t keys;
  float scale;
  const float* bias;  // May be null.
  int64_t bias_stride;
  uint16_t* weights;
  int64_t weights_stride;
  int64_t padded_keys;
  float* totals;
};

void weigh_scores(const Scores& scores);

/// A function of one byte.
struct ByteTable {
  std::array<uint8_t, 256> values;
  /// Within each half, every row of 16 is XORed with the one before, so that shuffles can sum them.
  std::array<uint8_t, 256> differences;
};

/// One step of an epilogue. It works on floats x and on unsigned levels q, of which a signed one
/// has gained 128.
struct Stage {
  enum class Kind : uint8_t {
    MulAdd,      // x = x * operand + second, each a row of floats.
    Add,         // x += (operand - a) * b
    Clamp,       // x = min(max(x, a), b)
    Snap,        // x = round(min(max(x, a), b))
    Silu,        // x *= sigmoid(x)
    RoughSilu,   // Likewise, within 5e-4, for results in BF16.
    HardSwish,   // x *= clamp(x * a + b, 0, 1)
    Gelu,        // x = gelu(x)
    Quantize,    // q = saturate(round(x) + a)
    LookUp,      // q = table[q]
    Dequantize,  // x = q - a
    Store,       // operand = x, or q if it has 8 bits.
    Keep,        // The sums become x.
  };

  Kind kind;
  DType dtype = DType::F32;  // Of the operand.
  float a = 0;
  float b = 1;
  /// Positions among the places. MulAdd takes `a` for a missing operand, and `b` for the second.
  int operand = -1;
  int second = -1;
  const ByteTable* table = nullptr;

  // Set by `link_stages`.
  using Code = std::array<void (*)(), 3>;
  Code code = {};
  bool is_last = false;
};

/// Element [r][c] of an operand is `data[rows[r] + c]`. Rows of MulAdd have no table.
struct Place {
  void* data;
  const int64_t* rows;
};

/// A block of sums, and its first row and column in the places.
struct Sums {
  const Place* places;
  int32_t* data;
  int64_t stride;
  bool are_integers;
  int64_t row;
  int64_t rows;
  int64_t column;
  int64_t columns;
};

using StagesFunction = void (*)(const Stage* stages, const Sums& sums);

/// Makes some stages ready to run, and gives the function that runs them.
StagesFunction link_stages(std::span<Stage> stages);

/// One of Winograd's ways to make a square tile of a 3x3 convolution, in exact integers: the points
/// fit 16 bits, and the sums may wrap on the way. Point p lies at `p * stride` elements.
struct IntegerWinograd {
  int64_t outputs;  // Along each axis, as are the points.
  int64_t points;
  int64_t largest_sum;
  /// Each point along an axis, as a combination of the three taps.
  std::array<std::array<int, 3>, 6> filter;
  /// Needs at least `kWinogradChannels`.
  void (*input)(const uint8_t* const* pixels, bool is_signed, int16_t* points, int64_t stride,
                int64_t channels);
  /// For whole vectors.
  void (*output)(const int32_t* points, int64_t stride, int32_t* const* pixels, int64_t channels);
};

constexpr int64_t kWinogradChannels = 32;

/// The largest tiles first.
std::span<const IntegerWinograd> winograd_schemes();

}  // namespace ingot::cpu::narrow
