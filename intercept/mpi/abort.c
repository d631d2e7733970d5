/* Giving up on MPI. */
#include "intercept/mpi/internal.h"
#include "shim/base/log.h"

#include <stdlib.h>
#include <unistd.h>

void hvd_mpi_abort(void)
{
    hvd_watch_stop();
    hvd_mpi.Abort(hvd_mpi.world, EXIT_FAILURE);
    _exit(EXIT_FAILURE);
}

void hvd_mpi_check(int error, const char *call)
{
    if (error == HVD_MPI_SUCCESS)
        return;
    hvd_log(HVD_FATAL, "MPI_%s failed with error %d", call, error);
    hvd_mpi_abort();
}
