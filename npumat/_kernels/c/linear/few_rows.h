/* A few rows of A: dot products along K, with B decoded in registers as it streams past. */

enum { STRIP = 4 }; /* rows of B that are read together */

#if LANES == 16
#include "wide_int4.h"
#endif

/* Rows of packed A are a step apart from a power of two, to spare the cache's sets. */
INLINE ptrdiff_t few_stride(ptrdiff_t steps) { return (steps + 1) * STEP_WORDS; }

INLINE void dot_step(int format, int rows, int column, vu a[][2], const vu b[2], vu sums[][STRIP]) {
    UNROLLED for (int half = 0; half < 2; half++) {
        UNROLLED for (int i = 0; i < rows; i++)
            sums[i][column] = accumulate(a[i][half], b[half], sums[i][column], is_integer(format));
    }
}

INLINE void load_step(int rows, const uint32_t *const a[], ptrdiff_t step, vu x[][2]) {
    UNROLLED for (int i = 0; i < 2 * rows; i++)
        x[i / 2][i % 2] = load(a[i / 2] + step * STEP_WORDS + i % 2 * LANES);
}

/* out[m : m + rows, n : n + columns]. Past the edges it repeats the last row, and stores nothing.
 * With `scale_late`, for one row, each group's sum is scaled and not each of its weights. */
INLINE void dot_tile(const job *j, int format, int rows, int columns, int scale_late, ptrdiff_t m,
                     ptrdiff_t n) {
    const product *p = j->p;
    const minifloat element = p->element;
    const uint32_t *a[4];
    const char *b[STRIP];
    ptrdiff_t b_row[STRIP];
    window windows[STRIP];
    vu sums[4][STRIP] = {0}, x[4][2], decoded[2];
    UNROLLED for (int i = 0; i < rows; i++)
        a[i] = j->a + NM_MIN(m + i, j->rows - 1) * few_stride(j->steps);
    UNROLLED for (int c = 0; c < columns; c++)
        b[c] = nm_row(&p->b, b_row[c] = NM_MIN(n + c, p->b.rows - 1));

    /* Rows are too short for the hardware to prefetch well, so the next ones are fetched here.
     * Each pass over these rows fetches its share, which keeps the memory busy in all of them. */
    const size_t passes = rows == 1 ? 1 : NM_CEIL_DIV(j->rows, 4);
    uintptr_t ahead = (uintptr_t)b[0] + STRIP * p->b.row_stride;
    ahead += m / 4 * (columns * p->b.row_stride / (ptrdiff_t)passes);
    const int burst = rows == 1 && step_bytes(format) < 16 ? 2 : 1; /* steps to a prefetch */
    const size_t pace = NM_CEIL_DIV(columns * burst * step_bytes(format), passes);
    size_t whole = p->a.cols / step_length(format), per_group = steps_per_group(p, format);
    for (size_t step = 0, g = 0; step < whole; g++) {
        group groups[STRIP];
        vu unscaled[1][STRIP] = {0};
        if (is_scaled(format) && g % WINDOW == 0) {
            UNROLLED for (int c = 0; c < columns; c++)
                fill_window(p, b_row[c], g, WINDOW, &windows[c]);
        }
        UNROLLED for (int c = 0; c < columns; c++)
            groups[c] = open_group(format, &windows[c], g % WINDOW, scale_late);
        size_t end = NM_MIN(whole, step + per_group);
        do {
            UNROLLED for (int i = 0; i < columns * burst * step_bytes(format); i += 64)
                __builtin_prefetch((void *)(ahead + i), 0, 2);
            ahead += pace;
            UNROLLED for (int i = 0; i < burst; i++) {
                if (rows == 1) load_step(rows, a, step, x);
                UNROLLED for (int c = 0; c < columns; c++) {
                    decode(format, element, b[c] + step * step_bytes(format), groups[c], decoded);
                    if (rows > 1) load_step(rows, a, step, x);
                    dot_step(format, rows, c, x, decoded, scale_late ? unscaled : sums);
                }
                if (++step == end) break;
            }
        } while (step < end);
        UNROLLED for (int c = 0; c < columns * scale_late; c++) {
            vu scale = (vu)splat(windows[c].scale[g % WINDOW]);
            sums[0][c] = product_add(unscaled[0][c], scale, sums[0][c]);
        }
    }
    if (whole < (size_t)j->steps) {
        vu last[STRIP][2];
        for (int c = 0; c < columns; c++) decode_last(p, b_row[c], last[c]);
        load_step(rows, a, whole, x);
        UNROLLED for (int c = 0; c < columns; c++) dot_step(format, rows, c, x, last[c], sums);
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int c = 0; c < columns; c++) {
            if (m + i >= j->rows || n + c >= p->b.rows) continue;
            uint32_t sum = total(sums[i][c], is_integer(format)) + j->first_sums[m + i];
            memcpy((char *)nm_row(&p->out, m + i) + 4 * (n + c), &sum, 4);
        }
    }
}

INLINE void dot_strip(const job *j, int format, ptrdiff_t n) {
    /* A table of 16 values has the scale in it at no cost. */
    const int late = format == AFFINE8 || (format == AFFINE4 && LANES < 16);
    ptrdiff_t m = 0;
    for (; j->rows - m > 2; m += 4) {
        for (int c = 0; c < STRIP; c += ROWS_BY_4) dot_tile(j, format, 4, ROWS_BY_4, 0, m, n + c);
    }
    if (j->rows - m == 1 && (!late || j->scale_late)) {
        dot_tile(j, format, 1, STRIP, late, m, n);
    } else if (j->rows > m) {
        for (int c = 0; c < STRIP; c += ROWS_BY_4) dot_tile(j, format, 2, ROWS_BY_4, 0, m, n + c);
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
    ptrdiff_t strips = NM_CEIL_DIV(p->b.rows, STRIP);
    ptrdiff_t grain = nm_grain(STRIP * j->steps * VECTOR_BYTES * NM_CEIL_DIV(j->rows, 2));
#if LANES == 16
    if (suits_wide_int4(p)) {
        pack_wide_int4(j);
        nm_parallel_for(strips, grain, wide_int4_strips, j);
        return;
    }
#endif
    for (ptrdiff_t i = 0; i < j->rows; i++) {
        pack_a(p, i, 0, j->steps, j->a + i * few_stride(j->steps));
        j->first_sums[i] = first_sum(p, i);
    }
    const char *last_row = nm_row(&p->a, j->rows - 1);
    if (is_scaled(p->format) && j->rows % 4 == 1)
        j->scale_late = nm_float(peak_bits(FLOAT32, last_row, p->a.cols)) < 0x1p80f;
    nm_parallel_for(strips, grain, dot_strips, j);
}
