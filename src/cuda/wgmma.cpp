#include "cuda/wgmma.h"

#include "cuda/source.h"

namespace ingot::cuda {
namespace {

std::string_view ptx_name(DType dtype) {
  switch (dtype) {
    case DType::F32:
      return "tf32";
    case DType::F8:
      return "e4m3";
    case DType::I8:
      return "s8";
    default:
      return type_name(dtype);
  }
}

}  // namespace

std::string wgmma_function(std::string_view name, const Wgmma& product) {
  const bool is_real = is_float(product.a);
  const bool is_sparse = product.left == Wgmma::Left::Sparse;
  const bool in_registers = product.left == Wgmma::Left::Registers;
  const int sums = product.columns / 2;
  std::string slots;
  std::string outputs;
  for (int i = 0; i < sums; ++i) {
    slots += fmt::format("{}%{}", i > 0 ? "," : "", i);
    outputs += fmt::format("{}\"+{}\"(sums[{}])", i > 0 ? "," : "", is_real ? 'f' : 'r', i);
  }
  std::string operands = fmt::format("%{}, %{}", sums + 2, sums + 1);
  std::string inputs = R"("l"(a))";
  if (in_registers) {
    operands =
        fmt::format("{{%{},%{},%{},%{}}}, %{}", sums + 2, sums + 3, sums + 4, sums + 5, sums + 1);
    inputs = R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))";
  } else if (is_sparse) {
    operands += fmt::format(", %{}, %{}", sums + 3, sums + 4);
    inputs += R"(, "r"(positions), "n"(kPair))";
  }
  operands += is_real ? ", p, 1, 1" : ", p";
  if (size_of(product.a) == 2) operands += in_registers ? ", 1" : ", 0, 0";
  const std::string instruction =
      fmt::format("wgmma.mma_async{}.sync.aligned.m64n{}k{}.{}.{}.{}", is_sparse ? ".sp" : "",
                  product.columns, (is_sparse ? 64 : 32) / size_of(product.a),
                  is_real ? "f32" : "s32", ptx_name(product.a), ptx_name(product.b));
  return fmt::format(
      "{0}DEVICE void {1}({2} (&sums)[{3}], {4} a, u64 b, int accumulate{5}) {{\n"
      "  asm volatile(\"{{.reg .pred p; setp.ne.b32 p, %{3}, 0; {6} {{{7}}}, {8};}}\"\n"
      "    : {9}\n    : \"r\"(accumulate), \"l\"(b), {10});\n}}",
      is_sparse ? "template <int kPair>\n" : "", name, is_real ? "f32" : "i32", sums,
      in_registers ? "const u32*" : "u64", is_sparse ? ", u32 positions" : "", instruction, slots,
      operands, outputs, inputs);
}

}  // namespace ingot::cuda
