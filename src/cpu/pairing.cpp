#include "cpu/pairing.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <cstdlib>
#include <string_view>

#include "cpu/step.h"

namespace ingot::cpu {
namespace {

// So much of a panel stays in the first cache.
constexpr int64_t kMostDepth = 256;

/// AMD's cores since Zen 3 finish two vector additions a cycle beside two multiply-adds.
bool has_idle_adders() {
#if defined(__x86_64__)
  constexpr unsigned kZen3 = 0x19;
  std::array<unsigned, 4> words{};
  __get_cpuid(1, words.data(), &words[1], &words[2], &words[3]);
  return __builtin_cpu_is("amd") && (words[0] >> 8 & 0xF) + (words[0] >> 20 & 0xFF) >= kZen3;
#else
  return false;
#endif
}

}  // namespace

bool PairedPanels::may_pay(const Stack& stack, int64_t rows, int threads, bool for_winograd) {
  static const bool suits_processor = has_idle_adders();
  const char* choice = std::getenv("INGOT_CPU_PAIRS");
  // Scaling a row of `a` has to be paid for by a task's columns, finishing a patch by the terms,
  // and fetching the weights by the rows.
  constexpr int64_t kSmallestTask = int64_t{96} * 128;
  const bool is_large = rows >= 96 && rows * stack.columns >= kSmallestTask * threads &&
                        stack.columns >= (for_winograd ? 256 : 192) &&
                        stack.depth >= (for_winograd ? 256 : 128);
  if (for_winograd && stack.depth % 16 != 0) return false;
  return choice ? std::string_view(choice) != "0" : suits_processor && is_large;
}

PairedPanels::PairedPanels(const Stack& stack)
    : stack_(stack),
      block_depth_(std::min(stack.depth, even_piece(stack.depth, kMostDepth, 16))),
      padded_columns_(round_up(stack.columns, simd::contractions().lanes)),
      padded_depth_(round_up(stack.depth, 16)),
      blocks_(divide_up(stack.depth, block_depth_)) {}

int64_t PairedPanels::term_scales(int64_t matrix) const {
  return stack_.count * padded_columns_ * stack_.depth +
         matrix * (padded_depth_ + (1 + blocks_) * padded_columns_);
}

int64_t PairedPanels::column_scales(int64_t matrix) const {
  return term_scales(matrix) + padded_depth_;
}

int64_t PairedPanels::column_sums(int64_t matrix, int64_t block) const {
  return column_scales(matrix) + (1 + block) * padded_columns_;
}

int64_t PairedPanels::extra_floats() const { return verdict() + 1 - term_scales(0); }

void PairedPanels::convert(float* panels, int threads) const {
  const auto matrix = [&](int64_t i) { return panels + i * padded_columns_ * stack_.depth; };
  std::atomic<bool> suits = true;
  parallel_for(stack_.count, threads, [&](int64_t i) {
    if (!simd_->find_scales(matrix(i), stack_.columns, stack_.depth, block_depth_,
                            panels + term_scales(i), panels + column_scales(i))) {
      suits = false;
    }
  });
  panels[verdict()] = suits ? 1 : 0;
  if (!suits) return;
  parallel_for(stack_.count, threads, [&](int64_t i) {
    simd_->balance(matrix(i), stack_.columns, stack_.depth, panels + term_scales(i),
                   panels + column_scales(i), block_depth_, panels + column_sums(i, 0));
  });
}

std::optional<PairedPanels> PairedPanels::found_in(const float* panels) const {
  if (panels[verdict()] == 0) return std::nullopt;
  PairedPanels found = *this;
  found.panels_ = panels;
  return found;
}

void PairedPanels::multiply(simd::Product product, int64_t matrix, int64_t column,
                            float* scratch) const {
  product.pairing = {
      panels_ + term_scales(matrix) + product.panel_row, panels_ + column_scales(matrix) + column,
      panels_ + column_sums(matrix, product.panel_row / block_depth_) + column, scratch};
  simd_->multiply(product);
}

}  // namespace ingot::cpu
