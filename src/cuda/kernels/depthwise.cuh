// Depthwise 2-D convolution. A thread makes `kRun` neighbouring pixels of `kLanes` channels.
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
  const Index line = item / Unsigned(p.runs);
  const Index out_y = Unsigned(line) % Unsigned(p.out_height);
  const Operand* image = p.x + Index(Unsigned(line) / Unsigned(p.out_height)) * p.x_image + channel;

  const auto weight_at = [&](int y, int x) {
    return load_pack<kLanes>(p.w + (y * kTapsX + x) * p.channels + channel);
  };
  Pack<Weight, kLanes> weights[kTapsY][kTapsX];
  FOR(y, kHoldWeights ? kTapsY : 0) FOR(x, kTapsX) weights[y][x] = weight_at(y, x);
  await_inputs(p);
  if (is_spare) return;

  Epilogue::Loaded loaded[kRun];
  FOR(i, kRun) {
    loaded[i] =
        Epilogue::fetch(p, line * p.out_width + least<Index>(out_x + i, p.out_width - 1), channel);
  }
  Lanes<f32, kLanes> sums[kRun] = {};
  FOR(tap_y, kTapsY) {
    const Index y = out_y * p.stride_y + tap_y * p.dilation_y - p.pad_y;
    Pack<Operand, kLanes> pixels[kSpan] = {};
    FOR(i, kSpan) {
      const Index x = out_x * kStrideX + i - p.pad_x;
      if (Unsigned(y) < Unsigned(p.height) && Unsigned(x) < Unsigned(p.width)) {
        pixels[i] = load_pack<kLanes>(image + y * p.x_row + x * p.x_pixel);
      }
    }
    FOR(tap_x, kTapsX) {
      const auto weight = kHoldWeights ? weights[tap_y][tap_x] : weight_at(tap_y, tap_x);
      FOR(i, kRun) FOR(lane, kLanes) {
        sums[i].v[lane] +=
            real_at(pixels[i * kStrideX + tap_x * kDilationX], lane) * real_at(weight, lane);
      }
    }
  }
  Writer writer;
  FOR(i, kRun) {
    Lanes<Sum, kLanes> totals;
    FOR(lane, kLanes) {
      if constexpr (kSame<Sum, i32>) {
        totals.v[lane] =
            bitcast<i32>(sums[i].v[lane] + kRoundingBias) - bitcast<i32>(kRoundingBias);
      } else {
        totals.v[lane] = sums[i].v[lane];
      }
    }
    Epilogue::finish(p, line * p.out_width + out_x + i, channel, out_x + i < p.out_width, totals,
                     {}, loaded[i], nullptr, writer);
  }
  writer.report(p.faults);
}
