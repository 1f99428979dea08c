#pragma once

namespace ingot {

/// While it lives, `parallel_for` on this thread hires no workers. It is for threads that already
/// keep every core busy, which the workers would only spin against.
class SerialScope {
 public:
  SerialScope();
  SerialScope(const SerialScope&) = delete;
  SerialScope& operator=(const SerialScope&) = delete;
  ~SerialScope();
};

}  // namespace ingot
