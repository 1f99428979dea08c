#include "vision/network.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>
#include <cstring>

#include "runtime/session.h"
#include "support/log.h"
#include "support/thread_pool.h"
#include "vision/detection_head.h"
#include "vision/outputs.h"

namespace ingot::vision {
namespace {

constexpr int64_t kAnyExtent = 4096;
constexpr size_t kMostIdleResults = 32;
/// A stream reuses its page-locked memory only after a wait, and more of that is slow to get.
constexpr size_t kMostStagedBytes = size_t{2} << 20;

const TensorInfo& only_input(const Engine& engine) {
  if (engine.inputs().size() != 1) {
    throw InputError(fmt::format("a picture must be the model's only input, but it has {} inputs",
                                 engine.inputs().size()));
  }
  return engine.inputs()[0];
}

void* entry_of(const Tensor& batch, int64_t index) {
  return static_cast<char*>(batch.data()) + batch.bytes() / batch.shape()[0] * index;
}

/// Scores and a head's boxes need no more work on the device.
bool is_final(const TensorInfo& output, const Shape& shape) {
  return output.name == kDetections || shape.empty() ||
         is_scores(output.dtype, {shape.begin() + 1, shape.end()});
}

}  // namespace

struct Network::Lane {
  explicit Lane(runtime::EngineState& engine)
      : pictures(engine.backend()),
        batch(engine.backend()),
        session(engine, engine.backend().make_stream(std::nullopt)) {}

  Slots pictures;
  Slots batch;
  Shape input_shape;
  /// For that input, unless they depend on the data.
  std::optional<std::vector<Shape>> output_shapes;
  runtime::Session session;
};

Network::Network(Engine engine)
    : engine_(std::move(engine)),
      input_(only_input(engine_), parse_settings(engine_.vision_settings())),
      fitting_(input_),
      routines_(engine_.state()->backend()),
      lanes_(Routines::kGpuLanes, SIZE_MAX,
             [this] { return std::make_unique<Lane>(*engine_.state()); }),
      results_(SIZE_MAX, kMostIdleResults,
               [this] { return std::make_unique<Slots>(engine_.state()->backend()); }) {}

Network::~Network() = default;

int Network::threads() const {
  const int wanted = engine_.state()->placement().threads;
  return wanted > 0 ? wanted : available_threads();
}

bool Network::uses_graphs_only() const {
  return on_gpu() || engine_.state()->placement().simulates_rounding;
}

Outputs Network::stand_in_outputs(int64_t free_extent) {
  std::vector<Tensor> stand_ins;
  for (const TensorInfo& output : engine_.outputs()) {
    Shape shape;
    for (const Axis& axis : output.shape)
      shape.push_back(axis.is_free() ? free_extent : axis.extent);
    if (!shape.empty()) shape[0] = 1;
    stand_ins.emplace_back(output.dtype, shape, nullptr);
  }
  return outputs_at(stand_ins, 1, 0);
}

std::optional<int64_t> Network::evident_classes() {
  const auto count = [this](int64_t free_extent) -> std::optional<int64_t> {
    const Outputs outputs = stand_in_outputs(free_extent);
    const std::vector<Tensor>& tensors = outputs.tensors;
    if (tensors.size() == 1 && is_scores(tensors[0].dtype(), tensors[0].shape()))
      return tensors[0].size();
    return detr_classes(outputs);
  };
  const std::optional<int64_t> classes = count(kAnyExtent);
  return classes == count(kAnyExtent + 1) ? classes : std::nullopt;
}

void Network::prepare() {
  routines_.prepare(fitting_.routine());
  const Outputs outputs = stand_in_outputs(kAnyExtent);
  if (!input_.settings().detection_head.empty()) return;
  for (const auto& suited : {map_routines(outputs), detection_routines(outputs)}) {
    for (const Routine& routine : suited) routines_.prepare(routine);
  }
}

/// Spare entries of a batch repeat the first picture, which is surely a valid input.
std::vector<Tensor> Network::run_from_host(std::span<const PlacedImage> pictures,
                                           const Shape& shape, const Manner& manner) const {
  const Tensor batch(input_.info().dtype, shape);
  for (int64_t i = 0; i < shape[0]; ++i) {
    if (i < std::ssize(pictures)) {
      input_.write(pictures[i].image, pictures[i].placement, batch, i, manner.threads);
    } else {
      std::memcpy(entry_of(batch, i), batch.data(), batch.bytes() / shape[0]);
    }
  }
  const auto turn =
      manner.turn != nullptr ? std::unique_lock(*manner.turn) : std::unique_lock<std::mutex>();
  return engine_.run(std::span(&batch, 1));
}

std::vector<Tensor> Network::run_on_device(std::span<const PlacedImage> pictures,
                                           const Shape& shape) {
  std::vector<std::vector<Tensor>> sources;
  for (const auto& [image, placement] : pictures)
    sources.push_back(fitting_.inputs(image, placement));
  const std::shared_ptr<Lane> lane = lanes_.borrow();
  plan::Stream& stream = lane->session.stream();
  const Tensor batch = lane->batch.take(0, input_.info().dtype, shape);
  try {
    size_t staged = 0;
    for (int64_t i = 0; i < shape[0]; ++i) {
      if (i < std::ssize(pictures)) {
        if (staged > kMostStagedBytes) {
          stream.wait();
          staged = 0;
        }
        staged += pictures[i].image.pixels().bytes();
        routines_.launch(fitting_.routine(), fitting_.sizes(sources[i]), sources[i],
                         entry_of(batch, i), stream, lane->pictures);
      } else {
        stream.upload(entry_of(batch, i), batch.data(), batch.bytes() / shape[0]);
      }
    }
    return run_lane(*lane, batch);
  } catch (...) {
    stream.wait();
    throw;
  }
}

std::vector<Tensor> Network::run_lane(Lane& lane, const Tensor& batch) {
  if (lane.input_shape != batch.shape()) {
    try {
      lane.output_shapes = engine_.output_shapes({&batch.shape(), 1});
    } catch (const InputError&) {
      lane.output_shapes.reset();  // If the shape itself is at fault, running it says so again.
    }
    lane.input_shape = batch.shape();
  }
  if (!lane.output_shapes) return lane.session.run({&batch, 1});

  const std::shared_ptr<Slots> slots = results_.borrow();
  std::vector<Tensor> results;
  for (const Shape& shape : *lane.output_shapes) {
    const TensorInfo& output = engine_.outputs()[results.size()];
    if (is_final(output, shape)) {
      results.emplace_back(output.dtype, shape);
    } else {
      void* memory = slots->take(results.size(), output.dtype, shape).data();
      results.emplace_back(output.dtype, shape, memory, engine_.device(), slots);
    }
  }
  lane.session.run({&batch, 1}, results);
  return results;
}

Outputs Network::outputs_at(std::span<const Tensor> results, int64_t batch, int64_t index) {
  Outputs outputs{.network = shared_from_this()};
  for (size_t i = 0; i < results.size(); ++i) {
    Shape shape = results[i].shape();
    void* entry = results[i].data();
    if (!shape.empty() && shape[0] == batch) {
      shape.erase(shape.begin());
      entry = entry_of(results[i], index);
    } else if (batch > 1) {
      continue;  // It belongs to no one picture.
    }
    outputs.tensors.emplace_back(results[i].dtype(), shape, entry, results[i].device(),
                                 std::make_shared<Tensor>(results[i]));
    outputs.names.push_back(engine_.outputs()[i].name);
  }
  return outputs;
}

std::vector<Prediction> Network::run(std::span<const PlacedImage> pictures, const Manner& manner) {
  const int64_t batch =
      std::max({input_.info().shape[0].extent, manner.least_batch, std::ssize(pictures)});
  const Shape shape = input_.shape(pictures[0].placement, batch);
  const std::vector<Tensor> results =
      uses_graphs_only() ? run_on_device(pictures, shape) : run_from_host(pictures, shape, manner);
  std::vector<Prediction> predictions;
  for (const PlacedImage& picture : pictures) {
    auto outputs = std::make_shared<Outputs>(outputs_at(results, batch, std::ssize(predictions)));
    outputs->placement = picture.placement;
    outputs->threads = manner.threads;
    predictions.emplace_back(std::move(outputs));
  }
  return predictions;
}

void prepare_for_pictures(const Engine& engine, const VisionOptions& options) {
  if (engine.vision_settings() == resolve_settings({})) return;
  try {
    const auto network = std::make_shared<Network>(engine);
    if (const std::optional<int64_t> classes = network->evident_classes())
      check_labels(network->input().settings(), *classes, options.labels.string());
    if (network->on_gpu()) network->prepare();
  } catch (const InputError& error) {
    log::debug("no kernels for pictures: {}", error.what());
  }
}

}  // namespace ingot::vision
