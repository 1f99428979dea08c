#pragma once

#include "ir/node.h"

namespace ingot::ir {

/// A Suppress with a fourth input, an I64 scalar. A back end may stop once it has kept so many
/// boxes of a list, and drop the rest.
Value suppress_until(const Value& boxes, const Value& candidates, const Value& threshold,
                     const Value& enough);

}  // namespace ingot::ir
