#include "onnx/model.h"

#include <gtest/gtest.h>
#include <ingot/error.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "ir/elements.h"
#include "ir/interpreter.h"
#include "ir/ops.h"
#include "onnx/import.h"

namespace ingot::onnx {
namespace {

namespace fs = std::filesystem;

/// y = relu(x + w), with its nodes out of order.
Model small_model() {
  const std::vector<Axis> shape = {{std::nullopt, "batch"}, {3}};
  return {.opsets = {{"", 17}},
          .graph = {.nodes = {{"Relu", {"sum"}, {"y"}, {}, "last"},
                              {"Add", {"x", "w"}, {"sum"}, {}, "first"}},
                    .initializers = {{"w", ir::from_reals(DType::F32, {3}, {{1, -2, 3}})}},
                    .inputs = {{"x", ElementType::F32, shape}},
                    .outputs = {{"y", ElementType::F32, shape}}}};
}

std::vector<double> run_on_ones(Model model) {
  const std::vector<ir::Value> inputs = {ir::input(0, DType::F32, {1, 3})};
  ir::Derivations derivations(std::make_shared<ir::Symbols>());
  const ir::Graph graph{inputs, Importer(std::move(model)).lower(inputs, derivations).value()};
  return ir::to_reals(ir::interpret(graph, {{ir::from_reals(DType::F32, {1, 3}, {{1, 1, 1}})}})[0]);
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const ModelError& error) {
    return error.what();
  }
  return "";
}

bool has(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

TEST(Model, SurvivesWritingAndReading) {
  EXPECT_EQ(run_on_ones(parse_model(serialize_model(small_model()))),
            (std::vector<double>{2, 0, 4}));
}

TEST(Model, PacksNarrowTypes) {
  const std::vector<int64_t> values = {-8, 7, -1, 0, 3};
  Model model = small_model();
  model.graph.initializers = {{"w", ir::from_integers(DType::I8, {5}, values), ElementType::I4}};
  const std::string bytes = serialize_model(model);
  EXPECT_TRUE(has(bytes, "\x78\x0f\x03"));
  EXPECT_EQ(ir::to_integers(parse_model(bytes).graph.initializers[0].tensor), values);
}

TEST(Model, DamageIsRefusedOrHarmless) {
  const std::string sound = serialize_model(small_model());
  std::mt19937 random(1);
  int refused = 0;
  for (int attempt = 0; attempt < 3000; ++attempt) {
    std::string bytes = sound;
    bytes[random() % bytes.size()] = static_cast<char>(random());
    refused += error_of([&] { const Importer importer(parse_model(bytes)); }).empty() ? 0 : 1;
  }
  EXPECT_GT(refused, 1000);
}

TEST(Import, NamesWhatIsWrong) {
  const auto error_after = [](const std::function<void(Graph&)>& change) {
    Model model = small_model();
    change(model.graph);
    return error_of([&] { run_on_ones(model); });
  };
  EXPECT_PRED2(has, error_after([](Graph& g) { g.nodes[1].inputs[1] = "y"; }),
               "cycle through node 'last'");
  EXPECT_PRED2(has, error_after([](Graph& g) { g.nodes[1].inputs[1] = "lost"; }), "'lost'");
  EXPECT_PRED2(
      has, error_after([](Graph& g) { g.nodes[1].op_type = "MatMul", g.nodes[1].inputs[1] = "x"; }),
      "node 'first' (MatMul)");
  EXPECT_PRED2(
      has, error_after([](Graph& g) { g.nodes[0].op_type = "One", g.nodes[1].op_type = "Two"; }),
      "One (node 'last'), Two (node 'first')");
}

TEST(Import, RefusesARecursiveFunction) {
  Model model = small_model();
  model.graph.nodes[0].op_type = "Again";
  model.functions = {
      {.name = "Again",
       .body = {.nodes = {{"Again", {"a"}, {"b"}}}, .inputs = {{"a"}}, .outputs = {{"b"}}}}};
  EXPECT_PRED2(has, error_of([&] { run_on_ones(model); }), "recurse");
}

class ExternalData : public testing::Test {
 protected:
  void SetUp() override {
    fs::create_directories(root / "blobs");
    fs::create_directories(root / "snapshot");
  }
  void TearDown() override { fs::remove_all(root); }

  void save(const fs::path& model, const fs::path& data, const std::string& location,
            uint64_t offset = 0) {
    std::ofstream(root / model) << serialize_model(
        small_model(), [&](const Initializer&, const SharedBytes& content) {
          std::ofstream(root / data) << std::string(offset, ' ') << content.bytes;
          return ExternalPlace{location, offset};
        });
  }

  std::string error() {
    return error_of([&] { read_model(root / "snapshot/model.onnx"); });
  }

  const fs::path root = fs::temp_directory_path() / ("ingot-external-" + std::to_string(getpid()));
};

TEST_F(ExternalData, MayBeMisaligned) {
  save("snapshot/model.onnx", "snapshot/weights", "weights", 3);
  EXPECT_EQ(run_on_ones(read_model(root / "snapshot/model.onnx")), (std::vector<double>{2, 0, 4}));
}

TEST_F(ExternalData, MayBeLinkedBesideTheRealModel) {
  save("blobs/1", "blobs/2", "weights");
  fs::create_symlink("../blobs/1", root / "snapshot/model.onnx");
  fs::create_symlink("../blobs/2", root / "snapshot/weights");
  EXPECT_EQ(read_model(root / "snapshot/model.onnx").external_files,
            std::vector{fs::canonical(root / "blobs/2")});
}

TEST_F(ExternalData, MayNotBeLinkedElsewhere) {
  save("snapshot/model.onnx", "blobs/2", "weights");
  fs::create_symlink("../blobs/2", root / "snapshot/weights");
  EXPECT_PRED2(has, error(), "leaves the model's folder");
}

TEST_F(ExternalData, MayNotBeCutShort) {
  save("snapshot/model.onnx", "snapshot/weights", "weights");
  fs::resize_file(root / "snapshot/weights", 11);
  EXPECT_PRED2(has, error(), "'weights' is cut short");
}

}  // namespace
}  // namespace ingot::onnx
