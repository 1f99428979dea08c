#include <ingot/error.h>
#include <ingot/vision.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <condition_variable>
#include <deque>
#include <future>

#include "bindings.h"

namespace ingot::python {
namespace {

using DetectionRow = std::tuple<int, float, std::string, std::array<float, 4>>;

Image to_image(nb::handle pixels) { return Image(to_tensor(pixels, "picture", Use::Input)); }
Tensor to_map(nb::handle map) { return to_tensor(map, "map", Use::Input); }

nb::list classes(const Prediction& prediction, int top_k) {
  nb::list rows;
  for (const Classification& found : without_gil([&] { return prediction.classes(top_k); }))
    rows.append(nb::make_tuple(found.class_index, found.score, found.label));
  return rows;
}

nb::list detections(const Prediction& prediction, std::optional<float> threshold) {
  nb::list rows;
  for (const Detection& found : without_gil([&] { return prediction.detections(threshold); })) {
    const auto [left, top, right, bottom] = found.box;
    rows.append(nb::make_tuple(found.class_index, found.score, found.label,
                               nb::make_tuple(left, top, right, bottom)));
  }
  return rows;
}

/// `predict_files` for a caller that pulls. Its threads never enter Python, and wait while the
/// caller is behind.
class FileStream {
 public:
  struct Item {
    size_t index = 0;
    std::optional<std::pair<Image, Prediction>> result;
    std::string error;
  };

  FileStream(VisionModel model, std::vector<std::filesystem::path> files)
      : work_(std::async(std::launch::async,
                         [this, model = std::move(model), files = std::move(files)] {
                           const std::shared_ptr<void> at_end(nullptr, [&](void*) { close(); });
                           model.predict_files(
                               files,
                               [&](size_t index, const Image& image, const Prediction& prediction) {
                                 push({index, std::pair(image, prediction)});
                               },
                               [&](size_t index, const std::string& message) {
                                 push({index, std::nullopt, message});
                               });
                         })) {}
  FileStream(const FileStream&) = delete;
  FileStream& operator=(const FileStream&) = delete;
  ~FileStream() {
    close();
    const nb::gil_scoped_release release;  // A log callback may want it.
    if (work_.valid()) work_.wait();
  }

  /// Nothing at the end.
  std::optional<Item> next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_closed_ || !items_.empty(); });
    if (items_.empty()) {
      if (work_.valid()) work_.get();
      return std::nullopt;
    }
    Item item = std::move(items_.front());
    items_.pop_front();
    changed_.notify_all();
    return item;
  }

 private:
  static constexpr size_t kMostWaiting = 8;

  void push(Item item) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_closed_ || items_.size() < kMostWaiting; });
    if (is_closed_) throw Error("nobody reads the results");
    items_.push_back(std::move(item));
    changed_.notify_all();
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Item> items_;
  bool is_closed_ = false;
  std::future<void> work_;  // Last, since it uses the others.
};

nb::object next_file(FileStream& stream) {
  const std::optional<FileStream::Item> item = without_gil([&] { return stream.next(); });
  if (!item) return nb::none();
  if (!item->result) return nb::bytes(item->error.data(), item->error.size());
  return nb::make_tuple(item->index, to_array(item->result->first.pixels()), item->result->second);
}

void bind_drawing(nb::module_& module) {
  module.def("draw_segmentation", [](nb::handle classes) {
    return to_array(draw_segmentation(to_map(classes)).pixels());
  });
  module.def("draw_overlay", [](nb::handle pixels, nb::handle classes) {
    return to_array(draw_overlay(to_image(pixels), to_map(classes)).pixels());
  });
  module.def("draw_depth",
             [](nb::handle depth) { return to_array(draw_depth(to_map(depth)).pixels()); });
  module.def("draw_detections", [](nb::handle pixels, const std::vector<DetectionRow>& rows) {
    std::vector<Detection> detections;
    for (const auto& [index, score, label, box] : rows)
      detections.push_back({{index, score, label}, box});
    return to_array(draw_detections(to_image(pixels), detections).pixels());
  });
}

}  // namespace

void bind_vision(nb::module_& module) {
  module.def("read_image", [](const std::filesystem::path& path) {
    return to_array(without_gil([&] { return read_image(path); }).pixels());
  });
  module.def("write_image", [](const std::filesystem::path& path, nb::handle pixels) {
    const Image image = to_image(pixels);
    without_gil([&] { write_image(path, image); });
  });
  module.def("list_images", list_images);
  nb::class_<Prediction>(module, "Prediction")
      .def("classes", classes)
      .def("detections", detections, nb::arg("threshold").none())
      .def("segmentation",
           [](const Prediction& self) {
             return to_array(without_gil([&] { return self.segmentation(); }));
           })
      .def("depth", [](const Prediction& self) {
        return to_array(without_gil([&] { return self.depth(); }));
      });
  nb::class_<VisionModel>(module, "VisionModel")
      .def(nb::init<Engine>())
      .def("predict", [](const VisionModel& model, nb::handle pixels) {
        const Image image = to_image(pixels);
        return without_gil([&] { return model.predict(image); });
      });
  nb::class_<FileStream>(module, "FileStream")
      .def(nb::init<VisionModel, std::vector<std::filesystem::path>>())
      .def("next", next_file);
  bind_drawing(module);
}

}  // namespace ingot::python
