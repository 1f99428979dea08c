#include "onnx/op.h"

#include <algorithm>
#include <utility>

#include "ir/elements.h"
#include "ir/fold.h"
#include "onnx/lowering.h"
#include "onnx/ops/tools.h"
#include "onnx/sizes.h"

namespace ingot::onnx {

Op::Op(const Step& step, Lowering& lowering, bool may_recall)
    : step_(step), lowering_(lowering), may_recall_(may_recall), next_key_(step.inputs.size()) {}

const Item& Op::item(size_t input) const {
  return lowering_.get(input < input_count() ? step_.inputs[input] : kAbsent);
}

const Value& Op::operator[](size_t input) const {
  const Value& tensor = optional(input);
  if (!tensor) fail("it needs a tensor as input {}", input);
  return tensor;
}

std::vector<Value> Op::tensors() const {
  std::vector<Value> tensors = {(*this)[0]};
  for (size_t i = 1; i < input_count(); ++i) tensors.push_back((*this)[i]);
  return tensors;
}

const std::vector<Item>& Op::sequence(size_t input) const {
  const auto& sequence = item(input).sequence;
  if (!sequence) fail("it needs a sequence as input {}", input);
  return *sequence;
}

Item& Op::memory(size_t key) {
  if (std::exchange(may_recall_, false)) {
    memory_ = lowering_.get(step_.memory).sequence.value_or(memory_);
  }
  memory_.resize(std::max(memory_.size(), key + 1));
  return memory_[key];
}

const Value& Op::recall_input(size_t input) {
  if (memory(input).tensor) return memory(input).tensor;
  std::vector<Value> wanted;
  for (size_t i = 0; i < input_count(); ++i) {
    const Value& x = optional(i);
    if (i == input || (i > 0 && is_parameter(x) && ir::depends_on_data(x))) {
      wanted.push_back(x);
      memory(i) = x;
    }
  }
  throw NeedsContent{memory_, wanted};
}

const Value& Op::small_input(size_t input) const {
  constexpr int64_t kMaxCount = 1 << 16;
  const Value& x = (*this)[input];
  if (x->size().hint() > kMaxCount) fail("input {} has more than {} elements", input, kMaxCount);
  return x;
}

std::vector<Dim> Op::dims(size_t input) {
  const Value x = ir::cast(small_input(input), DType::I64);
  if (auto known = lowering_.known_dims(x)) return std::move(*known);
  return ir::known_dims(ir::cast(recall_input(input), DType::I64)).value();
}

bool Op::was_read(size_t input) { return memory(input).tensor != nullptr; }

Dim Op::dim(size_t input) {
  if ((*this)[input]->size() != 1) fail("input {} must be a single number", input);
  return dims(input)[0];
}

std::vector<int64_t> Op::integers(size_t input) { return ir::specialize(dims(input)); }

std::vector<double> Op::reals(size_t input) {
  if (const auto known = ir::known_tensor(small_input(input))) return ir::to_reals(*known);
  return ir::to_reals(ir::known_tensor(recall_input(input)).value());
}

std::vector<Dim> Op::dims(size_t input, std::string_view attribute) {
  return has(input) ? dims(input) : ir::to_shape(integers(attribute));
}

Dim Op::measure(const Value& scalar, std::optional<Dim> most) {
  const size_t key = next_key_++;
  if (const Value& earlier = memory(key).tensor) return ir::known_dims(earlier).value()[0];
  if (const auto known = lowering_.known_dims(scalar)) return known->at(0);
  memory(key) = scalar;
  throw NeedsContent{memory_, {scalar}, std::move(most)};
}

Value Op::keep(const Value& x) {
  Item& kept = memory(next_key_++);
  if (!kept.tensor) kept = x;
  return kept.tensor;
}

template <class T>
const T* Op::attribute(std::string_view name) const {
  const auto found = step_.attributes.find(name);
  if (found == step_.attributes.end()) return nullptr;
  if (!std::holds_alternative<T>(found->second)) fail("attribute '{}' has the wrong type", name);
  return &std::get<T>(found->second);
}

int64_t Op::integer(std::string_view name, std::optional<int64_t> fallback) const {
  if (const auto* value = attribute<int64_t>(name)) return *value;
  if (!fallback) fail("it lacks the attribute '{}'", name);
  return *fallback;
}

bool Op::flag(std::string_view name, bool fallback) const {
  const int64_t value = integer(name, fallback ? 1 : 0);
  if (value != 0 && value != 1) fail("{} must be 0 or 1, not {}", name, value);
  return value == 1;
}

double Op::real(std::string_view name, double fallback) const {
  const auto* value = attribute<float>(name);
  return value != nullptr ? *value : fallback;
}

std::string Op::text(std::string_view name, std::string_view fallback) const {
  const auto* value = attribute<std::string>(name);
  return value != nullptr ? *value : std::string(fallback);
}

std::string_view Op::choice(std::string_view name,
                            std::initializer_list<std::string_view> options) const {
  const std::string value = text(name, *options.begin());
  const auto* found = std::ranges::find(options, value);
  if (found == options.end()) fail("{} '{}' is not supported", name, value);
  return *found;
}

std::vector<int64_t> Op::integers(std::string_view name, std::vector<int64_t> fallback) const {
  const auto* values = attribute<std::vector<int64_t>>(name);
  if (values != nullptr) return *values;
  return fallback;
}

std::vector<float> Op::reals(std::string_view name) const {
  const auto* values = attribute<std::vector<float>>(name);
  return values != nullptr ? *values : std::vector<float>();
}

std::vector<std::string> Op::texts(std::string_view name) const {
  const auto* values = attribute<std::vector<std::string>>(name);
  return values != nullptr ? *values : std::vector<std::string>();
}

ElementType Op::type(std::string_view name, ElementType fallback) const {
  const int64_t number = integer(name, 0);
  return number == 0 ? fallback : static_cast<ElementType>(number);
}

int Op::axis(std::optional<int64_t> fallback) const {
  return normal_axis(integer("axis", fallback), (*this)[0]->rank());
}

}  // namespace ingot::onnx
