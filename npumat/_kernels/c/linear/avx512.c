#include "common.h"
#if NM_X86
#define KERNELS avx512_kernels
#define TARGET NM_TARGET_AVX512
#define LANES 16
#define PER_WORD 4
enum { UNSIGNED_B = 1, ROWS_BY_4 = 4, FEW_ROWS = 20, TILE_N = 8, TILE_VECTORS = 2 };
enum { UNSIGNED_NIBBLES = 1, INT4_GAIN = 1, BLOCK_ROWS = 16, RECORD_BYTES = 32 };
enum { DOT_ROWS = 4, DOT_VECTORS = 2 };
#include "vector.h"

INLINE vu load_u8(const void *from) { return (vu)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE vi load_i8(const void *from) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE vu load_u16(const void *from) { return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE vf load_half(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vs load_small(const void *from) { return (vs)load(from); }
INLINE void store_i8(void *to, vi x) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x)); }
INLINE void store_u16(void *to, vu x) {
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)x));
}
INLINE void store_half(void *to, vf x) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE vf multiply_add(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vi larger(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE vf minimum(vf a, vf b) { return _mm512_min_ps(a, b); }

INLINE vu product_add(vu a, vu b, vu sums) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(b), "v"(a));
    return sums;
}

INLINE vu dot_add(vu a, vu b, vu sums) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(b), "v"(a));
    return sums;
}

INLINE vu add_halves(vu x, int integers) {
    x = add_words(x, (vu)_mm512_shuffle_i32x4((__m512i)x, (__m512i)x, 0x4e), integers);
    return add_words(x, (vu)_mm512_shuffle_i32x4((__m512i)x, (__m512i)x, 0xb1), integers);
}

INLINE vf fp4_table(vf scale) {
    return (vf){0, .5, 1, 1.5, 2, 3, 4, 6, -0.0, -.5, -1, -1.5, -2, -3, -4, -6} * scale;
}
INLINE vf fp4_values(vu codes, vf table) { return _mm512_permutexvar_ps((__m512i)codes, table); }

INLINE vb look_up(vb table, vb indices) {
    return (vb)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

INLINE void dot_word(int format, int word, const int8_t *a, vu b, partial *dot) {
    dot->wide[0] = dot_add(splat_word_of(a, word), b, dot->wide[0]);
}
INLINE partial open_dot(int32_t start) { return (partial){{splat_word(start)}}; }
INLINE vf close_dot(partial dot) { return to_float((vi)dot.wide[0]); }

#include "kernels.h"
#endif
