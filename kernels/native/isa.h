// All that differs between instruction sets. The rest is written once, with the compiler's vector operators.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX512BW__) && defined(__AVX512DQ__)
#define ASCUA_LANES 16
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define ASCUA_LANES 8
#else
#define ASCUA_LANES 4
#endif

#if ASCUA_LANES > 4
#include <immintrin.h>
#endif

namespace ascua {

constexpr int kLanes = ASCUA_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Quad = float __attribute__((vector_size(16)));

enum class Bf16 : uint16_t {};
enum class Fp8 : uint8_t {};
enum class Exponent : uint8_t {};  // e8m0: a float32's exponent alone

template <typename T>
inline T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Puts a vector in a register here and now. Left alone, GCC loads it again for every use, and puts off a tile's
// integer sums while it spills their products.
template <typename Vector>
inline Vector settle(Vector value) {
#if ASCUA_LANES > 4
  asm("" : "+v"(value));
#endif
  return value;
}

// Four bytes in every lane. Loaded as a float, which compilers undo, they take none of Zen's arithmetic pipes.
inline Ints splat_bits(const void* from) {
#if ASCUA_LANES == 8
  Ints bits;
  asm("vbroadcastss %1, %0" : "=x"(bits) : "m"(*static_cast<const char (*)[4]>(from)));
  return bits;
#else
  return read<int32_t>(from) - Ints{};
#endif
}

// Every instruction set defines:
//   kRegisters         how many vectors fit in registers
//   fma(a, b, c)       a * b + c
//   load(p)            kLanes values as floats. FP8 comes out kFp8Gain times too small: its bits are moved into a
//                      float16, which the CPU converts exactly even when it flushes float32 subnormals to zero.
//   sum_each(a, .. d)  the sums of four vectors
//   offset_e2m1(codes) for a code in each byte, twice its value plus kE2m1Offset, which is from 0 to 24
//   dot_add(dots, weights, bytes), dot_finish(dots)
//                      in each lane, adds four products of small unsigned weights and signed bytes. A lane starts as
//                      dot_start(a, b). Two products join a and two join b. Each must end within an int16.
constexpr float kFp8Gain = 256;
constexpr int kE2m1Offset = 12;

#if ASCUA_LANES > 4
inline __m128i offset_e2m1_table() { return _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0); }
#endif

#if ASCUA_LANES == 16 && defined(__AVX512VNNI__)
inline int32_t dot_start(int32_t a, int32_t b) { return a + b; }
#else
inline int32_t dot_start(int32_t a, int32_t b) { return uint16_t(a) | uint32_t(b) << 16; }
#endif

#if ASCUA_LANES == 16

constexpr int kRegisters = 32;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats load(const Bf16* p) { return Floats(Words(_mm512_cvtepu16_epi32(read<__m256i>(p))) << 16); }
inline Floats load(const Fp8* p) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(p)), 7);
  return _mm512_cvtph_ps(shifted & _mm256_set1_epi16(~0x4000));
}
inline Floats load(const Exponent* p) { return Floats(Words(_mm512_cvtepu8_epi32(read<__m128i>(p))) << 23); }
inline Words offset_e2m1(Words codes) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(offset_e2m1_table()), __m512i(codes)));
}
inline Quad sum_each(Floats a, Floats b, Floats c, Floats d) {
  const Floats ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const Floats cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const Floats quads = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
  const __m256 half = _mm512_castps512_ps256(quads) + _mm512_extractf32x8_ps(quads, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

#ifdef __AVX512VNNI__
constexpr char kIsa[] = "avx512-vnni";
inline Ints dot_add(Ints dots, Words weights, Ints bytes) {
  return settle(Ints(_mm512_dpbusd_epi32(__m512i(dots), __m512i(weights), __m512i(bytes))));
}
inline Ints dot_finish(Ints dots) { return dots; }
#else
constexpr char kIsa[] = "avx512";
inline Ints dot_add(Ints dots, Words weights, Ints bytes) {
  return settle(Ints(_mm512_add_epi16(__m512i(dots), _mm512_maddubs_epi16(__m512i(weights), __m512i(bytes)))));
}
inline Ints dot_finish(Ints dots) { return Ints(_mm512_madd_epi16(__m512i(dots), _mm512_set1_epi16(1))); }
#endif

#elif ASCUA_LANES == 8

constexpr char kIsa[] = "avx2";
constexpr int kRegisters = 16;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats load(const Bf16* p) { return Floats(Words(_mm256_cvtepu16_epi32(read<__m128i>(p))) << 16); }
inline Floats load(const Fp8* p) {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(p)), 7);
  return _mm256_cvtph_ps(shifted & _mm_set1_epi16(~0x4000));
}
inline Floats load(const Exponent* p) { return Floats(Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(p))) << 23); }
inline Words offset_e2m1(Words codes) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(offset_e2m1_table()), __m256i(codes)));
}
inline Quad sum_each(Floats a, Floats b, Floats c, Floats d) {
  const Floats ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const Floats cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const Floats quads = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
  return _mm256_castps256_ps128(quads) + _mm256_extractf128_ps(quads, 1);
}

// A lane is two int16 sums of up to 16 products. They may wrap on the way, but end within 16 * 127 * 12.
inline Ints dot_add(Ints dots, Words weights, Ints bytes) {
  const __m256i products = _mm256_maddubs_epi16(__m256i(weights), __m256i(bytes));
  asm("vpaddw %1, %0, %0" : "+x"(dots) : "x"(products));  // GCC would add elsewhere, and copy the sum back
  return dots;
}
inline Ints dot_finish(Ints dots) { return Ints(_mm256_madd_epi16(__m256i(dots), _mm256_set1_epi16(1))); }

#else

constexpr char kIsa[] = "plain loops";
constexpr int kRegisters = 16;

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline Floats load(const Bf16* p) {
  return Floats(Words{uint32_t(p[0]), uint32_t(p[1]), uint32_t(p[2]), uint32_t(p[3])} << 16);
}
inline Floats load(const Fp8* p) {
  const Ints bits = {int32_t(p[0]), int32_t(p[1]), int32_t(p[2]), int32_t(p[3])}, size = bits & 127;
  const Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-17f, normal = Floats((size + 112 * 8) << 20);
  return Floats(Words(size < 8 ? subnormal : normal) | Words(bits & 128) << 24);
}
inline Floats load(const Exponent* p) {
  return Floats(Words{uint32_t(p[0]), uint32_t(p[1]), uint32_t(p[2]), uint32_t(p[3])} << 23);
}
inline Words offset_e2m1(Words codes) {
  using Bytes = int8_t __attribute__((vector_size(16)));
  const Bytes size = Bytes(codes) & 7, twice = size + ((size - 4) & (size > 4)) + (2 & (size == 7));
  return Words((Bytes(codes) > 7 ? -twice : twice) + int8_t(kE2m1Offset));
}
inline Quad sum_each(Floats a, Floats b, Floats c, Floats d) {
  Quad sums = {};
  for (int lane = 0; lane < kLanes; ++lane) sums += Quad{a[lane], b[lane], c[lane], d[lane]};
  return sums;
}

inline Ints dot_add(Ints dots, Words weights, Ints bytes) {
  using Signed = int16_t __attribute__((vector_size(16)));
  using Wrapping = uint16_t __attribute__((vector_size(16)));
  const Signed even = Signed(Wrapping(bytes) << 8) >> 8, odd = Signed(bytes) >> 8;
  return Ints(Wrapping(dots) + (Wrapping(weights) & 255) * Wrapping(even) + (Wrapping(weights) >> 8) * Wrapping(odd));
}
inline Ints dot_finish(Ints dots) { return (Ints(Words(dots) << 16) >> 16) + (dots >> 16); }

#endif

}  // namespace ascua
