#include "runtime/npy.h"

#include <fmt/ranges.h>
#include <ingot/error.h>
#include <zip.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <deque>
#include <numeric>
#include <utility>

#include "ir/ops.h"
#include "runtime/constants.h"
#include "runtime/files.h"
#include "runtime/tensors.h"
#include "support/mapped_file.h"

namespace ingot::runtime {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::string_view kSuffix = ".npy";
constexpr size_t kMostAxes = 64;  // As in NumPy.
constexpr size_t kChunk = size_t{1} << 20;
/// In the order of DType.
constexpr std::array<std::string_view, 13> kCodes = {"b1", "i1", "u1", "i2", "u2", "i4", "u4",
                                                     "i8", "u8", "f2", "V2", "f4", "f8"};

/// What follows a key in the header's dictionary, between two marks.
std::string_view field(std::string_view header, std::string_view key, char open, char close) {
  const size_t colon = header.find(':', header.find(key));
  const size_t start = header.find(open, colon);
  const size_t end = start == header.npos ? start : header.find(close, start + 1);
  if (end == header.npos) throw InputError(fmt::format("its header lacks '{}'", key));
  return header.substr(start + 1, end - start - 1);
}

Shape parse_shape(std::string_view text) {
  Shape shape;
  while (true) {
    text.remove_prefix(std::min(text.find_first_not_of(", L"), text.size()));
    if (text.empty()) return shape;
    int64_t extent = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), extent);
    if (error != std::errc() || extent < 0) throw InputError("its shape is invalid");
    if (shape.size() == kMostAxes)
      throw InputError(fmt::format("it has more than {} axes", kMostAxes));
    shape.push_back(extent);
    text = {end, text.end()};
  }
}

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;
using Source = std::unique_ptr<zip_source_t, decltype(&zip_source_free)>;

/// Grows with what really arrives, since the size that an archive declares may be false.
std::string read_member(zip_t* archive, zip_uint64_t index, size_t& room) {
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> member(
      zip_fopen_index(archive, index, 0), zip_fclose);
  if (!member) throw InputError(zip_strerror(archive));
  std::string bytes;
  for (zip_int64_t count = 1; count > 0;) {
    const size_t size = bytes.size();
    const size_t step = std::clamp<size_t>(size, 4096, kChunk);
    bytes.resize(size + step);
    count = zip_fread(member.get(), bytes.data() + size, step);
    if (count < 0) throw InputError(zip_file_strerror(member.get()));
    if (std::cmp_greater(count, room))
      throw InputError("it unpacks to more than a file of this size can hold");
    room -= static_cast<size_t>(count);
    bytes.resize(size + static_cast<size_t>(count));
  }
  return bytes;
}

NamedTensors parse_npz(std::string_view bytes) {
  const Source source(zip_source_buffer_create(bytes.data(), bytes.size(), 0, nullptr),
                      zip_source_free);
  const Archive archive(zip_open_from_source(source.get(), ZIP_RDONLY, nullptr), zip_discard);
  if (archive) zip_source_keep(source.get());
  if (!archive || bytes.empty()) throw InputError("it is not an .npz file, or it is cut short");
  NamedTensors tensors;
  // Deflate, which NumPy uses, cannot do better. Other methods and overlapping members can.
  constexpr size_t kBestRatio = 1032;
  size_t room = kBestRatio * bytes.size();
  for (zip_int64_t i = 0; i < zip_get_num_entries(archive.get(), 0); ++i) {
    const char* member = zip_get_name(archive.get(), i, ZIP_FL_ENC_RAW);
    if (!member) throw InputError(zip_strerror(archive.get()));
    std::string name = member;
    if (name.ends_with(kSuffix)) name.resize(name.size() - kSuffix.size());
    try {
      tensors[name] = parse_npy(read_member(archive.get(), i, room));
    } catch (const Error& error) {
      throw InputError(fmt::format("the array '{}': {}", name, error.what()));
    }
  }
  return tensors;
}

template <class Parse>
auto read(const std::filesystem::path& path, Parse parse) {
  SharedBytes file;
  try {
    file = map_file(path);
  } catch (const Error& error) {
    throw InputError(error.what());
  }
  try {
    return parse(file.bytes);
  } catch (const Error& error) {
    throw InputError(fmt::format("cannot read {}: {}", path.string(), error.what()));
  }
}

}  // namespace

Tensor parse_npy(std::string_view bytes) {
  constexpr size_t kLengthAt = 8;
  if (!bytes.starts_with(kMagic) || bytes.size() < kLengthAt + 4) {
    throw InputError("it is not an .npy file");
  }
  const size_t width = bytes[kMagic.size()] == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, &bytes[kLengthAt], width);
  bytes.remove_prefix(kLengthAt + width);
  if (length > bytes.size()) throw InputError("it is cut short");
  const std::string_view header = bytes.substr(0, length);
  bytes.remove_prefix(length);

  const std::string_view type = field(header, "descr", '\'', '\'');
  const auto* code = type.empty() ? kCodes.end() : std::ranges::find(kCodes, type.substr(1));
  if (code == kCodes.end()) {
    throw InputError(fmt::format("its element type '{}' is not a plain number", type));
  }
  const auto dtype = static_cast<DType>(code - kCodes.begin());
  Shape shape = parse_shape(field(header, "shape", '(', ')'));
  const bool is_fortran = field(header, "fortran_order", ':', ',').find("True") != header.npos;
  if (checked_bytes(dtype, shape) > bytes.size()) throw InputError("it is cut short");

  if (is_fortran) std::ranges::reverse(shape);
  Tensor tensor(dtype, shape);
  char* const data = static_cast<char*>(tensor.data());
  std::copy_n(bytes.data(), tensor.bytes(), data);
  if (const size_t size = size_of(dtype); type[0] == '>') {
    for (size_t at = 0; at < tensor.bytes(); at += size) std::reverse(data + at, data + at + size);
  }
  if (!is_fortran) return tensor;
  std::vector<int> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  return evaluate_constant(ir::transpose(ir::constant(tensor), order));
}

Tensor read_npy(const std::filesystem::path& path) { return read(path, parse_npy); }

NamedTensors read_npz(const std::filesystem::path& path) { return read(path, parse_npz); }

std::string encode_npy(const Tensor& tensor) {
  std::string header =
      fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({}{}), }}",
                  kCodes.at(static_cast<size_t>(tensor.dtype())), fmt::join(tensor.shape(), ", "),
                  tensor.shape().size() == 1 ? "," : "");
  header.append(63 - (kMagic.size() + 4 + header.size()) % 64, ' ').push_back('\n');
  std::string bytes(kMagic);
  bytes += {1, 0, static_cast<char>(header.size() & 255), static_cast<char>(header.size() >> 8)};
  bytes += header;
  return bytes.append(static_cast<const char*>(tensor.data()), tensor.bytes());
}

void write_npz(const std::filesystem::path& path, const NamedTensors& tensors) {
  AtomicFile file(path);
  const auto require = [&](bool succeeded) {
    if (!succeeded) throw Error(fmt::format("cannot pack the arrays for {}", path.string()));
  };
  const Source packed(zip_source_buffer_create(nullptr, 0, 0, nullptr), zip_source_free);
  Archive archive(zip_open_from_source(packed.get(), ZIP_TRUNCATE, nullptr), zip_discard);
  require(archive != nullptr);
  zip_source_keep(packed.get());
  std::deque<std::string> members;
  for (const auto& [name, tensor] : tensors) {
    const std::string& bytes = members.emplace_back(encode_npy(tensor));
    const zip_int64_t index =
        zip_file_add(archive.get(), (name + ".npy").c_str(),
                     zip_source_buffer(archive.get(), bytes.data(), bytes.size(), 0), 0);
    require(index >= 0 && zip_set_file_compression(archive.get(), index, ZIP_CM_STORE, 0) == 0);
  }
  require(zip_close(archive.get()) == 0);
  std::ignore = archive.release();

  require(zip_source_open(packed.get()) == 0);
  std::string chunk(kChunk, '\0');
  while (const zip_int64_t count = zip_source_read(packed.get(), chunk.data(), kChunk)) {
    require(count > 0);
    file.write({chunk.data(), static_cast<size_t>(count)});
  }
  file.commit();
}

}  // namespace ingot::runtime
