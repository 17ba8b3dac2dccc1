/* Runs queues of blocking C calls at once. rknpu/_host/dispatch.py describes the steps.
 *
 * These threads sleep in the NPU's driver, so their number follows its cores and not the CPU's:
 * that is why they are not the pool's. */
#include "layout.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

enum { MAX_QUEUES = 8, MAX_ARGUMENTS = 3 };
static const char CAPSULE[] = "rknpu.dispatcher";

typedef struct {
    uintptr_t function; /* 0 to unpack */
    int count;
    uintptr_t arguments[MAX_ARGUMENTS];
    unpacking job;
} step;

typedef struct {
    step *steps;
    Py_ssize_t count;
    uintptr_t failed;
    int status;
    double seconds;
} queue;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t work, done;
    pthread_t threads[MAX_QUEUES];
    int started, stopping;
    pid_t pid;
    queue *queues;
    int count, taken, finished;
} dispatcher;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int call(const step *s) {
    const uintptr_t *x = s->arguments;
    if (s->count == 1) return ((int (*)(uintptr_t))s->function)(x[0]);
    if (s->count == 2) return ((int (*)(uintptr_t, uintptr_t))s->function)(x[0], x[1]);
    return ((int (*)(uintptr_t, uintptr_t, uintptr_t))s->function)(x[0], x[1], x[2]);
}

static void run_queue(queue *l) {
    for (const step *s = l->steps; s < l->steps + l->count && !l->status; s++)
        if (s->function) {
            l->status = call(s);
            l->failed = s->function;
        } else {
            double start = now();
            unpack(&s->job);
            l->seconds += now() - start;
        }
}

/* Called and left with the lock held. */
static void take_queues(dispatcher *c) {
    while (c->taken < c->count) {
        queue *mine = c->queues + c->taken++;
        pthread_mutex_unlock(&c->lock);
        run_queue(mine);
        pthread_mutex_lock(&c->lock);
        if (++c->finished == c->count) pthread_cond_signal(&c->done);
    }
}

static void *work(void *context) {
    dispatcher *c = context;
    pthread_mutex_lock(&c->lock);
    for (take_queues(c); !c->stopping; take_queues(c)) pthread_cond_wait(&c->work, &c->lock);
    pthread_mutex_unlock(&c->lock);
    return NULL;
}

/* Workers leave asynchronous signals to Python's threads, so that none interrupts a run. */
static void start_workers(dispatcher *c, int wanted) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    while (c->started < wanted && !pthread_create(c->threads + c->started, NULL, work, c))
        c->started++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void run_queues(dispatcher *c, queue *queues, int count) {
    if (count < 2 || c->pid != getpid()) {
        for (int i = 0; i < count; i++) run_queue(queues + i);
        return;
    }
    if (c->started < count - 1) start_workers(c, count - 1);
    pthread_mutex_lock(&c->lock);
    c->queues = queues, c->count = count, c->taken = 1, c->finished = 0;
    pthread_mutex_unlock(&c->lock);
    pthread_cond_broadcast(&c->work);
    run_queue(queues);
    pthread_mutex_lock(&c->lock);
    c->finished++;
    take_queues(c);
    while (c->finished < count) pthread_cond_wait(&c->done, &c->lock);
    pthread_mutex_unlock(&c->lock);
}

static void destroy(PyObject *capsule) {
    dispatcher *c = PyCapsule_GetPointer(capsule, CAPSULE);
    if (c->pid == getpid()) { /* a forked child has none of the threads */
        pthread_mutex_lock(&c->lock);
        c->stopping = 1;
        pthread_cond_broadcast(&c->work);
        pthread_mutex_unlock(&c->lock);
        for (int i = 0; i < c->started; i++) pthread_join(c->threads[i], NULL);
    }
    free(c);
}

PyObject *py_dispatcher(PyObject *self, PyObject *args) {
    dispatcher *c = malloc(sizeof *c);
    if (!c) return PyErr_NoMemory();
    *c = (dispatcher){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER,
                .pid = getpid()};
    PyObject *capsule = PyCapsule_New(c, CAPSULE, destroy);
    if (!capsule) free(c);
    return capsule;
}

/* ---- Reading the steps. The caller's lists keep each `c` alive until the run ends. ---- */

static int read_step(step *s, PyObject *tuple, const nm_array *out, int add, int is_float) {
    if (!require(PyTuple_Check(tuple) && PyTuple_GET_SIZE(tuple) > 1, "a step must be a tuple"))
        return 0;
    if (!PyLong_Check(PyTuple_GET_ITEM(tuple, 0))) {
        nm_array c = {0};
        ptrdiff_t group, m, column, width;
        int valid = PyArg_ParseTuple(tuple, "O&nnnn", nm_input, &c, &group, &m, &column, &width) &&
                    plan_unpacking(&s->job, &c, group, m, out, column, width, add, is_float);
        nm_release(&c);
        return valid;
    }
    if (!require(PyTuple_GET_SIZE(tuple) <= 1 + MAX_ARGUMENTS, "a call has too many arguments"))
        return 0;
    s->count = PyTuple_GET_SIZE(tuple) - 1;
    for (int i = 0; i <= s->count; i++) {
        *(i ? s->arguments + i - 1 : &s->function) = PyLong_AsSize_t(PyTuple_GET_ITEM(tuple, i));
        if (PyErr_Occurred()) return 0;
    }
    return require(s->function != 0, "a call has no function");
}

static int read_queue(queue *l, PyObject *list, const nm_array *out, int add, int is_float) {
    if (!require(PyList_Check(list), "a queue must be a list")) return 0;
    l->count = PyList_GET_SIZE(list);
    if (!(l->steps = PyMem_Calloc(l->count, sizeof(step)))) return PyErr_NoMemory() != NULL;
    for (Py_ssize_t i = 0; i < l->count; i++)
        if (!read_step(l->steps + i, PyList_GET_ITEM(list, i), out, add, is_float)) return 0;
    return 1;
}

static PyObject *outcome(const queue *queues, int count) {
    queue worst = {0};
    for (const queue *l = queues; l < queues + count; l++) {
        if (l->status) worst.failed = l->failed, worst.status = l->status;
        worst.seconds = NM_MAX(worst.seconds, l->seconds);
    }
    return Py_BuildValue("Kid", (unsigned long long)worst.failed, worst.status, worst.seconds);
}

PyObject *py_run(PyObject *self, PyObject *args) {
    PyObject *capsule, *lists, *result = NULL;
    nm_array out = {0};
    queue queues[MAX_QUEUES] = {{0}};
    int add, is_float;
    dispatcher *c;
    if (PyArg_ParseTuple(args, "OO!O&pp", &capsule, &PyList_Type, &lists, nm_output, &out, &add,
                         &is_float) &&
        (c = PyCapsule_GetPointer(capsule, CAPSULE)) &&
        require(PyList_GET_SIZE(lists) <= MAX_QUEUES, "there are too many queues")) {
        int count = PyList_GET_SIZE(lists), i = 0;
        while (i < count && read_queue(queues + i, PyList_GET_ITEM(lists, i), &out, add, is_float))
            i++;
        if (i == count) {
            Py_BEGIN_ALLOW_THREADS
            run_queues(c, queues, count);
            Py_END_ALLOW_THREADS
            result = outcome(queues, count);
        }
    }
    for (int i = 0; i < MAX_QUEUES; i++) PyMem_Free(queues[i].steps);
    nm_release(&out);
    return result;
}
