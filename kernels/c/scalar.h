// What the C kernels share: the tensors' element type, which is bf16 if BF16 is set and otherwise float, and exp.
// All arithmetic is in float. The kernels are plain loops, which the compiler turns into vector instructions.

#include <math.h>
#include <stdint.h>

typedef union { float number; uint32_t bits; } Word;

#if BF16
typedef uint16_t scalar;
static inline float load(scalar x) { return (Word){.bits = (uint32_t)x << 16}.number; }
// Rounds to the nearest, with ties to even. A NaN is set apart, since rounding could carry it over into a number.
static inline scalar store(float x) {
  uint32_t bits = (Word){x}.bits;
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float scalar;
static inline float load(scalar x) { return x; }
static inline scalar store(float x) { return x; }
#endif

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// `is_first ? first : second` without a branch, which would keep some loops from being vectorised.
static inline float choose(int is_first, float first, float second) {
  uint32_t mask = -(uint32_t)is_first;
  return (Word){.bits = ((Word){first}.bits & mask) | ((Word){second}.bits & ~mask)}.number;
}

// A loop that calls libm's expf isn't vectorised. This is 2^n times Taylor's series of exp(x - n log 2).
static inline float vector_exp(float x) {
  float n = rintf(x * 1.44269504f), r = fmaf(n, 1.90465430e-9f, fmaf(n, -0.693147182f, x));
  float tail = fmaf(fmaf(fmaf(1.f / 5040, r, 1.f / 720), r, 1.f / 120), r, 1.f / 24);
  float series = fmaf(fmaf(fmaf(fmaf(tail, r, 1.f / 6), r, 1.f / 2), r, 1), r, 1);
  // Adding 2^23 leaves the biased exponent, n + 127, in the lowest bits.
  float result = series * (Word){.bits = (Word){n + (0x1p23f + 127)}.bits << 23}.number;
  return choose(x < -87, 0, choose(x > 88, INFINITY, result));
}

// Returns cap * tanh(x / cap).
static inline float soft_cap(float x, float cap) { return cap * (1 - 2 / (vector_exp(2 * x / cap) + 1)); }

// Maps a float's bits to an integer of the same order, and back. Compilers vectorise the maximum of integers only.
static inline uint32_t ordered(uint32_t bits) { return bits ^ (uint32_t)((int32_t)bits >> 31) >> 1; }
static inline int32_t rank_of(float x) { return ordered((Word){x}.bits); }
static inline float of_rank(int32_t rank) { return (Word){.bits = ordered(rank)}.number; }
static inline int32_t higher(int32_t rank, float x) { return rank_of(x) > rank ? rank_of(x) : rank; }
