// What the checks share: seeded numbers, packed weights with a scalar decoder, and the comparison.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "api.h"
#include "simd.h"

inline std::mt19937 chance(0);
inline int checks = 0;

inline int64_t pick(int64_t low, int64_t high) { return low + chance() % (high - low + 1); }

template <class T>
std::vector<T> numbers(int64_t count, int64_t low, int64_t high, double unit = 1) {
  std::vector<T> values(count);
  for (T& value : values) value = T(pick(low, high) * unit);
  return values;
}

template <class T>
const uint8_t* bytes(const std::vector<T>& values) {
  return values.empty() ? nullptr : reinterpret_cast<const uint8_t*>(values.data());
}

inline void expect(const char* what, Status status, const std::vector<float>& actual,
                   const std::vector<double>& exact, double bound) {
  double error = 0, size = 1e-30;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += std::pow(actual[i] - exact[i], 2), size += exact[i] * exact[i];
  }
  ++checks;
  if (status == kOk && std::sqrt(error / size) <= bound) return;
  std::printf("check %d, %s: status %d, error %g\n", checks, what, status, std::sqrt(error / size));
  std::exit(1);
}

inline double small_float(int code, int bits, int exponent_bits) {
  const int m = bits - 1 - exponent_bits, e = code >> m & ((1 << exponent_bits) - 1);
  const double fraction = (code & ((1 << m) - 1)) / double(1 << m) + (e > 0);
  return (code >> (bits - 1) ? -1 : 1) *
         std::ldexp(fraction, std::max(e, 1) + 1 - (1 << (exponent_bits - 1)));
}

struct Packed {
  Layout layout;
  std::vector<uint32_t> words;
  std::vector<uint16_t> half_scales, zeros, column_scale;
  std::vector<uint8_t> byte_scales, byte_zeros;

  Packed(Layout format, int64_t rows, int64_t columns, bool has_zeros, int64_t experts = 3)
      : layout(format) {
    Layout& l = layout;
    const int64_t unit = std::lcm<int64_t>(l.bits & (l.bits - 1) ? 64 : 32, l.group_size);
    const int64_t padded = (columns + unit - 1) / unit * unit;
    l.experts = experts, l.rows = rows, l.columns = columns, l.words = padded * l.bits / 32;
    if (l.group_size < 0) l.group_size = padded;
    l.groups = padded / l.group_size;
    words = numbers<uint32_t>(experts * rows * l.words, 0, UINT32_MAX);
    if (l.scale_type == kCompact)
      fill_compact_grid();
    else if (l.scale_type == kE4m3)
      fill_e4m3_scales();
    else if (l.scale_type == kE8m0)
      byte_scales = numbers<uint8_t>(experts * rows * l.groups, 118, 122);
    else
      half_scales = numbers<uint16_t>(experts * rows * l.groups, 0x1800, 0x2400);
    if (has_zeros && l.scale_type != kCompact)
      zeros = numbers<uint16_t>(experts * rows * l.groups, 0x3000, 0x4400);
    if (pick(0, 1)) column_scale = numbers<uint16_t>(experts * columns, 0x3800, 0x4000);
  }

  // Each tensor has its exact size, so that the sanitizer sees a read past its end.
  void fill_compact_grid() {
    const int64_t rows = layout.experts * layout.rows, row_bytes = layout.groups + 2;
    byte_scales = numbers<uint8_t>(rows * row_bytes, 32, 255);
    byte_zeros = numbers<uint8_t>(rows * layout.groups, 0, 255);
    for (int64_t row = 1; row <= rows; ++row) byte_scales[row * row_bytes - 1] = pick(0x37, 0x38);
  }

  void fill_e4m3_scales() {
    const int64_t rows = layout.experts * layout.rows, row_bytes = layout.groups + 4;
    byte_scales = numbers<uint8_t>(rows * row_bytes, 96, 126);
    for (int64_t row = 1; row <= rows; ++row) byte_scales[row * row_bytes - 1] = pick(0x37, 0x38);
  }

  Weight weight() const {
    return {&layout, bytes(words), byte_scales.empty() ? bytes(half_scales) : bytes(byte_scales),
            byte_zeros.empty() ? bytes(zeros) : bytes(byte_zeros), bytes(column_scale)};
  }

  float column(int64_t expert, int64_t k) const {
    return column_scale.empty() ? 1 : small_float(column_scale[expert * layout.columns + k], 16, 5);
  }

  // Without the column scale. `row` counts through the stack.
  double at(int64_t row, int64_t k) const {
    const Layout& l = layout;
    const int low = l.bits == 8 ? 8 : l.bits >= 4 ? 4 : 2, high = l.bits - low;
    const uint32_t* block = &words[row * l.words + k / 64 * 2 * l.bits];
    const int word = k % 64 / (32 / low), place = k % (32 / low) * low;
    int code = block[word] >> place & ((1 << low) - 1);
    if (high)
      code |= (block[2 * low + word / (low / high)] >> (place + word % (low / high) * high) &
               ((1 << high) - 1))
              << low;
    const int64_t g = row * l.groups + k / l.group_size;
    if (l.scale_type == kCompact) {
      const uint8_t* grid = &byte_scales[row * (l.groups + 2)];
      const double row_scale = small_float(grid[l.groups] | grid[l.groups + 1] << 8, 16, 8);
      return row_scale * grid[k / l.group_size] * (code - std::ldexp(byte_zeros[g], l.bits - 8));
    }
    const double value = l.exponent_bits     ? small_float(code, l.bits, l.exponent_bits)
                         : l.twos_complement ? int8_t(code)
                                             : code - l.code_offset;
    if (l.scale_type == kE4m3) {
      const uint8_t* grid = &byte_scales[row * (l.groups + 4)];
      float row_scale;
      std::memcpy(&row_scale, grid + l.groups, sizeof row_scale);
      return value * small_float(grid[k / l.group_size], 8, 4) * row_scale;
    }
    const double scale = byte_scales.empty() ? small_float(half_scales[g], 16, 5)
                                             : std::ldexp(1, byte_scales[g] - 127);
    return scale * (value - (zeros.empty() ? 0 : small_float(zeros[g], 16, 5)));
  }

  std::vector<double> times(const float* x, int64_t expert) const {
    std::vector<double> input(layout.columns), out(layout.rows);
    if (expert < 0 || expert >= layout.experts) return out;
    float step = 0;
    for (int64_t k = 0; k < layout.columns; ++k) {
      input[k] = x[k] * column(expert, k);
      step = std::max(step, std::abs(float(input[k])) / 127);
    }
    for (int64_t k = 0; k < layout.columns; ++k) {
      if (layout.int8_activations && step > 0)
        input[k] = std::nearbyint(float(input[k]) / step) * step;
      for (int64_t n = 0; n < layout.rows; ++n)
        out[n] += input[k] * at(expert * layout.rows + n, k);
    }
    return out;
  }
};

// Calls f(format, has_zeros) for every kind of packed weight, in each of these group sizes.
template <class F>
void for_formats(std::initializer_list<int> group_sizes, F f) {
  const int elements[][2] = {{2, 0}, {3, 0}, {4, 0}, {5, 0}, {6, 0},
                             {8, 0}, {4, 2}, {6, 2}, {6, 3}, {8, 4}};
  for (const auto& [bits, exponent_bits] : elements) {
    for (int group_size : group_sizes) {
      for (int variant = 0; variant < (exponent_bits ? 2 : 4); ++variant) {
        const bool symmetric_integer = !exponent_bits && variant % 2;
        Layout format{};
        format.group_size = group_size, format.bits = bits, format.exponent_bits = exponent_bits;
        format.twos_complement = symmetric_integer && bits == 8;
        format.code_offset = symmetric_integer && bits < 8 ? 1 << (bits - 1) : 0;
        format.int8_activations = variant / 2;
        format.scale_type = exponent_bits && variant ? kE8m0 : kFloat16;
#if defined(TWO_CODECS)
        if (!hfq::is_one_of_two_codecs(format)) continue;
#endif
        const bool has_zeros = !exponent_bits && !symmetric_integer;
        f(format, has_zeros);
        // Only the reading of scales differs, so a few group sizes stand for all.
        if (has_zeros && group_size > 0 && group_size < 128 && group_size != 64) {
          format.scale_type = kCompact;
          f(format, has_zeros);
        }
        // NVFP4's scales. Symmetric int4 takes them too, for the builds that lack FP4's codec.
        if (bits == 4 && variant == 1 && group_size == 16) {
          format.scale_type = kE4m3;
          f(format, has_zeros);
        }
      }
    }
  }
}

void check_products();
void check_blocks();
