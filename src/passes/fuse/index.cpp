#include "passes/fuse/index.h"

#include <algorithm>

#include "ir/polynomial.h"

namespace ingot::passes::fusion {
namespace {

namespace prim = ir::prim;
using ir::Atom;

/// Element a is the product of the extents from axis a on.
std::vector<Dim> suffix_products(const Shape& shape) {
  std::vector<Dim> products(shape.size() + 1, 1);
  for (size_t axis = shape.size(); axis-- > 0;) products[axis] = products[axis + 1] * shape[axis];
  return products;
}

void reshape_run(std::span<const Dim> index, std::span<const Dim> from, std::span<const Dim> to,
                 std::span<Dim> result) {
  Dim linear;
  for (size_t axis = 0; axis < from.size(); ++axis) linear = linear * from[axis] + index[axis];
  // Remainders are written as differences, which cancel again in a dense offset.
  Dim outer;
  for (size_t axis = 0; axis < to.size(); ++axis) {
    if (to[axis].is(1)) continue;
    const Dim quotient = linear / ir::product(to.subspan(axis + 1));
    result[axis] = quotient - outer * to[axis];
    outer = quotient;
  }
}

Dim substitute(const Dim& dim, const Index& axes) {
  if (dim.is_static()) return dim;
  Dim total;
  for (const ir::Term& term : dim.polynomial()->terms) {
    Dim value = term.coefficient;
    for (const auto& atom : term.atoms) {
      if (atom->kind == Atom::Kind::Axis) {
        value = value * axes[atom->id];
      } else if (atom->is_index) {
        value = value * (substitute(atom->numerator, axes) / atom->denominator);
      } else {
        value = value * ir::sum_of({{1, {atom}}});
      }
    }
    total = total + value;
  }
  return total;
}

}  // namespace

Index identity_index(const Shape& shape) {
  Index index(shape.size());
  for (int axis = 0; axis < std::ssize(shape); ++axis) index[axis] = axis_index(axis, shape[axis]);
  return index;
}

Index reshape_index(const Index& index, const Shape& from, const Shape& to) {
  const std::vector<Dim> from_sizes = suffix_products(from);
  const std::vector<Dim> to_sizes = suffix_products(to);
  Index result(to.size());
  size_t from_end = from.size();
  size_t to_end = to.size();
  const auto convert = [&](size_t from_begin, size_t to_begin) {
    const auto run = [](auto& dims, size_t begin, size_t end) {
      return std::span(dims).subspan(begin, end - begin);
    };
    reshape_run(run(index, from_begin, from_end), run(from, from_begin, from_end),
                run(to, to_begin, to_end), run(result, to_begin, to_end));
    from_end = from_begin;
    to_end = to_begin;
  };
  // Runs of axes with the same number of elements convert on their own.
  for (size_t i = from.size(); i-- > 0;) {
    for (size_t j = to_end; j-- > 0 && !from[i].is(1);) {
      if (same(from_sizes[i], to_sizes[j])) {
        convert(i, j);
        break;
      }
    }
  }
  convert(0, 0);
  return result;
}

Index operand_index(const ir::Node& view, const Index& index) {
  const Shape& shape = view.inputs[0]->shape;
  if (view.is<prim::Reshape>()) return reshape_index(index, view.shape, shape);
  Index result(index.begin(), index.begin() + std::ssize(shape));
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (const auto* transpose = view.as<prim::Transpose>()) {
      result[transpose->order[axis]] = index[axis];
    } else if (const auto* slice = view.as<prim::Slice>()) {
      result[axis] = slice->starts[axis] + index[axis] * slice->steps[axis];
    } else if (view.is<prim::Broadcast>() && !same(shape[axis], view.shape[axis]) &&
               shape[axis] == 1) {
      result[axis] = 0;
    }
  }
  if (const auto* window = view.as<prim::Window>()) {
    result[window->axis] = index[window->axis] * window->stride + index.back() * window->dilation;
  }
  return result;
}

Index result_index(const ir::Node& view, const Index& index) {
  const auto* transpose = view.as<prim::Transpose>();
  if (transpose == nullptr) return reshape_index(index, view.inputs[0]->shape, view.shape);
  Index result(index.size());
  std::ranges::transform(transpose->order, result.begin(), [&](int axis) { return index[axis]; });
  return result;
}

Index substitute(const Index& index, const Index& axes) {
  Index result(index.size());
  std::ranges::transform(index, result.begin(),
                         [&](const Dim& dim) { return substitute(dim, axes); });
  return result;
}

std::vector<Dim> dense_strides(const Shape& shape, int64_t alignment) {
  Shape padded = shape;
  if (!padded.empty()) padded.back() = ceil_div(padded.back(), alignment) * alignment;
  std::vector<Dim> strides = suffix_products(padded);
  strides.erase(strides.begin());
  return strides;
}

Affine split_affine(const Dim& offset, size_t axes) {
  Affine affine{0, std::vector<Dim>(axes), 0};
  const auto is_index = [](const auto& atom) { return atom->is_index; };
  for (ir::Term& term : terms_of(offset)) {
    const auto index = std::ranges::find_if(term.atoms, is_index);
    Dim* sum = &affine.rest;
    if (index == term.atoms.end()) {
      sum = &affine.offset;
    } else if ((*index)->kind == Atom::Kind::Axis &&
               std::ranges::count_if(term.atoms, is_index) == 1) {
      sum = &affine.strides[(*index)->id];
      term.atoms.erase(index);
    }
    *sum = *sum + ir::sum_of({term});
  }
  return affine;
}

}  // namespace ingot::passes::fusion
