#include <cmath>
#include <numbers>

#include "onnx/ops/convert.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

struct Complex {
  Value real;
  Value imaginary;  // Null if it is zero.

  template <class F>
  Complex each(F change) const {
    return {change(real), imaginary ? change(imaginary) : nullptr};
  }
};

/// The product of complex numbers, given that of their parts. Only `a` may be real.
Complex times(const Complex& a, const Complex& b, Value (*product)(const Value&, const Value&)) {
  if (!a.imaginary) return b.each([&](const Value& part) { return product(a.real, part); });
  return {product(a.real, b.real) - product(a.imaginary, b.imaginary),
          product(a.real, b.imaginary) + product(a.imaginary, b.real)};
}

/// The matrix of exp(direction * 2 pi i * row * column / period).
Complex roots_of_unity(const Dim& rows, const Dim& columns, const Dim& period, double direction,
                       DType dtype) {
  const Value steps = modulo(positions(rows, 0, 2) * positions(columns, 1, 2), number(period));
  const Value angle = cast(steps, DType::F64) / number(period, DType::F64) * (direction * kTurn);
  // The highest term of a real signal is exactly real. Noise there would flip its phase by 2 pi.
  const Value sine =
      select(equal(steps * 2, number(period)), like(0, angle), unary(ScalarOp::Sin, angle));
  return {cast(unary(ScalarOp::Cos, angle), dtype), cast(sine, dtype)};
}

/// The first `count` terms of the unscaled transform along the last axis, as matrix products. A
/// long one is split into two of about the square root of its length.
Complex transform(const Complex& x, const Dim& count, double direction) {
  constexpr int64_t kLongestDirect = 1024;
  const int last = x.real->rank() - 1;
  const Dim length = x.real->shape[last];
  const DType dtype = x.real->dtype;
  int64_t inner = length > kLongestDirect ? std::llround(std::sqrt(length.specialize())) : 1;
  while (length.hint() % inner != 0) --inner;
  if (inner == 1)
    return times(x, roots_of_unity(count, length, length, direction, dtype), contract);

  const Dim outer = length.hint() / inner;
  Complex y = x.each(
      [&](const Value& part) { return swap_last_axes(split_axis(part, last, {outer, inner})); });
  y = times(transform(y, outer, direction), roots_of_unity(inner, outer, length, direction, dtype),
            ir::operator*);
  return transform(y.each(swap_last_axes), inner, direction).each([&](const Value& part) {
    return slice(merge_axes(swap_last_axes(part), last, last + 2), last, 0, count);
  });
}

/// From [.., 1 or 2], with `axis` moved to the end. Short signals can afford F64.
Complex as_complex(const Value& x, int axis, const Dim& length) {
  constexpr int64_t kShort = 32;
  const int last = with_rank(x, 2, kAnyRank)->rank() - 1;
  if (axis == last || x->shape[last] > 2)
    fail("the last axis must hold the real and imaginary parts");
  const Value wide = length <= kShort ? cast(x, DType::F64) : x;
  const auto part = [&](int which) { return move_axis(pick(wide, last, which), axis, -1); };
  return {part(0), x->shape[last] == 2 ? part(1) : nullptr};
}

Value with_length(const Value& x, const Dim& length) {
  const int last = x->rank() - 1;
  const Dim& own = x->shape[last];
  return own >= length ? slice(x, last, 0, length) : pad_axis(x, last, 0, length - own);
}

Outputs dft(Op& op) {
  const Value& x = op[0];
  const int axis = op.has(2) ? normal_axis(op.dim(2).specialize(), x->rank())
                             : op.axis(op.opset() < 20 ? 1 : -2);
  const bool is_inverse = op.flag("inverse");
  const bool gives_real = is_inverse && op.flag("onesided");
  const Dim length = op.has(1) ? op.dim(1) : gives_real ? 2 * (x->shape[axis] - 1) : x->shape[axis];
  if (length < 1) fail("the length must be positive");
  Complex signal = as_complex(x, axis, length).each([&](const Value& part) {
    return with_length(part, length);
  });
  const DType dtype = signal.real->dtype;
  if (gives_real) {
    // Each term below the middle also stands for its mirror image, and those above for nothing.
    const Value twice = ir::iota(length) * 2;
    const Value copies = cast(at_most(twice, number(length)), dtype) +
                         cast(both(less(number(0), twice), less(twice, number(length))), dtype);
    signal = signal.each([&](const Value& part) { return part * copies; });
  }
  const Dim count = op.flag("onesided") && !is_inverse ? length / 2 + 1 : length;
  const Complex y = transform(signal, count, is_inverse ? 1 : -1).each([&](const Value& part) {
    return cast(move_axis(is_inverse ? part / number(length, dtype) : part, -1, axis), x->dtype);
  });
  return gives_real ? unsqueeze(y.real, x->rank() - 1)
                    : stack({y.real, y.imaginary}, x->rank() - 1);
}

Outputs stft(Op& op) {
  const Value x = op[0]->rank() == 2 ? unsqueeze(op[0], 2) : with_rank(op[0], 3);
  const int64_t step = op.dim(1).specialize();
  const Dim length = op.has(3) ? op.dim(3) : op.has(2) ? op[2]->size() : x->shape[1];
  const Complex frames = as_complex(x, 1, length).each([&](const Value& part) {
    const Value windows = window(part, 1, length, step);
    return op.has(2) ? windows * cast(op[2], part->dtype) : windows;
  });
  const Complex y = transform(frames, op.flag("onesided", true) ? length / 2 + 1 : length, -1);
  return cast(stack({y.real, y.imaginary}, 3), x->dtype);
}

Outputs cosine_window(Op& op, double constant, double first, double second) {
  const Dim size = op.dim(0);
  const Value angle = positions(size, 0, 1, DType::F64) * kTurn /
                      number(op.flag("periodic", true) ? size : size - 1, DType::F64);
  return convert(
      unary(ScalarOp::Cos, angle * 2) * second - unary(ScalarOp::Cos, angle) * first + constant,
      op.type("output_datatype", ElementType::F32));
}

Outputs mel_weight_matrix(Op& op) {
  const Dim bands = op.dim(0);
  const Dim length = op.dim(1);
  const auto real = [&](size_t input) { return cast(reshape(op[input], {}), DType::F64); };
  const auto mel = [&](size_t input) { return log(real(input) / 700 + 1); };
  const Value mels =
      positions(bands + 2, 1, 2, DType::F64) * ((mel(4) - mel(3)) / number(bands + 2, DType::F64)) +
      mel(3);
  const Value edges = floor((exp(mels) - 1) * 700 * (real(1) + 1) / real(2));
  const Value low = slice(edges, 1, 0, bands);
  const Value centre = slice(edges, 1, 1, bands);
  const Value high = slice(edges, 1, 2, bands);
  const Value bin = positions(length / 2 + 1, 0, 2, DType::F64);
  const Value one = like(1, bin);
  const Value slope = select(less(bin, centre), (bin - low) / maximum(centre - low, one),
                             (high - bin) / maximum(high - centre, one));
  return convert(select(equal(bin, centre), one, relu(slope)),
                 op.type("output_datatype", ElementType::F32));
}

constexpr Operator kOperators[] = {
    {"BlackmanWindow", [](Op& op) { return cosine_window(op, 0.42, 0.5, 0.08); }},
    {"DFT", dft, "By matrix products; a long prime length takes its square in time and memory."},
    {"HammingWindow", [](Op& op) { return cosine_window(op, 25.0 / 46, 21.0 / 46, 0); }},
    {"HannWindow", [](Op& op) { return cosine_window(op, 0.5, 0.5, 0); }},
    {"MelWeightMatrix", mel_weight_matrix},
    {"STFT", stft},
};

}  // namespace

Operators signal_operators() { return kOperators; }

}  // namespace ingot::onnx
