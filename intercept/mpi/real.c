/* Reaching the real MPI, and giving up on it. */
#include "intercept/mpi/internal.h"
#include "shim/base/log.h"
#include "shim/base/symbol.h"

#include <stdlib.h>
#include <unistd.h>

void *hvd_mpi_resolve(void *_Atomic *cache, const char *name)
{
    void *function = hvd_symbol_next(name);
    if (!function) {
        /* Without the shim, the program's look-up or the dynamic linker would have failed. */
        hvd_log(HVD_FATAL, "the program called %s, but has loaded no MPI library that defines it", name);
        _exit(127);
    }
    atomic_store_explicit(cache, function, memory_order_relaxed);
    return function;
}

void hvd_mpi_abort(void)
{
    hvd_ompi.Abort(hvd_ompi.world, EXIT_FAILURE);
    _exit(EXIT_FAILURE);
}

void hvd_mpi_check(int error, const char *call)
{
    if (error == OMPI_SUCCESS)
        return;
    hvd_log(HVD_FATAL, "MPI_%s failed with error %d", call, error);
    hvd_mpi_abort();
}
