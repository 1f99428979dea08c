#include "cuda/site.h"

#include <algorithm>
#include <bit>

#include "cuda/expressions.h"

namespace ingot::cuda {
namespace {

using ir::ScalarOp;
using plan::Expr;
using plan::ExprId;
using plan::kNoExpr;

/// Whether an expression, or anything that it uses, satisfies the predicate.
template <class Predicate>
std::vector<bool> mark_dependents(const plan::Group& group, Predicate is_source) {
  std::vector<bool> marked(group.exprs.size());
  for (size_t id = 0; id < marked.size(); ++id) {
    marked[id] = is_source(group.exprs[id]) ||
                 std::ranges::any_of(group.exprs[id].args,
                                     [&](ExprId arg) { return arg != kNoExpr && marked[arg]; });
  }
  return marked;
}

std::string literal(const Expr& expr) {
  const std::string_view type = type_name(expr.dtype);
  if (!is_float(expr.dtype))
    return fmt::format("{}({:#x}ull)", type, static_cast<uint64_t>(expr.integer));
  if (expr.dtype == DType::F64) {
    return fmt::format("bitcast<f64>({:#x}ull)", std::bit_cast<uint64_t>(expr.real));
  }
  return fmt::format("convert<{}>(bitcast<f32>({:#x}u))", type,
                     std::bit_cast<uint32_t>(static_cast<float>(expr.real)));
}

/// A Bool is read as a byte, since any but zero means true: Pillow's masks hold 255.
DType loaded_type(const Problem& problem, const Expr& load) {
  const DType dtype = problem.buffer(load.access.buffer).dtype;
  return dtype == DType::Bool ? DType::U8 : dtype;
}

}  // namespace

int largest_divisor(const Dim& extent, int most) {
  while (most > 1 && !is_multiple(extent, most)) most /= 2;
  return most;
}

int widest_vector(const Problem& problem) {
  const bool stores_bytes =
      std::ranges::all_of(problem.group.stores, [&](const plan::Store& store) {
        return is_level(problem.buffer(store.access.buffer).dtype);
      });
  return stores_bytes ? 16 : 8;
}

VectorLoads count_vector_loads(const Problem& problem, Site::Lanes lanes) {
  Source source(problem);
  const Site site(source, lanes);
  VectorLoads loads;
  for (ExprId id = 0; id < std::ssize(problem.group.exprs); ++id) {
    if (problem.group.exprs[id].kind == Expr::Kind::Load && site.is_vector(id))
      ++(site.is_packed(id) ? loads.whole : loads.by_lane);
  }
  return loads;
}

Dim count_runs(const plan::Group& group, Site::Lanes lanes, int begin, int end) {
  Dim runs = 1;
  for (int axis = begin; axis < end; ++axis) {
    runs = runs * ceil_div(group.extents[axis], axis == lanes.axis ? lanes.count : 1);
  }
  return runs;
}

Site::Site(Source& source, Lanes lanes, std::string suffix, Site* outer, uint32_t own_axes)
    : source_(source),
      group_(source.problem().group),
      lanes_(lanes),
      suffix_(std::move(suffix)),
      outer_(outer),
      own_axes_(own_axes),
      has_tail_(!is_multiple(group_.extents[lanes.axis], lanes.count)),
      rounds_coordinates_(rounds_coordinates(group_)),
      starts_(outer != nullptr ? outer->starts_ : std::vector<std::string>(group_.extents.size())),
      names_(group_.exprs.size()) {}

void Site::locate(const std::string& position, int begin, int end, bool counts_runs) {
  std::string rest = fmt::format("Unsigned({})", position);
  for (int axis = end - 1; axis >= begin; --axis) {
    const int step = counts_runs && axis == lanes_.axis ? lanes_.count : 1;
    const std::string extent = source_.integer(ceil_div(group_.extents[axis], step));
    starts_[axis] = fmt::format("i{}{}", axis, suffix_);
    append(code_, "const Index {} = {}{} * {};", starts_[axis], rest,
           axis == begin ? "" : fmt::format(" % Unsigned({})", extent), step);
    rest += fmt::format(" / Unsigned({})", extent);
  }
}

std::string Site::valid_lanes() const {
  if (!has_tail_) return std::to_string(lanes_.count);
  return fmt::format("least<Index>({}, {} - {})", lanes_.count,
                     source_.integer(group_.extents[lanes_.axis]), starts_[lanes_.axis]);
}

std::string Site::coordinate(int axis) const {
  if (axis != lanes_.axis || lanes_.count == 1) return starts_[axis];
  return fmt::format("({} + {})", starts_[axis],
                     has_tail_ ? fmt::format("least<Index>(l, {} - 1)", valid_lanes()) : "l");
}

bool Site::is_outer(ExprId id) const {
  return outer_ != nullptr && (group_.exprs[id].varies & own_axes_) == 0;
}

bool Site::is_vector(ExprId id) const {
  return id != kNoExpr && lanes_.count > 1 && (group_.exprs[id].varies >> lanes_.axis & 1) != 0;
}

bool Site::is_contiguous(const plan::Access& access, ExprId shift) const {
  if (lanes_.count == 1 || !std::has_single_bit(static_cast<unsigned>(lanes_.count))) return false;
  const int size = static_cast<int>(size_of(source_.problem().buffer(access.buffer).dtype));
  const int alignment = std::min(lanes_.count, 16 / size);
  for (int axis = 0; axis < std::ssize(access.strides); ++axis) {
    const Dim& stride = access.strides[axis];
    if (axis == lanes_.axis ? !stride.is(1) : !is_multiple(stride, alignment)) return false;
  }
  return is_multiple(access.offset, alignment) &&
         (shift == kNoExpr || (!is_vector(shift) && is_multiple(group_, shift, alignment)));
}

bool Site::is_packed(ExprId id) const {
  const Expr& expr = group_.exprs[id];
  if (quantizes(group_, expr))
    return is_vector(id) && std::has_single_bit(static_cast<unsigned>(lanes_.count));
  if (is_map(expr, ScalarOp::Select))
    return !is_vector(expr.args[0]) && has_packed_levels(expr.args[1]) && !is_vector(expr.args[2]);
  if (expr.kind != Expr::Kind::Load || is_vector(expr.condition()) ||
      !is_contiguous(expr.access, expr.shift())) {
    return false;
  }
  if (!has_tail_) return true;
  // Our own memory may be read a little past the end, if what is there cannot become an address.
  const auto kind = source_.problem().buffer(expr.access.buffer).kind;
  return (kind == plan::Buffer::Kind::Arena || kind == plan::Buffer::Kind::Constant) &&
         std::ranges::none_of(group_.exprs, [&](const Expr& other) {
           return (other.kind == Expr::Kind::Map || other.kind == Expr::Kind::Load) &&
                  other.dtype == DType::I64 && (other.varies >> lanes_.axis & 1) != 0;
         });
}

std::string Site::type_of(ExprId id) const {
  const Expr& expr = group_.exprs[id];
  const std::string_view element =
      type_name(expr.kind == Expr::Kind::Load ? loaded_type(source_.problem(), expr) : expr.dtype);
  if (!is_vector(id)) return std::string(element);
  return fmt::format("{}<{}, {}>", is_packed(id) ? "Pack" : "Lanes", element, lanes_.count);
}

std::string Site::load_address(const Expr& load, bool of_lane) {
  return fmt::format("(const {}*)({})", type_name(loaded_type(source_.problem(), load)),
                     address(load.access, load.shift(), of_lane));
}

std::string Site::name_of(ExprId id) const {
  return is_outer(id) ? outer_->name_of(id) : names_[id];
}

std::string Site::lane_of(ExprId id) const {
  const Expr& expr = group_.exprs[id];
  std::string lane = name_of(id) + (is_vector(id) ? ".get(l)" : "");
  if (expr.kind != Expr::Kind::Load) return lane;
  return fmt::format("convert<{}>({})", type_name(expr.dtype), lane);
}

std::string Site::address(const plan::Access& access, ExprId shift, bool of_lane) {
  std::string offset = source_.integer(access.offset - source_.base_of(access.buffer));
  for (int axis = 0; axis < std::ssize(access.strides); ++axis) {
    if (access.strides[axis].is(0)) continue;
    offset += fmt::format(" + {} * {}", of_lane ? coordinate(axis) : starts_[axis],
                          source_.integer(access.strides[axis]));
  }
  if (shift != kNoExpr) offset += fmt::format(" + Index({})", lane_of(shift));
  return fmt::format("{} + ({})", source_.pointer(access.buffer), offset);
}

bool Site::has_packed_levels(ExprId id) const {
  return is_level(group_.exprs[id].dtype) && is_vector(id) && is_packed(id);
}

std::string Site::operation(ExprId id) const {
  const Expr& expr = group_.exprs[id];
  std::string args;
  for (int i = 0; i < arity(expr.op); ++i) args += (i > 0 ? ", " : "") + lane_of(expr.args[i]);
  if (expr.op == ScalarOp::Cast && expr.dtype == DType::F32 && has_packed_levels(expr.args[0]))
    return fmt::format("level_at({}, l)", name_of(expr.args[0]));
  if (expr.op == ScalarOp::Cast || expr.op == ScalarOp::Bitcast) {
    return fmt::format("{}<{}>({})", expr.op == ScalarOp::Cast ? "convert" : "bitcast",
                       type_name(expr.dtype), args);
  }
  if (expr.op == ScalarOp::CheckIndex) args += ", p.faults";

  std::string_view variant;
  if (expr.dtype == DType::F32) {
    if (expr.op == ScalarOp::Round && only_becomes_level(group_, id))
      return fmt::format("round_level({})", args);
    if (expr.op == ScalarOp::Div && only_becomes_level(group_, id)) {
      const Expr& divisor = group_.exprs[expr.args[1]];
      if (divisor.kind == Expr::Kind::Literal && divisor.real > 1e-20 && divisor.real < 1e20) {
        return fmt::format("divide_to_level({}, {})", args,
                           source_.real(1 / static_cast<float>(divisor.real)));
      }
    }
    if (expr.op == ScalarOp::Mul && rounds_coordinates_) variant = "exact_";
    if ((expr.op == ScalarOp::Exp || expr.op == ScalarOp::Sigmoid || expr.op == ScalarOp::Gelu) &&
        may_approximate(source_.problem(), expr.op)) {
      variant = "fast_";
    }
  }
  return fmt::format("op::{}{}_({})", variant, ir::name_of(expr.op), args);
}

void Site::pack_levels(const std::string& name, const Expr& cast) {
  const Expr& operand = group_.exprs[cast.args[0]];
  const bool rounds = is_map(operand, ScalarOp::Round) && !is_float(cast.dtype);
  append(code_,
         "{{\n  Lanes<f32, {0}> values;\n  FOR(l, {0}) values.v[l] = {1};\n"
         "  {2} = pack_levels<{3}, {4}>(values);\n}}",
         lanes_.count, lane_of(rounds ? operand.args[0] : cast.args[0]), name,
         type_name(cast.dtype), rounds);
}

std::string Site::formula(ExprId id) {
  const Expr& expr = group_.exprs[id];
  switch (expr.kind) {
    case Expr::Kind::Literal:
      return is_scale(group_, expr) ? source_.real(expr.real) : literal(expr);
    case Expr::Kind::Dim: {
      // A size that is used as a number need not fit an Index, so it goes in 31-bit digits.
      constexpr int64_t kDigit = int64_t{1} << 31;
      if (!source_.problem().is_huge && (expr.dim >= kDigit || expr.dim < -kDigit)) {
        return fmt::format("i64({}) * {} + {}", source_.integer(expr.dim / kDigit), kDigit,
                           source_.integer(expr.dim % kDigit));
      }
      return source_.integer(expr.dim);
    }
    case Expr::Kind::Position:
      return coordinate(expr.axis);
    case Expr::Kind::Load:
      return fmt::format("*({})", load_address(expr, true));
    default:
      return operation(id);
  }
}

void Site::evaluate(ExprId id) {
  if (id == kNoExpr) return;
  if (is_outer(id)) {
    outer_->evaluate(id);
    return;
  }
  if (!names_[id].empty()) return;
  const Expr& expr = group_.exprs[id];
  for (const ExprId arg : expr.args) evaluate(arg);
  const std::string name = fmt::format("e{}{}", id, suffix_);
  const std::string guard = expr.kind == Expr::Kind::Load && expr.condition() != kNoExpr
                                ? fmt::format("if ({}) ", lane_of(expr.condition()))
                                : "";
  append(code_, "{} {}{};", type_of(id), name, guard.empty() ? "" : " = {}");
  if (!is_vector(id)) {
    append(code_, "{}{} = {};", guard, name, formula(id));
  } else if (quantizes(group_, expr) && is_packed(id)) {
    pack_levels(name, expr);
  } else if (is_map(expr, ScalarOp::Select) && is_packed(id)) {
    append(code_, "{} = levels_or({}, {}, {});", name, lane_of(expr.args[0]), name_of(expr.args[1]),
           lane_of(expr.args[2]));
  } else if (is_packed(id)) {
    append(code_, "{}{} = load_pack<{}>({});", guard, name, lanes_.count,
           load_address(expr, false));
  } else {
    append(code_, "FOR(l, {}) {}{}.v[l] = {};", lanes_.count, guard, name, formula(id));
  }
  names_[id] = name;
}

void Site::provide(ExprId id, std::string name) { names_[id] = std::move(name); }

std::vector<ExprId> Site::evaluate_loads(const std::function<bool(const Expr&)>& is_wanted) {
  const std::vector<bool> is_late = mark_dependents(group_, [&](const Expr& expr) {
    return expr.kind >= Expr::Kind::Reduce || (expr.kind == Expr::Kind::Load && !is_wanted(expr));
  });
  uint32_t located = 0;
  for (size_t axis = 0; axis < starts_.size(); ++axis)
    located |= starts_[axis].empty() ? 0 : 1U << axis;
  std::vector<ExprId> loads;
  for (ExprId id = 0; id < std::ssize(group_.exprs); ++id) {
    const Expr& expr = group_.exprs[id];
    if (expr.kind != Expr::Kind::Load || is_late[id] || (expr.varies & ~located) != 0) continue;
    evaluate(id);
    loads.push_back(id);
  }
  return loads;
}

void Site::evaluate_constants() {
  evaluate_loads([&](const Expr& load) {
    return source_.problem().buffer(load.access.buffer).kind == plan::Buffer::Kind::Constant;
  });
}

void Site::store(const plan::Store& store, const std::string& condition) {
  evaluate(store.value);
  evaluate(store.shift);
  const bool has_lanes = !store.access.strides[lanes_.axis].is(0) || is_vector(store.shift);
  const int count = has_lanes ? lanes_.count : 1;
  append(code_, "{{\n  Lanes<{}, {}> values;", type_name(group_.exprs[store.value].dtype), count);
  append(code_, "  FOR(l, {}) values.v[l] = {};", count, lane_of(store.value));
  const std::string valid = has_lanes ? valid_lanes() : "1";
  const bool is_whole = has_lanes && is_contiguous(store.access, store.shift);
  if (is_whole) {
    const std::string to = address(store.access, store.shift, false);
    const std::string is_inside = fmt::format("{} && {} == {}", condition, valid, count);
    if (has_packed_levels(store.value)) {
      append(code_, "  writer.store_packed({}, {}, {});", to, name_of(store.value), is_inside);
    } else if (const Expr& value = group_.exprs[store.value];
               is_rectifier(group_, value) &&
               source_.problem().buffer(store.access.buffer).dtype == DType::F16) {
      // The conversion does that for nothing.
      append(code_, "  Lanes<f32, {0}> signed_values;\n  FOR(l, {0}) signed_values.v[l] = {1};",
             count, lane_of(value.args[0]));
      append(code_, "  writer.store_pack<true>({}, signed_values, {});", to, is_inside);
    } else {
      append(code_, "  writer.store_pack({}, values, {});", to, is_inside);
    }
  }
  if (!is_whole || has_tail_) {
    append(code_,
           "  if ({} && {} < {}) {{ FOR(l, {}) if (l < {}) writer.store({}, values.v[l]); }}",
           condition, valid, is_whole ? count : count + 1, count, valid,
           address(store.access, store.shift, true));
  }
  code_ += "}\n";
}

}  // namespace ingot::cuda
