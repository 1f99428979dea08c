#include <fmt/format.h>
#include <ingot/error.h>
#include <ingot/vision.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <mutex>

#include "runtime/engine_state.h"
#include "support/thread_pool.h"
#include "vision/outputs.h"

namespace ingot {
namespace vision {

struct ModelState {
  Engine engine;
  std::shared_ptr<const PictureInput> input;

  int threads() const {
    const int wanted = engine.state()->placement().threads;
    return wanted > 0 ? wanted : available_threads();
  }
  bool on_gpu() const { return engine.device().kind != Device::Kind::Cpu; }
  const Axis& batch_axis() const { return input->info().shape[0]; }
};

}  // namespace vision
namespace {

using vision::ModelState;
using vision::Placement;

constexpr size_t kGpuBatch = 8;

struct PlacedImage {
  Image image;
  Placement placement;
};

/// Spare entries of a fixed batch repeat the first picture, which is surely a valid input.
Tensor make_batch(const ModelState& state, std::span<const PlacedImage> pictures, int threads) {
  const int64_t count = std::ssize(pictures), size = std::max(state.batch_axis().extent, count);
  Tensor batch(state.input->info().dtype, state.input->shape(pictures[0].placement, size));
  const size_t bytes = batch.bytes() / size;
  for (int64_t i = 0; i < size; ++i) {
    if (i < count) {
      state.input->write(pictures[i].image, pictures[i].placement, batch, i, threads);
    } else {
      std::memcpy(static_cast<char*>(batch.data()) + i * bytes, batch.data(), bytes);
    }
  }
  return batch;
}

Prediction prediction_at(const ModelState& state, const std::vector<Tensor>& results, int64_t batch,
                         int64_t index, const Placement& placement, int threads) {
  auto outputs = std::make_shared<vision::Outputs>(
      vision::Outputs{.placement = placement, .input = state.input, .threads = threads});
  for (size_t i = 0; i < results.size(); ++i) {
    Shape shape = results[i].shape();
    if (!shape.empty() && shape[0] == batch) {
      shape.erase(shape.begin());
    } else if (batch > 1) {
      continue;  // It belongs to no one picture.
    }
    char* entry = static_cast<char*>(results[i].data()) + results[i].bytes() / batch * index;
    outputs->tensors.emplace_back(results[i].dtype(), shape, entry, Device{},
                                  std::make_shared<Tensor>(results[i]));
    outputs->names.push_back(state.engine.outputs()[i].name);
  }
  return Prediction(std::move(outputs));
}

/// One call of `predict_files`. Each worker takes a batch of files through every step.
class Pipeline {
 public:
  Pipeline(const ModelState& state, std::span<const std::filesystem::path> files,
           const VisionModel::OnResult& on_result, const VisionModel::OnError& on_error)
      : state_(state), files_(files), on_result_(on_result), on_error_(on_error) {
    if (!state.input->has_one_size()) return;
    if (!state.batch_axis().is_free())
      batch_ = state.batch_axis().extent;
    else if (state.on_gpu())
      batch_ = kGpuBatch;
  }

  size_t batches() const { return (files_.size() + batch_ - 1) / batch_; }

  void work() {
    try {
      for (size_t first = 0; (first = next_.fetch_add(batch_)) < files_.size();) {
        process(first, std::min(first + batch_, files_.size()));
      }
    } catch (...) {
      next_ = files_.size();
      throw;
    }
  }

 private:
  int threads_each() const { return batches() == 1 ? state_.threads() : 1; }

  void process(size_t first, size_t end) {
    std::vector<PlacedImage> pictures;
    std::vector<size_t> indices;
    for (size_t index = first; index < end; ++index) {
      reporting_errors({&index, 1}, [&] {
        const Image image = read_image(files_[index]);
        pictures.push_back({image, state_.input->place(image)});
        indices.push_back(index);
      });
    }
    if (pictures.empty()) return;
    reporting_errors(indices, [&] {
      const Tensor batch = make_batch(state_, pictures, threads_each());
      const std::vector<Tensor> results = run(batch);
      for (int64_t i = 0; i < std::ssize(pictures); ++i) {
        reporting_errors({&indices[i], 1}, [&] {
          on_result_(indices[i], pictures[i].image,
                     prediction_at(state_, results, batch.shape()[0], i, pictures[i].placement,
                                   threads_each()));
        });
      }
    });
  }

  /// Each call in flight needs an arena, and two keep a GPU busy during copies.
  std::vector<Tensor> run(const Tensor& batch) {
    const std::lock_guard turn(lanes_[state_.on_gpu() ? calls_++ % lanes_.size() : 0]);
    return state_.engine.run(std::span(&batch, 1));
  }

  void reporting_errors(std::span<const size_t> indices, const std::function<void()>& step) const {
    try {
      step();
    } catch (const InputError& error) {
      const std::string message = error.what();
      for (const size_t index : indices) {
        const std::string file = files_[index].string();
        on_error_(index, message.find(file) == std::string::npos
                             ? fmt::format("{}: {}", file, message)
                             : message);
      }
    }
  }

  const ModelState& state_;
  std::span<const std::filesystem::path> files_;
  const VisionModel::OnResult& on_result_;
  const VisionModel::OnError& on_error_;
  size_t batch_ = 1;
  std::atomic<size_t> next_ = 0;
  std::atomic<size_t> calls_ = 0;
  std::array<std::mutex, 2> lanes_;
};

}  // namespace

VisionModel::VisionModel(Engine engine) {
  if (engine.inputs().size() != 1) {
    throw InputError(fmt::format("a picture must be the model's only input, but it has {} inputs",
                                 engine.inputs().size()));
  }
  auto input = std::make_shared<vision::PictureInput>(
      engine.inputs()[0], vision::parse_settings(engine.vision_settings()));
  state_ = std::make_shared<ModelState>(std::move(engine), std::move(input));
}

Prediction VisionModel::predict(const Image& image) const {
  const PlacedImage picture{image, state_->input->place(image)};
  const Tensor batch = make_batch(*state_, {&picture, 1}, state_->threads());
  return prediction_at(*state_, state_->engine.run(std::span(&batch, 1)), batch.shape()[0], 0,
                       picture.placement, state_->threads());
}

void VisionModel::predict_files(std::span<const std::filesystem::path> files,
                                const OnResult& on_result, const OnError& on_error) const {
  Pipeline pipeline(*state_, files, on_result, on_error);
  // Not the shared pool: the engine needs that while these threads wait for it.
  std::vector<std::future<void>> workers(std::min<size_t>(state_->threads(), pipeline.batches()));
  for (std::future<void>& worker : workers)
    worker = std::async(std::launch::async, &Pipeline::work, &pipeline);
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace ingot
