// Vectors of the build's width, in compiler vector types. Intrinsics appear only where the
// compiler has no good equivalent. HFQ_LANES forces a width, to test one that the machine lacks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(HFQ_LANES)
#elif defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define HFQ_AVX512 1
#define HFQ_LANES 16
#include <immintrin.h>
#elif defined(__AVX2__)
#define HFQ_AVX2 1
#define HFQ_LANES 8
#include <immintrin.h>
#elif defined(__aarch64__)
#define HFQ_NEON 1
#define HFQ_LANES 4
#include <arm_neon.h>
#else
#define HFQ_LANES 4
#endif

#define HFQ_INLINE inline __attribute__((always_inline))
#define HFQ_LAMBDA __attribute__((always_inline))
// A loop from 0 to a constant, unrolled so that its small arrays stay in registers. It compiles
// faster than `unroll` does, which is needed only where the counter is a template's argument.
#define HFQ_UNROLLED(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < (count); ++i)

namespace hfq {

constexpr int kLanes = HFQ_LANES;
#if defined(HFQ_NEON) || HFQ_LANES == 16
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr bool kHasWideKernels = kLanes == 16;  // see wide.h
// See PairDot in integer_dots.h. With four lanes, multiplying pairs of 16-bit numbers gains little.
constexpr bool kHasPairDots = kLanes > 4;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));  // one 16-bit float a lane
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class F, int... I>
HFQ_INLINE void unroll(F&& f, std::integer_sequence<int, I...>) {
  (f(std::integral_constant<int, I>{}), ...);
}

// Calls f(0) ... f(N - 1) with compile-time constants, so that small arrays stay in registers.
template <int N, class F>
HFQ_INLINE void unroll(F&& f) {
  unroll(f, std::make_integer_sequence<int, N>{});
}

// Memory-mapped tensors may lie at any address, so no access assumes alignment.
template <class V>
HFQ_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
HFQ_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// Fetches into a level of the cache: by default the second, because the first is needed for the
// activations. The address may lie past the end of the tensor: a prefetch never faults.
template <int Level = 2>
HFQ_INLINE void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset), 0, 4 - Level);
}

// The same for a line that will be written, which another core must first give up. x86 has an
// instruction for that, which compilers use only under a flag that no build otherwise needs.
HFQ_INLINE void prefetch_for_writing(const void* base, int64_t offset) {
#if defined(HFQ_AVX2) || defined(HFQ_AVX512)
  asm volatile("prefetchw (%0)" : : "r"(uintptr_t(base) + offset));
#else
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset), 1, 2);
#endif
}

// These two serve the end of a row. They are not inlined, as that would slow the build a good deal.
template <class V>
__attribute__((noinline)) V load_part(const void* from, int64_t count) {
  V v{};
  std::memcpy(&v, from, count * sizeof v[0]);
  return v;
}

template <class V>
__attribute__((noinline)) void store_part(void* to, V v, int64_t count) {
  std::memcpy(to, &v, count * sizeof v[0]);
}

// Loads the first `count` lanes. The rest are zero.
template <class V>
HFQ_INLINE V load_some(const void* from, int64_t count) {
  return __builtin_expect(count >= kLanes, 1) ? load<V>(from) : load_part<V>(from, count);
}

template <class V>
HFQ_INLINE void store_some(void* to, V v, int64_t count) {
  __builtin_expect(count >= kLanes, 1) ? store(to, v) : store_part(to, v, count);
}

// Keeps the compiler from loading `v` again for each of its uses, which starves a tight loop.
template <class V>
HFQ_INLINE V in_register(V v) {
#if defined(HFQ_AVX2) || defined(HFQ_AVX512)
  asm("" : "+v"(v));
#endif
  return v;
}

// Like in_register, and the compiler must also compute such values in the order of the source.
template <class V>
HFQ_INLINE V in_order(V v) {
#if defined(HFQ_AVX2) || defined(HFQ_AVX512)
  asm volatile("" : "+v"(v));
#endif
  return v;
}

// Makes the compiler load through this pointer again at each use, which frees scarce registers.
template <class T>
HFQ_INLINE const T* reloaded(const T* pointer) {
  if constexpr (kRegisters < 32) asm volatile("" : "+r"(pointer));
  return pointer;
}

HFQ_INLINE Floats splat(float x) { return x - Floats{}; }

template <class V>
HFQ_INLINE Floats to_floats(V v) {
  return __builtin_convertvector((Ints)v, Floats);
}

// at_least and at_most both return NaN where `x` is NaN.
HFQ_INLINE Floats at_least(Floats x, Floats low) { return low > x ? low : x; }
HFQ_INLINE Floats at_most(Floats x, Floats high) { return high < x ? high : x; }
HFQ_INLINE Floats clamp(Floats x, float low, float high) {
  return at_most(at_least(x, splat(low)), splat(high));
}
HFQ_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }

// Rounds to the nearest integer, ties to even, for |x| < 2^22.
HFQ_INLINE Floats round_small(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

template <class Pick, class V, int... I>
HFQ_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, Pick::lane(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::lane(I)...});
#endif
}

// Lane i of the result is lane Pick::lane(i) of `a` followed by `b`.
template <class Pick, class V>
HFQ_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

template <int First>
struct EveryOther {
  static constexpr int lane(int i) { return First + 2 * i; }
};

template <int First>
struct Alternate {
  static constexpr int lane(int i) { return First + i / 2 + i % 2 * kLanes; }
};

template <int Distance>
struct Swap {
  static constexpr int lane(int i) { return i ^ Distance; }
};

HFQ_INLINE Ints lane_numbers() {
  Ints numbers{};
  unroll<kLanes>([&](auto i) HFQ_LAMBDA { numbers[i.value] = i; });
  return numbers;
}

// Lane i of the result is x[index[i]].
HFQ_INLINE Floats permute(Floats x, Ints index) {
#if defined(__clang__)
  Floats result;
  for (int i = 0; i < kLanes; ++i) result[i] = x[index[i]];
  return result;
#else
  return __builtin_shuffle(x, index);
#endif
}

// Afterwards, lane l of v[j] holds what was element l * N + j of the N vectors read in a row.
template <int N>
HFQ_INLINE void deinterleave(Floats (&v)[N]) {
  HFQ_UNROLLED(round, __builtin_ctz(N)) {
    Floats next[N];
    HFQ_UNROLLED(i, N / 2) {
      next[i] = shuffle<EveryOther<0>>(v[2 * i], v[2 * i + 1]);
      next[i + N / 2] = shuffle<EveryOther<1>>(v[2 * i], v[2 * i + 1]);
    }
    HFQ_UNROLLED(i, N) v[i] = next[i];
  }
}

// The inverse of `deinterleave`.
template <class V, int N>
HFQ_INLINE void interleave(V (&v)[N]) {
  HFQ_UNROLLED(round, __builtin_ctz(N)) {
    V next[N];
    HFQ_UNROLLED(i, N / 2) {
      next[2 * i] = shuffle<Alternate<0>>(v[i], v[i + N / 2]);
      next[2 * i + 1] = shuffle<Alternate<kLanes / 2>>(v[i], v[i + N / 2]);
    }
    HFQ_UNROLLED(i, N) v[i] = next[i];
  }
}

// Transposes kLanes by kLanes words. Strides count words.
inline void transpose_words(const void* from, int64_t from_stride, void* to, int64_t to_stride) {
  Words square[kLanes];
  HFQ_UNROLLED(i, kLanes)
    square[i] = load<Words>(static_cast<const uint32_t*>(from) + i * from_stride);
  interleave(square);
  HFQ_UNROLLED(i, kLanes) store(static_cast<uint32_t*>(to) + i * to_stride, square[i]);
}

template <class V>
HFQ_INLINE auto sum_lanes(V v) {
  unroll<__builtin_ctz(kLanes)>(
      [&](auto i) HFQ_LAMBDA { v += shuffle<Swap<(kLanes / 2 >> i.value)>>(v, v); });
  return v[0];
}

template <class V>
HFQ_INLINE auto largest_lane(V v) {
  unroll<__builtin_ctz(kLanes)>([&](auto i) HFQ_LAMBDA {
    const V other = shuffle<Swap<(kLanes / 2 >> i.value)>>(v, v);
    v = other > v ? other : v;
  });
  return v[0];
}

// Lanes 0 to 3 of the result are the sums of a, b, c and d: cheaper than four `sum_lanes`.
template <class V>
HFQ_INLINE V sum_lanes(V a, V b, V c, V d) {
  struct Even {  // within each 128 bits, where shuffles are cheap
    static constexpr int lane(int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * kLanes; }
  };
  struct Odd {
    static constexpr int lane(int i) { return Even::lane(i) + 1; }
  };
  auto pairs = [](V x, V y) HFQ_LAMBDA { return shuffle<Even>(x, y) + shuffle<Odd>(x, y); };
  V v = pairs(pairs(a, b), pairs(c, d));
  unroll<__builtin_ctz(kLanes / 4)>([&](auto i)
                                        HFQ_LAMBDA { v += shuffle<Swap<(4 << i.value)>>(v, v); });
  return v;
}

}  // namespace hfq
