/* The tiled layouts of Rockchip's NPUs. rknpu/_host/layout.py describes them. */
#ifndef NPUMAT_LAYOUT_H
#define NPUMAT_LAYOUT_H

#include "common.h"

/* Moves the corner of a C buffer into the rows of a result. */
typedef struct {
    const char *c;
    ptrdiff_t group, m, n, itemsize;
    char *out;
    ptrdiff_t rows, cols, row_stride;
    int add, is_float;
} unpacking;

/* An A buffer of `m` rows and `k` columns. */
typedef struct {
    char *out;
    ptrdiff_t m, k, group, itemsize;
    int nibbles;
} a_buffer;

/* Each completes the description of a buffer from its array, or sets a ValueError. */
NM_HIDDEN int describe_a(a_buffer *buffer, const nm_array *out);
NM_HIDDEN int describe_c(unpacking *job, const nm_array *c);

/* Returns whether `a` is float16 with NaN or inf. */
NM_HIDDEN int pack_a(const nm_array *a, const a_buffer *buffer);
NM_HIDDEN void unpack(const unpacking *job);

/* What follows the sums of a tile. Each pointer may be NULL. */
typedef struct {
    const float *rows, *columns, *bias;
    char *rounded;
    ptrdiff_t rounded_stride;
    int is_bfloat;
} scaling;

/* Turns the sums in the job's part of the result into float32 sums * rows * columns + bias, and
 * rounds those to 16 bits. */
NM_HIDDEN void scale(const unpacking *job, const scaling *by);

NM_HIDDEN PyObject *py_pack_a(PyObject *self, PyObject *args);
NM_HIDDEN PyObject *py_pack_b(PyObject *self, PyObject *args);
NM_HIDDEN PyObject *py_unpack_c(PyObject *self, PyObject *args);
NM_HIDDEN PyObject *py_compile(PyObject *self, PyObject *args);
NM_HIDDEN PyObject *py_dispatcher(PyObject *self, PyObject *args);
NM_HIDDEN PyObject *py_run(PyObject *self, PyObject *const *args, Py_ssize_t count);

static inline int require(int holds, const char *message) {
    if (!holds) PyErr_SetString(PyExc_ValueError, message);
    return holds;
}

/* Whether `out` is exactly `rows` by `cols` elements, with no overflow on the way. */
static inline int holds_exactly(const nm_array *out, ptrdiff_t rows, ptrdiff_t cols,
                                ptrdiff_t itemsize, int nibbles) {
    ptrdiff_t bytes;
    return nm_check(out, "out", 1, -1, 1, NM_DENSE) &&
           require(itemsize == 1 || (itemsize == 2 && !nibbles), "the item size is unsupported") &&
           require(!__builtin_mul_overflow(rows, cols, &bytes) &&
                       !__builtin_mul_overflow(bytes, itemsize, &bytes) &&
                       bytes >> nibbles == out->cols,
                   "out has the wrong size");
}

/* Whether some float16 has every bit of its exponent set: adding 1 to that carries into the sign. */
NM_INLINE int has_non_finite(const char *halves, ptrdiff_t bytes) {
    uint16_t carries = 0;
    for (ptrdiff_t i = 0; i < bytes; i += 2) {
        uint16_t half;
        memcpy(&half, halves + i, 2);
        carries |= (uint16_t)((half & 0x7c00) + 0x400);
    }
    return carries >> 15;
}

/* 32 values to 16 bytes. */
NM_INLINE void pack_nibbles(char *to, const char *from) {
#if NM_ARM
    uint8x16x2_t pairs = vld2q_u8((const uint8_t *)from);
    vst1q_u8((uint8_t *)to, vsliq_n_u8(pairs.val[0], pairs.val[1], 4));
#elif NM_X86
    __m128i halves[2];
    for (int i = 0; i < 2; i++) {
        __m128i x = _mm_and_si128(_mm_loadu_si128((const __m128i *)from + i), _mm_set1_epi8(15));
        halves[i] = _mm_and_si128(_mm_or_si128(x, _mm_srli_epi16(x, 4)), _mm_set1_epi16(255));
    }
    _mm_storeu_si128((__m128i *)to, _mm_packus_epi16(halves[0], halves[1]));
#else
    for (int i = 0; i < 16; i++) to[i] = (from[2 * i] & 15) | (from[2 * i + 1] & 15) << 4;
#endif
}

#endif
