#include <ingot/ingot.h>

#include <cstdlib>
#include <fstream>

#include "quantize/cache.h"
#include "quantize/histogram.h"
#include "runtime/files.h"
#include "runtime/kernel_cache.h"
#include "runtime/npy.h"
#include "support/mapped_file.h"
#include "support/tensors.h"

namespace ingot::runtime {
namespace {

namespace fs = std::filesystem;

/// Has a folder of its own, which is also the cache folder.
class Files : public testing::Test {
 protected:
  Files() {
    std::string pattern = fs::temp_directory_path() / "ingot-test-XXXXXX";
    folder = mkdtemp(pattern.data());
    setenv("INGOT_CACHE_DIR", folder.c_str(), 1);
  }
  ~Files() override { fs::remove_all(folder); }

  fs::path save(const std::string& content) const {
    std::ofstream(folder / "file", std::ios::binary) << content;
    return folder / "file";
  }

  fs::path folder;
};

TEST_F(Files, UncommittedFileLeavesNothing) {
  const fs::path path = save("earlier");
  AtomicFile(path).write("later");
  EXPECT_EQ(map_file(path).bytes, "earlier");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

TEST_F(Files, ReplacingKeepsLinksAndPermissions) {
  const fs::path path = save("earlier");
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(path, folder / "link");
  write_file(folder / "link", "later");
  EXPECT_EQ(map_file(path).bytes, "later");
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(Files, KernelsAreSharedButOnlyNeededOnesAreKept) {
  KernelCache first({}, true);
  first.insert("winner", "a", true);
  first.insert("loser", "b", false);
  KernelCache second({}, true);
  EXPECT_EQ(second.find("winner"), "a");
  EXPECT_EQ(second.find("loser"), "b");
  EXPECT_EQ(second.kept(), first.kept());
  EXPECT_EQ(second.kept().size(), 1U);
  EXPECT_EQ(KernelCache({}, false).find("winner"), std::nullopt);
  EXPECT_EQ(KernelCache(first.kept(), false).find("winner"), "a");

  for (const auto& entry : fs::directory_iterator(folder / "kernels")) {
    std::ofstream(entry.path(), std::ios::app) << "damage";
  }
  EXPECT_EQ(KernelCache({}, true).find("winner"), std::nullopt);
}

TEST_F(Files, ArraysComeBackAsTheyWereWritten) {
  const Tensor array = test::random_tensor(DType::I16, {300, 50}, 1);
  write_npz(folder / "a.npz", {{"a", array}});
  EXPECT_TRUE(test::is_close(read_npz(folder / "a.npz").at("a"), array));
}

TEST_F(Files, CalibrationCachesAllowColonsInNames) {
  for (const std::string text :
       {"TRT-8601-X\na:b: 3c010a14\n", "INGOT-RANGES-1\na:b: -1.5 2e3\n"}) {
    EXPECT_TRUE(quantization::read_ranges(save(text)).contains("a:b"));
  }
}

TEST(Histogram, ClipsRareOutliersInWhateverOrderTheyCome) {
  std::vector<float> values(4'000'000);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 1000) / 1000;
  const std::vector<float> outliers = {4, std::numeric_limits<float>::infinity()};
  for (const bool outliers_first : {false, true}) {
    quantization::Histogram histogram;
    histogram.add(outliers_first ? outliers : values, std::array{1.0}, 1);
    histogram.add(outliers_first ? values : outliers, std::array{1.0}, 1);
    EXPECT_EQ(histogram.best_range({.format = quantization::Format::Int16}, false).range.high, 4);
    // The least of 4e6 (high / 255)^2 / 12 from rounding, and 4 (4 - high)^2 from clipping.
    EXPECT_NEAR(histogram.best_range({}, false).range.high, 1.75, 0.15);
  }
}

}  // namespace
}  // namespace ingot::runtime
