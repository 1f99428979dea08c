#include <algorithm>

#include "ir/levels.h"
#include "ir/ops.h"
#include "passes/fuse/state.h"
#include "passes/quantized.h"
#include "support/hash.h"

namespace ingot::passes::fusion {
namespace {

namespace prim = ir::prim;
using plan::Access;
using plan::Buffer;

/// An axis of extent 1 has no stride of its own. This gives it one that looks dense.
void fill_unit_strides(const Shape& shape, std::vector<Dim>& strides) {
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis].is(1))
      strides[axis] = axis + 1 == shape.size() ? 1 : strides[axis + 1] * shape[axis + 1];
  }
}

/// Decides, from the outputs back, what is stored and by which kernel.
class Placer {
 public:
  explicit Placer(State& state) : state_(state), slots_(state.slots) {}

  void run(const ir::Graph& graph) {
    for (int position = 0; position < std::ssize(graph.inputs); ++position) {
      const ir::Node& node = *graph.inputs[position];
      const Access access = add_buffer(node.shape, node.dtype, 1, Buffer::Kind::Input, position);
      if (state_.slot_of.contains(&node)) give(slots_[state_.slot_of.at(&node)], access);
    }
    for (int position = 0; position < std::ssize(graph.outputs); ++position) {
      const ir::Node& node = *graph.outputs[position];
      const Access access = add_buffer(node.shape, node.dtype, 1, Buffer::Kind::Output, position);
      if (node.size().hint() > 0) slots_[state_.slot_of.at(&node)].destinations.push_back(access);
    }
    for (int id = static_cast<int>(slots_.size()) - 1; id >= 0; --id) assemble_in_place(id);
    for (int id = static_cast<int>(slots_.size()) - 1; id >= 0; --id) visit(id);
  }

 private:
  Access add_buffer(const Shape& shape, DType dtype, int64_t alignment = 1,
                    Buffer::Kind kind = Buffer::Kind::Arena, int position = 0) {
    auto& buffers = state_.schedule.buffers;
    Access access{static_cast<int>(buffers.size()), 0, dense_strides(shape, alignment)};
    const Dim size = shape.size() < 2 ? ceil_div(product(shape), alignment) * alignment
                                      : access.strides[0] * shape[0];
    buffers.push_back({kind, dtype, size, position, nullptr});
    return access;
  }

  DType type_of(const Access& access) const { return state_.schedule.buffers[access.buffer].dtype; }

  static void give(Slot& slot, const Access& home) {
    slot.home = home;
    slot.is_given = true;
  }

  /// Makes one of the destinations, or else a new buffer, the one that its own kernel fills.
  template <class Predicate>
  void give_suitable(Slot& slot, DType dtype, int64_t alignment, Predicate is_suitable) {
    const auto found = std::ranges::find_if(slot.destinations, is_suitable);
    if (found == slot.destinations.end()) {
      give(slot, add_buffer(slot.value->shape, dtype, alignment));
    } else {
      give(slot, *found);
      slot.destinations.erase(found);
    }
  }

  /// What a tensor of `dtype` is narrowed to, at the precision of a node.
  DType type_at(const ir::Node& node, DType dtype) const {
    return dtype == DType::F32 ? state_.target.float_type(node) : dtype;
  }

  /// Masks, coordinates and long sums stay wide: narrow types are for what layers pass on.
  DType storage_type(const Slot& slot) const {
    const ir::Node& node = *slot.value;
    const bool is_statistic =
        slot.once_a_row &&
        (state_.kernels[slot.cluster].reduced_axes.empty() ||
         product(state_.kernels[slot.cluster].extents).hint() >= 32 * node.size().hint());
    // Until they are scaled, the sums of 8-bit anchors are far beyond the range of a narrow type.
    const bool is_unscaled = node.is_8_bit_anchor() ||
                             (node.is(ir::ScalarOp::Cast) && node.inputs[0]->dtype == DType::I32);
    return slot.follows_anchor && !is_statistic && !is_unscaled ? type_at(node, node.dtype)
                                                                : node.dtype;
  }

  /// They let a contraction store vectors, and a resize, which reads each pixel often, load them.
  bool gains_from_aligned_rows(const Slot& slot) const {
    constexpr int64_t kShortRow = 16;
    const ir::Node& node = *slot.value;
    if (node.rank() < 2 || node.shape.back().hint() <= kShortRow) return false;
    bool gains = slot.cluster != kNone &&
                 slots_[state_.kernels[slot.cluster].root].value->is<prim::MatMul, prim::Conv>() &&
                 same(node.shape.back(), state_.kernels[slot.cluster].extents.back());
    for (const int id : slot.users) {
      const ir::Node& user = *slots_[id].value;
      if (user.is<prim::Reshape>() && user.shape.back().hint() > node.shape.back().hint())
        return false;
      const auto* resample = user.as<prim::Resample>();
      gains |= resample != nullptr && resample->axis < node.rank() - 1;
    }
    return gains;
  }

  void ensure_home(Slot& slot) {
    const ir::Node& node = *slot.value;
    for (const DType dtype : {type_at(node, node.dtype), node.dtype}) {
      for (const Access& destination : slot.destinations) {
        if (type_of(destination) == dtype) {
          slot.home = destination;
          return;
        }
      }
    }
    const int64_t alignment = gains_from_aligned_rows(slot) ? state_.target.row_alignment : 1;
    slot.home =
        slot.destinations.emplace_back(add_buffer(node.shape, storage_type(slot), alignment));
  }

  /// An anchor that reads the tensor as a matrix, directly or through views.
  const ir::Node* anchor_reading(int id) const {
    for (const int user : slots_[id].users) {
      const ir::Node& node = *slots_[user].value;
      if (node.is_anchor() && (node.inputs.size() < 4 || slots_[user].inputs[3] != id))
        return &node;
      if (const ir::Node* anchor = node.is_strided_view() ? anchor_reading(user) : nullptr) {
        return anchor;
      }
    }
    return nullptr;
  }

  /// The parts of a concatenation that is needed in memory are written straight into its buffer.
  void assemble_in_place(int id) {
    constexpr size_t kMostSelectedParts = 4;
    Slot& slot = slots_[id];
    const auto* concat = slot.value->as<prim::Concat>();
    if (concat == nullptr || slot.is_leaf) return;
    const ir::Node* anchor = anchor_reading(id);
    if (anchor == nullptr && slot.destinations.empty() &&
        slot.inputs.size() <= kMostSelectedParts) {
      return;
    }
    const DType dtype =
        anchor != nullptr ? type_at(*anchor, slot.value->dtype) : storage_type(slot);
    const bool is_operand =
        std::ranges::any_of(slot.users, [&](int user) { return slots_[user].value->is_anchor(); });
    const bool is_shared = slot.users.size() + slot.destinations.size() > 1;
    give_suitable(slot, is_shared && !slot.follows_anchor ? slot.value->dtype : dtype,
                  is_operand ? state_.target.row_alignment_of(dtype) : 1,
                  [&](const Access& access) {
                    return size_of(type_of(access)) >= size_of(slot.value->dtype) ||
                           type_of(access) == dtype || !is_shared;
                  });
    Access part = *slot.home;
    for (const int input : slot.inputs) {
      slots_[input].destinations.push_back(part);
      part.offset =
          part.offset + slots_[input].value->shape[concat->axis] * part.strides[concat->axis];
    }
  }

  /// How an anchor would read, under `shape`, the tensor `id` from a home of its base.
  std::optional<plan::Operand> view_of(int id, int base, const Shape& shape,
                                       const Access& home) const {
    Index index = reshape_index(identity_index(shape), shape, slots_[id].value->shape);
    for (; id != base; id = slots_[id].inputs[0]) {
      if (!slots_[id].value->is<prim::Map>()) index = operand_index(*slots_[id].value, index);
    }
    Affine affine = split_affine(offset_of(home, index), shape.size());
    if (!affine.rest.is(0)) return std::nullopt;
    fill_unit_strides(shape, affine.strides);
    return plan::Operand{shape, {home.buffer, affine.offset, std::move(affine.strides)}, nullptr};
  }

  plan::Operand resolve_operand(const Slot& anchor, int position, const Shape& shape, DType dtype) {
    const int id = anchor.inputs[position];
    const ir::Node& node = *anchor.value;
    if (position == 1 && !node.is<prim::Attention>() && node.inputs[1]->is_constant &&
        !state_.target.computes_constants) {
      return {shape, {}, ir::reshape(node.inputs[1], shape)};
    }
    const auto read_from = [&](int base, const Access& home) {
      auto operand = view_of(id, base, shape, home);
      if (operand && !state_.target.accepts(node, position, *operand)) operand.reset();
      return operand;
    };
    const auto note_reader = [&](Slot& read) {
      read.first_reader = std::min(read.first_reader, state_.kernels[anchor.cluster].turn);
    };

    const int64_t row_alignment = state_.target.row_alignment_of(dtype);
    // Failing the base, the kernel that computes it can store it rearranged at no cost.
    int base = id;
    int rearranged = id;
    const auto only_widens = [&](const ir::Node& cast) {
      return cast.is(ir::ScalarOp::Cast) && cast.dtype == DType::F32 &&
             cast.inputs[0]->dtype == dtype;
    };
    while (!slots_[base].is_leaf &&
           (slots_[base].value->is_strided_view() || only_widens(*slots_[base].value))) {
      base = slots_[base].inputs[0];
      if (slots_[rearranged].cluster == kNone) rearranged = base;
    }
    for (const int source : {base, rearranged, id}) {
      Slot& slot = slots_[source];
      std::vector<Access> homes = slot.destinations;
      if (slot.is_given) homes.push_back(*slot.home);
      if (slot.is_leaf && slot.value->is_constant) {
        homes.push_back(state_.constant_access(slot.value, dtype));
      }
      for (const Access& home : homes) {
        if (auto operand = type_of(home) == dtype ? read_from(source, home) : std::nullopt) {
          note_reader(slot);
          return *operand;
        }
      }
      for (const int64_t alignment : {int64_t{1}, row_alignment}) {
        if (auto operand =
                read_from(source, {kNone, 0, dense_strides(slot.value->shape, alignment)})) {
          slot.destinations.push_back(add_buffer(slot.value->shape, dtype, alignment));
          operand->access.buffer = slot.destinations.back().buffer;
          note_reader(slot);
          return *operand;
        }
      }
    }
    Slot& slot = slots_[id];
    slot.destinations.push_back(add_buffer(slot.value->shape, dtype, row_alignment));
    note_reader(slot);
    return view_of(id, id, shape, slot.destinations.back()).value();
  }

  static bool is_whole(const Access& access, const Shape& shape) {
    return access.offset.is(0) && same(access.strides, dense_strides(shape));
  }

  plan::Operand resolve_dense(const Slot& reader, Slot& slot) {
    const ir::Node& node = *slot.value;
    slot.first_reader = std::min(slot.first_reader, state_.kernels[reader.cluster].turn);
    if (node.is_constant && slot.is_leaf) {
      return {node.shape, state_.constant_access(slot.value, node.dtype), nullptr};
    }
    const Slot* base = &slot;
    while (!base->is_leaf && base->value->is<prim::Reshape>()) base = &slots_[base->inputs[0]];
    if (base->value->is<prim::Input>()) return {node.shape, *base->home, nullptr};
    return {node.shape, slot.destinations.emplace_back(add_buffer(node.shape, node.dtype)),
            nullptr};
  }

  void resolve_operands(const Slot& slot) {
    const ir::Node& node = *slot.value;
    for (int position = 0; position < std::ssize(slot.inputs); ++position) {
      Shape shape = node.inputs[position]->shape;
      if (node.is<prim::MatMul>()) {
        const auto rows = shape.begin() + node.inputs[1]->rank() - 2;
        shape = {ir::product({shape.begin(), rows}), ir::product({rows, shape.end() - 1}),
                 shape.back()};
      }
      const DType dtype = position == 3 ? DType::F32 : type_at(node, node.inputs[position]->dtype);
      plan::Operand operand = is_opaque(node) ? resolve_dense(slot, slots_[slot.inputs[position]])
                                              : resolve_operand(slot, position, shape, dtype);
      state_.kernels[slot.cluster].operands.push_back(std::move(operand));
    }
  }

  void add_use(int id, Use use) {
    // Among very many uses, it no longer matters if some are listed twice.
    constexpr size_t kMostCompared = 64;
    std::vector<Use>& uses = slots_[id].uses;
    for (Use& known : std::span(uses).last(std::min(uses.size(), kMostCompared))) {
      if (known.kernel == use.kernel && known.path == use.path) {
        known.repeats |= use.repeats;
        if (!known.index) known.index = std::move(use.index);
        return;
      }
    }
    uses.push_back(std::move(use));
  }

  /// Passes a use of a tensor that is computed in place on to its operands.
  void use_operands(const Slot& slot, const Use& use) {
    const ir::Node& node = *slot.value;
    for (size_t position = 0; position < slot.inputs.size(); ++position) {
      const ir::Node& operand = *node.inputs[position];
      Use next = use;
      if (!node.is<prim::Map>()) {
        next.path = hash_mix(use.path + position, node.fingerprint);
        next.index.reset();
      }
      if (use.index && node.is<prim::Reshape, prim::Transpose>()) {
        next.index = operand_index(node, *use.index);
      } else if (node.is<prim::Resample>()) {
        // Bilinear resizing is done in one go.
        next.repeats |=
            !(position == 0 && operand.is<prim::Resample>() &&
              node.inputs[1]->shape[1].hint() * operand.inputs[1]->shape[1].hint() <= 4);
      } else if (node.is<prim::Gather>() && position == 0) {
        // A mirrored border repeats too little to matter.
        next.repeats |= node.size().hint() > operand.size().hint() + operand.size().hint() / 8;
      } else if (node.is<prim::Broadcast, prim::Window, prim::Gather>()) {
        next.repeats |= node.size().hint() > operand.size().hint();
      }
      add_use(slot.inputs[position], std::move(next));
    }
  }

  /// Makes a kernel compute the tensor at `index`, and store it to its destinations.
  void assign(int id, int kernel, const Index& index) {
    Slot& slot = slots_[id];
    slot.writer = kernel;
    if (!slot.destinations.empty()) state_.kernels[kernel].stores.emplace_back(id, index);
    if (slot.is_given || slot.host != kNone) return;
    const ir::Node& node = *slot.value;
    if (node.is<prim::Reduce>() && !slot.is_leaf) {
      add_use(slot.inputs[0], {kernel, 0, false, identity_index(state_.kernels[kernel].extents)});
    } else if (!node.is_anchor()) {
      use_operands(slot, {kernel, 0, false, slot.once_a_row ? std::nullopt : std::optional(index)});
    }
  }

  Turn first_use(const Slot& slot) const {
    Turn first = slot.first_reader;
    for (const Use& use : slot.uses) first = std::min(first, state_.kernels[use.kernel].turn);
    return first;
  }

  /// A kernel of its own, which runs just before the first one that needs it.
  void assign_new_kernel(int id) {
    Slot& slot = slots_[id];
    Kernel kernel;
    kernel.root = id;
    kernel.turn = {first_use(slot).seed, false, id};
    kernel.extents = slot.value->shape;
    slot.first_reader = kernel.turn;
    state_.kernels.push_back(std::move(kernel));
    assign(id, static_cast<int>(state_.kernels.size()) - 1, identity_index(slot.value->shape));
  }

  bool is_worth_storing(const Slot& slot) const {
    if (slot.depth < 0) return !slot.uses.empty();
    if (is_dequantizing(*slot.value) || is_table_lookup(*slot.value)) return false;
    // Padding only adds a condition to its operand's loads.
    if (slot.value->is<prim::Pad>() && slot.uses.size() == 1) return false;
    const bool is_cheap =
        slot.loads == 0 ? slot.operations <= 40 : slot.loads == 1 && slot.operations <= 2;
    return !is_cheap && (slot.uses.size() > 1 || std::ranges::any_of(slot.uses, &Use::repeats));
  }

  void visit_floating(int id) {
    Slot& slot = slots_[id];
    if (slot.destinations.empty() && !is_worth_storing(slot)) {
      for (const Use& use : slot.uses) use_operands(slot, use);
      return;
    }
    if (!slot.uses.empty()) ensure_home(slot);
    // The first kernel that needs it may pass over every element anyway, and store it on the way.
    const Turn first = first_use(slot);
    const auto is_first = [&](const Use& use) { return state_.kernels[use.kernel].turn == first; };
    const auto adopter = std::ranges::find_if(slot.uses, is_first);
    if (slot.depth >= 0 && first < slot.first_reader && adopter != slot.uses.end() &&
        adopter->index && std::ranges::count_if(slot.uses, is_first) == 1) {
      assign(id, adopter->kernel, *adopter->index);
    } else {
      assign_new_kernel(id);
    }
  }

  /// Whether a member's one user, outside the cluster, can compute it from what is stored anyway.
  bool is_better_outside(const Slot& slot) const {
    if (!slot.value->is<prim::Map>() || !slot.destinations.empty() || slot.uses.size() != 1 ||
        slot.uses[0].kernel == slot.cluster || slot.uses[0].repeats) {
      return false;
    }
    return std::ranges::all_of(slot.inputs, [&](int input) {
      const Slot& operand = slots_[input];
      const auto is_outside = [&](int user) { return slots_[user].cluster != slot.cluster; };
      return operand.cluster != slot.cluster ||
             (!operand.value->is_strided_view() &&
              (operand.is_output || std::ranges::any_of(operand.users, is_outside)));
    });
  }

  void visit_member(int id) {
    Slot& slot = slots_[id];
    const bool is_read_outside =
        std::ranges::any_of(slot.uses, [&](const Use& use) { return use.kernel != slot.cluster; });
    // The levels are what is stored, and each reader dequantises them.
    const bool is_left_to_readers =
        is_read_outside && slot.destinations.empty() && is_dequantizing(*slot.value);
    if (is_left_to_readers || is_better_outside(slot)) {
      slot.cluster = kNone;
      slot.once_a_row = false;
      for (const Use& use : slot.uses) use_operands(slot, use);
      return;
    }
    if (is_read_outside) ensure_home(slot);
    assign(id, slot.cluster, slot.index);
  }

  /// Attention and opaque kernels take no expressions, but may write straight to a view's place.
  void pass_destinations_to_kernel(int id) {
    std::vector<const ir::Node*> views;
    int base = id;
    for (; !slots_[base].is_leaf && slots_[base].value->is<prim::Reshape, prim::Transpose>();
         base = slots_[base].inputs[0]) {
      views.push_back(slots_[base].value.get());
    }
    const bool only_reshapes =
        std::ranges::all_of(views, [](const ir::Node* view) { return view->is<prim::Reshape>(); });
    Slot& writer = slots_[base];
    if (writer.is_leaf ||
        !(writer.value->is<prim::Attention>() || (is_opaque(*writer.value) && only_reshapes)) ||
        !writer.destinations.empty())
      return;
    Index index = identity_index(writer.value->shape);
    for (auto view = views.rbegin(); view != views.rend(); ++view)
      index = result_index(**view, index);
    Slot& slot = slots_[id];
    const Access& destination = slot.destinations.back();
    Affine affine = split_affine(offset_of(destination, index), writer.value->shape.size());
    if (!affine.rest.is(0)) return;
    fill_unit_strides(writer.value->shape, affine.strides);
    writer.destinations.push_back({destination.buffer, affine.offset, std::move(affine.strides)});
    writer.first_reader = std::min(writer.first_reader, slot.first_reader);
    slot.destinations.pop_back();
  }

  /// The kernel that makes some levels can store each a few times, as an upsample does.
  void pass_destinations_to_repeated(int id) {
    constexpr int64_t kMostCopies = 4;
    Slot& slot = slots_[id];
    if (!slot.value->is<prim::Reshape>() || !holds_levels(slot.value->dtype) ||
        state_.target.flops_per_launch == 0) {
      return;
    }
    const Slot& repeated = slots_[slot.inputs[0]];
    if (!repeated.value->is<prim::Broadcast>()) return;
    Slot& source = slots_[repeated.inputs[0]];
    const Shape& shape = repeated.value->shape;
    const Shape& small = source.value->shape;
    if (source.cluster == kNone || source.once_a_row) return;
    std::vector<Access> copies;
    const Index index = reshape_index(identity_index(shape), shape, slot.value->shape);
    for (const Access& destination : slot.destinations) {
      Affine affine = split_affine(offset_of(destination, index), shape.size());
      if (!affine.rest.is(0)) return;
      copies.push_back({destination.buffer, affine.offset, std::move(affine.strides)});
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (same(shape[axis], small[axis])) continue;
      const int64_t count = std::ssize(copies);
      if (!shape[axis].is_static() || count * shape[axis].hint() > kMostCopies) return;
      for (int64_t i = 0; i < count * (shape[axis].hint() - 1); ++i) {
        Access next = copies[i];
        next.offset = next.offset + next.strides[axis];
        copies.push_back(std::move(next));
      }
    }
    source.destinations.insert(source.destinations.end(), copies.begin(), copies.end());
    source.first_reader = std::min(source.first_reader, slot.first_reader);
    slot.destinations.clear();
  }

  void visit_view(int id) {
    Slot& slot = slots_[id];
    for (const Use& use : slot.uses) use_operands(slot, use);
    if (!slot.destinations.empty()) pass_destinations_to_kernel(id);
    if (!slot.destinations.empty()) pass_destinations_to_repeated(id);
    if (slot.destinations.empty()) return;
    if (slot.cluster == kNone) {
      slot.uses.clear();
      assign_new_kernel(id);
    } else {
      assign(id, slot.cluster, slot.index);
    }
  }

  void visit(int id) {
    Slot& slot = slots_[id];
    const ir::Node& node = *slot.value;
    if (!slot.is_leaf && (node.is_anchor() || is_opaque(node))) resolve_operands(slot);
    if (!slot.is_leaf && node.is<prim::Attention>()) {
      const DType dtype = type_at(node, node.dtype);
      give_suitable(slot, dtype, 1, [&](const Access& access) {
        return (type_of(access) == node.dtype || type_of(access) == dtype) &&
               state_.target.accepts(node, -1, {node.shape, access, nullptr});
      });
    } else if (!slot.is_leaf && is_opaque(node)) {
      give_suitable(slot, node.dtype, 1, [&](const Access& access) {
        return type_of(access) == node.dtype && is_whole(access, node.shape) &&
               same(state_.schedule.buffers[access.buffer].size, node.size());
      });
    }

    if (slot.is_given || slot.is_leaf) {
      if (!slot.destinations.empty()) assign_new_kernel(id);
      if (!node.is<prim::Concat>()) return;
      for (const int input : slot.inputs) {
        slots_[input].first_reader = std::min(slots_[input].first_reader, first_use(slot));
      }
    } else if (node.is_strided_view() && slot.depth >= 0) {
      visit_view(id);
    } else if (slot.cluster != kNone) {
      visit_member(id);
    } else {
      visit_floating(id);
    }
  }

  State& state_;
  std::vector<Slot>& slots_;
};

}  // namespace

void place_tensors(State& state, const ir::Graph& graph) { Placer(state).run(graph); }

}  // namespace ingot::passes::fusion
