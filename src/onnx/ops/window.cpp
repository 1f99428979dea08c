#include "onnx/ops/window.h"

#include <algorithm>

namespace ingot::onnx {
namespace {

/// What auto_pad adds before and after each spatial axis. Nothing if the pads are explicit.
std::vector<std::pair<Dim, Dim>> automatic_pads(const Op& op, const Value& x,
                                                const std::vector<WindowAxis>& window) {
  with_rank(x, static_cast<int>(window.size()) + 2);
  const std::string_view mode =
      op.choice("auto_pad", {"NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"});
  std::vector<std::pair<Dim, Dim>> pads;
  if (mode == "NOTSET" || mode.empty()) return pads;
  for (const WindowAxis& axis : window) {
    const Dim& extent = x->shape[pads.size() + 2];
    const Dim needed = (ceil_div(extent, axis.stride) - 1) * axis.stride + axis.span() - extent;
    const Dim total = mode == "VALID" || axis.span() == 1 ? 0 : larger(needed, 0);
    const Dim before = mode == "SAME_LOWER" ? total - total / 2 : total / 2;
    pads.emplace_back(before, total - before);
  }
  return pads;
}

}  // namespace

std::vector<WindowAxis> explicit_window(const Op& op, const std::vector<int64_t>& kernel) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  const size_t count = kernel.size();
  const auto checked = [&](std::string_view name, std::vector<int64_t> values, size_t length,
                           int64_t least) {
    if (values.empty()) values.assign(length, least);
    if (values.size() != length) fail("{} has {} values, not {}", name, values.size(), length);
    for (const int64_t value : values) {
      if (value < least || value > kLimit) fail("{} cannot be {}", name, value);
    }
    return values;
  };
  checked("the kernel's size", kernel, count, 1);
  const auto strides = checked("strides", op.integers("strides"), count, 1);
  const auto dilations = checked("dilations", op.integers("dilations"), count, 1);
  const auto pads = checked("pads", op.integers("pads"), 2 * count, 0);
  std::vector<WindowAxis> window;
  for (size_t i = 0; i < count; ++i) {
    window.push_back({kernel[i], strides[i], dilations[i], pads[i], pads[count + i]});
  }
  return window;
}

std::vector<WindowAxis> sliding_window(const Op& op, const Value& x,
                                       const std::vector<int64_t>& kernel) {
  std::vector<WindowAxis> window = explicit_window(op, kernel);
  const auto pads = automatic_pads(op, x, window);
  for (size_t i = 0; i < pads.size(); ++i) {
    window[i].before = pads[i].first.specialize();
    window[i].after = pads[i].second.specialize();
  }
  return window;
}

std::pair<Value, std::vector<WindowAxis>> padded_window(const Op& op, const Value& x,
                                                        const std::vector<int64_t>& kernel,
                                                        double fill) {
  std::vector<WindowAxis> window = explicit_window(op, kernel);
  const auto pads = automatic_pads(op, x, window);
  Shape before(x->rank(), 0);
  Shape after(x->rank(), 0);
  for (size_t i = 0; i < pads.size(); ++i) {
    const auto& [front, back] = pads[i];
    const bool is_fixed = front.is_static() && back.is_static();
    window[i].before = is_fixed ? front.hint() : 0;
    window[i].after = is_fixed ? back.hint() : 0;
    if (!is_fixed) std::tie(before[i + 2], after[i + 2]) = pads[i];
  }
  return {pad(x, before, after, like(fill, x)), window};
}

Value windows_of(const Value& x, const std::vector<WindowAxis>& window, double fill) {
  Shape before = {0, 0};
  Shape after = {0, 0};
  for (const WindowAxis& axis : window) {
    before.emplace_back(axis.before);
    after.emplace_back(axis.after);
  }
  Value result = pad(x, before, after, like(fill, x));
  for (int i = 0; i < std::ssize(window); ++i) {
    result = ir::window(result, i + 2, window[i].size, window[i].stride, window[i].dilation);
  }
  return result;
}

}  // namespace ingot::onnx
