#include <fmt/format.h>
#include <ingot/error.h>
#include <ingot/vision.h>

#include <algorithm>
#include <condition_variable>
#include <future>
#include <utility>

#include "support/serial_scope.h"
#include "vision/network.h"

namespace ingot {
namespace {

using vision::Network;
using vision::PlacedImage;

constexpr size_t kGpuBatch = 8;
/// Without a bound, each worker might hold a whole batch of large pictures.
constexpr size_t kMostBytesPerWorker = size_t{64} << 20;

struct Batch {
  std::vector<PlacedImage> pictures;
  std::vector<size_t> indices;
  size_t bytes = 0;
};

size_t batch_size_for(const Network& network, size_t files) {
  if (!network.input().has_one_size()) return 1;
  if (const Axis& axis = network.input().info().shape[0]; !axis.is_free()) return axis.extent;
  return network.on_gpu() && files >= kGpuBatch ? kGpuBatch : 1;
}

/// One call of `predict_files`. All workers decode into one batch, and the one that completes it
/// takes it through the other steps.
class Pipeline {
 public:
  Pipeline(Network& network, std::span<const std::filesystem::path> files,
           const VisionModel::OnResult& on_result, const VisionModel::OnError& on_error)
      : network_(network),
        files_(files),
        on_result_(on_result),
        on_error_(on_error),
        batch_size_(batch_size_for(network, files.size())),
        make_image_(vision::recycling_maker(2 * batch_size_ + network.threads())) {}

  void work() {
    try {
      while (const std::optional<size_t> index = take_file()) process(decode(*index));
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      next_ = files_.size();
      may_go_on_.notify_all();
      throw;
    }
  }

 private:
  size_t batches() const { return (files_.size() + batch_size_ - 1) / batch_size_; }

  /// Whether each worker keeps to its own core. That spares the CPU all waiting between kernels,
  /// but takes an arena for each, and enough batches to keep all busy to the end.
  bool suits_side_by_side(const PlacedImage& picture) const {
    constexpr size_t kMostArenaBytes = size_t{1} << 30;
    constexpr size_t kFewestBatchesEach = 8;
    const size_t workers = network_.threads();
    if (network_.on_gpu()) return batches() > 1;
    if (!network_.input().has_one_size() || batches() < kFewestBatchesEach * workers) return false;
    const NamedShapes shapes{
        {network_.input().info().name,
         network_.input().shape(picture.placement, static_cast<int64_t>(batch_size_))}};
    return network_.engine().footprint(shapes).context_bytes * workers <= kMostArenaBytes;
  }

  /// Waits while too much is decoded and not yet answered. Two batches may always overlap.
  std::optional<size_t> take_file() {
    std::unique_lock lock(mutex_);
    may_go_on_.wait(lock, [&] {
      return next_ == files_.size() || held_batches_ < 2 ||
             held_bytes_ < kMostBytesPerWorker * network_.threads();
    });
    return next_ < files_.size() ? std::optional(next_++) : std::nullopt;
  }

  /// Gives the batch that this file completes, or an empty one.
  Batch decode(size_t index) {
    std::optional<PlacedImage> picture;
    reporting_errors({&index, 1}, [&] {
      const Image image = vision::read_image_with(files_[index], make_image_);
      picture.emplace(image, network_.input().place(image));
    });
    const std::scoped_lock lock(mutex_);
    if (picture) {
      open_.bytes += picture->image.pixels().bytes();
      open_.pictures.push_back(std::move(*picture));
      open_.indices.push_back(index);
    }
    const bool is_last = ++decoded_ == files_.size();
    if (open_.pictures.empty() || (!is_last && open_.pictures.size() < batch_size_)) return {};
    held_bytes_ += open_.bytes;
    ++held_batches_;
    return std::exchange(open_, {});
  }

  void process(Batch batch) {
    if (batch.pictures.empty()) return;
    reporting_errors(batch.indices, [&] {
      std::call_once(deciding_, [&] { is_side_by_side_ = suits_side_by_side(batch.pictures[0]); });
      std::optional<SerialScope> serial;
      if (is_side_by_side_) serial.emplace();
      // A short batch is filled up, since another shape might need another plan.
      const std::vector<Prediction> predictions =
          network_.run(batch.pictures, {.least_batch = static_cast<int64_t>(batch_size_),
                                        .threads = batches() == 1 ? network_.threads() : 1,
                                        .turn = is_side_by_side_ ? nullptr : &turn_});
      for (size_t i = 0; i < predictions.size(); ++i) {
        reporting_errors({&batch.indices[i], 1}, [&] {
          on_result_(batch.indices[i], batch.pictures[i].image, predictions[i]);
        });
      }
    });
    batch.pictures.clear();
    const std::scoped_lock lock(mutex_);
    held_bytes_ -= batch.bytes;
    --held_batches_;
    may_go_on_.notify_all();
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
  size_t batch_size_;
  vision::ImageMaker make_image_;

  std::once_flag deciding_;
  bool is_side_by_side_ = false;
  std::mutex turn_;

  std::mutex mutex_;
  std::condition_variable may_go_on_;
  size_t next_ = 0;
  size_t decoded_ = 0;
  Batch open_;
  size_t held_batches_ = 0;  // Complete, and not yet answered.
  size_t held_bytes_ = 0;
};

}  // namespace

VisionModel::VisionModel(Engine engine) : network_(std::make_shared<Network>(std::move(engine))) {}

Prediction VisionModel::predict(const Image& image) const {
  const PlacedImage picture{image, network_->input().place(image)};
  return network_->run({&picture, 1}, {.threads = network_->threads()})[0];
}

void VisionModel::predict_files(std::span<const std::filesystem::path> files,
                                const OnResult& on_result, const OnError& on_error) const {
  Pipeline pipeline(*network_, files, on_result, on_error);
  // Not the shared pool: the engine needs that while these threads wait for it.
  std::vector<std::future<void>> workers(std::min<size_t>(network_->threads(), files.size()));
  for (std::future<void>& worker : workers)
    worker = std::async(std::launch::async, &Pipeline::work, &pipeline);
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace ingot
