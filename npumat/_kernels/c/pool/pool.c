/* The one thread pool. Workers start on first need, and sleep soon after a job so that BLAS and
 * other processes get the cores. The caller works too, and never waits for a worker to wake. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

enum { MAX_THREADS = 64, SPIN_NANOSECONDS = 100000, STACK_BYTES = 1 << 20 };
/* `gate` counts the workers inside the job. They may enter only while it has this bit. */
enum { OPEN = 1 << 16 };

static struct {
    pthread_mutex_t lock;
    pthread_cond_t posted, finished;
    atomic_int limit, choosing, busy, gate, sleepers;
    atomic_uint generation;
    int workers;
#ifdef __linux__
    int big_count; /* if not 0, workers stay on these cores */
    cpu_set_t big;
#endif
    /* The job. Only the holder of `busy` writes it, while the gate is shut and empty. */
    nm_task task;
    void *context;
    ptrdiff_t count, grain;
    int threads;
    atomic_ptrdiff_t next;
} pool;

/* Another library's OpenMP threads, which run this thread's jobs in place of the workers. */
static __thread struct {
    pool_start_team start;
    int size;
} team;

/* A forked child has none of the workers, and may have inherited a held lock. */
static void reset(void) {
    memset(&pool, 0, sizeof pool);
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.posted, NULL);
    pthread_cond_init(&pool.finished, NULL);
}

int pool_init(void) {
    static int done;
    if (done++) return 0;
    reset();
    return pthread_atfork(NULL, NULL, reset);
}

/* The least of the usable big cores and the usual thread-count variables. */
static int default_threads(void) {
    static const char *names[] = {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"};
    long count = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) count = CPU_COUNT(&allowed);
    if (pool.big_count) count = pool.big_count;
#endif
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const char *text = getenv(names[i]);
        long asked = text ? strtol(text, NULL, 10) : 0;
        if (asked > 0) count = NM_MIN(count, asked);
    }
    return (int)NM_MAX(1, NM_MIN(count, MAX_THREADS));
}

void pool_set_threads(int count, const char *root) {
#ifdef __linux__
    pool.big_count = big_cores(root, &pool.big);
#endif
    pool.limit = count > 0 ? NM_MIN(count, MAX_THREADS) : default_threads();
}

void pool_use_team(pool_start_team start, int size) {
    team.start = start;
    team.size = start ? NM_MAX(size, 1) : 0;
}

int pool_team_size(void) { return team.size; }

int pool_threads(void) {
    if (team.size) return team.size;
    if (pool.limit) return pool.limit;
    if (atomic_exchange(&pool.choosing, 1)) return 1; /* another thread is at it */
    pool_set_threads(0, CPU_ROOT);
    return pool.limit;
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* One turn of a spin loop; false once it is time to sleep instead. */
static int spin(int64_t since) {
    for (int i = 0; i < 8; i++) {
#if NM_X86
        _mm_pause();
#elif NM_ARM
        __asm__ volatile("yield");
#endif
    }
    return now() - since < SPIN_NANOSECONDS;
}

/* Ranges shrink as the job runs out, so that a little core is never left with a long last one. */
static void take_ranges(void) {
    ptrdiff_t begin = pool.next;
    while (begin < pool.count) {
        ptrdiff_t grains = (pool.count - begin) / pool.grain / (4 * pool.threads);
        ptrdiff_t end = NM_MIN(pool.count, begin + NM_MAX(grains, 1) * pool.grain);
        if (atomic_compare_exchange_weak(&pool.next, &begin, end)) {
            pool.task(pool.context, begin, end);
            begin = pool.next;
        }
    }
}

static void work_in_team(void *unused) { take_ranges(); }

static void await_job(unsigned seen) {
    for (int64_t since = now(); pool.generation == seen;) {
        if (spin(since)) continue;
        pthread_mutex_lock(&pool.lock);
        pool.sleepers++;
        while (pool.generation == seen) pthread_cond_wait(&pool.posted, &pool.lock);
        pool.sleepers--;
        pthread_mutex_unlock(&pool.lock);
    }
}

static void notify(pthread_cond_t *condition) {
    pthread_mutex_lock(&pool.lock);
    pthread_mutex_unlock(&pool.lock);
    pthread_cond_broadcast(condition);
}

static void *work(void *unused) {
#ifdef __linux__
    if (pool.big_count) sched_setaffinity(0, sizeof pool.big, &pool.big);
#endif
    for (;;) {
        unsigned seen = pool.generation;
        int gate = pool.gate;
        while (gate & OPEN && !atomic_compare_exchange_weak(&pool.gate, &gate, gate + 1)) {}
        if (gate & OPEN) {
            if (gate - OPEN + 1 < pool.threads) take_ranges();
            if (--pool.gate == 0) notify(&pool.finished);
        }
        await_job(seen);
    }
    return NULL;
}

/* Workers block every signal, which leaves Ctrl-C to Python. Failing to start one is harmless. */
static void start_workers(int count) {
    sigset_t all, old;
    pthread_attr_t attributes;
    pthread_t thread;
    if (pool.workers >= count || pthread_attr_init(&attributes)) return;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    while (pool.workers < count && !pthread_create(&thread, &attributes, work, NULL))
        pool.workers++;
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    pthread_attr_destroy(&attributes);
}

static void await_workers(void) {
    for (int64_t since = now(); pool.gate;) {
        if (spin(since)) continue;
        pthread_mutex_lock(&pool.lock);
        while (pool.gate) pthread_cond_wait(&pool.finished, &pool.lock);
        pthread_mutex_unlock(&pool.lock);
    }
}

static void run_on_workers(void) {
    start_workers(pool.threads - 1);
    pool.gate = OPEN;
    pool.generation++;
    if (pool.sleepers) notify(&pool.posted);
    take_ranges();
    pool.gate -= OPEN;
    await_workers();
}

void pool_run(ptrdiff_t count, ptrdiff_t grain, nm_task task, void *context) {
    if (count <= 0) return;
    grain = NM_MAX(grain, 1);
    int threads = count <= grain ? 1 : (int)NM_MIN(pool_threads(), NM_CEIL_DIV(count, grain));
    if (threads == 1 || atomic_exchange(&pool.busy, 1)) {
        task(context, 0, count);
        return;
    }
    pool.task = task;
    pool.context = context;
    pool.count = count;
    pool.grain = grain;
    pool.threads = threads;
    pool.next = 0;
    if (team.start)
        team.start(work_in_team, NULL, team.size, 0); /* a smaller team would end threads */
    else
        run_on_workers();
    pool.busy = 0;
}
