#include "runtime/engine_file.h"

#include <fmt/format.h>
#include <ingot/error.h>
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <fstream>
#include <utility>

#include "runtime/program.h"
#include "support/hash.h"

namespace ingot::runtime {
namespace {

static_assert(std::endian::native == std::endian::little);

/// The line ends show a file that was transferred as text.
constexpr std::string_view kMagic = "\x89INGOT\r\n";
constexpr uint64_t kFormat = 1;
constexpr size_t kAlignment = 64;
constexpr size_t kLeastExternalBytes = 1024;
constexpr const char* kWeightsLocation = "weights";

std::string word(uint64_t value) { return {reinterpret_cast<const char*>(&value), sizeof value}; }

std::string counted(std::string_view bytes) { return word(bytes.size()).append(bytes); }

size_t padding_after(size_t size) { return (kAlignment - size % kAlignment) % kAlignment; }

class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  std::string_view take(uint64_t count) {
    if (count > rest_.size()) throw ModelError("it is cut short or damaged");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }
  uint64_t word() {
    uint64_t value = 0;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  std::string_view counted() { return take(word()); }
  size_t left() const { return rest_.size(); }

 private:
  std::string_view rest_;
};

/// A build sees to this, but anyone can write a file. Each shape is checked where it is planned.
void check_shape_settings(const Settings& settings, size_t inputs) {
  if (settings.example_shapes && settings.example_shapes->size() != inputs) {
    throw ModelError("its example shapes do not match its inputs");
  }
  const auto ascends = [](const InputShapes& from, const InputShapes& to) {
    return std::ranges::equal(from, to, [](const Shape& a, const Shape& b) {
      return std::ranges::equal(a, b, std::less_equal());
    });
  };
  for (const Profile& profile : settings.profiles.value_or(std::vector<Profile>())) {
    if (!ascends(profile.low, profile.best) || !ascends(profile.best, profile.high)) {
      throw ModelError("the shapes of one of its profiles do not ascend");
    }
  }
}

}  // namespace

void write_engine(const EngineFile& engine, const std::function<void(std::string_view)>& write) {
  std::vector<SharedBytes> weights;
  uint64_t weight_bytes = 0;
  const std::string graph = onnx::serialize_model(
      engine.model,
      [&](const onnx::Initializer&,
          const SharedBytes& content) -> std::optional<onnx::ExternalPlace> {
        const size_t size = content.bytes.size();
        if (size < kLeastExternalBytes) return std::nullopt;
        weights.push_back(content);
        return onnx::ExternalPlace{
            kWeightsLocation,
            std::exchange(weight_bytes, weight_bytes + size + padding_after(size))};
      });
  std::string kernels;
  for (const auto& [name, blob] : engine.kernels) kernels += counted(name) + counted(blob);

  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> checksum(XXH3_createState(),
                                                                          XXH3_freeState);
  XXH3_64bits_reset(checksum.get());
  const auto write_padded = [&](std::string_view bytes) {
    const std::string padding(padding_after(bytes.size()), '\0');
    for (const std::string_view part : {bytes, std::string_view(padding)}) {
      XXH3_64bits_update(checksum.get(), part.data(), part.size());
      write(part);
    }
  };
  write_padded(std::string(kMagic) + word(kFormat) + counted(to_json(engine.settings)) +
               counted(graph) + counted(kernels) + word(weight_bytes));
  for (const SharedBytes& weight : weights) write_padded(weight.bytes);
  write(word(XXH3_64bits_digest(checksum.get())));
}

EngineFile parse_engine(const SharedBytes& content) {
  const std::string_view bytes = content.bytes;
  if (!bytes.starts_with(kMagic)) {
    throw ModelError(bytes.empty()
                         ? "it is empty"
                         : "it is not an Ingot engine; `ingot build` makes one from ONNX");
  }
  Cursor cursor(bytes.substr(kMagic.size()));
  if (const uint64_t format = cursor.word(); format != kFormat) {
    throw ModelError(fmt::format(
        "it has format {}, and Ingot {} reads format {}: it is from a later release, or damaged",
        format, version(), kFormat));
  }
  const std::string_view settings = cursor.counted();
  const std::string_view graph = cursor.counted();
  Cursor kernels(cursor.counted());
  const uint64_t weight_bytes = cursor.word();
  cursor.take(padding_after(bytes.size() - cursor.left()));
  const SharedBytes weights{cursor.take(weight_bytes), content.owner};
  const size_t checked_bytes = bytes.size() - cursor.left();
  if (cursor.word() != hash_bytes(bytes.data(), checked_bytes) || cursor.left() > 0) {
    throw ModelError("it is damaged: its checksum does not match");
  }

  EngineFile engine;
  engine.settings = parse_settings(settings);
  engine.model = onnx::parse_model(graph, [&](const std::string&) { return weights; });
  check_shape_settings(engine.settings, describe_inputs(engine.model).size());
  while (kernels.left() > 0) {
    const std::string name(kernels.counted());
    engine.kernels[name] = kernels.counted();
  }
  return engine;
}

bool is_engine_file(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  std::string start(kMagic.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == kMagic;
}

}  // namespace ingot::runtime
