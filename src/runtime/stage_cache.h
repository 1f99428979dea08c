#pragma once

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "onnx/stage.h"
#include "plan/backend.h"

namespace ingot::runtime {

struct CompiledStage {
  onnx::Stage stage;
  std::shared_ptr<const plan::Executable> executable;  // Null if the stage computes nothing.
};

/// A stage, and its arguments for the slots at hand.
struct BoundStage {
  std::shared_ptr<const CompiledStage> compiled;
  onnx::Stage::Arguments arguments;
};

/// The stages that start at each point of a block. Those that a profile needs stay, and of the
/// others the most recently used. Safe from many threads.
class StageCache {
 public:
  /// Gives the `preferred` stage if that serves, and else the oldest that does. So a stage that is
  /// added never changes the way of a call that had one.
  std::optional<BoundStage> find(uint64_t point, const onnx::Slots& slots, bool stays,
                                 const ir::Symbols* preferred) {
    const std::scoped_lock lock(mutex_);
    const auto found = points_.find(point);
    if (found == points_.end()) return std::nullopt;
    for (const bool takes_any : {false, true}) {
      for (Variant& variant : found->second) {
        const onnx::Stage& stage = variant.compiled->stage;
        if (!takes_any && stage.symbols.get() != preferred) continue;
        if (auto arguments = stage.bind(slots)) {
          variant.stays |= stays;
          variant.last_used = ++clock_;
          return BoundStage{variant.compiled, std::move(*arguments)};
        }
      }
    }
    return std::nullopt;
  }

  /// How many stages take slots of this structure, whatever their numbers.
  size_t count_alike(uint64_t point, const onnx::Slots& slots) {
    const std::scoped_lock lock(mutex_);
    const auto found = points_.find(point);
    if (found == points_.end()) return 0;
    return std::ranges::count_if(
        found->second, [&](const Variant& each) { return each.compiled->stage.suits(slots); });
  }

  void insert(uint64_t point, std::shared_ptr<const CompiledStage> compiled, bool stays) {
    constexpr size_t kMostAtOnePoint = 64;
    constexpr size_t kMostInAll = 1024;
    const std::scoped_lock lock(mutex_);
    std::vector<Variant>& variants = points_[point];
    variants.push_back({std::move(compiled), stays, ++clock_});
    std::vector<uint64_t> uses;
    add_passing_uses(variants, uses);
    if (uses.size() <= kMostAtOnePoint) {
      uses.clear();
      for (const auto& entry : points_) add_passing_uses(entry.second, uses);
      if (uses.size() <= kMostInAll) return;
    }
    const uint64_t oldest = std::ranges::min(uses);
    for (auto& entry : points_) {
      std::erase_if(entry.second, [&](const Variant& each) { return each.last_used == oldest; });
    }
    std::erase_if(points_, [](const auto& entry) { return entry.second.empty(); });
  }

 private:
  struct Variant {
    std::shared_ptr<const CompiledStage> compiled;
    bool stays = false;
    uint64_t last_used = 0;
  };

  static void add_passing_uses(const std::vector<Variant>& variants, std::vector<uint64_t>& uses) {
    for (const Variant& variant : variants) {
      if (!variant.stays) uses.push_back(variant.last_used);
    }
  }

  std::mutex mutex_;
  std::unordered_map<uint64_t, std::vector<Variant>> points_;  // The oldest first.
  uint64_t clock_ = 0;
};

}  // namespace ingot::runtime
