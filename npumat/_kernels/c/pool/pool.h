#include "common.h"

#include <sched.h>

#define CPU_ROOT "/sys/devices/system/cpu"

#ifdef __linux__
/* How many of the CPUs that this thread may use are big, or 0 if none is known to be little. */
NM_HIDDEN int big_cores(const char *root, cpu_set_t *big);
#endif

NM_HIDDEN int pool_init(void);
NM_HIDDEN int pool_threads(void);
/* A `count` of 0 is the default. `root` describes the CPUs, as CPU_ROOT does. */
NM_HIDDEN void pool_set_threads(int count, const char *root);
/* GOMP_parallel: runs `work` on each of an OpenMP team's threads, and waits for them. */
typedef void (*pool_start_team)(void (*work)(void *), void *data, unsigned size, unsigned flags);
/* The calling thread's jobs go to such a team, until it passes NULL. */
NM_HIDDEN void pool_use_team(pool_start_team start, int size);
NM_HIDDEN int pool_team_size(void);
NM_HIDDEN void pool_run(ptrdiff_t count, ptrdiff_t grain, nm_task task, void *context);
