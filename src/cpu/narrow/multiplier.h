#pragma once

#include <ingot/tensor.h>

#include <cstddef>
#include <cstdint>
#include <vector>

/// Products of 8-bit and BF16 operands. Each instruction for them multiplies the two or four terms
/// in a 32-bit lane of one operand by those of the other, and adds them to that lane's sum.
namespace ingot::cpu::narrow {

/// sums = starts + a * b. The sums are I32, or for BF16 the bits of F32. Rows and columns are
/// rounded up to the multiplier's units, for which all the arrays must have room.
struct Product {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t steps = 0;  // Lanes in a row of a.
  const std::byte* a = nullptr;
  int64_t a_bytes = 0;  // From row to row.
  /// For tiles: if set, where in a row each 16 steps lie.
  const int64_t* a_offsets = nullptr;
  /// Panels of `panel_width` columns, each [steps][width][terms]. The last is only as wide as the
  /// vectors that it needs.
  const std::byte* b = nullptr;
  bool starts_at_zero = false;
  bool has_small_weights = false;        // All are within 64 of zero.
  const int32_t* starts = nullptr;       // For each column.
  const int32_t* weight_sums = nullptr;  // Likewise, for a multiplier that prepares its rows.
  const std::byte* notes = nullptr;      // What it noted then.
  int32_t* sums = nullptr;
  int64_t sums_stride = 0;
  /// Memory to prefetch meanwhile.
  const std::byte* upcoming = nullptr;
  int64_t upcoming_bytes = 0;
  /// For tiles: work to do a little of after every 16 steps.
  struct {
    void (*advance)(void* context) = nullptr;
    void* context = nullptr;
  } meanwhile;
};

/// One instruction set's way to do that.
struct Multiplier {
  /// The types of a and b.
  enum class Kind : uint8_t { U8ByI8, I16ByI8, I16ByI16, BF16ByBF16 };

  const char* name;
  Kind kind;
  int64_t lanes;
  int64_t panel_width;
  int64_t step_unit;
  int64_t row_unit;
  int64_t block_rows;  // So many are best multiplied and then finished at once.
  double products_per_cycle;
  void (*multiply)(const Product& product);
  /// If not null, a thread calls these before its first product and after its last.
  void (*begin)() = nullptr;
  void (*end)() = nullptr;
  /// If not null, it sees each block of rows once before all its products, whose columns `product`
  /// counts. It may change the rows, and make them twice as long.
  void (*prepare)(std::byte* a, const Product& product, std::byte* notes) = nullptr;
  int64_t (*note_bytes)(int64_t steps) = nullptr;

  bool has_tiles() const { return begin != nullptr; }
  int64_t terms() const { return kind == Kind::U8ByI8 ? 4 : 2; }
  int64_t weight_bytes() const { return kind == Kind::U8ByI8 || kind == Kind::I16ByI8 ? 1 : 2; }
};

/// Those that this processor has for operands of U8, I16 or BF16, the fastest first. There is
/// always one for the integers.
std::vector<const Multiplier*> multipliers(DType operands);
/// Makes one the first for its operands, until it is called with null.
void prefer_for_test(const Multiplier* multiplier);

/// Instructions that vector code may use beyond those that it was compiled for.
struct Extensions {
  bool avx_vnni = false;
  bool avx512_vnni = false;
  bool avx512_bf16 = false;
  bool avx512_vbmi = false;
  bool amx = false;  // For INT8 and BF16 both.
};

const Extensions& extensions();

}  // namespace ingot::cpu::narrow
