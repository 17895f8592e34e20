// One build of all the loops, over vectors of kLanes floats. No include guard:
// the includer defines kName, kLanes and TWINFUZZ_TARGET each time.

#define TWINFUZZ_INLINE TWINFUZZ_TARGET __attribute__((always_inline)) inline
#define TWINFUZZ_UNROLL _Pragma("GCC unroll 16")

// Both may sit at any float's address.
typedef float Floats
    __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Ints
    __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

struct alignas(4 * kLanes) Vector {
  float lanes[kLanes];
};

TWINFUZZ_INLINE Floats& At(float* p) { return *reinterpret_cast<Floats*>(p); }
TWINFUZZ_INLINE const Floats& At(const float* p) {
  return *reinterpret_cast<const Floats*>(p);
}
constexpr int Vectors(int floats) { return (floats + kLanes - 1) / kLanes; }

#include "lanes.h"
#include "conv.h"
#include "winograd.h"
#include "depthwise.h"
#include "narrow.h"
#include "conv_pool.h"

constexpr Kernels kKernels = {kName,
                              {winograd::Image, winograd::Weights, winograd::Output},
                              depthwise::Run,
                              pooled::Forward,
                              {pooled::Image, pooled::Weights, pooled::Output}};

#undef TWINFUZZ_INLINE
#undef TWINFUZZ_UNROLL
