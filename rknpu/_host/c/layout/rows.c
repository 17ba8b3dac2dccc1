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

static void pack_a(const nm_array *a, char *out, ptrdiff_t m, ptrdiff_t k, ptrdiff_t group,
                   int nibbles) {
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
}

PyObject *py_pack_a(PyObject *self, PyObject *args) {
    nm_array a = {0}, out = {0};
    ptrdiff_t m, k, group;
    int nibbles;
    PyObject *result = NULL;
    if (PyArg_ParseTuple(args, "O&O&nnnp", nm_input, &a, nm_output, &out, &m, &k, &group,
                         &nibbles) &&
        require(a.col_stride == a.itemsize, "a is not contiguous") &&
        holds_exactly(&out, m, k, a.itemsize, nibbles) &&
        require(m >= a.rows && k >= a.cols && group > 0 && k % group == 0,
                "m and k must be whole groups that cover a") &&
        require(!nibbles || group == 32 || (group == k && k % 32 == 0),
                "the group is unsupported")) {
        Py_BEGIN_ALLOW_THREADS
        pack_a(&a, out.data, m, k, group, nibbles);
        Py_END_ALLOW_THREADS
        result = Py_NewRef(Py_None);
    }
    nm_release(&a);
    nm_release(&out);
    return result;
}

/* ---- C ---- */

int plan_unpacking(unpacking *job, const nm_array *c, ptrdiff_t group, ptrdiff_t m,
                   const nm_array *out, ptrdiff_t column, ptrdiff_t width, int add, int is_float) {
    if (!(nm_check(c, "c", 1, -1, c->itemsize == 2 && !is_float ? 2 : 4, NM_DENSE) &&
          nm_check(out, "out", -1, -1, 4, NM_ROWS) &&
          require(column >= 0 && width >= 0 && width <= out->cols - column,
                  "the columns are outside out") &&
          require(group > 0 && m > 0 && out->rows <= m && width <= c->cols / m / group * group,
                  "c is smaller than out")))
        return 0;
    *job = (unpacking){c->data,   group, m,  c->itemsize, out->data + 4 * column, out->rows,
                       width, out->row_stride, add, is_float};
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
    ptrdiff_t group, m;
    int add, is_float;
    unpacking job;
    PyObject *result = NULL;
    if (PyArg_ParseTuple(args, "O&nnO&pp", nm_input, &c, &group, &m, nm_output, &out, &add,
                         &is_float) &&
        plan_unpacking(&job, &c, group, m, &out, 0, out.cols, add, is_float)) {
        Py_BEGIN_ALLOW_THREADS
        unpack(&job);
        Py_END_ALLOW_THREADS
        result = Py_NewRef(Py_None);
    }
    nm_release(&c);
    nm_release(&out);
    return result;
}
