// Runs every native kernel on ragged shapes, in allocations of exactly the stated size, and
// compares it with scalar code. It needs no Python, so it runs under sanitizers and emulators.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "api.h"
#include "simd.h"

namespace {

std::mt19937 chance(0);
int checks = 0;

int64_t pick(int64_t low, int64_t high) { return low + chance() % (high - low + 1); }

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

void expect(const char* what, Status status, const std::vector<float>& actual,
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

double small_float(int code, int bits, int exponent_bits) {
  const int m = bits - 1 - exponent_bits, e = code >> m & ((1 << exponent_bits) - 1);
  const double fraction = (code & ((1 << m) - 1)) / double(1 << m) + (e > 0);
  return (code >> (bits - 1) ? -1 : 1) *
         std::ldexp(fraction, std::max(e, 1) + 1 - (1 << (exponent_bits - 1)));
}

struct Packed {
  Layout layout;
  std::vector<uint32_t> words;
  std::vector<uint16_t> half_scales, zeros, column_scale;
  std::vector<uint8_t> byte_scales;

  Packed(Layout format, int64_t rows, int64_t columns, bool has_zeros) : layout(format) {
    Layout& l = layout;
    const int64_t unit = std::lcm<int64_t>(l.bits & (l.bits - 1) ? 64 : 32, l.group_size);
    const int64_t padded = (columns + unit - 1) / unit * unit;
    l.experts = 3, l.rows = rows, l.columns = columns, l.words = padded * l.bits / 32;
    if (l.group_size < 0) l.group_size = padded;
    l.groups = padded / l.group_size;
    words = numbers<uint32_t>(3 * rows * l.words, 0, UINT32_MAX);
    if (l.scale_type == kE8m0)
      byte_scales = numbers<uint8_t>(3 * rows * l.groups, 118, 122);
    else
      half_scales = numbers<uint16_t>(3 * rows * l.groups, 0x1800, 0x2400);
    if (has_zeros) zeros = numbers<uint16_t>(3 * rows * l.groups, 0x3000, 0x4400);
    if (pick(0, 1)) column_scale = numbers<uint16_t>(3 * columns, 0x3800, 0x4000);
  }

  Weight weight() const {
    return {&layout, bytes(words), byte_scales.empty() ? bytes(half_scales) : bytes(byte_scales),
            bytes(zeros), bytes(column_scale)};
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
    const double value = l.exponent_bits     ? small_float(code, l.bits, l.exponent_bits)
                         : l.twos_complement ? int8_t(code)
                                             : code - l.code_offset;
    const double scale = byte_scales.empty() ? small_float(half_scales[g], 16, 5)
                                             : std::ldexp(1, byte_scales[g] - 127);
    return scale * (value - (zeros.empty() ? 0 : small_float(zeros[g], 16, 5)));
  }

  std::vector<double> times(const float* x, int64_t expert) const {
    std::vector<double> input(layout.columns), out(layout.rows);
    if (expert < 0 || expert > 2) return out;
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

void check_packed(const Layout& format, bool has_zeros) {
  const int64_t half = pick(3, 28), columns = pick(0, 15) ? pick(1, 200) : pick(1030, 1100);
  const int64_t tokens = columns < 60 && !pick(0, 3) ? 170 : pick(1, 9), threads = pick(1, 2);
  const Packed up(format, 2 * half, columns, has_zeros), down(format, pick(5, 9), half, has_zeros);
  const Weight w = up.weight(), w_down = down.weight();
  const auto x = numbers<float>(tokens * columns, -1000, 1000, 1e-3),
             routing = numbers<float>(2 * tokens, 1, 9, 0.1);
  const auto ids = numbers<int64_t>(2 * tokens, -1, 3);

  std::vector<double> exact, block(tokens * down.layout.rows);
  for (int64_t s = 0; s < 2 * tokens; ++s) {
    const auto row = up.times(&x[s / 2 * columns], ids[s]);
    exact.insert(exact.end(), row.begin(), row.end());
    std::vector<float> hidden(half);
    for (int64_t i = 0; i < half; ++i) hidden[i] = row[i] / (1 + std::exp(-row[i])) * row[half + i];
    const auto result = down.times(hidden.data(), ids[s]);
    for (size_t n = 0; n < result.size(); ++n)
      block[s / 2 * result.size() + n] += routing[s] * result[n];
  }
  std::vector<float> out(exact.size());
  const Product product{w,        x.data(), nullptr,    ids.data(), out.data(),
                        kFloat32, kFloat32, 2 * tokens, 2,          threads};
  expect("project", hfq_project(&product), out, exact, 2e-5);
  // With int8 activations, a hidden value at a rounding boundary may take the next code.
  std::vector<float> summed(block.size());
  const ExpertsBlock whole{
      w,        w_down, x.data(), routing.data(), ids.data(), summed.data(), kFloat32,
      kFloat32, tokens, 2,        kSilu,          threads};
  expect("block", hfq_experts_block(&whole), summed, block, format.int8_activations ? 1e-2 : 1e-4);

  exact.clear();
  for (int64_t row = 0; row < 6 * half; ++row) {
    for (int64_t k = 0; k < columns; ++k)
      exact.push_back(up.at(row, k) * up.column(row / (2 * half), k));
  }
  for (Type type : {kFloat16, kBfloat16}) {
    std::vector<uint16_t> narrow(exact.size());
    const Status status = hfq_decode(&w, nullptr, 6 * half, narrow.data(), type, threads);
    std::vector<float> wide;
    for (uint16_t each : narrow) wide.push_back(small_float(each, 16, type == kFloat16 ? 5 : 8));
    expect("decode", status, wide, exact, type == kFloat16 ? 0x1p-11 : 0x1p-8);
  }
}

// The kernels of wide.h: tokens that fill several batches, and rows that span several panels.
void check_many_tokens(const Layout& format, bool has_zeros, Type type) {
  const bool long_rows = !pick(0, 2);
  const int64_t rows = long_rows ? pick(1, 12) : pick(1, 110), tokens = pick(130, 230),
                columns = long_rows ? pick(2050, 2300) : pick(1, 200), expert = pick(0, 2);
  const Packed packed(format, rows, columns, has_zeros);
  const auto x = numbers<float>(tokens * columns, -128, 128, 1. / 64);  // bfloat16 holds these
  std::vector<uint16_t> narrow_x(x.size()), narrow_out(tokens * rows);
  for (size_t i = 0; i < x.size(); ++i) narrow_x[i] = hfq::load<uint32_t>(&x[i]) >> 16;
  std::vector<float> out(tokens * rows);
  const std::vector<int64_t> ids(tokens, expert);
  Product product{packed.weight(), x.data(), nullptr, ids.data(), out.data(), type, type,
                  tokens,          1,        2};
  if (type == kBfloat16) product.x = narrow_x.data(), product.out = narrow_out.data();
  const Status status = hfq_project(&product);

  std::vector<float> actual;
  std::vector<double> exact;
  for (int64_t token = tokens - 1; token >= 0; token -= 13) {
    const auto row = packed.times(&x[token * columns], expert);
    exact.insert(exact.end(), row.begin(), row.end());
    for (int64_t i = token * rows; i < (token + 1) * rows; ++i)
      actual.push_back(type == kBfloat16 ? small_float(narrow_out[i], 16, 8) : out[i]);
  }
  expect("many tokens", status, actual, exact, type == kBfloat16 ? 0x1p-7 : 2e-5);
}

// A W8A8 row whose sum of products exceeds int32.
void check_long_row(int64_t tokens) {
  Layout format{};
  format.group_size = -1, format.bits = 8, format.scale_type = kFloat16;
  format.twos_complement = format.int8_activations = true;
  const int64_t columns = 140000;
  Packed packed(format, 1, columns, false);
  packed.words.assign(packed.words.size(), 0x7F7F7F7F);
  packed.column_scale.clear();
  const std::vector<float> x(tokens * columns, 1);
  std::vector<float> out(tokens);
  const Product product{packed.weight(), x.data(), nullptr, nullptr, out.data(),
                        kFloat32,        kFloat32, tokens,  1,       1};
  const Status status = hfq_project(&product);
  // Thousands of equal terms are added in float32, and their rounding errors do not cancel.
  expect("long row", status, out, std::vector<double>(tokens, packed.times(x.data(), 0)[0]), 1e-3);
}

void check_grouped_matmul(int64_t most_tokens, int64_t most_columns) {
  const int64_t m = pick(1, most_tokens), k = pick(1, most_columns), n = pick(1, 70),
                transposed = pick(0, 1);
  const auto x = numbers<int8_t>(m * k, -128, 127), w = numbers<int8_t>(3 * k * n, -128, 127);
  const auto bias = numbers<int32_t>(3 * n, -99, 99);
  const auto list = numbers<int64_t>(3, -3, m + 3);  // may be negative, decrease or overrun
  const std::vector<float> scale(3 * n, 1);
  std::vector<float> out(m * n);
  const GroupedMatmul p{x.data(),
                        w.data(),
                        scale.data(),
                        nullptr,
                        nullptr,
                        bias.data(),
                        list.data(),
                        out.data(),
                        m,
                        k,
                        n,
                        3,
                        k * n,
                        transposed ? 1 : n,
                        transposed ? k : 1,
                        int32_t(pick(0, 1)),
                        kFloat32,
                        kNoGate};
  std::vector<double> exact(m * n);
  for (int64_t e = 0, row = 0; e < 3; ++e) {
    for (const int64_t end = p.cumulative ? list[e] : row + list[e]; row < std::min(end, m);
         ++row) {
      for (int64_t j = 0; j < n; ++j) {
        exact[row * n + j] = bias[e * n + j];
        for (int64_t i = 0; i < k; ++i)
          exact[row * n + j] +=
              x[row * k + i] * w[e * k * n + i * p.column_stride + j * p.row_stride];
      }
    }
  }
  expect("grouped matmul", hfq_grouped_matmul(&p, 2), out, exact, 0);
}

// Values that lie on a grid must get that grid back.
void check_fit() {
  const int64_t rows = pick(1, 20), per_row = pick(1, 3), count = rows * per_row,
                size = pick(2, 70);
  auto groups = numbers<float>(count * size, -4, 11, 0.5);
  for (int64_t g = 0; g < count; ++g) groups[g * size] = -2, groups[g * size + 1] = 5.5;
  std::vector<float> scales(count), offsets(count);
  const float starts[] = {1, 1};
  const auto importance = numbers<float>(per_row * size, 1, 4, 1);
  const GridSearch problem{groups.data(),
                           importance.data(),
                           starts,
                           scales.data(),
                           offsets.data(),
                           rows,
                           per_row,
                           size,
                           0,
                           15,
                           0,
                           -1,
                           1,
                           2,
                           int32_t(pick(0, 1))};
  const Status status = hfq_fit_grids(&problem, 2);
  expect("fitted scales", status, scales, std::vector<double>(count, 0.5), 1e-5);
  expect("fitted offsets", status, offsets, std::vector<double>(count, -2), 1e-5);
}

}  // namespace

int main() {
  const int elements[][2] = {{2, 0}, {3, 0}, {4, 0}, {5, 0}, {6, 0},
                             {8, 0}, {4, 2}, {6, 2}, {6, 3}, {8, 4}};
  for (const auto& [bits, exponent_bits] : elements) {
    for (int group_size : {-1, 16, 32, 64, 96, 128, 256}) {
      for (int variant = 0; variant < (exponent_bits ? 2 : 4); ++variant) {
        const bool symmetric_integer = !exponent_bits && variant % 2;
        Layout format{};
        format.group_size = group_size, format.bits = bits, format.exponent_bits = exponent_bits;
        format.twos_complement = symmetric_integer && bits == 8;
        format.code_offset = symmetric_integer && bits < 8 ? 1 << (bits - 1) : 0;
        format.int8_activations = variant / 2;
        format.scale_type = exponent_bits && variant ? kE8m0 : kFloat16;
        const bool has_zeros = !exponent_bits && !symmetric_integer;
        check_packed(format, has_zeros);
        if (hfq::kHasWideKernels) {
          for (Type type : {kFloat32, kBfloat16}) check_many_tokens(format, has_zeros, type);
        }
      }
    }
  }
  for (int i = 0; i < 60; ++i) check_grouped_matmul(30, 150), check_fit();
  for (int i = 0; hfq::kHasWideKernels && i < 10; ++i) check_grouped_matmul(400, 4500);
  for (int64_t tokens : {1, 24}) check_long_row(tokens);
  std::printf("%d checks passed on %d lanes\n", checks, hfq::kLanes);
}
