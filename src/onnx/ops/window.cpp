#include "onnx/ops/window.h"

#include <algorithm>

namespace ingot::onnx {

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
  with_rank(x, static_cast<int>(kernel.size()) + 2);
  std::vector<WindowAxis> window = explicit_window(op, kernel);
  const std::string_view mode =
      op.choice("auto_pad", {"NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"});
  if (mode == "NOTSET" || mode.empty()) return window;
  for (size_t i = 0; i < window.size(); ++i) {
    WindowAxis& axis = window[i];
    const Dim& extent = x->shape[i + 2];
    const Dim needed = (ceil_div(extent, axis.stride) - 1) * axis.stride + axis.span() - extent;
    const int64_t total = mode == "VALID" ? 0 : larger(needed, 0).specialize();
    axis.before = mode == "SAME_LOWER" ? total - total / 2 : total / 2;
    axis.after = total - axis.before;
  }
  return window;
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
