#include "cpu/simd/targets.h"

#include "cpu/emulated_multipliers.h"

#include <gtest/gtest.h>

#include <bit>
#include <cstring>

#include "cpu/narrow/tile_product.h"
#include "cpu/narrow/vector_product-inl.h"

namespace ingot::test {
namespace {

using cpu::narrow::Multiplier;
using Kind = Multiplier::Kind;
using Lanes = std::array<uint32_t, 16>;

/// What vpdpbusd and vdpbf16ps do in one lane.
uint32_t add_products(Kind kind, uint32_t sum, uint32_t a, uint32_t b) {
  if (kind == Kind::U8ByI8) {
    for (int shift = 0; shift < 32; shift += 8) {
      sum += static_cast<uint8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
    }
    return sum;
  }
  const auto real = [](uint32_t bits) { return std::bit_cast<float>(bits); };
  return std::bit_cast<uint32_t>(real(sum) + real(a >> 16 << 16) * real(b >> 16 << 16) +
                                 real(a << 16) * real(b << 16));
}

template <Kind kOperands>
struct Vectors {
  using Vector = Lanes;
  static constexpr Kind kKind = kOperands;
  static constexpr int64_t kLanes = 16;
  static constexpr int kMostRows = 6;
  static constexpr int kVectors = 4;

  static Vector load(const void* from) {
    Vector x;
    std::memcpy(x.data(), from, sizeof x);
    return x;
  }
  static void store(const Vector& x, void* to) { std::memcpy(to, x.data(), sizeof x); }
  static Vector weights(const void* from) { return load(from); }
  static Vector repeat(const void* from) {
    Vector x;
    for (uint32_t& lane : x) std::memcpy(&lane, from, sizeof lane);
    return x;
  }
  static void add(Vector& sum, const Vector& a, const Vector& b) {
    for (int i = 0; i < kLanes; ++i) sum[i] = add_products(kKind, sum[i], a[i], b[i]);
  }
};

thread_local bool is_configured = false;
thread_local std::array<std::array<Lanes, 16>, 8> tiles;

template <Kind kKind>
struct Tiles {
  static void begin() { is_configured = true; }
  static void end() { is_configured = false; }

  template <int kTile>
  static void zero() {
    tiles[kTile] = {};
  }
  template <int kTile>
  static void load(const void* from, int64_t stride) {
    EXPECT_TRUE(is_configured);
    for (int r = 0; r < 16; ++r) {
      tiles[kTile][r] = Vectors<kKind>::load(static_cast<const char*>(from) + r * stride);
    }
  }
  template <int kTile>
  static void stream(const void* from, int64_t stride) {
    load<kTile>(from, stride);
  }
  template <int kTile>
  static void store(void* to, int64_t stride) {
    for (int r = 0; r < 16; ++r) {
      Vectors<kKind>::store(tiles[kTile][r], static_cast<char*>(to) + r * stride);
    }
  }
  template <int kSums, int kA, int kB>
  static void multiply() {
    for (int r = 0; r < 16; ++r) {
      for (int k = 0; k < 16; ++k) {
        Vectors<kKind>::add(tiles[kSums][r], Vectors<kKind>::repeat(&tiles[kA][r][k]),
                            tiles[kB][k]);
      }
    }
  }
};

template <Kind kKind>
std::vector<const Multiplier*> both_ways() {
  static constexpr Multiplier kVectors =
      cpu::narrow::HWY_NAMESPACE::VectorProduct<Vectors<kKind>>::multiplier("emulated vectors",
                                                                            100);
  static constexpr Multiplier kTiles =
      cpu::narrow::tile_multiplier<Tiles<kKind>>("emulated tiles", kKind);
  return {&kVectors, &kTiles};
}

}  // namespace

std::vector<const Multiplier*> emulated_multipliers(DType operands) {
  return operands == DType::BF16 ? both_ways<Kind::BF16ByBF16>() : both_ways<Kind::U8ByI8>();
}

}  // namespace ingot::test
