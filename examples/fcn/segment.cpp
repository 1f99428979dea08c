// Segments a picture with FCN-ResNet101, or any model that was trained as torchvision's are:
//   segment fcn-resnet101.onnx input.ppm output.ppm

#include <ingot/ingot.h>

#include <iostream>

int main(int count, char** arguments) try {
  if (count != 4) {
    std::cerr << "usage: segment MODEL.onnx INPUT OUTPUT\n";
    return 2;
  }
  ingot::BuildOptions options;
  options.cache = true;
  options.vision.preprocess = "imagenet";
  options.vision.resize = "none";
  const ingot::VisionModel model(ingot::build(arguments[1], options));
  const ingot::Tensor classes = model.predict(ingot::read_image(arguments[2])).segmentation();
  ingot::write_image(arguments[3], ingot::draw_segmentation(classes));
} catch (const ingot::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
