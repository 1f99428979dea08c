#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <set>

#include "onnx/operators.h"

namespace ingot::onnx {
namespace {

constexpr std::string_view kMarker = "<!-- The rest is generated from the operator table. -->\n";

std::string section(const Family& family) {
  std::string names;
  std::string notes;
  for (const Operator& op : family.operators) {
    if (op.name.starts_with(kOwnDomain)) continue;
    names += fmt::format("{}`{}`", names.empty() ? "" : ", ", op.name);
    if (!op.note.empty()) notes += fmt::format("| `{}` | {} |\n", op.name, op.note);
  }
  return fmt::format("\n### {}\n\n{}\n{}{}", family.title, names,
                     notes.empty() ? "" : "\n| Operator | Note |\n|---|---|\n", notes);
}

TEST(OperatorList, HasNoNameTwice) {
  std::set<std::string_view> names;
  for (const Family& family : operator_families()) {
    for (const Operator& op : family.operators)
      EXPECT_TRUE(names.insert(op.name).second) << op.name;
  }
}

TEST(OperatorList, IsDocumented) {
  const char* const path = "docs/operators.md";
  const std::string page(map_file(path).bytes);
  ASSERT_NE(page.find(kMarker), std::string::npos);
  std::string current = page.substr(0, page.find(kMarker) + kMarker.size());
  current += fmt::format("\nOpsets {} to {} of the default domain are supported.\n", kOldestOpset,
                         kNewestOpset);
  for (const Family& family : operator_families()) current += section(family);

  if (std::getenv("INGOT_UPDATE_DOCS") != nullptr) {
    std::ofstream(path) << current;
  } else {
    EXPECT_EQ(page, current) << "run: INGOT_UPDATE_DOCS=1 build/tests/test_onnx";
  }
}

}  // namespace
}  // namespace ingot::onnx
