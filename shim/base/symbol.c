#include "shim/base/symbol.h"
#include "shim/base/log.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    int skip;
    char path[PATH_MAX];
} Cursor;

static int copy_path(struct dl_phdr_info *info, size_t size, void *data)
{
    (void)size;
    Cursor *cursor = data;
    if (cursor->skip-- > 0)
        return 0;
    snprintf(cursor->path, sizeof cursor->path, "%s", info->dlpi_name);
    return 1;
}

/* Copies out one path at a time: a dlopen inside the callback could deadlock with another thread. */
static bool library_at(int index, Cursor *cursor)
{
    cursor->skip = index;
    return dl_iterate_phdr(copy_path, cursor) != 0;
}

static bool is_ours(const void *symbol)
{
    static const char anchor = 0;
    Dl_info ours, theirs;
    return dladdr(&anchor, &ours) && dladdr(symbol, &theirs) && ours.dli_fbase == theirs.dli_fbase;
}

static void *search_libraries(const char *name)
{
    Cursor cursor;
    void *symbol = NULL;
    for (int i = 0; !symbol && library_at(i, &cursor); i++) {
        void *library = cursor.path[0] ? dlopen(cursor.path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        if (!library)
            continue;
        symbol = dlsym(library, name);
        if (symbol && is_ours(symbol))
            symbol = NULL;
        /* A library that we point into stays open, so that it cannot be unloaded. */
        if (!symbol)
            dlclose(library);
    }
    dlerror(); /* clears our failed lookups, so that the program does not see them */
    return symbol;
}

void *hvd_symbol_next(const char *name)
{
    void *symbol = dlsym(RTLD_NEXT, name);
    return symbol ? symbol : search_libraries(name);
}

void *hvd_symbol_resolve(void *_Atomic *cache, const char *name)
{
    void *function = hvd_symbol_next(name);
    if (!function) {
        hvd_log(HVD_FATAL, "the program called %s, but has loaded no library that defines it", name);
        _exit(127);
    }
    atomic_store_explicit(cache, function, memory_order_relaxed);
    return function;
}

void *hvd_symbol_for_caller(const void *caller, const char *name, void *_Atomic *cache)
{
    Dl_info info;
    void *library = dladdr(caller, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *symbol = library ? dlsym(library, name) : NULL;
    if (library)
        dlclose(library);
    dlerror();
    return symbol && !is_ours(symbol) ? symbol : hvd_symbol_real(cache, name);
}

void *hvd_symbol_find(const char *name)
{
    void *symbol = dlsym(RTLD_DEFAULT, name);
    return symbol ? symbol : search_libraries(name);
}

bool hvd_library_loaded(const char *prefix)
{
    Cursor cursor;
    for (int i = 0; library_at(i, &cursor); i++)
        if (!strncmp(basename(cursor.path), prefix, strlen(prefix)))
            return true;
    return false;
}
