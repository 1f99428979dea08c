#pragma once

#include <mutex>
#include <optional>
#include <unordered_map>

#include "cpu/memory.h"
#include "cpu/narrow/narrow.h"
#include "cpu/pairing.h"
#include "cpu/simd/simd.h"
#include "cpu/step.h"
#include "plan/backend.h"

namespace ingot::cpu {

class PlainWeights;

/// The constant operand of a MatMul or Conv, packed for the method that is to multiply by it.
struct Weights {
  enum class Method : uint8_t {
    Gemm,       // Panels, for each batch or group.
    Depthwise,  // [tap][channel]
    Planes,     // [channel][tap]
    Winograd,   // Panels, for each group and transformed weight.
  };
  Method method;
  const simd::WinogradScheme* scheme = nullptr;
  /// So many groups of a Conv, each too narrow for a vector, act as one with zeros between them.
  int64_t merged_groups = 1;
  std::optional<PairedPanels> paired;
  std::shared_ptr<const float> data;
  /// With a scheme or merged groups, which spread an infinity beyond its own windows.
  std::shared_ptr<PlainWeights> plain;
  /// If set, it stands for all of the above.
  std::shared_ptr<const narrow::Weights> narrow;
};

/// The floats in the panels of a matrix.
int64_t panel_floats(int64_t columns, int64_t depth);
/// Lays a matrix out as `simd::Product::b`.
void pack_panels(const float* from, int64_t column_stride, int64_t depth_stride, int64_t columns,
                 int64_t depth, float* panels);

/// Evaluates and packs constants, and shares them for as long as any executable holds them.
class WeightStore {
 public:
  explicit WeightStore(plan::ConstantEvaluator evaluate) : evaluate_(std::move(evaluate)) {}

  /// Dense and row-major.
  std::shared_ptr<void> plain(const ir::Value& constant);
  /// The shapes in `binding` choose the method, which then serves all shapes.
  Weights packed(const Binding& binding, const plan::Operand& operand);
  size_t bytes() const;

 private:
  friend class PlainWeights;

  struct Entry {
    std::weak_ptr<void> data;
    size_t bytes = 0;
  };

  Tensor evaluate(const ir::Value& constant) const;
  /// Gives `weights` its data.
  Weights packed_as(Weights weights, const Binding& binding, const plan::Operand& operand);
  std::shared_ptr<const narrow::Weights> packed_narrow(const Binding& binding,
                                                       const ir::Value& constant);
  std::shared_ptr<float> allocate(int64_t floats);
  std::shared_ptr<void> find(uint64_t key) const;
  /// Returns the data of another thread that came first, or else `data`.
  std::shared_ptr<void> insert(uint64_t key, std::shared_ptr<void> data, size_t bytes);

  plan::ConstantEvaluator evaluate_;
  mutable std::mutex mutex_;
  std::unordered_map<uint64_t, Entry> entries_;
  Slabs slabs_;
};

/// A convolution's weights for the direct method, packed when they are first asked for.
class PlainWeights {
 public:
  explicit PlainWeights(plan::ConstantEvaluator evaluate) : evaluate_(std::move(evaluate)) {}

  const Weights& get(const Binding& binding);

 private:
  plan::ConstantEvaluator evaluate_;
  std::mutex mutex_;
  std::optional<Weights> weights_;
};

}  // namespace ingot::cpu
