/* Loops that do nothing but read memory, or multiply and add, on every thread at once.
 *
 * They are built for the machine at hand, and share no code with npumat's kernels. Threads take
 * pieces of work as they come free, so a little core adds to a figure and never holds it down.
 * Each function returns its bytes or multiply-adds a second. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

/* SUMS independent sums hide the latency, and fit the registers. */
#if defined(__AVX512BW__)
enum { WIDTH = 64, SUMS = 24 };
#elif defined(__AVX2__)
enum { WIDTH = 32, SUMS = 12 };
#elif defined(__aarch64__)
enum { WIDTH = 16, SUMS = 24 };
#else
#error "the limits are measured on AVX2, AVX-512 and 64-bit Arm"
#endif

/* The compiler must take x to be read and changed here. */
#if defined(__aarch64__)
#define OPAQUE(x) __asm__ volatile("" : "+w"(x))
#else
#define OPAQUE(x) __asm__ volatile("" : "+v"(x))
#endif
#define UNROLLED _Pragma("GCC unroll 32")
#define VECTOR(type, bytes) type __attribute__((vector_size(bytes)))

typedef VECTOR(float, WIDTH) Floats;
typedef VECTOR(long long, WIDTH) Bits;

/* The quickest 8-bit product that the CPU has, and its multiply-adds. The 16-bit sums of the
 * lesser forms would overflow, so a kernel must also widen them now and then. */
#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
#define DOT(s, x, y) _mm512_dpbusd_epi32(s, x, y)
enum { DOTS = 64 };
#elif defined(__AVX512BW__)
#define DOT(s, x, y) _mm512_add_epi16(s, _mm512_maddubs_epi16(x, y))
enum { DOTS = 64 };
#elif defined(__AVXVNNI__)
#define DOT(s, x, y) _mm256_dpbusd_avx_epi32(s, x, y)
enum { DOTS = 32 };
#elif defined(__AVX2__)
#define DOT(s, x, y) _mm256_add_epi16(s, _mm256_maddubs_epi16(x, y))
enum { DOTS = 32 };
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#define DOT(s, x, y) (Bits) vmmlaq_s32((int32x4_t)s, (int8x16_t)x, (int8x16_t)y)
enum { DOTS = 32 };
#elif defined(__ARM_FEATURE_DOTPROD)
#define DOT(s, x, y) (Bits) vdotq_s32((int32x4_t)s, (int8x16_t)x, (int8x16_t)y)
enum { DOTS = 16 };
#else
#define DOT(s, x, y) (Bits) vmlal_high_s8((int16x8_t)s, (int8x16_t)x, (int8x16_t)y)
enum { DOTS = 8 };
#endif
#define FMA(s, x, y) (s + x * y)

enum { MAX_THREADS = 256, LINE = 64, PIECE_BYTES = 1 << 20, PIECE_STEPS = 4096 };

typedef struct Job {
    void (*piece)(const struct Job *, long index);
    long pieces, streams, ahead;
    const char *memory;
    int threads;
    atomic_int arrived;
    atomic_long next;
} Job;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void take_pieces(Job *job) {
    for (long i; (i = job->next++) < job->pieces;) job->piece(job, i);
    job->arrived++;
}

static void *worker(void *argument) {
    Job *job = argument;
    job->arrived++;
    while (job->arrived < job->threads) {}
    take_pieces(job);
    return NULL;
}

/* Pieces a second, leaving out the threads' start and end. */
static double rate(Job *job) {
    pthread_t workers[MAX_THREADS];
    int count = 0;
    while (count < job->threads - 1 && count < MAX_THREADS &&
           !pthread_create(&workers[count], NULL, worker, job))
        count++;
    while (job->arrived < count) {}
    double start = now();
    job->arrived = job->threads;
    take_pieces(job);
    while (job->arrived <= job->threads + count) {}
    double seconds = now() - start;
    while (count) pthread_join(workers[--count], NULL);
    return job->pieces / seconds;
}

#define READER(name, bytes)                                                         \
    static void name(const Job *job, long index) {                                  \
        const char *start = job->memory + index * PIECE_BYTES;                      \
        long streams = job->streams, ahead = job->ahead;                            \
        /* An odd number of lines, so that streams fall in different cache sets. */ \
        long length = (PIECE_BYTES / LINE / streams - 1 | 1) * LINE;                \
        for (const char *p = start; p < start + length; p += LINE)                  \
            for (long s = 0; s < streams; s++) {                                    \
                if (ahead) __builtin_prefetch(p + s * length + ahead);              \
                READ_LINE(p + s * length, bytes);                                   \
            }                                                                       \
        for (long i = streams * length; i < PIECE_BYTES; i += LINE)                 \
            READ_LINE(start + i, bytes);                                            \
    }
#define READ_LINE(p, bytes)                                               \
    UNROLLED for (int at = 0; at < LINE; at += bytes) {                   \
        VECTOR(float, bytes) x = *(const VECTOR(float, bytes) *)(p + at); \
        OPAQUE(x);                                                        \
    }

READER(read_narrow, WIDTH / 2)
READER(read_wide, WIDTH)

/* `memory` is aligned to a line. `ahead` is how many bytes ahead to prefetch, or 0 for none. */
double read_rate(int threads, const char *memory, long bytes, int wide, int streams, int ahead) {
    Job job = {wide ? read_wide : read_narrow, bytes / PIECE_BYTES, streams, ahead, memory, threads};
    return rate(&job) * PIECE_BYTES;
}

/* The operands are zero, which costs the least power and so allows the highest clock. */
#define MULTIPLIER(name, Type, STEP)                     \
    static void name(const Job *job, long index) {       \
        Type sums[SUMS] = {0}, x = {0}, y = {0};         \
        OPAQUE(y);                                       \
        for (int step = 0; step < PIECE_STEPS; step++) { \
            UNROLLED for (int i = 0; i < SUMS; i++) {    \
                OPAQUE(x);                               \
                sums[i] = STEP(sums[i], x, y);           \
                OPAQUE(sums[i]);                         \
            }                                            \
        }                                                \
    }

MULTIPLIER(multiply_floats, Floats, FMA)
MULTIPLIER(multiply_bytes, Bits, DOT)

double float32_rate(int threads) {
    Job job = {multiply_floats, 100 * threads, .threads = threads};
    return rate(&job) * PIECE_STEPS * SUMS * (WIDTH / 4);
}

double int8_rate(int threads) {
    Job job = {multiply_bytes, 100 * threads, .threads = threads};
    return rate(&job) * PIECE_STEPS * SUMS * DOTS;
}
