#include "onnx/stage.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "ir/elements.h"
#include "ir/fold.h"
#include "ir/solve.h"
#include "onnx/lowering.h"
#include "onnx/operators.h"
#include "onnx/ops/convert.h"
#include "onnx/sizes.h"
#include "support/hash.h"

namespace ingot::onnx {
namespace {

using Kind = Slot::Kind;

uint64_t bit_of(size_t position) { return uint64_t{1} << std::min<size_t>(position, 63); }

uint64_t free_bits(const std::vector<Dim>& dims) {
  uint64_t bits = 0;
  for (size_t i = 0; i < dims.size(); ++i) bits |= dims[i].is_static() ? 0 : bit_of(i);
  return bits;
}

void add_terms(const Slot& slot, std::vector<Dim>& terms) {
  std::ranges::copy(slot.all_terms(), std::back_inserter(terms));
  for (const Slot& element : slot.elements) add_terms(element, terms);
}

/// What a stage sees of the slots that it uses.
struct Survey {
  uint64_t signature = 0;
  Stage::Arguments arguments;

  void add(const Slot& slot) {
    const Tensor& tensor = slot.tensor;
    const uint64_t words[] = {static_cast<uint64_t>(slot.kind),
                              static_cast<uint64_t>(slot.type),
                              static_cast<uint64_t>(tensor.dtype()),
                              tensor.shape().size(),
                              slot.constant ? slot.constant->fingerprint : 0,
                              slot.elements.size()};
    signature = hash_bytes(words, sizeof words, signature);
    if (slot.kind == Kind::Integers) {
      for (const int64_t extent : tensor.shape()) signature = hash_mix(signature, extent);
    }
    if (slot.kind == Kind::Stored && tensor.size() > 0) arguments.inputs.push_back(tensor);
    std::ranges::copy(slot.numbers(), std::back_inserter(arguments.bindings));
    for (const Slot& element : slot.elements) add(element);
  }
};

Survey survey_of(std::span<const Variable> uses, const Slots& slots) {
  Survey survey;
  for (const Variable variable : uses) survey.add(slots[variable]);
  return survey;
}

/// Quicker than a hash set, which matters as each stage goes over all the steps after it.
class VariableSet {
 public:
  explicit VariableSet(const Program& program) : has_(program.names.size()) {}

  void insert(std::span<const Variable> variables) {
    for (const Variable variable : variables) {
      if (variable != kAbsent) has_[variable] = true;
    }
  }
  bool contains(Variable variable) const { return variable != kAbsent && has_[variable]; }

 private:
  std::vector<bool> has_;
};

class StageBuilder {
 public:
  /// Says of a positive integer, by its place among all numbers, whether to rely on that.
  using IsCount = std::function<bool(size_t)>;

  StageBuilder(Stage& stage, const Program& program, const Slots& slots, IsCount is_count)
      : stage_(stage),
        program_(program),
        slots_(slots),
        is_count_(std::move(is_count)),
        lowering_(program, stage.derivations,
                  [this](Variable variable) { return recall(variable); }) {}

  void build(const Progress& progress) {
    const Block& block = *progress.block;
    most_strands_ = block.most_strands;
    std::vector<bool> done = progress.done;
    for (size_t i = 0; i < block.steps.size(); ++i) done[i] = done[i] || advance(block.steps[i]);
    if (waiting_.empty()) {
      &block == &program_.main ? add_model_outputs(block) : add_results(block);
      return add_finished(block, VariableSet(program_));
    }

    VariableSet needed(program_);
    needed.insert(block.outputs);
    for (const Step* step : waiting_) needed.insert(step->needs);
    define_variables(needed);
    add_finished(block, needed);
    stage_.next.emplace(block, std::move(done));
  }

 private:
  // From slots to items.

  Item recall(Variable variable) {
    stage_.uses.push_back(variable);
    survey_.add(slots_[variable]);
    stage_.signature = survey_.signature;
    return item_of(slots_[variable], program_.names[variable], variable != program_.entropy);
  }

  /// Every number gets a symbol, so that the bindings are just the numbers. A fixed one is guarded.
  std::vector<Dim> dims_of(const Slot& slot, const std::string& name, bool may_count) {
    constexpr int64_t kLargestCount = int64_t{1} << 31;
    std::vector<Dim> dims;
    for (const int64_t value : slot.numbers()) {
      const size_t place = stage_.symbols->size() - stage_.derivations.all().size();
      const bool is_count = slot.kind == Kind::Stored ||
                            (may_count && value > 0 && value < kLargestCount && is_count_(place));
      const Dim symbol =
          stage_.symbols->add(name + "[" + std::to_string(dims.size()) + "]", value,
                              is_count ? ir::Symbols::Range::Extent : ir::Symbols::Range::Value);
      if (is_count && slot.kind == Kind::Integers) {
        stage_.symbols->guard(symbol - kLargestCount, ir::Symbols::Relation::Negative);
      }
      dims.push_back((slot.free & bit_of(dims.size())) != 0 ? symbol : symbol.specialize());
    }
    return dims;
  }

  Item item_of(const Slot& slot, const std::string& name, bool may_count = true) {
    std::vector<Dim> dims = dims_of(slot, name, may_count);
    switch (slot.kind) {
      case Kind::Nothing:
        return {};
      case Kind::Constant:
        return {slot.constant, slot.type};
      case Kind::Integers:
        return widened(ir::dims(std::move(dims), ir::to_shape(slot.tensor.shape())), slot.type);
      case Kind::Stored: {
        std::vector<Value>& inputs = stage_.graph.inputs;
        const Value input = ir::input(static_cast<int>(inputs.size()), slot.tensor.dtype(), dims);
        if (slot.tensor.size() > 0) inputs.push_back(input);
        return widened(input, slot.type);
      }
      case Kind::Sequence:
        break;
    }
    std::vector<Item> items;
    for (const Slot& element : slot.elements) items.push_back(item_of(element, name));
    return Item(std::move(items));
  }

  // Steps.

  /// The host appends to a sequence from an earlier stage, so that no stage depends on its length.
  bool only_passes_sequence_on(const Step& step) const {
    const bool appends = step.op->name == "SequenceInsert" && step.inputs.size() == 2;
    const bool copies = step.op->name == "Identity" && step.inputs.size() == 1;
    return (appends || copies) && !lowering_.has(step.inputs[0]) &&
           slots_[step.inputs[0]].kind == Kind::Sequence;
  }

  /// Asks for the integers that a step takes sizes from. Says whether any are still to be read.
  bool want_sizes(const Step& step) {
    bool is_any_unread = false;
    for (const Variable variable : step.size_inputs) {
      if (missing_.contains(variable)) continue;
      const Value& x = lowering_.get(variable).tensor;
      if (!is_parameter(x) || !ir::depends_on_data(x)) continue;
      wanted_.try_emplace(x->fingerprint);
      is_any_unread = true;
    }
    return is_any_unread;
  }

  /// Whether the stage has room for the strands that a step brings in from earlier ones.
  bool take_on_strands(const Step& step) {
    std::set<Variable> strands = strands_;
    const auto add = [&](Variable variable) {
      if (!lowering_.has(variable)) strands.insert(program_.strands[variable]);
    };
    std::ranges::for_each(step.needs, add);
    if (step.memory != kAbsent && slots_[step.memory].kind != Kind::Nothing) add(step.memory);
    strands.erase(kAbsent);
    if (!strands_.empty() && strands.size() > std::max(strands_.size(), most_strands_))
      return false;
    strands_ = std::move(strands);
    return true;
  }

  /// Whether the step is done once the stage has run.
  bool advance(const Step& step) {
    bool is_hosted = false;
    const bool is_ready =
        std::ranges::none_of(step.needs, [&](Variable need) { return missing_.contains(need); });
    const bool has_room = !is_ready || take_on_strands(step);
    const bool awaits_sizes = has_room && want_sizes(step) && step.computes_size;
    if (is_ready && has_room && !awaits_sizes) {
      try {
        if (only_passes_sequence_on(step)) throw NeedsHost{};
        lowering_.lower(step, true);
        std::ranges::copy(step.outputs, std::back_inserter(computed_));
        return true;
      } catch (NeedsContent& stop) {
        for (const Value& x : stop.wanted) wanted_[x->fingerprint] = stop.most;
        memories_.emplace_back(step.memory, Item(std::move(stop.memory)));
      } catch (const NeedsHost&) {
        if (!step.blocks.empty() && step.op->name != "If" && step.op->name != "Loop") {
          fail("{}: sizes in its subgraph may not depend on data", step.title());
        }
        stage_.hosted.push_back(&step);
        is_hosted = true;
      }
    }
    waiting_.push_back(&step);
    missing_.insert(step.outputs);
    return is_hosted;
  }

  // From items to recipes. All inputs must be known by now, since outputs are counted after them.

  void define_variables(const VariableSet& needed) {
    for (const Variable variable : computed_) {
      if (!needed.contains(variable)) continue;
      stage_.definitions.emplace_back(variable, recipe_of(lowering_.get(variable), false));
    }
    // Integers that one step reads are known to all from then on.
    for (const Variable variable : stage_.uses) {
      const Item& item = lowering_.get(variable);
      if (item.tensor && wanted_.contains(item.tensor->fingerprint)) {
        stage_.definitions.emplace_back(variable, recipe_of(item, false));
      }
    }
    for (const auto& [variable, memory] : memories_) {
      stage_.definitions.emplace_back(variable, recipe_of(memory, true));
      stage_.memories.push_back(variable);
    }
  }

  void add_finished(const Block& block, const VariableSet& needed) {
    std::unordered_set<Variable> kept(block.captures.begin(), block.captures.end());
    kept.insert(stage_.memories.begin(), stage_.memories.end());
    for (const Variable variable : stage_.uses) {
      if (!needed.contains(variable) && !kept.contains(variable))
        stage_.finished.push_back(variable);
    }
  }

  void add_results(const Block& block) {
    // No stage should depend on the length of a sequence that it only passes on.
    for (const Variable output : block.outputs) {
      if (slots_[output].kind != Kind::Sequence) lowering_.get(output);
    }
    for (const Variable output : block.outputs) {
      stage_.results.push_back(lowering_.has(output) ? recipe_of(lowering_.get(output), false)
                                                     : Recipe{.untouched = output});
    }
  }

  void add_model_outputs(const Block& block) {
    for (const Variable output : block.outputs) lowering_.get(output);
    for (size_t i = 0; i < block.outputs.size(); ++i) {
      const Value output = lowering_.model_output(i);
      stage_.results.push_back(stored_recipe(output, element_type(output->dtype)));
    }
  }

  Recipe stored_recipe(const Value& x, ElementType type) {
    Recipe recipe{{Kind::Stored, type, {}, free_bits(x->shape)}, x->shape};
    if (x->size().is(0)) {
      recipe.slot.tensor = Tensor(x->dtype, {0}, nullptr);
    } else {
      recipe.source = source_of(x);
    }
    return recipe;
  }

  size_t source_of(const Value& x) {
    const Value& whole = x->is<ir::prim::Reshape>() ? x->inputs[0] : x;
    if (const auto* input = whole->as<ir::prim::Input>()) return input->position;
    ir::Graph& graph = stage_.graph;
    const auto [entry, is_new] =
        sources_.try_emplace(whole->fingerprint, graph.inputs.size() + graph.outputs.size());
    if (is_new) graph.outputs.push_back(whole);
    return entry->second;
  }

  /// A float that is read becomes a constant, so only the step that wants it gets it that way.
  Recipe recipe_of(const Item& item, bool may_read_floats) {
    constexpr int64_t kMaxIntegers = 64;
    Recipe recipe;
    if (item.sequence) {
      recipe.slot.kind = Kind::Sequence;
      for (const Item& element : *item.sequence) {
        recipe.elements.push_back(recipe_of(element, may_read_floats));
      }
    }
    const Value& x = item.tensor;
    if (!x) return recipe;
    const ElementType type =
        item.type == ElementType::Undefined ? element_type(x->dtype) : item.type;
    if (x->is_constant) return {Slot::of_constant(type, x)};
    if (!is_float(x->dtype) && std::ranges::all_of(x->shape, &Dim::is_static) &&
        (x->size().hint() <= kMaxIntegers || x->is<ir::prim::Dims>())) {
      if (auto values = ir::derived_dims(x, stage_.derivations)) {
        return {{Kind::Integers, type, {}, free_bits(*values)}, x->shape, *values};
      }
    }
    recipe = stored_recipe(x, type);
    recipe.is_read = recipe.source && wanted_.contains(x->fingerprint) &&
                     (may_read_floats || !is_float(x->dtype));
    if (recipe.is_read &&
        std::ranges::count(stage_.reads, recipe.source, &Stage::Read::source) == 0) {
      stage_.reads.push_back({recipe.source.value(), wanted_[x->fingerprint]});
    }
    return recipe;
  }

  Stage& stage_;
  const Program& program_;
  const Slots& slots_;
  IsCount is_count_;
  Lowering lowering_;
  Survey survey_;

  size_t most_strands_ = 0;
  std::set<Variable> strands_;
  std::vector<Variable> computed_;
  /// The steps that are stopped, hosted or behind such a one, and their outputs.
  std::vector<const Step*> waiting_;
  VariableSet missing_{program_};
  std::vector<std::pair<Variable, Item>> memories_;
  // By fingerprint.
  std::unordered_map<uint64_t, std::optional<Dim>> wanted_;  // With `Read::most`.
  std::unordered_map<uint64_t, size_t> sources_;
};

}  // namespace

Slot Slot::of_integers(ElementType type, std::vector<int64_t> shape,
                       std::span<const int64_t> values) {
  return {Kind::Integers, type, ir::from_integers(DType::I64, std::move(shape), values), kAllFree};
}

Slot Slot::of_constant(ElementType type, ir::Value value) {
  return {.kind = Kind::Constant, .type = type, .constant = std::move(value)};
}

std::span<const int64_t> Slot::numbers() const {
  if (kind == Kind::Stored) return tensor.shape();
  return kind == Kind::Integers ? tensor.values<int64_t>() : std::span<int64_t>();
}

Dim Slot::term(size_t position) const {
  return terms.empty() ? Dim(numbers()[position]) : terms[position];
}

Progress::Progress(const Block& of, std::vector<bool> steps_done)
    : block(&of), done(std::move(steps_done)) {
  done.resize(of.steps.size());
  key = hash_mix(reinterpret_cast<uintptr_t>(block), std::hash<std::vector<bool>>()(done));
}

Slot Recipe::follow(const Outcome& outcome) const {
  std::vector<int64_t> extents = ir::evaluate(shape, outcome.bindings);
  if (is_read) {
    Slot content = outcome.contents[source.value()];
    content.type = slot.type;
    if (content.constant) content.constant = ir::reshape(content.constant, ir::to_shape(extents));
    if (!content.constant) content.tensor = content.tensor.reshaped(extents);
    return content;
  }
  Slot result = slot;
  if (slot.kind == Kind::Stored) {
    result.tensor = (source ? outcome.sources[*source] : slot.tensor).reshaped(extents);
  } else if (slot.kind == Kind::Integers) {
    result.tensor = ir::from_integers(DType::I64, extents, ir::evaluate(values, outcome.bindings));
  }
  if (!outcome.terms.empty()) {
    for (const Dim& dim : slot.kind == Kind::Stored ? shape : values) {
      result.terms.push_back(ir::substitute(dim, outcome.terms));
    }
  }
  for (const Recipe& element : elements) result.elements.push_back(element.follow(outcome));
  return result;
}

void Stage::lower(const Program& program, const Progress& progress, const Slots& slots,
                  bool is_general) {
  const auto build = [&](const StageBuilder::IsCount& is_count) {
    *this = Stage();
    derivations = ir::Derivations(symbols, is_general);
    StageBuilder(*this, program, slots, is_count).build(progress);
  };
  // Knowing that an integer is positive makes better kernels. A general stage relies on that only
  // where a first lowering shows that it could not serve a zero anyway.
  std::vector<size_t> positive;
  build([&](size_t place) {
    positive.push_back(place);
    return !is_general;
  });
  if (!is_general) return;
  const Survey survey = survey_of(uses, slots);
  std::erase_if(positive, [&](size_t place) {
    std::vector<int64_t> bindings = survey.arguments.bindings;
    bindings[place] = 0;
    return derivations.complete(bindings) && symbols->admits(bindings);
  });
  if (positive.empty()) return;
  build([&](size_t place) { return std::ranges::binary_search(positive, place); });
}

bool Stage::suits(const Slots& slots) const {
  return survey_of(uses, slots).signature == signature;
}

std::optional<Stage::Arguments> Stage::bind(const Slots& slots) const {
  Survey survey = survey_of(uses, slots);
  std::vector<int64_t>& bindings = survey.arguments.bindings;
  if (survey.signature != signature || !derivations.complete(bindings) ||
      !symbols->admits(bindings)) {
    return std::nullopt;
  }
  return std::move(survey.arguments);
}

std::vector<Dim> Stage::terms(const Slots& slots) const {
  std::vector<Dim> terms;
  for (const Variable variable : uses) add_terms(slots[variable], terms);
  return terms;
}

}  // namespace ingot::onnx
