// A codec as a value. The kernels that decode into a panel call it through this, so that they are
// compiled once and not once for each codec.
#pragma once

#include "rows.h"

namespace hfq {

struct Decoder {
  int bits = 0, steps = 0;  // both are 0 if no codec fits the layout
  // Writes the weights of chunks first .. end - 1 of one of the reader's rows, in step order and
  // without the column scale. Their vectors lie `stride` floats apart.
  void (*decode)(const RowReader& reader, int row, int64_t first, int64_t end, float* to,
                 int64_t stride) = nullptr;

  explicit Decoder(const Layout& layout);

  int chunk_codes() const { return steps * kLanes; }
  int chunk_bytes() const { return chunk_codes() * bits / 8; }
};

}  // namespace hfq
