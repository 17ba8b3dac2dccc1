/* Packs B for block_product.h. That only moves whole words, so it is the same for every format. */
#include "linear.h"

static void pack_range(void *context, ptrdiff_t begin, ptrdiff_t end) {
    const packing *p = context;
    const ptrdiff_t bytes = BLOCK * p->bits / 8, lanes = p->lanes;
    for (ptrdiff_t panel = begin; panel < end; panel++) {
        char *to = nm_row(&p->panels, panel);
        for (ptrdiff_t k = 0; k < p->rows.cols; k += bytes) {
            for (ptrdiff_t n = panel * PANEL; n < (panel + 1) * PANEL; n += lanes) {
                if (n + lanes <= p->rows.rows && k + bytes <= p->rows.cols) {
                    transpose(to, 4 * lanes, (char *)nm_row(&p->rows, n) + k, p->rows.row_stride,
                              lanes, bytes / 4, 4);
                } else {
                    char padded[PANEL][BLOCK] = {0};
                    for (ptrdiff_t i = 0; i < NM_MIN(lanes, p->rows.rows - n); i++)
                        memcpy(padded[i], (char *)nm_row(&p->rows, n + i) + k,
                               NM_MIN(bytes, p->rows.cols - k));
                    transpose(to, 4 * lanes, padded, sizeof *padded, lanes, bytes / 4, 4);
                }
                to += lanes * bytes;
            }
        }
    }
}

void pack_b_panels(packing *p) {
    nm_parallel_for(p->panels.rows, nm_grain(p->panels.cols), pack_range, p);
}
