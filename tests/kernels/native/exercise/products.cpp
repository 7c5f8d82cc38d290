// Checks of single products, decoding, the grouped matmul and the grid search.
#include "checks.h"

namespace {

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

// A plain product, whose rows may span several panels and segments.
void check_tokens(const Layout& format, bool has_zeros, Type type, int64_t tokens) {
  const bool long_rows = !pick(0, 2);
  const int64_t rows = long_rows ? pick(1, 12) : pick(1, 110),
                columns = long_rows ? pick(2050, 2300) : pick(1, 300), expert = pick(0, 2);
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
  expect("tokens", status, actual, exact, type == kBfloat16 ? 0x1p-7 : 2e-5);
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

void check_products() {
  for_formats({-1, 16, 32, 64, 96, 128, 256}, [](const Layout& format, bool has_zeros) {
    check_packed(format, has_zeros);
    // Each loop for 16-bit activations, and then tokens that fill several batches of wide.h.
    if (hfq::kHasPairDots) check_tokens(format, has_zeros, kBfloat16, pick(0, 3) ? pick(1, 5) : 40);
    if (hfq::kHasWideKernels) {
      for (Type type : {kFloat32, kBfloat16}) check_tokens(format, has_zeros, type, pick(130, 230));
    }
  });
  for (int i = 0; i < 60; ++i) check_grouped_matmul(30, 150), check_fit();
  for (int i = 0; hfq::kHasWideKernels && i < 10; ++i) check_grouped_matmul(400, 4500);
  for (int64_t tokens : {1, 24}) check_long_row(tokens);
}
