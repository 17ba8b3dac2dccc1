/* Compiles every kernel for one instruction set, as the table called KERNELS. */
#include "decode.h"

#include "pairs.h"

#include "columns.h"
#include "elementwise.h"

#include "activation.h"
#include "epilogue.h"

#include "block_product.h"
#include "few_rows.h"
#include "many_rows.h"
#include "rotate.h"

/* A is packed about this much at a time, or BLOCK_M rows if that is more. */
enum { SLAB_BYTES = 4 << 20 };

APART int multiply_slabs(const product *p, _Atomic int *too_small) {
    job j = {p, .steps = NM_CEIL_DIV(p->a.cols, step_length(p->format)), .too_small = too_small};
    int few = p->a.rows <= FEW_ROWS;
    ptrdiff_t words = few_stride(j.steps);
    ptrdiff_t slab = NM_ROUND_UP(1 + SLAB_BYTES / (4 * words), BLOCK_M);
    slab = few ? p->a.rows : NM_MIN(slab, NM_ROUND_UP(p->a.rows, TILE_M));
    char *memory = malloc(4 * slab * (words + 1) + 64);
    if (!memory) return 0;
    j.a = (uint32_t *)(memory + -(uintptr_t)memory % 64);
    j.first_sums = j.a + slab * words;
    for (; j.top < p->a.rows; j.top += slab) {
        j.rows = NM_MIN(slab, p->a.rows - j.top);
        (few ? multiply_few_rows : multiply_many_rows)(&j);
    }
    free(memory);
    return 1;
}

/* A few rows' sums come one at a time, so they are gathered first. They fit in the cache. */
APART int multiply_then_finish(const product *p) {
    product plain = *p;
    plain.out.itemsize = 4, plain.out.row_stride = 4 * p->out.cols;
    plain.out.data = malloc(p->out.rows * plain.out.row_stride);
    int done = plain.out.data && multiply_slabs(&plain, NULL);
    if (done) finish_rows(&(finishing){&p->epilogue, &plain.out, &p->out}, 0, p->out.rows);
    free(plain.out.data);
    return done;
}

APART int multiply_rows(const product *p) {
    if (p->epilogue.wanted && p->a.rows <= FEW_ROWS) return multiply_then_finish(p);
    if (p->format == BFLOAT16 && p->a.rows > FEW_ROWS && suits_pairs(&p->a)) {
        product paired = *p;
        _Atomic int too_small = 0;
        paired.format = PAIRS;
        if (multiply_slabs(&paired, &too_small) && !too_small) return 1;
    }
    return multiply_slabs(p, NULL);
}

const kernels KERNELS = {LANES,       multiply_rows, multiply_blocks, multiply_columns,
                         convert_run, quantize_rows, rotate_rows,     finish_rows};
