/* Which cores the pool uses. A product waits for its slowest thread, and an RK3588's little cores
 * have less than half the speed of its big ones. */
#include "pool.h"

#ifdef __linux__
#include <stdio.h>

/* The kernel's measure of a core, which is 1024 for the largest. It is 0 where it has none. */
static long capacity_of(const char *root, int cpu) {
    char path[4096];
    long capacity = 0;
    snprintf(path, sizeof path, "%s/cpu%d/cpu_capacity", root, cpu);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    if (fscanf(file, "%ld", &capacity) != 1) capacity = 0;
    fclose(file);
    return capacity;
}

int big_cores(const char *root, cpu_set_t *big) {
    cpu_set_t allowed;
    long capacities[CPU_SETSIZE], largest = 0;
    CPU_ZERO(big);
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return 0;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        if ((capacities[cpu] = capacity_of(root, cpu)) <= 0) return 0;
        largest = NM_MAX(largest, capacities[cpu]);
    }
    /* An RK3588's two big clusters may differ a little. Its little cores have 400 to 530. */
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &allowed) && 5 * capacities[cpu] >= 3 * largest) CPU_SET(cpu, big);
    }
    return CPU_EQUAL(big, &allowed) ? 0 : CPU_COUNT(big);
}
#endif
