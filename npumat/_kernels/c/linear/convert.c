/* Converts or copies a matrix, transposing it on the way if the two orders differ. */
#include "linear.h"

enum { CHUNK = 1 << 15, TILE_BYTES = 1 << 14 };

static void convert_run(conversion *c, const char *src, char *dst, ptrdiff_t count) {
    if (c->from == c->to)
        memcpy(dst, src, count * c->dst.itemsize);
    else if (best_kernels()->convert_run(c->from, c->to, src, dst, count))
        c->overflowed = 1;
}

static void convert_chunks(void *context, ptrdiff_t begin, ptrdiff_t end) {
    conversion *c = context;
    ptrdiff_t across = NM_CEIL_DIV(c->dst.cols, CHUNK);
    for (ptrdiff_t i = begin; i < end; i++) {
        ptrdiff_t row = i / across, col = i % across * CHUNK;
        convert_run(c, (char *)nm_row(&c->src, row) + col * c->src.itemsize,
                    (char *)nm_row(&c->dst, row) + col * c->dst.itemsize,
                    NM_MIN(CHUNK, c->dst.cols - col));
    }
}

/* The rows and columns of dst that one tile covers. */
static ptrdiff_t tile_rows(const conversion *c) { return c->dst.itemsize > 2 ? 64 : 128; }
static ptrdiff_t tile_cols(const conversion *c) {
    return TILE_BYTES / tile_rows(c) / c->dst.itemsize;
}

/* Tiles pass through two small buffers: lines a power of two apart would evict each other. */
static void transpose_tiles(void *context, ptrdiff_t begin, ptrdiff_t end) {
    conversion *c = context;
    char before[TILE_BYTES] __attribute__((aligned(64)));
    char after[TILE_BYTES] __attribute__((aligned(64)));
    const ptrdiff_t size = c->dst.itemsize, height = tile_rows(c), width = tile_cols(c);
    const ptrdiff_t across = NM_CEIL_DIV(c->dst.cols, width);
    for (ptrdiff_t tile = begin; tile < end; tile++) {
        ptrdiff_t top = tile / across * height, left = tile % across * width;
        ptrdiff_t rows = NM_MIN(height, c->dst.rows - top);
        ptrdiff_t cols = NM_MIN(width, c->dst.cols - left);
        for (ptrdiff_t i = 0; i < cols; i++) {
            const char *src = (char *)nm_row(&c->src, top) + (left + i) * c->src.col_stride;
            for (ptrdiff_t byte = 0; byte < rows * c->src.itemsize; byte += 64)
                __builtin_prefetch((void *)((uintptr_t)src + 16 * c->src.col_stride + byte));
            convert_run(c, src, before + i * height * size, rows);
        }
        transpose(after, width * size, before, height * size, cols, rows, size);
        for (ptrdiff_t i = 0; i < rows; i++)
            memcpy((char *)nm_row(&c->dst, top + i) + left * size, after + i * width * size,
                   cols * size);
    }
}

void convert(conversion *c) {
    nm_array *src = &c->src, *dst = &c->dst;
    if (!dst->rows || !dst->cols) return;
    if (src->col_stride != src->itemsize) {
        ptrdiff_t tiles = NM_CEIL_DIV(dst->rows, tile_rows(c));
        tiles *= NM_CEIL_DIV(dst->cols, tile_cols(c));
        nm_parallel_for(tiles, nm_grain(TILE_BYTES), transpose_tiles, c);
        return;
    }
    if (src->row_stride == src->cols * src->itemsize &&
        dst->row_stride == dst->cols * dst->itemsize)
        dst->cols *= dst->rows, dst->rows = 1;
    nm_parallel_for(dst->rows * NM_CEIL_DIV(dst->cols, CHUNK),
                    nm_grain(NM_MIN(dst->cols, CHUNK)), convert_chunks, c);
}
