/* Reads a program from Python's tuples, once. Its owner keeps the buffers alive. */
#include "program.h"

static const char CAPSULE[] = "rknpu.program";

static int read_call(call *c, PyObject *tuple) {
    uintptr_t fields[3 + MAX_ARGUMENTS];
    Py_ssize_t count = PyTuple_Check(tuple) ? PyTuple_GET_SIZE(tuple) : 0;
    if (!require(count > 3 && count <= 3 + MAX_ARGUMENTS, "a call has one to three arguments"))
        return 0;
    for (int i = 0; i < count; i++) {
        fields[i] = PyLong_AsSize_t(PyTuple_GET_ITEM(tuple, i));
        if (PyErr_Occurred()) return 0;
    }
    *c = (call){(uintptr_t *)fields[0], fields[2], .flushes = fields[1], .count = count - 3};
    memcpy(c->arguments, fields + 3, c->count * sizeof *fields);
    return require(c->function != 0, "a call has no function");
}

static int read_buffers(job *j, PyObject *tuple) {
    nm_array a = {0}, c = {0};
    int valid = PyArg_ParseTuple(tuple, "O&nO&nnnnpp", nm_output, &a, &j->a.group, nm_input, &c,
                                 &j->c.group, &j->a.m, &j->a.k, &j->a.itemsize, &j->a.nibbles,
                                 &j->c.is_float);
    j->c.m = j->a.m;
    valid = valid && describe_a(&j->a, &a) && describe_c(&j->c, &c);
    nm_release(&a), nm_release(&c);
    return valid;
}

static int read_job(job *j, PyObject *tuple) {
    PyObject *buffers, *calls;
    if (!(require(PyTuple_Check(tuple), "a job must be a tuple") &&
          PyArg_ParseTuple(tuple, "nnnnnpppO!O!", &j->matrix, &j->top, &j->rows, &j->start,
                           &j->column, &j->c.add, &j->aside, &j->last, &PyTuple_Type,
                           &buffers, &PyTuple_Type, &calls) &&
          read_buffers(j, buffers) &&
          require((j->matrix | j->top | j->rows | j->start | j->column) >= 0 && j->rows <= j->a.m,
                  "a job is outside its buffers") &&
          require(PyTuple_GET_SIZE(calls) <= MAX_CALLS, "a job has too many calls")))
        return 0;
    for (; j->count < PyTuple_GET_SIZE(calls); j->count++)
        if (!read_call(j->calls + j->count, PyTuple_GET_ITEM(calls, j->count))) return 0;
    return 1;
}

static int read_queue(queue *q, PyObject *list) {
    if (!require(PyList_Check(list) && PyList_GET_SIZE(list), "a queue must be a list of jobs"))
        return 0;
    if (!(q->jobs = PyMem_Calloc(PyList_GET_SIZE(list), sizeof(job))))
        return PyErr_NoMemory() != NULL;
    for (const job *first = q->jobs; q->count < PyList_GET_SIZE(list); q->count++) {
        job *j = q->jobs + q->count;
        if (!(read_job(j, PyList_GET_ITEM(list, q->count)) &&
              require(!j->aside || (first->aside && j->rows == first->rows && j->c.n == first->c.n),
                      "only a queue's first tile may be set aside")))
            return 0;
    }
    return 1;
}

static void free_program(program *p) {
    for (int i = 0; i < MAX_QUEUES; i++) PyMem_Free(p->queues[i].jobs);
    PyMem_Free(p);
}

static void destroy(PyObject *capsule) { free_program(PyCapsule_GetPointer(capsule, CAPSULE)); }

PyObject *py_compile(PyObject *self, PyObject *args) {
    PyObject *lists, *capsule = NULL;
    program *p = PyMem_Calloc(1, sizeof *p);
    if (!p) return PyErr_NoMemory();
    int valid = PyArg_ParseTuple(args, "O!i", &PyList_Type, &lists, &p->slots) &&
                require(PyList_GET_SIZE(lists) <= MAX_QUEUES, "there are too many queues") &&
                require(p->slots >= 1 && p->slots <= MAX_SLOTS, "slots must be 1 or 2");
    for (; valid && p->count < PyList_GET_SIZE(lists); p->count++)
        valid = read_queue(p->queues + p->count, PyList_GET_ITEM(lists, p->count));
    if (!valid || !(capsule = PyCapsule_New(p, CAPSULE, destroy))) free_program(p);
    return capsule;
}

const program *program_for(PyObject *capsule, const nm_array *a, const nm_array *out) {
    const program *p = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!(p && nm_check(a, "a", -1, -1, -1, NM_ROWS) &&
          nm_check(out, "out", a->rows, -1, 4, NM_ROWS) &&
          require(a->matrices == out->matrices, "the batches differ")))
        return NULL;
    for (const queue *q = p->queues; q < p->queues + p->count; q++)
        for (const job *j = q->jobs; j < q->jobs + q->count; j++)
            if (!require(j->matrix < a->matrices && j->top <= a->rows - j->rows &&
                             j->start < a->cols && j->column < out->cols &&
                             j->a.itemsize == a->itemsize,
                         "a job is outside a or out"))
                return NULL;
    return p;
}
