// What the kernels take and offer. isa/ is compiled once per instruction set, host/ once.
#pragma once

#include "threads.h"
#include "weights.h"

namespace shardmesh {

constexpr int64_t kBlockTokens = 16;
constexpr int64_t kSegmentTokens = 256;  // attention takes a context in these parts

struct Norm {
  const float* weight;
  const float* bias;  // or null
  int64_t width;
  float epsilon;
  bool centered;
};

// An int16 cache needs heads whose size is a multiple of kMostLanes.
enum class CacheType { fp8, float16, int16 };

// A rank's heads. Query head h reads KV head (h + group_offset) / group_size.
struct Heads {
  int64_t queries;
  int64_t kvs;
  int64_t size;
  int64_t group_size;
  int64_t group_offset;
  CacheType cache_type = CacheType::float16;
  bool has_vnni = false;  // that of the kernel set
};

struct AttentionRows {
  float* qkv;
  int64_t width;       // rows that have only queries read what is cached already
  const float* sinks;  // a score for each head, or null
};

// A token's cached latent is the value of all heads, and with its part for rope also their key.
struct LatentHeads {
  int64_t queries, size, rope_size, value_bytes;
};

struct LatentRows {
  const float* queries;
  float *ropes, *latents;
  const int32_t* selection;  // null, or [row][chosen] positions. A short context has fewer.
  int64_t chosen;
};

struct Indexer {
  int64_t heads, size, chosen;
};

// A few consecutive tokens of one sequence.
struct TokenRun {
  int64_t first_row;
  int64_t first_position;
  int64_t count;
  const int32_t* blocks;
};

// A row of a step, which sees the tokens from `first` up to `context`.
struct Reader {
  int64_t row, first, context;
  int64_t first_partial;  // if its segments are in several shares: how many other rows have before
};

// Readers and the segments that they read together: the unit of work in attention.
struct Share {
  int64_t first_reader, count;
  int64_t first_segment, end_segment;
  const int32_t* blocks;
  bool is_whole;  // it has all of its readers' segments, and merges them itself
};

// The room for one query's result from one segment.
static constexpr int64_t partial_floats(int64_t head_size) { return (head_size + 31) / 16 * 16; }

struct AttentionBatch {
  int64_t rows;
  const TokenRun* runs;
  int64_t run_count;
  const Reader* readers;
  const Share* shares;
  int64_t share_count;
  const Reader* splits;  // the rows whose segments are in several shares
  int64_t split_count;
  const float* rotations;  // [row][cos, sin][pair]
  int64_t pairs;           // that rope turns
  float scale;
  float cap;  // scores become cap * tanh(score / cap), unless it is 0
};

// A recurrent layer's heads. Those of a group share a query and a key.
struct StateHeads {
  int64_t groups, group_size, key_size, value_size, conv_size;
  bool is_delta;  // the gated delta rule; otherwise Mamba2's
};

static constexpr int64_t conv_channels(const StateHeads& heads) {
  return heads.groups * (2 * heads.key_size + heads.group_size * heads.value_size);
}

// A layer's state has its heads' matrices, and from here on the convolution's last inputs.
static constexpr int64_t conv_state_start(const StateHeads& heads) {
  return heads.groups * heads.group_size * heads.key_size * round_up(heads.value_size, kMostLanes);
}

static constexpr int64_t state_floats(const StateHeads& heads) {
  return conv_state_start(heads) +
         round_up((heads.conv_size - 1) * conv_channels(heads), kMostLanes);
}

struct Recurrence {
  const float *conv, *conv_bias, *log_decay, *step_bias, *skip;  // conv_bias and skip may be null
};

struct StateSave {
  int64_t tokens, slot;  // after so many of a span's tokens, a copy of the state goes there
};

struct StateSpan {
  int64_t first_row, length, slot;
  bool is_first;  // it starts from zeros
  const StateSave* saves;
  int64_t save_count;
};

struct StateBatch {
  int64_t rows;
  const StateSpan* spans;
  int64_t span_count;
};

// One layer's state in each slot.
struct States {
  float* first;
  int64_t stride;
};

struct Sampling {
  float temperature;  // 0 is greedy
  int64_t top_k;      // 0 keeps all
  float top_p;
  float min_p;
  uint64_t noise_key;
};

struct KernelSet {
  const char* name;
  int64_t lanes;
  bool has_vnni;
  // A gated matrix has two sources, and any other one.
  void (*pack)(ThreadPool&, const Matrix&, const Source*);
  void (*matmul)(ThreadPool&, const Matrix&, const float* x, int64_t width, int64_t rows,
                 const LoraRow* loras, float* out);  // `loras` is null, or has gone through `shrink`
  // `order` has the rows with adapters. Those with the same adapter follow each other.
  void (*shrink)(ThreadPool&, const LoraRow* loras, const int32_t* order, int64_t count,
                 const float* x, int64_t inputs);
  // The matrix has each head's outputs in turn, padded to a multiple of kPanelPairOutputs.
  void (*matmul_per_head)(ThreadPool&, const Matrix&, int64_t heads, int64_t outputs,
                          const float* x, int64_t rows, const LoraRow* loras,  // [head][row]
                          float* out);
  // Ids outside the matrix give zeros: another rank holds their rows.
  void (*lookup)(ThreadPool&, const Matrix&, const int64_t* ids, int64_t rows, float* out);
  void (*route)(ThreadPool&, const Moe&, const float* x, int64_t width, int64_t rows,
                const LoraRow* loras, const Assignments&);
  // These two have a row of `loras` and `out` for each assignment to the rank's experts. The second
  // also takes one.
  void (*expert_neurons)(ThreadPool&, const Moe&, const Assignments&, const float* x, int64_t width,
                         const LoraRow* loras, float* out);
  void (*expert_results)(ThreadPool&, const Moe&, const Assignments&, const float* neurons,
                         int64_t width, const LoraRow* loras, float* out);
  // `results` has a row for each assignment from `first` up to `end`.
  void (*sum_results)(ThreadPool&, const Assignments&, int64_t first, int64_t end,
                      const float* results, int64_t width, int64_t rows, float* out);
  void (*add_norm)(ThreadPool&, const Norm&, const float* x, float* residual, int64_t rows,
                   float* out);
  // In place, on the first `heads` of each row. The norm has a weight for each head.
  void (*norm_heads)(ThreadPool&, const Norm&, int64_t heads, float* x, int64_t rows,
                     int64_t stride);
  // Rotates q and k in place. `cache` is one layer's [block][KV head][values, keys], and
  // `partials` has room for each head of each segment of the batch's splits.
  void (*attend)(ThreadPool&, const Heads&, const AttentionBatch&, const AttentionRows&,
                 void* cache, float* partials, float* out);
  // These two rotate in place too. Their caches are one layer's [block][token][dimension].
  void (*attend_latents)(ThreadPool&, const LatentHeads&, const AttentionBatch&, const LatentRows&,
                         void* cache, float* out);
  void (*select_tokens)(ThreadPool&, const Indexer&, const AttentionBatch&, float* queries,
                        float* keys, const float* weights, uint16_t* cache, int32_t* selection);
  // `rates` has each head's step, and for the delta rule then each head's beta.
  void (*recur)(ThreadPool&, const StateHeads&, const StateBatch&, const Recurrence&,
                const float* qkv, const float* rates, States, float* out);
  void (*sample)(ThreadPool&, const float* logits, const Sampling*, int64_t rows,
                 int64_t vocabulary, int64_t* tokens);
};

}  // namespace shardmesh
