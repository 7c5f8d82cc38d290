// The library's C interface. ../interface.py mirrors these structs, so change both together, and
// raise hfq_interface_version. The library trusts every size: Python has checked the tensors.
#pragma once

#include <cstdint>

enum Status : int32_t { kOk, kOutOfMemory, kBadArgument };
// kCompact and kE4m3 are types of scales alone: see compact.py and nvfp4.py in ../../formats.
enum Type : int32_t { kFloat32, kFloat16, kBfloat16, kE8m0, kInt8, kCompact, kE4m3 };
// Activation functions, numbered as in ../../gates.py. The number is also quant_gmm's act_type.
// kGeluFast is that table's "quick_gelu", and not the function that Transformers calls gelu_fast.
enum Gate : int32_t { kNoGate, kRelu, kGeluTanh, kGeluErf, kGeluFast, kSilu };

struct Layout {
  int64_t experts, rows, columns, words, groups, group_size;
  int32_t bits, exponent_bits, twos_complement, code_offset, int8_activations;
  Type scale_type;
  // A weight that is not packed has only a shape and a type, and its numbers lie at `codes`.
  int32_t is_unpacked;
  Type float_type;
};

struct Weight {
  const Layout* layout;
  const uint8_t *codes, *scales, *zeros, *column_scale;  // the last two may be null
};

// The two calls that are made for every token take one struct of 64-bit fields, which Python
// builds much faster than it converts a list of arguments.

// An assignment is one token sent to one expert, and gives one row of the result:
// out[a] = x[a / repeat] * weight[ids[a]]^T + bias[ids[a]]. Null `ids` means a single matrix.
struct Product {
  Weight weight;
  const void *x, *bias;
  const int64_t* ids;
  void* out;
  int64_t type, bias_type, assignments, repeat, threads;
};

// Both projections of gated experts, and each token's sum over its experts, weighted by `routing`.
struct ExpertsBlock {
  Weight up, down;
  const void *x, *routing;
  const int64_t* ids;
  void* out;
  int64_t type, routing_type, tokens, top_k, gate, threads;
};

// The arguments of quant_gmm, which ../../reference/grouped_matmul.py defines.
struct GroupedMatmul {
  const int8_t *x, *weight;
  const float *scale, *offset, *token_scale;  // the last two may be null
  const int32_t* bias;                        // may be null
  const int64_t* group_list;
  void* out;
  int64_t tokens, columns, rows, experts, expert_stride, column_stride, row_stride;
  int32_t cumulative;
  Type out_type;
  Gate gate;
};

// The arguments of fit_grids, which ../../reference/fit.py defines.
struct GridSearch {
  const float *x, *importance, *starts;  // `starts` holds pairs
  float *scales, *offsets;
  int64_t rows, groups, size;
  float lowest, highest, smallest_normal;
  int32_t mantissa_bits;  // negative for integers
  int32_t start_count, rounds, whole_zeros;
};

#define HFQ_EXPORT extern "C" __attribute__((visibility("default")))

HFQ_EXPORT int32_t hfq_interface_version();
// The size of a struct of this file or of block_api.h, or -1 for another name. Python checks its
// mirrors by this.
HFQ_EXPORT int64_t hfq_size_of(const char* name);
// Whether this build can use more than one thread.
HFQ_EXPORT int32_t hfq_has_openmp();
// 1 or 0 for a feature that ../builds.py names, and -1 for one that this library cannot detect.
// Ask the baseline build: another build may itself use instructions that the processor lacks.
HFQ_EXPORT int32_t hfq_processor_has(const char* feature);

// `arguments` points to a Product or to an ExpertsBlock, respectively. It need not be aligned.
HFQ_EXPORT Status hfq_project(const void* arguments);
HFQ_EXPORT Status hfq_experts_block(const void* arguments);

// Decodes the rows that `ids` name, or with null `ids` the first `count` rows of the stack.
HFQ_EXPORT Status hfq_decode(const Weight* weight, const int64_t* ids, int64_t count, void* out,
                             Type type, int32_t threads);

HFQ_EXPORT Status hfq_grouped_matmul(const GroupedMatmul* problem, int32_t threads);

HFQ_EXPORT Status hfq_fit_grids(const GridSearch* problem, int32_t threads);
