/* compute="fast": A is rounded to int8 in blocks of BLOCK, and meets B's codes in integer dot
 * products. B's columns lie across the lanes, so a block's sums are scaled a vector at a time. */

#include "block_layout.h"

enum { PREFETCH_BYTES = 2048 }; /* how far ahead B is fetched */

/* A product in progress: some rows of A, rounded. */
typedef struct {
    const product *p;
    ptrdiff_t top, rows, blocks, blocks_per_group, group_bytes;
    int scale_type;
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

INLINE void next_block(const block_job *j, int format, int kind, int rows, cursor *at) {
    at->a += a_block_bytes(rows), at->b += b_block_bytes(format);
    if (--at->left_in_group) return;
    at->left_in_group = j->blocks_per_group;
    at->scales += (kind == HALVES ? 2 : 1) * j->group_bytes;
    if (kind == ZERO_POINTS) at->zero_points += PANEL;
    if (kind == OFFSETS) at->zero_points += j->group_bytes;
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
    else if (format != NVFP4 && __builtin_expect(type == FLOAT16, 1))
        load_group_as(FLOAT16, from, first, count, scales);
    else if (format == NVFP4 || type == FLOAT32)
        load_group_as(FLOAT32, from, first, count, scales);
    else if (format != AFFINE8 || type == BFLOAT16)
        load_group_as(BFLOAT16, from, first, count, scales);
    else
        load_group_as(E8M0_64THS, from, first, count, scales);
}

/* One block of DOT_VECTORS vectors of columns, in registers. */
typedef struct {
    vu codes[DOT_VECTORS][BLOCK_DOTS];
    vf extra[DOT_VECTORS]; /* the zero points, the offsets, or the second scales */
} b_block;

INLINE void load_block(const block_job *j, int format, int kind, const cursor *at, int first,
                       int count, b_block *b) {
    UNROLLED for (int v = 0; v < count; v++) {
        unpack_block(format, at->b + (first + v) * bits_of(format) * VECTOR_BYTES, b->codes[v]);
        if (kind == ZERO_POINTS)
            b->extra[v] = to_float(load_i8(at->zero_points + (first + v) * LANES));
    }
    if (kind == OFFSETS || kind == HALVES) {
        const char *from = kind == HALVES ? at->scales + j->group_bytes : at->zero_points;
        load_group(format, j->scale_type, from, first, count, b->extra);
    }
}

/* Adds one block to sums[i : i + rows][first : first + DOT_VECTORS]. The dot products take turns,
 * because each step of one must wait for the step before. */
INLINE void add_block(int format, int kind, a_block a, ptrdiff_t i, int rows, const b_block *b,
                      const vf scales[], int first, vf sums[][PANEL_VECTORS]) {
    const int words = kind == HALVES ? BLOCK_DOTS / 2 : BLOCK_DOTS;
    UNROLLED for (int done = 0; done < BLOCK_DOTS; done += words) {
        const int32_t *starts = done ? a.second_starts : a.starts;
        partial dots[DOT_ROWS][DOT_VECTORS];
        UNROLLED for (int n = 0; n < rows * DOT_VECTORS; n++) {
            int32_t start = code_offset(format) ? starts[i + n / DOT_VECTORS] : 0;
            dots[n / DOT_VECTORS][n % DOT_VECTORS] = open_dot(start);
        }
        UNROLLED for (int word = done; word < done + words; word++) {
            UNROLLED for (int r = 0; r < rows; r++) {
                UNROLLED for (int v = 0; v < DOT_VECTORS; v++)
                    dot_word(format, word, a.codes[i + r], b->codes[v][word], &dots[r][v]);
            }
        }
        UNROLLED for (int n = 0; n < rows * DOT_VECTORS; n++) {
            const ptrdiff_t row = i + n / DOT_VECTORS, v = n % DOT_VECTORS;
            vf x = close_dot(dots[n / DOT_VECTORS][v]) * a.scales[row], sum = sums[row][first + v];
            if (kind == ZERO_POINTS) x = multiply_add(b->extra[v], splat(a.totals[row]), x);
            if (kind == OFFSETS) sum = multiply_add(b->extra[v], splat(a.totals[row]), sum);
            sums[row][first + v] = multiply_add(x, done ? b->extra[v] : scales[first + v], sum);
        }
    }
}

/* B is read once, in order. Each block is unpacked once, and then meets all of the tile's rows. */
INLINE void dot_rows(const block_job *j, int format, int kind, int rows, cursor at,
                     vf sums[][PANEL_VECTORS]) {
    const int scale_type = j->scale_type;
    const int scale_lines = kind == HALVES ? 4 : kind == OFFSETS ? 2 : 1; /* for a block, usually */
    for (ptrdiff_t left = j->blocks; left; left--, next_block(j, format, kind, rows, &at)) {
        vf scales[PANEL_VECTORS];
        UNROLLED for (int byte = 0; byte < b_block_bytes(format); byte += 64)
            __builtin_prefetch((void *)((uintptr_t)at.b + PREFETCH_BYTES + byte));
        UNROLLED for (int byte = 0; byte < 64 * scale_lines; byte += 64) {
            __builtin_prefetch((void *)((uintptr_t)at.scales + 1024 + byte));
            if (kind == ZERO_POINTS || kind == OFFSETS)
                __builtin_prefetch((void *)((uintptr_t)at.zero_points + 512 + byte));
        }
        /* A type that is not known here is tested once. A known one is spared the registers. */
        if (!is_fp4(format)) load_group(format, scale_type, at.scales, 0, PANEL_VECTORS, scales);
        UNROLLED for (int first = 0; first < PANEL_VECTORS; first += DOT_VECTORS) {
            a_block a = a_block_at(at.a, rows);
            b_block b;
            ptrdiff_t i = 0;
            if (is_fp4(format))
                load_group(format, scale_type, at.scales, first, DOT_VECTORS, scales + first);
            load_block(j, format, kind, &at, first, DOT_VECTORS, &b);
            for (; i + DOT_ROWS <= rows; i += DOT_ROWS)
                add_block(format, kind, a, i, DOT_ROWS, &b, scales, first, sums);
            _Pragma("GCC unroll 1") for (; i < rows; i++)
                add_block(format, kind, a, i, 1, &b, scales, first, sums);
        }
    }
}

#if ARM_LEVEL == 2
#include "block_dotprod.h"
#endif

INLINE void dot_panel_as(const block_job *j, int format, int kind, int rows, cursor at,
                         vf sums[][PANEL_VECTORS]) {
    if (rows == 1) { /* its sums stay in registers */
        vf only[1][PANEL_VECTORS] = {0};
        dot_rows(j, format, kind, 1, at, only);
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[0][v] = only[0][v];
        return;
    }
    memset(sums, 0, rows * sizeof *sums);
#if ARM_LEVEL == 2
    if (rows == BLOCK_ROWS) return dot_full_tile(j, format, kind, at, sums);
#endif
    dot_rows(j, format, kind, rows, at, sums);
}

/* Each is a function of its own: GCC takes several times as long over one that has them all. */
typedef void panel_product(const block_job *, int rows, cursor, vf sums[][PANEL_VECTORS]);
#define PANEL_PRODUCT(name, format, kind)                                                        \
    APART void name(const block_job *j, int rows, cursor at, vf sums[restrict][PANEL_VECTORS]) { \
        dot_panel_as(j, format, kind, rows, at, sums);                                           \
    }
PANEL_PRODUCT(int4_panel, AFFINE4, SYMMETRIC)
PANEL_PRODUCT(int4_zero_points_panel, AFFINE4, ZERO_POINTS)
PANEL_PRODUCT(int8_panel, AFFINE8, SYMMETRIC)
PANEL_PRODUCT(int8_zero_points_panel, AFFINE8, ZERO_POINTS)
PANEL_PRODUCT(int8_halves_panel, AFFINE8, HALVES)
PANEL_PRODUCT(uint4_panel, OFFSET4, OFFSETS)
PANEL_PRODUCT(uint8_panel, OFFSET8, OFFSETS)
PANEL_PRODUCT(mxfp4_panel, FP4, SYMMETRIC)
PANEL_PRODUCT(nvfp4_panel, NVFP4, HALVES)
#undef PANEL_PRODUCT

INLINE panel_product *panel_product_for(const product *p) {
    switch (p->format) {
        case OFFSET4: return uint4_panel;
        case OFFSET8: return uint8_panel;
        case FP4: return mxfp4_panel;
        case NVFP4: return nvfp4_panel;
        case AFFINE4: return p->zero_points.data ? int4_zero_points_panel : int4_panel;
    }
    if (in_halves(p)) return int8_halves_panel;
    return p->zero_points.data ? int8_zero_points_panel : int8_panel;
}

INLINE char *a_tile(const block_job *j, ptrdiff_t m) { return j->a + j->blocks * a_block_bytes(m); }

APART void round_rows(void *context, ptrdiff_t begin, ptrdiff_t end) {
    const block_job *j = context;
    for (ptrdiff_t i = begin; i < end; i++) {
        ptrdiff_t m = i - i % BLOCK_ROWS;
        j->factors[i] = round_row(j->p, nm_row(&j->p->a, j->top + i), a_tile(j, m),
                                  NM_MIN(BLOCK_ROWS, j->rows - m), i - m);
    }
}

/* Each panel meets all the rows of the slab while it is in the cache. */
APART void dot_panels(void *context, ptrdiff_t begin, ptrdiff_t end) {
    const block_job *j = context;
    const product *p = j->p;
    panel_product *dot_panel = panel_product_for(p);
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
                   .group_bytes = PANEL * p->scales.itemsize, .scale_type = p->scale_type};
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
