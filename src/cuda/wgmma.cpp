#include "cuda/wgmma.h"

#include "cuda/source.h"

namespace ingot::cuda {

std::string wgmma_function(std::string_view name, DType dtype, int columns, bool a_in_registers) {
  const int sums = columns / 2;
  std::string slots;
  std::string outputs;
  for (int i = 0; i < sums; ++i) {
    slots += fmt::format("{}%{}", i > 0 ? "," : "", i);
    outputs += fmt::format("{}\"+f\"(sums[{}])", i > 0 ? "," : "", i);
  }
  const bool is_tf32 = dtype == DType::F32;
  const std::string a =
      a_in_registers ? fmt::format("{{%{},%{},%{},%{}}}", sums + 2, sums + 3, sums + 4, sums + 5)
                     : fmt::format("%{}", sums + 2);
  const std::string_view transposes = is_tf32 ? "" : a_in_registers ? ", 1" : ", 0, 0";
  return fmt::format(
      "DEVICE void {0}(f32 (&sums)[{1}], {2} a, u64 b, int accumulate) {{\n"
      "  asm volatile(\"{{.reg .pred p; setp.ne.b32 p, %{1}, 0; \"\n"
      "    \"wgmma.mma_async.sync.aligned.m64n{3}k{4}.f32.{5}.{5} {{{6}}}, {7}, %{8}, p, 1, "
      "1{9};}}\"\n"
      "    : {10}\n    : \"r\"(accumulate), \"l\"(b), {11});\n}}",
      name, sums, a_in_registers ? "const u32*" : "u64", columns, is_tf32 ? 8 : 16,
      is_tf32 ? "tf32" : type_name(dtype), slots, a, sums + 1, transposes, outputs,
      a_in_registers ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : "\"l\"(a)");
}

}  // namespace ingot::cuda
