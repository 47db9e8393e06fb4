// What attention needs to know about a step, checked and worked out once for all like layers.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "../kernels.h"

namespace shardmesh {

class StepLayout {
 public:
  // First position, token count and block table.
  using Chunk = std::tuple<int64_t, int64_t, std::vector<int32_t>>;

  // Each pair's frequency, the amplitude, and with M-RoPE each pair's axis.
  using Rope = std::tuple<std::vector<float>, float, std::vector<uint32_t>>;
  using Positions = std::vector<std::vector<int32_t>>;  // [axis][row]

  // Without `rope_positions`, a token's own position is that on every axis.
  StepLayout(std::vector<Chunk> chunks, const Positions& rope_positions, const Rope& rope,
             float scale, int64_t window, float cap, bool is_causal)
      : is_plain(is_causal && !window && !cap), chunks_(std::move(chunks)), window_(window) {
    if (window < 0) throw std::invalid_argument("the window is negative");
    for (const auto& [start, count, blocks] : chunks_) {
      if (start < 0 || count < 1 || start + count > std::ssize(blocks) * kBlockTokens)
        throw std::invalid_argument("a chunk reaches past its blocks");
      const auto [lowest, highest] = std::minmax_element(blocks.begin(), blocks.end());
      if (*lowest < 0) throw std::invalid_argument("a block id is negative");
      blocks_needed = std::max<int64_t>(blocks_needed, *highest + int64_t{1});
      for (int64_t done = 0; done < count; done += kRunTokens) {
        runs_.push_back(
            {rows + done, start + done, std::min(kRunTokens, count - done), blocks.data()});
        if (count == 1 && start >= kSegmentTokens)
          add_split(runs_.back());
        else
          add_whole(runs_.back(), is_causal ? 0 : start + count - 1);
      }
      rows += count;
    }
    share_segments();
    add_rotations(rope_positions, rope);
    batch = {rows, runs_.data(), std::ssize(runs_), readers_.data(), shares_.data(),
             std::ssize(shares_), splits_.data(), std::ssize(splits_), rotations_.data(),
             std::ssize(std::get<0>(rope)), scale, cap};
  }
  StepLayout(const StepLayout&) = delete;  // runs point into the chunks

  // Whether each row's positions, as many as its context has up to `chosen`, lie in that context.
  bool sees(const int32_t* positions, int64_t chosen) const {
    for (const TokenRun& run : runs_)
      for (int64_t token = 0; token < run.count; ++token, positions += chosen) {
        const int64_t context = run.first_position + token + 1;
        const auto [lowest, highest] =
            std::minmax_element(positions, positions + std::min(context, chosen));
        if (*lowest < 0 || *highest >= context) return false;
      }
    return true;
  }

  const bool is_plain;  // it is causal, and has neither a window nor a cap
  AttentionBatch batch;
  int64_t rows = 0, blocks_needed = 0, partials = 0;

 private:
  static constexpr int64_t kRunTokens = 12;  // fills whole query tiles for any group size
  static constexpr int64_t kSegmentBlocks = kSegmentTokens / kBlockTokens;

  struct Sharers {
    const int32_t* blocks;
    std::vector<Reader> readers;
  };

  void add_rotations(const Positions& given, const Rope& rope) {
    const auto& [frequencies, amplitude, axes] = rope;
    const size_t pairs = frequencies.size();
    const auto is_unknown = [&](size_t axis) { return !given.empty() && axis >= given.size(); };
    if ((!axes.empty() && axes.size() != pairs) || std::ranges::any_of(axes, is_unknown) ||
        std::ranges::any_of(given, [&](const auto& one) { return std::ssize(one) != rows; }))
      throw std::invalid_argument("the rope's axes and positions do not match the step");
    rotations_.resize(rows * 2 * pairs);
    for (const TokenRun& run : runs_)
      for (int64_t row = run.first_row; row < run.first_row + run.count; ++row)
        for (size_t pair = 0; pair < pairs; ++pair) {
          const int64_t position = given.empty() ? run.first_position + row - run.first_row
                                                 : given[axes.empty() ? 0 : axes[pair]][row];
          const float angle = position * frequencies[pair];
          rotations_[row * 2 * pairs + pair] = amplitude * std::cos(angle);
          rotations_[(row * 2 + 1) * pairs + pair] = amplitude * std::sin(angle);
        }
  }

  Reader reader_at(int64_t row, int64_t position) const {
    return {row, window_ ? std::max<int64_t>(0, position + 1 - window_) : 0, position + 1, 0};
  }

  // Each token sees up to its own position, or to `last_seen` if that is later.
  void add_whole(const TokenRun& run, int64_t last_seen) {
    const int64_t first = std::ssize(readers_);
    for (int64_t token = 0; token < run.count; ++token)
      readers_.push_back(
          reader_at(run.first_row + token, std::max(last_seen, run.first_position + token)));
    shares_.push_back({first, run.count, readers_[first].first / kSegmentTokens,
                       (readers_.back().context - 1) / kSegmentTokens + 1, run.blocks, true});
  }

  // A decoding token's segments spread over the threads, and a common prefix is read only once.
  void add_split(const TokenRun& run) {
    Reader reader = reader_at(run.first_row, run.first_position);
    reader.first_partial = partials;
    splits_.push_back(reader);
    const int64_t last = run.first_position / kSegmentTokens;
    partials += last + 1;
    for (int64_t segment = reader.first / kSegmentTokens; segment <= last; ++segment) {
      const int32_t* from = run.blocks + segment * kSegmentBlocks;
      std::vector<int32_t> blocks = {-1 - int32_t(reader.row)};  // its last segment is its own
      if (segment < last) blocks.assign(from, from + kSegmentBlocks);
      Sharers& sharers = segments_[{segment, std::move(blocks)}];
      sharers.blocks = run.blocks;
      sharers.readers.push_back(reader);
    }
  }

  void share_segments() {
    for (const auto& [key, sharers] : segments_) {
      const int64_t first = std::ssize(readers_), count = std::ssize(sharers.readers);
      readers_.insert(readers_.end(), sharers.readers.begin(), sharers.readers.end());
      for (int64_t done = 0; done < count; done += kRunTokens)
        shares_.push_back({first + done, std::min(kRunTokens, count - done), key.first,
                           key.first + 1, sharers.blocks, false});
    }
  }

  std::vector<Chunk> chunks_;
  int64_t window_;
  std::vector<TokenRun> runs_;
  std::vector<Reader> readers_, splits_;
  std::vector<Share> shares_;
  std::map<std::pair<int64_t, std::vector<int32_t>>, Sharers> segments_;
  std::vector<float> rotations_;
};

}  // namespace shardmesh
