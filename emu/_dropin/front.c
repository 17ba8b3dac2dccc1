/* The vendor's symbols. source.py puts this file between its #defines and one FORWARD, or
 * OUT_OF_SCOPE, for each function. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PUBLIC __attribute__((visibility("default")))
#define PREFIX "npumat: virtual " CHIP ": "

/* Programs look for this text in the file. */
__attribute__((used)) static const char banner[] = "librknnrt version: " BANNER;

static void keep_misuse(const char *text);

/* host.py keeps this current, because a Python program has no Python left when it exits. */
static struct npumat_state state = {.keep_misuse = keep_misuse};
static int npumat_start(struct npumat_state *state);

static int running;
static pid_t owner;

/* Tells `npumat emulate --strict` that this run has failed. */
static void mark_failed(void)
{
    const char *path = getenv(MARK_VARIABLE);
    int fd = path ? open(path, O_WRONLY | O_APPEND) : -1;
    if (fd >= 0) {
        if (write(fd, "!", 1) < 0)
            perror(path);
        close(fd);
    }
}

/* Keeps a copy: Python's own memory may be gone by the time of the report. */
static void keep_misuse(const char *text)
{
    if (!state.misuse)
        mark_failed(); /* now, as the program may well crash before its report */
    free(state.misuse);
    state.misuse = strdup(text);
}

static int python_failed(PyStatus status)
{
    if (PyStatus_Exception(status))
        fprintf(stderr, PREFIX "cannot start %s: %s\n", EXECUTABLE, status.err_msg);
    return PyStatus_Exception(status);
}

/* Starts the Python that built this file, and leaves the locale and stdio alone. */
static int start_python(void)
{
    PyPreConfig before;
    PyConfig config;

    dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL); /* extension modules need its symbols */
    PyPreConfig_InitIsolatedConfig(&before);
    before.utf8_mode = 1;
    if (python_failed(Py_PreInitialize(&before)))
        return 0;
    PyConfig_InitIsolatedConfig(&config);
    int failed = python_failed(PyConfig_SetBytesString(&config, &config.executable, EXECUTABLE)) ||
                 python_failed(Py_InitializeFromConfig(&config));
    PyConfig_Clear(&config);
    if (!failed)
        PyEval_SaveThread();
    return !failed;
}

static int is_our_python(void)
{
    const char *version = Py_GetVersion();
    if (!strncmp(version, PYTHON_VERSION ".", sizeof PYTHON_VERSION))
        return 1;
    fprintf(stderr,
            PREFIX "this program runs on Python %.*s, but npumat on " PYTHON_VERSION "; install "
            "npumat for the program's Python, and use that one's `python -m npumat emulate`\n",
            (int)strcspn(version, " "), version);
    return 0;
}

/* Lets a Python of another environment find cffi and npumat. Its own packages come first. */
static int extend_path(void)
{
    PyObject *names = Py_BuildValue("{sO}", "__builtins__", PyEval_GetBuiltins());
    PyObject *result = names ? PyRun_String(EXTEND_PATH, Py_file_input, names, names) : NULL;
    int done = result != NULL;
    if (!done)
        PyErr_Print();
    Py_XDECREF(result);
    Py_XDECREF(names);
    return done;
}

static int start_runtime(void)
{
    PyGILState_STATE lock = PyGILState_Ensure();
    int found = extend_path();
#if PY_VERSION_HEX < 0x030C0000
    /* cffi's start-up uses the capsule type's version tag as a lock, and aborts if Python has set
     * it, as any attribute lookup on a capsule does. This clears it, and the GIL keeps it clear. */
    PyType_Modified(&PyCapsule_Type);
#endif
    int done = found && npumat_start(&state);
    PyGILState_Release(lock);
    return done;
}

static void start(void)
{
    struct sigaction interrupt;
    int is_python = Py_IsInitialized();

    owner = getpid();
    sigaction(SIGINT, NULL, &interrupt);
    running = is_our_python() && (is_python || start_python()) && start_runtime();
    if (!is_python) /* importing `signal` takes Ctrl-C over */
        sigaction(SIGINT, &interrupt, NULL);
}

/* Whether calls can reach the runtime. They cannot once a Python program is shutting down. */
static int ready(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    return running && Py_IsInitialized();
}

/* Objects that free themselves while Python shuts down have not leaked. */
static int when_not_ready(const char *name)
{
    if (running && !strcmp(name, "rknn_matmul_destroy"))
        state.contexts--;
    else if (running && !strcmp(name, "rknn_destroy_mem"))
        state.mems--;
    else
        return RKNN_ERR_DEVICE_UNAVAILABLE;
    return RKNN_SUCC;
}

#define FORWARD(index, result, name, parameters, arguments, failure) \
    PUBLIC result npumat_##name parameters __asm__(#name);           \
    result npumat_##name parameters                                  \
    {                                                                \
        if (!ready())                                                \
            return failure;                                          \
        return ((result(*) parameters)state.entries[index])arguments; \
    }

#define OUT_OF_SCOPE(name)                                                                 \
    PUBLIC int name(void)                                                                  \
    {                                                                                      \
        fputs(PREFIX #name " is not emulated: only the matmul and memory API is\n", stderr); \
        return RKNN_ERR_FAIL;                                                              \
    }

/* Runs after the program's own exit handlers and destructors, which may still free things. */
__attribute__((destructor)) static void report(void)
{
    if (!running || owner != getpid() || !(state.misuse || state.contexts > 0 || state.mems > 0))
        return;
    fprintf(stderr, PREFIX "report for process %d\n%s", owner, state.misuse ? state.misuse : "");
    if (state.contexts > 0)
        fprintf(stderr, "  leak: %ld x context\n", state.contexts);
    if (state.mems > 0)
        fprintf(stderr, "  leak: %ld x rknn_tensor_mem\n", state.mems);
    mark_failed();
}
