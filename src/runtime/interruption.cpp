#include "runtime/interruption.h"

#include <utility>

namespace ingot::runtime {
namespace {

thread_local InterruptionScope* innermost = nullptr;

}  // namespace

InterruptionScope::InterruptionScope(std::function<void()> poll)
    : poll_(std::move(poll)), outer_(std::exchange(innermost, this)) {}

InterruptionScope::~InterruptionScope() { innermost = outer_; }

void InterruptionScope::check() {
  if (!innermost) return;
  try {
    if (!innermost->thrown_) innermost->poll_();
  } catch (...) {
    innermost->thrown_ = std::current_exception();
  }
  if (innermost->thrown_) std::rethrow_exception(innermost->thrown_);
}

}  // namespace ingot::runtime
