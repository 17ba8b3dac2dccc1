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
NM_HIDDEN void pool_run(ptrdiff_t count, ptrdiff_t grain, nm_task task, void *context);
