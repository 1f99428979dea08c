// Flash attention on Hopper. One warp feeds rings of K and V tiles to the warpgroups: `kGroups`
// sets of 64 queries, each shared by `kSplits` warpgroups that take the tiles of keys in turn.
// A warpgroup computes one tile's softmax while the tensor cores work on its neighbours.
#pragma once

#include "ampere.cuh"
#include "hopper.cuh"
#include "softmax.cuh"

constexpr int kConsumers = kGroups * kSplits;
constexpr int kRowBytes = kDepth < 64 ? 2 * kDepth : 128;
constexpr int kValueRowBytes = kValueDepth < 64 ? 2 * kValueDepth : 128;
constexpr int kQueryBytes = 64 * 2 * kDepth;
constexpr int kKeyBytes = kKeys * 2 * kDepth;
constexpr int kValueBytes = kKeys * 2 * kValueDepth;
constexpr int kStateBytes = 128 * (kOutputs + 4) * sizeof(f32);
constexpr int kKeysAt = kGroups * kQueryBytes;
constexpr int kValuesAt = kKeysAt + kStages * kKeyBytes;
constexpr int kStatesAt = kValuesAt + kStages * kValueBytes;
constexpr int kBarriersAt = kStatesAt + kGroups * (kSplits - 1) * kStateBytes;

enum Barrier { kKeysFull, kKeysEmpty, kValuesFull, kValuesEmpty, kQueriesFull = 4 * kStages };

class Block {
 public:
  DEVICE explicit Block(const Params& p)
      : p(p),
        base_(shared_address(shared_memory)),
        tiles_((p.keys + kKeys - 1) / kKeys),
        query_(block_index(p) % u32(p.query_tiles) * 64 * kGroups),
        head_(block_index(p) / u32(p.query_tiles) % u32(p.heads)),
        batch_(block_index(p) / u32(p.query_tiles) / u32(p.heads)) {}

  DEVICE void set_up() const {
    init_barriers(base_ + kBarriersAt, kQueriesFull + 1,
                  [](int i) { return i % 2 ? 4 * kGroups : 1; });
    __syncthreads();
  }

  /// For one whole warp.
  DEVICE void produce() const {
    const u32 certain = kBiasByKey ? least<u32>(kSplits, tiles_) : tiles_;
    if (is_elected()) {
      feed_queries();
      feed_tiles(0, certain);
    }
    if constexpr (kBiasByKey) {
      await_previous_kernels();
      const u32 tiles = live_tiles();
      if (is_elected()) feed_tiles(certain, tiles);
    }
  }

  DEVICE void consume(int warp) const {
    const int group = warp / 4 % kGroups;
    const int split = warp / 4 / kGroups;
    Attender attender(p, batch_, head_, query_ + 64 * group + warp % 4 * 16);
    await_inputs(p);
    if (split < tiles_) attend(attender, group, split);
    if constexpr (kSplits > 1) {
      const auto state = [&](int of_split) {
        return reinterpret_cast<f32*>(shared_memory + kStatesAt +
                                      ((of_split - 1) * kGroups + group) * kStateBytes) +
               threadIdx.x % 128;
      };
      if (split > 0) attender.save(state(split), 128);
      sync_threads(1 + group, 128 * kSplits);
      if (split > 0) return;
      FOR(other, kSplits - 1) attender.absorb(state(other + 1), 128);
    }
    attender.store();
  }

 private:
  DEVICE u32 barrier(Barrier kind, u32 tile) const {
    return base_ + kBarriersAt + 8 * (tile % kStages * 4 + kind);
  }
  DEVICE static u32 phase(u32 tile) { return tile / kStages % 2; }
  DEVICE u32 keys(u32 tile) const { return base_ + kKeysAt + tile % kStages * kKeyBytes; }
  DEVICE u32 values(u32 tile) const { return base_ + kValuesAt + tile % kStages * kValueBytes; }

  /// How many tiles come before the padding, which a mask leaves no weight beside any other key.
  /// The warpgroups get as many each. For one whole warp.
  DEVICE u32 live_tiles() const {
#ifdef BIASED
    if (kBiasByKey && tiles_ > kSplits) {
      const f32* line = p.bias + batch_ * p.bias_batch + head_ * p.bias_head;
      u32 end = 0;
      _Pragma("unroll 8") for (u32 key = threadIdx.x % 32; key < p.keys; key += 32) {
        if (!(line[Index(key) * p.bias_key] <= -1e30f)) end = key + 1;
      }
      end = __reduce_max_sync(~0u, end);
      if (end > 0) return least((end - 1) / (kKeys * kSplits) * kSplits + kSplits, tiles_);
    }
#endif
    return tiles_;
  }

  DEVICE void feed_queries() const {
    prefetch_map(p.q);
    prefetch_map(p.k);
    prefetch_map(p.v);
    await_previous_kernels();
    arrive_expecting(barrier(kQueriesFull, 0), kGroups * kQueryBytes);
    FOR(group, kGroups) {
      copy<kDepth, 64>(base_ + group * kQueryBytes, p.q, barrier(kQueriesFull, 0),
                       query_ + 64 * group);
    }
  }

  DEVICE void feed_tiles(u32 begin, u32 end) const {
    _Pragma("unroll 1") for (u32 tile = begin; tile < end; ++tile) {
      wait(barrier(kKeysEmpty, tile), phase(tile) ^ 1);
      arrive_expecting(barrier(kKeysFull, tile), kKeyBytes);
      copy<kDepth, kKeys>(keys(tile), p.k, barrier(kKeysFull, tile), tile * kKeys);
      wait(barrier(kValuesEmpty, tile), phase(tile) ^ 1);
      arrive_expecting(barrier(kValuesFull, tile), kValueBytes);
      copy<kValueDepth, kKeys>(values(tile), p.v, barrier(kValuesFull, tile), tile * kKeys);
    }
  }

  /// Wide heads come in boxes of 64 columns.
  template <int kColumns, int kRows>
  DEVICE void copy(u32 to, const TensorMap& map, u32 full, int row) const {
    FOR(box, (kColumns + 63) / 64) {
      copy_tile(to + box * kRows * 128, map, full, {64 * box, row, head_, batch_});
    }
  }

  DEVICE void release(Barrier kind, u32 tile) const {
    if (threadIdx.x % 32 == 0) arrive(barrier(kind, tile));
  }

  DEVICE void start_scores(Attender& attender, int group, u32 tile) const {
    const u64 q = matrix_at<kRowBytes>(base_ + group * kQueryBytes);
    const u64 k = matrix_at<kRowBytes>(keys(tile));
    begin_multiplies();
    FOR(i, kDepth / 16) {
      multiply_scores(attender.scores, advanced(q, i / 4 * 64 * 128 + i % 4 * 32),
                      advanced(k, i / 4 * kKeys * 128 + i % 4 * 32), i > 0);
    }
    commit_multiplies();
  }

  /// For one warp, which cannot use `wgmma` without the other three.
  DEVICE void redo_scores(Attender& attender, int group, u32 tile) const {
    const int lane = threadIdx.x % 32;
    const auto swizzled = [&](u32 matrix, int rows, int row, int byte) {
      const u32 at = matrix + byte / 128 * rows * 128 + row * kRowBytes + byte % 128;
      return shared_memory + ((at ^ (at >> 3 & (kRowBytes - 16))) - base_);
    };
    FOR(i, kScores) attender.scores[i] = 0;
    _Pragma("unroll 1") for (int byte = 0; byte < 2 * kDepth; byte += 32) {
      u32 left[4];
      load_matrices(left, swizzled(base_ + group * kQueryBytes, 64,
                                   threadIdx.x / 32 % 4 * 16 + lane % 16, byte + lane / 16 * 16));
      const u8* rows =
          swizzled(keys(tile), kKeys, lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16);
      FOR(pair, kKeys / 16) {
        u32 right[4];
        load_matrices(right, rows + 16 * pair * kRowBytes);
        multiply_pair<Operand>(attender.scores + 8 * pair, left, right);
      }
    }
  }

  DEVICE void start_outputs(Attender& attender, u32 tile) const {
    const u64 v = matrix_at<kValueRowBytes>(values(tile), 8 * kValueRowBytes, kKeys * 128);
    pin(attender.outputs);
    begin_multiplies();
    FOR(i, kKeys / 16) {
      multiply_values(attender.outputs, attender.weights + 4 * i,
                      advanced(v, i * 16 * kValueRowBytes), true);
    }
    commit_multiplies();
  }

  DEVICE void attend(Attender& attender, int group, u32 tile) const {
    // With `kTakeTurns` the warpgroups issue their products in a fixed rotation, which keeps one
    // on the tensor cores while the others exponentiate.
    const int me = tile * kGroups + group;
    const int next = (me + 1) % kConsumers;
    if (kTakeTurns && next == 0) signal_threads(8, 256);

    attender.fetch_bias(tile * kKeys);
    const u32 tiles = live_tiles();
    wait(barrier(kQueriesFull, 0), 0);
    wait(barrier(kKeysFull, tile), phase(tile));
    start_scores(attender, group, tile);
    await_multiplies<0>();
    pin(attender.scores);
    release(kKeysEmpty, tile);
    attender.exponentiate(tile * kKeys);
    attender.pack_weights();
    wait(barrier(kValuesFull, tile), phase(tile));

    _Pragma("unroll 1") for (; tile + kSplits < tiles; tile += kSplits) {
      const u32 ahead = tile + kSplits;
      attender.fetch_bias(ahead * kKeys);
      wait(barrier(kKeysFull, ahead), phase(ahead));
      if constexpr (kTakeTurns) sync_threads(8 + me, 256);
      start_scores(attender, group, ahead);
      start_outputs(attender, tile);
      if constexpr (kTakeTurns) signal_threads(8 + next, 256);
      await_multiplies<1>();
      pin(attender.scores);
      const bool tries_old_peaks = attender.may_keep_peaks();
      if (!tries_old_peaks || !attender.exponentiate_from_old_peaks(ahead * kKeys)) {
        if (tries_old_peaks) redo_scores(attender, group, ahead);
        attender.exponentiate(ahead * kKeys);
      }
      release(kKeysEmpty, ahead);
      // The branch in this wait also keeps the assembler from moving the next one up.
      pin(attender.scores);
      pin(attender.total);
      wait(barrier(kValuesFull, ahead), phase(ahead));
      await_multiplies<0>();
      pin(attender.outputs);
      release(kValuesEmpty, tile);
      attender.rescale();
      attender.pack_weights();
    }
    start_outputs(attender, tile);
    if (kTakeTurns && me == 0) sync_threads(8, 256);
    await_multiplies<0>();
    pin(attender.outputs);
  }

  const Params& p;
  const u32 base_;
  const u32 tiles_;
  const int query_;
  const int head_;
  const int batch_;
};

KERNEL {
  const Block block(p);
  block.set_up();
  const int warp = warp_index();
  if (warp < 4 * kConsumers) {
    if constexpr (kConsumerRegisters > 0) take_registers<kConsumerRegisters>();
    block.consume(warp);
  } else {
    if constexpr (kConsumerRegisters > 0) give_up_registers<kConsumers == 2 ? 24 : 32>();
    if (warp == 4 * kConsumers) block.produce();
  }
}
