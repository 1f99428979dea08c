#include "cuda/source.h"

#include <algorithm>

namespace ingot::cuda {

Problem Problem::of(const plan::Schedule& schedule, const plan::Group& group,
                    const Hardware& hardware) {
  // This leaves room for tiles that reach past the end.
  constexpr int64_t kLargestNarrow = (int64_t{1} << 31) - (1 << 24);
  bool is_huge = product(group.extents) > kLargestNarrow;
  for (const auto& used : {buffers_read(group), buffers_written(group)}) {
    for (const int buffer : used)
      is_huge = is_huge || schedule.buffers[buffer].size > kLargestNarrow;
  }
  for (const plan::Operand* operand : operands_of(group)) {
    is_huge = is_huge || product(operand->shape) > kLargestNarrow;
  }
  return {schedule, group, hardware, is_huge};
}

bool Problem::uses_tensor_cores() const {
  const DType dtype = group.operand_type;
  if (dtype == DType::F32) return hardware.tf32;
  return size_of(dtype) == 1 || dtype == DType::F16 || dtype == DType::BF16;
}

DType Problem::sum_type() const {
  if (!uses_tensor_cores()) return group.operand_type;
  return is_float(group.operand_type) ? DType::F32 : DType::I32;
}

std::string_view type_name(DType dtype) {
  static constexpr std::array kNames = {"bool", "i8",  "u8",  "i16",  "u16", "i32", "u32",
                                        "i64",  "u64", "f16", "bf16", "f32", "f64", "f8"};
  return kNames.at(static_cast<size_t>(dtype));
}

Source::Source(const Problem& problem, bool generic) : problem_(problem), generic_(generic) {
  kernel_.wide_integers = problem.is_huge;
  if (problem.hardware.bounded_waits) declare("#define BOUNDED_WAITS");
  append(prelude_, "#include \"types.cuh\"\nusing Index = i{0};\nusing Unsigned = u{0};",
         problem.is_huge ? 64 : 32);
}

std::string Source::pointer(int buffer) {
  const auto [entry, is_new] =
      buffer_names_.try_emplace(buffer, fmt::format("b{}", buffer_names_.size()));
  if (is_new)
    pointer(entry->second, problem_.buffer(buffer).dtype,
            address_of(problem_, {buffer, base_of(buffer)}));
  return "p." + entry->second;
}

int64_t Source::base_of(int buffer) const {
  std::optional<int64_t> lowest;
  const auto note = [&](const plan::Access& access) {
    if (access.buffer != buffer) return;
    const int64_t offset =
        access.offset.is_static() ? std::max<int64_t>(access.offset.hint(), 0) : 0;
    lowest = std::min(lowest.value_or(offset), offset);
  };
  for (const plan::Expr& expr : problem_.group.exprs) note(expr.access);
  for (const plan::Store& store : problem_.group.stores) note(store.access);
  return lowest.value_or(0);
}

std::string Source::integer(const Dim& dim) {
  if (dim.is_static()) return fmt::format("Index({})", dim.hint());
  const auto [entry, is_new] =
      dim_names_.try_emplace(dim.hash(), fmt::format("d{}", dim_names_.size()));
  if (is_new) integer(entry->second, dim);
  return "p." + entry->second;
}

std::string Source::real(double value) {
  append(reals_, "  f32 r{};", kernel_.reals.size());
  kernel_.reals.push_back(static_cast<float>(value));
  return fmt::format("p.r{}", kernel_.reals.size() - 1);
}

void Source::pointer(std::string_view name, DType dtype, Address address) {
  append(pointers_, "  {}* {};", type_name(dtype), name);
  kernel_.pointers.push_back(std::move(address));
}

void Source::integer(std::string_view name, const Dim& dim) {
  if (dim.is_static() && !generic_) {
    append(integers_, "  static constexpr Index {} = Index({});", name, dim.hint());
  } else {
    append(integers_, "  Index {};", name);
    kernel_.integers.push_back(dim);
  }
}

void Source::map(std::string_view name, TensorMap map) {
  append(maps_, "  TensorMap {};", name);
  kernel_.maps.push_back(std::move(map));
}

void Source::type(std::string_view name, DType dtype) {
  append(prelude_, "using {} = {};", name, type_name(dtype));
}

void Source::declare(std::string_view text) { append(prelude_, "{}", text); }

Kernel Source::finish(std::string_view body, const Shape& shape) {
  kernel_.blocks = shape.blocks;
  kernel_.threads = shape.threads;
  kernel_.shared_bytes = shape.shared_bytes;
  constant("kThreads", shape.threads);
  kernel_.source = fmt::format(
      "{}struct Params {{\n{}  {}\n{}{}}};\n"
      "#define KERNEL extern \"C\" __global__ __launch_bounds__(kThreads, {}) {}"
      "void kernel(const __grid_constant__ Params p)\n{}\n",
      prelude_, maps_, LaunchHeader::kDeclaration, pointers_, integers_ + reals_,
      shape.blocks_per_sm,
      shape.cluster > 1 ? fmt::format("__cluster_dims__({}, 1, 1) ", shape.cluster) : "", body);
  return std::move(kernel_);
}

Address address_of(const Problem& problem, const plan::Access& access) {
  return {access.buffer, nullptr, access.offset * size_of(problem.buffer(access.buffer).dtype)};
}

std::vector<Candidate> candidates_for(const Problem& problem) {
  const plan::Group& group = problem.group;
  std::vector<Candidate> candidates;
  if (group.as<plan::Pointwise>() != nullptr) {
    candidates = pointwise_candidates(problem);
  } else if (group.as<plan::Rows>() != nullptr) {
    candidates = row_candidates(problem);
  } else if (group.as<plan::Opaque>() != nullptr) {
    candidates = ordered_candidates(problem);
  } else if (group.as<plan::Attention>() != nullptr) {
    candidates = attention_candidates(problem);
  } else {
    candidates = depthwise_candidates(problem);
    if (candidates.empty()) candidates = hopper_contraction_candidates(problem);
    if (candidates.empty()) candidates = contraction_candidates(problem);
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::estimate_us);
  return candidates;
}

}  // namespace ingot::cuda
