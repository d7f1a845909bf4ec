// Vector arithmetic that is the same on every instruction set.
#pragma once

#include <algorithm>
#include <type_traits>

#include "isa.h"

// A tile stays in registers only if every loop over it is unrolled and every function that takes it is inlined.
#define ASCUA_UNROLL _Pragma("GCC unroll 16")
#define ASCUA_KERNEL __attribute__((flatten, noinline))

namespace ascua {

constexpr int64_t kCacheLine = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls body with min(count, Most) as a compile-time constant.
template <int Most, typename Body>
void with_constant(int64_t count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>());
}

template <typename T>
inline T max(T a, T b) {
  return a > b ? a : b;
}

inline Floats splat(float value) { return value - Floats{}; }
inline Ints splat(int32_t value) { return value - Ints{}; }
inline Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
inline float sum(Floats values) { return sum_each(values, values, values, values)[0]; }

inline float largest(Floats values) {
  Quad peaks = {values[0], values[1], values[2], values[3]};
  ASCUA_UNROLL for (int lane = 4; lane < kLanes; lane += 4) {
    peaks = max(peaks, Quad{values[lane], values[lane + 1], values[lane + 2], values[lane + 3]});
  }
  peaks = max(peaks, Quad{peaks[2], peaks[3], peaks[0], peaks[1]});
  return max(peaks[0], peaks[1]);
}

inline Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}

inline float to_float(Bf16 value) {
  const uint32_t bits = uint32_t(value) << 16;
  return read<float>(&bits);
}

inline Floats load(const float* from) { return read<Floats>(from); }
inline void store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }

inline void store(Bf16* to, Floats values) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Words bits = Words(values), nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  const Halves halves = __builtin_convertvector(values == values ? nearest_even : Words{} + 0x7FC0, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

inline void store_low_bytes(int8_t* to, Ints values) {
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(__builtin_convertvector(values, Halves), Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
}

template <typename T>
inline void prefetch(const T* from, int64_t count) {
  for (int64_t index = 0; index < count; index += kCacheLine / sizeof(T)) __builtin_prefetch(from + index, 0, 2);
}

// Adding this to a small float leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// 2^x for x <= 0, to float32 precision, and exactly 0 from -127 down.
inline Floats exp2(Floats x) {
  x = max(splat(-127.f), x);
  const Floats rounded = x + kRounder, fraction = x - (rounded - kRounder);
  Floats series = splat(1.5252734e-5f);  // ln(2)^n / n!, from n = 7 down
  ASCUA_UNROLL
  for (float term : {1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f}) {
    series = fma(series, fraction, splat(term));
  }
  return series * Floats((Words(rounded) + 127) << 23);
}

// Rows by Vectors running sums, held in registers.
template <int Rows, int Vectors>
struct Tile {
  Floats sums[Rows][Vectors] = {};

  template <typename Body>
  void each(Body body) {
    ASCUA_UNROLL for (int row = 0; row < Rows; ++row) {
      ASCUA_UNROLL for (int vector = 0; vector < Vectors; ++vector) body(row, vector, sums[row][vector]);
    }
  }

  // Adds the outer product of left(row), a float or a vector, and the vectors right(vector).
  template <typename Left, typename Right>
  void add(Left left, Right right) {
    Floats rights[Vectors];
    ASCUA_UNROLL for (int vector = 0; vector < Vectors; ++vector) rights[vector] = settle(right(vector));
    ASCUA_UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats factor = settle(left(row) - Floats{});
      ASCUA_UNROLL for (int vector = 0; vector < Vectors; ++vector) {
        sums[row][vector] = fma(factor, rights[vector], sums[row][vector]);
      }
    }
  }
};

}  // namespace ascua
