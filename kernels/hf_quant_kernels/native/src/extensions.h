// What a build has beyond its width. Only sources that are compiled for each build may include this
// (see `units` in ../builds.py).
#pragma once

#include "simd.h"

namespace hfq {

#if defined(__AVX512BF16__) || (HFQ_LANES == 16 && !defined(HFQ_AVX512))
constexpr bool kHasBfloat16 = true;  // the build for tests emulates it
#else
constexpr bool kHasBfloat16 = false;
#endif

// The compiler's own macro would not do: a user's -march=native sets it in every build, and only
// one build asks Linux for the use of AMX.
#if defined(HFQ_AMX)
constexpr bool kHasAmx = true;  // see amx.h
#else
constexpr bool kHasAmx = false;
#endif

}  // namespace hfq
