// What attention needs to know about a step, checked and worked out once for all like layers.
#pragma once

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "../kernels.h"

namespace shardmesh {

class StepLayout {
 public:
  // First position, token count and block table.
  using Chunk = std::tuple<int64_t, int64_t, std::vector<int32_t>>;

  StepLayout(std::vector<Chunk> chunks, const std::vector<float>& frequencies, float amplitude,
             float scale, int64_t window, float cap)
      : chunks_(std::move(chunks)) {
    if (window < 0) throw std::invalid_argument("the window is negative");
    for (const auto& [start, count, blocks] : chunks_) {
      if (start < 0 || count < 1 || start + count > std::ssize(blocks) * kBlockTokens)
        throw std::invalid_argument("a chunk reaches past its blocks");
      const auto [lowest, highest] = std::minmax_element(blocks.begin(), blocks.end());
      if (*lowest < 0) throw std::invalid_argument("a block id is negative");
      blocks_needed = std::max<int64_t>(blocks_needed, *highest + int64_t{1});
      for (int64_t done = 0; done < count; done += kRunTokens)
        runs_.push_back(
            {rows + done, start + done, std::min(kRunTokens, count - done), blocks.data()});
      for (int64_t position = start; position < start + count; ++position) {
        for (float frequency : frequencies)
          rotations_.push_back(amplitude * std::cos(position * frequency));
        for (float frequency : frequencies)
          rotations_.push_back(amplitude * std::sin(position * frequency));
      }
      rows += count;
    }
    batch = {runs_.data(), std::ssize(runs_), rotations_.data(), std::ssize(frequencies), scale,
             window,       cap};
  }
  StepLayout(const StepLayout&) = delete;  // runs point into the chunks

  AttentionBatch batch;
  int64_t rows = 0, blocks_needed = 0;

 private:
  static constexpr int64_t kRunTokens = 12;  // fills whole query tiles for any group size

  std::vector<Chunk> chunks_;
  std::vector<TokenRun> runs_;
  std::vector<float> rotations_;
};

}  // namespace shardmesh
