/* Finds the CPU's instruction sets, and lends them and the pool to the other families. */
#include "pool.h"

#if NM_X86
#include <cpuid.h>
static const char *const LEVELS[] = {"portable", "avx2", "avx512+vnni"};

static int best_level(void) {
    unsigned a, b, c, d;
    __builtin_cpu_init();
    int f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")))
        return NM_PORTABLE;
    int wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
               __builtin_cpu_supports("avx512vnni");
    return wide ? NM_AVX512 : NM_AVX2;
}
#elif NM_ARM
#ifdef __linux__
#include <sys/auxv.h>
#endif
static const char *const LEVELS[] = {"portable", "neon", "neon+dotprod"};

static int best_level(void) {
#if defined(__ARM_FEATURE_DOTPROD)
    return NM_DOTPROD;
#elif defined(__linux__)
    return getauxval(AT_HWCAP) & 1 << 20 /* HWCAP_ASIMDDP */ ? NM_DOTPROD : NM_NEON;
#else
    return NM_NEON;
#endif
}
#else
static const char *const LEVELS[] = {"portable"};

static int best_level(void) { return NM_PORTABLE; }
#endif

static nm_runtime runtime = {NM_PORTABLE, NM_PORTABLE, pool_threads, pool_run};

static PyObject *levels(PyObject *self, PyObject *unused) {
    int count = best_level() + 1;
    PyObject *names = PyTuple_New(count);
    for (int i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(LEVELS[i]);
        if (name)
            PyTuple_SET_ITEM(names, i, name);
        else
            Py_CLEAR(names);
    }
    return names;
}

static PyObject *level(PyObject *self, PyObject *unused) {
    return PyUnicode_FromString(LEVELS[runtime.level]);
}

static PyObject *set_level(PyObject *self, PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    for (int i = best_level(); i >= 0; i--) {
        if (strcmp(name, LEVELS[i])) continue;
        runtime.level = i;
        Py_RETURN_NONE;
    }
    return PyErr_Format(PyExc_ValueError, "this CPU has no instruction set called '%s'", name);
}

static PyObject *threads(PyObject *self, PyObject *unused) {
    return PyLong_FromLong(pool_threads());
}

static PyObject *set_threads(PyObject *self, PyObject *args) {
    int count;
    const char *root = CPU_ROOT;
    if (!PyArg_ParseTuple(args, "i|s", &count, &root)) return NULL;
    pool_set_threads(count, root);
    Py_RETURN_NONE;
}

static PyObject *use_team(PyObject *self, PyObject *args) {
    unsigned long long address;
    int size;
    if (!PyArg_ParseTuple(args, "Ki", &address, &size)) return NULL;
    pool_use_team((pool_start_team)(uintptr_t)address, size);
    Py_RETURN_NONE;
}

static PyObject *team_size(PyObject *self, PyObject *unused) {
    return PyLong_FromLong(pool_team_size());
}

static PyMethodDef methods[] = {
    {"levels", levels, METH_NOARGS, "The instruction sets of this CPU, the best last."},
    {"level", level, METH_NOARGS, "The instruction set in use."},
    {"set_level", set_level, METH_VARARGS, "Use one of levels()."},
    {"threads", threads, METH_NOARGS, "The most threads that a kernel uses."},
    {"set_threads", set_threads, METH_VARARGS,
     "(count, folder of the CPUs in sysfs). A count of 0 reads the environment again."},
    {"use_team", use_team, METH_VARARGS,
     "(address of GOMP_parallel, threads): that team runs this thread's kernels. 0 ends that."},
    {"team_size", team_size, METH_NOARGS, "The threads given to use_team, or 0."},
    {0},
};

PyMODINIT_FUNC PyInit__c_pool(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_c_pool", NULL, -1, methods};
    if (pool_init()) return PyErr_NoMemory();
    runtime.level = runtime.best_level = best_level();
    PyObject *module = PyModule_Create(&definition);
    PyObject *capsule = module ? PyCapsule_New(&runtime, NM_CAPSULE, NULL) : NULL;
    if (!capsule || PyModule_AddObjectRef(module, "runtime", capsule) < 0) Py_CLEAR(module);
    Py_XDECREF(capsule);
    return module;
}
