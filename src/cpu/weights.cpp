#include "cpu/weights.h"

#include <ingot/error.h>

#include <algorithm>

#include "cpu/conv_shape.h"
#include "cpu/simd/simd.h"
#include "cpu/steps.h"
#include "ir/ops.h"
#include "support/hash.h"

namespace ingot::cpu {
namespace {

using Method = Weights::Method;

/// About the cycles that a 3x3 convolution takes on one core, directly if there is no scheme. Large
/// weights come from memory in each call.
double cycles_with(const ConvShape& shape, const simd::WinogradScheme* scheme) {
  constexpr double kBytesPerCycle = 5;
  const auto tiles_along = [&](const ConvShape::Axis& axis) {
    return scheme ? divide_up(axis.output, scheme->outputs * axis.dilation) * axis.dilation
                  : axis.output;
  };
  const auto points =
      static_cast<double>(shape.batch * tiles_along(shape.y) * tiles_along(shape.x) *
                          (scheme ? scheme->points * scheme->points : 9));
  const auto lanes = static_cast<double>(simd::contractions().lanes);
  const auto matrix = static_cast<double>(shape.channels * shape.filters);
  const double bytes =
      matrix * sizeof(float) * static_cast<double>(scheme ? scheme->weights * scheme->weights : 9);
  const double moves = scheme ? 4.0 * static_cast<double>(shape.channels + shape.filters)
                              : 1.5 * static_cast<double>(shape.channels);
  // The last term has larger weights earn the memory that they take.
  return std::max(points * matrix / (2 * lanes), bytes / kBytesPerCycle) + points * moves / lanes +
         bytes / kBytesPerCycle / 4;
}

Weights choose_method(const Binding& binding) {
  const auto* conv = binding.group.as<plan::Conv>();
  Weights best{Method::Gemm};
  if (!conv || conv->attributes.transposed) return best;
  const ConvShape shape(binding, *conv);
  const int64_t lanes = simd::contractions().lanes;
  if (can_run_on_planes(conv->attributes, conv->w.shape)) {
    const bool is_planar = !conv->x.access.strides.back().is(1) && shape.groups > 1;
    if (is_planar || (shape.groups < lanes && shape.x.output >= kNarrowestPlane)) {
      return {Method::Planes};
    }
  }
  if (shape.channels == 1 && shape.filters == 1 && shape.groups >= lanes)
    return {Method::Depthwise};
  for (int64_t count = 2; count * shape.filters <= lanes; ++count) {
    if (shape.groups % count == 0) best.merged_groups = count;
  }
  const ConvShape merged(binding, *conv, best.merged_groups);
  if (conv->x.shape.size() != 4 || std::min(merged.channels, merged.filters) < lanes) return best;
  for (const simd::WinogradScheme& scheme : simd::contractions().winograd) {
    // Its many points cost more than the strided scheme saves where vectors are so wide.
    if (scheme.stride > 1 && lanes >= 16) continue;
    const auto suits = [&](const ConvShape::Axis& axis) {
      return axis.kernel == 3 && axis.stride == scheme.stride &&
             (axis.stride == 1 || axis.dilation == 1);
    };
    if (suits(shape.y) && suits(shape.x) &&
        cycles_with(merged, &scheme) < cycles_with(merged, best.scheme)) {
      best.method = Method::Winograd;
      best.scheme = &scheme;
    }
  }
  return best;
}

/// How many rows each matrix of the weights multiplies.
int64_t rows_of(const Binding& binding, const simd::WinogradScheme* scheme) {
  if (const auto* matmul = binding.group.as<plan::MatMul>()) return binding(matmul->a.shape[1]);
  const int64_t pixels = ConvShape(binding, *binding.group.as<plan::Conv>()).pixels();
  return scheme ? divide_up(pixels, scheme->outputs * scheme->outputs) : pixels;
}

void pack_stack(const float* from, int64_t column_stride, int64_t depth_stride, const Stack& stack,
                int threads, float* to) {
  const int64_t width = simd::contractions().panel_width;
  const int64_t panels = divide_up(stack.columns, width);
  parallel_for(stack.count * panels, threads, [&](int64_t task) {
    const int64_t matrix = task / panels;
    const int64_t column = task % panels * width;
    pack_panels(from + matrix * stack.columns * stack.depth + column * column_stride, column_stride,
                depth_stride, std::min(width, stack.columns - column), stack.depth,
                to + matrix * panel_floats(stack.columns, stack.depth) + column * stack.depth);
  });
}

void pack_winograd(const float* from, const simd::WinogradScheme& scheme, const Stack& points,
                   int threads, float* to) {
  const int64_t width = simd::contractions().panel_width;
  const int64_t depth = 9 * points.depth;
  const int64_t panels = divide_up(points.columns, width);
  const int64_t matrices = scheme.weights * scheme.weights;
  const int64_t matrix_floats = panel_floats(points.columns, points.depth);
  parallel_for(points.count / matrices * panels, threads, [&](int64_t task) {
    const int64_t group = task / panels;
    const int64_t column = task % panels * width;
    const int64_t columns = std::min(width, points.columns - column);
    const int64_t tap_floats = panel_floats(columns, points.depth);
    const auto taps = std::make_unique_for_overwrite<float[]>(9 * tap_floats);
    pack_panels(from + (group * points.columns + column) * depth, depth, 1, columns, depth,
                taps.get());
    scheme.filter(taps.get(), tap_floats,
                  to + group * matrices * matrix_floats + column * points.depth, matrix_floats,
                  tap_floats);
  });
}

/// The weights [filters, taps, channels] with each filter's channels among zeros for the others of
/// the groups that are merged.
Tensor spread_over_groups(const Tensor& weights, const ConvShape& shape, int64_t merged) {
  const int64_t runs = weights.size() / shape.channels;
  Tensor spread(DType::F32, {runs, merged, shape.channels});
  std::ranges::fill(spread.values<float>(), 0.0F);
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t place = run / shape.taps() / shape.filters % merged;
    std::copy_n(&weights.values<float>()[run * shape.channels], shape.channels,
                &spread.values<float>()[(run * merged + place) * shape.channels]);
  }
  return spread;
}

const ir::Value& without_reshapes(const ir::Value& value) {
  return value->is<ir::prim::Reshape>() ? without_reshapes(value->inputs[0]) : value;
}

/// The [depth, columns] matrix of which a constant is the transpose, as a MatMul's weights are.
ir::Value transposed_matrix(const ir::Value& constant, const Stack& stack) {
  const ir::Value& value = without_reshapes(constant);
  const bool matches = stack.count == 1 && value->is<ir::prim::Transpose>() && value->rank() == 2 &&
                       value->shape[0].is(stack.columns);
  return matches ? value->inputs[0] : nullptr;
}

}  // namespace

int64_t panel_floats(int64_t columns, int64_t depth) {
  return round_up(columns, simd::contractions().lanes) * depth;
}

void pack_panels(const float* from, int64_t column_stride, int64_t depth_stride, int64_t columns,
                 int64_t depth, float* panels) {
  constexpr int64_t kDepthInCache = 128;
  const simd::Elementwise& simd = simd::elementwise();
  const int64_t full_width = simd::contractions().panel_width;
  for (int64_t column = 0; column < columns; column += full_width) {
    const int64_t count = std::min(full_width, columns - column);
    const int64_t width = panel_floats(count, 1);
    for (int64_t k = 0; k < depth; k += kDepthInCache) {
      const int64_t rows = std::min(kDepthInCache, depth - k);
      const float* source = from + column * column_stride + k * depth_stride;
      float* target = panels + column * depth + k * width;
      if (count < width) std::fill_n(target, rows * width, 0.0F);
      if (column_stride == 1) {
        simd.copy(source, depth_stride, target, width, rows, count);
      } else {
        simd.transpose(source, column_stride, target, width, count, rows);
      }
    }
  }
}

Tensor WeightStore::evaluate(const ir::Value& constant) const {
  const ir::Value& value = without_reshapes(constant);
  if (const auto* given = value->as<ir::prim::Constant>()) return given->tensor;
  if (!evaluate_) throw Error("the CPU back end was given no way to evaluate constants");
  return evaluate_(value);
}

std::shared_ptr<void> WeightStore::plain(const ir::Value& constant) {
  const uint64_t key = without_reshapes(constant)->fingerprint;
  if (auto found = find(key)) return found;
  const auto tensor = std::make_shared<Tensor>(evaluate(constant));
  return insert(key, {tensor, tensor->data()}, tensor->bytes());
}

Weights WeightStore::packed(const Binding& binding, const plan::Operand& operand) {
  if (narrow::has_kernel(binding.group))
    return {.narrow = packed_narrow(binding, operand.constant)};
  Weights weights = choose_method(binding);
  if (weights.scheme || weights.merged_groups > 1) {
    weights.plain = std::make_shared<PlainWeights>(evaluate_);
  }
  if (weights.method != Method::Planes) return packed_as(std::move(weights), binding, operand);
  weights.data = std::static_pointer_cast<const float>(plain(operand.constant));
  return weights;
}

const Weights& PlainWeights::get(const Binding& binding) {
  const std::scoped_lock lock(mutex_);
  if (!weights_) {
    weights_ = WeightStore(evaluate_).packed_as({Method::Gemm}, binding,
                                                binding.group.as<plan::Conv>()->w);
  }
  return *weights_;
}

Weights WeightStore::packed_as(Weights weights, const Binding& binding,
                               const plan::Operand& operand) {
  const Method method = weights.method;
  const simd::WinogradScheme* scheme = weights.scheme;
  const auto* conv = binding.group.as<plan::Conv>();
  const std::vector<int64_t> shape = binding(operand.shape);
  const int64_t size = binding(ir::product(operand.shape));
  Stack stack{shape[0], shape[1], shape[2]};
  const int64_t merged = weights.merged_groups;
  if (conv) {
    const int64_t groups = conv->attributes.groups / merged;
    stack = {groups, shape[0] / groups, size / shape[0] * merged};
  }
  if (scheme)
    stack = {stack.count * scheme->weights * scheme->weights, stack.columns, shape.back() * merged};

  const int64_t floats =
      method == Method::Depthwise ? size : stack.count * panel_floats(stack.columns, stack.depth);
  const bool tries_pairs =
      method != Method::Depthwise && merged == 1 &&
      PairedPanels::may_pay(stack, rows_of(binding, scheme), binding.threads, scheme != nullptr);
  const PairedPanels paired(stack);
  const auto holding = [&](std::shared_ptr<void> data, bool tried_pairs) {
    weights.data = std::static_pointer_cast<const float>(std::move(data));
    if (tried_pairs) weights.paired = paired.found_in(weights.data.get());
    return weights;
  };

  const std::array<int64_t, 5> layout = {static_cast<int64_t>(method), scheme ? scheme->points : 0,
                                         stack.count, stack.columns, merged};
  const uint64_t key = hash_bytes(layout.data(), sizeof layout, operand.constant->fingerprint);
  // The choice of pairs is not worth a second copy.
  for (const bool tried_pairs : {tries_pairs, !tries_pairs}) {
    if (auto found = find(hash_mix(key, tried_pairs)))
      return holding(std::move(found), tried_pairs);
  }

  const ir::Value transposed = conv ? nullptr : transposed_matrix(operand.constant, stack);
  Tensor values = evaluate(transposed ? transposed : operand.constant);
  if (merged > 1) values = spread_over_groups(values, ConvShape(binding, *conv), merged);
  const auto* from = static_cast<const float*>(values.data());
  const int64_t taken = floats + (tries_pairs ? paired.extra_floats() : 0);
  const std::shared_ptr<float> data = allocate(taken);
  const int threads = binding.threads_for(static_cast<double>(floats) / 8);
  if (method == Method::Depthwise) {
    simd::elementwise().transpose(from, stack.depth, data.get(), stack.count, stack.count,
                                  stack.depth);
  } else if (method == Method::Gemm) {
    pack_stack(from, transposed ? 1 : stack.depth, transposed ? stack.columns : 1, stack, threads,
               data.get());
  } else {
    pack_winograd(from, *scheme, stack, threads, data.get());
  }
  if (tries_pairs) paired.convert(data.get(), threads);
  return holding(insert(hash_mix(key, tries_pairs), data, taken * sizeof(float)), tries_pairs);
}

std::shared_ptr<const narrow::Weights> WeightStore::packed_narrow(const Binding& binding,
                                                                  const ir::Value& constant) {
  const narrow::Packing packing = narrow::choose_packing(binding);
  std::shared_ptr<void> weights = find(packing.key);
  if (!weights) {
    size_t taken = 0;
    weights = packing.pack(evaluate(cast(constant, weight_type(binding.group))), [&](size_t bytes) {
      const std::scoped_lock lock(mutex_);
      return slabs_.allocate(taken = bytes);
    });
    weights = insert(packing.key, std::move(weights), taken);
  }
  return std::static_pointer_cast<const narrow::Weights>(weights);
}

std::shared_ptr<float> WeightStore::allocate(int64_t floats) {
  const std::scoped_lock lock(mutex_);
  return std::reinterpret_pointer_cast<float>(slabs_.allocate(floats * sizeof(float)));
}

std::shared_ptr<void> WeightStore::find(uint64_t key) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(key);
  return found == entries_.end() ? nullptr : found->second.data.lock();
}

std::shared_ptr<void> WeightStore::insert(uint64_t key, std::shared_ptr<void> data, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  // Sweeping only when the table is about to grow keeps the cost of an insertion constant.
  if (entries_.size() + 1 >= entries_.bucket_count()) {
    std::erase_if(entries_, [](const auto& entry) { return entry.second.data.expired(); });
  }
  Entry& entry = entries_[key];
  if (auto earlier = entry.data.lock()) return earlier;
  entry = {data, bytes};
  return data;
}

size_t WeightStore::bytes() const {
  const std::scoped_lock lock(mutex_);
  size_t total = 0;
  for (const auto& [key, entry] : entries_) total += entry.data.expired() ? 0 : entry.bytes;
  return total;
}

}  // namespace ingot::cpu
