/* compute="fast": A is rounded to int8 in blocks of BLOCK, and meets B's codes in integer dot
 * products. B's columns lie across the lanes, so a block's sums are scaled a vector at a time. */

#include "block_layout.h"

enum { PREFETCH_BYTES = 2048 }; /* how far ahead B is fetched */

/* A product in progress: some rows of A, rounded. */
typedef struct {
    const product *p;
    ptrdiff_t top, rows, blocks, blocks_per_group, group_bytes;
    char *a;
    float *factors;
} block_job;

/* Where a pass along K has come to, in one tile of A and one panel of B. */
typedef struct {
    char *a;
    const char *b, *scales, *zero_points;
    ptrdiff_t left_in_group;
} cursor;

INLINE ptrdiff_t b_block_bytes(int format) { return PANEL * BLOCK * bits_of(format) / 8; }

INLINE void next_block(const block_job *j, int format, int asymmetric, int rows, cursor *at) {
    at->a += a_block_bytes(rows), at->b += b_block_bytes(format);
    if (--at->left_in_group) return;
    at->left_in_group = j->blocks_per_group;
    at->scales += j->group_bytes;
    if (asymmetric) at->zero_points += PANEL;
}

INLINE void load_group_as(int type, const char *from, int first, int count, vf scales[]) {
    const int size = type >= E8M0 ? 1 : bits_of(type) / 8;
    UNROLLED for (int v = 0; v < count; v++)
        scales[v] = load_scales(type, from + (first + v) * LANES * size);
}

/* The scales of `count` vectors of columns, from vector `first`. */
INLINE void load_group(int format, int type, const char *from, int first, int count, vf scales[]) {
    if (format == FP4)
        load_group_as(E8M0, from, first, count, scales);
    else if (__builtin_expect(type == FLOAT16, 1))
        load_group_as(FLOAT16, from, first, count, scales);
    else if (type == FLOAT32)
        load_group_as(FLOAT32, from, first, count, scales);
    else if (format == AFFINE4 || type == BFLOAT16)
        load_group_as(BFLOAT16, from, first, count, scales);
    else
        load_group_as(E8M0_64THS, from, first, count, scales);
}

/* One block of DOT_VECTORS vectors of columns, in registers. */
typedef struct {
    vu codes[DOT_VECTORS][BLOCK_DOTS];
    vf zero_points[DOT_VECTORS];
} b_block;

INLINE void load_block(int format, int asymmetric, const cursor *at, int first, int count,
                       b_block *b) {
    UNROLLED for (int v = 0; v < count; v++) {
        unpack_block(format, at->b + (first + v) * bits_of(format) * VECTOR_BYTES, b->codes[v]);
        if (asymmetric)
            b->zero_points[v] = to_float(load_i8(at->zero_points + (first + v) * LANES));
    }
}

/* Adds one block to sums[i : i + rows][first : first + DOT_VECTORS]. The dot products take turns,
 * because each step of one must wait for the step before. */
INLINE void add_block(int format, int asymmetric, a_block a, ptrdiff_t i, int rows,
                      const b_block *b, const vf scales[], int first, vf sums[][PANEL_VECTORS]) {
    partial dots[DOT_ROWS][DOT_VECTORS];
    UNROLLED for (int n = 0; n < rows * DOT_VECTORS; n++) {
        int32_t start = code_offset(format) ? a.starts[i + n / DOT_VECTORS] : 0;
        dots[n / DOT_VECTORS][n % DOT_VECTORS] = open_dot(start);
    }
    UNROLLED for (int word = 0; word < BLOCK_DOTS; word++) {
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int v = 0; v < DOT_VECTORS; v++)
                dot_word(format, word, a.codes[i + r], b->codes[v][word], &dots[r][v]);
        }
    }
    UNROLLED for (int n = 0; n < rows * DOT_VECTORS; n++) {
        const ptrdiff_t row = i + n / DOT_VECTORS, v = n % DOT_VECTORS;
        vf x = close_dot(dots[n / DOT_VECTORS][v]) * a.scales[row];
        if (asymmetric) x = multiply_add(b->zero_points[v], splat(a.totals[row]), x);
        sums[row][first + v] = multiply_add(x, scales[first + v], sums[row][first + v]);
    }
}

/* B is read once, in order. Each block is unpacked once, and then meets all of the tile's rows. */
INLINE void dot_rows(const block_job *j, int format, int asymmetric, int rows, cursor at,
                     vf sums[][PANEL_VECTORS]) {
    const int scale_type = j->p->scale_type;
    for (ptrdiff_t left = j->blocks; left; left--, next_block(j, format, asymmetric, rows, &at)) {
        vf scales[PANEL_VECTORS];
        UNROLLED for (int byte = 0; byte < b_block_bytes(format); byte += 64)
            __builtin_prefetch((void *)((uintptr_t)at.b + PREFETCH_BYTES + byte));
        __builtin_prefetch((void *)((uintptr_t)at.scales + 1024));
        if (asymmetric) __builtin_prefetch((void *)((uintptr_t)at.zero_points + 512));
        /* A type that is not known here is tested once. A known one is spared the registers. */
        if (format != FP4) load_group(format, scale_type, at.scales, 0, PANEL_VECTORS, scales);
        UNROLLED for (int first = 0; first < PANEL_VECTORS; first += DOT_VECTORS) {
            a_block a = a_block_at(at.a, rows);
            b_block b;
            ptrdiff_t i = 0;
            if (format == FP4) load_group(FP4, E8M0, at.scales, first, DOT_VECTORS, scales + first);
            load_block(format, asymmetric, &at, first, DOT_VECTORS, &b);
            for (; i + DOT_ROWS <= rows; i += DOT_ROWS)
                add_block(format, asymmetric, a, i, DOT_ROWS, &b, scales, first, sums);
            _Pragma("GCC unroll 1") for (; i < rows; i++)
                add_block(format, asymmetric, a, i, 1, &b, scales, first, sums);
        }
    }
}

#if ARM_LEVEL == 2
#include "block_dotprod.h"
#endif

INLINE void dot_panel_as(const block_job *j, int format, int asymmetric, int rows, cursor at,
                         vf sums[][PANEL_VECTORS]) {
    if (rows == 1) { /* its sums stay in registers */
        vf only[1][PANEL_VECTORS] = {0};
        dot_rows(j, format, asymmetric, 1, at, only);
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[0][v] = only[0][v];
        return;
    }
    memset(sums, 0, rows * sizeof *sums);
#if ARM_LEVEL == 2
    if (rows == BLOCK_ROWS) return dot_full_tile(j, format, asymmetric, at, sums);
#endif
    dot_rows(j, format, asymmetric, rows, at, sums);
}

APART void dot_panel(const block_job *j, int rows, cursor at, vf sums[restrict][PANEL_VECTORS]) {
#define CALL(format)                                         \
    (at.zero_points ? dot_panel_as(j, format, 1, rows, at, sums) \
                    : dot_panel_as(j, format, 0, rows, at, sums))
    if (j->p->format == FP4)
        dot_panel_as(j, FP4, 0, rows, at, sums);
    else if (j->p->format == AFFINE4)
        CALL(AFFINE4);
    else
        CALL(AFFINE8);
#undef CALL
}

INLINE char *a_tile(const block_job *j, ptrdiff_t m) { return j->a + j->blocks * a_block_bytes(m); }

APART void round_rows(void *context, ptrdiff_t begin, ptrdiff_t end) {
    const block_job *j = context;
    for (ptrdiff_t i = begin; i < end; i++) {
        ptrdiff_t m = i - i % BLOCK_ROWS;
        j->factors[i] = round_row(j->p->format, nm_row(&j->p->a, j->top + i), j->p->a.cols,
                                  a_tile(j, m), NM_MIN(BLOCK_ROWS, j->rows - m), i - m);
    }
}

/* Each panel meets all the rows of the slab while it is in the cache. */
APART void dot_panels(void *context, ptrdiff_t begin, ptrdiff_t end) {
    const block_job *j = context;
    const product *p = j->p;
    vf sums[BLOCK_ROWS][PANEL_VECTORS];
    const ptrdiff_t tiles = NM_CEIL_DIV(j->rows, BLOCK_ROWS);
    for (ptrdiff_t item = begin; item < end; item++) {
        ptrdiff_t panel = item / tiles, m = item % tiles * BLOCK_ROWS, n = panel * PANEL;
        int rows = NM_MIN(BLOCK_ROWS, j->rows - m);
        cursor at = {a_tile(j, m), nm_row(&p->b, panel), nm_row(&p->scales, panel),
                     p->zero_points.data ? nm_row(&p->zero_points, panel) : NULL,
                     j->blocks_per_group};
        dot_panel(j, rows, at, sums);
        for (int i = 0; i < rows; i++)
            finish_run(&p->epilogue, &p->out, j->factors[m + i], sums[i], j->top + m + i, n,
                       NM_MIN(PANEL, p->out.cols - n));
    }
}

/* A is rounded a slab at a time: about this much, which stays in the second-level cache. */
enum { BLOCK_SLAB_BYTES = 384 << 10 };

APART int multiply_blocks(const product *p) {
    block_job j = {p, .blocks = NM_CEIL_DIV(p->a.cols, BLOCK),
                   .blocks_per_group = NM_CEIL_DIV(p->group_size, BLOCK),
                   .group_bytes = PANEL * p->scales.itemsize};
    const ptrdiff_t row_bytes = j.blocks * a_block_bytes(1);
    ptrdiff_t slab = NM_MAX(BLOCK_SLAB_BYTES / row_bytes / BLOCK_ROWS, 1) * BLOCK_ROWS;
    slab = NM_MIN(slab, p->a.rows);
    char *memory = malloc(slab * (row_bytes + 4) + 64);
    if (!memory) return 0;
    j.a = memory + -(uintptr_t)memory % 64;
    j.factors = (float *)(j.a + slab * row_bytes);
    for (; j.top < p->a.rows; j.top += slab) {
        j.rows = NM_MIN(slab, p->a.rows - j.top);
        ptrdiff_t work = p->b.cols * NM_CEIL_DIV(NM_MIN(j.rows, BLOCK_ROWS), 2);
        nm_parallel_for(j.rows, nm_grain(16 * p->a.cols), round_rows, &j);
        nm_parallel_for(p->b.rows * NM_CEIL_DIV(j.rows, BLOCK_ROWS), nm_grain(4 * work), dot_panels,
                        &j);
    }
    free(memory);
    return 1;
}
