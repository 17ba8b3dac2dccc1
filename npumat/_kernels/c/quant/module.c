/* Quantises and decodes matrices, row by row. Every array is checked before it is touched. */
#include "quant.h"

static int as_type(PyObject *name, void *type) {
    static const char *const names[] = {"float32", "float16", "bfloat16"};
    for (int i = 0; i < 3 && PyUnicode_Check(name); i++)
        if (!PyUnicode_CompareWithASCIIString(name, names[i])) return *(int *)type = i, 1;
    PyErr_Format(PyExc_ValueError, "expected float32, float16 or bfloat16, not %R", name);
    return 0;
}

/* A row of MX_FORMATS. */
static int as_element(PyObject *row, void *place) {
    mx_element *e = place;
    const char *dtype;
    if (!PyArg_ParseTuple(row, "siiiif", &dtype, &e->bits, &e->mantissa_bits, &e->emin, &e->emax,
                          &e->largest))
        return 0;
    e->fixed = !strcmp(dtype, "int8");
    if (e->bits >= 4 && e->bits <= 8 && e->mantissa_bits > 0 && e->mantissa_bits < e->bits &&
        e->emin >= -14 && e->emin <= 0 && e->emax >= 0 && e->emax <= 15)
        return 1;
    PyErr_SetString(PyExc_ValueError, "element is not an MX element type");
    return 0;
}

static ptrdiff_t size_of(int type) { return type == FLOAT32 ? 4 : 2; }

static int require(int condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static int check_group_index(const quant_job *job) {
    const nm_array *index = &job->group_index;
    if (!nm_check(index, "group_index", 1, job->values.cols, 4, NM_DENSE)) return 0;
    int inside = 1;
    for (ptrdiff_t i = 0; i < index->cols; i++)
        inside &= (size_t)((const int32_t *)index->data)[i] < (size_t)job->scales.cols;
    return require(inside, "group_index is out of range");
}

static int check(const quant_job *job, ptrdiff_t scale_size, ptrdiff_t zero_size, int layout) {
    ptrdiff_t rows = job->values.rows, cols = job->values.cols;
    if (!require(job->group_size > 0 && job->group_size <= NM_MAX(cols, BLOCK), "bad group_size"))
        return 0;
    ptrdiff_t groups = job->group_index.data ? job->scales.cols : NM_CEIL_DIV(cols, job->group_size);
    return nm_check(&job->values, "values", rows, cols, size_of(job->value_type), NM_ROWS) &&
           nm_check(&job->data, "data", rows, job->packed ? (cols + 1) / 2 : cols, 1, NM_ROWS) &&
           nm_check(&job->scales, "scales", rows, groups, scale_size, layout) &&
           nm_check(&job->zero_points, "zero_points", rows, groups, zero_size, layout) &&
           check_group_index(job);
}

/* Runs the task if the job is `sound`, and releases its arrays either way. */
static PyObject *run(quant_job *job, int sound, nm_task task) {
    if (sound) {
        Py_BEGIN_ALLOW_THREADS
        nm_parallel_for(job->values.rows, nm_grain(job->values.cols * 4), task, job);
        Py_END_ALLOW_THREADS
    }
    nm_release(&job->values), nm_release(&job->data), nm_release(&job->scales);
    nm_release(&job->zero_points), nm_release(&job->group_index);
    return sound ? Py_NewRef(Py_None) : NULL;
}

/* encode_mx(element, carry, type, x, data, scales) */
static PyObject *encode_mx(PyObject *self, PyObject *args) {
    quant_job j = {.group_size = BLOCK};
    int sound = PyArg_ParseTuple(args, "O&iO&O&O&O&", as_element, &j.element, &j.carry, as_type,
                                 &j.value_type, nm_input, &j.values, nm_output, &j.data, nm_output,
                                 &j.scales);
    j.packed = j.element.bits == 4;
    sound = sound && require(j.carry >= 0 && j.carry <= MANTISSA, "carry is out of range");
    return run(&j, sound && check(&j, 1, 1, NM_ROWS), encode_mx_task());
}

/* (element, data, scales, out) */
static PyObject *decode_blocks(PyObject *args, int block, int scale_size, nm_task task) {
    quant_job j = {.group_size = block};
    int sound = PyArg_ParseTuple(args, "O&O&O&O&", as_element, &j.element, nm_input, &j.data,
                                 nm_input, &j.scales, nm_output, &j.values);
    j.packed = j.element.bits == 4;
    return run(&j, sound && check(&j, scale_size, 1, NM_STRIDED), task);
}

static PyObject *decode_mx(PyObject *self, PyObject *args) {
    return decode_blocks(args, BLOCK, 1, decode_mx_task());
}

static PyObject *decode_nvfp4(PyObject *self, PyObject *args) {
    return decode_blocks(args, NVFP4_BLOCK, 4, decode_nvfp4_task());
}

/* extremes(type, x, group_size, above, below), which start as zeros */
static PyObject *extremes(PyObject *self, PyObject *args) {
    quant_job j = {0};
    int sound = PyArg_ParseTuple(args, "O&O&nO&O&", as_type, &j.value_type, nm_input, &j.values,
                                 &j.group_size, nm_output, &j.scales, nm_output, &j.zero_points);
    return run(&j, sound && check(&j, 4, 4, NM_ROWS), extremes_task());
}

/* encode_affine(packed, data, scale_type, scales, zero_points, group_size, type, x) */
static PyObject *encode_affine(PyObject *self, PyObject *args) {
    quant_job j = {0};
    int sound = PyArg_ParseTuple(args, "pO&O&O&O&nO&O&", &j.packed, nm_output, &j.data, as_type,
                                 &j.scale_type, nm_input, &j.scales, nm_optional, &j.zero_points,
                                 &j.group_size, as_type, &j.value_type, nm_input, &j.values);
    return run(&j, sound && check(&j, size_of(j.scale_type), 1, NM_STRIDED), encode_affine_task());
}

/* decode_affine(packed, data, scale_type, scales, zero_points, group_size, group_index, out) */
static PyObject *decode_affine(PyObject *self, PyObject *args) {
    quant_job j = {0};
    int sound = PyArg_ParseTuple(args, "pO&O&O&O&nO&O&", &j.packed, nm_input, &j.data, as_type,
                                 &j.scale_type, nm_input, &j.scales, nm_optional, &j.zero_points,
                                 &j.group_size, nm_optional, &j.group_index, nm_output, &j.values);
    return run(&j, sound && check(&j, size_of(j.scale_type), 1, NM_STRIDED), decode_affine_task());
}

/* decode_offset(packed, data, scale_type, scales, offsets, group_size, out) */
static PyObject *decode_offset(PyObject *self, PyObject *args) {
    quant_job j = {0};
    int sound = PyArg_ParseTuple(args, "pO&O&O&O&nO&", &j.packed, nm_input, &j.data, as_type,
                                 &j.scale_type, nm_input, &j.scales, nm_input, &j.zero_points,
                                 &j.group_size, nm_output, &j.values);
    ptrdiff_t size = size_of(j.scale_type);
    return run(&j, sound && check(&j, size, size, NM_STRIDED), decode_offset_task());
}

static PyMethodDef methods[] = {
    {"encode_mx", encode_mx, METH_VARARGS, NULL},
    {"decode_mx", decode_mx, METH_VARARGS, NULL},
    {"decode_nvfp4", decode_nvfp4, METH_VARARGS, NULL},
    {"extremes", extremes, METH_VARARGS, NULL},
    {"encode_affine", encode_affine, METH_VARARGS, NULL},
    {"decode_affine", decode_affine, METH_VARARGS, NULL},
    {"decode_offset", decode_offset, METH_VARARGS, NULL},
    {0},
};
NM_MODULE(quant, methods)
