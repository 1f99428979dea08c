#pragma once

#include <ingot/vision.h>

#include "vision/fitting.h"

namespace ingot::vision {

struct PlacedImage {
  Image image;
  Placement placement;
};

struct Manner {
  /// A shorter batch is filled up.
  int64_t least_batch = 1;
  /// For the host's work on pixels.
  int threads = 1;
  /// If given, it is held while the CPU runs the network.
  std::mutex* turn = nullptr;
};

/// An engine with what runs before and after it. Safe from many threads.
class Network : public std::enable_shared_from_this<Network> {
 public:
  /// Throws InputError unless the engine has one input, which can take a picture.
  explicit Network(Engine engine);
  ~Network();

  const Engine& engine() const { return engine_; }
  const PictureInput& input() const { return input_; }
  int threads() const;
  bool on_gpu() const { return engine_.device() != Device(); }
  /// On a GPU, and on a CPU that is to round as a GPU would, graphs do all the work on pixels.
  bool uses_graphs_only() const;
  Routines& routines() { return routines_; }
  /// By the picture's placement, and the map's height and width.
  using MapKey = std::tuple<Placement, int64_t, int64_t>;
  LatestTables<MapKey>& map_tables() { return map_tables_; }

  /// Of a classifier or a DETR whose shapes fix it. Other outputs mean what the task takes them
  /// for.
  std::optional<int64_t> evident_classes();
  /// Compiles the routines that the engine's outputs suit.
  void prepare();
  /// Runs pictures that give inputs of one size.
  std::vector<Prediction> run(std::span<const PlacedImage> pictures, const Manner& manner);

 private:
  struct Lane;

  std::vector<Tensor> run_from_host(std::span<const PlacedImage> pictures, const Shape& shape,
                                    const Manner& manner) const;
  std::vector<Tensor> run_on_device(std::span<const PlacedImage> pictures, const Shape& shape);
  std::vector<Tensor> run_lane(Lane& lane, const Tensor& batch);
  /// One picture's shapes, with no values.
  Outputs stand_in_outputs(int64_t free_extent);
  Outputs outputs_at(std::span<const Tensor> results, int64_t batch, int64_t index);

  Engine engine_;
  PictureInput input_;
  Fitting fitting_;
  Routines routines_;
  LatestTables<MapKey> map_tables_;
  Pool<Lane> lanes_;
  Pool<Slots> results_;
};

/// For a new engine that was given settings for pictures: refuses labels that cannot be its own,
/// and for a GPU compiles the kernels that run before and after it, so that its file holds them.
void prepare_for_pictures(const Engine& engine, const VisionOptions& options);

}  // namespace ingot::vision
