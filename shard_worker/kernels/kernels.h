// What the kernels take and offer. isa/ is compiled once per instruction set, host/ once.
#pragma once

#include <cstdint>

namespace shardmesh {

constexpr int64_t kBlockTokens = 16;
constexpr int64_t kEightBitGroup = 32;  // a row's inputs that share a scale

enum class WeightType { bfloat16, float16, float32, four_bit, eight_bit };
enum class Activation { none, silu, gelu_tanh, relu };

// Weights packed into panels of two vectors' width. A panel holds all inputs, one after another.
// In a gated matrix a panel's first vector is the gate and its second the value that it scales.
struct Matrix {
  void* panels;
  float* bias;  // in panel order; zeros where the layer has none
  int64_t panel_count;
  int64_t panel_bytes;
  int64_t outputs;
  int64_t inputs;
  WeightType type;
  bool gated;
  Activation activation;
  int64_t group;  // with 4 bits: the inputs that share a scale and a zero
};

// Weights before packing, as [output][input].
struct Source {
  const void* weights;  // with 4 bits, two to a byte, the low half first
  WeightType type;      // the matrix's, unless that is to have 8 bits
  const float* bias;    // or null
  const uint16_t *scales, *zeros;  // with 4 bits: float16, as [output][group]
};

struct Norm {
  const float* weight;
  const float* bias;  // or null
  int64_t width;
  float epsilon;
  bool centered;
};

// A rank's heads. Query head h reads KV head (h + group_offset) / group_size.
struct Heads {
  int64_t queries;
  int64_t kvs;
  int64_t size;
  int64_t group_size;
  int64_t group_offset;
};

// A few consecutive tokens of one sequence: the unit of work in attention.
struct TokenRun {
  int64_t first_row;
  int64_t first_position;
  int64_t count;
  const int32_t* blocks;
};

struct AttentionBatch {
  const TokenRun* runs;
  int64_t run_count;
  const float* rotations;  // [row][cos, sin][pair]
  int64_t pairs;           // that rope turns
  float scale;
  int64_t window;  // the tokens that one sees, or 0 for all
  float cap;       // scores become cap * tanh(score / cap), unless it is 0
};

struct Sampling {
  float temperature;  // 0 is greedy
  int64_t top_k;      // 0 keeps all
  float top_p;
  float min_p;
  uint64_t noise_key;
};

class ThreadPool;

struct KernelSet {
  const char* name;
  int64_t lanes;
  // A gated matrix has two sources, and any other one.
  void (*pack)(ThreadPool&, const Matrix&, const Source*);
  void (*product)(ThreadPool&, const Matrix&, const float* x, int64_t rows, float* out);
  // Ids outside the matrix give zeros: another rank holds their rows.
  void (*lookup)(const Matrix&, const int64_t* ids, int64_t rows, float* out);
  void (*add_norm)(ThreadPool&, const Norm&, const float* x, float* residual, int64_t rows,
                   float* out);
  // In place, on the first `heads` of each row. The norm has a weight for each head.
  void (*norm_heads)(ThreadPool&, const Norm&, int64_t heads, float* x, int64_t rows,
                     int64_t stride);
  // Rotates q and k in place. `cache` is one layer's [block][KV head][values, keys].
  void (*attend)(ThreadPool&, const Heads&, const AttentionBatch&, float* qkv, uint16_t* cache,
                 float* out);
  void (*sample)(ThreadPool&, const float* logits, const Sampling*, int64_t rows,
                 int64_t vocabulary, int64_t* tokens);
};

// Runs task(context, index) for each index below `count`, and returns when all are done.
// A thread takes consecutive indices where it can, so a task may fetch for the next one.
using Task = void (*)(const void* context, int64_t index);
void run_tasks(ThreadPool&, int64_t count, Task task, const void* context);

// The calling thread's working memory, valid until it asks again.
float* thread_scratch(int64_t floats);

}  // namespace shardmesh
