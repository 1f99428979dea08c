#include <algorithm>
#include <bitset>

#include "cuda/launch.h"

namespace ingot::cuda {

Dependencies in_sequence(size_t launches) {
  Dependencies dependencies(launches);
  for (size_t i = 1; i < launches; ++i) dependencies[i] = {static_cast<int>(i) - 1};
  return dependencies;
}

Dependencies by_hazards(const plan::Schedule& schedule, const plan::ArenaLayout& layout,
                        ir::Bindings bindings) {
  constexpr size_t kMostGroups = 2048;  // The search is quadratic.
  using Groups = std::bitset<kMostGroups>;
  const size_t count = schedule.groups.size();
  if (count > kMostGroups) return in_sequence(count);

  std::vector<size_t> ends(schedule.buffers.size());
  for (size_t i = 0; i < ends.size(); ++i) {
    const plan::Buffer& buffer = schedule.buffers[i];
    if (buffer.kind != plan::Buffer::Kind::Arena) continue;
    ends[i] = layout.offsets[i] + buffer.size.evaluate(bindings) * size_of(buffer.dtype);
  }
  std::vector<Groups> writers(ends.size());
  std::vector<Groups> users(ends.size());
  std::vector<Groups> ancestors(count);
  Dependencies dependencies(count);
  for (size_t group = 0; group < count; ++group) {
    Groups needed;
    const std::vector<int> written = buffers_written(schedule.groups[group]);
    for (const int buffer : written) {
      for (int other = 0; other < std::ssize(ends); ++other) {
        if (other != buffer && layout.offsets[other] < ends[buffer] &&
            layout.offsets[buffer] < ends[other]) {
          needed |= users[other];
        }
      }
    }
    for (const int buffer : buffers_read(schedule.groups[group])) {
      needed |= std::ranges::count(written, buffer) > 0 ? users[buffer] : writers[buffer];
      users[buffer].set(group);
    }
    for (const int buffer : written) {
      writers[buffer].set(group);
      users[buffer].set(group);
    }
    for (size_t earlier = group; earlier-- > 0;) {
      if (!needed[earlier] || ancestors[group][earlier]) continue;
      dependencies[group].push_back(static_cast<int>(earlier));
      ancestors[group] |= ancestors[earlier];
      ancestors[group].set(earlier);
    }
  }
  return dependencies;
}

}  // namespace ingot::cuda
