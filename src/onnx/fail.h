#pragma once

#include <fmt/base.h>

namespace ingot::onnx {

[[noreturn]] void fail_with(fmt::string_view format, fmt::format_args arguments);

/// Throws ModelError. Callers further out add the node and the file.
template <class... Arguments>
[[noreturn]] void fail(fmt::format_string<const Arguments&...> format,
                       const Arguments&... arguments) {
  fail_with(format.get(), fmt::make_format_args(arguments...));
}

}  // namespace ingot::onnx
