#pragma once

#include <ingot/tensor.h>

#include <array>
#include <cstdint>
#include <limits>
#include <span>

#include "cpu/simd/lookahead.h"
#include "ir/scalar_op.h"

/// The inner loops, compiled for several instruction sets. Strides count elements unless noted, and
/// no output overlaps an input.
namespace ingot::cpu::simd {

/// Where the rows of a tile lie.
struct View {
  void* data = nullptr;
  int64_t row_bytes = 0;
  void* const* row_table = nullptr;  // If set, it stands for the two above.
  bool splat = false;                // Each row is one element, repeated.

  template <class T>
  T* row(int64_t r) const {
    return static_cast<T*>(row_table ? row_table[r] : static_cast<char*>(data) + r * row_bytes);
  }
};

/// Returns whether a conversion to F16 made a finite value infinite, or an index was out of range.
using MapFunction = bool (*)(const View* operands, const View& result, int64_t rows,
                             int64_t columns);

/// F32 operations that stand for several scalar ones.
enum class Fused : uint8_t {
  MulAdd,     // a * b + c
  Clamp,      // min(max(a, b), c), where b and c are splats and not NaN
  Silu,       // a * sigmoid(a)
  HardSwish,  // a * clamp(a * b + c, 0, 1), where b and c are splats
  Leaky,      // a < 0 ? a * b : a, where a is no splat
  SubMul,     // (a - b) * c, where b and c are splats
  SubSub,     // a - b - c, likewise
  SubExp,     // exp(a - b), where b is a splat. It prefetches c.
  Blend2,     // a * b + c * d, where b and d are splats
  Blend4,     // Likewise, of four products.
};

/// Null where there is no vector form. `from` is the last operand's type.
MapFunction find_map(ir::ScalarOp op, DType from, DType to);
MapFunction find_map(Fused op);
/// (a - b) * c + d, where a is U8, I8 or I32 and no splat. Null for other types.
MapFunction find_dequantize(DType from);
/// The low byte of clamp(round(a * b) + c, d, e), where a is no splat, and d and e are. It may
/// divide instead of multiplying.
MapFunction find_quantize(bool divides);

/// Combines the first operand into running results.
using FoldFunction = void (*)(const View* operands, float* results, int64_t rows, int64_t columns);

/// Adds up each row's exp(a - b), where b is a splat. It prefetches c.
FoldFunction find_sum_of_exps();

/// The softmax of each row of a, or its logarithm. Rows have at least a vector.
MapFunction find_softmax(bool logarithm);

/// Which elements of a tile meet in one result.
enum class Fold : uint8_t { EachRow, EachColumn, EachElement };

/// One element of a window, which is padding outside the columns [begin, end).
struct Tap {
  int64_t offset;
  int32_t begin;
  int32_t end;
};

/// The window of row r and column c starts at `offset + r * row_stride + c * step`.
struct Windows {
  const void* input = nullptr;
  int64_t size = 0;  // Of all that may be read.
  int64_t offset = 0;
  int64_t row_stride = 0;
  int64_t rows = 0;
  int64_t column = 0;
  int64_t columns = 0;  // At least a vector.
  int64_t result_stride = 0;
  std::span<const Tap> taps;
};

using WindowFunction = void (*)(const Windows& windows, float* results);

/// The offset of a column that takes the fill.
constexpr int64_t kMasked = std::numeric_limits<int64_t>::min();

/// How to fetch scattered columns by shuffling vectors of neighbouring elements.
struct Shuffles {
  int64_t* starts;  // Room for one for every four columns, and one more.
  void* lanes;      // Room for an element for each column, and a vector more.
  int64_t vectors;  // How many each result draws on. 0 if the columns lie too far apart.
  bool has_fill;
};

/// For any type of one size.
struct Shuffler {
  void (*plan)(const int64_t* offsets, int64_t columns, Shuffles& shuffles);
  /// Rows that are null give `fill`.
  void (*run)(const Shuffles& shuffles, const View& from, const View& to, int64_t rows,
              int64_t columns, const void* fill);
};

struct Elementwise {
  /// Null where there is no vector form.
  FoldFunction (*fold)(ir::ReduceOp op, Fold how);
  /// Likewise. A centred sum takes each row's centre from a second operand.
  FoldFunction (*sum_squares)(Fold how, bool centred);
  /// Likewise.
  WindowFunction (*fold_windows)(ir::ReduceOp op, DType dtype, int64_t step);
  /// The first position of a NaN, or else of the largest or smallest element.
  int64_t (*find_best)(bool largest, const float* x, int64_t count);
  /// Wherever an element of `x` beats the best so far, replaces that and notes `position`. The best
  /// are dense, with room for a vector beyond them.
  void (*keep_best)(bool largest, const float* x, int64_t count, int64_t position, float* best,
                    int64_t* positions);
  /// A position before which no element is NaN, or larger (else smaller) than `limit`.
  int64_t (*skip_beaten)(bool largest, const float* x, int64_t count, float limit);
  /// Lists the positions of the first `most` flags that have this value, and gives their count.
  int64_t (*find_flags)(bool value, const uint8_t* flags, int64_t count, int64_t* positions,
                        int64_t most);
  /// Whether a box's IoU with any other exceeds the threshold. The others are five rows of whole
  /// vectors: the four sides, and the area.
  bool (*overlaps_any)(const float* box, const float* others, int64_t stride, int64_t count,
                       float threshold);
  /// to[c][r] = from[r][c], for any type of four bytes.
  void (*transpose)(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                    int64_t rows, int64_t columns);
  void (*transpose_bytes)(const uint8_t* from, int64_t from_stride, uint8_t* to, int64_t to_stride,
                          int64_t rows, int64_t columns);
  void (*copy)(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
               int64_t columns);
  /// Takes every `step`th element of four bytes from column `first` on, where `step` is 1 or 2.
  /// Rows that are null give `fill`.
  void (*pick)(const View& from, int64_t first, int64_t step, const View& to, int64_t to_first,
               int64_t rows, int64_t columns, float fill);
  Shuffler shuffle_bytes;
  Shuffler shuffle_words;
  /// One block of an online softmax: turns scores into weights relative to each row's running
  /// maximum, adds them to the row's sum, and gives the factor for what earlier blocks produced.
  void (*softmax)(float* scores, int64_t stride, int64_t rows, int64_t columns, float* maxima,
                  float* sums, float* factors);
};

const Elementwise& elementwise();

struct Bounds {
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
};

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t stride = 0;
};

/// What goes with paired weights, from a product's first term and column on. See cpu/pairing.h.
struct Pairing {
  const float* term_scales = nullptr;
  const float* column_scales = nullptr;
  const float* column_sums = nullptr;  // Of the products of the pairs among these terms.
  float* scratch = nullptr;            // `paired_stride(depth)` floats for each row.
};

/// An odd number of cache lines, with room for two more floats.
constexpr int64_t paired_stride(int64_t depth) { return ((depth + 31) / 16 | 1) * 16; }

/// c = clamp(a * b + addends). An addend may be absent, have stride 0, or be c itself.
struct Product {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrix<const float> a;
  /// Panels of `panel_width` columns, each [panel_depth][width]. The last is only as wide as the
  /// vectors that it needs. The product uses the rows of each from `panel_row` on.
  const float* b = nullptr;
  int64_t panel_depth = 0;
  int64_t panel_row = 0;
  const float* next_b = nullptr;  // The panel that the caller will want next, to prefetch.
  Matrix<float> c;
  std::array<Matrix<const float>, 2> addends;
  const Bounds* bounds = nullptr;
  Lookahead* lookahead = nullptr;  // Advances once for each patch of a panel.
  /// A row of `a` may come in several pieces, each of `depth` elements.
  int64_t segments = 1;
  int64_t segment_stride = 0;
  Pairing pairing;  // Only for `Pairs::multiply`.
};

/// Where finished pixels go: results[p][c] = clamp(value + bias[c] + residuals[p][c]).
struct Pixels {
  float* const* results = nullptr;
  const float* const* residuals = nullptr;  // May be null.
  const float* bias = nullptr;
  Bounds bounds;
};

/// Rows that the micro-kernel multiplies at once.
constexpr int kProductRows = 6;
/// So few rows do not pay for packing the other operand.
constexpr int kUnpackedRows = 3;
/// Pixels that a depthwise kernel makes at once.
constexpr int kDepthwisePixels = 7;

/// `inputs` has, for each of the filter's `rows`, the (kDepthwisePixels - 1) * stride + width
/// pixels that it slides over. `weights` is [rows][width][weight_stride]. Advances the lookahead
/// once for each vector of channels.
using DepthwiseFunction = void (*)(const float* const* inputs, int64_t rows, const float* weights,
                                   int64_t weight_stride, int64_t channels, const Pixels& out,
                                   Lookahead& lookahead);

/// One of Winograd's ways to make a square tile of a 3x3 convolution. Point p lies at `p * stride`.
struct WinogradScheme {
  int64_t stride;
  // Along each axis:
  int64_t outputs;
  int64_t points;   // As many as the inputs.
  int64_t weights;  // Points beyond the last weight share it.
  void (*filter)(const float* taps, int64_t tap_stride, float* points, int64_t stride,
                 int64_t channels);
  /// Gives about the largest biased exponent among the pixels, which is 255 for infinity and NaN.
  int (*input)(const float* const* pixels, float* points, int64_t stride, int64_t channels);
  void (*output)(const float* points, int64_t stride, int64_t channels, const Pixels& out);
};

/// The depthwise and Winograd functions need at least `lanes` channels.
struct Contractions {
  const char* instruction_set;
  int64_t lanes;
  int64_t panel_width;
  void (*multiply)(const Product& product);
  /// Whether a product has so few columns that it is made of dot products.
  bool (*is_narrow)(const Product& product);
  /// For such a product, or at most kUnpackedRows rows. Takes `b` as it lies, with one of the two
  /// strides 1.
  void (*multiply_unpacked)(const Product& product, int64_t column_stride, int64_t depth_stride);
  /// Null for sizes without a kernel. Width 1 with stride 1 always has one.
  DepthwiseFunction (*depthwise)(int64_t width, int64_t stride);
  /// results[c] = sum over t of input[taps[t] + c] * weights[t], for whole vectors.
  void (*weigh_line)(const float* input, std::span<const int64_t> taps, const float* weights,
                     float* results, int64_t columns);
  std::array<WinogradScheme, 3> winograd;
};

const Contractions& contractions();

/// Rows that the paired micro-kernel multiplies at once.
constexpr int kPairedRows = 4;

/// The loops behind cpu/pairing.h. Scales and sums have room for whole vectors.
struct Pairs {
  /// Returns whether a matrix in panels suits pairing.
  bool (*find_scales)(const float* panels, int64_t columns, int64_t depth, int64_t block,
                      float* term_scales, float* column_scales);
  /// Divides it by its scales, and gives a row of sums for every `block` terms.
  void (*balance)(float* panels, int64_t columns, int64_t depth, const float* term_scales,
                  const float* column_scales, int64_t block, float* column_sums);
  void (*multiply)(const Product& product);
};

const Pairs& pairs();

}  // namespace ingot::cpu::simd
