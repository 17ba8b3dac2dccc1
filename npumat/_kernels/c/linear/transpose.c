/* Transposes squares of 16 bytes a side, with the instructions that every CPU of a family has. */
#include "linear.h"

#if NM_X86
typedef __m128i bytes16;
#define ZIP(bits, a, b) (low ? _mm_unpacklo_epi##bits(a, b) : _mm_unpackhi_epi##bits(a, b))
#elif NM_ARM
typedef uint8x16_t bytes16;
typedef uint8x16_t lanes8;
typedef uint16x8_t lanes16;
typedef uint32x4_t lanes32;
typedef uint64x2_t lanes64;
#define ZIP(bits, a, b)                                                  \
    (bytes16)(low ? vzip1q_u##bits((lanes##bits)a, (lanes##bits)b) \
                  : vzip2q_u##bits((lanes##bits)a, (lanes##bits)b))
#endif

#ifdef ZIP
NM_INLINE bytes16 zip(bytes16 a, bytes16 b, int size, int low) {
    return size == 1 ? ZIP(8, a, b) : size == 2 ? ZIP(16, a, b) : size == 4 ? ZIP(32, a, b)
                                                                            : ZIP(64, a, b);
}

/* log2(side) perfect shuffles of the rows transpose them. */
NM_INLINE void transpose_square(char *dst, ptrdiff_t dst_stride, const char *src,
                                ptrdiff_t src_stride, int size) {
    const int side = 16 / size;
    bytes16 rows[2][16];
    int now = 0;
    for (int i = 0; i < side; i++) memcpy(&rows[0][i], src + i * src_stride, 16);
    _Pragma("GCC unroll 4") for (int width = 1; width < side; width *= 2, now ^= 1) {
        _Pragma("GCC unroll 16") for (int i = 0; i < side; i++)
            rows[!now][i] = zip(rows[now][i / 2], rows[now][i / 2 + side / 2], size, i % 2 == 0);
    }
    for (int i = 0; i < side; i++) memcpy(dst + i * dst_stride, &rows[now][i], 16);
}
#endif

NM_INLINE void transpose_items(char *dst, ptrdiff_t dst_stride, const char *src,
                               ptrdiff_t src_stride, ptrdiff_t rows, ptrdiff_t cols, int size) {
    ptrdiff_t done_rows = 0, done_cols = 0;
#ifdef ZIP
    const int side = 16 / size;
    done_rows = rows / side * side, done_cols = cols / side * side;
    for (ptrdiff_t c = 0; c < done_cols; c += side) {
        for (ptrdiff_t r = 0; r < done_rows; r += side)
            transpose_square(dst + c * dst_stride + r * size, dst_stride,
                             src + r * src_stride + c * size, src_stride, size);
    }
#endif
    for (ptrdiff_t c = 0; c < cols; c++) {
        for (ptrdiff_t r = c < done_cols ? done_rows : 0; r < rows; r++)
            memcpy(dst + c * dst_stride + r * size, src + r * src_stride + c * size, size);
    }
}

void transpose(void *dst, ptrdiff_t dst_stride, const void *src, ptrdiff_t src_stride,
               ptrdiff_t rows, ptrdiff_t cols, int size) {
    if (size == 1) transpose_items(dst, dst_stride, src, src_stride, rows, cols, 1);
    if (size == 2) transpose_items(dst, dst_stride, src, src_stride, rows, cols, 2);
    if (size == 4) transpose_items(dst, dst_stride, src, src_stride, rows, cols, 4);
    if (size == 8) transpose_items(dst, dst_stride, src, src_stride, rows, cols, 8);
}
