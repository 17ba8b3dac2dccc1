#include "layout.h"

static PyMethodDef methods[] = {
    {"pack_a", py_pack_a, METH_VARARGS, NULL},
    {"pack_b", py_pack_b, METH_VARARGS, NULL},
    {"unpack_c", py_unpack_c, METH_VARARGS, NULL},
    {"compile", py_compile, METH_VARARGS, NULL},
    {"dispatcher", py_dispatcher, METH_NOARGS, NULL},
    {"run", (PyCFunction)(void (*)(void))py_run, METH_FASTCALL, NULL},
    {0},
};

NM_MODULE(layout, methods)
