// The vector instructions that multiply narrow operands. Extensions are written in assembly, which
// needs no compilation of its own for each of them.

// Included once for each instruction set.
#if defined(INGOT_CPU_NARROW_DOTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef INGOT_CPU_NARROW_DOTS_INL_H
#undef INGOT_CPU_NARROW_DOTS_INL_H
#else
#define INGOT_CPU_NARROW_DOTS_INL_H
#endif

#include <cstring>

#include "cpu/narrow/vector_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::narrow::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Kind = Multiplier::Kind;
using simd::HWY_NAMESPACE::kInts;

struct Lanes {
  using Vector = hn::Vec<decltype(kInts)>;
  static constexpr int64_t kLanes = simd::HWY_NAMESPACE::kLanes;
  static constexpr int kMostRows = 6;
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

#endif

}  // namespace ingot::cpu::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
