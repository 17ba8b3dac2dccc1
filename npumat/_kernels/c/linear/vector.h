/* Vectors of LANES 32-bit words. The file of an instruction set defines these first:
 *
 *   TARGET      the attribute that enables it
 *   ARM_LEVEL   on Arm only: 1 for NEON, 2 with its dot products
 *   LANES       4, 8 or 16
 *   PER_WORD    how many of A's integers its dot product takes from a word: 2 or 4
 *   UNSIGNED_B  whether that product wants B + 128
 *   ROWS_BY_4   the rows of B that few_rows.h multiplies by four rows of A at once
 *   FEW_ROWS    the most rows of A for few_rows.h
 *   TILE_N, TILE_VECTORS   the tile of sums that many_rows.h keeps in registers
 *
 * Then it defines the functions declared here, and includes kernels.h.
 */
#include "linear.h"

#define INLINE NM_INLINE TARGET
#define APART static __attribute__((noinline)) TARGET
#define UNROLLED _Pragma("GCC unroll 16")

enum { VECTOR_BYTES = 4 * LANES };
typedef float vf __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu __attribute__((vector_size(VECTOR_BYTES)));
#if PER_WORD == 2
typedef int16_t small;
#else
typedef int8_t small;
#endif
typedef small vs __attribute__((vector_size(VECTOR_BYTES)));

INLINE vu load(const void *from) {
    vu x;
    memcpy(&x, from, sizeof x);
    return x;
}
INLINE void store(void *to, vu x) { memcpy(to, &x, sizeof x); }
INLINE vu splat_word(uint32_t x) { return (vu){0} + x; }
INLINE vf splat(float x) { return x - (vf){0}; } /* x + 0 would lose the sign of -0 */
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE vu pick(vi mask, vu yes, vu no) { return ((vu)mask & yes) | (~(vu)mask & no); }

INLINE vu load_u8(const void *from);
INLINE vi load_i8(const void *from);
INLINE vu load_u16(const void *from);
INLINE vf load_half(const void *from);
INLINE vs load_small(const void *from);  /* LANES * PER_WORD int8 */
INLINE void store_i8(void *to, vi x);    /* x fits */
INLINE void store_u16(void *to, vu x);   /* x fits */
INLINE void store_half(void *to, vf x);
INLINE vf multiply_add(vf a, vf b, vf c);
INLINE vf minimum(vf a, vf b);           /* neither is NaN */
/* Add to each word of `sums` the product of its floats, or the products of its integers. These
 * are assembly where it matters: given intrinsics, GCC copies and spills the sums. */
INLINE vu product_add(vu a, vu b, vu sums);
INLINE vu dot_add(vu a, vu b, vu sums);
INLINE vu add_halves(vu x, int integers); /* its first four words have the same total as x */
/* The E2M1 values of the low four bits of `codes`, times a scale that went through fp4_table. */
INLINE vf fp4_table(vf scale);
INLINE vf fp4_values(vu codes, vf table);

/* LANES values of an unscaled format. */
INLINE vf load_floats(int format, const void *from) {
    if (format == FLOAT32) return (vf)load(from);
    if (format == FLOAT16) return load_half(from);
    if (format == BFLOAT16) return (vf)(load_u16(from) << 16);
    return to_float(load_i8(from));
}

/* The same for the end of a row, with zeros after `count` values. */
APART vf load_last_floats(int format, const void *from, ptrdiff_t count) {
    char padded[VECTOR_BYTES] = {0};
    memcpy(padded, from, count * bits_of(format) / 8);
    return load_floats(format, padded);
}

INLINE vu add_words(vu a, vu b, int integers) { return integers ? a + b : (vu)((vf)a + (vf)b); }

INLINE vu accumulate(vu a, vu b, vu sums, int integers) {
    return integers ? dot_add(a, b, sums) : product_add(a, b, sums);
}

INLINE uint32_t total(vu x, int integers) {
    x = add_halves(x, integers);
    vf y = (vf)x;
    return integers ? x[0] + x[1] + x[2] + x[3] : nm_bits((y[0] + y[2]) + (y[1] + y[3]));
}
