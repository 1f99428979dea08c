#include "onnx/fail.h"

#include <fmt/format.h>
#include <ingot/error.h>

namespace ingot::onnx {

void fail_with(fmt::string_view format, fmt::format_args arguments) {
  throw ModelError(fmt::vformat(format, arguments));
}

}  // namespace ingot::onnx
