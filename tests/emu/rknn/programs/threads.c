/* Three threads, one NPU core each, multiply int8 matrices with no explicit sync. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rknn_matmul_api.h"

enum { M = 5, K = 96, N = 64, ROUNDS = 20 };

#define CHECK(call) ((call) == RKNN_SUCC ? (void)0 : (fprintf(stderr, "%s failed\n", #call), exit(3)))

static int leak;

static void *work(void *argument)
{
    unsigned core = (unsigned)(size_t)argument, seed = core;
    rknn_matmul_info info = {.M = M, .K = K, .N = N, .type = RKNN_INT8_MM_INT8_TO_INT32};
    rknn_matmul_io_attr io;
    rknn_matmul_ctx ctx;
    size_t right = 0;

    CHECK(rknn_matmul_create(&ctx, &info, &io));
    CHECK(rknn_matmul_set_core_mask(ctx, (rknn_core_mask)(1 << core)));
    rknn_tensor_mem *a = rknn_create_mem(ctx, io.A.size), *b = rknn_create_mem(ctx, io.B.size);
    rknn_tensor_mem *c = rknn_create_mem(ctx, io.C.size);
    int8_t *left = a->virt_addr, *weights = b->virt_addr;
    for (int i = 0; i < K * N; i++)
        weights[i] = (int8_t)rand_r(&seed);
    CHECK(rknn_matmul_set_io_mem(ctx, a, &io.A));
    CHECK(rknn_matmul_set_io_mem(ctx, b, &io.B));
    CHECK(rknn_matmul_set_io_mem(ctx, c, &io.C));
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < M * K; i++)
            left[i] = (int8_t)rand_r(&seed);
        CHECK(rknn_matmul_run(ctx));
        for (int i = 0; i < M * N; i++) {
            int32_t sum = 0;
            for (int k = 0; k < K; k++)
                sum += left[i / N * K + k] * weights[k * N + i % N];
            right += sum == ((int32_t *)c->virt_addr)[i];
        }
    }
    CHECK(rknn_destroy_mem(ctx, a));
    CHECK(rknn_destroy_mem(ctx, b));
    if (!leak) {
        CHECK(rknn_destroy_mem(ctx, c));
        CHECK(rknn_matmul_destroy(ctx));
    }
    return (void *)right;
}

static rknn_matmul_ctx kept;

static void destroy_kept(void)
{
    CHECK(rknn_matmul_destroy(kept));
}

int main(int count, char **arguments)
{
    pthread_t threads[3];
    size_t right = 0;

    leak = count > 1 && !strcmp(arguments[1], "leak");
    for (size_t core = 0; core < 3; core++)
        pthread_create(&threads[core], NULL, work, (void *)core);
    for (int core = 0; core < 3; core++) {
        void *result;
        pthread_join(threads[core], &result);
        right += (size_t)result;
    }
    printf("%zu wrong\n", 3 * ROUNDS * M * N - right);

    /* Freed by an exit handler, as a C++ global would be: not a leak. */
    rknn_matmul_info info = {.M = M, .K = K, .N = N, .type = RKNN_INT8_MM_INT8_TO_INT32};
    rknn_matmul_io_attr io;
    CHECK(rknn_matmul_create(&kept, &info, &io));
    return atexit(destroy_kept);
}
