/* Finding what the program has loaded, without loading anything. Python loads extensions RTLD_LOCAL, where
 * RTLD_NEXT and RTLD_DEFAULT do not look, so both searches go on to every loaded library. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

/* Defines an entry point that the library exports. */
#define HVD_EXPORT __attribute__((visibility("default")))

/* The definition that our exported function of this name hides, or NULL. */
void *hvd_symbol_next(const char *name);

void *hvd_symbol_resolve(void *_Atomic *cache, const char *name);

/* hvd_symbol_next with a cache. Like the dynamic linker, it ends the process if there is no definition. */
static inline void *hvd_symbol_real(void *_Atomic *cache, const char *name)
{
    void *function = atomic_load_explicit(cache, memory_order_relaxed);
    return function ? function : hvd_symbol_resolve(cache, name);
}

/* Begins the definition of an entry point with a mangled name. HVD_NEXT(function) is the real function. */
#define HVD_INTERPOSE(Result, function, symbol, ...)         \
    static const char function##_symbol[] = symbol;          \
    static void *_Atomic function##_real;                    \
    HVD_EXPORT Result function(__VA_ARGS__) __asm__(symbol); \
    Result function(__VA_ARGS__)
#define HVD_NEXT(function) ((__typeof__(function) *)hvd_symbol_real(&function##_real, function##_symbol))

/* The definition in the library that holds `caller` or in its dependencies. Falls back on hvd_symbol_real. */
void *hvd_symbol_for_caller(const void *caller, const char *name, void *_Atomic *cache);

/* The definition that the program uses, or NULL. For a variable, that may be the executable's copy. */
void *hvd_symbol_find(const char *name);

/* Whether the file name of a loaded library starts with `prefix`. */
bool hvd_library_loaded(const char *prefix);
