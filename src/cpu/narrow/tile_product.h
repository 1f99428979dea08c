#pragma once

#include <algorithm>
#include <array>

#include "cpu/narrow/multiplier.h"

/// The product on AMX, over a type `Tiles` that stands for its instructions.
namespace ingot::cpu::narrow {

/// Each of the eight tiles has 16 rows of 16 lanes.
constexpr int64_t kTileSide = 16;
constexpr int64_t kTileRowBytes = 64;

template <class Tiles, int kTile>
void start_tile(const int32_t* starts, int64_t column) {
  starts == nullptr ? Tiles::template zero<kTile>()
                    : Tiles::template load<kTile>(starts + column, 0);
}

template <class Tiles, int kTile>
void load_weights(const std::byte* from, int64_t stride, bool streams) {
  streams ? Tiles::template stream<kTile>(from, stride) : Tiles::template load<kTile>(from, stride);
}

/// Tiles 0 to 3 hold sums, 4 and 5 rows of a, and 6 and 7 columns of b.
template <class Tiles, bool kIsTall, bool kIsWide>
void multiply_patch(const Product& product, int64_t row, int64_t column, const std::byte*& upcoming,
                    int64_t lines_each_step) {
  constexpr int64_t kPanelBytes = (kIsWide ? 2 : 1) * kTileRowBytes;
  const int32_t* starts = product.starts_at_zero ? nullptr : product.starts + column;
  start_tile<Tiles, 0>(starts, 0);
  if (kIsWide) start_tile<Tiles, 1>(starts, kTileSide);
  if (kIsTall) start_tile<Tiles, 2>(starts, 0);
  if (kIsTall && kIsWide) start_tile<Tiles, 3>(starts, kTileSide);

  const int64_t a_bytes = product.a_bytes;
  const std::byte* rows = product.a + row * a_bytes;
  const std::byte* b = product.b + column * product.steps * 4;
  // Long columns would only drive the rows out of the first cache.
  constexpr int64_t kMostStepsKept = 96;
  const bool streams = product.steps > kMostStepsKept;
  const std::byte* fetched = upcoming;
  for (int64_t i = 0, end = product.steps / kTileSide; i < end; ++i) {
    const std::byte* a = rows + (product.a_offsets ? product.a_offsets[i] : i * kTileRowBytes);
    Tiles::template load<4>(a, a_bytes);
    load_weights<Tiles, 6>(b, kPanelBytes, streams);
    Tiles::template multiply<0, 4, 6>();
    if (kIsWide) {
      load_weights<Tiles, 7>(b + kTileRowBytes, kPanelBytes, streams);
      Tiles::template multiply<1, 4, 7>();
    }
    if (kIsTall) {
      Tiles::template load<5>(a + kTileSide * a_bytes, a_bytes);
      Tiles::template multiply<2, 5, 6>();
      if (kIsWide) Tiles::template multiply<3, 5, 7>();
    }
    for (int64_t line = 0; line < lines_each_step; ++line, fetched += kTileRowBytes) {
      __builtin_prefetch(fetched, 0, 2);
    }
    if (product.meanwhile.advance) product.meanwhile.advance(product.meanwhile.context);
    b += kTileSide * kPanelBytes;
  }
  upcoming = fetched;

  const int64_t sums_bytes = product.sums_stride * 4;
  int32_t* upper = product.sums + row * product.sums_stride + column;
  int32_t* lower = upper + kTileSide * product.sums_stride;
  Tiles::template store<0>(upper, sums_bytes);
  if (kIsWide) Tiles::template store<1>(upper + kTileSide, sums_bytes);
  if (kIsTall) Tiles::template store<2>(lower, sums_bytes);
  if (kIsTall && kIsWide) Tiles::template store<3>(lower + kTileSide, sums_bytes);
}

template <class Tiles>
void multiply_tiles(const Product& product) {
  constexpr int64_t kPatch = 2 * kTileSide;
  constexpr std::array kPatches = {
      multiply_patch<Tiles, false, false>, multiply_patch<Tiles, false, true>,
      multiply_patch<Tiles, true, false>, multiply_patch<Tiles, true, true>};
  const auto patches = [](int64_t extent) { return (extent + kPatch - 1) / kPatch; };
  const int64_t steps =
      patches(product.rows) * patches(product.columns) * product.steps / kTileSide;
  const int64_t lines_each_step = (product.upcoming_bytes / kTileRowBytes + steps - 1) / steps;
  const std::byte* upcoming = product.upcoming;
  for (int64_t row = 0; row < product.rows; row += kPatch) {
    for (int64_t column = 0; column < product.columns; column += kPatch) {
      const bool is_tall = product.rows - row > kTileSide;
      const bool is_wide = product.columns - column > kTileSide;
      kPatches[2 * is_tall + is_wide](product, row, column, upcoming, lines_each_step);
    }
  }
}

template <class Tiles>
constexpr Multiplier tile_multiplier(const char* name, Multiplier::Kind kind) {
  return {.name = name,
          .kind = kind,
          .lanes = kTileSide,
          .panel_width = 2 * kTileSide,
          .step_unit = kTileSide,
          .row_unit = kTileSide,
          .block_rows = 2 * kTileSide,
          .products_per_cycle = kind == Multiplier::Kind::U8ByI8 ? 700.0 : 350.0,
          .multiply = multiply_tiles<Tiles>,
          .begin = Tiles::begin,
          .end = Tiles::end};
}

#ifdef __x86_64__
/// The real instructions.
template <Multiplier::Kind kKind>
struct AmxTiles {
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
  static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  static void load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kTile>
  static void stream(const void* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(stride), "i"(kTile)
                 : "memory");
  }
  template <int kTile>
  static void store(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kSums, int kA, int kB>
  static void multiply() {
    if constexpr (kKind == Multiplier::Kind::U8ByI8) {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
    }
  }
};
#endif

}  // namespace ingot::cpu::narrow
