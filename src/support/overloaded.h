#pragma once

namespace ingot {

/// Several lambdas as one visitor, for `std::visit`.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

}  // namespace ingot
