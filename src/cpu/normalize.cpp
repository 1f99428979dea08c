#include "cpu/normalize.h"

#include <algorithm>

#include "cpu/narrow/narrow.h"
#include "cpu/steps.h"
#include "ir/ops.h"

namespace ingot::cpu {
namespace {

namespace prim = ir::prim;
using plan::Access;
using plan::Buffer;
using plan::Expr;
using plan::Group;
using plan::Operand;

std::vector<ir::Dim> dense_strides(const ir::Shape& shape) {
  std::vector<ir::Dim> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

bool is_dense_along(const Operand& operand, size_t axis) {
  return operand.access.strides[axis].is(1) || operand.shape[axis].is(1);
}

bool runs_as_f32(DType dtype) { return is_float(dtype) && dtype != DType::F64; }

Expr load_of(const Access& access, DType dtype) {
  Expr load{.kind = Expr::Kind::Load, .dtype = dtype, .access = access};
  for (size_t axis = 0; axis < access.strides.size(); ++axis) {
    if (!access.strides[axis].is(0)) load.varies |= 1U << axis;
  }
  return load;
}

ir::Value placeholder(ir::Primitive primitive, DType dtype, ir::Shape shape,
                      std::vector<ir::Value> inputs = {}) {
  auto node = std::make_shared<ir::Node>();
  node->primitive = std::move(primitive);
  node->inputs = std::move(inputs);
  node->dtype = dtype;
  node->shape = std::move(shape);
  return node;
}

/// If a group copies F32 matrices [count, rows, columns] to their transposes, those three extents.
std::optional<ir::Shape> transposed_matrices(const plan::Schedule& schedule, const Group& group) {
  if (!group.as<plan::Pointwise>() || group.exprs.size() != 1 || group.stores.size() != 1 ||
      group.exprs[0].kind != Expr::Kind::Load || group.extents.size() < 2 ||
      group.extents.size() > 3) {
    return std::nullopt;
  }
  const ir::Dim& rows = group.extents.back();
  const ir::Dim& columns = group.extents.end()[-2];
  std::vector<ir::Dim> swapped = {1, columns};
  if (group.extents.size() == 3) swapped.insert(swapped.begin(), rows * columns);
  const auto is_whole = [&](const Access& access, const std::vector<ir::Dim>& strides) {
    return access.offset.is(0) && ir::same(access.strides, strides) &&
           schedule.buffers[access.buffer].dtype == DType::F32;
  };
  if (!is_whole(group.exprs[0].access, swapped) ||
      !is_whole(group.stores[0].access, dense_strides(group.extents))) {
    return std::nullopt;
  }
  return ir::Shape{group.extents.size() == 3 ? group.extents[0] : 1, rows, columns};
}

/// One group for a running sum between a transposition and its inverse, if these start at `first`.
std::optional<Group> scan_down_columns(const plan::Schedule& schedule, size_t first) {
  if (first + 3 > schedule.groups.size()) return std::nullopt;
  const Group* groups = &schedule.groups[first];
  const auto* opaque = groups[1].as<plan::Opaque>();
  const auto* scan = opaque ? opaque->node->as<prim::Scan>() : nullptr;
  if (!scan || scan->op != ir::ReduceOp::Sum) return std::nullopt;
  const std::optional<ir::Shape> before = transposed_matrices(schedule, groups[0]);
  const std::optional<ir::Shape> after = transposed_matrices(schedule, groups[2]);
  const auto has_one_reader = [&](int buffer) {
    return schedule.buffers[buffer].kind == Buffer::Kind::Arena &&
           std::ranges::count_if(schedule.groups, [&](const Group& group) {
             return std::ranges::count(buffers_read(group), buffer) > 0;
           }) == 1;
  };
  if (!before || !after || !ir::same(*before, ir::Shape{(*after)[0], (*after)[2], (*after)[1]}) ||
      !ir::same((*before)[1], opaque->node->shape.back()) ||
      !ir::same(ir::product(*before), opaque->node->size()) ||
      groups[0].stores[0].access.buffer != opaque->operands[0] ||
      groups[2].exprs[0].access.buffer != opaque->result || !has_one_reader(opaque->operands[0]) ||
      !has_one_reader(opaque->result)) {
    return std::nullopt;
  }
  return Group{
      plan::Opaque{
          opaque->node, {groups[0].exprs[0].access.buffer}, groups[2].stores[0].access.buffer},
      *before};
}

/// The axes of a group that go through the images and the channels of a channels-first tensor.
struct Planes {
  int outer_axis = -1;
  int axis = -1;

  bool operator==(const Planes&) const = default;
};

/// If an expression loads from a computed place that is the same in all planes of a whole buffer.
std::optional<Planes> planes_sampled(const plan::Schedule& schedule, const Group& group,
                                     const Expr& load) {
  constexpr int64_t kFewest = 16;
  if (load.kind != Expr::Kind::Load || load.shift() == plan::kNoExpr || !load.access.offset.is(0)) {
    return std::nullopt;
  }
  const std::vector<ir::Dim>& strides = load.access.strides;
  Planes planes;
  for (int axis = 0; axis < std::ssize(strides); ++axis) {
    if (strides[axis].is(0)) continue;
    if (planes.outer_axis >= 0) return std::nullopt;
    planes = {planes.axis, axis};
  }
  if (planes.axis < 0) return std::nullopt;
  const auto span_of = [&](int axis) { return strides[axis] * group.extents[axis]; };
  const Buffer& buffer = schedule.buffers[load.access.buffer];
  const bool is_whole = planes.outer_axis < 0
                            ? ir::same(span_of(planes.axis), buffer.size)
                            : ir::same(span_of(planes.axis), strides[planes.outer_axis]) &&
                                  ir::same(span_of(planes.outer_axis), buffer.size);
  const uint32_t varies = group.exprs[load.shift()].varies;
  const bool suits = is_whole && buffer.dtype == DType::F32 && varies != 0 &&
                     (varies >> planes.axis & 1) == 0 && strides[planes.axis].hint() >= kFewest &&
                     group.extents[planes.axis].hint() >= kFewest;
  return suits ? std::optional(planes) : std::nullopt;
}

/// Gives the chosen loads another access, and multiplies their shifts.
template <class Chosen>
void redirect_loads(Group& group, const Chosen& is_chosen, const Access& access,
                    const ir::Dim& factor) {
  std::vector<Expr> exprs = {{.kind = Expr::Kind::Dim, .dtype = DType::I64, .dim = factor}};
  std::vector<plan::ExprId> new_ids;
  const auto renumber = [&](plan::ExprId& id) {
    if (id != plan::kNoExpr) id = new_ids[id];
  };
  for (const Expr& old : group.exprs) {
    Expr expr = old;
    std::ranges::for_each(expr.args, renumber);
    if (is_chosen(old)) {
      exprs.push_back({.kind = Expr::Kind::Map,
                       .dtype = DType::I64,
                       .op = ir::ScalarOp::Mul,
                       .args = {expr.shift(), 0, plan::kNoExpr},
                       .varies = exprs[expr.shift()].varies});
      expr.args[0] = static_cast<plan::ExprId>(exprs.size() - 1);
      expr.access = access;
    }
    new_ids.push_back(static_cast<plan::ExprId>(exprs.size()));
    exprs.push_back(std::move(expr));
  }
  for (plan::Store& store : group.stores) {
    renumber(store.value);
    renumber(store.shift);
  }
  group.exprs = std::move(exprs);
}

class Normalizer {
 public:
  explicit Normalizer(const plan::Schedule& schedule) : result_{{schedule.buffers, {}}, {}} {
    for (int source = 0; source < std::ssize(schedule.groups); ++source) {
      if (std::optional<Group> scan = scan_down_columns(schedule, source)) {
        result_.schedule.groups.push_back(std::move(*scan));
        result_.sources.push_back(source + 1);
        source += 2;
        continue;
      }
      add(schedule.groups[source]);
      result_.sources.resize(result_.schedule.groups.size(), source);
    }
  }

  NormalizedSchedule take() { return std::move(result_); }

 private:
  void add(Group group) {
    if (auto* attention = std::get_if<plan::Attention>(&group.kind)) {
      return add_attention(group, *attention);
    }
    if (auto* matmul = std::get_if<plan::MatMul>(&group.kind)) {
      const ir::Shape result = {matmul->a.shape[0], matmul->a.shape[1], matmul->b.shape[1]};
      prepare_contraction(group, prim::MatMul{}, matmul->a, matmul->b, result);
    } else if (auto* conv = std::get_if<plan::Conv>(&group.kind)) {
      prepare_contraction(group, conv->attributes, conv->x, conv->w, conv->result);
    } else {
      interleave_planes(group);
    }
    result_.schedule.groups.push_back(std::move(group));
  }

  /// Where a group samples all planes of a tensor at the same places, and often, it reads a
  /// channels-last copy instead. Each sample is then a run of whole vectors.
  void interleave_planes(Group& group) {
    constexpr int64_t kSamplesOfEach = 2;
    for (size_t id = 0; id < group.exprs.size(); ++id) {
      const std::optional<Planes> planes = planes_sampled(result_.schedule, group, group.exprs[id]);
      if (!planes) continue;
      const Access from = group.exprs[id].access;
      const auto is_alike = [&](const Expr& expr) {
        return planes_sampled(result_.schedule, group, expr) == planes &&
               expr.access.buffer == from.buffer && ir::same(expr.access.strides, from.strides);
      };
      const ir::Dim& channels = group.extents[planes->axis];
      const ir::Dim& pixels = from.strides[planes->axis];
      const ir::Shape shape = {planes->outer_axis < 0 ? 1 : group.extents[planes->outer_axis],
                               pixels, channels};
      if (std::ranges::count_if(group.exprs, is_alike) * ir::product(group.extents).hint() <
          kSamplesOfEach * ir::product(shape).hint()) {
        continue;
      }
      Access copy = new_buffer(shape, DType::F32);
      add_copy(shape, {from.buffer, 0, {pixels * channels, 1, pixels}}, copy, DType::F32);
      copy.strides = from.strides;
      copy.strides[planes->axis] = 1;
      redirect_loads(group, is_alike, copy, channels);
    }
  }

  void add_attention(Group& group, plan::Attention& attention) {
    const ir::Primitive anchor = attention.attributes;
    if (attention.bias) prepare(anchor, 3, *attention.bias);
    if (narrow::attends_in_bf16(result_.schedule, attention)) {
      return result_.schedule.groups.push_back(group);
    }
    prepare(anchor, 0, attention.q);
    prepare(anchor, 1, attention.k);
    prepare(anchor, 2, attention.v);
    const Operand result = attention.result;
    const bool needs_copy = !is_usable(anchor, -1, result);
    if (needs_copy) attention.result.access = new_buffer(result.shape, DType::F32);
    result_.schedule.groups.push_back(group);
    if (needs_copy) add_copy(result.shape, attention.result.access, result.access, DType::F32);
  }

  void prepare_contraction(Group& group, const ir::Primitive& anchor, Operand& x, Operand& w,
                           const ir::Shape& result) {
    const DType dtype = group.operand_type;
    if (narrow::has_kernel(group) && has_usable_strides(anchor, 0, x)) return;
    if (runs_as_f32(dtype)) {
      group.operand_type = DType::F32;
      const auto* conv = std::get_if<prim::Conv>(&anchor);
      const bool stays = conv && w.constant && can_run_on_planes(*conv, w.shape) &&
                         result_.schedule.buffers[x.access.buffer].dtype == DType::F32;
      if (!stays) prepare(anchor, 0, x);
      if (!w.constant) return prepare(anchor, 1, w);
      w.constant = ir::cast(ir::cast(w.constant, dtype), DType::F32);
      return;
    }
    const DType weights = plan::weight_type(group);
    const DType sum_type = size_of(dtype) == 1 ? DType::I32 : dtype;
    const Access sums = new_buffer(group.extents, sum_type);
    Group product;
    product.kind = plan::Opaque{placeholder(anchor, sum_type, result,
                                            {placeholder(prim::Input{0}, dtype, x.shape),
                                             placeholder(prim::Input{1}, weights, w.shape)}),
                                {dense_copy(x, dtype).buffer, dense_copy(w, weights).buffer},
                                sums.buffer};
    result_.schedule.groups.push_back(std::move(product));
    group.kind = plan::Pointwise{};
    for (Expr& expr : group.exprs) {
      if (expr.kind == Expr::Kind::Accumulator) expr = load_of(sums, sum_type);
    }
  }

  bool is_usable(const ir::Primitive& anchor, int position, const Operand& operand) const {
    return !operand.constant &&
           result_.schedule.buffers[operand.access.buffer].dtype == DType::F32 &&
           has_usable_strides(anchor, position, operand);
  }

  void prepare(const ir::Primitive& anchor, int position, Operand& operand) {
    if (is_usable(anchor, position, operand)) return;
    operand = {operand.shape, dense_copy(operand, DType::F32), nullptr};
  }

  Access dense_copy(const Operand& operand, DType dtype) {
    Access copy = new_buffer(operand.shape, dtype);
    if (operand.constant) {
      Buffer& buffer = result_.schedule.buffers[copy.buffer];
      buffer.kind = Buffer::Kind::Constant;
      buffer.constant = ir::cast(operand.constant, dtype);
    } else {
      add_copy(operand.shape, operand.access, copy, dtype);
    }
    return copy;
  }

  Access new_buffer(const ir::Shape& shape, DType dtype) {
    result_.schedule.buffers.push_back({Buffer::Kind::Arena, dtype, ir::product(shape)});
    return {static_cast<int>(result_.schedule.buffers.size() - 1), 0, dense_strides(shape)};
  }

  void add_copy(const ir::Shape& shape, const Access& from, const Access& to, DType dtype) {
    result_.schedule.groups.push_back(
        {plan::Pointwise{}, shape, {load_of(from, dtype)}, {{.value = 0, .access = to}}});
  }

  NormalizedSchedule result_;
};

}  // namespace

bool has_usable_strides(const ir::Primitive& anchor, int position, const Operand& operand) {
  if (position == 1 && std::holds_alternative<prim::Conv>(anchor)) {
    return ir::same(operand.access.strides, dense_strides(operand.shape));
  }
  // What gets packed into panels may as well be dense along its other axis.
  const bool is_packed = position == 1 || position == 2;
  return is_dense_along(operand, operand.shape.size() - 1) ||
         (is_packed && operand.access.strides[1].is(1));
}

NormalizedSchedule normalize_anchors(const plan::Schedule& schedule) {
  return Normalizer(schedule).take();
}

}  // namespace ingot::cpu
