// What can be checked without a GPU: kernels compile, and the assembler is content with them.

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "cuda/cases.h"
#include "cuda/jit.h"
#include "cuda/source.h"

namespace ingot::test {
namespace {

void expect_compiles(const CudaCase& c, int architecture) {
  const plan::Schedule schedule = c.schedule(c.make());
  cuda::Hardware hardware = cuda::Hardware::typical(architecture);
  hardware.tf32 = c.tf32;
  static std::set<std::string> seen;
  for (const plan::Group& group : schedule.groups) {
    cuda::Problem problem = cuda::Problem::of(schedule, group, hardware);
    const cuda::Candidate best = c.candidates(problem).at(0);
    const cuda::Kernel kernel = best.generate();
    if (!seen.insert(cuda::cubin_key(kernel.source, architecture)).second) continue;
    SCOPED_TRACE(summary(group) + " as " + best.label + " on sm_" + std::to_string(architecture));
    EXPECT_LE(kernel.shared_bytes, hardware.shared_bytes);
    const std::string report = cuda::compile_source(kernel.source, architecture).report;
    EXPECT_NE(report.find(" 0 bytes spill stores"), std::string::npos) << report;
    EXPECT_EQ(report.find("Performance Loss"), std::string::npos) << report;
  }
}

class CudaCompile : public testing::TestWithParam<CudaCase> {};

TEST_P(CudaCompile, ForHopper) { expect_compiles(GetParam(), 90); }

INSTANTIATE_TEST_SUITE_P(Cases, CudaCompile, testing::ValuesIn(cuda_cases()),
                         testing::PrintToStringParamName());

TEST(CudaSchedule, ResultsOverwriteOnlyDeadResiduals) {
  const std::vector<CudaCase> cases = cuda_cases();
  const CudaCase& c = *std::ranges::find(cases, "residual_blocks", &CudaCase::name);
  std::vector<bool> overwrites;
  const plan::Schedule schedule = c.schedule(c.make());
  for (const plan::Group& group : schedule.groups) {
    if (std::ranges::count(group.exprs, plan::Expr::Kind::Load, &plan::Expr::kind) == 0 ||
        group.as<plan::Pointwise>() != nullptr) {
      continue;
    }
    overwrites.push_back(std::ranges::count(buffers_read(group), buffers_written(group).at(0)) > 0);
  }
  EXPECT_EQ(overwrites, (std::vector{false, true, true, false}));
}

TEST(CudaCompileElsewhere, ForEveryOtherArchitecture) {
  const std::set<std::string> names = {"conv", "matmul_tf32", "attention_masked", "u8_conv",
                                       "byte_casts"};
  for (const CudaCase& c : cuda_cases()) {
    if (!names.contains(c.name)) continue;
    for (const int architecture : {80, 86, 87, 89, 100, 120}) expect_compiles(c, architecture);
  }
}

}  // namespace
}  // namespace ingot::test
