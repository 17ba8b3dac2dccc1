/* A librknnrt that computes nothing, so that all the time of a call is the host's.
 *
 * It answers as an RK3588, hands out fresh memory, and counts what binding B would flush.
 * A run returns at once, or after stand_in_sleep_ns. With stand_in_computes set, it does an int8
 * product in plain loops, for checking a contender before it is timed. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "rknn_matmul_api.h"

enum { MAX_SHAPES = 16, FD = 1000 };

long stand_in_sleep_ns, stand_in_computes;
atomic_long stand_in_flushed;

typedef struct {
    rknn_matmul_shape shapes[MAX_SHAPES];
    char *a[MAX_SHAPES], *b, *c[MAX_SHAPES];
    int count, selected, native;
} context;

static void describe(rknn_matmul_tensor_attr *attr, char name, int size, const int dims[4]) {
    *attr = (rknn_matmul_tensor_attr){{name}, .size = size};
    for (; attr->n_dims < 4 && dims[attr->n_dims]; attr->n_dims++)
        attr->dims[attr->n_dims] = dims[attr->n_dims];
}

int rknn_matmul_create_dynamic_shape(rknn_matmul_ctx *ctx, rknn_matmul_info *info, int count,
                                     rknn_matmul_shape *shapes, rknn_matmul_io_attr *attrs) {
    if (count > MAX_SHAPES) return RKNN_ERR_PARAM_INVALID;
    context *x = calloc(1, sizeof *x);
    int size = info->type == RKNN_FLOAT16_MM_FLOAT16_TO_FLOAT32 ? 2 : 1;
    int group = 16 / size, tile = 32 / size;
    x->count = count, x->native = info->AC_layout;
    for (int i = 0; i < count; i++) {
        int m = shapes[i].M, k = shapes[i].K, n = shapes[i].N;
        x->shapes[i] = shapes[i];
        describe(&attrs[i].A, 'A', m * k * size,
                 x->native ? (int[4]){k / group, m, group} : (int[4]){m, k});
        describe(&attrs[i].B, 'B', k * n * size, (int[4]){n / tile, k / 32, tile, 32});
        describe(&attrs[i].C, 'C', m * n * 4, x->native ? (int[4]){n / 4, m, 4} : (int[4]){m, n});
    }
    *ctx = (rknn_matmul_ctx)x;
    return 0;
}

int rknn_matmul_create(rknn_matmul_ctx *ctx, rknn_matmul_info *info, rknn_matmul_io_attr *attr) {
    rknn_matmul_shape shape = {info->M, info->K, info->N};
    return rknn_matmul_create_dynamic_shape(ctx, info, 1, &shape, attr);
}

int rknn_matmul_destroy(rknn_matmul_ctx ctx) {
    free((context *)ctx);
    return 0;
}

int rknn_query(rknn_context ctx, rknn_query_cmd cmd, void *info, uint32_t size) {
    *(rknn_sdk_version *)info = (rknn_sdk_version){"2.3.2 (stand-in)", "0.9.8"};
    return 0;
}

rknn_tensor_mem *rknn_create_mem_from_fd(rknn_context ctx, int32_t fd, void *address,
                                         uint32_t size, int32_t offset) {
    rknn_tensor_mem *mem = malloc(sizeof *mem);
    *mem = (rknn_tensor_mem){address, 0, fd, offset, size, RKNN_TENSOR_MEMORY_FLAGS_FROM_FD};
    return mem;
}

/* Untouched pages, advised as NumPy advises its own. */
rknn_tensor_mem *rknn_create_mem(rknn_context ctx, uint32_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    madvise(pages, size, MADV_HUGEPAGE);
#endif
    rknn_tensor_mem *mem = rknn_create_mem_from_fd(ctx, FD, pages, size, 0);
    mem->flags = RKNN_TENSOR_MEMORY_FLAGS_ALLOC_INSIDE;
    return mem;
}

int rknn_destroy_mem(rknn_context ctx, rknn_tensor_mem *mem) {
    if (mem->flags == RKNN_TENSOR_MEMORY_FLAGS_ALLOC_INSIDE) munmap(mem->virt_addr, mem->size);
    free(mem);
    return 0;
}

int rknn_mem_sync(rknn_context ctx, rknn_tensor_mem *mem, rknn_mem_sync_mode mode) { return 0; }

int rknn_matmul_set_core_mask(rknn_matmul_ctx ctx, rknn_core_mask mask) { return 0; }

int rknn_matmul_set_dynamic_shape(rknn_matmul_ctx ctx, rknn_matmul_shape *shape) {
    context *x = (context *)ctx;
    for (int i = 0; i < x->count; i++)
        if (!memcmp(shape, x->shapes + i, sizeof *shape)) return x->selected = i, 0;
    return RKNN_ERR_FAIL;
}

int rknn_matmul_set_io_mem(rknn_matmul_ctx ctx, rknn_tensor_mem *mem,
                           rknn_matmul_tensor_attr *attr) {
    context *x = (context *)ctx;
    char name = attr->name[0];
    *(name == 'B' ? &x->b : (name == 'A' ? x->a : x->c) + x->selected) =
        (char *)mem->virt_addr + mem->offset;
    if (name == 'B') stand_in_flushed += mem->size;
    return 0;
}

static void multiply(const context *x) {
    rknn_matmul_shape s = x->shapes[x->selected];
    const int8_t *a = (int8_t *)x->a[x->selected], *b = (int8_t *)x->b;
    int32_t *c = (int32_t *)x->c[x->selected];
    for (int m = 0; m < s.M; m++)
        for (int n = 0; n < s.N; n++) {
            int32_t sum = 0;
            for (int k = 0; k < s.K; k += 16) {
                const int8_t *row = a + (x->native ? k * s.M + m * 16 : m * s.K + k);
                const int8_t *column = b + n / 32 * 32 * s.K + k / 32 * 1024 + n % 32 * 32 + k % 32;
                for (int i = 0; i < 16; i++) sum += row[i] * column[i];
            }
            c[x->native ? (n / 4 * s.M + m) * 4 + n % 4 : m * s.N + n] = sum;
        }
}

int rknn_matmul_run(rknn_matmul_ctx ctx) {
    if (stand_in_computes) multiply((context *)ctx);
    if (stand_in_sleep_ns) nanosleep(&(struct timespec){0, stand_in_sleep_ns}, NULL);
    return 0;
}
