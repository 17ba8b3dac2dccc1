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

static int check_product(product *p, const named_format *found, int by_rows) {
    if (!found) return 0;
    p->format = found->format;
    p->element = found->element;
    ptrdiff_t k = p->a.cols, n = p->out.cols, bits = bits_of(p->format);
    return require(p->a.rows && k && n, "no size may be zero") &&
           nm_check(&p->a, "a", -1, -1, is_integer(p->format) ? 1 : 4, NM_ROWS) &&
           nm_check(&p->out, "out", p->a.rows, -1, 4, NM_ROWS) &&
           nm_check(&p->b, "b", by_rows ? n : k, !by_rows ? n : bits == 4 ? (k + 1) / 2 : k,
                    NM_CEIL_DIV(bits, 8), NM_ROWS);
}

static int check_groups(product *p, const named_format *found, const char *scale_type) {
    ptrdiff_t k = p->a.cols, size = p->group_size;
    p->group_size = k;
    if (!is_scaled(p->format)) return 1;
    p->scale_type = found->mx_scales;
    if (!found->mx_scales && !find_float(scale_type, &p->scale_type)) return 0;
    int regular = found->mx_scales ? size == MX_GROUP || (k <= size && size < MX_GROUP)
                                   : size >= k || (size > 0 && size % MX_GROUP == 0);
    if (!require(regular, "group_size does not suit the kernels")) return 0;
    p->group_size = NM_MIN(size, k);
    ptrdiff_t groups = NM_CEIL_DIV(k, p->group_size);
    ptrdiff_t scale_bytes = found->mx_scales ? 1 : bits_of(p->scale_type) / 8;
    return require(p->scales.data != NULL, "scales are missing") &&
           nm_check(&p->scales, "scales", p->b.rows, groups, scale_bytes, NM_STRIDED) &&
           nm_check(&p->zero_points, "zero_points", p->b.rows, groups, 1, NM_STRIDED);
}

static PyObject *close_product(product *p, PyObject *result) {
    nm_release(&p->a), nm_release(&p->b), nm_release(&p->out);
    nm_release(&p->scales), nm_release(&p->zero_points);
    return Py_XNewRef(result);
}

static const kernels *kernels_for(const product *p) {
#if NM_X86 /* One row by 16-bit floats waits on the caches, which feed narrower loads faster. */
    if (nm_has(NM_AVX2) && p->a.rows == 1 && bits_of(p->format) == 16) return &avx2_kernels;
#endif
    return best_kernels();
}

static PyObject *py_multiply_rows(PyObject *self, PyObject *args) {
    product p = {0};
    const char *name, *scale_type = "";
    const named_format *found;
    int ok = PyArg_ParseTuple(args, "sO&O&O&|O&sO&n", &name, nm_input, &p.a, nm_input, &p.b,
                              nm_output, &p.out, nm_optional, &p.scales, &scale_type, nm_optional,
                              &p.zero_points, &p.group_size) &&
             check_product(&p, found = find_format(name, ALL), 1) &&
             check_groups(&p, found, scale_type);
    if (ok) {
        WITHOUT_GIL(p.a.rows * p.a.cols * p.out.cols, ok = kernels_for(&p)->multiply_rows(&p))
        if (!ok) PyErr_NoMemory();
    }
    return close_product(&p, ok ? Py_None : NULL);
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
    const char *name = first_name(args, count, 4);
    int ok = name && nm_input(args[1], &q.x) && nm_output(args[2], &q.codes) &&
             nm_output(args[3], &q.scales) && find_float(name, &q.format) &&
             nm_check(&q.x, "x", -1, -1, bits_of(q.format) / 8, NM_ROWS) &&
             nm_check(&q.codes, "codes", q.x.rows, q.x.cols, 1, NM_ROWS) &&
             nm_check(&q.scales, "scales", 1, q.x.rows, 4, NM_ROWS);
    nm_task task = best_kernels()->quantize_rows;
    ptrdiff_t m = q.x.rows, k = q.x.cols;
    if (ok) WITHOUT_GIL(m * k, nm_parallel_for(m, nm_grain(2 * k), task, &q))
    nm_release(&q.x), nm_release(&q.codes), nm_release(&q.scales);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_scale_sums(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    const char *name = first_name(args, count, 6);
    scaling s = {.integers = name && !strcmp(name, "int32")};
    int ok = name && nm_input(args[1], &s.sums) && nm_optional(args[2], &s.rows) &&
             nm_optional(args[3], &s.columns) && nm_optional(args[4], &s.bias) &&
             nm_output(args[5], &s.out) &&
             nm_check(&s.sums, "c", -1, -1, 4, NM_ROWS) &&
             nm_check(&s.out, "out", s.sums.rows, s.sums.cols, 4, NM_ROWS) &&
             nm_check(&s.rows, "rows", 1, s.out.rows, 4, NM_ROWS) &&
             nm_check(&s.columns, "columns", 1, s.out.cols, 4, NM_ROWS) &&
             nm_check(&s.bias, "bias", 1, s.out.cols, 4, NM_ROWS);
    nm_task task = best_kernels()->scale_sums;
    int moderate = ok && nm_are_moderate(&s.rows) && nm_are_moderate(&s.columns);
    ptrdiff_t m = s.out.rows, n = s.out.cols;
    if (moderate) WITHOUT_GIL(m * n, nm_parallel_for(m, nm_grain(n), task, &s))
    nm_release(&s.sums), nm_release(&s.rows), nm_release(&s.columns);
    nm_release(&s.bias), nm_release(&s.out);
    return ok ? PyBool_FromLong(moderate) : NULL;
}

static PyMethodDef methods[] = {
    {"multiply_rows", py_multiply_rows, METH_VARARGS,
     "(format, a[M,K], b[N,K], out[M,N], scales, scale_type, zero_points, group_size)"},
    {"multiply_dense", FAST(py_multiply_dense),
     "(type, a[M,K], b[N,K], out[M,N]), or batches -> False if it declines the strides"},
    {"convert", py_convert, METH_VARARGS,
     "(type, x, type, out) -> whether float16 made a finite value infinite"},
    {"quantize_rows", FAST(py_quantize_rows), "(type, x, codes, scales)"},
    {"scale_sums", FAST(py_scale_sums),
     "(type, c, rows, columns, bias, out) -> False if it declines the scales"},
    {0},
};

NM_MODULE(linear, methods)
