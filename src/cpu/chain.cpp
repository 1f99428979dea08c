#include "cpu/chain.h"

#include <cstring>

#include "cpu/conv_shape.h"
#include "cpu/epilogue.h"
#include "cpu/steps.h"

namespace ingot::cpu {
namespace {

using Method = Weights::Method;

constexpr size_t kMostStages = 3;
constexpr int64_t kFloatsInCache = 96 << 10;

/// A dense matrix that one stage writes, and only the next reads.
struct Link {
  int buffer;
  int64_t rows;
  int64_t width;
  int64_t capacity = 0;  // The rows that a thread keeps.
  size_t storage = 0;
};

std::optional<Link> result_of(const Binding& binding) {
  const std::vector<plan::Store>& stores = binding.group.stores;
  if (stores.size() != 1 || stores[0].shift != plan::kNoExpr) return std::nullopt;
  const plan::Buffer& buffer = binding.schedule.buffers[stores[0].access.buffer];
  if (buffer.kind != plan::Buffer::Kind::Arena || buffer.dtype != DType::F32 ||
      binding(buffer.size) < 2 * kFloatsInCache * binding.threads) {
    return std::nullopt;
  }
  const Tiling tiling = matrix_tiling(binding, 1);
  const Address address(binding, tiling, stores[0].access);
  const Link link{address.buffer, tiling.count(kRows), tiling.count(kColumns)};
  const bool is_whole = address.is_matrix() && address.offset == 0 &&
                        address.rows.step() == link.width &&
                        binding(buffer.size) == link.rows * link.width;
  return is_whole ? std::optional(link) : std::nullopt;
}

bool reads_by_rows(const Binding& binding, Method method, const Link& link) {
  const plan::Group& group = binding.group;
  if (!group.as<plan::MatMul>() && method != Method::Depthwise) return false;
  const Strided operand(binding, *operands_of(group)[0]);
  int64_t dense = 1;
  for (size_t axis = operand.shape.size(); axis-- > 0; dense *= operand.shape[axis]) {
    if (operand.shape[axis] > 1 && operand.strides[axis] != dense) return false;
  }
  const auto loads_it = [&](const plan::Expr& expr) {
    return expr.kind == plan::Expr::Kind::Load && expr.access.buffer == link.buffer;
  };
  const auto reads_it = [&](const plan::Group& other) {
    return std::ranges::count(buffers_read(other), link.buffer) > 0;
  };
  return operand.buffer == link.buffer && operand.offset == 0 &&
         operand.shape.back() == link.width && dense == link.rows * link.width &&
         std::ranges::none_of(group.exprs, loads_it) &&
         std::ranges::count_if(binding.schedule.groups, reads_it) == 1;
}

/// A task makes consecutive bands of the last stage's result. Each link is a sliding window in its
/// scratch memory, which the stages see as a part of the whole buffer.
class ChainStep final : public Step {
 public:
  ChainStep(const Binding& last, std::vector<std::unique_ptr<BandedStep>> stages,
            std::vector<Link> links)
      : stages_(std::move(stages)),
        links_(std::move(links)),
        buffer_count_(std::ssize(last.schedule.buffers)),
        threads_(last.threads),
        rows_(matrix_tiling(last, 1).count(kRows)) {
    constexpr int64_t kFewestRows = 96;
    int64_t unit = 1;
    size_t most_scratch = 0;
    for (const auto& stage : stages_) {
      unit = std::max(unit, stage->band_unit());
      most_scratch = std::max(most_scratch, stage->scratch_bytes());
    }
    band_rows_ = round_up(kFewestRows, unit);
    scratch_.take<std::byte>(static_cast<int64_t>(most_scratch));
    buffers_ = scratch_.take<void*>(buffer_count_);
    size_windows();
  }

  bool pays() const {
    constexpr int64_t kFewestBands = 6;  // For a thread, or the shared lines cost too much.
    return bands() >= kFewestBands * threads_ && needed_floats_ <= kFloatsInCache;
  }

  void run(Frame& frame) const override {
    const int64_t tasks =
        threads_ == 1 ? 1 : threads_ * std::clamp<int64_t>(bands() / threads_ / 12, 1, 8);
    parallel_for(tasks, threads_, [&](int64_t task, int slot) {
      std::byte* scratch = frame.scratch_of(slot);
      auto** buffers = piece_at<void*>(scratch, buffers_);
      std::copy_n(frame.buffers, buffer_count_, buffers);
      Task state{{buffers, frame.bindings}, scratch, {}};
      for (int64_t i = bands() * task / tasks; i < bands() * (task + 1) / tasks; ++i) {
        make(state, links_.size(), band_at(i));
      }
      frame.take_faults(state.frame);
    });
  }

  std::string name() const override {
    std::string name = "chain";
    for (const auto& stage : stages_)
      name += (&stage == stages_.data() ? ": " : ", ") + stage->name();
    return name;
  }

 private:
  struct Task {
    Frame frame;
    std::byte* scratch;
    std::array<Band, kMostStages - 1> held;  // By link.
  };

  int64_t bands() const { return divide_up(rows_, band_rows_); }
  Band band_at(int64_t i) const { return {i * band_rows_, std::min(rows_, (i + 1) * band_rows_)}; }

  void size_windows() {
    for (int64_t i = 0; i < bands(); ++i) {
      Band band = band_at(i);
      for (size_t link = links_.size(); link-- > 0;) {
        band = stages_[link + 1]->band_read(band);
        links_[link].capacity = std::max(links_[link].capacity, band.end - band.begin);
      }
    }
    for (size_t i = 0; i < links_.size(); ++i) {
      Link& link = links_[i];
      needed_floats_ += link.capacity * link.width;
      // Room to spare lets lines that several bands share be moved less often.
      if (i == 0) link.capacity *= 2;
      link.storage = scratch_.take<float>(link.capacity * link.width);
    }
  }

  void make(Task& task, size_t stage, Band band) const {
    if (stage > 0) provide(task, stage - 1, stages_[stage]->band_read(band));
    stages_[stage]->run_band(task.frame, task.scratch, band);
  }

  void provide(Task& task, size_t stage, Band wanted) const {
    const Link& link = links_[stage];
    Band& held = task.held[stage];
    const int64_t row_bytes = link.width * int64_t{sizeof(float)};
    std::byte* storage = task.scratch + link.storage;
    if (wanted.begin >= held.end) {
      held = {wanted.begin, wanted.begin};
    } else if (wanted.end - held.begin > link.capacity) {
      std::memmove(storage, storage + (wanted.begin - held.begin) * row_bytes,
                   (held.end - wanted.begin) * row_bytes);
      held.begin = wanted.begin;
    }
    piece_at<void*>(task.scratch, buffers_)[link.buffer] =
        reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(storage) - held.begin * row_bytes);
    if (wanted.end <= held.end) return;
    make(task, stage, {held.end, wanted.end});
    held.end = wanted.end;
  }

  std::vector<std::unique_ptr<BandedStep>> stages_;
  std::vector<Link> links_;
  int64_t buffer_count_;
  int threads_;
  int64_t rows_;
  int64_t band_rows_ = 0;
  int64_t needed_floats_ = 0;
  size_t buffers_ = 0;
};

class ChainedStep final : public Step {
 public:
  void run(Frame& /*frame*/) const override {}
  std::string name() const override { return "in the chain above"; }
};

}  // namespace

bool has_bands(const Binding& binding, const std::optional<Weights>& weights, Method method) {
  if (!weights || weights->narrow || weights->method != method) return false;
  if (const auto* matmul = binding.group.as<plan::MatMul>())
    return binding(matmul->a.shape[0]) == 1;
  const plan::Conv& conv = *binding.group.as<plan::Conv>();
  return weights->method == Method::Depthwise ? conv.x.shape.size() == 4
                                              : conv.attributes.groups == 1;
}

plan::Group footprint_of(std::span<const plan::Group> groups, std::span<const int> hidden) {
  plan::Opaque touched{.result = groups.back().stores[0].access.buffer};
  for (const plan::Group& group : groups) {
    for (const std::vector<int>& buffers : {buffers_read(group), buffers_written(group)}) {
      std::ranges::copy_if(buffers, std::back_inserter(touched.operands),
                           [&](int buffer) { return std::ranges::count(hidden, buffer) == 0; });
    }
  }
  return {touched};
}

std::optional<Chain> find_chain(const Binding& binding,
                                std::span<const std::optional<Weights>> weights) {
  const std::span groups(&binding.group, std::min(kMostStages, weights.size()));
  const auto stage_at = [&](size_t i, int threads) {
    return Binding{binding.schedule, groups[i], binding.bindings, threads};
  };
  const auto fits = [&](size_t i) {
    return has_bands(stage_at(i, 1), weights[i], i == 1 ? Method::Depthwise : Method::Gemm);
  };
  if (!fits(0)) return std::nullopt;
  std::vector<Link> links;
  for (size_t i = 1; i < groups.size() && fits(i); ++i) {
    const std::optional<Link> link = result_of(stage_at(i - 1, binding.threads));
    if (!link || !reads_by_rows(stage_at(i, 1), weights[i]->method, *link)) break;
    links.push_back(*link);
  }
  for (; !links.empty(); links.pop_back()) {
    std::vector<std::unique_ptr<BandedStep>> stages;
    for (size_t i = 0; i <= links.size(); ++i) {
      stages.push_back(weights[i]->method == Method::Depthwise
                           ? make_depthwise_step(stage_at(i, 1), *weights[i])
                           : make_gemm_step(stage_at(i, 1), &*weights[i]));
    }
    const size_t length = stages.size();
    auto step = std::make_unique<ChainStep>(stage_at(length - 1, binding.threads),
                                            std::move(stages), links);
    if (!step->pays()) continue;
    std::vector<int> windowed;
    for (const Link& link : links) windowed.push_back(link.buffer);
    return Chain{length, std::move(step), footprint_of(groups.first(length), windowed)};
  }
  return std::nullopt;
}

std::unique_ptr<Step> make_chained_step() { return std::make_unique<ChainedStep>(); }

}  // namespace ingot::cpu
