#include <ingot/vision.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace ingot::python {
namespace {

using DetectionRow = std::tuple<int, float, std::string, std::array<float, 4>>;

Image to_image(nb::handle pixels) { return Image(to_tensor(pixels, "picture", Use::Input)); }
Tensor to_map(nb::handle map) { return to_tensor(map, "map", Use::Input); }

/// Predicts, and then applies `read` to the prediction.
template <class Read>
auto ask(const VisionModel& model, nb::handle pixels, const Read& read) {
  const Image image = to_image(pixels);
  return without_gil([&] { return std::invoke(read, model.predict(image)); });
}

nb::list classify(const VisionModel& model, nb::handle pixels, int top_k) {
  nb::list rows;
  for (const Classification& found :
       ask(model, pixels, [&](const Prediction& p) { return p.classes(top_k); })) {
    rows.append(nb::make_tuple(found.class_index, found.score, found.label));
  }
  return rows;
}

nb::list detect(const VisionModel& model, nb::handle pixels, std::optional<float> threshold) {
  nb::list rows;
  for (const Detection& found :
       ask(model, pixels, [&](const Prediction& p) { return p.detections(threshold); })) {
    rows.append(nb::make_tuple(found.class_index, found.score, found.label,
                               nb::tuple(nb::cast(found.box))));
  }
  return rows;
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
  nb::class_<VisionModel>(module, "VisionModel")
      .def(nb::init<Engine>())
      .def("classify", classify)
      .def("detect", detect, nb::arg("pixels"), nb::arg("threshold").none())
      .def("segment",
           [](const VisionModel& model, nb::handle pixels) {
             return to_array(ask(model, pixels, &Prediction::segmentation));
           })
      .def("depth", [](const VisionModel& model, nb::handle pixels) {
        return to_array(ask(model, pixels, &Prediction::depth));
      });
  bind_drawing(module);
}

}  // namespace ingot::python
