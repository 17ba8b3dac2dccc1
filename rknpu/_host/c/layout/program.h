/* A compiled program. rknpu/_host/dispatch.py describes its parts. */
#ifndef NPUMAT_PROGRAM_H
#define NPUMAT_PROGRAM_H

#include "layout.h"

enum { MAX_QUEUES = 4, MAX_SLOTS = 2, MAX_CALLS = 8, MAX_ARGUMENTS = 3 };

typedef struct {
    uintptr_t *memo, function, arguments[MAX_ARGUMENTS];
    ptrdiff_t flushes;
    int count;
} call;

typedef struct {
    ptrdiff_t matrix, top, rows, start, column;
    int aside, last;
    a_buffer a;
    unpacking c; /* all but its destination */
    call calls[MAX_CALLS];
    int count;
} job;

typedef struct {
    job *jobs;
    ptrdiff_t count;
} queue;

typedef struct {
    queue queues[MAX_QUEUES];
    int count, slots;
} program;

/* The program in a capsule, if it stays inside `a` and `out`; or NULL, with an error set. */
NM_HIDDEN const program *program_for(PyObject *capsule, const nm_array *a, const nm_array *out);

#endif
