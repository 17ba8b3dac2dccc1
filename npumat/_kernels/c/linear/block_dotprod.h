/* A full tile of block_product.h, with Arm's dot products. A Cortex-A76 issues few instructions a
 * cycle, and its stores and conversions take up vector units. So these sums stay in registers, and
 * one load brings a row's codes with both constants that turn its integer sums into floats. */

enum { CHUNK_BLOCKS = 32 }; /* this much of the tile stays in the first-level cache */

/* v30 starts as MAGIC, and v31 as -MAGIC times the scale, which leaves the scaled sum in v31. */
#define SDOT(word, a, lane) "sdot v30.4s, %[b" #word "].16b, " #a ".4b[" #lane "]\n"
#define ROW(lane, between_halves, before_scaling)                                 \
    __asm__("ld1 {v28.4s-v31.4s}, [%[codes]], #64\n"                              \
            SDOT(0, v28, 0) SDOT(1, v28, 1) SDOT(2, v28, 2) SDOT(3, v28, 3)       \
            between_halves                                                        \
            SDOT(4, v29, 0) SDOT(5, v29, 1) SDOT(6, v29, 2) SDOT(7, v29, 3)       \
            TO_FLOAT(lane) before_scaling                                         \
            "fmla %[sum].4s, v31.4s, %[last_scale].4s"                            \
            : [sum] "+&w"(sums[lane]), [codes] "+r"(*codes)                        \
            : [b0] "w"(w[0]), [b1] "w"(w[1]), [b2] "w"(w[2]), [b3] "w"(w[3]),     \
              [b4] "w"(w[4]), [b5] "w"(w[5]), [b6] "w"(w[6]), [b7] "w"(w[7]),     \
              [a_scales] "w"(a_scales), [last_scale] "w"(last_scale),             \
              [other] "w"(other), [totals] "w"(totals)                            \
            : "v28", "v29", "v30", "v31", "memory")
#define TO_FLOAT(lane) "fmla v31.4s, v30.4s, %[a_scales].s[" #lane "]\n"
#define ADD_TOTAL(to, lane) "fmla " to ".4s, %[other].4s, %[totals].s[" #lane "]\n"
#define START_AGAIN "ldp q30, q31, [%[codes], #-32]\n"
#define ANY_ROW(lane)                                                                    \
    if (kind == ZERO_POINTS)                                                             \
        ROW(lane, "", ADD_TOTAL("v31", lane));                                           \
    else if (kind == OFFSETS)                                                            \
        ROW(lane, ADD_TOTAL("%[sum]", lane), "");                                        \
    else if (kind == HALVES)                                                             \
        ROW(lane, TO_FLOAT(lane) "fmla %[sum].4s, v31.4s, %[other].4s\n" START_AGAIN, ""); \
    else                                                                                 \
        ROW(lane, "", "")

INLINE void dot_four_rows(int kind, vu a_scales, const float *a_totals, const int8_t **codes,
                          const b_block *b, vf scale, vf sums[4]) {
    const vu *w = b->codes[0];
    vu totals = kind == ZERO_POINTS || kind == OFFSETS ? load(a_totals) : a_scales;
    vf last_scale = kind == HALVES ? b->extra[0] : scale;
    vf other = kind == SYMMETRIC || kind == HALVES ? scale : b->extra[0];
    ANY_ROW(0);
    ANY_ROW(1);
    ANY_ROW(2);
    ANY_ROW(3);
}

#undef ANY_ROW
#undef START_AGAIN
#undef ADD_TOTAL
#undef TO_FLOAT
#undef ROW
#undef SDOT

INLINE void dot_full_tile(const block_job *j, int format, int kind, cursor start,
                          vf sums[][PANEL_VECTORS]) {
    const block_job fixed = *j; /* a copy, which the assembly cannot be thought to change */
    for (ptrdiff_t done = 0; done < j->blocks; done += CHUNK_BLOCKS) {
        cursor at = start;
        for (int v = 0; v < PANEL_VECTORS; v++) {
            vf column[BLOCK_ROWS], scale;
            UNROLLED for (int i = 0; i < BLOCK_ROWS; i++) column[i] = sums[i][v];
            at = start;
            for (int left = NM_MIN(CHUNK_BLOCKS, j->blocks - done); left; left--) {
                const int8_t *codes = (int8_t *)at.a;
                a_block a = a_block_at(at.a, BLOCK_ROWS);
                b_block b;
                load_group(format, fixed.scale_type, at.scales, v, 1, &scale);
                load_block(&fixed, format, kind, &at, v, 1, &b);
                UNROLLED for (int i = 0; i < BLOCK_ROWS; i += 8) {
                    vu first = load(a.scales + i), second = load(a.scales + i + 4); /* one ldp */
                    dot_four_rows(kind, first, a.totals + i, &codes, &b, scale, column + i);
                    dot_four_rows(kind, second, a.totals + i + 4, &codes, &b, scale, column + i + 4);
                }
                next_block(&fixed, format, kind, BLOCK_ROWS, &at);
            }
            UNROLLED for (int i = 0; i < BLOCK_ROWS; i++) sums[i][v] = column[i];
        }
        start = at;
    }
}
