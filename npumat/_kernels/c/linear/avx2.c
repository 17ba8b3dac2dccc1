#include "common.h"
#if NM_X86
#define KERNELS avx2_kernels
#define TARGET NM_TARGET_AVX2
#define LANES 8
#define PER_WORD 2 /* the instruction for bytes saturates */
enum { UNSIGNED_B = 0, ROWS_BY_4 = 2, FEW_ROWS = 12, TILE_N = 6, TILE_VECTORS = 2 };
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

#include "kernels.h"
#endif
