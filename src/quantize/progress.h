#pragma once

#include <memory>
#include <string>

namespace indicators {
class ProgressBar;
}

namespace ingot::quantization {

/// A bar on a terminal, and otherwise a few lines in the log.
class Progress {
 public:
  Progress(std::string task, size_t steps);
  ~Progress();

  void step();

 private:
  std::string task_;
  size_t steps_;
  size_t done_ = 0;
  std::unique_ptr<indicators::ProgressBar> bar_;
};

}  // namespace ingot::quantization
