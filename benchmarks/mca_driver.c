/* One product on one thread, for mca.py to trace: driver ISA FORMAT fast|exact M K N.
 * The operands are zeros, on which no kernel takes a short cut. */
#include "linear/linear.h"

/* Each pass of a product starts here. The last one multiplies; any before it prepare A. */
__attribute__((noinline)) void run_pass(ptrdiff_t count, ptrdiff_t grain, nm_task task,
                                        void *context) {
    task(context, 0, count);
}

static nm_array zeros(ptrdiff_t rows, ptrdiff_t cols, ptrdiff_t itemsize) {
    enum { FRESH_PAGES = 1 << 20 }; /* which calloc need not clear */
    char *data = calloc(rows * cols * itemsize + FRESH_PAGES, 1);
    return (nm_array){data, rows, cols, cols * itemsize, itemsize, itemsize};
}

int main(int count, char **arguments) {
    static const char *const names[] = {[FLOAT16] = "float16", [AFFINE8] = "affine_int8",
                                        [AFFINE4] = "affine_int4", [FP4] = "mxfp4",
                                        [INT8] = "int8"};
    static const nm_runtime runtime = {.parallel_for = run_pass};
    if (count != 7) return 2;
    const kernels *chosen = strcmp(arguments[1], "neon") ? &dotprod_kernels : &neon_kernels;
    int format = INT8, fast = !strcmp(arguments[3], "fast");
    while (format >= 0 && !(names[format] && !strcmp(names[format], arguments[2]))) format--;
    if (format < 0) return 2;
    ptrdiff_t m = atol(arguments[4]), k = atol(arguments[5]), n = atol(arguments[6]);
    ptrdiff_t columns = fast ? PANEL : 1, bits = bits_of(format), size = NM_CEIL_DIV(bits, 8);
    product p = {format, format == FP4 ? E8M0 : FLOAT16, .group_size = is_scaled(format) ? 32 : k};
    p.a = zeros(m, k, is_integer(format) ? 1 : 4);
    p.b = zeros(n / columns, k * columns * bits / 8 / size, size);
    p.scales = zeros(n / columns, k / 32 * columns, format == FP4 ? 1 : 2);
    p.out = zeros(m, n, 4);
    nm_shared = &runtime;
    _exit(!(fast ? chosen->multiply_blocks : chosen->multiply_rows)(&p));
}
