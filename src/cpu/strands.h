#pragma once

#include "cpu/chain.h"

namespace ingot::cpu {

/// Whether a product is one of several by the same weights, which fit one core's cache.
bool is_small_recurrence(const Binding& binding);

/// The rounds of such a recurrence, from `binding.group` on, if the rows of its batch never meet.
/// Each thread then takes some rows through all the rounds, and waits for no other.
std::optional<Chain> find_strands(const Binding& binding,
                                  std::span<const std::optional<Weights>> weights);

}  // namespace ingot::cpu
