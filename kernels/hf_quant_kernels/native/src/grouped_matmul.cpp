// quant_gmm: int8 rows times their group's int8 matrix, then bias, scales and activation.
#include "int8_matmul.h"

namespace hfq {
namespace {

template <class Matmul>
class GroupedKernel {
 public:
  static constexpr int kLeastTokens = WideInt8Matmul::kLeastTokens;

  GroupedKernel(const GroupedMatmul& problem, int64_t longest_batch)
      : p_(problem), matmul_(problem.columns, longest_batch), row_(matmul_.length()) {}

  void prepare(const Batch& batch) {
    matmul_.set_inputs(batch.count, [&](int64_t token) {
      std::copy_n(p_.x + (batch.first + token) * p_.columns, p_.columns, row_.begin());
      return row_.data();
    });
  }

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    alignas(64) Tile<int32_t> tile;
    const uint8_t* weight =
        reinterpret_cast<const uint8_t*>(p_.weight) + batch.expert * p_.expert_stride;
    if (p_.column_stride == 1) {
      SafeRows matrix(weight, p_.rows, p_.row_stride, p_.columns);
      matmul_.multiply(matrix, first_row, rows, batch.count, tile);
    } else {
      SafeRows slice = transpose(weight + first_row * p_.row_stride, rows);
      matmul_.multiply(slice, 0, rows, batch.count, tile);
    }
    for (int64_t token = 0; token < batch.count; ++token) {
      finish(tile[token], batch.first + token, batch.expert, first_row, rows);
    }
  }

 private:
  using Sixteen = uint8_t __attribute__((vector_size(16)));
  template <int First>
  struct Zip {
    static constexpr int lane(int i) { return First + i / 2 + i % 2 * 16; }
  };

  // Copies the weights of `rows` outputs so that each output's are consecutive in memory, as the
  // dot products need.
  SafeRows transpose(const uint8_t* weight, int64_t rows) {
    const int64_t stride = matmul_.length() + 64, step = p_.column_stride;
    slice_.resize((kTaskRows + kTileRows) * stride);
    uint8_t* to = slice_.data();
    const int64_t whole_rows = p_.row_stride == 1 ? rows / 16 * 16 : 0,
                  whole_columns = p_.columns / 16 * 16;
    for (int64_t k = 0; k < whole_columns; k += 16) {
      for (int64_t n = 0; n < whole_rows; n += 16)
        transpose_square(weight + k * step + n, step, to + n * stride + k, stride);
    }
    for (int64_t n = 0; n < rows; ++n) {
      for (int64_t k = n < whole_rows ? whole_columns : 0; k < p_.columns; ++k) {
        to[n * stride + k] = weight[k * step + n * p_.row_stride];
      }
    }
    return SafeRows(to, kTaskRows + kTileRows, stride, p_.columns);
  }

  // Transposes 16 by 16 bytes, in four rounds of interleaving row i with row i + 8.
  static void transpose_square(const uint8_t* from, int64_t from_stride, uint8_t* to,
                               int64_t to_stride) {
    Sixteen v[16], next[16];
    HFQ_UNROLLED(i, 16) {
      v[i] = load<Sixteen>(from + i * from_stride);
      prefetch(from, (i + 16) * from_stride);
    }
    HFQ_UNROLLED(round, 4) {
      HFQ_UNROLLED(i, 8) {
        next[2 * i] = shuffle<Zip<0>>(v[i], v[i + 8]);
        next[2 * i + 1] = shuffle<Zip<8>>(v[i], v[i + 8]);
      }
      HFQ_UNROLLED(i, 16) v[i] = next[i];
    }
    HFQ_UNROLLED(i, 16) store(to + i * to_stride, v[i]);
  }

  void finish(const int32_t* sums, int64_t token, int64_t expert, int64_t first_row,
              int64_t rows) const {
    for (int64_t n = 0; n < rows; n += kLanes) {
      const int64_t at = expert * p_.rows + first_row + n, count = rows - n;
      Words sum = load<Words>(sums + n);
      if (p_.bias) sum += load_some<Words>(p_.bias + at, count);
      Floats y = to_floats(sum) * load_some<Floats>(p_.scale + at, count);
      if (p_.token_scale) y *= p_.token_scale[token];
      if (p_.offset) y = rounded(y) + load_some<Floats>(p_.offset + at, count);
      write(p_.out, p_.out_type, token * p_.rows + first_row + n, count, apply_gate(p_.gate, y));
    }
  }

  // The specification rounds the product before it adds the offset, so the two must not be fused.
  static Floats rounded(Floats y) {
    asm("" : "+m"(y));
    return y;
  }

  const GroupedMatmul p_;
  Matmul matmul_;
  std::vector<int8_t> row_;
  std::vector<uint8_t> slice_;
};

}  // namespace
}  // namespace hfq

using namespace hfq;

Status hfq_grouped_matmul(const GroupedMatmul* problem, int32_t threads) {
  return guarded([&] {
    const GroupedMatmul& p = *problem;
    if (!p.x || !p.weight || !p.scale || !p.group_list || !p.out) return false;
    std::vector<Batch> batches;
    int64_t done = 0;
    for (int64_t expert = 0; expert < p.experts; ++expert) {
      // Whatever the list holds, groups stay in order and within the input.
      const int64_t entry = std::clamp<int64_t>(p.group_list[expert], 0, p.tokens);
      const int64_t end = std::clamp(p.cumulative ? entry : done + entry, done, p.tokens);
      add_batches(batches, expert, done, end - done);
      done = end;
    }
    const int64_t row_bytes = p.rows * size_of(p.out_type);
    std::memset(static_cast<char*>(p.out) + done * row_bytes, 0, (p.tokens - done) * row_bytes);
    Tasks tasks;
    if constexpr (kHasWideByteKernels)
      add_kernel_for_many<GroupedKernel<WideInt8Matmul>>(tasks, p, batches, p.rows);
    add_kernel<GroupedKernel<Int8Matmul>>(tasks, p, std::move(batches), p.rows);
    tasks.run(threads);
    return true;
  });
}
