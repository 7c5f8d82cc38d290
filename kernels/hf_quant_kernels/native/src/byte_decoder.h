// Integer codes as one byte each, for the kernels that multiply panels of bytes. A chunk is stored
// lane by lane, so that each group's words are consecutive.
#pragma once

#include "activations.h"

namespace hfq {

// Chunks first .. end - 1 of some rows, and where their bytes go.
struct BytePanel {
  const uint8_t* codes;
  int64_t stride, rows, first, end;
  uint32_t* to;
  int64_t to_stride;
  uint32_t flipped;  // the bits to invert in each word of signed codes
  int64_t next;      // if not 0, the offset of as many rows, which are fetched in address order
};

// Like Decoder, this is a codec as a value.
struct ByteDecoder {
  int bits = 0, steps = 0;
  void (*decode)(const BytePanel& panel) = nullptr;

  explicit ByteDecoder(const Layout& layout);

  int chunk_codes() const { return steps * kLanes; }

  // Writes the low bytes of whole numbers in the order of the decoded codes. This reorders `x`.
  void pack_activations(float* x, int64_t length, uint32_t* to) const;
};

}  // namespace hfq
