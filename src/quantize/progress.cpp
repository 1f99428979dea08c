#include "quantize/progress.h"

#include <unistd.h>

#include <indicators/progress_bar.hpp>

#include "support/log.h"

namespace ingot::quantization {

Progress::Progress(std::string task, size_t steps) : task_(std::move(task)), steps_(steps) {
  namespace option = indicators::option;
  if (log_level() != LogLevel::Info || isatty(STDERR_FILENO) == 0) return;
  bar_ = std::make_unique<indicators::ProgressBar>(
      option::PrefixText{task_ + " "}, option::MaxProgress{steps}, option::BarWidth{40},
      option::ShowPercentage{true}, option::ShowRemainingTime{true}, option::Stream{std::cerr});
}

Progress::~Progress() {
  if (bar_ && done_ > 0 && done_ < steps_) std::cerr << '\n';
}

void Progress::step() {
  constexpr size_t kReports = 5;
  ++done_;
  if (bar_) {
    bar_->tick();
  } else if (done_ * kReports / steps_ > (done_ - 1) * kReports / steps_) {
    log::info("{}: {} of {} samples", task_, done_, steps_);
  }
}

}  // namespace ingot::quantization
