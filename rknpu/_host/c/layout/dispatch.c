/* Runs a program's queues at once. rknpu/_host/dispatch.py describes them.
 *
 * A job has three steps: pack A, make the calls, unpack C. Any thread takes any step that is
 * ready, so one thread can do them all. These threads sleep in the NPU's driver, so their number
 * follows its cores and not the CPU's: that is why they are not the pool's. */
#include "program.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

/* In the order in which they are preferred: the NPU should never wait. */
enum { CALLS, PACK, UNPACK, STEPS };
enum { MAX_THREADS = MAX_QUEUES * MAX_SLOTS, LOCK_TRIES = 100 };
static const double WATCH_SECONDS = 50e-6;
static const char CAPSULE[] = "rknpu.dispatcher";

/* How far one queue has come. A step's own fields belong to the thread that is busy with it. */
typedef struct {
    const queue *queue;
    ptrdiff_t done[STEPS];
    int busy[STEPS], stopped;
    double seconds[STEPS];
    uintptr_t failed;
    int status, non_finite;
    ptrdiff_t flushed;
    char *aside;
} progress;

typedef struct {
    nm_array a, out, rows, columns, bias, rounded;
    int scaled, is_bfloat;
    progress queues[MAX_QUEUES];
    int count, slots;
} product;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t worker_wakes, caller_wakes;
    pthread_t threads[MAX_THREADS];
    int started, stopping;
    pid_t pid;
    product *product; /* NULL between calls */
    int wanted;       /* the most threads that it should have, the caller included */
    int busy;         /* threads inside a step */
    int awake;        /* workers that are not asleep, or have been told to wake */
    int wakes;        /* how many have been told, and are still asleep */
    _Atomic int caller_sleeps;
} dispatcher;

/* ---- Steps ---- */

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int invoke(const call *c) {
    const uintptr_t *x = c->arguments;
    if (c->count == 1) return ((int (*)(uintptr_t))c->function)(x[0]);
    if (c->count == 2) return ((int (*)(uintptr_t, uintptr_t))c->function)(x[0], x[1]);
    return ((int (*)(uintptr_t, uintptr_t, uintptr_t))c->function)(x[0], x[1], x[2]);
}

static void make_calls(progress *q, const job *j) {
    for (const call *c = j->calls; c < j->calls + j->count && !q->status; c++) {
        if (c->memo && *c->memo == c->arguments[1]) continue;
        q->status = invoke(c);
        q->failed = c->function;
        q->flushed += c->flushes;
        if (c->memo) *c->memo = q->status ? 0 : c->arguments[1];
    }
}

static char *corner(const nm_array *x, const job *j, ptrdiff_t column) {
    return x->data + j->matrix * x->matrix_stride + j->top * x->row_stride + column * x->itemsize;
}

static unpacking into_result(const product *p, const job *j) {
    unpacking c = j->c;
    c.out = corner(&p->out, j, j->column), c.row_stride = p->out.row_stride;
    c.rows = j->rows, c.cols = NM_MIN(c.n, p->out.cols - j->column);
    return c;
}

static void scale_tile(const product *p, const job *j) {
    const float *rows = (float *)p->rows.data, *columns = (float *)p->columns.data;
    const float *bias = (float *)p->bias.data;
    unpacking c = into_result(p, j);
    scale(&c, &(scaling){rows ? rows + j->top : NULL, columns ? columns + j->column : NULL,
                         bias ? bias + j->column : NULL,
                         p->rounded.data ? corner(&p->rounded, j, j->column) : NULL,
                         p->rounded.row_stride, p->is_bfloat});
}

static void take_step(const product *p, progress *q, int step, const job *j) {
    double start = now();
    if (step == CALLS) {
        make_calls(q, j);
    } else if (step == PACK) {
        nm_array tile = p->a;
        tile.data = corner(&p->a, j, j->start);
        tile.rows = j->rows, tile.cols = NM_MIN(j->a.k, p->a.cols - j->start);
        q->non_finite |= pack_a(&tile, &j->a);
    } else {
        unpacking c = into_result(p, j);
        if (j->aside) c.out = q->aside, c.row_stride = 4 * c.n, c.cols = c.n;
        unpack(&c);
        if (p->scaled && j->last && !j->aside) scale_tile(p, j);
    }
    q->seconds[step] += now() - start;
}

/* With one slot there is nothing to overlap. */
static void take_all_steps(const product *p, progress *q) {
    for (const job *j = q->queue->jobs; j < q->queue->jobs + q->queue->count && !q->status; j++) {
        take_step(p, q, PACK, j);
        take_step(p, q, CALLS, j);
        if (!q->status) take_step(p, q, UNPACK, j);
    }
}

static void add_aside(const product *p, progress *q) {
    unpacking c = into_result(p, q->queue->jobs);
    double start = now();
    c.c = q->aside, c.group = c.n, c.itemsize = 4, c.add = 1;
    unpack(&c);
    for (const job *j = q->queue->jobs; j < q->queue->jobs + q->queue->count && j->aside; j++)
        if (p->scaled && j->last) scale_tile(p, j);
    q->seconds[UNPACK] += now() - start;
}

/* A slot's A is free once its calls have ended, and its C once that is unpacked. */
static int is_ready(const product *p, const progress *q, int step) {
    ptrdiff_t next = q->done[step];
    if (q->stopped || q->busy[step] || next == q->queue->count) return 0;
    if (step == PACK) return next < q->done[CALLS] + p->slots;
    if (step == UNPACK) return next < q->done[CALLS];
    return next < q->done[PACK] && next < q->done[UNPACK] + p->slots;
}

static int ready_step(const product *p, const progress *q) {
    int step = 0;
    while (step < STEPS && !is_ready(p, q, step)) step++;
    return step;
}

/* A queue with a step that is ready: `last`, or else one that no thread attends, or else any. */
static progress *choose_queue(product *p, progress *last) {
    progress *found = NULL;
    if (last && ready_step(p, last) < STEPS) return last;
    for (progress *q = p->queues; q < p->queues + p->count; q++)
        if (ready_step(p, q) < STEPS) {
            if (!(q->busy[CALLS] || q->busy[PACK] || q->busy[UNPACK])) return q;
            found = q;
        }
    return found;
}

/* ---- Threads ---- */

/* The lock is held only for moments, and sleeping on it would cost far more. */
static void lock(dispatcher *d) {
    for (int tries = 0; tries < LOCK_TRIES; tries++)
        if (!pthread_mutex_trylock(&d->lock)) return;
    pthread_mutex_lock(&d->lock);
}

/* Unlocks, and wakes a thread for each other queue that has a step ready. */
static void unlock_and_share(dispatcher *d) {
    const product *p = d->product;
    int ready = 0, wakes = 0;
    for (int i = 0; i < p->count; i++) ready += ready_step(p, p->queues + i) < STEPS;
    ready -= d->awake + !d->caller_sleeps - d->busy; /* those threads are on their way */
    int caller = ready > 0 && d->caller_sleeps;
    if (caller) d->caller_sleeps = 0;
    ready -= caller;
    for (; wakes < ready && d->awake < NM_MIN(d->started, d->wanted - 1); wakes++) d->awake++;
    d->wakes += wakes;
    int all = wakes && d->awake == d->started;
    pthread_mutex_unlock(&d->lock);
    if (caller) pthread_cond_signal(&d->caller_wakes);
    if (all) pthread_cond_broadcast(&d->worker_wakes);
    while (!all && wakes--) pthread_cond_signal(&d->worker_wakes);
}

/* Called and left with the lock held. Returns when no step is ready. */
static void take_steps(dispatcher *d) {
    product *p = d->product;
    for (progress *q = NULL; p && (q = choose_queue(p, q));) {
        int step = ready_step(p, q);
        q->busy[step] = 1, d->busy++;
        unlock_and_share(d);
        if (p->slots > 1)
            take_step(p, q, step, q->queue->jobs + q->done[step]);
        else
            take_all_steps(p, q);
        lock(d);
        q->busy[step] = 0, d->busy--, q->done[step]++;
        if (p->slots == 1 || (step == CALLS && q->status)) q->stopped = 1;
    }
}

/* Cores end at about the same time, and waking takes as long as a small run. So the caller first
 * watches for a moment. */
static void wait_for_workers(dispatcher *d) {
    d->caller_sleeps = 1;
    pthread_mutex_unlock(&d->lock);
    for (double end = now() + WATCH_SECONDS; d->caller_sleeps && now() < end;) sched_yield();
    lock(d);
    while (d->caller_sleeps) pthread_cond_wait(&d->caller_wakes, &d->lock);
}

static void *work(void *context) {
    dispatcher *d = context;
    pthread_mutex_lock(&d->lock);
    while (!d->stopping) {
        if (!d->wakes) {
            pthread_cond_wait(&d->worker_wakes, &d->lock);
            continue;
        }
        d->wakes--;
        take_steps(d);
        d->awake--;
        if (!d->busy && d->caller_sleeps) {
            d->caller_sleeps = 0;
            pthread_cond_signal(&d->caller_wakes);
        }
    }
    pthread_mutex_unlock(&d->lock);
    return NULL;
}

/* Workers leave asynchronous signals to Python's threads, so that none interrupts a run. */
static void start_workers(dispatcher *d, int wanted) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    while (d->started < wanted && !pthread_create(d->threads + d->started, NULL, work, d))
        d->started++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static dispatcher new_dispatcher(void) {
    return (dispatcher){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
                        PTHREAD_COND_INITIALIZER, .pid = getpid()};
}

static void multiply(dispatcher *d, product *p, int threads) {
    lock(d);
    if (d->started < threads - 1) start_workers(d, threads - 1);
    d->product = p, d->wanted = threads;
    for (take_steps(d); d->busy; take_steps(d)) wait_for_workers(d);
    d->product = NULL;
    pthread_mutex_unlock(&d->lock);
    for (progress *q = p->queues; q < p->queues + p->count; q++)
        if (q->aside && !q->status) add_aside(p, q);
}

static void destroy(PyObject *capsule) {
    dispatcher *d = PyCapsule_GetPointer(capsule, CAPSULE);
    if (d->pid == getpid()) { /* a forked child has none of the threads */
        pthread_mutex_lock(&d->lock);
        d->stopping = 1;
        pthread_cond_broadcast(&d->worker_wakes);
        pthread_mutex_unlock(&d->lock);
        for (int i = 0; i < d->started; i++) pthread_join(d->threads[i], NULL);
    }
    free(d);
}

PyObject *py_dispatcher(PyObject *self, PyObject *args) {
    dispatcher *d = malloc(sizeof *d);
    if (!d) return PyErr_NoMemory();
    *d = new_dispatcher();
    PyObject *capsule = PyCapsule_New(d, CAPSULE, destroy);
    if (!capsule) free(d);
    return capsule;
}

/* ---- A product ---- */

static int begin(product *p, const program *source) {
    p->slots = source->slots;
    for (; p->count < source->count; p->count++) {
        progress *q = p->queues + p->count;
        const job *first = (q->queue = source->queues + p->count)->jobs;
        if (first->aside && !(q->aside = PyMem_Malloc(4 * first->rows * first->c.n)))
            return PyErr_NoMemory() != NULL;
    }
    return 1;
}

static PyObject *outcome(const product *p) {
    progress all = {0};
    for (const progress *q = p->queues; q < p->queues + p->count; q++) {
        if (q->status) all.failed = q->failed, all.status = q->status;
        all.non_finite |= q->non_finite, all.flushed += q->flushed;
        for (int i = 0; i < STEPS; i++) all.seconds[i] = NM_MAX(all.seconds[i], q->seconds[i]);
    }
    return Py_BuildValue("KiOnddd", (unsigned long long)all.failed, all.status,
                         all.non_finite ? Py_True : Py_False, all.flushed, all.seconds[PACK],
                         all.seconds[CALLS], all.seconds[UNPACK]);
}

static int read_scales(product *p, PyObject *const *args) {
    p->scaled = 1;
    return nm_optional(args[0], &p->rows) && nm_optional(args[1], &p->columns) &&
           nm_optional(args[2], &p->bias) && require(p->a.matrices == 1, "a batch has no scales") &&
           nm_check(&p->rows, "rows", 1, p->out.rows, 4, NM_ROWS) &&
           nm_check(&p->columns, "columns", 1, p->out.cols, 4, NM_ROWS) &&
           nm_check(&p->bias, "bias", 1, p->out.cols, 4, NM_ROWS);
}

static int read_rounded(product *p, PyObject *const *args) {
    p->is_bfloat = args[1] == Py_True;
    return nm_output(args[0], &p->rounded) &&
           nm_check(&p->rounded, "rounded", p->out.rows, p->out.cols, 2, NM_ROWS);
}

static PyObject *run(dispatcher *d, product *p) {
    dispatcher alone = new_dispatcher();
    int forked = alone.pid != d->pid;
    Py_BEGIN_ALLOW_THREADS
    multiply(forked ? &alone : d, p, forked ? 1 : p->count * p->slots);
    Py_END_ALLOW_THREADS
    return outcome(p);
}

/* (dispatcher, program, a, out[, rows, columns, bias[, rounded, is_bfloat]])
 * -> the outcome, or None if it declines. */
PyObject *py_run(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    PyObject *result = NULL;
    product p = {0};
    const program *source;
    dispatcher *d;
    if (require(count == 4 || count == 7 || count == 9, "wrong number of arguments") &&
        (d = PyCapsule_GetPointer(args[0], CAPSULE)) &&
        nm_acquire(args[2], &p.a, PyBUF_STRIDES, 3) &&
        nm_acquire(args[3], &p.out, PyBUF_STRIDED, 3) &&
        (source = program_for(args[1], &p.a, &p.out)) &&
        (count == 4 || read_scales(&p, args + 4)) &&
        (count < 9 || read_rounded(&p, args + 7)) && begin(&p, source))
        result = nm_are_moderate(&p.rows) ? run(d, &p) : Py_NewRef(Py_None);
    for (int i = 0; i < MAX_QUEUES; i++) PyMem_Free(p.queues[i].aside);
    nm_release(&p.a), nm_release(&p.out), nm_release(&p.rounded);
    nm_release(&p.rows), nm_release(&p.columns), nm_release(&p.bias);
    return result;
}
