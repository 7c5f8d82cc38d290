// The range search of reference/fit.py. Each lane works on a group of its own, so no sum crosses
// lanes, and the order of the sums is the same at every vector width.
#include "work.h"

namespace hfq {
namespace {

struct Grid {
  float lowest, highest, smallest_normal;
  int mantissa_bits;

  bool symmetric() const { return lowest < 0; }

  template <bool IsFloat>
  HFQ_INLINE Floats round(Floats x) const {
    x = clamp(x, lowest, highest);
    if constexpr (!IsFloat) return round_small(x);
    // Adding a number whose last place is the grid's step here rounds to the grid.
    const Floats binade = at_least((Floats)((Words)x & 0x7F800000), splat(smallest_normal));
    const Floats large = (Floats)((Words)binade + (((23 - mantissa_bits) << 23) | 1 << 22));
    return (x + large) - large;
  }
};

struct Fit {
  Floats scale, offset, error;
};

// Rounds to the grid of `fit`, then refits it. Sums are of the residuals, which lose no precision.
template <bool IsFloat>
HFQ_INLINE Fit improve(const Fit& fit, const Floats* x, int64_t size, const Grid grid) {
  const Floats inverse = fit.scale > 0 ? 1 / fit.scale : Floats{}, shift = -fit.offset * inverse;
  Floats q_sum{}, r_sum{}, qq{}, qr{}, rr{};
  for (int64_t i = 0; i < size; ++i) {
    const Floats exact = x[i] * inverse + shift, q = grid.round<IsFloat>(exact), r = exact - q;
    q_sum += q, r_sum += r, qq += q * q, qr += q * r, rr += r * r;
  }
  const Floats q_mean = grid.symmetric() ? Floats{} : q_sum / float(size);
  const Floats r_mean = grid.symmetric() ? Floats{} : r_sum / float(size);
  qq -= q_sum * q_mean, qr -= q_sum * r_mean, rr -= r_sum * r_mean;
  // Equal codes say nothing about the scale. Unequal integers have a spread of a half or more.
  const Floats slope = qq > (IsFloat ? 0.f : 0.25f) ? qr / qq : Floats{};
  return {fit.scale * (1 + slope), fit.offset + fit.scale * (r_mean - slope * q_mean),
          fit.scale * fit.scale * (rr - slope * qr)};
}

template <bool IsFloat>
Fit search(Floats* x, int64_t size, const Grid grid, const float* starts, int start_count,
           int rounds) {
  Floats low{}, high{};
  for (int64_t i = 0; i < size; ++i) low = at_most(low, x[i]), high = at_least(high, x[i]);
  const Floats absmax = at_least(high, -low), unit = absmax > 0 ? absmax : splat(1);
  for (int64_t i = 0; i < size; ++i) x[i] /= unit;
  low /= unit, high /= unit;
  Fit best{Floats{}, Floats{}, splat(__builtin_inff())};
  for (const float* start = starts; start < starts + 2 * start_count; start += 2) {
    Fit fit{};
    if (grid.symmetric())
      fit.scale = splat(start[1] / grid.highest);
    else
      fit = {(high * start[1] - low * start[0]) / grid.highest, low * start[0], Floats{}};
    for (int round = 0; round < rounds; ++round) fit = improve<IsFloat>(fit, x, size, grid);
    const Ints better = fit.error < best.error;
    best = {better ? fit.scale : best.scale, better ? fit.offset : best.offset,
            better ? fit.error : best.error};
  }
  return {best.scale * absmax, best.offset * absmax, best.error};
}

}  // namespace
}  // namespace hfq

using namespace hfq;

Status hfq_fit_grids(const float* groups, int64_t count, int64_t size, float lowest, float highest,
                     int32_t mantissa_bits, float smallest_normal, const float* starts,
                     int32_t start_count, int32_t rounds, float* scales, float* offsets,
                     int32_t threads) {
  return guarded([&] {
    if (!groups || !scales || !offsets) return false;
    const Grid grid{lowest, highest, smallest_normal, mantissa_bits};
    run_tasks(ceil_div(count, kLanes), threads, [&] {
      return [&, buffer = Buffer<Floats>(size)](int64_t task) {
        const int64_t first = task * kLanes;
        float* transposed = reinterpret_cast<float*>(buffer.data());
        for (int lane = 0; lane < kLanes; ++lane) {
          const float* group = groups + std::min(first + lane, count - 1) * size;
          for (int64_t i = 0; i < size; ++i) transposed[i * kLanes + lane] = group[i];
        }
        const Fit fit =
            (mantissa_bits < 0 ? search<false> : search<true>)(buffer.data(), size, grid, starts,
                                                               start_count, rounds);
        store_some(scales + first, fit.scale, count - first);
        store_some(offsets + first, fit.offset, count - first);
      };
    });
    return true;
  });
}
