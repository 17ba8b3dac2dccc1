/* An LD_AUDIT module: whatever librknnrt.so a program asks for, it gets the one in this folder.
 * Scripts often spell out /usr/lib/librknnrt.so, and an RPATH wins over LD_LIBRARY_PATH.
 * It uses no C library, so that it costs each process next to nothing. */

unsigned int la_version(unsigned int version)
{
    (void)version;
    return 1;
}

static int equal(const char *first, const char *second)
{
    while (*first && *first == *second)
        first++, second++;
    return *first == *second;
}

const char *la_objsearch(const char *path, void *cookie, unsigned int stage)
{
    (void)cookie, (void)stage;
    const char *name = path;
    for (const char *at = path; *at; at++)
        if (*at == '/')
            name = at + 1;
    return equal(name, "librknnrt.so") ? LIBRARY : path;
}
