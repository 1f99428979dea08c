#pragma once

#include "ir/formula.h"

/// What dims and guards come to while each symbol stays within bounds.
namespace ingot::ir {

using Guard = Symbols::Guard;
/// By symbol.
using Box = std::span<const Bounds>;

/// Encloses the dim's values.
Bounds bounds_of(const Dim& dim, Box box);

/// Whether the guard holds in all of the box or in none of it, if its bounds show either.
std::optional<bool> verdict(const Guard& guard, Box box);

/// Whether no point of the box passes all the guards, as sums of them show. May err toward no.
bool are_contradictory(std::span<const Guard> guards, Box box);

}  // namespace ingot::ir
