// Extensions are written in assembly, which needs no compilation of its own for each of them.

#include "cpu/simd/targets.h"

#include <atomic>
#include <cstring>

#include "cpu/narrow/tile_product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/narrow/multipliers.cpp"
#include <hwy/foreach_target.h>

#include "cpu/narrow/vector_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::narrow::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Kind = Multiplier::Kind;
using simd::HWY_NAMESPACE::kInts;

struct Lanes {
  using Vector = hn::Vec<decltype(kInts)>;
  static constexpr int64_t kLanes = simd::HWY_NAMESPACE::kLanes;
  static constexpr int kVectors = HWY_REGISTERS >= 32 ? 4 : 2;

  static HWY_INLINE Vector load(const int32_t* from) { return hn::LoadU(kInts, from); }
  static HWY_INLINE void store(Vector x, int32_t* to) { hn::StoreU(x, kInts, to); }
  static HWY_INLINE Vector weights(const std::byte* from) {
    return load(reinterpret_cast<const int32_t*>(from));
  }
  static HWY_INLINE Vector repeat(const std::byte* from) {
    int32_t lane;
    std::memcpy(&lane, from, sizeof lane);
    return hn::Set(kInts, lane);
  }
};

/// The instruction that multiplies bytes before VNNI saturates, so they are widened instead.
struct Words : Lanes {
  static constexpr Kind kKind = Kind::I16ByI16;
  static constexpr hn::Repartition<int16_t, decltype(kInts)> kWords{};

  static HWY_INLINE void add(Vector& sum, Vector a, Vector b) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    Vector pairs;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                 : "+v"(sum.raw), "=&v"(pairs.raw)
                 : "v"(a.raw), "v"(b.raw));
#else
    sum = sum + hn::WidenMulPairwiseAdd(kInts, hn::BitCast(kWords, a), hn::BitCast(kWords, b));
#endif
  }

#if HWY_TARGET == HWY_AVX2
  /// With both products first, Zen deals them to different pipes.
  static HWY_INLINE void add_two(Vector* sums, Vector a, const Vector* b) {
    Vector pairs;
    asm volatile(
        "vpmaddwd %4, %2, %3\n\tvpmaddwd %5, %2, %2\n\tvpaddd %3, %0, %0\n\tvpaddd %2, %1, %1"
        : "+x"(sums[0].raw), "+x"(sums[1].raw), "+&x"(a.raw), "=&x"(pairs.raw)
        : "x"(b[0].raw), "x"(b[1].raw));
  }
#endif
};

struct WidenedBytes : Words {
  static constexpr Kind kKind = Kind::I16ByI8;

  static HWY_INLINE Vector weights(const std::byte* from) {
    const hn::Rebind<int8_t, decltype(kWords)> bytes;
    return hn::BitCast(
        kInts, hn::PromoteTo(kWords, hn::LoadU(bytes, reinterpret_cast<const int8_t*>(from))));
  }
};

#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2
struct Vnni : Lanes {
  static constexpr Kind kKind = Kind::U8ByI8;

  static HWY_INLINE void add(Vector& sum, Vector a, Vector b) {
#if HWY_TARGET == HWY_AVX2
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
#else
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#endif
  }
};
#endif

#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3
struct Bf16 : Lanes {
  static constexpr Kind kKind = Kind::BF16ByBF16;

  static HWY_INLINE void add(Vector& sum, Vector a, Vector b) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  }
};

template <Kind kKind>
struct Tiles {
  static void begin() {
    struct alignas(64) Configuration {
      std::array<uint8_t, 16> header = {1};
      std::array<uint16_t, 16> row_bytes = {64, 64, 64, 64, 64, 64, 64, 64};
      std::array<uint8_t, 16> rows = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kWholeTiles{};
    asm volatile("ldtilecfg %0" : : "m"(kWholeTiles));
  }
  static void end() { asm volatile("tilerelease"); }

  template <int kTile>
  static void load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kTile>
  static void store(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kSums, int kA, int kB>
  static void multiply() {
    if constexpr (kKind == Kind::U8ByI8) {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
    }
  }
};

constexpr Multiplier kTileBytes = tile_multiplier<Tiles<Kind::U8ByI8>>("amx", Kind::U8ByI8);
constexpr Multiplier kTileBf16 = tile_multiplier<Tiles<Kind::BF16ByBF16>>("amx", Kind::BF16ByBF16);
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
  static constexpr Multiplier kBytes =
      VectorProduct<WidenedBytes>::multiplier("words", 3.3 * kLanes);
  static constexpr Multiplier kWords = VectorProduct<Words>::multiplier("words", 3.3 * kLanes);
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
