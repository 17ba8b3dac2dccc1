#include "common.h"

NM_HIDDEN int pool_init(void);
NM_HIDDEN int pool_threads(void);
NM_HIDDEN void pool_set_threads(int count);
NM_HIDDEN void pool_run(ptrdiff_t count, ptrdiff_t grain, nm_task task, void *context);
