/* Packs A and unpacks C. Both move 8 or 16 bytes at a time between rows and groups, which the
 * compiler does with the vectors that every aarch64 and x86-64 has. */
#include "layout.h"

enum { ROWS = 32, LINE = 64 };
enum { COPY, NIBBLES, ADD_FLOAT, ADD_INT, WIDEN, ADD_WIDENED };

#define ELEMENTS(to_type, from_type, statement)                                \
    for (ptrdiff_t i = 0; i < bytes / (ptrdiff_t)sizeof(from_type); i++) {     \
        to_type *x = (to_type *)to + i;                                        \
        from_type y = ((const from_type *)from)[i];                            \
        statement;                                                             \
    }

/* Applies `operation` to `bytes` bytes of `from`. */
NM_INLINE void move(char *restrict to, const char *restrict from, ptrdiff_t bytes, int operation) {
    if (operation == COPY) memcpy(to, from, bytes);
    if (operation == NIBBLES)
        for (ptrdiff_t i = 0; i < bytes; i += 32) pack_nibbles(to + i / 2, from + i);
    if (operation == ADD_FLOAT) ELEMENTS(float, float, *x += y)
    if (operation == ADD_INT) ELEMENTS(uint32_t, uint32_t, *x += y)
    if (operation == WIDEN) ELEMENTS(int32_t, int16_t, *x = y)
    if (operation == ADD_WIDENED) ELEMENTS(uint32_t, int16_t, *x += (uint32_t)y)
}

/* A grid of equal pieces: how many, and how far apart they lie on each side. */
typedef struct {
    ptrdiff_t rows, groups, to_row, to_group, from_row, from_group;
} grid;

/* Goes through blocks in which both sides use whole cache lines. */
NM_INLINE void move_grid(char *to, const char *from, grid g, ptrdiff_t bytes, int operation) {
    const ptrdiff_t across = NM_MAX(LINE / bytes, 1);
    for (ptrdiff_t top = 0; top < g.rows; top += ROWS) {
        ptrdiff_t bottom = NM_MIN(top + ROWS, g.rows), left = 0;
#define MOVE(row, group)                                      \
    move(to + (row) * g.to_row + (group) * g.to_group,        \
         from + (row) * g.from_row + (group) * g.from_group, bytes, operation)
        for (; left + across <= g.groups; left += across)
            for (ptrdiff_t row = top; row < bottom; row++)
                for (ptrdiff_t i = 0; i < across; i++) MOVE(row, left + i);
        for (; left < g.groups; left++)
            for (ptrdiff_t row = top; row < bottom; row++) MOVE(row, left);
    }
}

NM_INLINE void move_sized(char *to, const char *from, grid g, ptrdiff_t bytes, int operation) {
    if (!g.groups || !bytes) return;
    if (bytes == 16)
        move_grid(to, from, g, 16, operation);
    else if (bytes == 8)
        move_grid(to, from, g, 8, operation);
    else
        move_grid(to, from, g, bytes, operation);
}

static void move_any(char *to, const char *from, grid g, ptrdiff_t bytes, int operation) {
    int same_size = operation == COPY || operation == ADD_FLOAT || operation == ADD_INT;
    if (same_size && g.groups && g.to_group == bytes && g.from_group == bytes)
        bytes *= g.groups, g.groups = 1; /* as for M = 1, where the groups lie side by side */
    switch (operation) {
    case COPY: move_sized(to, from, g, bytes, COPY); break;
    case NIBBLES: move_grid(to, from, g, 32, NIBBLES); break;
    case ADD_FLOAT: move_sized(to, from, g, bytes, ADD_FLOAT); break;
    case ADD_INT: move_sized(to, from, g, bytes, ADD_INT); break;
    case WIDEN: move_sized(to, from, g, bytes, WIDEN); break;
    default: move_sized(to, from, g, bytes, ADD_WIDENED);
    }
}

/* ---- A ---- */

/* The group that the rows end in. `present` counts bytes of `a`, and `stored` bytes of `to`. */
static void pack_ragged(char *to, const nm_array *a, ptrdiff_t start, ptrdiff_t present,
                        ptrdiff_t stored, int nibbles) {
    for (ptrdiff_t row = 0; row < a->rows; row++, to += stored) {
        const char *from = (char *)nm_row(a, row) + start;
        memset(to + (present >> nibbles), 0, stored - (present >> nibbles));
        if (!nibbles) memcpy(to, from, present);
        for (ptrdiff_t i = 0; nibbles && i < present; i++)
            to[i / 2] = i % 2 ? to[i / 2] | (from[i] & 15) << 4 : from[i] & 15;
    }
}

int pack_a(const nm_array *a, const a_buffer *buffer) {
    char *out = buffer->out;
    const ptrdiff_t m = buffer->m, k = buffer->k, group = buffer->group;
    const int nibbles = buffer->nibbles;
    ptrdiff_t bytes = group * a->itemsize, stored = bytes >> nibbles, whole = a->cols / group;
    ptrdiff_t ragged = a->cols % group * a->itemsize;
    grid g = {a->rows, whole, stored, m * stored, a->row_stride, bytes};
    if (nibbles && whole && group > 32) /* row-major: its pieces lie side by side */
        g.groups = group / 32, g.to_group = 16, g.from_group = 32;
    move_any(out, a->data, g, bytes, nibbles ? NIBBLES : COPY);
    if (ragged) pack_ragged(out + whole * m * stored, a, whole * bytes, ragged, stored, nibbles);
    for (ptrdiff_t i = a->rows < m ? 0 : whole; i < k / group; i++) {
        ptrdiff_t filled = i < whole + (ragged > 0) ? a->rows : 0;
        if (filled < m) memset(out + (i * m + filled) * stored, 0, (m - filled) * stored);
    }
    return a->itemsize == 2 && has_non_finite(out, 2 * m * k);
}

int describe_a(a_buffer *buffer, const nm_array *out) {
    ptrdiff_t k = buffer->k, group = buffer->group;
    buffer->out = out->data;
    return holds_exactly(out, buffer->m, k, buffer->itemsize, buffer->nibbles) &&
           require(buffer->m >= 0 && group > 0 && k % group == 0,
                   "m and k must be whole groups that cover a") &&
           require(!buffer->nibbles || group == 32 || (group == k && k % 32 == 0),
                   "the group is unsupported");
}

PyObject *py_pack_a(PyObject *self, PyObject *args) {
    nm_array a = {0}, out = {0};
    a_buffer buffer;
    PyObject *result = NULL;
    int parsed = PyArg_ParseTuple(args, "O&O&nnnp", nm_input, &a, nm_output, &out, &buffer.m,
                                  &buffer.k, &buffer.group, &buffer.nibbles);
    buffer.itemsize = a.itemsize;
    if (parsed && require(a.col_stride == a.itemsize, "a is not contiguous") &&
        describe_a(&buffer, &out) &&
        require(buffer.m >= a.rows && buffer.k >= a.cols,
                "m and k must be whole groups that cover a")) {
        int non_finite;
        Py_BEGIN_ALLOW_THREADS
        non_finite = pack_a(&a, &buffer);
        Py_END_ALLOW_THREADS
        result = PyBool_FromLong(non_finite);
    }
    nm_release(&a);
    nm_release(&out);
    return result;
}

/* ---- C ---- */

int describe_c(unpacking *job, const nm_array *c) {
    if (!(nm_check(c, "c", 1, -1, c->itemsize == 2 && !job->is_float ? 2 : 4, NM_DENSE) &&
          require(job->group > 0 && job->m > 0, "c is smaller than out")))
        return 0;
    job->c = c->data, job->itemsize = c->itemsize;
    job->n = c->cols / job->m / job->group * job->group;
    return 1;
}

void unpack(const unpacking *job) {
    ptrdiff_t bytes = job->group * job->itemsize, whole = job->cols / job->group;
    int operation = job->itemsize == 2 ? (job->add ? ADD_WIDENED : WIDEN)
                    : !job->add        ? COPY
                    : job->is_float    ? ADD_FLOAT
                                       : ADD_INT;
    grid g = {job->rows, whole, job->row_stride, 4 * job->group, bytes, job->m * bytes};
    move_any(job->out, job->c, g, bytes, operation);
    g.groups = 1;
    move_any(job->out + whole * g.to_group, job->c + whole * g.from_group, g,
             job->cols % job->group * job->itemsize, operation);
}

PyObject *py_unpack_c(PyObject *self, PyObject *args) {
    nm_array c = {0}, out = {0};
    unpacking job;
    PyObject *result = NULL;
    if (PyArg_ParseTuple(args, "O&nnO&pp", nm_input, &c, &job.group, &job.m, nm_output, &out,
                         &job.add, &job.is_float) &&
        describe_c(&job, &c) && nm_check(&out, "out", -1, -1, 4, NM_ROWS) &&
        require(out.rows <= job.m && out.cols <= job.n, "c is smaller than out")) {
        job.out = out.data, job.row_stride = out.row_stride;
        job.rows = out.rows, job.cols = out.cols;
        Py_BEGIN_ALLOW_THREADS
        unpack(&job);
        Py_END_ALLOW_THREADS
        result = Py_NewRef(Py_None);
    }
    nm_release(&c);
    nm_release(&out);
    return result;
}
