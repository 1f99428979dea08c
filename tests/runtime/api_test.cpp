#include <ingot/ingot.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "runtime/engine_file.h"
#include "runtime/models.h"
#include "support/tensors.h"

namespace ingot {
namespace {

using test::bytes_of;

Engine build_on_cpu(const std::string& model, BuildOptions options = {}) {
  options.device = "cpu";
  return build(bytes_of(model), options);
}

Tensor rows_of(int64_t rows, float value) {
  const Tensor x(DType::F32, {rows, test::kWidth});
  std::ranges::fill(x.values<float>(), value);
  return x;
}

TEST(Api, RunsAfterSavingAndLoading) {
  const std::string content = build_on_cpu(test::row_sums()).serialize();
  const Engine engine = load(bytes_of(content), {.device = "cpu"});
  EXPECT_EQ(engine.inputs()[0].shape[0].name, "batch");
  EXPECT_TRUE(
      test::is_close(engine.run({{"x", rows_of(3, 2)}}).at("y"), rows_of(3, 2 * test::kWidth)));
  EXPECT_THROW(engine.run({{"z", rows_of(3, 2)}}), InputError);
}

TEST(Api, SettingsThatDoNotSuitTheGraphAreRefused) {
  using runtime::Settings;
  BuildOptions options;
  options.max_batch_size = 4;
  const std::string sound = build_on_cpu(test::row_sums(), options).serialize();
  const std::vector<std::function<void(Settings&)>> forgeries = {
      [](Settings& settings) { settings.profiles->front().low[0].pop_back(); },
      [](Settings& settings) { settings.profiles->front().low[0][0] = 9; },
      [](Settings& settings) { settings.profiles->front().high.clear(); },
      [](Settings& settings) { settings.example_shapes->clear(); },
      [](Settings& settings) { settings.outputs.clear(); },
      [](Settings& settings) { settings.outputs[0].dtype = DType::U8; }};
  for (const auto& forge : forgeries) {
    runtime::EngineFile file = runtime::parse_engine({sound});
    forge(file.settings);
    std::string forged;
    runtime::write_engine(file, [&](std::string_view bytes) { forged += bytes; });
    EXPECT_THROW(load(bytes_of(forged), {.device = "cpu"}).run(std::array{rows_of(3, 2)}),
                 ModelError);
  }
}

TEST(Api, SettingsWhoseNumbersDoNotFitAreRefused) {
  const std::string sound = runtime::to_json(runtime::Settings{.optimization_level = 3});
  const std::string key = "\"optimization_level\":";
  const auto level_from = [&](const std::string& number) {
    const size_t place = sound.find(key) + key.size();
    return runtime::parse_settings(std::string(sound).replace(place, 1, number)).optimization_level;
  };
  EXPECT_EQ(level_from("5"), 5);
  for (const char* number : {"1e32", "2.5", "4294967299", "-4294967299"})
    EXPECT_THROW(level_from(number), ModelError) << number;
}

TEST(Api, EnqueuesIntoTheCallersMemory) {
  const Engine engine = build_on_cpu(test::row_sums());
  Context context = engine.context();
  std::vector<float> memory(2 * test::kWidth);
  const std::array outputs = {Tensor(DType::F32, {2, test::kWidth}, memory.data())};
  context.enqueue(std::array{engine.to_device(rows_of(2, 1))}, outputs);
  context.wait();
  EXPECT_EQ(memory.back(), test::kWidth);
  EXPECT_THROW(context.enqueue(std::array{rows_of(3, 1)}, outputs), InputError);
  EXPECT_THROW(context.enqueue(outputs, outputs), InputError);
  const std::array elsewhere = {
      Tensor(DType::F32, {2, test::kWidth}, &context, {Device::Kind::Cuda})};
  EXPECT_THROW(context.enqueue(elsewhere, outputs), InputError);
}

TEST(Api, ThreadsShareAnEngineAndAQueue) {
  const Engine engine = build_on_cpu(test::row_sums());
  Queue queue({engine}, {.capacity = 4, .max_batch_size = 8, .max_delay = {}});
  std::vector<std::jthread> threads;
  for (int thread = 1; thread <= 8; ++thread) {
    threads.emplace_back([&, thread] {
      for (int call = 0; call < 50; ++call) {
        const std::vector inputs = {rows_of(1 + call % 5, static_cast<float>(thread))};
        const auto outputs = call % 2 == 0 ? engine.run(inputs) : queue.submit(inputs).get();
        EXPECT_TRUE(test::is_close(
            outputs[0], rows_of(1 + call % 5, static_cast<float>(thread * test::kWidth))));
      }
    });
  }
}

TEST(Api, BorrowedOutputsMayFeedTheNextCall) {
  Context context = build_on_cpu(test::row_sums()).context();
  std::vector state = {rows_of(2, 1)};
  for (int call = 0; call < 3; ++call) state = context.run_borrowing(state);
  EXPECT_TRUE(test::is_close(state[0], rows_of(2, test::kWidth * test::kWidth * test::kWidth)));
}

TEST(Api, ThreadsMakePlansAndContextsWhileOthersRun) {
  const Engine engine = build_on_cpu(test::row_sums());
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 16; ++thread) {
    threads.emplace_back([&, thread] {
      for (int call = 0; call < 20; ++call) {
        // The large calls use the thread pool.
        const int64_t rows = call % 5 == 0 ? 4000 + thread : (thread + call) % 4;
        const std::vector inputs = {rows_of(rows, 1)};
        const auto outputs = call % 2 == 0 ? engine.run(inputs) : engine.context().run(inputs);
        EXPECT_EQ(std::ranges::count(outputs[0].values<float>(), test::kWidth),
                  rows * test::kWidth);
      }
      EXPECT_GT(engine.footprint().weight_bytes, 0U);
      EXPECT_FALSE(engine.serialize().empty());
    });
  }
}

TEST(Api, BenchmarksThroughAQueue) {
  const Engine engine = build_on_cpu(test::row_sums());
  const Benchmark result =
      benchmark(engine, std::array{rows_of(2, 1)}, {.iterations = 50, .warmup = 4, .streams = 4});
  EXPECT_EQ(result.iterations, 50);
}

TEST(Api, CustomOperator) {
  const std::string model = test::row_sums("Swish", "org.example");
  EXPECT_THROW(build_on_cpu(model), ModelError);
  register_op("org.example", "Swish", [](GraphBuilder& g, auto& inputs, auto&) {
    return std::vector{g.op("Mul", {inputs[0], g.op("Sigmoid", {inputs[0]})})};
  });
  const Engine engine = build_on_cpu(model);
  register_op("org.example", "Swish", nullptr);
  EXPECT_TRUE(test::is_close(engine.run({{"x", rows_of(1, 1)}}).at("y"),
                             rows_of(1, 1 / (1 + std::exp(-1.0F)))));
}

TEST(Options, TakeTheCommandLinesText) {
  BuildOptions options;
  options.set("shape", "a=b=2x3");
  options.set("workspace-size", "1.5 KiB");
  options.set("scale", "1/4");
  options.set("profile", "x=1:2:3:4:5:6");
  EXPECT_EQ(options.shape.at("a=b"), Shape({2, 3}));
  EXPECT_EQ(options.workspace_size, 1536U);
  EXPECT_EQ(options.vision.scale, 0.25F);
  EXPECT_EQ(options.profile.at("x").at(1).best, Shape({5}));
  for (const auto& [name, text] : {std::pair{"tolerance", "nan"},
                                   {"scale", "1/0"},
                                   {"threads", "2.5"},
                                   {"shape", "2x3"},
                                   {"workspace_size", "4X"}}) {
    EXPECT_THROW(options.set(name, text), OptionError) << name;
  }
}

}  // namespace
}  // namespace ingot
