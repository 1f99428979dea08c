#include "support/seating.h"

#include <algorithm>

namespace ingot {

int Seating::note(int seat) {
  const auto place = static_cast<int16_t>(sched_getcpu() + 1);
  if (seats_[seat].load(std::memory_order_relaxed) != place) seats_[seat] = place;
  return place;
}

void Seating::keep_apart(int worker, std::chrono::steady_clock::time_point& last_move) {
  // Where the CPUs really are busy, the kernel has its way most of the time.
  constexpr std::chrono::milliseconds kPatience{2};
  const int place = note(worker + 1);
  const auto is_among = [&](int wanted, size_t count) {
    return std::any_of(seats_.begin(), seats_.begin() + count, [&](const auto& seat) {
      return seat.load(std::memory_order_relaxed) == wanted;
    });
  };
  if (place == 0 || !is_among(place, worker + 1)) return;
  const auto now = std::chrono::steady_clock::now();
  if (now - last_move < kPatience) return;
  last_move = now;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  // Workers that move at the same time start looking in different places.
  for (int i = 0; i < CPU_SETSIZE; ++i) {
    const int cpu = (place + worker + i) % CPU_SETSIZE;
    if (!CPU_ISSET(cpu, &allowed) || is_among(cpu + 1, seats_.size())) continue;
    seats_[worker + 1] = static_cast<int16_t>(cpu + 1);
    const Pin move(cpu);
    return;
  }
}

Pin::Pin(int cpu) {
  if (sched_getaffinity(0, sizeof allowed_, &allowed_) != 0 || !CPU_ISSET(cpu, &allowed_)) return;
  CPU_SET(cpu, &only_);
  holds_ = sched_setaffinity(0, sizeof only_, &only_) == 0;
}

Pin::~Pin() {
  // An affinity that someone else has set meanwhile stands.
  cpu_set_t now;
  if (holds_ && sched_getaffinity(0, sizeof now, &now) == 0 && CPU_EQUAL(&now, &only_)) {
    sched_setaffinity(0, sizeof allowed_, &allowed_);
  }
}

}  // namespace ingot
