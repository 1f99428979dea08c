// The primitives that do arithmetic. Each works in a wide Lane, and narrows once at the end.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "ir/elements.h"
#include "ir/interpreter_parts.h"
#include "ir/scalar_math.h"

namespace ingot::ir::reference {
namespace {

/// `Lane` is double for float operands and int64_t for the others.
template <class Lane>
class Arithmetic {
 public:
  using Lanes = std::vector<Lane>;

  explicit Arithmetic(const Call& call)
      : call_(call),
        dtype_(call.operands[0].dtype()),
        x_(operand(0)),
        x_shape_(call.operands[0].shape()),
        result_(count_of(call.shape)) {}

  Tensor run() {
    const Node& node = call_.node;
    if (const auto* p = node.as<prim::Map>()) map(p->op);
    if (const auto* p = node.as<prim::Reduce>()) reduce(*p);
    if (const auto* p = node.as<prim::Scan>()) scan(combiner_of(p->op));
    if (const auto* p = node.as<prim::ArgSort>()) arg_sort(p->descending);
    if (const auto* p = node.as<prim::Scatter>()) scatter(*p);
    if (const auto* p = node.as<prim::Resample>()) resample(p->axis);
    if (const auto* p = node.as<prim::Conv>()) conv(*p);
    if (node.is<prim::MatMul>()) matmul();
    if constexpr (kIsReal) {
      return from_reals(node.dtype, call_.shape, result_);
    } else {
      return from_integers(node.dtype, call_.shape, result_);
    }
  }

 private:
  static constexpr bool kIsReal = std::is_same_v<Lane, double>;

  Lanes operand(int position) const {
    if constexpr (kIsReal) {
      return to_reals(call_.operands[position]);
    } else {
      return to_integers(call_.operands[position]);
    }
  }

  static Lane dot(Lane start, const Lane* a, const Lane* b, int64_t count) {
    using Sum = std::conditional_t<kIsReal, double, uint64_t>;  // Integers wrap.
    auto sum = static_cast<Sum>(start);
    for (int64_t i = 0; i < count; ++i) sum += static_cast<Sum>(a[i]) * static_cast<Sum>(b[i]);
    return static_cast<Lane>(sum);
  }

  static bool is_nan(Lane x) { return std::isnan(static_cast<double>(x)); }
  bool is_less(Lane a, Lane b) const { return apply(ScalarOp::Less, dtype_, a, b) != 0; }

  void map(ScalarOp op) {
    const Lanes y = arity(op) == 2 ? operand(1) : x_;
    for (size_t i = 0; i < x_.size(); ++i) result_[i] = apply(op, dtype_, x_[i], y[i]);
  }

  void reduce(const prim::Reduce& reduce) {
    const Extents strides = row_major_strides(x_shape_);
    Extents row_shape(x_shape_.size(), 1);
    for (int axis : reduce.axes) row_shape[axis] = x_shape_[axis];
    const std::vector<int64_t> row = offsets_of(row_shape, strides);
    const ScalarOp op = combiner_of(reduce.op);
    auto result = result_.begin();
    for (int64_t start : offsets_of(call_.shape, strides)) {
      Lane value = x_[start];
      size_t position = 0;
      for (size_t i = 1; i < row.size(); ++i) {
        const Lane next = apply(op, dtype_, value, x_[start + row[i]]);
        if (next != value && !is_nan(value)) position = i;
        value = next;
      }
      *result++ = gives_position(reduce.op) ? static_cast<Lane>(position) : value;
    }
  }

  void scan(ScalarOp op) {
    for (size_t i = 0; i < x_.size(); ++i) {
      result_[i] = i % x_shape_.back() == 0 ? x_[i] : apply(op, dtype_, result_[i - 1], x_[i]);
    }
  }

  void arg_sort(bool descending) {
    std::vector<int64_t> positions(x_shape_.back());
    for (size_t start = 0; start < x_.size(); start += positions.size()) {
      std::iota(positions.begin(), positions.end(), 0);
      std::ranges::stable_sort(positions, [&](int64_t i, int64_t j) {
        const Lane a = x_[start + (descending ? j : i)];
        const Lane b = x_[start + (descending ? i : j)];
        return is_less(a, b) || (is_nan(b) && !is_nan(a));
      });
      std::ranges::copy(positions, &result_[start]);
    }
  }

  void scatter(const prim::Scatter& scatter) {
    const std::vector<int64_t> indices = to_integers(call_.operands[1]);
    const Lanes updates = operand(2);
    const AroundAxis target(x_shape_, scatter.axis);
    const AroundAxis source(call_.operands[1].shape(), scatter.axis);
    result_ = x_;
    for (int64_t i = 0; i < std::ssize(indices); ++i) {
      Lane& element = result_[target.offset(source, i, indices[i])];
      element = scatter.combine ? apply(combiner_of(*scatter.combine), dtype_, element, updates[i])
                                : updates[i];
    }
  }

  void resample(int axis) {
    const std::vector<int64_t> indices = to_integers(call_.operands[1]);
    const Lanes weights = operand(2);
    const int64_t taps = call_.operands[1].shape()[1];
    const AroundAxis source(x_shape_, axis);
    const AroundAxis target(call_.shape, axis);
    for (int64_t i = 0; i < std::ssize(result_); ++i) {
      const int64_t first = i / target.inner % target.length * taps;
      for (int64_t tap = first; tap < first + taps; ++tap) {
        result_[i] += weights[tap] * x_[source.offset(target, i, indices[tap])];
      }
    }
  }

  void matmul() {
    const Lanes b = operand(1);
    const int64_t depth = x_shape_.back();
    const int64_t columns = call_.shape.back();
    const int64_t rows = std::ssize(x_) / depth;
    const int64_t rows_a_batch = rows / (std::ssize(b) / (columns * depth));
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        result_[row * columns + column] =
            dot(0, &x_[row * depth], &b[(row / rows_a_batch * columns + column) * depth], depth);
      }
    }
  }

  /// The pixel of x that meets a tap of the kernel in a pixel of the result, if any. All three
  /// count in row-major order.
  std::optional<int64_t> source_pixel(const prim::Conv& conv, int64_t pixel, int64_t tap) const {
    const Extents& kernel = call_.operands[1].shape();
    int64_t source = 0;
    int64_t stride = 1;
    for (size_t i = conv.strides.size(); i-- > 0;) {
      const int64_t target = pixel % call_.shape[i + 1];
      const int64_t shift = tap % kernel[i + 1] * conv.dilations[i] - conv.pads_before[i];
      if (conv.transposed && (target - shift) % conv.strides[i] != 0) return std::nullopt;
      const int64_t position =
          conv.transposed ? (target - shift) / conv.strides[i] : target * conv.strides[i] + shift;
      if (position < 0 || position >= x_shape_[i + 1]) return std::nullopt;
      source += position * stride;
      stride *= x_shape_[i + 1];
      pixel /= call_.shape[i + 1];
      tap /= kernel[i + 1];
    }
    return pixel * stride + source;
  }

  void conv(const prim::Conv& conv) {
    const Lanes w = operand(1);
    const int64_t channels = call_.shape.back();
    const int64_t depth = x_shape_.back() / conv.groups;
    const int64_t taps = std::ssize(w) / (channels * depth);
    for (int64_t pixel = 0; pixel < std::ssize(result_) / channels; ++pixel) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        const std::optional<int64_t> source = source_pixel(conv, pixel, tap);
        for (int64_t channel = 0; source && channel < channels; ++channel) {
          const int64_t group = channel / (channels / conv.groups);
          Lane& sum = result_[pixel * channels + channel];
          sum = dot(sum, &x_[(*source * conv.groups + group) * depth],
                    &w[(channel * taps + tap) * depth], depth);
        }
      }
    }
  }

  const Call& call_;
  DType dtype_;
  Lanes x_;
  const Extents& x_shape_;
  Lanes result_;
};

/// Turns scores into weights that sum to 1.
void softmax(std::vector<double>& scores, bool zero_if_masked) {
  constexpr double kMasked = -std::numeric_limits<double>::infinity();
  if (zero_if_masked && std::ranges::count(scores, kMasked) == std::ssize(scores)) {
    std::ranges::fill(scores, 0);
    return;
  }
  const double largest = std::ranges::max(scores);
  double total = 0;
  for (double& score : scores) total += score = std::exp(score - largest);
  for (double& score : scores) score /= total;
}

float intersection_over_union(const float* a, const float* b) {
  const float height = std::min(a[2], b[2]) - std::max(a[0], b[0]);
  const float width = std::min(a[3], b[3]) - std::max(a[1], b[1]);
  if (height <= 0 || width <= 0) return 0;
  const auto area = [](const float* box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  return height * width / (area(a) + area(b) - height * width);
}

}  // namespace

Tensor compute(const Call& call) {
  return is_float(call.operands[0].dtype()) ? Arithmetic<double>(call).run()
                                            : Arithmetic<int64_t>(call).run();
}

Tensor attention(const Call& call) {
  const prim::Attention& attributes = *call.node.as<prim::Attention>();
  const std::vector<double> q = to_reals(call.operands[0]);
  const std::vector<double> k = to_reals(call.operands[1]);
  const std::vector<double> v = to_reals(call.operands[2]);
  const float* bias = call.operands.size() > 3 ? call.operands[3].values<float>().data() : nullptr;
  const int64_t queries = call.shape[1];
  const int64_t heads = call.shape[2];
  const int64_t width = call.shape[3];
  const int64_t keys = call.operands[1].shape()[1];
  const int64_t depth = call.operands[1].shape()[3];

  std::vector<double> result(count_of(call.shape));
  std::vector<double> scores(keys);
  for (int64_t row = 0; row < std::ssize(result) / width; ++row) {
    const int64_t head = row % heads;
    const int64_t query = row / heads % queries;
    const int64_t batch = row / heads / queries;
    const auto key_row = [&](int64_t key) { return (batch * keys + key) * heads + head; };
    const double* own = &q[row * depth];
    for (int64_t key = 0; key < keys; ++key) {
      scores[key] =
          attributes.scale * std::inner_product(own, own + depth, &k[key_row(key) * depth], 0.0);
      if (bias) scores[key] += bias[((batch * heads + head) * queries + query) * keys + key];
      scores[key] = static_cast<float>(scores[key]);  // A huge mask swallows the score.
    }
    softmax(scores, attributes.zero_if_masked);
    for (int64_t key = 0; key < keys; ++key) {
      for (int64_t i = 0; i < width; ++i) {
        result[row * width + i] += scores[key] * v[key_row(key) * width + i];
      }
    }
  }
  for (double& y : result) {
    y *= attributes.result_scale;
    if (!is_float(attributes.result_type)) y = std::nearbyint(y) + attributes.result_zero;
  }
  return from_reals(attributes.result_type, call.shape, result);
}

Tensor suppress(const Call& call) {
  const float* boxes = call.operands[0].values<float>().data();
  const float threshold = call.operands[2].values<float>()[0];
  std::vector<int64_t> kept = to_integers(call.operands[1]);
  for (int64_t i = 0; i < std::ssize(kept); ++i) {
    for (int64_t j = i - i % call.shape[1]; j < i && kept[i]; ++j) {
      if (kept[j] && intersection_over_union(boxes + 4 * i, boxes + 4 * j) > threshold) kept[i] = 0;
    }
  }
  return from_integers(DType::Bool, call.shape, kept);
}

}  // namespace ingot::ir::reference
