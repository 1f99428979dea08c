#include "support/run_schedule.h"

#include <ingot/error.h>

#include <algorithm>
#include <cstring>

#include "ir/elements.h"
#include "ir/interpreter_parts.h"
#include "ir/ops.h"

namespace ingot::test {
namespace {

using ir::ScalarOp;
using ir::reference::count_of;
using ir::reference::Extents;
using ir::reference::offsets_of;
using plan::Expr;
using plan::kNoExpr;

Tensor convert(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  const ir::Value source = ir::input(0, x.dtype(), ir::to_shape(x.shape()));
  return ir::interpret(*ir::cast(source, dtype), {&x, 1});
}

/// Each expression is evaluated for all positions at once, as a vector.
class Runner {
 public:
  Runner(const plan::Schedule& schedule, std::span<const Tensor> inputs, ir::Bindings bindings)
      : schedule_(schedule), bindings_(bindings) {
    for (const plan::Buffer& buffer : schedule.buffers) {
      const int64_t size = buffer.size.evaluate(bindings);
      const bool is_input = buffer.kind == plan::Buffer::Kind::Input;
      Memory& memory = memories_.emplace_back();
      memory.tensor = is_input          ? inputs[buffer.position]
                      : buffer.constant ? evaluate(buffer.constant)
                                        : Tensor(buffer.dtype, {size});
      memory.writer.assign(size, is_input || buffer.constant ? kGiven : kUnwritten);
    }
  }

  std::vector<Tensor> run() {
    for (group_ = 0; group_ < std::ssize(schedule_.groups); ++group_) run(schedule_.groups[group_]);
    std::vector<Tensor> outputs;
    for (size_t i = 0; i < memories_.size(); ++i) {
      const plan::Buffer& buffer = schedule_.buffers[i];
      if (buffer.kind != plan::Buffer::Kind::Output) continue;
      check(std::ranges::count(memories_[i].writer, kUnwritten) == 0,
            "leaves an output incomplete");
      outputs.resize(std::max<size_t>(outputs.size(), buffer.position + 1));
      outputs[buffer.position] = memories_[i].tensor;
    }
    return outputs;
  }

 private:
  static constexpr int kUnwritten = -2;
  static constexpr int kGiven = -1;
  static constexpr int64_t kSkipped = INT64_MIN;

  struct Memory {
    Tensor tensor;
    std::vector<int> writer;  // Of each element.
  };

  static Tensor evaluate(const ir::Value& constant) {
    return ir::interpret(ir::Graph{{}, {constant}}, {})[0];
  }

  void check(bool holds, const char* fault) const {
    if (!holds) throw Error("group " + std::to_string(group_) + " " + fault);
  }

  std::vector<int64_t> offsets(const plan::Access& access, const Extents& extents) const {
    return offsets_of(extents, ir::evaluate(access.strides, bindings_),
                      access.offset.evaluate(bindings_));
  }

  static char* element(const Tensor& tensor, int64_t offset) {
    return static_cast<char*>(tensor.data()) + offset * size_of(tensor.dtype());
  }

  Tensor read(int buffer, const std::vector<int64_t>& where, DType dtype) const {
    const Memory& memory = memories_[buffer];
    Tensor result(memory.tensor.dtype(), {std::ssize(where)});
    std::memset(result.data(), 0, result.bytes());
    for (int64_t i = 0; i < std::ssize(where); ++i) {
      if (where[i] == kSkipped) continue;
      check(where[i] >= 0 && where[i] < std::ssize(memory.writer), "reads out of bounds");
      check(memory.writer[where[i]] != kUnwritten, "reads what no earlier group wrote");
      std::memcpy(element(result, i), element(memory.tensor, where[i]), size_of(result.dtype()));
    }
    return convert(result, dtype);
  }

  void write(int buffer, const std::vector<int64_t>& where, const Tensor& values) {
    Memory& memory = memories_[buffer];
    const Tensor stored = convert(values, memory.tensor.dtype());
    for (int64_t i = 0; i < std::ssize(where); ++i) {
      if (where[i] == kSkipped) continue;
      check(where[i] >= 0 && where[i] < std::ssize(memory.writer), "writes out of bounds");
      check(memory.writer[where[i]] == kUnwritten, "writes an element twice");
      memory.writer[where[i]] = group_;
      std::memcpy(element(memory.tensor, where[i]), element(stored, i), size_of(stored.dtype()));
    }
  }

  /// Builds a primitive on the operands, and interprets it.
  template <class Build>
  static Tensor compute(const std::vector<Tensor>& operands, Build build) {
    ir::Graph graph;
    for (const Tensor& x : operands) {
      graph.inputs.push_back(
          ir::input(static_cast<int>(graph.inputs.size()), x.dtype(), ir::to_shape(x.shape())));
    }
    graph.outputs = {build(graph.inputs)};
    const Tensor result = ir::interpret(graph, operands)[0];
    return result.reshaped({result.size()});
  }

  Tensor anchor(const plan::Group& group) const {
    std::vector<Tensor> operands;
    const auto* attention = group.as<plan::Attention>();
    for (const plan::Operand* operand : plan::operands_of(group)) {
      const bool is_bias = operands.size() == 3;
      const DType dtype = operands.empty() ? group.operand_type : plan::weight_type(group);
      const DType wide = size_of(dtype) == 2 && is_float(dtype) ? DType::F32 : dtype;
      check(operand->constant ||
                schedule_.buffers[operand->access.buffer].dtype == (is_bias ? DType::F32 : dtype),
            "has an operand of the wrong type");
      const Extents shape = ir::evaluate(operand->shape, bindings_);
      const Tensor x = operand->constant
                           ? convert(convert(evaluate(operand->constant), dtype), wide)
                           : read(operand->access.buffer, offsets(operand->access, shape), wide);
      operands.push_back(x.reshaped(shape));
    }
    return compute(operands, [&](const std::vector<ir::Value>& x) {
      if (const auto* conv = group.as<plan::Conv>()) return ir::conv(x[0], x[1], conv->attributes);
      if (!attention) return ir::matmul(x[0], x[1]);
      return ir::attention(x[0], x[1], x[2], x.size() > 3 ? x[3] : nullptr, attention->attributes);
    });
  }

  Tensor row_moment(const plan::Operand& a, bool of_squares) const {
    const Extents shape = ir::evaluate(a.shape, bindings_);
    const Tensor rows = read(a.access.buffer, offsets(a.access, shape), DType::F32).reshaped(shape);
    return compute({rows}, [&](const std::vector<ir::Value>& x) {
      const ir::Value sums = ir::reduce(ir::ReduceOp::Sum, of_squares ? x[0] * x[0] : x[0], {2});
      return ir::broadcast(sums, {shape[0], shape[1], row_length_});
    });
  }

  std::vector<int64_t> shifted(const plan::Access& access, plan::ExprId shift) const {
    std::vector<int64_t> where = offsets(access, extents_);
    if (shift != kNoExpr) {
      std::ranges::transform(where, values_[shift].values<int64_t>(), where.begin(), std::plus());
    }
    return where;
  }

  Tensor value_of(const plan::Group& group, const Expr& expr) const {
    const int64_t count = count_of(extents_);
    const auto integers = [&](const std::vector<int64_t>& values) {
      return ir::from_integers(expr.dtype, {count}, values);
    };
    std::vector<Tensor> args;
    for (plan::ExprId arg : expr.args) {
      if (arg != kNoExpr) args.push_back(values_[arg]);
    }
    switch (expr.kind) {
      case Expr::Kind::Literal:
        if (!is_float(expr.dtype)) return integers(std::vector(count, expr.integer));
        return ir::from_reals(expr.dtype, {count}, std::vector(count, expr.real));
      case Expr::Kind::Dim:
        return integers(std::vector(count, expr.dim.evaluate(bindings_)));
      case Expr::Kind::Position: {
        Extents strides(extents_.size());
        strides[expr.axis] = 1;
        return integers(offsets_of(extents_, strides));
      }
      case Expr::Kind::Load: {
        std::vector<int64_t> where = shifted(expr.access, expr.shift());
        for (int64_t i = 0; i < count && expr.condition() != kNoExpr; ++i) {
          if (values_[expr.condition()].values<uint8_t>()[i] == 0) where[i] = kSkipped;
        }
        return read(expr.access.buffer, where, expr.dtype);
      }
      case Expr::Kind::Map:
        return compute(args, [&](const std::vector<ir::Value>& x) {
          if (expr.op == ScalarOp::Cast) return ir::cast(x[0], expr.dtype);
          return expr.op == ScalarOp::Bitcast ? ir::bitcast(x[0], expr.dtype) : ir::map(expr.op, x);
        });
      case Expr::Kind::Reduce:
        return compute(args, [&](const std::vector<ir::Value>& x) {
          const ir::Shape rows = {count / row_length_, row_length_};
          return ir::broadcast(ir::reduce(expr.reduce, ir::reshape(x[0], rows), {1}), rows);
        });
      case Expr::Kind::RowSum:
      case Expr::Kind::RowSquares:
        return row_moment(group.as<plan::MatMul>()->a, expr.kind == Expr::Kind::RowSquares);
      case Expr::Kind::Accumulator:
        break;
    }
    return anchor(group);
  }

  void run(const plan::Group& group) {
    if (const auto* attention = group.as<plan::Attention>()) {
      const plan::Operand& result = attention->result;
      return write(result.access.buffer,
                   offsets(result.access, ir::evaluate(result.shape, bindings_)), anchor(group));
    }
    if (const auto* opaque = group.as<plan::Opaque>()) return run(*opaque);

    extents_ = ir::evaluate(group.extents, bindings_);
    const auto* rows = group.as<plan::Rows>();
    const auto* matmul = group.as<plan::MatMul>();
    const int row_axes = rows ? rows->reduced_axes : matmul ? matmul->column_axes : 0;
    row_length_ = count_of(std::span(extents_).last(row_axes));
    values_.clear();
    for (const Expr& expr : group.exprs) values_.push_back(value_of(group, expr));
    for (const plan::Store& store : group.stores) {
      std::vector<int64_t> where = shifted(store.access, store.shift);
      for (int64_t i = 0; i < std::ssize(where) && store.once_a_row; ++i) {
        if (i % row_length_ != 0) where[i] = kSkipped;
      }
      write(store.access.buffer, where, values_[store.value]);
    }
  }

  void run(const plan::Opaque& opaque) {
    std::vector<Tensor> operands;
    for (size_t i = 0; i < opaque.operands.size(); ++i) {
      const ir::Node& operand = *opaque.node->inputs[i];
      const Extents shape = ir::evaluate(operand.shape, bindings_);
      operands.push_back(read(opaque.operands[i], offsets_of({count_of(shape)}, {1}), operand.dtype)
                             .reshaped(shape));
    }
    const Tensor result = ir::interpret(*opaque.node, operands, bindings_);
    write(opaque.result, offsets_of({result.size()}, {1}), result);
  }

  const plan::Schedule& schedule_;
  ir::Bindings bindings_;
  std::vector<Memory> memories_;
  int group_ = 0;
  Extents extents_;
  int64_t row_length_ = 1;
  std::vector<Tensor> values_;
};

}  // namespace

std::vector<Tensor> run_schedule(const plan::Schedule& schedule, std::span<const Tensor> inputs,
                                 ir::Bindings bindings) {
  return Runner(schedule, inputs, bindings).run();
}

}  // namespace ingot::test
