// Products of matrices on Intel's matrix unit, AMX. Each of its eight registers holds a
// *square* of 16 by 16 words. A word is two bfloat16 numbers, four bytes, or one sum.
//
// The operands lie as they do for the wide kernels (see wide.h): one in rows, and the other with a
// token in each lane. Builds for tests emulate the unit, so that any processor can check them.
#pragma once

#include "extensions.h"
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

// The calling thread's unit, which is set up for as long as this object lives. A thread has one
// such object at a time.
class Amx {
 public:
  // One step of `multiply_bytes` sums over `depth` words. `multiply` needs the default.
  explicit Amx(int depth = kSquare) : depth_(depth) { configure(); }
  ~Amx() { release(); }
  Amx(const Amx&) = delete;

  // Multiplies kAmxRows bfloat16 rows by one or two vectors of tokens. `words` is a multiple of
  // kSquare. `meanwhile()` is called once for each square of words, while the unit is busy.
  template <int Vectors, class F>
  HFQ_INLINE void multiply(const AmxProduct& p, int64_t words, bool adds, F&& meanwhile) {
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

  // Multiplies kSquare rows of bytes by lanes of signed bytes, and writes each row's integer sums.
  // Calls overlap if they alternate between the two Sets of registers.
  template <int Set, bool SignedRows>
  HFQ_INLINE void multiply_bytes(const uint32_t* rows, int64_t row_stride, const Words* lanes,
                                 int64_t words, Ints* sums) {
    clear<Set>();
    for (int64_t k = 0; k < words; k += depth_) {
      fill<4 + Set>(rows + k, row_stride * 4);
      fill<6 + Set>(lanes + k, sizeof(Words));
      add_byte_products<Set, 4 + Set, 6 + Set, SignedRows>();
    }
    spill<Set>(sums, sizeof(Ints));
  }

 private:
  // Registers 0 to 3 hold sums, 4 and 5 hold rows, and 6 and 7 hold lanes.
  int lines_in(int which) const { return which >= 6 ? depth_ : kSquare; }
  int words_in(int which) const { return which == 4 || which == 5 ? depth_ : kLanes; }

  const int depth_;

#if defined(HFQ_AVX512)
  struct alignas(64) Config {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t bytes[16] = {};
    uint8_t lines[16] = {};
  };

  // PyTorch shares our threads and remembers how it set their units up, so that is put back.
  Config earlier_;

  // These are written in assembly because GCC's intrinsics do not say that they touch memory.
  void configure() {
    Config config;
    for (int i = 0; i < 8; ++i) config.bytes[i] = 4 * words_in(i), config.lines[i] = lines_in(i);
    asm volatile("sttilecfg %0" : "=m"(earlier_));
    asm volatile("ldtilecfg %0" ::"m"(config));
  }

  void release() { asm volatile("ldtilecfg %0" ::"m"(earlier_)); }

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

  template <int Sums, int Rows, int Lanes, bool SignedRows>
  HFQ_INLINE void add_byte_products() {
    if constexpr (SignedRows)
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Rows), "i"(Lanes));
    else
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Rows), "i"(Lanes));
  }
#else
  static inline thread_local bool is_in_use_ = false;

  static void configure() {
    if (std::exchange(is_in_use_, true)) __builtin_trap();
  }

  static void release() { is_in_use_ = false; }

  template <int To>
  void clear() {
    std::fill_n(squares_[To], kSquare, Words{});
  }

  template <int To>
  void fill(const void* from, int64_t stride) {
    for (int i = 0; i < lines_in(To); ++i)
      squares_[To][i] = load_some<Words>(static_cast<const char*>(from) + i * stride, words_in(To));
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

  template <int Sums, int Rows, int Lanes, bool SignedRows>
  void add_byte_products() {
    for (int i = 0; i < kSquare; ++i) {
      for (int k = 0; k < depth_; ++k) {
        for (int shift = 0; shift < 32; shift += 8) {
          const uint8_t code = squares_[Rows][i][k] >> shift;
          const Ints lanes = (Ints)(squares_[Lanes][k] << (24 - shift)) >> 24;
          squares_[Sums][i] += (Words)(lanes * int32_t(SignedRows ? int8_t(code) : code));
        }
      }
    }
  }

  Words squares_[8][kSquare];
#endif
};

}  // namespace hfq
