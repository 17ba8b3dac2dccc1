/* A few rows of A: dot products along K, with B decoded in registers as it streams past. */

enum { STRIP = 4 }; /* rows of B that are read together */

/* Rows of packed A are a step apart from a power of two, to spare the cache's sets. */
INLINE ptrdiff_t few_stride(ptrdiff_t steps) { return (steps + 1) * STEP_WORDS; }

/* A single row has a sum for each half of the step, so that neither waits for the other. */
INLINE void dot_step(int format, int rows, int column, const uint32_t *const a[], ptrdiff_t step,
                     const vu b[2], vu sums[][STRIP]) {
    UNROLLED for (int half = 0; half < 2; half++) {
        UNROLLED for (int i = 0; i < rows; i++) {
            vu x = load(a[i] + step * STEP_WORDS + half * LANES);
            vu *sum = &sums[rows == 1 ? half : i][column];
            *sum = accumulate(x, b[half], *sum, is_integer(format));
        }
    }
}

/* out[m : m + rows, n : n + columns]. Past the edges it repeats the last row, and stores nothing. */
INLINE void dot_tile(const job *j, int format, int rows, int columns, ptrdiff_t m, ptrdiff_t n) {
    const product *p = j->p;
    const minifloat element = p->element;
    const uint32_t *a[4];
    const char *b[STRIP];
    ptrdiff_t b_row[STRIP];
    window windows[STRIP];
    vu sums[4][STRIP] = {0}, decoded[2];
    UNROLLED for (int i = 0; i < rows; i++)
        a[i] = j->a + NM_MIN(m + i, j->rows - 1) * few_stride(j->steps);
    UNROLLED for (int c = 0; c < columns; c++)
        b[c] = nm_row(&p->b, b_row[c] = NM_MIN(n + c, p->b.rows - 1));

    /* Rows are too short for the hardware to prefetch well, so the next ones are fetched here. */
    uintptr_t ahead = (uintptr_t)b[0] + STRIP * p->b.row_stride;
    ptrdiff_t whole = p->a.cols / step_length(format), per_group = steps_per_group(p, format);
    for (size_t step = 0, g = 0; step < (size_t)whole; g++) {
        group groups[STRIP];
        if (is_scaled(format) && g % WINDOW == 0) {
            UNROLLED for (int c = 0; c < columns; c++)
                fill_window(p, b_row[c], g, WINDOW, &windows[c]);
        }
        UNROLLED for (int c = 0; c < columns; c++)
            groups[c] = open_group(format, &windows[c], g % WINDOW);
        size_t end = NM_MIN((size_t)whole, step + per_group);
        do {
            UNROLLED for (int i = 0; i < columns * step_bytes(format); i += 64)
                __builtin_prefetch((void *)(ahead + i), 0, 2);
            ahead += columns * step_bytes(format);
            UNROLLED for (int c = 0; c < columns; c++) {
                decode(format, element, b[c] + step * step_bytes(format), groups[c], decoded);
                dot_step(format, rows, c, a, step, decoded, sums);
            }
        } while (++step < end);
    }
    if (whole < j->steps) {
        vu last[STRIP][2];
        for (int c = 0; c < columns; c++) decode_last(p, b_row[c], last[c]);
        UNROLLED for (int c = 0; c < columns; c++)
            dot_step(format, rows, c, a, whole, last[c], sums);
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int c = 0; c < columns; c++) {
            if (m + i >= j->rows || n + c >= p->b.rows) continue;
            if (rows == 1) sums[0][c] = add_words(sums[0][c], sums[1][c], is_integer(format));
            uint32_t sum = total(sums[i][c], is_integer(format)) + j->first_sums[m + i];
            memcpy((char *)nm_row(&p->out, m + i) + 4 * (n + c), &sum, 4);
        }
    }
}

INLINE void dot_strip(const job *j, int format, ptrdiff_t n) {
    ptrdiff_t m = 0;
    for (; j->rows - m > 2; m += 4) {
        for (int c = 0; c < STRIP; c += ROWS_BY_4) dot_tile(j, format, 4, ROWS_BY_4, m, n + c);
    }
    const int columns = is_scaled(format) ? ROWS_BY_4 : STRIP; /* scales take registers too */
    for (int c = 0; c < STRIP; c += columns) {
        if (j->rows - m == 2) dot_tile(j, format, 2, columns, m, n + c);
        if (j->rows - m == 1) dot_tile(j, format, 1, columns, m, n + c);
    }
}

APART void dot_strips(void *context, ptrdiff_t begin, ptrdiff_t end) {
    const job *j = context;
#define CALL(format) for (ptrdiff_t s = begin; s < end; s++) dot_strip(j, format, s * STRIP)
    WITH_FORMAT(j->p->format, CALL)
#undef CALL
}

APART void multiply_few_rows(job *j) {
    const product *p = j->p;
    for (ptrdiff_t i = 0; i < j->rows; i++) {
        pack_a(p, i, 0, j->steps, j->a + i * few_stride(j->steps));
        j->first_sums[i] = first_sum(p, i);
    }
    ptrdiff_t work = STRIP * j->steps * VECTOR_BYTES * NM_CEIL_DIV(j->rows, 2);
    nm_parallel_for(NM_CEIL_DIV(p->b.rows, STRIP), nm_grain(work), dot_strips, j);
}
