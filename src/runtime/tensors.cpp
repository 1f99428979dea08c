#include "runtime/tensors.h"

#include <fmt/ranges.h>
#include <ingot/error.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace ingot::runtime {
namespace {

constexpr int64_t kMostBytes = int64_t{1} << 40;

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j + 1] + 1, diagonal + (letter != b[j])});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

}  // namespace

DType parse_dtype(std::string_view name) {
  for (int i = 0; i <= static_cast<int>(DType::F64); ++i) {
    if (name_of(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  throw InputError(fmt::format("the element type '{}' is not supported", name));
}

std::string text(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::string text(const TensorInfo& info) {
  if (!info.has_rank) return "[...]";
  std::vector<std::string> axes;
  for (const Axis& axis : info.shape) {
    axes.push_back(axis.is_free() ? axis.name : std::to_string(axis.extent));
  }
  return fmt::format("[{}]", fmt::join(axes, ", "));
}

std::string list_names(std::span<const TensorInfo> infos) {
  std::string names;
  for (const TensorInfo& info : infos) {
    names += fmt::format("{}'{}'", names.empty() ? "" : ", ", info.name);
  }
  return names.empty() ? "none" : names;
}

std::string suggest(std::string_view word, std::span<const std::string> candidates) {
  const auto nearest = std::ranges::min_element(
      candidates, {}, [&](const std::string& candidate) { return edit_distance(word, candidate); });
  const bool is_alike = nearest != candidates.end() &&
                        2 * edit_distance(word, *nearest) <= std::max(word.size(), nearest->size());
  return is_alike ? fmt::format("; did you mean '{}'?", *nearest) : "";
}

size_t position_of(std::span<const TensorInfo> infos, std::string_view name,
                   std::string_view role) {
  const auto found = std::ranges::find(infos, name, &TensorInfo::name);
  if (found == infos.end()) {
    throw InputError(
        fmt::format("the model has no {} '{}'; it has {}", role, name, list_names(infos)));
  }
  return static_cast<size_t>(found - infos.begin());
}

std::vector<Tensor> by_position(std::span<const TensorInfo> infos, const NamedTensors& tensors,
                                std::string_view role) {
  for (const auto& entry : tensors) position_of(infos, entry.first, role);
  std::vector<Tensor> ordered;
  ordered.reserve(infos.size());
  for (const TensorInfo& info : infos) {
    const auto found = tensors.find(info.name);
    if (found == tensors.end()) {
      throw InputError(fmt::format("the {} '{}' ({} {}) is missing", role, info.name,
                                   name_of(info.dtype), text(info)));
    }
    ordered.push_back(found->second);
  }
  return ordered;
}

void check_count(std::span<const TensorInfo> infos, size_t count, std::string_view role) {
  if (count == infos.size()) return;
  throw InputError(fmt::format("{} {}s were given, but the model has {}: {}", count, role,
                               infos.size(), list_names(infos)));
}

void check_type(const TensorInfo& info, DType dtype, std::string_view role) {
  if (dtype == info.dtype) return;
  throw InputError(fmt::format("the {} '{}' is {}, but must be {}", role, info.name, name_of(dtype),
                               name_of(info.dtype)));
}

void check_shape(const TensorInfo& input, const Shape& shape) {
  const auto fits = [](const Axis& axis, int64_t extent) {
    return axis.is_free() || axis.extent == extent;
  };
  if (std::ranges::any_of(shape, [](int64_t extent) { return extent < 0; }) ||
      (input.has_rank && !std::ranges::equal(input.shape, shape, fits))) {
    throw InputError(fmt::format("the input '{}' has the shape {}, but must have {}", input.name,
                                 text(shape), text(input)));
  }
}

NamedTensors by_name(std::span<const TensorInfo> infos, std::vector<Tensor> tensors) {
  NamedTensors named;
  for (size_t i = 0; i < infos.size(); ++i) named.emplace(infos[i].name, std::move(tensors[i]));
  return named;
}

std::vector<Shape> shapes_of(std::span<const Tensor> tensors) {
  std::vector<Shape> shapes;
  for (const Tensor& tensor : tensors) shapes.push_back(tensor.shape());
  return shapes;
}

bool is_fixed(const TensorInfo& info) {
  return info.has_rank && std::ranges::none_of(info.shape, &Axis::is_free);
}

size_t checked_bytes(DType dtype, const Shape& shape) {
  if (std::ranges::count(shape, 0) > 0) return 0;
  auto bytes = static_cast<int64_t>(size_of(dtype));
  for (const int64_t extent : shape) {
    if (extent < 0)
      throw InputError(fmt::format("the shape {} has a negative extent", text(shape)));
    if (__builtin_mul_overflow(bytes, extent, &bytes) || bytes > kMostBytes) {
      throw OutOfMemory(fmt::format("a tensor of {} {} is beyond the limit of 1 TiB",
                                    name_of(dtype), text(shape)));
    }
  }
  return static_cast<size_t>(bytes);
}

}  // namespace ingot::runtime
