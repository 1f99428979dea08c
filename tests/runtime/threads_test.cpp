// Threaded parts around the engine, here so that `./dev sanitize thread` covers them.

#include <gtest/gtest.h>
#include <ingot/ingot.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <mutex>
#include <thread>

#include "runtime/models.h"
#include "runtime/pace.h"

namespace ingot {
namespace {

TEST(Threads, SpareContextsWaitForAQuickPace) {
  runtime::Pace pace;
  std::future<bool> spare = std::async(std::launch::async, [&] { return pace.await_quick(); });
  for (int call = 0; call < 40; ++call) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    pace.note_call();
  }
  const auto has_joined = [&] {
    return spare.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  };
  EXPECT_FALSE(has_joined());
  while (!has_joined()) pace.note_call();
  EXPECT_TRUE(spare.get());
  pace.stop();
  EXPECT_FALSE(pace.await_quick());
}

/// Gives a batch of three grey pictures of 2 x 2 as it is.
VisionModel mirror() {
  onnx::Model model{.ir_version = 9, .opsets = {{"", 18}}};
  model.graph = {.nodes = {{"Relu", {"x"}, {"y"}}},
                 .inputs = {{"x", onnx::ElementType::F32, {{{3}, {1}, {2}, {2}}}}},
                 .outputs = {{"y", onnx::ElementType::F32}}};
  BuildOptions options;
  options.device = "cpu";
  options.threads = 6;
  return VisionModel(build(test::bytes_of(onnx::serialize_model(model)), options));
}

TEST(Threads, EachFileOfAFolderIsAnsweredOnce) {
  const std::filesystem::path picture = testing::TempDir() + "ingot-threads.pgm";
  std::ofstream(picture) << "P2 2 2 255 255 255 255 255\n";
  std::vector files(200, picture);
  files[77] += ".absent";
  std::vector<int> answers(files.size());
  std::mutex mutex;
  const auto count = [&](size_t index, int amount) {
    const std::scoped_lock lock(mutex);
    answers[index] += amount;
  };
  const auto on_error = [&](size_t index, const std::string&) { count(index, -1); };
  mirror().predict_files(
      files,
      [&](size_t index, const Image&, const Prediction& prediction) {
        EXPECT_FLOAT_EQ(prediction.depth().values<float>()[0], 1);
        count(index, 1);
      },
      on_error);
  EXPECT_EQ(std::ranges::count(answers, 1), 199);
  EXPECT_EQ(answers[77], -1);

  const auto fail = [](size_t, const Image&, const Prediction&) { throw DeviceError("stop"); };
  EXPECT_THROW(mirror().predict_files(files, fail, on_error), DeviceError);
  std::filesystem::remove(picture);
}

}  // namespace
}  // namespace ingot
