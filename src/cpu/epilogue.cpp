#include "cpu/epilogue.h"

#include "cpu/arithmetic.h"

namespace ingot::cpu {
namespace {

using plan::Expr;
using plan::ExprId;

/// The address of an access, if it is to a plain F32 matrix.
std::optional<Address> as_matrix(const Binding& binding, const Tiling& tiling,
                                 const plan::Access& access) {
  Address address(binding, tiling, access);
  if (binding.schedule.buffers[access.buffer].dtype != DType::F32 || !address.is_matrix()) {
    return std::nullopt;
  }
  return address;
}

/// Whether `value_of` can work an expression out.
bool is_one_integer(const Binding& binding, ExprId id, int depth = 0) {
  constexpr int kDeepest = 6;
  const Expr& expr = binding.group.exprs[id];
  if (expr.dtype != DType::I64 || expr.varies != 0 || depth > kDeepest) return false;
  if (expr.kind == Expr::Kind::Load) {
    return expr.shift() == plan::kNoExpr && expr.condition() == plan::kNoExpr &&
           binding.schedule.buffers[expr.access.buffer].dtype == DType::I64;
  }
  if (expr.kind != Expr::Kind::Map)
    return expr.kind == Expr::Kind::Literal || expr.kind == Expr::Kind::Dim;
  using enum ir::ScalarOp;
  return (expr.op == Add || expr.op == Mul || expr.op == CheckIndex) &&
         is_one_integer(binding, expr.args[0], depth + 1) &&
         is_one_integer(binding, expr.args[1], depth + 1);
}

int64_t value_of(std::span<const Expr> exprs, ExprId id, Frame& frame) {
  const Expr& expr = exprs[id];
  if (expr.kind == Expr::Kind::Literal) return expr.integer;
  if (expr.kind == Expr::Kind::Dim) return expr.dim.evaluate(frame.bindings);
  if (expr.kind == Expr::Kind::Load) {
    return static_cast<const int64_t*>(
        frame.buffers[expr.access.buffer])[expr.access.offset.evaluate(frame.bindings)];
  }
  const int64_t a = value_of(exprs, expr.args[0], frame);
  const int64_t b = value_of(exprs, expr.args[1], frame);
  if (expr.op != ir::ScalarOp::CheckIndex)
    return expr.op == ir::ScalarOp::Add ? plus(a, b) : times(a, b);
  if (a >= -b && a < b) return a < 0 ? a + b : a;
  frame.bad_index = true;
  return 0;
}

template <class T>
simd::Matrix<T> matrix_at(const std::optional<Address>& address, const Frame& frame, int64_t row,
                          int64_t column) {
  if (!address) return {};
  const int64_t stride = address->rows.step();
  return {static_cast<T*>(frame.buffers[address->buffer]) + address->offset + row * stride + column,
          stride};
}

}  // namespace

Tiling matrix_tiling(const Binding& binding, int64_t block_columns) {
  const plan::Group& group = binding.group;
  const int column_axes = group.as<plan::MatMul>() ? group.as<plan::MatMul>()->column_axes
                                                   : group.as<plan::Conv>()->column_axes;
  Tiling tiling{binding(group.extents)};
  const auto rank = static_cast<int>(group.extents.size());
  for (int axis = 0; axis < rank; ++axis) {
    (axis < rank - column_axes ? tiling.rows : tiling.columns).push_back(axis);
  }
  tiling.tile_columns = block_columns;
  tiling.tile_rows = std::max<int64_t>(4, tile_elements(group, tiling.columns) / block_columns);
  return tiling;
}

Epilogue::Epilogue(const Binding& binding, int64_t block_columns, ScratchLayout& scratch)
    : exprs_(binding.group.exprs) {
  Tiling tiling = matrix_tiling(binding, block_columns);
  const ExprId reached = absorb(binding, tiling);
  const std::vector<plan::Store>& stores = binding.group.stores;
  if (stores.size() == 1 && stores[0].value == reached && stores[0].shift == plan::kNoExpr) {
    destination_ = as_matrix(binding, tiling, stores[0].access);
  }
  if (!destination_) {
    // A transposing store wants enough rows to fill cache lines.
    const auto transposes = [&](const plan::Store& store) {
      return Address(binding, tiling, store.access).columns.step() > 1;
    };
    if (std::ranges::any_of(stores, transposes)) tiling.tile_rows = round_up(tiling.tile_rows, 96);
    program_.emplace(binding, tiling, scratch, reached);
  }

  if (!exceeds_cache(tiling.count(kRows) * tiling.count(kColumns))) return;
  const auto note_stream = [&](const plan::Access& access, ExprId shift) {
    const std::optional<Address> address = as_matrix(binding, tiling, access);
    if (address && address->rows.varies() && shift == plan::kNoExpr) streams_.push_back(*address);
  };
  for (const Expr& expr : binding.group.exprs) {
    if (expr.kind == Expr::Kind::Load) note_stream(expr.access, expr.shift());
  }
  for (const plan::Store& store : stores) note_stream(store.access, store.shift);
}

/// Follows the sums through what the kernel can do itself, and returns the last such expression.
ExprId Epilogue::absorb(const Binding& binding, const Tiling& tiling) {
  const std::vector<Expr>& exprs = binding.group.exprs;
  const std::vector<int> uses = count_uses(binding.group);
  const auto sole_user = [&](ExprId id) -> ExprId {
    const auto user = std::ranges::find_if(
        exprs, [&](const Expr& expr) { return std::ranges::count(expr.args, id) > 0; });
    return uses[id] == 1 && user != exprs.end() ? user - exprs.begin() : plan::kNoExpr;
  };
  const auto sums = std::ranges::find(exprs, Expr::Kind::Accumulator, &Expr::kind);
  if (sums == exprs.end()) return plan::kNoExpr;
  auto reached = static_cast<ExprId>(sums - exprs.begin());

  for (ExprId next; (next = sole_user(reached)) != plan::kNoExpr; reached = next) {
    const Expr& add = exprs[next];
    if (add.kind != Expr::Kind::Map || add.op != ir::ScalarOp::Add) break;
    const Expr& load = exprs[add.args[add.args[0] == reached]];
    if (load.kind != Expr::Kind::Load || load.condition() != plan::kNoExpr) break;
    // A recurrence adds the part of a tensor that its round picks.
    const bool is_shifted = load.shift() != plan::kNoExpr;
    if (is_shifted && !is_one_integer(binding, load.shift())) break;
    const std::optional<Address> address = as_matrix(binding, tiling, load.access);
    std::optional<Address>& role =
        address && !address->rows.varies() && !bias_ && !is_shifted ? bias_ : residual_;
    if (!address || role) break;
    role = address;
    if (is_shifted) residual_shift_ = load.shift();
  }

  const ExprId unclamped = reached;
  for (ExprId next; (next = sole_user(reached)) != plan::kNoExpr; reached = next) {
    const Clamp clamp = match_clamp(binding.group, next);
    if (clamp.operand != unclamped) break;
    bounds_ = clamp.bounds;
  }
  return reached;
}

simd::Matrix<const float> Epilogue::bias(const Frame& frame, int64_t column) const {
  return matrix_at<const float>(bias_, frame, 0, column);
}

simd::Matrix<const float> Epilogue::residual(Frame& frame, int64_t row, int64_t column) const {
  if (residual_shift_ != plan::kNoExpr) column += value_of(exprs_, residual_shift_, frame);
  return matrix_at<const float>(residual_, frame, row, column);
}

simd::Matrix<float> Epilogue::destination(const Frame& frame, int64_t row, int64_t column) const {
  return matrix_at<float>(destination_, frame, row, column);
}

void Epilogue::look_ahead(simd::Lookahead& lookahead, const Frame& frame, const Tile& block,
                          int64_t lines, int64_t line_stride) const {
  for (const Address& address : streams_) {
    const int64_t stride = address.rows.step();
    const float* data = static_cast<const float*>(frame.buffers[address.buffer]) + address.offset +
                        block.row * stride + block.column;
    if (lines == 1) {
      lookahead.add(data, block.rows, block.columns, stride);
    } else if (stride == block.columns) {
      lookahead.add(data, lines, block.rows * stride, line_stride * stride);
    }
  }
}

void Epilogue::finish(Frame& frame, std::byte* scratch, const Tile& block, float* values) const {
  const int64_t step = program_->tiling().tile_rows;
  for (int64_t done = 0; done < block.rows; done += step) {
    Tile tile = block;
    tile.row += done;
    tile.rows = std::min(step, block.rows - done);
    if (tile.row_list) tile.row_list += done;
    program_->run(frame, scratch, tile, {values + done * block.columns, block.columns * 4});
  }
}

PixelEpilogue::PixelEpilogue(const Binding& binding, int64_t block_columns, ScratchLayout& scratch)
    : epilogue_(binding, block_columns, scratch),
      capacity_(std::max(kMaxPixels, epilogue_.tile_rows())),
      values_(scratch.take<float>(capacity_ * block_columns)),
      rows_(scratch.take<int64_t>(capacity_)),
      discarded_(scratch.take<float>(block_columns)) {}

const float* PixelEpilogue::zeros() {
  alignas(64) static constexpr std::array<float, kMaxColumns> kZeros{};
  return kZeros.data();
}

PixelEpilogue::Writer::Writer(const PixelEpilogue& owner, Frame& frame, std::byte* scratch,
                              int64_t column, int64_t columns)
    : owner_(owner),
      frame_(frame),
      scratch_(scratch),
      pending_{.column = column, .columns = columns},
      destination_(owner.epilogue_.destination(frame, 0, column)),
      residual_(owner.epilogue_.residual(frame, 0, column)) {
  const float* bias = owner.epilogue_.bias(frame, column).data;
  pixels_ = {results_.data(), residual_.data ? residuals_.data() : nullptr, bias ? bias : zeros()};
  if (owner.epilogue_.bounds()) pixels_.bounds = *owner.epilogue_.bounds();
}

const simd::Pixels& PixelEpilogue::Writer::next(std::span<const int64_t> rows) {
  if (pending_.rows + std::ssize(rows) > owner_.capacity_) flush();
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i] == kNoPixel) {
      results_[i] = piece_at<float>(scratch_, owner_.discarded_);
      residuals_[i] = zeros();
      continue;
    }
    if (residual_.data) residuals_[i] = residual_.data + rows[i] * residual_.stride;
    if (destination_.data) {
      results_[i] = destination_.data + rows[i] * destination_.stride;
    } else {
      results_[i] = piece_at<float>(scratch_, owner_.values_) + pending_.rows * pending_.columns;
      piece_at<int64_t>(scratch_, owner_.rows_)[pending_.rows++] = rows[i];
    }
  }
  return pixels_;
}

void PixelEpilogue::Writer::flush() {
  if (pending_.rows == 0) return;
  const std::span rows(piece_at<int64_t>(scratch_, owner_.rows_), pending_.rows);
  const auto has_gap = [](int64_t a, int64_t b) { return b != a + 1; };
  pending_.row = rows[0];
  pending_.row_list =
      std::ranges::adjacent_find(rows, has_gap) == rows.end() ? nullptr : rows.data();
  owner_.epilogue_.finish(frame_, scratch_, pending_, piece_at<float>(scratch_, owner_.values_));
  pending_.rows = 0;
}

}  // namespace ingot::cpu
