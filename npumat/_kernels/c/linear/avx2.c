#include "common.h"
#if NM_X86
#define KERNELS avx2_kernels
#define TARGET NM_TARGET_AVX2
#define LANES 8
#define PER_WORD 2 /* the instruction for bytes saturates */
enum { UNSIGNED_B = 0, ROWS_BY_4 = 2, FEW_ROWS = 12, TILE_N = 6, TILE_VECTORS = 2 };
enum { UNSIGNED_NIBBLES = 1, INT4_GAIN = 1, BLOCK_ROWS = 16, RECORD_BYTES = 32 };
enum { DOT_ROWS = 2, DOT_VECTORS = 1 };
#include "vector.h"

INLINE __m128i low(vu x) { return _mm256_castsi256_si128((__m256i)x); }
INLINE __m128i high(vu x) { return _mm256_extracti128_si256((__m256i)x, 1); }

INLINE vu load_u8(const void *from) { return (vu)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE vi load_i8(const void *from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE vu load_u16(const void *from) { return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE vf load_half(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vs load_small(const void *from) { return (vs)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE void store_i8(void *to, vi x) {
    __m128i words = _mm_packs_epi32(low((vu)x), high((vu)x)), bytes = _mm_packs_epi16(words, words);
    memcpy(to, &bytes, LANES);
}
INLINE void store_u16(void *to, vu x) { _mm_storeu_si128(to, _mm_packus_epi32(low(x), high(x))); }
INLINE void store_half(void *to, vf x) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE vf multiply_add(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vi larger(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE vf minimum(vf a, vf b) { return _mm256_min_ps(a, b); }

INLINE vu product_add(vu a, vu b, vu sums) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(b), "x"(a));
    return sums;
}

INLINE vu dot_add(vu a, vu b, vu sums) {
    vu products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
            : "+x"(sums), "=&x"(products)
            : "x"(b), "x"(a));
    return sums;
}

INLINE vu add_halves(vu x, int integers) {
    return add_words(x, (vu)_mm256_permute2x128_si256((__m256i)x, (__m256i)x, 1), integers);
}

/* The table has eight magnitudes. Each is XORed with its index, so that XOR with the whole code
 * takes that out again and sets the sign. */
INLINE vf fp4_table(vf scale) {
    return (vf)((vu)((vf){0, .5, 1, 1.5, 2, 3, 4, 6} * scale) ^ (vu){0, 1, 2, 3, 4, 5, 6, 7} << 28);
}
INLINE vf fp4_values(vu codes, vf table) {
    return (vf)((vu)_mm256_permutevar8x32_ps(table, (__m256i)codes) ^ codes << 28);
}

INLINE vb look_up(vb table, vb indices) {
    return (vb)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

/* vpmaddubsw takes unsigned weights, so int8 ones pass their signs to A. Its 16-bit sums have
 * room for one word of int8, four of FP4, or all eight of int4. */
INLINE void dot_word(int format, int word, const int8_t *a, vu b, partial *dot) {
    const int run = bits_of(format) == 8 ? 1 : is_fp4(format) ? 4 : 8;
    __m256i x = (__m256i)splat_word_of(a, word), y = (__m256i)b;
    if (bits_of(format) == 8) x = _mm256_sign_epi8(x, y), y = _mm256_abs_epi8(y);
    __m256i sums = _mm256_maddubs_epi16(y, x);
    if (word % run) sums = _mm256_add_epi16(sums, (__m256i)dot->narrow[0]);
    __asm__("" : "+x"(sums)); /* or GCC puts off the additions, and spills the products */
    dot->narrow[0] = (vu)sums;
    if (word % run < run - 1) return;
    dot->wide[0] += (vu)_mm256_madd_epi16(sums, _mm256_set1_epi16(1));
    __asm__("" : "+x"(dot->wide[0]));
}
INLINE partial open_dot(int32_t start) { return (partial){{splat_word(start)}}; }
INLINE vf close_dot(partial dot) { return to_float((vi)dot.wide[0]); }

#include "kernels.h"
#endif
