/* Checks the arguments of each kernel, and runs it without the GIL. */
#include "linear.h"

/* A job on a few elements takes less time than letting go of the GIL is worth. */
#define WITHOUT_GIL(elements, statement)                                    \
    {                                                                       \
        PyThreadState *state = (elements) > 8192 ? PyEval_SaveThread() : 0; \
        statement;                                                          \
        if (state) PyEval_RestoreThread(state);                             \
    }

typedef struct {
    const char *name;
    int format, mx_scales;
    minifloat element;
} named_format;

static const named_format FORMATS[] = {
    {"float32", FLOAT32},
    {"float16", FLOAT16},
    {"bfloat16", BFLOAT16},
    {"int8", INT8},
    {"int4", INT4},
    {"affine_int4", AFFINE4},
    {"affine_int8", AFFINE8},
    {"offset_uint4", OFFSET4},
    {"offset_uint8", OFFSET8},
    {"nvfp4", NVFP4},
    {"mxfp4_e2m1", FP4, E8M0},
    {"mxint8", AFFINE8, E8M0_64THS},
    {"mxfp8_e4m3", MINIFLOAT, E8M0, {4, 3, 0x7e}},
    {"mxfp8_e5m2", MINIFLOAT, E8M0, {5, 2, 0x7b}},
    {"mxfp6_e2m3", MINIFLOAT, E8M0, {2, 3, 0x1f}},
    {"mxfp6_e3m2", MINIFLOAT, E8M0, {3, 2, 0x1f}},
};
/* How many of the first FORMATS are floats, plain arrays, and anything. */
enum { FLOATS = 3, PLAIN = 4, ALL = sizeof FORMATS / sizeof *FORMATS };

static const named_format *find_format(const char *name, int among) {
    for (int i = 0; i < among; i++) {
        if (!strcmp(name, FORMATS[i].name)) return &FORMATS[i];
    }
    PyErr_Format(PyExc_ValueError, "this kernel cannot take '%s'", name);
    return NULL;
}

static int find_float(const char *name, int *format) {
    const named_format *found = find_format(name, FLOATS);
    if (found) *format = found->format;
    return found != NULL;
}

static int require(int condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

/* For METH_FASTCALL, which small products repay: the first of `expected` arguments, a type. */
#define FAST(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL
static const char *first_name(PyObject *const *args, Py_ssize_t count, Py_ssize_t expected) {
    return require(count == expected, "wrong number of arguments") ? PyUnicode_AsUTF8(*args) : NULL;
}

/* A converter for PyArg_ParseTuple's "O&": the name of an activation, or None. */
static int parse_activation(PyObject *object, void *to) {
    static const char *names[] = {
        [RELU] = "relu", [GELU] = "gelu", [GELU_TANH] = "gelu_tanh", [SILU] = "silu"};
    int *activation = to;
    if (object == Py_None) return 1;
    for (*activation = RELU; *activation <= SILU && PyUnicode_Check(object); ++*activation) {
        if (!PyUnicode_CompareWithASCIIString(object, names[*activation])) return 1;
    }
    return require(0, "there is no such activation");
}

/* Likewise: (type, rows, columns, bias, activation), or None. */
static int parse_epilogue(PyObject *object, void *to) {
    epilogue *e = to;
    const char *type;
    e->wanted = object != Py_None;
    return !e->wanted ||
           (require(PyTuple_Check(object), "an epilogue is a tuple") &&
            PyArg_ParseTuple(object, "sO&O&O&|O&", &type, nm_optional, &e->rows, nm_optional,
                             &e->columns, nm_optional, &e->bias, parse_activation,
                             &e->activation) &&
            find_float(type, &e->type));
}

static int check_out(const epilogue *e, const nm_array *out, ptrdiff_t rows, ptrdiff_t cols) {
    return nm_check(out, "out", rows, cols, bits_of(e->type) / 8, NM_ROWS) &&
           nm_check(&e->rows, "rows", 1, out->rows, 4, NM_ROWS) &&
           nm_check(&e->columns, "columns", 1, out->cols, 4, NM_ROWS) &&
           nm_check(&e->bias, "bias", 1, out->cols, 4, NM_ROWS);
}

/* Whether the scales can be applied one after the other, with no overflow between them. */
static int is_moderate(const epilogue *e) {
    return nm_are_moderate(&e->rows) && nm_are_moderate(&e->columns);
}

static void release_epilogue(epilogue *e) {
    nm_release(&e->rows), nm_release(&e->columns), nm_release(&e->bias);
}

static int check_a_and_out(product *p, const named_format *found) {
    if (!found) return 0;
    p->format = found->format;
    p->element = found->element;
    p->epilogue.integers = is_integer(p->format);
    return require(p->a.rows && p->a.cols && p->out.cols, "no size may be zero") &&
           nm_check(&p->a, "a", -1, -1, is_integer(p->format) ? 1 : 4, NM_ROWS) &&
           check_out(&p->epilogue, &p->out, p->a.rows, -1);
}

static int check_product(product *p, const named_format *found, int by_rows) {
    if (!check_a_and_out(p, found)) return 0;
    ptrdiff_t k = p->a.cols, n = p->out.cols, bits = bits_of(p->format);
    return nm_check(&p->b, "b", by_rows ? n : k, !by_rows ? n : bits == 4 ? (k + 1) / 2 : k,
                    NM_CEIL_DIV(bits, 8), NM_ROWS);
}

/* Each row of b, and so of the scales, has `columns` of B. */
static int check_groups(product *p, const named_format *found, const char *scale_type,
                        int columns) {
    ptrdiff_t k = p->a.cols, size = p->group_size;
    p->group_size = k;
    if (!is_scaled(p->format)) return 1;
    p->scale_type = found->mx_scales;
    if (!found->mx_scales && !find_float(scale_type, &p->scale_type)) return 0;
    ptrdiff_t fixed = found->mx_scales ? MX_GROUP : p->format == NVFP4 ? HALF_GROUP : 0;
    int regular = fixed ? size == fixed || (k <= size && size < fixed)
                        : size >= k || (size > 0 && size % HALF_GROUP == 0);
    if (!require(regular, "group_size does not suit the kernels")) return 0;
    p->group_size = NM_MIN(size, k);
    ptrdiff_t groups = NM_CEIL_DIV(k, p->group_size);
    ptrdiff_t items = (columns > 1 && in_halves(p) ? NM_ROUND_UP(groups, 2) : groups) * columns;
    int layout = columns > 1 ? NM_ROWS : NM_STRIDED;
    ptrdiff_t scale_bytes = found->mx_scales ? 1 : bits_of(p->scale_type) / 8;
    return require(p->scales.data != NULL, "scales are missing") &&
           require(p->zero_points.data || !has_offsets(p->format), "offsets are missing") &&
           require(p->format != NVFP4 || p->scale_type == FLOAT32, "nvfp4 has float32 scales") &&
           nm_check(&p->scales, "scales", p->b.rows, items, scale_bytes, layout) &&
           nm_check(&p->zero_points, "zero_points", p->b.rows, items,
                    has_offsets(p->format) ? scale_bytes : 1, layout);
}

static int check_halves(const product *p) {
    int int8 = p->format == AFFINE8 && p->group_size == HALF_GROUP && !p->zero_points.data;
    return require(!in_halves(p) || int8 || p->format == NVFP4, "these groups do not suit blocks");
}

static PyObject *close_product(product *p, PyObject *result) {
    nm_release(&p->a), nm_release(&p->b), nm_release(&p->out);
    nm_release(&p->scales), nm_release(&p->zero_points), release_epilogue(&p->epilogue);
    return Py_XNewRef(result);
}

static const kernels *kernels_for(const product *p) {
#if NM_X86 /* One row by 16-bit floats waits on the caches, which feed narrower loads faster. */
    if (nm_has(NM_AVX2) && p->a.rows == 1 && bits_of(p->format) == 16) return &avx2_kernels;
    if (nm_has(NM_AVX2) && in_halves(p)) return &avx2_kernels; /* a wider step spans two groups */
#endif
    return best_kernels();
}

static PyObject *run_product(product *p, int (*multiply)(const product *)) {
    int done;
    if (!is_moderate(&p->epilogue)) return Py_False;
    WITHOUT_GIL(p->a.rows * p->a.cols * p->out.cols, done = multiply(p))
    return done ? Py_True : PyErr_NoMemory();
}

static PyObject *py_multiply_rows(PyObject *self, PyObject *args) {
    product p = {0};
    const char *name, *scale_type = "";
    const named_format *found;
    int ok = PyArg_ParseTuple(args, "O&O&O&sO&|O&sO&n", nm_input, &p.a, nm_output, &p.out,
                              parse_epilogue, &p.epilogue, &name, nm_input, &p.b, nm_optional,
                              &p.scales, &scale_type, nm_optional, &p.zero_points, &p.group_size) &&
             check_product(&p, found = find_format(name, ALL), 1) &&
             check_groups(&p, found, scale_type, 1);
    return close_product(&p, ok ? run_product(&p, kernels_for(&p)->multiply_rows) : NULL);
}

static int check_panels(const nm_array *panels, ptrdiff_t n, ptrdiff_t row_bytes, int bits) {
    ptrdiff_t panel_bytes = NM_ROUND_UP(row_bytes, BLOCK * bits / 8) * PANEL;
    return nm_check(panels, "panels", NM_CEIL_DIV(n, PANEL), panel_bytes, 1, NM_ROWS);
}

/* The kernels that read panels of `lanes`. Those may have been packed at another level. */
static const kernels *kernels_for_lanes(int lanes) {
    if (best_kernels()->lanes == lanes) return best_kernels();
    for (int level = nm_shared->best_level; level >= 0; level--) {
        if (kernels_at(level)->lanes == lanes) return kernels_at(level);
    }
    PyErr_Format(PyExc_ValueError, "this CPU has no vectors of %d lanes", lanes);
    return NULL;
}

static PyObject *py_multiply_blocks(PyObject *self, PyObject *args) {
    product p = {0};
    const char *name, *scale_type;
    const named_format *found;
    const kernels *chosen;
    int lanes;
    int ok = PyArg_ParseTuple(args, "O&O&O&sO&O&sO&ni", nm_input, &p.a, nm_output, &p.out,
                              parse_epilogue, &p.epilogue, &name, nm_input, &p.b, nm_input,
                              &p.scales, &scale_type, nm_optional, &p.zero_points, &p.group_size,
                              &lanes) &&
             check_a_and_out(&p, found = find_format(name, ALL)) &&
             require(is_scaled(p.format) && p.format != MINIFLOAT, "these are no integer codes") &&
             check_panels(&p.b, p.out.cols, NM_CEIL_DIV(p.a.cols * bits_of(p.format), 8),
                          bits_of(p.format)) &&
             check_groups(&p, found, scale_type, PANEL) && check_halves(&p) &&
             (chosen = kernels_for_lanes(lanes));
    return close_product(&p, ok ? run_product(&p, chosen->multiply_blocks) : NULL);
}

static PyObject *py_pack_panels(PyObject *self, PyObject *args) {
    packing p = {.lanes = best_kernels()->lanes};
    int ok = PyArg_ParseTuple(args, "iO&O&", &p.bits, nm_input, &p.rows, nm_output, &p.panels) &&
             require(p.bits == 4 || p.bits == 8, "codes have 4 or 8 bits") &&
             nm_check(&p.rows, "b", -1, -1, 1, NM_ROWS) &&
             check_panels(&p.panels, p.rows.rows, p.rows.cols, p.bits);
    if (ok) WITHOUT_GIL(p.rows.rows * p.rows.cols, pack_b_panels(&p))
    nm_release(&p.rows), nm_release(&p.panels);
    return ok ? PyLong_FromLong(p.lanes) : NULL;
}

typedef struct {
    product first;
    int by_rows;
    _Atomic int failed;
} batch;

static void multiply_matrices(void *context, ptrdiff_t begin, ptrdiff_t end) {
    batch *all = context;
    product p = all->first;
    for (ptrdiff_t i = begin; i < end; i++) {
        p.a.data = all->first.a.data + i * p.a.matrix_stride;
        p.b.data = all->first.b.data + i * p.b.matrix_stride;
        p.out.data = all->first.out.data + i * p.out.matrix_stride;
        if (!all->by_rows)
            best_kernels()->multiply_columns(&p);
        else if (!kernels_for(&p)->multiply_rows(&p))
            all->failed = 1;
    }
}

static PyObject *py_multiply_dense(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    batch all = {0};
    product *p = &all.first;
    nm_array *a = &p->a, *b = &p->b;
    const char *name = first_name(args, count, 4);
    if (!(name && nm_acquire(args[1], a, PyBUF_STRIDES, 3) &&
          nm_acquire(args[2], b, PyBUF_STRIDES, 3) && nm_acquire(args[3], &p->out, PyBUF_STRIDED, 3)))
        return close_product(p, NULL);
    all.by_rows = b->col_stride == b->itemsize;
    if (!all.by_rows) { /* view it as [K,N] */
        ptrdiff_t n = b->rows, along_n = n > 1 ? b->row_stride : b->itemsize;
        b->rows = b->cols, b->row_stride = b->col_stride, b->cols = n, b->col_stride = along_n;
    }
    if (a->col_stride != a->itemsize || b->col_stride != b->itemsize)
        return close_product(p, Py_False);
    p->group_size = a->cols;
    if (!(require(a->matrices == p->out.matrices && b->matrices == a->matrices, "batches differ") &&
          check_product(p, find_format(name, PLAIN), all.by_rows)))
        return close_product(p, NULL);
    ptrdiff_t work = a->rows * b->rows * b->cols + 256, n = a->matrices;
    WITHOUT_GIL(n * work, nm_parallel_for(n, nm_grain(4 * work), multiply_matrices, &all))
    return close_product(p, all.failed ? PyErr_NoMemory() : Py_True);
}

static PyObject *py_convert(PyObject *self, PyObject *args) {
    conversion c = {0};
    const char *from, *to;
    int ok = PyArg_ParseTuple(args, "sO&sO&", &from, nm_input, &c.src, &to, nm_output, &c.dst);
    int copy = ok && !strcmp(from, to);
    ptrdiff_t size = c.src.itemsize;
    ok = ok && (copy || (find_float(from, &c.from) && find_float(to, &c.to))) &&
         require(size == 1 || size == 2 || size == 4 || size == 8, "x has the wrong item size") &&
         nm_check(&c.src, "x", -1, -1, copy ? size : bits_of(c.from) / 8,
                  c.src.row_stride == size ? NM_STRIDED : NM_ROWS) &&
         nm_check(&c.dst, "out", c.src.rows, c.src.cols, copy ? size : bits_of(c.to) / 8, NM_ROWS);
    if (ok) WITHOUT_GIL(c.src.rows * c.src.cols, convert(&c))
    nm_release(&c.src), nm_release(&c.dst);
    return ok ? PyBool_FromLong(c.overflowed) : NULL;
}

static PyObject *py_quantize_rows(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    quantization q = {0};
    const char *name = first_name(args, count, 5);
    int ok = name && nm_input(args[1], &q.x) && nm_output(args[2], &q.codes) &&
             nm_output(args[3], &q.scales) && nm_optional(args[4], &q.signs) &&
             find_float(name, &q.format) &&
             nm_check(&q.x, "x", -1, -1, bits_of(q.format) / 8, NM_ROWS) &&
             nm_check(&q.codes, "codes", q.x.rows, q.x.cols, 1, NM_ROWS) &&
             nm_check(&q.scales, "scales", 1, q.x.rows, 4, NM_ROWS) &&
             nm_check(&q.signs, "signs", 1, -1, 4, NM_ROWS);
    ptrdiff_t m = q.x.rows, k = q.x.cols, size = q.signs.cols;
    int rotates = q.signs.view.obj != NULL;
    ok = ok && require(!rotates || (0 < size && size <= k && !(size & (size - 1))),
                       "a rotation is a power of two long, and no longer than a row");
    nm_task task = rotates ? best_kernels()->rotate_rows : best_kernels()->quantize_rows;
    if (ok) WITHOUT_GIL(m * k, nm_parallel_for(m, nm_grain((rotates ? 8 : 2) * k), task, &q))
    nm_release(&q.x), nm_release(&q.codes), nm_release(&q.scales), nm_release(&q.signs);
    return !ok ? NULL : q.failed ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

static PyObject *py_scale_sums(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    const char *name = first_name(args, count, 8);
    const char *type = name ? PyUnicode_AsUTF8(args[2]) : NULL;
    nm_array sums = {0}, out = {0};
    epilogue e = {.integers = name && !strcmp(name, "int32")};
    int ok = type && find_float(type, &e.type) && nm_input(args[1], &sums) &&
             nm_output(args[3], &out) && nm_optional(args[4], &e.rows) &&
             nm_optional(args[5], &e.columns) && nm_optional(args[6], &e.bias) &&
             parse_activation(args[7], &e.activation) && nm_check(&sums, "c", -1, -1, 4, NM_ROWS) &&
             check_out(&e, &out, sums.rows, sums.cols);
    nm_task task = best_kernels()->finish_rows;
    finishing f = {&e, &sums, &out};
    int moderate = ok && is_moderate(&e);
    ptrdiff_t m = out.rows, n = out.cols;
    ptrdiff_t grain = nm_grain(e.activation > RELU ? 4 * n : n);
    if (moderate) WITHOUT_GIL(m * n, nm_parallel_for(m, grain, task, &f))
    nm_release(&sums), nm_release(&out), release_epilogue(&e);
    return ok ? PyBool_FromLong(moderate) : NULL;
}

static PyObject *py_keep_best(PyObject *self, PyObject *args) {
    selection s = {0};
    nm_array *block = &s.block;
    PyObject *x, *scores, *indices;
    int ok = PyArg_ParseTuple(args, "pOnOO", &s.integers, &x, &s.start, &scores, &indices) &&
             nm_acquire(x, block, PyBUF_STRIDES, 3) &&
             nm_acquire(scores, &s.scores, PyBUF_STRIDED, 3) &&
             nm_acquire(indices, &s.indices, PyBUF_STRIDED, 3) &&
             require(0 <= s.start && s.start <= PY_SSIZE_T_MAX / 2, "start is out of range") &&
             nm_check(block, "block", -1, -1, 4, NM_ROWS) &&
             nm_check(&s.scores, "scores", block->rows, -1, 4, NM_ROWS) &&
             nm_check(&s.indices, "indices", block->rows, s.scores.cols, 8, NM_ROWS) &&
             require(s.scores.cols && s.scores.matrices == block->matrices &&
                         s.indices.matrices == block->matrices,
                     "scores or indices have the wrong shape");
    ptrdiff_t rows = block->matrices * block->rows, n = block->cols;
    if (ok) WITHOUT_GIL(rows * n, nm_parallel_for(rows, nm_grain(4 * n), keep_best, &s))
    nm_release(block), nm_release(&s.scores), nm_release(&s.indices);
    return ok ? Py_NewRef(Py_None) : NULL;
}

/* An epilogue is (out's type, rows, columns, bias, activation) or None. False means that its scales
 * are too extreme, and nothing was done. */
static PyMethodDef methods[] = {
    {"multiply_rows", py_multiply_rows, METH_VARARGS,
     "(a[M,K], out[M,N], epilogue, format, b[N,K], scales, scale_type, zero_points, group_size)"},
    {"multiply_blocks", py_multiply_blocks, METH_VARARGS,
     "(a, out, epilogue, format, panels, scales, scale_type, zero_points, group_size, lanes)"},
    {"pack_panels", py_pack_panels, METH_VARARGS, "(bits, b[N,K], panels) -> lanes"},
    {"multiply_dense", FAST(py_multiply_dense),
     "(type, a[M,K], b[N,K], out[M,N]), or batches -> False if it declines the strides"},
    {"convert", py_convert, METH_VARARGS,
     "(type, x, type, out) -> whether float16 made a finite value infinite"},
    {"quantize_rows", FAST(py_quantize_rows), "(type, x, codes, scales, a rotation's signs)"},
    {"scale_sums", FAST(py_scale_sums), "(type, c, type, out, rows, columns, bias, activation)"},
    {"keep_best", py_keep_best, METH_VARARGS, "(integers, block, start, scores, indices)"},
    {0},
};

NM_MODULE(linear, methods)
