/* Products and conversions. They are written once, on the vectors of vector.h, and compiled for
 * each instruction set by the C file of that name. */
#ifndef NPUMAT_LINEAR_H
#define NPUMAT_LINEAR_H

#include "common.h"

/* How B is stored. INT8 and INT4 multiply an int8 A; the others a float32 one.
 * PAIRS is BFLOAT16 that is not widened (pairs.h). */
enum { FLOAT32, FLOAT16, BFLOAT16, PAIRS, AFFINE8, AFFINE4, FP4, MINIFLOAT, INT8, INT4 };
/* Scales are FLOAT32, FLOAT16, BFLOAT16 or these. mxint8 is AFFINE8 with E8M0 / 64. */
enum { E8M0 = 16, E8M0_64THS };
enum { MX_GROUP = 32 };

NM_INLINE int is_integer(int format) { return format == INT8 || format == INT4; }
NM_INLINE int is_scaled(int format) { return format >= AFFINE8 && format <= MINIFLOAT; }
NM_INLINE int bits_of(int format) {
    if (format == AFFINE4 || format == FP4 || format == INT4) return 4;
    return format == FLOAT32 ? 32 : format <= PAIRS ? 16 : 8;
}

/* An 8- or 6-bit float. Magnitudes above `largest` are inf or NaN, as their mantissa says. */
typedef struct {
    int exponent_bits, mantissa_bits, largest;
} minifloat;

/* out[M,N] = a[M,K] @ B. */
typedef struct {
    int format, scale_type;
    minifloat element;
    nm_array a, b, out, scales, zero_points;
    ptrdiff_t group_size;
} product;

/* dst = src, for matrices of one shape. */
typedef struct {
    int from, to; /* FLOAT32, FLOAT16 or BFLOAT16; the same for a copy of any type */
    nm_array src, dst;
    _Atomic int overflowed;
} conversion;

typedef struct {
    int format;
    nm_array x, codes, scales;
} quantization;

typedef struct {
    int integers;
    nm_array sums, rows, columns, bias, out;
} scaling;

typedef struct {
    int (*multiply_rows)(const product *); /* B is [N,K]; returns 0 if out of memory */
    void (*multiply_columns)(const product *); /* B is [K,N] */
    int (*convert_run)(int from, int to, const char *src, char *dst, ptrdiff_t count);
    nm_task quantize_rows, scale_sums;
} kernels;

NM_HIDDEN extern const kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels,
    dotprod_kernels;

static inline const kernels *best_kernels(void) {
#if NM_X86
    if (nm_has(NM_AVX2)) return nm_has(NM_AVX512) ? &avx512_kernels : &avx2_kernels;
#elif NM_ARM
    if (nm_has(NM_NEON)) return nm_has(NM_DOTPROD) ? &dotprod_kernels : &neon_kernels;
#endif
    return &portable_kernels;
}

/* dst[cols,rows] = src[rows,cols].T, for items of 1, 2, 4 or 8 bytes. Strides are in bytes. */
NM_HIDDEN void transpose(void *dst, ptrdiff_t dst_stride, const void *src, ptrdiff_t src_stride,
                         ptrdiff_t rows, ptrdiff_t cols, int size);
/* dst has contiguous rows; src has contiguous rows or columns. */
NM_HIDDEN void convert(conversion *);

#endif
