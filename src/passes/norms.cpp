// Lets the projections that read a layer norm or an RMS norm take its place:
// norm(x) W = (x W') / deviation(x), where the rows of W' are centred.

#include <algorithm>
#include <cmath>

#include "passes/match.h"
#include "passes/rules.h"
#include "passes/walk.h"
#include "passes/weights.h"

namespace ingot::passes {
namespace {

using namespace ir;
using enum ScalarOp;

/// How many maps may lie between an anchor and what its kernel stores.
constexpr int kLongestEpilogue = 5;

/// `d * rsqrt(factor * sum of d * d + epsilon)` along the last axis. d is x, less its mean if
/// centred.
struct Norm {
  Value x;
  bool is_centred = false;
  double factor = 1;
  double epsilon = 0;
};

Value summed_row(const Value& node) {
  const auto* sum = node->as<prim::Reduce>();
  return sum && sum->op == ReduceOp::Sum && sum->axes == std::vector{node->rank() - 1}
             ? node->inputs[0]
             : nullptr;
}

bool is_centred(const Value& d) {
  if (!d->is(Sub)) return false;
  const Scaled mean = unscaled(unbroadcast(d->inputs[1]));
  const auto width = static_cast<double>(d->shape.back().hint());
  return summed_row(mean.x) == d->inputs[0] && std::abs(mean.factor * width - 1) < 1e-6;
}

std::optional<Norm> match_norm(const Value& node) {
  if (!node->is(Mul) || node->rank() == 0 || !node->shape.back().is_static()) return std::nullopt;
  const int side = unbroadcast(node->inputs[0])->is(Rsqrt) ? 0 : 1;
  const Value& root = unbroadcast(node->inputs[side]);
  const Value& d = node->inputs[1 - side];
  if (!root->is(Rsqrt)) return std::nullopt;
  const WithConstant variance = with_constant(Add, root->inputs[0]);
  const std::optional<double> epsilon = variance ? uniform_value(variance.constant) : std::nullopt;
  if (!epsilon) return std::nullopt;
  const Scaled sum = unscaled(variance.x);
  const Value squares = summed_row(sum.x);
  if (!squares || !squares->is(Mul) || squares->inputs != std::vector{d, d}) return std::nullopt;
  return Norm{is_centred(d) ? d->inputs[0] : d, is_centred(d), sum.factor, *epsilon};
}

Value row_mean(const Value& x) {
  return reduce(ReduceOp::Sum, x, {x->rank() - 1}) *
         (1 / static_cast<double>(x->shape.back().hint()));
}

/// From the sums of x and of its squares, which take a single pass.
Value inverse_deviation(const Norm& norm, const Value& x) {
  Value squares = reduce(ReduceOp::Sum, x * x, {x->rank() - 1});
  if (norm.is_centred) {
    squares =
        map(Max, {squares - row_mean(x) * reduce(ReduceOp::Sum, x, {x->rank() - 1}), scalar(0)});
  }
  return unary(Rsqrt, squares * norm.factor + norm.epsilon);
}

/// Whether the kernel of a MatMul or Conv can compute and store x.
bool is_epilogue(const Value& x, int reach = kLongestEpilogue) {
  if (x->is<prim::MatMul, prim::Conv>()) return !x->is_constant;
  return reach > 0 && x->is<prim::Map, prim::Reshape, prim::Transpose>() &&
         std::ranges::any_of(x->inputs, [&](const Value& y) { return is_epilogue(y, reach - 1); });
}

/// A node that is `views` of `norm * scale + shift`. Either of those two may be null.
struct Reading {
  int node = 0;
  Value scale;
  Value shift;
  std::vector<Value> views;
};

struct Readers {
  std::vector<std::pair<int, Reading>> projections;
  int residuals = 0;  // Sums that a later anchor's kernel makes.
  int others = 0;
};

class NormFolder {
 public:
  NormFolder(const Graph& graph, const plan::Target& target)
      : graph_(graph), target_(target), walk_(graph), results_(walk_.size()) {}

  Graph run() {
    bool has_folded = false;
    for (int index = 0; index < walk_.size(); ++index) {
      const Value& node = walk_[index];
      if (!results_[index]) results_[index] = rebuild(node, walk_.replaced(node->inputs, results_));
      const std::optional<Norm> norm = match_norm(results_[index]);
      if (!norm || !is_epilogue(norm->x) || !is_narrow(norm->x) || !is_narrow(node)) continue;
      const Readers readers = readers_of(index);
      if (!spares_a_kernel(readers)) continue;

      for (const auto& [projection, reading] : readers.projections) {
        results_[projection] = project(*norm, reading, walk_[projection]);
      }
      const OriginScope origin(node->origin);
      const Value& x = norm->x;
      results_[index] = (norm->is_centred ? x - row_mean(x) : x) * inverse_deviation(*norm, x);
      has_folded = true;
    }
    return has_folded ? walk_.graph_of(results_) : graph_;
  }

 private:
  bool is_narrow(const Value& x) const { return size_of(target_.float_type(*x)) == 2; }

  Readers readers_of(int norm) const {
    Readers readers;
    for (std::vector<Reading> open = {{norm}}; !open.empty();) {
      const Reading reading = std::move(open.back());
      open.pop_back();
      readers.others += walk_.is_output(reading.node) ? 1 : 0;
      for (int user : walk_.users(reading.node)) {
        const Value& node = walk_[user];
        if (can_sum_rows(node, target_) &&
            (!reading.scale || can_absorb(node, reading.scale, target_))) {
          readers.projections.emplace_back(user, reading);
        } else if (std::optional<Reading> next = follow(reading, user)) {
          open.push_back(std::move(*next));
        } else {
          const bool is_residual =
              reading.views.empty() && node->is(Add) &&
              is_epilogue(node->inputs[node->inputs[0] == walk_[reading.node] ? 1 : 0]);
          ++(is_residual ? readers.residuals : readers.others);
        }
      }
    }
    return readers;
  }

  std::optional<Reading> follow(Reading reading, int user) const {
    const Value& node = walk_[reading.node = user];
    const WithConstant scaled = with_constant(Mul, node);
    const WithConstant shifted = with_constant(Add, node);
    if (keeps_rows(node)) {
      reading.views.push_back(node);
    } else if (scaled && is_per_channel(scaled.constant) && !reading.scale && !reading.shift) {
      reading.scale = channels_of(scaled.constant);
    } else if (shifted && is_per_channel(shifted.constant) && !reading.shift) {
      reading.shift = channels_of(shifted.constant);
    } else {
      return std::nullopt;
    }
    return reading;
  }

  /// A projection's kernel can store the statistics, from which one residual sum works out the norm
  /// again. If its result has the shape of the norm, it can store the norm itself.
  bool spares_a_kernel(const Readers& readers) const {
    int direct = 0;
    int square = 0;
    for (const auto& [projection, reading] : readers.projections) {
      const Shape& weights = walk_[projection]->inputs[1]->shape;
      direct += reading.views.empty() ? 1 : 0;
      square += reading.views.empty() && same(weights[0], weights[1]) ? 1 : 0;
    }
    if (readers.residuals + readers.others == 0) return !readers.projections.empty();
    return direct > 0 && (square == direct || (readers.residuals == 1 && readers.others == 0));
  }

  static Value project(const Norm& norm, const Reading& reading, const Value& projection) {
    const OriginScope origin(projection->origin);
    Value x = norm.x;
    for (const Value& view : reading.views) x = rebuild(view, {x});
    const Value& original = projection->inputs[1];
    Value w = reading.scale ? original * reading.scale : original;
    if (norm.is_centred) w = w - row_mean(w);
    const Value y = matmul(x, w) * inverse_deviation(norm, x);
    return reading.shift ? y + matmul(reading.shift, original) : y;
  }

  const Graph& graph_;
  const plan::Target& target_;
  const Walk walk_;
  std::vector<Value> results_;
};

}  // namespace

Graph fold_norms(const Graph& graph, const plan::Target& target) {
  return NormFolder(graph, target).run();
}

}  // namespace ingot::passes
