/* UNWRAPPED(PMPI_x) is MPI's own function. The shim takes calls by that name too. */
#pragma once

#include <dlfcn.h>
#include <stdlib.h>

static inline void *unwrapped(const char *name)
{
    Dl_info mpi;
    if (!dladdr(dlsym(RTLD_NEXT, "PMPI_Get_version"), &mpi))
        abort();
    return dlsym(dlopen(mpi.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
}

#define UNWRAPPED(name)                                     \
    __extension__({                                         \
        static __typeof__(&name) _Atomic function;          \
        if (!function)                                      \
            function = (__typeof__(&name))unwrapped(#name); \
        (__typeof__(&name))function;                        \
    })
