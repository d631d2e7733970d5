/* Preloaded after the shim: ends the process if the shim calls MPI from any thread but the main one. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

typedef uintptr_t Word;

#define GUARD(name)                                                              \
    int name(Word a, Word b, Word c, Word d, Word e, Word f, Word g)             \
    {                                                                            \
        static int (*real)(Word, Word, Word, Word, Word, Word, Word);            \
        if (gettid() != getpid()) {                                              \
            fputs("FAILED: " #name " was called from another thread\n", stderr); \
            _exit(98);                                                           \
        }                                                                        \
        if (!real)                                                               \
            real = dlsym(RTLD_NEXT, #name);                                      \
        return real(a, b, c, d, e, f, g);                                        \
    }

GUARD(PMPI_Isend)
GUARD(PMPI_Irecv)
GUARD(PMPI_Iprobe)
GUARD(PMPI_Test)
GUARD(PMPI_Request_get_status)
GUARD(PMPI_Grequest_complete)
GUARD(PMPI_Abort)
