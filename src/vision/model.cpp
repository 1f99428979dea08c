#include <fmt/format.h>
#include <ingot/error.h>
#include <ingot/vision.h>

#include <algorithm>
#include <atomic>
#include <future>

#include "vision/network.h"

namespace ingot {
namespace {

using vision::Network;
using vision::PlacedImage;

constexpr size_t kGpuBatch = 8;

/// One call of `predict_files`. Each worker takes a batch of files through every step.
class Pipeline {
 public:
  Pipeline(Network& network, std::span<const std::filesystem::path> files,
           const VisionModel::OnResult& on_result, const VisionModel::OnError& on_error)
      : network_(network), files_(files), on_result_(on_result), on_error_(on_error) {
    if (!network.input().has_one_size()) return;
    if (const Axis& axis = network.input().info().shape[0]; !axis.is_free()) {
      batch_ = axis.extent;
    } else if (network.on_gpu() && files.size() >= kGpuBatch) {
      batch_ = kGpuBatch;
    }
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
  int threads_each() const { return batches() == 1 ? network_.threads() : 1; }

  void process(size_t first, size_t end) {
    std::vector<PlacedImage> pictures;
    std::vector<size_t> indices;
    for (size_t index = first; index < end; ++index) {
      reporting_errors({&index, 1}, [&] {
        const Image image = read_image(files_[index]);
        pictures.push_back({image, network_.input().place(image)});
        indices.push_back(index);
      });
    }
    if (pictures.empty()) return;
    reporting_errors(indices, [&] {
      // A short batch is filled up, since another shape might need another plan.
      const std::vector<Prediction> predictions =
          network_.run(pictures, static_cast<int64_t>(batch_), threads_each());
      for (size_t i = 0; i < pictures.size(); ++i) {
        reporting_errors({&indices[i], 1},
                         [&] { on_result_(indices[i], pictures[i].image, predictions[i]); });
      }
    });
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

  Network& network_;
  std::span<const std::filesystem::path> files_;
  const VisionModel::OnResult& on_result_;
  const VisionModel::OnError& on_error_;
  size_t batch_ = 1;
  std::atomic<size_t> next_ = 0;
};

}  // namespace

VisionModel::VisionModel(Engine engine) : network_(std::make_shared<Network>(std::move(engine))) {}

Prediction VisionModel::predict(const Image& image) const {
  const PlacedImage picture{image, network_->input().place(image)};
  return network_->run({&picture, 1}, 1, network_->threads())[0];
}

void VisionModel::predict_files(std::span<const std::filesystem::path> files,
                                const OnResult& on_result, const OnError& on_error) const {
  Pipeline pipeline(*network_, files, on_result, on_error);
  // Not the shared pool: the engine needs that while these threads wait for it.
  std::vector<std::future<void>> workers(std::min<size_t>(network_->threads(), pipeline.batches()));
  for (std::future<void>& worker : workers)
    worker = std::async(std::launch::async, &Pipeline::work, &pipeline);
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace ingot
