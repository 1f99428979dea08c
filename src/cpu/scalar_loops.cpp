#include "cpu/scalar_loops.h"

#include <hwy/base.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "cpu/arithmetic.h"
#include "ir/scalar_math.h"

namespace ingot::cpu {
namespace {

using ir::ReduceOp;
using ir::ScalarOp;
using simd::View;

struct Loop {
  const View* operands;
  const View& result;
  int64_t rows;
  int64_t columns;

  template <class In, class Function>
  void unary(Function function) const {
    using Out = decltype(function(In{}));
    const int64_t step = !operands[0].splat;
    for (int64_t r = 0; r < rows; ++r) {
      const In* a = operands[0].row<const In>(r);
      Out* out = result.row<Out>(r);
#pragma GCC unroll 2
      for (Out* end = out + columns; out != end; ++out, a += step) *out = function(*a);
    }
  }

  template <class In, class Function>
  void binary(Function function) const {
    using Out = decltype(function(In{}, In{}));
    const int64_t a_step = !operands[0].splat;
    const int64_t b_step = !operands[1].splat;
    for (int64_t r = 0; r < rows; ++r) {
      const In* a = operands[0].row<const In>(r);
      const In* b = operands[1].row<const In>(r);
      Out* out = result.row<Out>(r);
      for (Out* end = out + columns; out != end; ++out, a += a_step, b += b_step) {
        *out = function(*a, *b);
      }
    }
  }

  template <class T>
  void select() const {
    const int64_t steps[] = {!operands[0].splat, !operands[1].splat, !operands[2].splat};
    for (int64_t r = 0; r < rows; ++r) {
      const auto* condition = operands[0].row<const uint8_t>(r);
      const T* yes = operands[1].row<const T>(r);
      const T* no = operands[2].row<const T>(r);
      T* out = result.row<T>(r);
      for (int64_t c = 0; c < columns; ++c) {
        const T chosen = -static_cast<T>(condition[c * steps[0]] != 0);  // Spares a branch.
        out[c] = (yes[c * steps[1]] & chosen) | (no[c * steps[2]] & ~chosen);
      }
    }
  }
};

template <class T>
void divide(ScalarOp op, DType dtype, const Loop& loop) {
  const auto exactly = [=](T a, T b) -> T {
    return ir::apply(op, dtype, static_cast<int64_t>(a), static_cast<int64_t>(b));
  };
  const View& divisors = loop.operands[1];
  const bool has_one_divisor = divisors.splat && !divisors.row_table && divisors.row_bytes == 0;
  if (has_one_divisor && *divisors.row<const T>(0) > 0) {
    const hwy::Divisor64 by(*divisors.row<const T>(0));
    return loop.binary<T>([=](T a, T b) -> T {
      if (std::cmp_less(a, 0)) return exactly(a, b);
      return op == ScalarOp::Rem ? by.Remainder(a) : by.Divide(a);
    });
  }
  loop.binary<T>([=](T a, T b) -> T {
    if (b > 0 && op == ScalarOp::Rem) return a % b;
    return b > 0 && (op == ScalarOp::Div || a > 0) ? a / b : exactly(a, b);
  });
}

/// The cheap operations get a loop of their own.
template <class T>
bool map_common(ScalarOp op, DType dtype, const Loop& loop) {
  const auto binary = [&](auto function) {
    loop.binary<T>(function);
    return true;
  };
  if (op == ScalarOp::Add) return binary([](T a, T b) { return plus(a, b); });
  if (op == ScalarOp::Sub) return binary([](T a, T b) { return plus(a, times(b, T(-1))); });
  if (op == ScalarOp::Mul) return binary([](T a, T b) { return times(a, b); });
  if (op == ScalarOp::Min) return binary([](T a, T b) { return beats<false>(a, b) ? a : b; });
  if (op == ScalarOp::Max) return binary([](T a, T b) { return beats<true>(a, b) ? a : b; });
  if (op == ScalarOp::Equal) return binary([](T a, T b) { return a == b; });
  if (op == ScalarOp::Less) return binary([](T a, T b) { return a < b; });
  if (op == ScalarOp::LessEqual) return binary([](T a, T b) { return a <= b; });
  if constexpr (std::is_integral_v<T>) {
    if (op == ScalarOp::And) return binary([](T a, T b) -> T { return a & b; });
    if (op == ScalarOp::Or) return binary([](T a, T b) -> T { return a | b; });
    if (op == ScalarOp::Xor) return binary([](T a, T b) -> T { return a ^ b; });
    if (op == ScalarOp::Div || op == ScalarOp::FloorDiv || op == ScalarOp::Rem) {
      divide<T>(op, dtype, loop);
      return true;
    }
  }
  return false;
}

template <class T>
void map_arithmetic(ScalarOp op, DType dtype, const Loop& loop) {
  if (map_common<T>(op, dtype, loop)) return;
  using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
  const auto apply = [=](T a, T b) {
    return static_cast<T>(ir::apply(op, dtype, static_cast<Wide>(a), static_cast<Wide>(b)));
  };
  if (op == ScalarOp::IsNan) return loop.unary<T>([](T a) { return std::isnan(a); });
  if constexpr (std::is_same_v<T, float>) {
    if (op == ScalarOp::Pow) return loop.binary<T>([](T a, T b) { return std::pow(a, b); });
  }
  if (ir::arity(op) == 1) return loop.unary<T>([=](T a) { return apply(a, 0); });
  loop.binary<T>(apply);
}

/// As in the reference interpreter, a float reaches 16 or 32 bits by way of I64, and so wraps.
template <class To, class From>
To cast(From value) {
  if constexpr (std::is_integral_v<To> && (sizeof(To) == 2 || sizeof(To) == 4)) {
    return static_cast<To>(ir::convert<int64_t>(value));
  } else {
    return ir::convert<To>(value);
  }
}

template <class T>
T identity_of(ReduceOp op) {
  using Limits = std::numeric_limits<T>;
  if (op == ReduceOp::Sum || op == ReduceOp::Prod) return op == ReduceOp::Prod;
  const bool seeks_largest = op == ReduceOp::Max || op == ReduceOp::ArgMax;
  if constexpr (Limits::has_infinity) return (seeks_largest ? -1 : 1) * Limits::infinity();
  return seeks_largest ? Limits::min() : Limits::max();
}

void fold_best_of_rows(bool largest, const View& x, Running running, int64_t rows, int64_t columns,
                       int64_t position) {
  const auto find_best = simd::elementwise().find_best;
  auto* values = static_cast<float*>(running.values);
  for (int64_t r = 0; r < rows; ++r) {
    const auto* row = x.row<const float>(r);
    const int64_t best = find_best(largest, row, columns);
    if (largest ? beats<true>(row[best], values[r]) : beats<false>(row[best], values[r])) {
      values[r] = row[best];
      running.positions[r] = position + best;
    }
  }
}

}  // namespace

void scalar_map(ScalarOp op, DType from, DType to, const View* operands, const View& result,
                int64_t rows, int64_t columns) {
  const Loop loop{operands, result, rows, columns};
  if (op == ScalarOp::Select) {
    visit_bits(to, [&]<class T>(T) { loop.select<T>(); });
  } else if (op == ScalarOp::Bitcast || (op == ScalarOp::Cast && from == to)) {
    visit_bits(to, [&]<class T>(T) { loop.unary<T>([](T a) { return a; }); });
  } else if (op == ScalarOp::Cast) {
    ir::visit_type(from, [&]<class From>(From) {
      ir::visit_type(to,
                     [&]<class To>(To) { loop.unary<From>([](From a) { return cast<To>(a); }); });
    });
  } else {
    visit_arithmetic(from, [&]<class T>(T) { map_arithmetic<T>(op, from, loop); });
  }
}

void start_fold(ReduceOp op, DType dtype, Running running, int64_t count) {
  visit_arithmetic(dtype, [&]<class T>(T) {
    const bool is_all = dtype == DType::Bool && op == ReduceOp::Min;
    std::fill_n(static_cast<T*>(running.values), count, is_all ? T{1} : identity_of<T>(op));
  });
  if (ir::gives_position(op)) std::fill_n(running.positions, count, 0);
}

void scalar_fold(ReduceOp op, DType dtype, simd::Fold how, const View& x, Running running,
                 int64_t rows, int64_t columns, int64_t position) {
  const bool along_columns = how == simd::Fold::EachRow;
  const bool along_rows = how == simd::Fold::EachColumn;
  const int64_t row_step = along_columns ? 1 : (along_rows ? 0 : columns);
  if (dtype == DType::F32 && ir::gives_position(op)) {
    const bool largest = op == ReduceOp::ArgMax;
    if (along_columns) return fold_best_of_rows(largest, x, running, rows, columns, position);
    const auto keep_best = simd::elementwise().keep_best;
    for (int64_t r = 0; r < rows; ++r) {
      keep_best(largest, x.row<const float>(r), columns, position + (along_rows ? r : 0),
                static_cast<float*>(running.values) + r * row_step,
                running.positions + r * row_step);
    }
    return;
  }
  visit_arithmetic(dtype, [&]<class T>(T) {
    T* values = static_cast<T*>(running.values);
    const auto each = [&](auto combine) {
      for (int64_t r = 0; r < rows; ++r) {
        const T* row = x.row<const T>(r);
        for (int64_t c = 0; c < columns; ++c) {
          combine(row[c], r * row_step + (along_columns ? 0 : c),
                  position + (along_columns ? c : (along_rows ? r : 0)));
        }
      }
    };
    const auto best = [&](auto largest) {
      int64_t* positions = ir::gives_position(op) ? running.positions : nullptr;
      each([=](T value, int64_t i, int64_t at) {
        if (!beats<largest>(value, values[i])) return;
        values[i] = value;
        if (positions) positions[i] = at;
      });
    };
    if (op == ReduceOp::Sum && along_columns) {
      for (int64_t r = 0; r < rows; ++r) {
        const T* row = x.row<const T>(r);
        values[r] =
            std::accumulate(row, row + columns, values[r], [](T a, T b) { return plus(a, b); });
      }
    } else if (op == ReduceOp::Sum) {
      each([=](T value, int64_t i, int64_t) { values[i] = plus(values[i], value); });
    } else if (op == ReduceOp::Prod) {
      each([=](T value, int64_t i, int64_t) { values[i] = times(values[i], value); });
    } else if (op == ReduceOp::Max || op == ReduceOp::ArgMax) {
      best(std::true_type());
    } else {
      best(std::false_type());
    }
  });
}

}  // namespace ingot::cpu
