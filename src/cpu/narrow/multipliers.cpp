#include "cpu/simd/targets.h"

#include <atomic>

#include "cpu/narrow/tile_product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/narrow/multipliers.cpp"
#include <hwy/foreach_target.h>

#include "cpu/narrow/byte_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::narrow::HWY_NAMESPACE {
namespace {

#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3
constexpr Multiplier kTileBytes = tile_multiplier<AmxTiles<Kind::U8ByI8>>("amx", Kind::U8ByI8);
constexpr Multiplier kTileBf16 =
    tile_multiplier<AmxTiles<Kind::BF16ByBF16>>("amx", Kind::BF16ByBF16);
#endif

void list_multipliers(std::vector<const Multiplier*>& list) {
  constexpr auto kLanes = static_cast<double>(Lanes::kLanes);
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3
  static constexpr Multiplier kBf16 = VectorProduct<Bf16>::multiplier("avx512", 3 * kLanes);
  if (extensions().amx) list.insert(list.end(), {&kTileBytes, &kTileBf16});
  if (extensions().avx512_bf16) list.push_back(&kBf16);
#endif
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2
  static constexpr Multiplier kVnni = VectorProduct<Vnni>::multiplier("vnni", 7 * kLanes);
  if (HWY_TARGET == HWY_AVX2 ? extensions().avx_vnni : extensions().avx512_vnni) {
    list.push_back(&kVnni);
  }
#endif
#if HWY_TARGET == HWY_AVX2
  static constexpr Multiplier kSmallBytes = ByteProduct::multiplier();
  list.push_back(&kSmallBytes);
#endif
  static constexpr Multiplier kBytes = VectorProduct<WidenedBytes>::multiplier("words", 3 * kLanes);
  static constexpr Multiplier kWords = VectorProduct<Words>::multiplier("words", 3 * kLanes);
  list.insert(list.end(), {&kBytes, &kWords});
}

}  // namespace
}  // namespace ingot::cpu::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ingot::cpu::narrow {
namespace {

std::atomic<const Multiplier*> preferred;

DType operands_of(Multiplier::Kind kind) {
  if (kind == Multiplier::Kind::BF16ByBF16) return DType::BF16;
  return kind == Multiplier::Kind::I16ByI16 ? DType::I16 : DType::U8;
}

}  // namespace

HWY_EXPORT(list_multipliers);

std::vector<const Multiplier*> multipliers(DType operands) {
  std::vector<const Multiplier*> list;
  if (const Multiplier* first = preferred) list.push_back(first);
  HWY_DYNAMIC_DISPATCH(list_multipliers)(list);
  std::erase_if(list, [&](const Multiplier* one) { return operands_of(one->kind) != operands; });
  return list;
}

void prefer_for_test(const Multiplier* multiplier) { preferred = multiplier; }

}  // namespace ingot::cpu::narrow
#endif
