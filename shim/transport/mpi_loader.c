#include "shim/transport/mpi_world.h"
#include "shim/base/clock.h"
#include "shim/base/launcher.h"
#include "shim/base/log.h"
#include "shim/base/thread.h"
#include "shim/base/variable.h"
#include "shim/transport/mpi_wire.h"

#include <dlfcn.h>
#include <limits.h>
#include <semaphore.h>
#include <stdio.h>

#define LIBRARY "libmpi.so.40"

static sem_t started;

static bool load_from(const char *variable, const char *folder)
{
    char path[PATH_MAX];
    const char *prefix = hvd_variable(variable);
    return prefix && snprintf(path, sizeof path, "%s%s/" LIBRARY, prefix, folder) < PATH_MAX &&
           dlopen(path, RTLD_NOW | RTLD_GLOBAL);
}

static bool load(void)
{
    /* Open MPI 5 names its folder. 4.1 puts it on the search path, unless it is the system's. */
    if (!load_from("OMPI_LIBDIR_LOC", "") && !load_from("OPAL_PREFIX", "/lib") &&
        !dlopen(LIBRARY, RTLD_NOW | RTLD_GLOBAL)) {
        hvd_log(HVD_FATAL, "a job on several hosts needs Open MPI: %s; add its folder to LD_LIBRARY_PATH",
                dlerror());
        return false;
    }
    if (hvd_mpi_resolve() && !hvd_mpi.is_mpich)
        return true;
    hvd_log(HVD_FATAL, "a job on several hosts needs Open MPI 4.1 or 5.0, and this is \"%s\"",
            hvd_mpi.version);
    return false;
}

static void *remind(void *patience)
{
    struct timespec until = hvd_wall_deadline(*(int64_t *)patience);
    if (sem_timedwait(&started, &until) != 0)
        hvd_log(HVD_WARNING,
                "has waited %.1f s for the other ranks to begin training. Each needs the shim and mode = "
                "distribute; "
                "mpirun passes variables on only with -x",
                hvd_seconds(*(int64_t *)patience));
    return NULL;
}

static bool initialize(int64_t patience)
{
    pthread_t reminder;
    sem_init(&started, 0, 0);
    bool reminding = hvd_thread_start(&reminder, remind, &patience) == 0;
    int level = 0, error = hvd_mpi.Init_thread(NULL, NULL, HVD_MPI_THREAD_MULTIPLE, &level);
    sem_post(&started);
    if (reminding)
        pthread_join(reminder, NULL);
    if (error != HVD_MPI_SUCCESS || level != HVD_MPI_THREAD_MULTIPLE)
        hvd_log(HVD_FATAL, "cannot start %s with MPI_THREAD_MULTIPLE", hvd_mpi.version);
    return error == HVD_MPI_SUCCESS && level == HVD_MPI_THREAD_MULTIPLE;
}

int hvd_mpi_host_of(void *comm, int rank)
{
    MpiHandle neighbours = NULL;
    bool failed = hvd_mpi.Comm_split_type(comm, hvd_mpi.type_shared, rank, hvd_mpi.info_null, &neighbours) ||
                  hvd_mpi.Bcast(&rank, 1, hvd_mpi.integer, 0, neighbours) || hvd_mpi.Comm_free(&neighbours);
    return failed ? -1 : rank;
}

HvdStatus hvd_mpi_world_gather(const void *mine, void *all, size_t size)
{
    int error = hvd_mpi.Allgather(mine, (int)size, hvd_mpi.byte, all, (int)size, hvd_mpi.byte, hvd_mpi.world);
    if (error != HVD_MPI_SUCCESS)
        hvd_log(HVD_FATAL, "MPI_Allgather failed with error %d", error);
    return error == HVD_MPI_SUCCESS ? HVD_OK : HVD_FAILED;
}

HvdWire *hvd_mpi_world_start(HvdIdentity job, int64_t patience, int *hosts)
{
    hvd_launcher_reveal();
    bool running = load() && initialize(patience);
    hvd_launcher_hide();
    if (!running)
        return NULL;
    HvdIdentity seen = {0};
    hvd_mpi.Comm_rank(hvd_mpi.world, &seen.rank);
    hvd_mpi.Comm_size(hvd_mpi.world, &seen.size);
    if (seen.rank != job.rank || seen.size != job.size) {
        hvd_log(HVD_FATAL,
                "%s does not understand this launcher: it sees %d ranks, not %d; use its mpirun, or srun "
                "--mpi=pmix",
                hvd_mpi.version, seen.size, job.size);
        return NULL;
    }
    hvd_mpi.Comm_set_errhandler(hvd_mpi.world, hvd_mpi.errors_return);
    for (int rank = 0; rank < job.size; rank++)
        hosts[rank] = rank;
    HvdWire *wire = hvd_mpi_wire_setup(hvd_mpi.world) == HVD_OK
                        ? hvd_mpi_wire_create(hvd_mpi.world, true, hosts, job.size)
                        : NULL;
    int host = hvd_mpi_host_of(hvd_mpi.world, job.rank);
    if (wire && hvd_mpi_world_gather(&host, hosts, sizeof host) == HVD_OK)
        return wire;
    hvd_log(HVD_FATAL, "cannot reach the other ranks through %s", hvd_mpi.version);
    return NULL;
}

void hvd_mpi_world_end(void)
{
    hvd_mpi.Finalize();
}
