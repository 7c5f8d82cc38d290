// Loads and stores of the tensor types, through float32.
#pragma once

#include <cfloat>

#include "api.h"
#include "simd.h"

namespace hfq {

constexpr int size_of(Type type) {
  return type == kFloat32 ? 4 : type == kFloat16 || type == kBfloat16 ? 2 : 1;
}

constexpr float largest_of(Type type) {
  return type == kFloat16 ? 65504.f : type == kBfloat16 ? 0x1.FEp127f : FLT_MAX;
}

// These use intrinsics because GCC's own conversion widens half a vector, or one lane, at a time.
HFQ_INLINE Words widen(Halves h) {
#if defined(HFQ_AVX512)
  return (Words)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(HFQ_AVX2)
  return (Words)_mm256_cvtepu16_epi32((__m128i)h);
#else
  return __builtin_convertvector(h, Words);
#endif
}

HFQ_INLINE Words widen(Bytes b) {
#if defined(HFQ_AVX512)
  return (Words)_mm512_cvtepu8_epi32((__m128i)b);
#elif defined(HFQ_AVX2)
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)b));
#else
  return __builtin_convertvector(b, Words);
#endif
}

HFQ_INLINE Floats from_float16(Halves h) {
#if defined(HFQ_AVX512)
  return (Floats)_mm512_cvtph_ps((__m256i)h);
#elif defined(HFQ_AVX2)
  return (Floats)_mm256_cvtph_ps((__m128i)h);
#elif defined(HFQ_NEON)
  return (Floats)vcvt_f32_f16((float16x4_t)h);
#else
  const Words bits = widen(h), size = bits & 0x7FFF;
  const Words normal = (size << 13) + (112 << 23);
  const Words subnormal = (Words)(to_floats(size) * 0x1p-24f);
  const Words result = size < 0x400 ? subnormal : size < 0x7C00 ? normal : normal | 0x7F800000;
  return (Floats)(result | (bits & 0x8000) << 16);
#endif
}

HFQ_INLINE Halves to_float16(Floats x) {
#if defined(HFQ_AVX512)
  return (Halves)_mm512_cvtps_ph((__m512)x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(HFQ_AVX2)
  return (Halves)_mm256_cvtps_ph((__m256)x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(HFQ_NEON)
  return (Halves)vcvt_f16_f32((float32x4_t)x);
#else
  const Floats size = magnitude(x);
  const Words bits = (Words)size;
  const Words normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  const Words subnormal = (Words)(size + 0.5f) - 0x3F000000;  // 0.5 has a last place of 2^-24
  const Words special = size == size ? Words{} + 0x7C00 : Words{} + 0x7E00;
  const Words result = size < 0x1p-14f ? subnormal : size < 65536.f ? normal : special;
  return __builtin_convertvector(result | ((Words)x >> 16 & 0x8000), Halves);
#endif
}

HFQ_INLINE Halves to_bfloat16(Floats x) {
  const Words bits = (Words)x;
  const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : Words{} + 0x7FC0, Halves);
}

// Rounds to the nearest integer in lowest .. 127. NaN gives 0.
HFQ_INLINE Ints to_int8(Floats x, float lowest) {
  return __builtin_convertvector(round_small(clamp(x == x ? x : Floats{}, lowest, 127)), Ints);
}

// Reads at most `count` elements from `index` on. The other lanes are zero (or, for E8M0, tiny).
HFQ_INLINE Floats read(const void* base, Type type, int64_t index, int64_t count) {
  const uint8_t* bytes = static_cast<const uint8_t*>(base);
  if (type == kFloat16) return from_float16(load_some<Halves>(bytes + 2 * index, count));
  if (type == kBfloat16) return (Floats)(widen(load_some<Halves>(bytes + 2 * index, count)) << 16);
  if (type == kFloat32) return load_some<Floats>(bytes + 4 * index, count);
  const Words e8m0 = widen(load_some<Bytes>(bytes + index, count));
  // Byte 0 is the subnormal 2^-127 and byte 255 is NaN. Both need the top mantissa bit.
  return (Floats)(((e8m0 + 1) & 254) == 0 ? e8m0 << 23 | 1 << 22 : e8m0 << 23);
}

HFQ_INLINE float read_one(const void* base, Type type, int64_t index) {
  if (type == kFloat32) return static_cast<const float*>(base)[index];
  const Halves bits = Halves{} + static_cast<const uint16_t*>(base)[index];
  return read(&bits, type, 0, kLanes)[0];
}

HFQ_INLINE void write(void* base, Type type, int64_t index, int64_t count, Floats x) {
  uint8_t* bytes = static_cast<uint8_t*>(base);
  if (type == kFloat32) return store_some(bytes + 4 * index, x, count);
  if (type == kFloat16) return store_some(bytes + 2 * index, to_float16(x), count);
  if (type == kBfloat16) return store_some(bytes + 2 * index, to_bfloat16(x), count);
  store_some(bytes + index, __builtin_convertvector(to_int8(x, -128), Bytes), count);
}

// The bits of the largest magnitude among `length` floats, which fill whole vectors.
inline int32_t largest_bits(const float* x, int64_t length) {
  Ints largest{};  // as integers, magnitudes keep their order and NaN is above them all
  for (int64_t k = 0; k < length; k += kLanes) {
    const Ints bits = (Ints)magnitude(load<Floats>(x + k));
    largest = bits > largest ? bits : largest;
  }
  return largest_lane(largest);
}

// Calls f with one of the three float types as a compile-time constant.
template <class F>
void with_float_type(Type type, F&& f) {
  if (type == kFloat16) return f(std::integral_constant<Type, kFloat16>{});
  if (type == kBfloat16) return f(std::integral_constant<Type, kBfloat16>{});
  f(std::integral_constant<Type, kFloat32>{});
}

}  // namespace hfq
