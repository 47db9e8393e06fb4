// Attention over the paged cache, as tasks for the threads.
#pragma once

#include "int16_segments.h"

namespace shardmesh {
namespace {

template <typename Value>
void rotate_and_cache(const Heads& heads, const AttentionBatch& batch, const TokenRun& run,
                      const AttentionRows& rows, Value* cache) {
  const int64_t kvs = rows.width > heads.queries * heads.size ? heads.kvs : 0;
  for (int64_t token = 0; token < run.count; ++token) {
    const int64_t row = run.first_row + token, position = run.first_position + token;
    const int64_t block = position / kBlockTokens, slot = position % kBlockTokens;
    float* queries = rows.qkv + row * rows.width;
    // A key is spread over all of its block's lines, and stores would wait for them one by one.
    for (int64_t head = 0; head < kvs && (!token || !slot); ++head)
      for (int64_t i = 0; i < kBlockTokens * heads.size; i += kValuesPerLine<Value>)
        fetch(HeadCache(heads, cache, run.blocks, head).keys(block) + i);
    rotate_heads(batch, row, queries, heads.queries + kvs, heads.size);
    for (int64_t head = 0; head < kvs; ++head) {
      const float* key = queries + (heads.queries + head) * heads.size;
      for (int part = 0; part < 2 && token + 1 < run.count; ++part)
        fetch_floats(key + rows.width + part * kvs * heads.size, heads.size);
      write_token(HeadCache(heads, cache, run.blocks, head), position, key, key + kvs * heads.size);
    }
  }
}

template <typename Value>
class Attention {
 public:
  Attention(const Heads& heads, const AttentionBatch& batch, const AttentionRows& rows,
            Value* cache, float* partials, float* out)
      : heads_(heads), batch_(batch), rows_(rows), cache_(cache), partials_(partials), out_(out) {}

  int64_t tasks() const { return heads_.kvs * batch_.share_count; }

  // All of a share's queries that read one KV head read it together.
  void run(int64_t task, int64_t next_task) const {
    const Share& share = batch_.shares[task % batch_.share_count];
    const int64_t kv_head = task / batch_.share_count;
    const int64_t group_start = kv_head * heads_.group_size - heads_.group_offset;
    const int64_t first_head = larger(0, group_start);
    const int64_t group = smaller(heads_.queries, group_start + heads_.group_size) - first_head;
    const int64_t own_floats = share.end_segment * partial_floats(heads_.size);
    float* const own =
        thread_scratch(kQueryTile * (heads_.size + (share.is_whole ? own_floats : 0)));
    const HeadCache kv(heads_, cache_, share.blocks, kv_head);
    const Tiling tiling(share.count * group, kQueryTile);
    if (heads_.group_size == 1 && next_task >= 0) fetch_rows(next_task);
    for (int64_t tile = 0; tile < tiling.tiles; ++tile) {
      const int64_t height = tiling.height(tile);
      float* const scaled = own + (share.is_whole ? kQueryTile * own_floats : 0);
      Query queries[kQueryTile] = {};
      float* outs[kQueryTile];
      for (int64_t i = 0; i < height; ++i) {
        const int64_t index = tiling.first_row(tile) + i, head = first_head + index % group;
        const Reader& reader = batch_.readers[share.first_reader + index / group];
        queries[i] = query_of(reader, head);
        if (share.is_whole) queries[i].partials = own + i * own_floats;
        outs[i] = out_of(reader, head);
      }
      add_queries(kv, queries, height, batch_.scale, scaled);
      // A whole share's tokens are in order, and an early tile may not reach its last segment.
      int64_t first = share.first_segment, end = share.end_segment;
      if (share.is_whole) {
        first = queries[0].first / kSegmentTokens;
        end = divide_up(queries[height - 1].context, kSegmentTokens);
      }
      for (int64_t segment = first; segment < end; ++segment) {
        Lookahead<Value> ahead = {tile == 0};
        if (ahead.is_cold)
          segment + 1 < end ? find_keys(task, segment + 1, ahead)
                            : find_keys(next_task < 0 ? task : next_task, -1, ahead);
        with_constant<kQueryTile>(height, [&]<int Rows>(Constant<Rows>) {
          attend_segment<Rows>(kv, queries, scaled, segment, batch_.cap, ahead);
        });
      }
      if (share.is_whole)
        for (int64_t i = 0; i < height; ++i) merge_segments(queries[i], heads_.size, outs[i]);
    }
  }

  void merge(const Reader& reader) const {
    for (int64_t head = 0; head < heads_.queries; ++head)
      merge_segments(query_of(reader, head), heads_.size, out_of(reader, head));
  }

 private:
  Query query_of(const Reader& reader, int64_t head) const {
    const int64_t segments = divide_up(reader.context, kSegmentTokens);
    const int64_t place = reader.first_partial * heads_.queries + head * segments;
    return {rows_.qkv + reader.row * rows_.width + head * heads_.size, reader.first,
            reader.context, partials_ + place * partial_floats(heads_.size),
            rows_.sinks ? rows_.sinks[head] : -kInfinity};
  }

  float* out_of(const Reader& reader, int64_t head) const {
    return out_ + (reader.row * heads_.queries + head) * heads_.size;
  }

  // Without grouped queries, a task reads too little of each row for the hardware to fetch ahead.
  SHARDMESH_INLINE void fetch_rows(int64_t task) const {
    const Share& share = batch_.shares[task % batch_.share_count];
    const int64_t start = task / batch_.share_count * heads_.size;
    for (int64_t i = 0; i < share.count; ++i) {
      const int64_t row = batch_.readers[share.first_reader + i].row;
      fetch_floats(rows_.qkv + row * rows_.width + start, heads_.size);
      fetch_floats(out_ + row * heads_.queries * heads_.size + start, heads_.size);
    }
  }

  // `segment` is -1 for the task's first.
  void find_keys(int64_t task, int64_t segment, Lookahead<Value>& ahead) const {
    const Share& share = batch_.shares[task % batch_.share_count];
    const HeadCache kv(heads_, cache_, share.blocks, task / batch_.share_count);
    const int64_t first = (segment < 0 ? share.first_segment : segment) * kSegmentTokens;
    const int64_t last = smaller(batch_.readers[share.first_reader].context,
                                 share.end_segment * kSegmentTokens) - 1;
    for (int b = 0; b < kStreams; ++b)
      ahead.keys[b] = kv.keys(smaller(first + b * kBlockTokens, last) / kBlockTokens);
  }

  const Heads& heads_;
  const AttentionBatch& batch_;
  const AttentionRows rows_;
  Value* cache_;
  float *partials_, *out_;
};

void attend(ThreadPool& pool, const Heads& heads, const AttentionBatch& batch,
            const AttentionRows& rows, void* memory, float* partials, float* out) {
  const auto on = [&](auto* cache) {
    parallel(pool, batch.run_count, [&](int64_t run) {
      rotate_and_cache(heads, batch, batch.runs[run], rows, cache);
    });
    const Attention attention(heads, batch, rows, cache, partials, out);
    parallel(pool, attention.tasks(),
             [&](int64_t task, const Place& place) { attention.run(task, place.next); });
    parallel(pool, batch.split_count, [&](int64_t index) { attention.merge(batch.splits[index]); });
  };
  if (heads.cache_type == CacheType::fp8) on(static_cast<uint8_t*>(memory));
  if (heads.cache_type == CacheType::float16) on(static_cast<uint16_t*>(memory));
  if (heads.cache_type == CacheType::int16) on(static_cast<int16_t*>(memory));
}

}  // namespace
}  // namespace shardmesh
