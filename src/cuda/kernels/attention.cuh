// Flash attention on any supported GPU. Each warp has 16 queries.
#pragma once

#include "ampere.cuh"
#include "softmax.cuh"

constexpr int kQueries = kThreads / 2;
constexpr int kPitch = 2 * kDepth + 16;
constexpr int kValuePitch = 2 * kValueDepth + 16;
constexpr int kStageBytes = kKeys * (kPitch + kValuePitch);

/// Rows and columns beyond the tensor's become zeros.
template <int kRows, int kColumns>
DEVICE void copy_rows(u8* to, const Operand* head, Index stride, Index first, Index rows,
                      Index columns) {
  for (int i = threadIdx.x; i < kRows * kColumns / 8; i += kThreads) {
    const int row = i / (kColumns / 8);
    const int column = i % (kColumns / 8) * 8;
    const bool is_inside = first + row < rows && column < columns;
    copy_async(to + row * (2 * kColumns + 16) + 2 * column,
               head + (is_inside ? (first + row) * stride + column : 0), is_inside ? 16 : 0);
  }
}

KERNEL {
  const Index query = block_index(p) % u32(p.query_tiles) * kQueries;
  const Index head = block_index(p) / u32(p.query_tiles) % u32(p.heads);
  const Index batch = block_index(p) / u32(p.query_tiles) / u32(p.heads);
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const auto stage = [](Index key) {
    return shared_memory + kQueries * kPitch + key / kKeys % 2 * kStageBytes;
  };
  const auto load_keys = [&](Index key) {
    copy_rows<kKeys, kDepth>(stage(key), p.k + batch * p.k_batch + head * p.k_head, p.k_query, key,
                             p.keys, p.depth);
    copy_rows<kKeys, kValueDepth>(stage(key) + kKeys * kPitch,
                                  p.v + batch * p.v_batch + head * p.v_head, p.v_query, key, p.keys,
                                  p.value_depth);
    commit_copies();
  };

  Attender attender(p, batch, head, query + 16 * warp);
  await_inputs(p);
  copy_rows<kQueries, kDepth>(shared_memory, p.q + batch * p.q_batch + head * p.q_head, p.q_query,
                              query, p.queries, p.depth);
  load_keys(0);
  for (Index key = 0; key < p.keys; key += kKeys) {
    attender.fetch_bias(key);
    await_copies<0>();
    __syncthreads();
    if (key + kKeys < p.keys) load_keys(key + kKeys);

    FOR(i, kScores) attender.scores[i] = 0;
    FOR(k, kDepth / 16) {
      u32 left[4];
      load_rows(left, shared_memory + 16 * warp * kPitch + 32 * k, kPitch);
      FOR(pair, kKeys / 16) {
        u32 right[4];
        load_columns(right, stage(key) + 16 * pair * kPitch + 32 * k, kPitch);
        multiply_pair<Operand>(attender.scores + 8 * pair, left, right);
      }
    }
    attender.exponentiate(key);
    attender.rescale();
    attender.pack_weights();
    const u8* values = stage(key) + kKeys * kPitch + lane % 16 * kValuePitch + lane / 16 * 16;
    FOR(k, kKeys / 16) FOR(pair, kValueDepth / 16) {
      u32 right[4];
      load_transposed_matrices(right, values + 16 * k * kValuePitch + 32 * pair);
      multiply_pair<Operand>(attender.outputs + 8 * pair, attender.weights + 4 * k, right);
    }
  }
  attender.store();
}
