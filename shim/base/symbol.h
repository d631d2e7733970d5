/* Finding what the program has loaded, without loading anything. Python loads extensions RTLD_LOCAL, where
 * RTLD_NEXT and RTLD_DEFAULT do not look, so both searches go on to every loaded library. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

/* Defines an entry point that the library exports. */
#define HVD_EXPORT __attribute__((visibility("default")))

/* The definition that ours hides, or NULL. */
void *hvd_symbol_next(const char *name);

void *hvd_symbol_resolve(void *_Atomic *cache, const char *name);

/* The same, remembered in `cache`. Without one the process ends, as it would have in the dynamic linker. */
static inline void *hvd_symbol_real(void *_Atomic *cache, const char *name)
{
    void *function = atomic_load_explicit(cache, memory_order_relaxed);
    return function ? function : hvd_symbol_resolve(cache, name);
}

/* The definition that the program uses, or NULL. For data that is the executable's copy, if it has one. */
void *hvd_symbol_find(const char *name);

/* Whether the file name of a loaded library starts with `prefix`. */
bool hvd_library_loaded(const char *prefix);
