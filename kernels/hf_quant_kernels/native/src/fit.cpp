// The range search of reference/fit.py. Each lane works on a group of its own, so no sum crosses
// lanes, and the order of the sums is the same at every vector width.
#include "work.h"

namespace hfq {
namespace {

struct Grid {
  Floats lowest, highest;
  float smallest_normal;
  int mantissa_bits;
  bool fits_offset;

  template <bool IsFloat>
  HFQ_INLINE Floats round(Floats x) const {
    x = at_most(at_least(x, lowest), highest);
    if constexpr (!IsFloat) return round_small(x);
    // Adding a number whose last place is the grid's step here rounds to the grid.
    const Floats binade = at_least((Floats)((Words)x & 0x7F800000), splat(smallest_normal));
    const Floats large = (Floats)((Words)binade + (((23 - mantissa_bits) << 23) | 1 << 22));
    return (x + large) - large;
  }
};

// One group from each of kLanes rows. They cover the same columns, and so share `importance`.
struct Groups {
  Floats* x;
  const float* importance;
  int64_t size;
  float total_importance;
};

struct Fit {
  Floats scale, offset, error;
};

// Rounds the groups to the grid of `fit`, then refits that grid by least squares. It sums the
// rounding residuals rather than the values, because sums of values would cancel in float32.
template <bool IsFloat>
HFQ_INLINE Fit improve(const Fit& fit, const Groups groups, const Grid grid) {
  const Floats inverse = fit.scale > 0 ? 1 / fit.scale : Floats{}, shift = -fit.offset * inverse;
  Floats q_sum{}, r_sum{}, qq{}, qr{}, rr{};
  for (int64_t i = 0; i < groups.size; ++i) {
    const Floats exact = groups.x[i] * inverse + shift, q = grid.round<IsFloat>(exact),
                 r = exact - q, weight = splat(groups.importance[i]), wq = weight * q,
                 wr = weight * r;
    q_sum += wq, r_sum += wr, qq += wq * q, qr += wq * r, rr += wr * r;
  }
  const float share = grid.fits_offset ? 1 / groups.total_importance : 0;
  const Floats q_mean = q_sum * share, r_mean = r_sum * share, noise = qq * 1e-5f;
  qq -= q_sum * q_mean, qr -= q_sum * r_mean, rr -= r_sum * r_mean;
  const Floats slope = qq > noise ? qr / qq : Floats{};  // equal codes say nothing about the scale
  return {fit.scale * (1 + slope), fit.offset + fit.scale * (r_mean - slope * q_mean),
          fit.scale * fit.scale * (rr - slope * qr)};
}

template <bool IsFloat>
Fit search(const Groups groups, const GridSearch& problem) {
  Floats low{}, high{}, *x = groups.x;
  for (int64_t i = 0; i < groups.size; ++i) low = at_most(low, x[i]), high = at_least(high, x[i]);
  const Floats absmax = at_least(high, -low), unit = absmax > 0 ? absmax : splat(1);
  for (int64_t i = 0; i < groups.size; ++i) x[i] /= unit;
  low /= unit, high /= unit;
  const float top = problem.highest;
  const bool symmetric = problem.lowest < 0;
  Grid grid{splat(problem.lowest), splat(top), problem.smallest_normal, problem.mantissa_bits,
            !symmetric && !problem.whole_zeros};
  Fit best{Floats{}, Floats{}, splat(__builtin_inff())};
  for (const float* start = problem.starts; start < problem.starts + 2 * problem.start_count;
       start += 2) {
    Fit fit{};
    Floats zero{};
    fit.scale = symmetric ? splat(start[1] / top) : (high * start[1] - low * start[0]) / top;
    if (grid.fits_offset) {
      fit.offset = low * start[0];
    } else if (!symmetric) {  // with its zero fixed, this is a symmetric grid with other ends
      zero = round_small(fit.scale > 0 ? -low * start[0] / fit.scale : Floats{});
      grid.lowest = -zero, grid.highest = top - zero;
    }
    for (int round = 0; round < problem.rounds; ++round) fit = improve<IsFloat>(fit, groups, grid);
    const Ints better = fit.error < best.error;
    best = {better ? fit.scale : best.scale, better ? fit.offset - zero * fit.scale : best.offset,
            better ? fit.error : best.error};
  }
  return {best.scale * absmax, best.offset * absmax, best.error};
}

}  // namespace
}  // namespace hfq

using namespace hfq;

Status hfq_fit_grids(const GridSearch* problem, int32_t threads) {
  return guarded([&] {
    const GridSearch& p = *problem;
    if (!p.x || !p.importance || !p.starts || !p.scales || !p.offsets) return false;
    run_tasks(ceil_div(p.rows, kLanes) * p.groups, threads, [&] {
      return [&, buffer = Buffer<Floats>(p.size)](int64_t task) {
        const int64_t first = task / p.groups * kLanes, group = task % p.groups;
        const auto index = [&](int lane) {
          return std::min(first + lane, p.rows - 1) * p.groups + group;
        };
        float* transposed = reinterpret_cast<float*>(buffer.data());
        for (int lane = 0; lane < kLanes; ++lane) {
          const float* values = p.x + index(lane) * p.size;
          for (int64_t i = 0; i < p.size; ++i) transposed[i * kLanes + lane] = values[i];
        }
        Groups groups{buffer.data(), p.importance + group * p.size, p.size, 0};
        for (int64_t i = 0; i < p.size; ++i) groups.total_importance += groups.importance[i];
        const Fit fit = (p.mantissa_bits < 0 ? search<false> : search<true>)(groups, p);
        for (int lane = 0; lane < kLanes; ++lane)
          p.scales[index(lane)] = fit.scale[lane], p.offsets[index(lane)] = fit.offset[lane];
      };
    });
    return true;
  });
}
