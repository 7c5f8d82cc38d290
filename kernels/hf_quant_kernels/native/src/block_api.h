// The C interface of the fused operations. ../interface.py mirrors these structs, and
// ../../blocks.py says what each field means. Python has checked every size.
//
// Every field has 64 bits, so that no struct has padding. A part that a block lacks is all zeros.
#pragma once

#include "api.h"

// A contiguous float tensor.
struct Values {
  void* data;
  int64_t type;
};

// A tensor of [batch, heads, positions, size] whose last axis is contiguous. Strides count
// elements. A mask of type kInt8 holds booleans.
struct Strided {
  void* data;
  int64_t type, batch_stride, head_stride, position_stride;
};

struct Matrix {
  Weight weight;
  Values bias;
};

struct Norm {
  Values weight;
  int64_t size;
  double epsilon, offset;
};

struct Mlp {
  Matrix up[2], down;
  int64_t gate;  // kNoGate means the clamped gate, which has a slope and a limit
  double slope, limit;
};

struct Router {
  Matrix matrix;
  Values choice_bias;
  int64_t top_k, normalizes, uses_sigmoid, groups, top_groups;
  double scale;
};

struct Moe {
  Router router;
  Mlp experts, shared;
  Matrix shared_gate;
};

struct Heads {
  int64_t query_heads, key_heads, size, rotates;
  Norm query_norm, key_norm;
  double clip;  // infinite for none
};

struct Scoring {
  double scale, soft_cap;
  Values sinks;
};

struct Layer {
  Norm before_attention, after_attention, before_mlp, after_mlp;
  Matrix qkv[3], output;
  Heads heads;
  Scoring scoring;
  Mlp mlp;  // a layer has this or `moe`
  Moe moe;
  double residual_scale;
};

struct Positions {
  Strided cos, sin, mask;  // cos and sin have one head
  int64_t rotated_size, is_causal;
};

// Positions first .. end - 1 of a quantized cache's blocks. Strides count words.
struct CodedSpan {
  const uint32_t* blocks;
  int64_t batch_stride, head_stride, block_stride, bits, first, end;
};

// What one call's tokens attend to: any positions that are held as codes, and then `length` float
// keys and values. The call's own tokens are the last of those.
struct LayerCache {
  Strided keys, values;
  int64_t length;
  CodedSpan coded;
};

// The input and the result of a call, with a row for each of `batch * tokens` tokens.
struct Rows {
  Values x, out;
  int64_t batch, tokens, width;  // `width` is that of x
  int64_t model_type, threads;
};

// `rows` holds float32 for the norms, for hfq_rotary_append and for hfq_decoder_layers.
HFQ_EXPORT Status hfq_pre_norm(const Rows* rows, const Norm* norm);
// Adds x, after its norm and times `scale`, to what `out` holds.
HFQ_EXPORT Status hfq_post_norm(const Rows* rows, const Norm* norm, double scale);
HFQ_EXPORT Status hfq_projections(const Rows* rows, const Matrix* matrices, int64_t count);
HFQ_EXPORT Status hfq_gated_mlp(const Rows* rows, const Mlp* mlp);
HFQ_EXPORT Status hfq_moe_block(const Rows* rows, const Moe* moe);

// Changes x, the joined projections, in place, and writes the queries to `out`.
HFQ_EXPORT Status hfq_rotary_append(const Rows* rows, const Heads* heads,
                                    const Positions* positions, const LayerCache* cache);
// Here `query` takes the place of x, and `width` is the size of a value.
HFQ_EXPORT Status hfq_attention(const Rows* rows, const Strided* query, const Heads* heads,
                                const Scoring* scoring, const Positions* positions,
                                const LayerCache* cache);

// Changes x in place. The three arrays have one entry for each layer; the last two need not be
// aligned.
HFQ_EXPORT Status hfq_decoder_layers(const Rows* rows, const Layer* layers, const void* positions,
                                     const void* caches, int64_t count);
