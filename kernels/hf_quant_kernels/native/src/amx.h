// Products of bfloat16 matrices on Intel's matrix unit, AMX. Each of its eight registers holds a
// *square* of 16 by 16 words. A word is two bfloat16 numbers of an operand, or one float32 sum.
//
// The operands lie as they do for the wide kernels (see wide.h): one in rows, and the other with a
// token in each lane. Builds for tests emulate the unit, so that any processor can check them.
#pragma once

#include "operands.h"

namespace hfq {

constexpr int kSquare = 16, kAmxRows = 2 * kSquare;

// sums[r * sum_stride + v] gets the products of rows[r * row_stride + k] with
// lanes[v * vector_stride + k * word_stride], over the words k.
struct AmxProduct {
  const uint32_t* rows;
  int64_t row_stride;
  const Words* lanes;
  int64_t vector_stride, word_stride;
  Floats* sums;
  int64_t sum_stride;
};

// The calling thread's unit, which is set up for as long as this object lives.
class Amx {
 public:
  Amx() { configure(); }
  ~Amx() { release(); }
  Amx(const Amx&) = delete;

  // Multiplies kAmxRows rows by one or two vectors of tokens. `words` is a multiple of kSquare.
  // `meanwhile()` is called once for each square of words, while the unit is busy.
  template <int Vectors, class F>
  HFQ_INLINE void multiply(const AmxProduct& p, int64_t words, bool adds, F&& meanwhile) {
    // Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the tokens.
    const auto sums_of = [&](int i)
                             HFQ_LAMBDA { return p.sums + i % 2 * kSquare * p.sum_stride + i / 2; };
    const int64_t sum_bytes = p.sum_stride * sizeof(Floats), row_bytes = p.row_stride * 4,
                  lane_bytes = p.word_stride * sizeof(Words);
    unroll<2 * Vectors>(
        [&](auto i) HFQ_LAMBDA { adds ? fill<i.value>(sums_of(i), sum_bytes) : clear<i.value>(); });
    for (int64_t k = 0; k < words; k += kSquare) {
      const Words* lanes = p.lanes + k * p.word_stride;
      fill<4>(p.rows + k, row_bytes);
      fill_once<6>(lanes, lane_bytes);
      add_products<0, 4, 6>();
      fill<5>(p.rows + kSquare * p.row_stride + k, row_bytes);
      add_products<1, 5, 6>();
      if constexpr (Vectors == 2) {
        fill_once<7>(lanes + p.vector_stride, lane_bytes);
        add_products<2, 4, 7>();
        add_products<3, 5, 7>();
      }
      meanwhile();
    }
    unroll<2 * Vectors>([&](auto i) HFQ_LAMBDA { spill<i.value>(sums_of(i), sum_bytes); });
  }

 private:
#if defined(HFQ_AVX512)
  // These are written in assembly because GCC's intrinsics do not say that they touch memory.
  static void configure() {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } const config;
    asm volatile("ldtilecfg %0" ::"m"(config));
  }

  static void release() { asm volatile("tilerelease"); }

  template <int To>
  HFQ_INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" ::"i"(To));
  }

  template <int To>
  HFQ_INLINE void fill(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(To) : "memory");
  }

  // Like `fill`, for memory that should not push other data out of the first-level cache.
  template <int To>
  HFQ_INLINE void fill_once(const void* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(To) : "memory");
  }

  template <int From>
  HFQ_INLINE void spill(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "i"(From) : "memory");
  }

  template <int Sums, int Rows, int Lanes>
  HFQ_INLINE void add_products() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Rows), "i"(Lanes));
  }
#else
  static void configure() {}
  static void release() {}

  template <int To>
  void clear() {
    std::fill_n(squares_[To], kSquare, Words{});
  }

  template <int To>
  void fill(const void* from, int64_t stride) {
    for (int i = 0; i < kSquare; ++i)
      squares_[To][i] = load<Words>(static_cast<const char*>(from) + i * stride);
  }

  template <int To>
  void fill_once(const void* from, int64_t stride) {
    fill<To>(from, stride);
  }

  template <int From>
  void spill(void* to, int64_t stride) {
    for (int i = 0; i < kSquare; ++i) store(static_cast<char*>(to) + i * stride, squares_[From][i]);
  }

  template <int Sums, int Rows, int Lanes>
  void add_products() {
    for (int i = 0; i < kSquare; ++i) {
      Floats sum = (Floats)squares_[Sums][i];
      for (int k = 0; k < kLanes; ++k)
        sum = Bfloat16Operands::add(sum, Words{} + squares_[Rows][i][k], squares_[Lanes][k]);
      squares_[Sums][i] = (Words)sum;
    }
  }

  Words squares_[8][kSquare];
#endif
};

}  // namespace hfq
