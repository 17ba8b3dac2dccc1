/* Many rows of A: a blocked product of B and A.T. With A's rows across the lanes, B's words are
 * only ever broadcast, so B is decoded in the order in which it is stored and never repacked. */

enum {
    TILE_M = TILE_VECTORS * LANES,
    BLOCK_M = 160, /* rows of A whose BLOCK_WORDS stay in the second-level cache */
    BLOCK_WORDS = 256,
    BLOCK_STEPS = BLOCK_WORDS / STEP_WORDS,
    TILE_STRIDE = BLOCK_WORDS + 16, /* the extra line spreads rows over the cache's sets */
    SUMS_STRIDE = BLOCK_M + 16,
    BLOCK_TILES = 96 / TILE_N,
};

/* Packed A is panels of [words][TILE_M]. */
INLINE uint32_t *panel_at(const job *j, ptrdiff_t m, ptrdiff_t step) {
    return j->a + (m * j->steps + step * TILE_M) * STEP_WORDS;
}

APART void pack_panels(void *context, ptrdiff_t begin, ptrdiff_t end) {
    const job *j = context;
    uint32_t rows[TILE_M][TILE_STRIDE] __attribute__((aligned(64)));
    for (ptrdiff_t m = begin * TILE_M; m < end * TILE_M; m += TILE_M) {
        ptrdiff_t count = NM_MIN(TILE_M, j->rows - m);
        memset(rows + count, 0, (TILE_M - count) * sizeof *rows);
        for (ptrdiff_t step = 0; step < j->steps; step += BLOCK_STEPS) {
            ptrdiff_t steps = NM_MIN(BLOCK_STEPS, j->steps - step);
            for (ptrdiff_t i = 0; i < count; i++)
                pack_a(j->p, j->top + m + i, step, steps, rows[i]);
            transpose(panel_at(j, m, step), 4 * TILE_M, rows, sizeof *rows, TILE_M,
                      steps * STEP_WORDS, 4);
        }
        for (ptrdiff_t i = 0; i < TILE_M; i++)
            j->first_sums[m + i] = i < count ? first_sum(j->p, j->top + m + i) : 0;
    }
}

/* Steps first to end - 1 of TILE_N rows of B. Past the edge it repeats the last row. */
INLINE void decode_rows(const product *p, int format, ptrdiff_t n, ptrdiff_t first, ptrdiff_t end,
                        vu *tile) {
    const minifloat element = p->element;
    ptrdiff_t whole = NM_MIN(end, p->a.cols / step_length(format));
    ptrdiff_t per_group = steps_per_group(p, format), g = first / per_group;
    ptrdiff_t groups = (end - 1) / per_group - g + 1;
    window windows[TILE_N];
    for (int c = 0; c < TILE_N && is_scaled(format); c++)
        fill_window(p, NM_MIN(n + c, p->b.rows - 1), g, groups, &windows[c]);
    for (int c = 0; c < TILE_N; c++) {
        ptrdiff_t row = NM_MIN(n + c, p->b.rows - 1), step = first;
        const char *b = nm_row(&p->b, row);
        vu *out = tile + c * TILE_STRIDE / LANES;
        for (ptrdiff_t i = 0; step < whole; i++) {
            group current = open_group(format, &windows[c], i, 0);
            ptrdiff_t stop = NM_MIN(whole, (g + i + 1) * per_group);
            for (; step < stop; step++, out += 2)
                decode(format, element, b + step * step_bytes(format), current, out);
        }
        if (step < end) decode_last(p, row, out);
    }
}

APART void decode_tile(const product *p, ptrdiff_t n, ptrdiff_t step, ptrdiff_t end, vu *out) {
#define CALL(format) decode_rows(p, format, n, step, end, out)
    if (p->format == PAIRS)
        CALL(PAIRS);
    else
        WITH_FORMAT(p->format, CALL)
#undef CALL
}

/* Starts to load `count` rows of what decode_tile will read. */
INLINE void prefetch_rows(const product *p, ptrdiff_t n, ptrdiff_t count, ptrdiff_t step) {
    ptrdiff_t bytes = step_bytes(p->format);
    for (ptrdiff_t row = n; row < NM_MIN(n + count, p->b.rows); row++) {
        uintptr_t from = (uintptr_t)nm_row(&p->b, row) + step * bytes;
        for (int i = 0; i < BLOCK_STEPS * bytes; i += 64)
            __builtin_prefetch((void *)(from + i), 0, 2);
    }
}

INLINE void prefetch_out(const product *p, ptrdiff_t m, ptrdiff_t n) {
    if (n % 16 >= TILE_N) return; /* once for each line */
    for (ptrdiff_t row = m; row < NM_MIN(m + TILE_M, p->out.rows); row++)
        __builtin_prefetch((char *)nm_row(&p->out, row) + n * p->out.itemsize, 1, 2);
}

/* B_WORDS words of a row of B are loaded together. Arm multiplies by each lane where it is. */
#if ARM_LEVEL >= 1
enum { B_WORDS = LANES };
INLINE vu load_b_words(const uint32_t *b) { return load(b); }
INLINE vu accumulate_word(int format, vu a, vu b, int word, vu sums) {
    return is_integer(format) ? dot_lane_add(a, b, word, sums) : product_lane_add(a, b, word, sums);
}
#else
enum { B_WORDS = 1 };
INLINE vu load_b_words(const uint32_t *b) { return splat_word(*b); }
INLINE vu accumulate_word(int format, vu a, vu b, int word, vu sums) {
    return format == PAIRS ? pairs_add(a, b, sums) : accumulate(a, b, sums, is_integer(format));
}
#endif

/* sums[TILE_N][TILE_M] = b[TILE_N][words] @ a[words][TILE_M], plus `first` or else `sums` */
INLINE void outer_products(int format, int vectors, const uint32_t *a, const uint32_t *b,
                           ptrdiff_t words, const uint32_t *first, uint32_t (*sums)[SUMS_STRIDE]) {
    const int integers = is_integer(format);
    vu tile[TILE_N][TILE_VECTORS] = {0};
    for (const uint32_t *end = b + words; b < end; b += B_WORDS, a += B_WORDS * TILE_M) {
        vu x[B_WORDS * TILE_VECTORS];
        UNROLLED for (int i = 0; i < B_WORDS * TILE_VECTORS; i++) x[i] = load(a + i * LANES);
        UNROLLED for (int c = 0; c < TILE_N; c++) {
            vu y = load_b_words(b + c * TILE_STRIDE);
            UNROLLED for (int k = 0; k < B_WORDS; k++) {
                UNROLLED for (int v = 0; v < vectors; v++)
                    tile[c][v] = accumulate_word(format, x[k * TILE_VECTORS + v], y, k, tile[c][v]);
            }
        }
    }
    UNROLLED for (int c = 0; c < TILE_N; c++) {
        const uint32_t *before = first ? first : sums[c];
        UNROLLED for (int v = 0; v < vectors; v++)
            store(sums[c] + v * LANES, add_words(load(before + v * LANES), tile[c][v], integers));
    }
}

/* A last panel that is at most half full, with `rows` left, takes half the work. */
APART void multiply_tile(int format, ptrdiff_t rows, const uint32_t *a, const uint32_t *b,
                         ptrdiff_t words, const uint32_t *first, uint32_t *sums) {
#define CALL(format)                                                                     \
    (rows > TILE_M / 2 ? outer_products(format, TILE_VECTORS, a, b, words, first, (void *)sums) \
                       : outer_products(format, TILE_VECTORS / 2, a, b, words, first, (void *)sums))
    if (is_integer(format))
        CALL(INT8);
    else if (format == PAIRS)
        CALL(PAIRS);
    else
        CALL(FLOAT32);
#undef CALL
}

/* out[m : m + rows, n : n + columns], from sums[columns][rows], while those are in the cache. */
INLINE void write_block(const product *p, uint32_t (*sums)[SUMS_STRIDE], ptrdiff_t m, ptrdiff_t n,
                        ptrdiff_t rows, ptrdiff_t columns) {
    if (!p->epilogue.wanted) {
        transpose((char *)nm_row(&p->out, m) + 4 * n, p->out.row_stride, sums, sizeof *sums,
                  columns, rows, 4);
        return;
    }
    enum { RUNS = 16 };
    uint32_t runs[RUNS][BLOCK_TILES * TILE_N];
    for (ptrdiff_t top = 0; top < rows; top += RUNS) {
        ptrdiff_t count = NM_MIN(RUNS, rows - top);
        transpose(runs, sizeof *runs, *sums + top, sizeof *sums, columns, count, 4);
        for (ptrdiff_t i = 0; i < count; i++)
            finish_run(&p->epilogue, &p->out, 1, runs[i], m + top + i, n, columns);
    }
}

/* out[m : m + BLOCK_M, n : n + tiles * TILE_N] */
APART void multiply_block(const job *j, ptrdiff_t m, ptrdiff_t n, ptrdiff_t tiles) {
    const product *p = j->p;
    uint32_t sums[BLOCK_TILES * TILE_N][SUMS_STRIDE] __attribute__((aligned(64)));
    vu decoded[TILE_N * TILE_STRIDE / LANES];
    ptrdiff_t rows = NM_MIN(BLOCK_M, j->rows - m), panels = NM_CEIL_DIV(rows, TILE_M);
    ptrdiff_t share = NM_CEIL_DIV(TILE_N, panels);
    for (ptrdiff_t step = 0; step < j->steps; step += BLOCK_STEPS) {
        ptrdiff_t end = NM_MIN(j->steps, step + BLOCK_STEPS);
        for (ptrdiff_t c = 0; c < tiles * TILE_N; c += TILE_N) {
            int wraps = c + TILE_N == tiles * TILE_N;
            ptrdiff_t next = wraps ? n : n + c + TILE_N;
            decode_tile(p, n + c, step, end, decoded);
            for (int i = 0; i < TILE_N && p->format == PAIRS; i++) {
                if (has_small_pairs(decoded + i * TILE_STRIDE / LANES, 2 * (end - step)))
                    *j->too_small = 1;
            }
            for (ptrdiff_t i = 0; i < panels; i++) {
                prefetch_rows(p, next + i * share, share, wraps ? end : step);
                ptrdiff_t top = m + i * TILE_M;
                if (end == j->steps) prefetch_out(p, j->top + top, n + c);
                multiply_tile(p->format, j->rows - top, panel_at(j, top, step),
                              (uint32_t *)decoded, (end - step) * STEP_WORDS,
                              step ? NULL : j->first_sums + top, sums[c] + i * TILE_M);
            }
        }
    }
    write_block(p, sums, j->top + m, n, rows, NM_MIN(tiles * TILE_N, p->b.rows - n));
}

/* An item is one tile of B by one block of A. */
APART void multiply_tiles(void *context, ptrdiff_t begin, ptrdiff_t end) {
    const job *j = context;
    ptrdiff_t across = NM_CEIL_DIV(j->p->b.rows, TILE_N);
    while (begin < end) {
        ptrdiff_t tile = begin % across;
        ptrdiff_t tiles = NM_MIN(NM_MIN(end - begin, across - tile), BLOCK_TILES);
        multiply_block(j, begin / across * BLOCK_M, tile * TILE_N, tiles);
        begin += tiles;
    }
}

APART void multiply_many_rows(job *j) {
    ptrdiff_t panel_bytes = j->steps * STEP_WORDS * TILE_M * 4;
    ptrdiff_t panels = NM_CEIL_DIV(j->rows, TILE_M);
    nm_parallel_for(panels, nm_grain(panel_bytes), pack_panels, j);
    ptrdiff_t items = NM_CEIL_DIV(j->rows, BLOCK_M) * NM_CEIL_DIV(j->p->b.rows, TILE_N);
    ptrdiff_t grain = nm_grain(panel_bytes * NM_MIN(panels, BLOCK_M / TILE_M));
    nm_parallel_for(items, NM_ROUND_UP(grain, 2), multiply_tiles, j);
}
