#pragma once

#include <utility>

#include "cuda/source.h"

namespace ingot::cuda {

/// Writes the statements that evaluate a group's expressions at one position, or at a run of
/// `lanes` positions along one axis. Each expression is written once, when it is first needed.
class Site {
 public:
  struct Lanes {
    int axis = 0;
    int count = 1;
  };

  /// Names end in `suffix`. The run starts at a multiple of its length. Expressions that do not
  /// vary along `own_axes` are left to the `outer` site, if there is one.
  Site(Source& source, Lanes lanes, std::string suffix = "", Site* outer = nullptr,
       uint32_t own_axes = 0);

  /// Defines the coordinates on axes [begin, end) from a row-major position among them. On the
  /// lanes' axis it counts runs if `counts_runs` is set, and elements otherwise.
  void locate(const std::string& position, int begin, int end, bool counts_runs);
  /// The coordinate of lane `l`.
  std::string coordinate(int axis) const;
  /// An expression for how many lanes lie inside the tensor. The others hold harmless values.
  std::string valid_lanes() const;

  void evaluate(plan::ExprId id);
  /// Says that other code has defined an expression under this name.
  void provide(plan::ExprId id, std::string name);
  /// Evaluates the loads that satisfy the predicate and depend on no reduction or anchor.
  std::vector<plan::ExprId> evaluate_loads(const std::function<bool(const plan::Expr&)>& is_wanted);
  /// Evaluates the loads that may precede the wait for earlier kernels.
  void evaluate_constants();
  /// Writes a store, which needs a `Writer writer` in scope.
  void store(const plan::Store& store, const std::string& condition);

  bool is_vector(plan::ExprId id) const;
  /// Whether a vector is held as it lies in memory, and not lane by lane.
  bool is_packed(plan::ExprId id) const;
  bool has_packed_levels(plan::ExprId id) const;
  std::string type_of(plan::ExprId id) const;
  std::string name_of(plan::ExprId id) const;
  /// Lane `l` of an evaluated expression.
  std::string lane_of(plan::ExprId id) const;

  std::string& code() { return code_; }
  /// The statements written since the last call.
  std::string take() { return std::exchange(code_, {}); }

 private:
  bool is_outer(plan::ExprId id) const;
  bool is_contiguous(const plan::Access& access, plan::ExprId shift) const;

  std::string address(const plan::Access& access, plan::ExprId shift, bool of_lane);
  std::string load_address(const plan::Expr& load, bool of_lane);

  std::string formula(plan::ExprId id);
  std::string operation(plan::ExprId id) const;
  void pack_levels(const std::string& name, const plan::Expr& cast);

  Source& source_;
  const plan::Group& group_;
  Lanes lanes_;
  std::string suffix_;
  Site* outer_;
  uint32_t own_axes_;
  bool has_tail_;
  bool rounds_coordinates_;
  std::vector<std::string> starts_;  // Of the run, by axis.
  std::vector<std::string> names_;   // By expression; empty until it is evaluated.
  std::string code_;
};

/// The largest power of two, up to `most`, that divides an extent for all shapes.
int largest_divisor(const Dim& extent, int most);

/// The lanes that fill 16 bytes of the group's results, and no fewer than 8.
int widest_vector(const Problem& problem);

/// The loads that vary along some lanes.
struct VectorLoads {
  int whole = 0;  // That take one instruction.
  int by_lane = 0;

  bool are_whole() const { return whole > 0 && by_lane == 0; }
};

VectorLoads count_vector_loads(const Problem& problem, Site::Lanes lanes);

/// The number of runs of `lanes` that cover axes [begin, end).
Dim count_runs(const plan::Group& group, Site::Lanes lanes, int begin, int end);

}  // namespace ingot::cuda
