// Depthwise 2-D convolution. A thread makes `kLanes` channels of `kRun` neighbouring pixels in each
// of `kLines` lines. Several lines need a dilation of 1 between them, and share the inputs.
#pragma once

#include "launch.cuh"

constexpr int kSpan = (kRun - 1) * kStrideX + (kTapsX - 1) * kDilationX + 1;

/// Sums of so few products of levels are exact as floats.
template <class T>
DEVICE f32 real_at(const Pack<T, kLanes>& pack, int lane) {
  if constexpr (kIsByte<T>) {
    return level_at(pack, lane);
  } else {
    return convert<f32>(pack.get(lane));
  }
}

KERNEL {
  Unsigned item = Unsigned{block_index(p)} * kThreads + threadIdx.x;
  const bool is_spare = item >= p.items;
  if (is_spare) item = 0;
  const Index channel = item % Unsigned(p.channels / kLanes) * kLanes;
  item /= Unsigned(p.channels / kLanes);
  const Index out_x = item % Unsigned(p.runs) * kRun;
  item /= Unsigned(p.runs);
  const Index out_y = item % Unsigned(p.bands) * kLines;
  const Index image_index = item / Unsigned(p.bands);
  const Operand* image = p.x + image_index * p.x_image + channel;
  const auto pixel_at = [&](Index y, Index x) {
    return (image_index * p.out_height + y) * p.out_width + x;
  };

  const auto weight_at = [&](int y, int x) {
    return load_pack<kLanes>(p.w + (y * kTapsX + x) * p.channels + channel);
  };
  Pack<Weight, kLanes> weights[kTapsY][kTapsX];
  FOR(y, kHoldWeights ? kTapsY : 0) FOR(x, kTapsX) weights[y][x] = weight_at(y, x);
  await_inputs(p);
  if (is_spare) return;

  Epilogue::Loaded loaded[kLines][kRun];
  FOR(line, kLines) FOR(i, kRun) {
    const Index y = kLines == 1 ? out_y : least<Index>(out_y + line, p.out_height - 1);
    loaded[line][i] =
        Epilogue::fetch(p, pixel_at(y, least<Index>(out_x + i, p.out_width - 1)), channel);
  }
  Lanes<f32, kLanes> sums[kLines][kRun] = {};
  FOR(step, (kLines - 1) * kStrideY + kTapsY) {
    const Index y = out_y * kStrideY + step * p.dilation_y - p.pad_y;
    Pack<Operand, kLanes> pixels[kSpan] = {};
    FOR(i, kSpan) {
      const Index x = out_x * kStrideX + i - p.pad_x;
      if (Unsigned(y) < Unsigned(p.height) && Unsigned(x) < Unsigned(p.width)) {
        pixels[i] = load_pack<kLanes>(image + y * p.x_row + x * p.x_pixel);
      }
    }
    FOR(line, kLines) FOR(tap_x, kTapsX) {
      const int tap_y = step - line * kStrideY;
      if (tap_y < 0 || tap_y >= kTapsY) continue;
      if (!kHoldWeights && line == 0) weights[tap_y][tap_x] = weight_at(tap_y, tap_x);
      FOR(i, kRun) FOR(lane, kLanes) {
        sums[line][i].v[lane] += real_at(pixels[i * kStrideX + tap_x * kDilationX], lane) *
                                 real_at(weights[tap_y][tap_x], lane);
      }
    }
  }
  Writer writer;
  FOR(line, kLines) FOR(i, kRun) {
    Lanes<Sum, kLanes> totals;
    FOR(lane, kLanes) {
      const f32 sum = sums[line][i].v[lane];
      if constexpr (kSame<Sum, i32>) {
        totals.v[lane] = bitcast<i32>(sum + kRoundingBias) - bitcast<i32>(kRoundingBias);
      } else {
        totals.v[lane] = sum;
      }
    }
    const bool is_inside = out_x + i < p.out_width && (line == 0 || out_y + line < p.out_height);
    Epilogue::finish(p, pixel_at(out_y + line, out_x + i), channel, is_inside, totals, {},
                     loaded[line][i], nullptr, writer);
  }
  writer.report(p.faults);
}
