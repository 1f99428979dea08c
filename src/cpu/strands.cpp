#include "cpu/strands.h"

#include <fmt/format.h>

#include <deque>
#include <map>

#include "cpu/steps.h"

namespace ingot::cpu {
namespace {

using plan::Expr;
using plan::Group;

/// Buffers cannot share memory within the strands, and so they end after this many results.
constexpr int64_t kMostElements = 1 << 20;

/// Follows groups for as long as each row of the batch keeps to its own elements of every buffer
/// that they write.
class Independence {
 public:
  explicit Independence(int64_t rows) : rows_(rows) {}

  bool admits(const Binding& binding) {
    const Group& group = binding.group;
    const std::vector<int64_t> extents = binding(group.extents);
    if (extents[0] % rows_ != 0) return false;
    bool holds = true;
    const auto note = [&](const plan::Access& access, plan::ExprId shift, bool writes,
                          std::span<const int64_t> shape) {
      const std::vector<int64_t> strides = binding(access.strides);
      const int64_t pitch =
          shift != plan::kNoExpr
              ? 0
              : pitch_of(binding(access.offset), shape, std::span(strides).last(shape.size()));
      Use& use = uses_.try_emplace(access.buffer, pitch).first->second;
      if (use.pitch != pitch) use.pitch = 0;
      use.is_written |= writes;
      holds &= use.pitch != 0 || !use.is_written;
    };
    if (const auto* matmul = group.as<plan::MatMul>()) {
      if (std::ssize(extents) == matmul->column_axes) return false;
      note(matmul->a.access, plan::kNoExpr, false,
           std::span<const int64_t>(binding(matmul->a.shape)).subspan(1));
    }
    for (const Expr& expr : group.exprs) {
      if (expr.kind == Expr::Kind::Position && expr.axis == 0) return false;
      if (expr.kind == Expr::Kind::Load) note(expr.access, expr.shift(), false, extents);
    }
    for (const plan::Store& store : group.stores) note(store.access, store.shift, true, extents);
    return holds;
  }

 private:
  struct Use {
    int64_t pitch;
    bool is_written = false;
  };

  /// The p for which each element e of an access belongs to the row e / p % rows, or else 0.
  int64_t pitch_of(int64_t offset, std::span<const int64_t> shape,
                   std::span<const int64_t> strides) const {
    const int64_t pitch = strides[0] * (shape[0] / rows_);
    if (offset < 0 || pitch <= 0 || std::ranges::min(strides) < 0) return 0;
    int64_t last = offset % (pitch * rows_) + pitch - strides[0];
    for (size_t axis = 1; axis < shape.size(); ++axis) last += (shape[axis] - 1) * strides[axis];
    return last < pitch ? pitch : 0;
  }

  int64_t rows_;
  std::map<int, Use> uses_;  // By buffer.
};

bool can_be_cut(const Binding& binding, const std::optional<Weights>& weights) {
  const Group& group = binding.group;
  if (!group.as<plan::MatMul>()) return group.as<plan::Pointwise>() || group.as<plan::Rows>();
  return has_bands(binding, weights, Weights::Method::Gemm) && is_small_recurrence(binding);
}

/// The part of a group that serves a band of the batch's rows.
Group cut(const Binding& binding, int64_t rows, Band band) {
  const auto narrow = [&](ir::Dim& extent) {
    const int64_t each = binding(extent) / rows;
    extent = each * (band.end - band.begin);
    return each * band.begin;
  };
  Group group = binding.group;
  const int64_t first = narrow(group.extents[0]);
  for (plan::Access* access : accesses_of(group)) {
    access->offset = access->offset + access->strides[0] * first;
  }
  if (auto* matmul = std::get_if<plan::MatMul>(&group.kind)) {
    plan::Operand& a = matmul->a;
    a.access.offset = a.access.offset + a.access.strides[1] * narrow(a.shape[1]);
  }
  return group;
}

class StrandsStep final : public Step {
 public:
  StrandsStep(const Binding& first, std::span<const std::optional<Weights>> weights, int64_t rows,
              int count)
      : strands_(count) {
    size_t most_scratch = 0;
    for (int64_t s = 0; s < count; ++s) {
      for (size_t i = 0; i < weights.size(); ++i) {
        const Group& part = groups_.emplace_back(
            cut(first.later(i), rows, {rows * s / count, rows * (s + 1) / count}));
        const Binding alone{first.schedule, part, first.bindings, 1};
        strands_[s].push_back(weights[i] ? make_gemm_step(alone, &*weights[i])
                                         : make_expression_step(alone));
        most_scratch = std::max(most_scratch, strands_[s].back()->scratch_bytes());
      }
    }
    scratch_.take<std::byte>(static_cast<int64_t>(most_scratch));
  }

  void run(Frame& frame) const override {
    parallel_for(std::ssize(strands_), static_cast<int>(strands_.size()),
                 [&](int64_t strand, int slot) {
                   Frame own{frame.buffers, frame.bindings, frame.scratch_of(slot)};
                   for (const auto& step : strands_[strand]) step->run(own);
                   frame.take_faults(own);
                 });
  }

  std::string name() const override {
    return fmt::format("{} strands: {}, ...", strands_.size(), strands_[0][0]->name());
  }

 private:
  std::deque<Group> groups_;  // The steps refer to them.
  std::vector<std::vector<std::unique_ptr<Step>>> strands_;
};

}  // namespace

bool is_small_recurrence(const Binding& binding) {
  constexpr int64_t kMostWeights = 65536;
  constexpr ptrdiff_t kNear = 64;
  const auto* matmul = binding.group.as<plan::MatMul>();
  if (!matmul || !matmul->b.constant || binding(product(matmul->b.shape)) > kMostWeights) {
    return false;
  }
  const std::vector<Group>& all = binding.schedule.groups;
  const ptrdiff_t own = &binding.group - all.data();
  const ptrdiff_t first = std::max<ptrdiff_t>(own - kNear, 0);
  const auto near = std::span(all).first(std::min(own + kNear, std::ssize(all))).subspan(first);
  return std::ranges::count_if(near, [&](const Group& group) {
           const auto* other = group.as<plan::MatMul>();
           return other && other->b.constant &&
                  other->b.constant->fingerprint == matmul->b.constant->fingerprint;
         }) > 1;
}

std::optional<Chain> find_strands(const Binding& binding,
                                  std::span<const std::optional<Weights>> weights) {
  if (binding.threads == 1 || !binding.group.as<plan::MatMul>()) return std::nullopt;
  const int64_t rows = binding(binding.group.extents[0]);
  if (rows == 1) return std::nullopt;
  Independence independence(rows);
  size_t length = 0;
  int products = 0;
  double flops = 0;
  for (int64_t elements = 0; length < weights.size(); ++length) {
    const Binding next = binding.later(length);
    if (!can_be_cut(next, weights[length])) break;
    elements += next(product(next.group.extents));
    if (elements > kMostElements || !independence.admits(next)) break;
    products += weights[length].has_value();
    flops += work_of(next.schedule, next.group, next.bindings).flops;
  }
  const double cycles = flops / static_cast<double>(4 * simd::contractions().lanes);
  const auto count = static_cast<int>(std::min<int64_t>(rows, binding.threads_for(cycles / 2)));
  if (products < 2 || count < 2) return std::nullopt;
  return Chain{length, std::make_unique<StrandsStep>(binding, weights.first(length), rows, count),
               footprint_of({&binding.group, length}, {})};
}

}  // namespace ingot::cpu
