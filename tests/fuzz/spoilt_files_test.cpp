// The quick, seeded counterpart of `./dev fuzz`.

#include <gtest/gtest.h>
#include <ingot/error.h>

#include <random>

#include "fuzz/readers.h"

namespace ingot::test {
namespace {

std::string spoil(std::string content, std::mt19937& random) {
  constexpr size_t kStructuredBytes = 1200;  // What follows is weights.
  for (auto changes = 1 + random() % 3; changes > 0; --changes) {
    char& byte = content[random() % std::min(kStructuredBytes, content.size())];
    byte = static_cast<char>(random() % 2 == 0 ? random() : '0' + random() % 10);
  }
  if (random() % 8 == 0) content.resize(random() % content.size());
  return content;
}

class SpoiltFiles : public testing::TestWithParam<Reader> {};

TEST_P(SpoiltFiles, AreTakenOrRefusedWithAnError) {
  const Reader& reader = GetParam();
  std::mt19937 random(1);
  for (const std::string& example : reader.examples()) {
    ASSERT_NO_THROW(reader.read(example));
    int refused = 0;
    for (int round = 0; round < 400; ++round) {
      try {
        reader.read(spoil(example, random));
      } catch (const Error&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Readers, SpoiltFiles,
                         testing::ValuesIn(readers().begin(), readers().end()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace ingot::test
