// Making a token's activations ready for a kernel: rounding them, and ordering them as the codes
// are decoded.
#pragma once

#include "rows.h"

namespace hfq {

// A bfloat16 model's activations may be multiplied as 16-bit integers. Each *segment* of a token is
// scaled by a power of two, so that its largest fills 15 bits, and is rounded. That adds several
// times less error to a result than rounding the same activations to bfloat16 does.
// docs/operators.md has the one exception, a huge activation that meets only tiny weights.
constexpr int kSegmentColumns = 256;

// Rounds `count` activations in place to multiples of a power of two, which it returns. No multiple
// exceeds 32,639, the most that two signed bytes can hold (see amx_int16_kernel.h). A NaN or an
// infinity gives a NaN scale, and so a NaN result.
inline float round_segment(float* x, int64_t count) {
  const int32_t largest = largest_bits(x, count);
  if (largest >= 0x7F7FFE00) {  // also the few floats that would round to infinity
    std::fill_n(x, count, 0.f);
    return __builtin_nanf("");
  }
  // The addition carries into the exponent where the largest would round to 32,640 or more.
  const int32_t exponent = std::max((largest + 0x10100) >> 23, 15);
  const int32_t scale_bits = (exponent - 14) << 23, inverse_bits = (254 << 23) - scale_bits;
  const float scale = load<float>(&scale_bits), inverse = load<float>(&inverse_bits);
  for (int64_t k = 0; k < count; k += kLanes)
    store(x + k, round_small(load<Floats>(x + k) * inverse) * scale);
  return scale;
}

// Rounds `length` activations in place to whole numbers of at most 127, and returns their scale.
// It must agree with quantize_rows in ../../formats/activations.py.
inline float quantize_row(float* x, int64_t length) {
  const int32_t bits = largest_bits(x, length);
  const float scale = bits >= 0x7F800000 ? __builtin_nanf("") : load<float>(&bits) / 127;
  for (int64_t k = 0; k < length; k += kLanes) {
    store(x + k, scale > 0 ? round_small(clamp(load<Floats>(x + k) / scale, -127, 127)) : Floats{});
  }
  return scale;
}

// Writes each scale span's sum of `values`, times `factor`, then zeros up to `spans.stride`.
inline void sum_spans(const ScaleSpans& spans, const float* values, float* sums, float factor = 1) {
  for (int64_t span = 0; span < spans.count; ++span) {
    Floats total{};
    for (int64_t k = 0; k < spans.size; k += kLanes)
      total += load<Floats>(values + span * spans.size + k);
    sums[span] = sum_lanes(total) * factor;
  }
  std::fill(sums + spans.count, sums + spans.stride, 0.f);
}

// Calls f with a codec's number of steps as a compile-time constant.
template <class F>
HFQ_INLINE void with_steps(int steps, F&& f) {
  if (steps == 4) return f(std::integral_constant<int, 4>{});
  if (steps == 8) return f(std::integral_constant<int, 8>{});
  f(std::integral_constant<int, 16>{});
}

// Puts a whole number of chunks, each of `steps` vectors, in step order (see codec.h).
void to_step_order(float* x, int64_t length, int steps);

// Packs a chunk that is in step order into `parts` vectors of whole numbers, PerWord to a word, as
// a dot of that width decodes the codes (see direct_loops.h). `factor` makes the numbers whole.
template <int PerWord>
HFQ_INLINE void pack_steps(const float* from, int parts, float factor, Words* to) {
  constexpr int kBits = 32 / PerWord;
  for (int part = 0; part < parts; ++part) {
    Words packed{};
    HFQ_UNROLLED(i, PerWord) {
      const Floats values = load<Floats>(from + (part + i * parts) * kLanes) * factor;
      packed |= ((Words) __builtin_convertvector(values, Ints) & ((1u << kBits) - 1)) << kBits * i;
    }
    to[part] = packed;
  }
}

}  // namespace hfq
