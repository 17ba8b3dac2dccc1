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
 * And for block_product.h:
 *
 *   UNSIGNED_NIBBLES   whether its dot product wants 4-bit weights made positive
 *   INT4_GAIN          16 if an int4 code is left in the top of its byte, else 1
 *   BLOCK_ROWS         the rows of A in a tile
 *   RECORD_BYTES       the room for one block of one row of A
 *   DOT_ROWS, DOT_VECTORS   the dot products that run side by side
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
typedef uint8_t vb __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t vsb __attribute__((vector_size(VECTOR_BYTES)));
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

INLINE vu splat_word_of(const int8_t *bytes, int word) {
    uint32_t x;
    memcpy(&x, bytes + 4 * word, 4);
    return splat_word(x);
}

INLINE void load_four(const char *from, vu out[4]) {
#if ARM_LEVEL >= 1 /* given the intrinsic, GCC copies the four registers */
    register vu a __asm__("v28"), b __asm__("v29"), c __asm__("v30"), d __asm__("v31");
    __asm__("ld1 {v28.4s-v31.4s}, %4"
            : "=w"(a), "=w"(b), "=w"(c), "=w"(d)
            : "Q"(*(const char(*)[64])from));
    out[0] = a, out[1] = b, out[2] = c, out[3] = d;
#else
    UNROLLED for (int i = 0; i < 4; i++) out[i] = load(from + i * VECTOR_BYTES);
#endif
}

/* x[indices], for indices that the compiler can work out. */
#ifdef __clang__
#define SHUFFLED(x, indices)                                                               \
    ({                                                                                     \
        __typeof__(x) y;                                                                   \
        UNROLLED for (size_t i = 0; i < sizeof y / sizeof y[0]; i++) y[i] = x[(indices)[i]]; \
        y;                                                                                 \
    })
#else
#define SHUFFLED __builtin_shuffle
#endif

INLINE vu lane_numbers(void) {
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(numbers);
}

/* Exchanges the lanes that are `step` apart, a power of two. */
INLINE vu swap_lanes(vu x, uint32_t step) { return SHUFFLED(x, lane_numbers() ^ step); }

/* Copies 16 bytes: of each eight, the even ones and then the odd ones. */
INLINE void deal_bytes(void *to, const void *from) {
    uint8_t __attribute__((vector_size(16))) x,
        order = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
    memcpy(&x, from, 16);
    x = SHUFFLED(x, order);
    memcpy(to, &x, 16);
}

INLINE vu load_u8(const void *from);
INLINE vi load_i8(const void *from);
INLINE vu load_u16(const void *from);
INLINE vf load_half(const void *from);
INLINE vs load_small(const void *from);  /* LANES * PER_WORD int8 */
INLINE void store_i8(void *to, vi x);    /* x fits */
INLINE void store_u16(void *to, vu x);   /* x fits */
INLINE void store_half(void *to, vf x);
INLINE vf multiply_add(vf a, vf b, vf c);
INLINE vi larger(vi a, vi b);
INLINE vf minimum(vf a, vf b);           /* neither is NaN */
/* Add to each word of `sums` the product of its floats, or the products of its integers. These
 * are assembly where it matters: given intrinsics, GCC copies and spills the sums. */
INLINE vu product_add(vu a, vu b, vu sums);
INLINE vu dot_add(vu a, vu b, vu sums);
INLINE vu add_halves(vu x, int integers); /* its first four words have the same total as x */
/* The E2M1 values of the low four bits of `codes`, times a scale that went through fp4_table. */
INLINE vf fp4_table(vf scale);
INLINE vf fp4_values(vu codes, vf table);
/* table[indices], for a table that repeats every 16 bytes and indices below 16. */
INLINE vb look_up(vb table, vb indices);

/* The dot products of one block, in as many 32- and 16-bit sums as an instruction set needs. */
typedef struct {
    vu wide[2], narrow[2];
} partial;
INLINE partial open_dot(int32_t start);
/* Adds to each lane the dot product of its four bytes of `b` and word `word` of `a`. */
INLINE void dot_word(int format, int word, const int8_t *a, vu b, partial *dot);
INLINE vf close_dot(partial dot); /* after a block's words or half of them, in order */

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
