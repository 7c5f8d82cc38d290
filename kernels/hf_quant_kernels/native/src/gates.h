// Activation functions.
#pragma once

#include <cmath>

#include "api.h"
#include "simd.h"

namespace hfq {

// Returns e^x to within two float32 steps. An x outside [-87, 88] is clamped to that range.
HFQ_INLINE Floats exponential(Floats x) {
  x = clamp(x, -87.f, 88.f);
  const Floats n = round_small(x * 1.44269504f);
  const Floats r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * r + term;
  }
  return series * (Floats)((Words)(__builtin_convertvector(n, Ints) + 127) << 23);
}

HFQ_INLINE Floats times_sigmoid(Floats x, Floats argument) {
  return argument < -87.f ? x * 0.f : x / (1.f + exponential(-argument));
}

HFQ_INLINE Floats apply_gate(Gate gate, Floats x) {
  switch (gate) {
    case kRelu:
      return at_least(x, Floats{});
    case kGeluTanh:  // (1 + tanh u) / 2 is the sigmoid of 2u
      return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
    case kGeluErf:
      for (int i = 0; i < kLanes; ++i) x[i] *= 0.5f * std::erfc(x[i] * -0.70710678f);
      return x;
    case kGeluFast:
      return times_sigmoid(x, 1.702f * x);
    case kSilu:
      return times_sigmoid(x, x);
    default:
      return x;
  }
}

}  // namespace hfq
