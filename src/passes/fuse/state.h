#pragma once

#include <limits>
#include <unordered_map>

#include "ir/flat_index.h"
#include "passes/fuse/index.h"
#include "passes/passes.h"

/// Fusion has three steps. `form_clusters` goes forward and lets each anchor or reduction absorb
/// the element-wise work that follows it. `place_tensors` goes backward and decides which tensors
/// reach memory and which kernel writes each; the others are computed where they are used.
/// `emit_group` then writes each kernel's expressions.
namespace ingot::passes::fusion {

constexpr int kNone = -1;

/// Kernels run in the order of these keys.
struct Turn {
  int seed = std::numeric_limits<int>::max();  // Of the first cluster that needs the kernel.
  bool is_cluster = false;
  int node = 0;

  auto operator<=>(const Turn&) const = default;
};

struct Kernel {
  int root = kNone;  // The seed of a cluster, or the one tensor that a pointwise kernel is for.
  Turn turn;
  Shape extents;
  std::vector<int> reduced_axes;
  int members = 0;
  std::vector<plan::Operand> operands;  // Of an anchor or an opaque primitive.
  /// The tensors that it stores, each with its position in terms of `extents`.
  std::vector<std::pair<int, Index>> stores;
};

/// A kernel that evaluates a tensor inside its expressions.
struct Use {
  int kernel = kNone;
  uint64_t path = 0;     // Tells apart the views that lead there.
  bool repeats = false;  // It evaluates elements several times.
  /// Set if it evaluates each element exactly once, at this position.
  std::optional<Index> index;
};

struct Slot {
  ir::Value value;
  std::vector<int> inputs;
  std::vector<int> users;
  bool is_leaf = false;  // An input, or a constant that is evaluated beforehand.
  bool is_output = false;
  bool follows_anchor = false;
  int host = kNone;  // Of a sum over rows: the MatMul whose kernel reads those rows, and sums them.

  int cluster = kNone;      // The kernel that it is a member of.
  Index index;              // A member's position, in terms of that kernel's extents.
  bool once_a_row = false;  // A member that does not vary along the reduced axes.
  int latest_seed = kNone;  // Among the clusters that it depends on.

  // What computing it in place would cost, if it is no member.
  int loads = 1;
  int operations = 0;
  int depth = 0;
  int half_tangles = 0;  // See `cut_tangles`.

  std::vector<Use> uses;
  Turn first_reader;                       // Of its destinations.
  std::vector<plan::Access> destinations;  // Still to be written by `writer`.
  std::optional<plan::Access> home;        // Where other kernels read it.
  bool is_given = false;                   // Its home is filled by other means than a store.
  int writer = kNone;
};

struct State {
  const plan::Target& target;
  std::vector<Slot> slots;  // In topological order.
  ir::FlatIndex slot_of;
  std::vector<Kernel> kernels;
  plan::Schedule schedule;
  std::unordered_map<uint64_t, int> constant_buffers;  // By fingerprint.

  /// The whole of a constant, as `dtype`.
  plan::Access constant_access(const ir::Value& value, DType dtype);
};

/// Whether a primitive runs as a kernel of its own that takes no expressions.
bool is_opaque(const ir::Node& node);
/// The offset of an element.
Dim offset_of(const plan::Access& access, const Index& index);

void form_clusters(State& state);
void place_tensors(State& state, const ir::Graph& graph);
plan::Group emit_group(State& state, int kernel);
/// Drops unused expressions, merges axes and fills in `Expr::varies`.
void tidy_group(plan::Group& group);
/// Joins small pointwise kernels that follow one another, such as the steps from a sampling grid to
/// its taps. Each was stored because several others use it.
void merge_pointwise(plan::Schedule& schedule);
/// Joins reductions of the same large rows, such as a minimum and a maximum, to read them once.
void merge_reductions(plan::Schedule& schedule);

}  // namespace ingot::passes::fusion
