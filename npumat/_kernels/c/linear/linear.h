/* Products and conversions. They are written once, on the vectors of vector.h, and compiled for
 * each instruction set by the C file of that name. */
#ifndef NPUMAT_LINEAR_H
#define NPUMAT_LINEAR_H

#include "common.h"

/* How B is stored. INT8 and INT4 multiply an int8 A; the others a float32 one.
 * PAIRS is BFLOAT16 that is not widened (pairs.h). The OFFSET formats have unsigned codes, and
 * their zero_points are offsets of the scales' type. NVFP4 is FP4 with FLOAT32 scales. */
enum { FLOAT32, FLOAT16, BFLOAT16, PAIRS };
enum { AFFINE8 = PAIRS + 1, AFFINE4, OFFSET8, OFFSET4, FP4, NVFP4, MINIFLOAT, INT8, INT4 };
/* Scales are FLOAT32, FLOAT16, BFLOAT16 or these. mxint8 is AFFINE8 with E8M0 / 64. */
enum { E8M0 = 16, E8M0_64THS };
enum { MX_GROUP = 32, HALF_GROUP = 16 }; /* the second is NVFP4's and Q6_K's */
/* A product in blocks rounds BLOCK values of A together, and reads PANEL columns of B together. */
enum { BLOCK = 32, PANEL = 32 };

NM_INLINE int is_integer(int format) { return format == INT8 || format == INT4; }
NM_INLINE int is_scaled(int format) { return format >= AFFINE8 && format <= MINIFLOAT; }
NM_INLINE int has_offsets(int format) { return format == OFFSET8 || format == OFFSET4; }
NM_INLINE int is_fp4(int format) { return format == FP4 || format == NVFP4; }
NM_INLINE int bits_of(int format) {
    if (format == AFFINE4 || format == OFFSET4 || is_fp4(format) || format == INT4) return 4;
    return format == FLOAT32 ? 32 : format <= PAIRS ? 16 : 8;
}

/* An 8- or 6-bit float. Magnitudes above `largest` are inf or NaN, as their mantissa says. */
typedef struct {
    int exponent_bits, mantissa_bits, largest;
} minifloat;

enum { NO_ACTIVATION, RELU, GELU, GELU_TANH, SILU };

/* out = activation(sums * rows[M,1] * columns[N] + bias[N]), as a `type`. Any may be absent. */
typedef struct {
    int wanted, integers, type, activation;
    nm_array rows, columns, bias;
} epilogue;

/* out[M,N] = a[M,K] @ B. */
typedef struct {
    int format, scale_type;
    minifloat element;
    nm_array a, b, out, scales, zero_points;
    ptrdiff_t group_size;
    epilogue epilogue;
} product;

/* Whether a group of B ends in the middle of a BLOCK. */
NM_INLINE int in_halves(const product *p) {
    return p->format == NVFP4 || (p->group_size < p->a.cols && p->group_size % BLOCK);
}

/* dst = src, for matrices of one shape. */
typedef struct {
    int from, to; /* FLOAT32, FLOAT16 or BFLOAT16; the same for a copy of any type */
    nm_array src, dst;
    _Atomic int overflowed;
} conversion;

typedef struct {
    int format;
    nm_array x, codes, scales, signs;
    _Atomic int failed; /* for want of memory */
} quantization;

typedef struct {
    const epilogue *epilogue;
    const nm_array *sums, *out;
} finishing;

/* From rows[N,K] of `bits` to the panels of block_layout.h, for vectors of `lanes`. */
typedef struct {
    int bits, lanes;
    nm_array rows, panels;
} packing;

/* Each row's best scores and their columns, from `start` columns so far and a block of the next. */
typedef struct {
    int integers;
    nm_array block, scores, indices;
    ptrdiff_t start;
} selection;

/* Those that return an int for a product give 0 if they are out of memory. */
typedef struct {
    int lanes;
    int (*multiply_rows)(const product *);     /* B is [N,K] */
    int (*multiply_blocks)(const product *);   /* B is in panels */
    void (*multiply_columns)(const product *); /* B is [K,N] */
    int (*convert_run)(int from, int to, const char *src, char *dst, ptrdiff_t count);
    nm_task quantize_rows, rotate_rows, finish_rows;
} kernels;

NM_HIDDEN extern const kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels,
    dotprod_kernels;

static inline const kernels *kernels_at(int level) {
#if NM_X86
    if (level >= NM_AVX2) return level >= NM_AVX512 ? &avx512_kernels : &avx2_kernels;
#elif NM_ARM
    if (level >= NM_NEON) return level >= NM_DOTPROD ? &dotprod_kernels : &neon_kernels;
#endif
    return &portable_kernels;
}

static inline const kernels *best_kernels(void) { return kernels_at(nm_shared->level); }

/* dst[cols,rows] = src[rows,cols].T, for items of 1, 2, 4 or 8 bytes. Strides are in bytes. */
NM_HIDDEN void transpose(void *dst, ptrdiff_t dst_stride, const void *src, ptrdiff_t src_stride,
                         ptrdiff_t rows, ptrdiff_t cols, int size);
/* dst has contiguous rows; src has contiguous rows or columns. */
NM_HIDDEN void convert(conversion *);
NM_HIDDEN void pack_b_panels(packing *);
/* A task over the rows of all the matrices of a selection. */
NM_HIDDEN void keep_best(void *context, ptrdiff_t begin, ptrdiff_t end);

#endif
