// ingot classify, detect, segment and depth.

#include <fmt/ranges.h>
#include <ingot/ingot.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <indicators/progress_bar.hpp>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/model_arguments.h"
#include "cli/result_paths.h"
#include "runtime/npy.h"
#include "support/log.h"
#include "vision/codecs.h"
#include "vision/files.h"

namespace ingot::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

std::string to_text(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// A float's shortest decimal form, which widening to double would lose.
Json number(float value) { return Json::parse(fmt::to_string(value)); }

Json to_json(const Classification& result) {
  Json json{{"class", result.class_index}};
  if (!result.label.empty()) json["label"] = result.label;
  json["score"] = number(result.score);
  return json;
}

std::string describe(const Json& entry) {
  const std::string image = entry["image"];
  if (!entry.contains("results"))
    return fmt::format("{} -> {}\n", image, entry["output"].get<std::string>());
  std::string text = image + (entry["results"].empty() ? ": nothing found\n" : "\n");
  for (const Json& result : entry["results"]) {
    text +=
        fmt::format("  {:.3f}  {:4}", result["score"].get<double>(), result["class"].get<int>());
    if (result.contains("label")) text += "  " + result["label"].get<std::string>();
    if (result.contains("box"))
      text += fmt::format("  [{:.0f}]", fmt::join(result["box"].get<std::vector<double>>(), ", "));
    text += '\n';
  }
  return text;
}

/// What the four commands share: the pictures, where results go, and the report.
class PictureCommand {
 public:
  /// The first of the `formats` is the default. A result's name is STEM.`noun`.FORMAT.
  PictureCommand(CLI::App& command, std::string noun, std::vector<std::string> formats)
      : model_(command), noun_(std::move(noun)), formats_(std::move(formats)) {
    command.add_option("IMAGE_OR_FOLDER", sources_, "Pictures, or folders of them")->required();
    command.add_option("-o,--output", output_,
                       fmt::format("A .{} file, or a folder", fmt::join(formats_, ", .")));
    command.add_option("--format", format_, "The format of the files in an output folder")
        ->check(CLI::IsMember(formats_));
    command.add_flag("--json", as_json_, "Report as JSON");
  }
  virtual ~PictureCommand() = default;

  void run() {
    list_pictures();
    choose_outputs();
    const VisionModel model(open());
    if (!folder_.empty()) fs::create_directories(folder_);
    const std::vector<Json> entries = process(model);
    if (!report_.empty()) vision::write_result(report_, to_text(entries) + "\n");
    if (as_json_) fmt::print("{}\n", to_text(entries));
    for (size_t i = 0; !as_json_ && i < entries.size(); ++i) fmt::print("{}", describe(entries[i]));
    if (const size_t failed = pictures_.size() - entries.size(); failed > 0) {
      throw InputError(
          fmt::format("{} of {} pictures could not be used", failed, pictures_.size()));
    }
  }

 protected:
  virtual Engine open() const { return model_.open(); }
  /// Throws OptionError if the task's own options do not suit the format.
  virtual void check_format() const {}
  /// Adds the answer to `entry`, and writes it to `output` unless that is empty or JSON.
  virtual void answer(const Image& image, const Prediction& prediction, const fs::path& output,
                      Json& entry) const = 0;

  ModelArguments model_;
  std::string format_;

 private:
  bool has_json_results() const { return std::ranges::count(formats_, "json") != 0; }

  void list_pictures() {
    for (const fs::path& source : sources_) {
      std::error_code unreadable;  // Reading it will name the cause.
      const std::vector<fs::path> found =
          fs::is_directory(source, unreadable) ? list_images(source) : std::vector{source};
      if (found.empty())
        throw InputError(
            fmt::format("{} holds no JPEG, PNG, WebP, PPM or PGM file", source.string()));
      pictures_.insert(pictures_.end(), found.begin(), found.end());
    }
  }

  void choose_outputs() {
    ProtectedFiles inputs;
    const VisionOptions& files = model_.options().vision;
    for (const fs::path& path : {model_.path(), files.labels, files.preprocessor_config})
      inputs.add(path);
    for (const fs::path& path : pictures_) inputs.add(path);

    const std::string extension = fs::is_directory(output_) ? "" : vision::format_of(output_);
    if (extension.empty()) {
      if (format_.empty()) format_ = formats_[0];
      folder_ = output_;
      const bool writes = !output_.empty() || !has_json_results();
      outputs_ =
          writes ? result_paths(pictures_, folder_, fmt::format(".{}.{}", noun_, format_), inputs)
                 : std::vector<fs::path>(pictures_.size());
    } else {
      choose_file(extension);
      inputs.check(output_);
    }
    check_format();
  }

  void choose_file(const std::string& extension) {
    if (std::ranges::count(formats_, extension) == 0) {
      throw OptionError(fmt::format(
          "-o {}: a file ends in .{}, and a new folder with a dot in its name ends in /",
          output_.string(), fmt::join(formats_, ", .")));
    }
    if (!format_.empty() && format_ != extension)
      throw OptionError(fmt::format("--format {} contradicts -o {}", format_, output_.string()));
    format_ = extension;
    outputs_.resize(pictures_.size());
    if (format_ == "json") {
      report_ = output_;
    } else if (pictures_.size() == 1) {
      outputs_[0] = output_;
    } else {
      throw OptionError(fmt::format("-o {} is one file for {} pictures; give a folder",
                                    output_.string(), pictures_.size()));
    }
  }

  /// The entries of the pictures that could be used, in order.
  std::vector<Json> process(const VisionModel& model) const {
    namespace option = indicators::option;
    indicators::ProgressBar bar{option::MaxProgress{pictures_.size()}, option::BarWidth{40},
                                option::ShowPercentage{true}, option::ShowRemainingTime{true},
                                option::Stream{std::cerr}};
    const bool shows_progress = pictures_.size() > 1 && isatty(STDERR_FILENO) != 0;
    std::vector<Json> entries(pictures_.size());
    const auto on_result = [&](size_t index, const Image& image, const Prediction& prediction) {
      const fs::path& output = outputs_[index];
      Json entry{{"image", pictures_[index].string()}};
      answer(image, prediction, format_ == "json" ? fs::path() : output, entry);
      if (!output.empty() && format_ == "json") vision::write_result(output, to_text(entry) + "\n");
      if (!output.empty()) entry["output"] = output.string();
      entries[index] = std::move(entry);
      if (shows_progress) bar.tick();
    };
    const auto on_error = [&](size_t /*index*/, const std::string& message) {
      log::at(LogLevel::Error, "{}", message);
      if (shows_progress) bar.tick();
    };
    model.predict_files(pictures_, on_result, on_error);
    std::erase(entries, nullptr);
    return entries;
  }

  std::string noun_;
  std::vector<std::string> formats_;
  std::vector<fs::path> sources_;
  fs::path output_;
  bool as_json_ = false;

  std::vector<fs::path> pictures_;
  std::vector<fs::path> outputs_;  // One a picture, and empty where nothing is written.
  fs::path folder_;
  fs::path report_;
};

class Classify : public PictureCommand {
 public:
  explicit Classify(CLI::App& command) : PictureCommand(command, "classes", {"json"}) {
    command.add_option("--top-k", top_k_, "Classes to report")
        ->check(CLI::PositiveNumber)
        ->capture_default_str();
  }

 private:
  void answer(const Image& /*image*/, const Prediction& prediction, const fs::path& /*output*/,
              Json& entry) const override {
    for (const Classification& result : prediction.classes(top_k_))
      entry["results"].push_back(to_json(result));
  }

  int top_k_ = 5;
};

class Detect : public PictureCommand {
 public:
  explicit Detect(CLI::App& command)
      : PictureCommand(command, "boxes", {"jpg", "png", "ppm", "json"}) {
    command
        .add_option("--threshold", threshold_,
                    "The lowest score to report [the detection head's, or 0.25]")
        ->check(CLI::Range(0.0, 1.0));
  }

 private:
  Engine open() const override {
    if (model_.is_engine()) return model_.open();
    BuildOptions options = model_.options();
    const fs::path beside = fs::path(model_.path()).replace_extension(".prototxt");
    if (options.vision.detection_head.empty() && fs::exists(beside))
      options.vision.detection_head = beside;
    options.vision.detection_threshold = threshold_;
    return model_.build(std::move(options));
  }

  void answer(const Image& image, const Prediction& prediction, const fs::path& output,
              Json& entry) const override {
    const std::vector<Detection> detections = prediction.detections(threshold_);
    Json& results = entry["results"] = Json::array();
    for (const Detection& detection : detections) {
      Json& result = results.emplace_back(to_json(detection));
      for (const float edge : detection.box) result["box"].push_back(number(edge));
    }
    if (!output.empty()) write_image(output, draw_detections(image, detections));
  }

  std::optional<float> threshold_;
};

class Segment : public PictureCommand {
 public:
  explicit Segment(CLI::App& command)
      : PictureCommand(command, "mask", {"png", "ppm", "jpg", "npy"}) {
    command.add_flag("--overlay", overlay_, "Tint the picture with the mask");
  }

 private:
  void check_format() const override {
    if (overlay_ && format_ == "npy") throw OptionError("--overlay writes a picture, not .npy");
  }

  void answer(const Image& image, const Prediction& prediction, const fs::path& output,
              Json& /*entry*/) const override {
    const Tensor classes = prediction.segmentation();
    if (format_ == "npy") {
      vision::write_result(output, runtime::encode_npy(classes));
    } else {
      write_image(output, overlay_ ? draw_overlay(image, classes) : draw_segmentation(classes));
    }
  }

  bool overlay_ = false;
};

class Depth : public PictureCommand {
 public:
  explicit Depth(CLI::App& command)
      : PictureCommand(command, "depth", {"png", "ppm", "jpg", "npy"}) {
    command
        .add_option("--png16", levels_per_unit_,
                    "Write 16-bit grey with this many levels to the model's unit: 1000 turns "
                    "metres into millimetres")
        ->check(CLI::PositiveNumber);
  }

 private:
  void check_format() const override {
    if (levels_per_unit_ && format_ != "png")
      throw OptionError(fmt::format("--png16 writes .png, not .{}", format_));
  }

  void answer(const Image& /*image*/, const Prediction& prediction, const fs::path& output,
              Json& /*entry*/) const override {
    const Tensor depth = prediction.depth();
    if (format_ == "npy") {
      vision::write_result(output, runtime::encode_npy(depth));
    } else if (levels_per_unit_) {
      vision::write_result(output, vision::encode_png(to_levels(depth)));
    } else {
      write_image(output, draw_depth(depth));
    }
  }

  /// As is usual in depth maps, 0 stands for unknown.
  Tensor to_levels(const Tensor& depth) const {
    Tensor levels(DType::U16, depth.shape());
    std::ranges::transform(
        depth.values<float>(), levels.values<uint16_t>().begin(), [&](float value) {
          const double level = std::isnan(value) ? 0 : std::round(value * *levels_per_unit_);
          if (level < 0 || level > UINT16_MAX) {
            throw InputError(fmt::format(
                "a depth of {} does not fit 16 bits at --png16 {}; lower that, or write .npy",
                value, *levels_per_unit_));
          }
          return static_cast<uint16_t>(level);
        });
    return levels;
  }

  std::optional<double> levels_per_unit_;
};

template <class Command>
void add(CLI::App& app, const std::string& name, const std::string& summary) {
  CLI::App& command = *app.add_subcommand(name, summary);
  command.callback([state = std::make_shared<Command>(command)] { state->run(); });
}

}  // namespace

void add_vision_commands(CLI::App& app) {
  add<Classify>(app, "classify", "Name the most likely classes of pictures");
  add<Detect>(app, "detect", "Find objects in pictures");
  add<Segment>(app, "segment", "Give each pixel of pictures a class");
  add<Depth>(app, "depth", "Estimate the depth of each pixel of pictures");
}

}  // namespace ingot::cli
