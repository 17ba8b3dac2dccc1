/* What every family of kernels shares. A family is a folder of C files beside this header, built
 * as npumat._kernels._c_<folder> and found with npumat._kernels.loader.native("<folder>").
 *
 *     static PyObject *scale(PyObject *self, PyObject *args) {
 *         nm_array x = {0};
 *         PyObject *result = NULL;
 *         if (PyArg_ParseTuple(args, "O&", nm_output, &x) &&
 *             nm_check(&x, "x", -1, -1, 4, NM_ROWS)) {
 *             Py_BEGIN_ALLOW_THREADS
 *             nm_parallel_for(x.rows, nm_grain(x.cols * 4), scale_rows, &x);
 *             Py_END_ALLOW_THREADS
 *             result = Py_NewRef(Py_None);
 *         }
 *         nm_release(&x);
 *         return result;
 *     }
 *     static PyMethodDef methods[] = {{"scale", scale, METH_VARARGS, NULL}, {0}};
 *     NM_MODULE(example, methods)
 *
 * It needs GCC or Clang. With any other compiler the build is skipped and NumPy does the work.
 */
#ifndef NPUMAT_COMMON_H
#define NPUMAT_COMMON_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define NM_INLINE static inline __attribute__((always_inline))
#define NM_HIDDEN __attribute__((visibility("hidden")))
#define NM_MIN(a, b) ((a) < (b) ? (a) : (b))
#define NM_MAX(a, b) ((a) > (b) ? (a) : (b))
#define NM_CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define NM_ROUND_UP(a, b) (NM_CEIL_DIV(a, b) * (b))

/* ---- Instruction sets ----
 * Nothing is built with -march. Put a function under `#if NM_X86` or `#if NM_ARM`, mark it and
 * the helpers that it inlines NM_TARGET_*, and call it only if nm_has() says so. Ask at each
 * call: tests lower the level to reach every path (npumat._kernels.forced).
 */
#if defined(__x86_64__)
#define NM_X86 1
#include <immintrin.h>
#define NM_TARGET_AVX2 __attribute__((target("avx2,fma,f16c")))
#define NM_TARGET_AVX512 \
    __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))
#else
#define NM_X86 0
#endif

#if defined(__aarch64__) && !defined(__AARCH64EB__)
#define NM_ARM 1 /* NEON itself needs no attribute. */
#include <arm_neon.h>
#if defined(__ARM_FEATURE_DOTPROD)
#define NM_TARGET_DOTPROD
#elif defined(__clang__)
#define NM_TARGET_DOTPROD __attribute__((target("dotprod")))
#else
#define NM_TARGET_DOTPROD __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#else
#define NM_ARM 0
#endif

/* Each level includes those below it. */
enum { NM_PORTABLE = 0, NM_AVX2 = 1, NM_AVX512 = 2, NM_NEON = 1, NM_DOTPROD = 2 };

/* ---- The thread pool, of which a process has one (c/pool) ---- */

/* Does items begin to end - 1. It runs without the GIL, on any thread. */
typedef void (*nm_task)(void *context, ptrdiff_t begin, ptrdiff_t end);

typedef struct {
    int level, best_level;
    int (*threads)(void);
    void (*parallel_for)(ptrdiff_t count, ptrdiff_t grain, nm_task task, void *context);
} nm_runtime;

#define NM_CAPSULE "npumat._kernels._c_pool.runtime"
NM_HIDDEN __attribute__((weak)) const nm_runtime *nm_shared; /* set by NM_MODULE */

static inline int nm_has(int level) { return nm_shared->level >= level; }

/* The most threads that nm_parallel_for will use, the caller's included. */
static inline int nm_threads(void) { return nm_shared->threads(); }

/* Runs `task` over 0..count - 1 and returns when all is done. Call it without the GIL.
 * Each range starts at a multiple of `grain`, and may be many grains long. Threads take ranges as
 * they come free, so slow cores take fewer. The caller does it all if count <= grain, or if the
 * pool is busy (another Python thread, or a nested call). */
static inline void nm_parallel_for(ptrdiff_t count, ptrdiff_t grain, nm_task task, void *context) {
    nm_shared->parallel_for(count, grain, task, context);
}

/* A grain for items that each touch `bytes`: enough work to be worth waking a thread. */
static inline ptrdiff_t nm_grain(ptrdiff_t bytes) { return 1 + (128 << 10) / NM_MAX(bytes, 1); }

/* ---- Arguments ---- */

/* An array of any dtype and up to two axes; a vector is one row. Strides are in bytes.
 * Start it as {0}, and nm_release it whether or not parsing succeeded. */
typedef struct {
    char *data; /* NULL for None */
    ptrdiff_t rows, cols, row_stride, col_stride, itemsize;
    ptrdiff_t matrices, matrix_stride; /* the first of three axes, for a kernel that takes them */
    Py_buffer view;
} nm_array;

static inline void nm_release(nm_array *array) { PyBuffer_Release(&array->view); }

static inline int nm_acquire(PyObject *object, nm_array *array, int flags, int most_axes) {
    Py_buffer *view = &array->view;
    if (PyObject_GetBuffer(object, view, flags) < 0) return 0;
    int axes = view->ndim;
    if (axes > most_axes) {
        PyErr_Format(PyExc_ValueError, "expected at most %d axes, not %d", most_axes, axes);
        return 0;
    }
    array->data = view->buf;
    array->itemsize = view->itemsize;
    array->cols = axes ? view->shape[axes - 1] : 1;
    array->rows = axes >= 2 ? view->shape[axes - 2] : 1;
    array->col_stride = array->cols > 1 ? view->strides[axes - 1] : view->itemsize;
    array->row_stride = array->rows > 1 ? view->strides[axes - 2] : array->cols * view->itemsize;
    array->matrices = axes == 3 ? view->shape[0] : 1;
    array->matrix_stride = array->matrices > 1 ? view->strides[0] : 0;
    return 1;
}

/* Converters for PyArg_ParseTuple's "O&": an array to read, to write, and to read or None. */
static inline int nm_input(PyObject *object, void *array) {
    return nm_acquire(object, array, PyBUF_STRIDES, 2);
}
static inline int nm_output(PyObject *object, void *array) {
    return nm_acquire(object, array, PyBUF_STRIDES | PyBUF_WRITABLE, 2);
}
static inline int nm_optional(PyObject *object, void *array) {
    return object == Py_None || nm_input(object, array);
}

/* Any strides; each row contiguous; all contiguous. */
enum { NM_STRIDED, NM_ROWS, NM_DENSE };

/* Whether `array` is aligned and has this shape, item size (each -1 for any) and layout.
 * If not, it sets a ValueError. An absent nm_optional passes. */
static inline int nm_check(const nm_array *array, const char *name, ptrdiff_t rows, ptrdiff_t cols,
                           ptrdiff_t itemsize, int layout) {
    const char *problem = NULL;
    if (!array->view.obj) return 1;
    ptrdiff_t size = array->itemsize, alignment = NM_MIN(size & -size, 8);
    ptrdiff_t strides = array->matrix_stride | array->row_stride | array->col_stride;
    if ((rows >= 0 && array->rows != rows) || (cols >= 0 && array->cols != cols))
        problem = "has the wrong shape";
    else if (itemsize >= 0 && size != itemsize)
        problem = "has the wrong item size";
    else if (!array->rows || !array->cols)
        return 1;
    else if (((uintptr_t)array->data | strides) & (alignment - 1))
        problem = "is not aligned";
    else if ((layout != NM_STRIDED && array->col_stride != size) ||
             (layout == NM_DENSE && array->row_stride != array->cols * size))
        problem = "is not contiguous";
    if (problem) PyErr_Format(PyExc_ValueError, "%s %s", name, problem);
    return !problem;
}

NM_INLINE void *nm_row(const nm_array *array, ptrdiff_t row) {
    return array->data + row * array->row_stride;
}

/* ---- Scalar conversions, for portable paths and for the ends of rows ---- */

NM_INLINE uint32_t nm_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

NM_INLINE float nm_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

NM_INLINE float nm_from_half(uint16_t half) {
    uint32_t rest = half & 0x7fffu, bits = (rest << 13) + (112u << 23);
    if (rest >= 0x7c00) bits += 112u << 23;
    if (rest < 0x400) bits = nm_bits((float)rest * 0x1p-24f);
    return nm_float(bits | (uint32_t)(half & 0x8000) << 16);
}

/* To nearest, ties to even. */
NM_INLINE uint16_t nm_to_half(float value) {
    uint32_t rest = nm_bits(value) & 0x7fffffff, sign = nm_bits(value) >> 16 & 0x8000;
    if (rest >= 0x47800000) return sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00);
    if (rest < 0x38800000) return sign | (nm_bits(nm_float(rest) + 0.5f) - nm_bits(0.5f));
    return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

NM_INLINE float nm_from_bfloat(uint16_t bits) { return nm_float((uint32_t)bits << 16); }

/* Whether every scale is 0, not finite, or has an exponent (as from frexp) of -40 to 40. */
static inline int nm_are_moderate(const nm_array *scales) {
    int extreme = 0;
    for (ptrdiff_t i = 0; i < scales->cols; i++) {
        int32_t bits = nm_bits(((const float *)scales->data)[i]) & 0x7fffffff;
        extreme |= ((bits > 0) & (bits < 86 << 23)) | ((bits >= 167 << 23) & (bits < 255 << 23));
    }
    return !extreme;
}

/* ---- The module ---- */

/* Defines the module _c_<family>. Use it once in a family. */
#define NM_MODULE(family, methods)                                                        \
    PyMODINIT_FUNC PyInit__c_##family(void) {                                             \
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_c_" #family, NULL, -1,  \
                                         methods};                                        \
        PyObject *pool = PyImport_ImportModule("npumat._kernels._c_pool");                \
        PyObject *capsule = pool ? PyObject_GetAttrString(pool, "runtime") : NULL;        \
        nm_shared = capsule ? PyCapsule_GetPointer(capsule, NM_CAPSULE) : NULL;           \
        Py_XDECREF(capsule);                                                              \
        Py_XDECREF(pool);                                                                 \
        return nm_shared ? PyModule_Create(&definition) : NULL;                           \
    }

#endif
