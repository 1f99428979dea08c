#include "support/random_graph.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "ir/axes.h"
#include "ir/ops.h"
#include "support/quantized.h"
#include "support/tensors.h"

namespace ingot::test {
namespace {

using namespace ir;

constexpr int64_t kLargestTensor = 6000;
constexpr int kLargestRank = 5;

/// Each step makes a new value from an existing one, or null if that one does not suit it. Random
/// draws are separate statements, since the order of a call's arguments is unspecified.
class Generator {
 public:
  Generator(uint64_t seed, const RandomGraphOptions& options) : random_(seed), options_(options) {}

  RandomGraph run() {
    Shape shape(between(2, 4));
    for (Dim& extent : shape) extent = pick({1, 2, 3, 4, 5, 6, 8, 12});
    shape.back() = pick({3, 4, 7, 8, 16, 19});
    if (options_.dynamic) {
      shape[0] = symbols_->add("n", between(1, 3));
      const int axis = between(1, static_cast<int>(shape.size()) - 1);
      shape[axis] = symbols_->add("s", between(4, 7));
      alias_ = symbols_->add("t", shape[axis].hint());
    }
    values_.push_back(new_input(shape));
    while (std::ssize(values_) <= options_.steps) {
      const Value x = chance(70) ? values_.back() : pick(values_);
      const Value y = step(x);
      if (y && y->rank() <= kLargestRank && y->size().hint() <= kLargestTensor)
        values_.push_back(y);
    }

    // Whatever nothing reads is an output, and so is an intermediate now and then.
    std::unordered_set<const Node*> used;
    for (const Value& node : topological_order(values_)) {
      for (const Value& x : node->inputs) used.insert(x.get());
    }
    for (const Value& x : values_) {
      if (!used.contains(x.get()) || chance(4)) graph_.outputs.push_back(x);
    }
    return {graph_, symbols_};
  }

 private:
  using Step = Value (Generator::*)(const Value&);

  Value step(const Value& x) {
    using G = Generator;
    std::vector<Step> steps = {
        &G::activate, &G::activate,  &G::combine, &G::combine,  &G::combine,  &G::affine,
        &G::choose,   &G::permute,   &G::permute, &G::merge,    &G::split,    &G::cut,
        &G::repeat,   &G::surround,  &G::join,    &G::join,     &G::pool,     &G::collapse,
        &G::softmax,  &G::normalize, &G::look_up, &G::upsample, &G::positions};
    if (options_.anchors) {
      steps.insert(steps.end(), {&G::project, &G::project, &G::correlate, &G::convolve,
                                 &G::convolve, &G::convolve, &G::attend});
    }
    if (options_.scalars)
      steps.insert(steps.end(), {&G::squeeze, &G::squeeze, &G::total, &G::count});
    if (x->rank() == 0) steps = {&G::activate, &G::combine, &G::choose, &G::count, &G::squeeze};
    if (options_.opaque && x->rank() > 0) steps.push_back(&G::opaque);
    if (options_.quantized) {
      steps = {&G::requantize, &G::requantize, &G::requantize, &G::clamp,    &G::clamp,
               &G::combine,    &G::affine,     &G::permute,    &G::merge,    &G::split,
               &G::cut,        &G::repeat,     &G::surround,   &G::join,     &G::pool,
               &G::look_up,    &G::upsample,   &G::project,    &G::project,  &G::project,
               &G::correlate,  &G::convolve,   &G::convolve,   &G::convolve, &G::convolve};
    }
    return (this->*pick(steps))(x);
  }

  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool chance(int percent) { return between(0, 99) < percent; }
  template <class T>
  T pick(const std::vector<T>& items) {
    return items[random_() % items.size()];
  }
  template <class T>
  T pick(std::initializer_list<T> items) {
    return pick(std::vector<T>(items));
  }
  int any_axis(const Value& x) { return between(0, x->rank() - 1); }

  Value new_input(const Shape& shape) {
    return requantize(graph_.inputs.emplace_back(
        input(static_cast<int>(graph_.inputs.size()), DType::F32, shape)));
  }

  /// Nothing, unless the graph is quantised.
  Value requantize(const Value& x) {
    if (!options_.quantized) return x;
    if (chance(40)) {
      grid_.dtype = pick({DType::U8, DType::U8, DType::U8, DType::I8, DType::I8, DType::F8});
      grid_.scale = pick({1.0 / 16, 1.0 / 32, 1.0 / 64});
      const int lowest = grid_.dtype == DType::I8 ? -128 : 0;
      grid_.zero = grid_.dtype == DType::F8 || chance(40) ? 0 : lowest + between(0, 200);
    }
    return on_grid(x, grid_);
  }

  Value clamp(const Value& x) {
    const Value low = map(ScalarOp::Max, {x, scalar(pick({0.0, 0.0, -1.0}))});
    return chance(30) ? map(ScalarOp::Min, {low, scalar(pick({1, 6}))}) : low;
  }

  /// For an operand that was just requantised.
  Value filters(const Shape& shape, double scale) {
    if (!options_.quantized || !product(shape).is_static()) return weights(shape, scale);
    const DType dtype = grid_.dtype == DType::F8 ? DType::F8 : chance(25) ? DType::U8 : DType::I8;
    const bool is_skewed = dtype != DType::F8 && chance(20);
    return quantized_weights(specialize(shape), random_(), dtype, is_skewed);
  }

  Value weights(const Shape& shape, double scale = 1) {
    if (options_.quantized) {
      return product(shape).is_static() ? coarse_constant(specialize(shape), random_(), scale)
                                        : new_input(shape);
    }
    if (!product(shape).is_static()) return new_input(shape) * scale;
    return random_constant(specialize(shape), random_(), scale);
  }

  Shape with_some_ones(Shape shape) {
    for (Dim& extent : shape) {
      if (chance(50)) extent = 1;
    }
    return shape;
  }

  /// Something else that broadcasts to the shape of x.
  Value partner(const Value& x) {
    std::vector<Value> fitting;
    for (const Value& y : values_) {
      const auto fits = [](const Dim& a, const Dim& b) { return a.is(1) || same(a, b); };
      if (y != x && std::ranges::equal(y->shape, x->shape, fits)) fitting.push_back(y);
    }
    if (!fitting.empty() && chance(70)) return pick(fitting);
    Shape shape = with_some_ones(x->shape);
    // Models often give one extent two names.
    for (Dim& extent : shape) {
      if (extent.text() == "s" && chance(40)) extent = alias_;
    }
    return chance(30) ? new_input(shape) : weights(shape);
  }

  Value indices(const Shape& shape, const Dim& extent) {
    const Value raw =
        cast(unary(ScalarOp::Abs, chance(50) ? weights(shape) : new_input(shape)) * 16, DType::I64);
    return map(ScalarOp::Rem, {raw, dims({extent}, {})});
  }

  Value activate(const Value& x) {
    using enum ScalarOp;
    switch (between(0, 6)) {
      case 0:
        return map(Max, {x, scalar(-0.25)});
      case 1:
        return x * unary(Sigmoid, x);
      case 2:
        return x * 0.5 * (unary(Erf, x / std::sqrt(2.0)) + 1);
      case 3:
        return x / unary(Sqrt, map(Pow, {x, scalar(2)}) + 1);
      case 4:
        return unary(Exp, unary(Tanh, x));
      default:
        return unary(pick({Neg, Abs, Tanh, Sigmoid, Gelu, Erf}), x);
    }
  }

  Value combine(const Value& x) {
    using enum ScalarOp;
    const Value y = partner(x);
    if (!options_.quantized && chance(15)) return x / (y * y + 1);
    const ScalarOp op = pick({Add, Add, Sub, Mul, Min, Max});
    return chance(50) ? map(op, {x, y}) : map(op, {y, x});
  }

  Value affine(const Value& x) {
    const int axis = chance(70) ? x->rank() - 1 : any_axis(x);
    const Shape shape = with_extent(Shape(x->rank(), 1), axis, x->shape[axis]);
    const Value scaled = x * (weights(shape, 0.5) + 1);
    return chance(70) ? scaled + weights(shape) : scaled;
  }

  Value choose(const Value& x) {
    const Value condition = map(ScalarOp::Less, {new_input(with_some_ones(x->shape)), scalar(0.3)});
    return select(condition, x, partner(x));
  }

  Value permute(const Value& x) {
    std::vector<int> order = identity_order(x->rank());
    for (int i = 1; i < x->rank(); ++i) std::swap(order[i], order[between(0, i)]);
    return transpose(x, order);
  }

  Value merge(const Value& x) {
    if (x->rank() < 2) return nullptr;
    const int axis = between(0, x->rank() - 2);
    Shape shape = with_extent(x->shape, axis, x->shape[axis] * x->shape[axis + 1]);
    shape.erase(shape.begin() + axis + 1);
    return reshape(x, shape);
  }

  Value split(const Value& x) {
    const int axis = any_axis(x);
    const int factor = between(1, 4);
    if (!is_multiple(x->shape[axis], factor)) return nullptr;
    Shape shape = with_extent(x->shape, axis, x->shape[axis] / factor);
    shape.insert(shape.begin() + axis + between(0, 1), factor);
    return reshape(x, shape);
  }

  Value squeeze(const Value& x) {
    Shape shape = x->shape;
    std::erase_if(shape, [](const Dim& extent) { return extent.is(1); });
    if (shape.size() == x->shape.size()) shape.emplace_back(1);
    return reshape(x, shape);
  }

  Value total(const Value& x) {
    const Value one = chance(50) ? reduce(ReduceOp::Max, x, identity_order(x->rank()))
                                 : slice(reshape(x, {x->size()}), 0, 0, 1);
    const Value number = activate(reshape(one, {}));
    return chance(50) ? number : x * number;
  }

  Value count(const Value& x) {
    const Value whole = cast(new_input(with_some_ones(x->shape)) * 7 / 3, DType::I32);
    return x + cast((whole + 2) * 3 / 2 - 1, DType::F32) / 8;
  }

  Value cut(const Value& x) {
    const int axis = any_axis(x);
    const Dim& extent = x->shape[axis];
    if (extent.hint() < 3) return nullptr;
    switch (between(0, 4)) {
      case 0:
        return slice(x, axis, extent - 1, extent, -1);
      case 1:
        return slice(x, axis, 1, extent / 2, 2);
      case 2:
        return slice(x, axis, between(0, 2), 1);
      case 3:
        return slice(x, axis, 0, extent / 2) * slice(x, axis, extent / 2, extent / 2);
      default:
        return slice(x, axis, between(0, 1), extent - 1);
    }
  }

  Value repeat(const Value& x) {
    const int axis = any_axis(x);
    if (!x->shape[axis].is(1)) return nullptr;
    return broadcast(x, with_extent(x->shape, axis, between(2, 5)));
  }

  Value surround(const Value& x) {
    std::vector<Dim> before(x->rank(), 0);
    std::vector<Dim> after(x->rank(), 0);
    for (auto* amounts : {&before, &after, &after}) {
      const int axis = any_axis(x);
      (*amounts)[axis] = between(0, 2);
    }
    return pad(x, before, after, scalar(chance(60) ? 0 : 0.5));
  }

  Value join(const Value& x) {
    const int axis = chance(40) ? x->rank() - 1 : any_axis(x);
    std::vector<Value> parts = {x};
    for (const Value& y : values_) {
      if (y->rank() == x->rank() && parts.size() < 4 &&
          same(with_extent(y->shape, axis, 1), with_extent(x->shape, axis, 1)) && chance(40)) {
        parts.push_back(y);
      }
    }
    if (parts.size() == 1) parts.push_back(weights(with_extent(x->shape, axis, between(1, 3))));
    std::swap(parts[0], parts[between(0, 1)]);
    return concat(parts, axis);
  }

  Value pool(const Value& x) {
    const int axis = any_axis(x);
    const int size = between(2, 3);
    const int dilation = chance(20) ? 2 : 1;
    if (x->shape[axis].hint() <= (size - 1) * dilation) return nullptr;
    const Value windows = window(x, axis, size, between(1, 2), dilation);
    const Value pooled = reduce(pick({ReduceOp::Max, ReduceOp::Sum}), windows, {x->rank()});
    return reshape(pooled, {pooled->shape.begin(), pooled->shape.end() - 1});
  }

  std::vector<int> some_axes(const Value& x) {
    if (chance(50)) return {x->rank() - 1};
    return {any_axis(x), any_axis(x)};
  }

  static Value mean(const Value& x, const std::vector<int>& axes) {
    const Value sum = reduce(ReduceOp::Sum, x, axes);
    Dim count = 1;
    for (int axis = 0; axis < x->rank(); ++axis) {
      if (sum->shape[axis].is(1)) count = count * x->shape[axis];
    }
    return sum / cast(dims({count}, {}), DType::F32);
  }

  Value collapse(const Value& x) {
    const std::vector<int> axes = some_axes(x);
    return chance(50) ? mean(x, axes) : reduce(pick({ReduceOp::Min, ReduceOp::Max}), x, axes);
  }

  static Value softmax_over(const Value& x, const std::vector<int>& axes) {
    const Value e = unary(ScalarOp::Exp, x - reduce(ReduceOp::Max, x, axes));
    return e / reduce(ReduceOp::Sum, e, axes);
  }

  Value softmax(const Value& x) { return softmax_over(x, some_axes(x)); }

  Value normalize(const Value& x) {
    const std::vector<int> axes = some_axes(x);
    const Value centred = x - mean(x, axes);
    const Value y =
        affine(centred / unary(ScalarOp::Sqrt, mean(centred * centred, axes) + 0.1) + 0.5);
    if (!options_.anchors || chance(50)) return y;
    if (chance(50)) values_.push_back(y);
    return project(y);
  }

  Value look_up(const Value& x) {
    const int axis = any_axis(x);
    const Shape shape = chance(60) ? Shape(x->rank(), 1) : with_some_ones(x->shape);
    return gather(x, indices(with_extent(shape, axis, between(1, 9)), x->shape[axis]), axis);
  }

  Value upsample(const Value& x) {
    const int axis = any_axis(x);
    const Dim count = x->shape[axis] * 2;
    const Value steps = reshape(iota(count), {count, 1});
    if (chance(30)) {
      return gather(x, reshape(steps / 2, with_extent(Shape(x->rank(), 1), axis, count)), axis);
    }
    const Value next = map(ScalarOp::Min, {steps / 2 + 1, dims({x->shape[axis] - 1}, {})});
    const Value share = cast(steps - steps / 2 * 2, DType::F32) * 0.5;
    const Value rest = scalar(chance(80) ? 1 : 0.75) - share;
    return resample(x, concat({steps / 2, next}, 1), concat({rest, share}, 1), axis);
  }

  /// The noise keeps ties, which rounding could break either way, out of the comparisons.
  Value positions(const Value& x) {
    const Value noisy = unary(ScalarOp::Tanh, x) + new_input(x->shape);
    const ReduceOp op = pick({ReduceOp::ArgMin, ReduceOp::ArgMax});
    return cast(reduce(op, noisy, {any_axis(x)}), DType::F32) * 0.125;
  }

  Value opaque(const Value& x) {
    if (chance(30)) return scan(pick({ReduceOp::Sum, ReduceOp::Max}), x);
    if (chance(40)) return gather(x, arg_sort(x, chance(50)), x->rank() - 1);
    const int axis = any_axis(x);
    const Shape shape = with_extent(x->shape, axis, between(1, 4));
    const Value where = indices(shape, x->shape[axis]);
    const Value updates = weights(shape);
    return scatter(x, where, updates, axis,
                   chance(50) ? std::optional(ReduceOp::Sum) : std::nullopt);
  }

  Value project(const Value& x) {
    const Dim& depth = x->shape.back();
    const Value rows = requantize(x);
    const Value y =
        matmul(rows, filters({pick({1, 3, 8, 16, 21}), depth}, 1.5 / std::sqrt(depth.hint())));
    return chance(60) ? y + weights({y->shape.back()}) : y;
  }

  Value correlate(const Value& x) {
    if (x->rank() < 2) return nullptr;
    const Value y = broadcast(partner(x), x->shape);
    if (!options_.quantized) return matmul(x, y) / std::sqrt(x->shape.back().hint());
    const Value rows = requantize(x);
    return matmul(rows, requantize(y)) / 4;
  }

  Value convolve(const Value& x) {
    if (x->rank() < 3 || !x->shape.back().is_static()) return nullptr;
    const int64_t channels = x->shape.back().hint();
    prim::Conv attributes;
    attributes.transposed = chance(20);
    attributes.groups = pick<int64_t>({1, 1, 1, channels, channels % 2 == 0 ? 2 : 1});
    const bool tiles = chance(30);
    Shape kernel = {attributes.groups *
                    (attributes.groups == 1 ? pick({3, 8, 16}) : between(1, 2))};
    for (int axis = 1; axis < x->rank() - 1; ++axis) {
      const int size = between(1, static_cast<int>(std::min<int64_t>(3, x->shape[axis].hint())));
      const int dilation = !tiles && x->shape[axis].hint() > 2 * size && chance(30) ? 2 : 1;
      const int most_padding = tiles ? 0 : (size - 1) / (attributes.transposed ? 2 : 1);
      kernel.emplace_back(size);
      attributes.strides.push_back(tiles ? size : between(1, 2));
      attributes.dilations.push_back(dilation);
      attributes.pads_before.push_back(between(0, most_padding));
      attributes.pads_after.push_back(between(0, most_padding));
    }
    kernel.emplace_back(channels / attributes.groups);
    const double scale = 1.5 / std::sqrt(product(kernel).hint() / kernel[0].hint());
    const Value pixels = requantize(x);
    const Value y = conv(pixels, filters(kernel, scale), attributes);
    return chance(60) ? y + weights({kernel[0]}) : y;
  }

  /// As the primitive, or in the pieces that an exporter writes.
  Value attend(const Value& x) {
    if (x->rank() != 4 || !x->shape[3].is_static()) return nullptr;
    const Value k = broadcast(partner(x), x->shape);
    const Value v = activate(x);
    const Shape scores_shape = {x->shape[0], x->shape[2], x->shape[1], x->shape[1]};
    const Value bias = chance(50) ? weights(with_some_ones(scores_shape)) : nullptr;
    const double scale = 1 / std::sqrt(x->shape[3].hint());
    if (chance(50)) return attention(x, k, v, bias, {scale, false});
    const Value scores = matmul(transpose(x, {0, 2, 1, 3}), transpose(k, {0, 2, 1, 3})) * scale;
    const Value shares = softmax_over(bias ? scores + bias : scores, {3});
    return transpose(matmul(shares, transpose(v, {0, 2, 3, 1})), {0, 2, 1, 3});
  }

  std::mt19937_64 random_;
  RandomGraphOptions options_;
  std::shared_ptr<Symbols> symbols_ = std::make_shared<Symbols>();
  Dim alias_;
  Grid grid_{DType::I8};
  Graph graph_;
  std::vector<Value> values_;
};

}  // namespace

std::vector<std::vector<int64_t>> RandomGraph::bindings() const {
  const std::vector<int64_t> hints(symbols->hints().begin(), symbols->hints().end());
  std::vector<std::vector<int64_t>> result = {hints};
  if (hints.empty()) return result;
  for (std::vector<int64_t> other :
       {std::vector<int64_t>{4, hints[1] + 3, hints[1] + 3}, {1, hints[1] - 1, hints[1] - 1}}) {
    if (symbols->admits(other)) result.push_back(std::move(other));
  }
  return result;
}

RandomGraph random_graph(uint64_t seed, const RandomGraphOptions& options) {
  return Generator(seed, options).run();
}

}  // namespace ingot::test
