/* Shuts the shim down inside MPI_Finalize. */
#include "intercept/mpi/internal.h"
#include "shim/base/clock.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { NAME_BYTES = 64, PORT_BYTES = 256, EVERY_RANK = -1 };

static bool is_in_wrapper;
static HvdCallLog *watched; /* MPI_COMM_WORLD's call log, while MPI_Finalize is entered in it */

static void rest(int64_t time)
{
    for (int64_t until = hvd_now() + time; (time = until - hvd_now()) > 0;) {
        struct timespec rest = hvd_timespec(time);
        nanosleep(&rest, NULL);
    }
}

/* Open MPI 4.1's mpirun can deadlock or crash if one rank aborts while another is in MPI_Finalize's fence. So
 * no rank enters the fence while a peer might still abort because that rank has left. */
static void await_the_others(void)
{
    /* After a failure, some rank may be dead. */
    int64_t deadline = hvd_mpi_has_failed ? hvd_now() + hvd_session.config.launch_start_timeout : INT64_MAX;
    MpiHandle request = NULL;
    HVD_MPI(Ibarrier, hvd_mpi_job.own_comm, &request);
    for (int done = 0; !done && hvd_now() < deadline; rest(100 * HVD_MICROSECOND)) {
        hvd_mpi_serve_watchdog();
        if (hvd_mpi.Test(&request, &done, hvd_mpi.no_status) != HVD_MPI_SUCCESS)
            return;
    }
}

static const char *name_of(int rank, char name[NAME_BYTES])
{
    snprintf(name, NAME_BYTES, "hvdshim-%" PRIx64 "-%d", hvd_mpi_job.key, rank);
    return name;
}

static void await_name(int rank, int64_t deadline)
{
    char name[NAME_BYTES], port[PORT_BYTES];
    while (hvd_mpi.Lookup_name(name_of(rank, name), hvd_mpi.info_null, port) && hvd_now() < deadline)
        rest(5 * HVD_MILLISECOND);
}

/* MPICH 4.0 on UCX stops answering once its own connections have closed. A peer that still polls lets them
 * close, and then waits for ever to close its own. So the last barrier must not poll MPI. It uses the
 * launcher's name service instead, or is only a pause if the launcher has none. */
static void await_the_end_of_polling(void)
{
    char name[NAME_BYTES];
    int size = hvd_mpi_job.size, rank = hvd_mpi_job.rank;
    int64_t deadline = hvd_now() + hvd_session.config.launch_start_timeout;
    /* Looking up an unpublished name is an error. The program is done, so its handlers can be replaced. */
    HVD_MPI(Comm_set_errhandler, hvd_mpi.world, hvd_mpi.errors_return);
    HVD_MPI(Comm_set_errhandler, hvd_mpi.self, hvd_mpi.errors_return);
    if (hvd_mpi.Publish_name(name_of(rank, name), hvd_mpi.info_null, "done") != HVD_MPI_SUCCESS) {
        rest(100 * HVD_MILLISECOND);
        return;
    }
    for (int other = 1; rank == 0 && other < size; other++)
        await_name(other, deadline);
    if (rank == 0)
        hvd_mpi.Publish_name(name_of(EVERY_RANK, name), hvd_mpi.info_null, "done");
    else
        await_name(EVERY_RANK, deadline);
}

static void stop_watching(void)
{
    hvd_call_log_leave_other(&watched);
    hvd_call_log_hold(watched, -1);
    watched = NULL;
}

static int on_finalize(MpiHandle comm, int key, void *value, void *state)
{
    (void)comm, (void)key, (void)value, (void)state;
    if (hvd_mpi_job.follows) {
        watched = hvd_call_log_enter_other(hvd_mpi_comm(hvd_mpi.world)->call_log, HVD_FINALIZE);
        hvd_call_log_hold(watched, 1);
    }
    hvd_mpi_job.follows = false;
    hvd_oob_mpi_lend_thread();
    hvd_session_end();
    if (!hvd_mpi_job.tolerates_faults)
        await_the_others();
    hvd_watch_group_allow_exits(hvd_mpi_job.watch_group);
    hvd_watchdog_leave_mpi(hvd_mpi_job.watch_group);
    hvd_mpi_progress_end();
    free(hvd_mpi_job.hosts);
    hvd_mpi_job.hosts = NULL;
    int error = hvd_mpi.Comm_free(&hvd_mpi_job.own_comm);
    if (hvd_mpi.is_mpich && hvd_mpi_job.size > 1 && hvd_library_loaded("libucp.so"))
        await_the_end_of_polling();
    if (!is_in_wrapper)
        stop_watching();
    return error;
}

/* MPI_Finalize first deletes MPI_COMM_SELF's attributes, however it is called. Ours is the oldest, so it is
 * deleted after the program's, whose callbacks may still reduce. */
void hvd_mpi_finalize_setup(void)
{
    HVD_MPI(Comm_set_attr, hvd_mpi.self, hvd_mpi_attribute_key(on_finalize), NULL);
}

HVD_EXPORT int MPI_Finalize(void)
{
    /* Before MPICH runs callbacks, it stops being safe for threads, and waits for the tasks in its loop. */
    if (hvd_mpi.is_mpich && hvd_mpi_job.hosts) {
        hvd_mpi_exclude_our_threads();
        hvd_mpi_progress_pause();
    }
    is_in_wrapper = true;
    int error = HVD_REAL(MPI_Finalize)();
    stop_watching();
    return error;
}
