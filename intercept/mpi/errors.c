/* What follows a failure: the end of the job, or the program's own error handler. */
#include "intercept/mpi/internal.h"
#include "shim/base/clock.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

_Atomic bool hvd_mpi_has_failed;

static struct {
    int socket;
    ino_t inode; /* identifies the socket: MPI_Finalize closes it, and its number may be reused */
} launcher;

void hvd_mpi_find_launcher(void)
{
    struct stat status;
    const char *number = getenv("PMI_FD");
    launcher.socket = number ? (int)strtol(number, NULL, 10) : -1;
    launcher.inode = fstat(launcher.socket, &status) == 0 ? status.st_ino : 0;
}

/* After a rank has merely exited, mpiexec waits for its proxy on every host, even one that is cut off. */
void hvd_mpi_tell_launcher(void)
{
    static const char command[] = "cmd=abort exitcode=1\n"; /* PMI 1 */
    struct stat status;
    if (!launcher.inode || fstat(launcher.socket, &status) != 0 || status.st_ino != launcher.inode)
        return;
    /* mpiexec exits at once, so our last lines need time to reach it. Its proxy reads them from a pipe. */
    bool is_pipe = fstat(STDERR_FILENO, &status) == 0 && S_ISFIFO(status.st_mode);
    for (int unread, turn = 0;
         is_pipe && turn < 500 && ioctl(STDERR_FILENO, FIONREAD, &unread) == 0 && unread; turn++)
        nanosleep(&(struct timespec){0, 10 * HVD_MILLISECOND}, NULL);
    nanosleep(&(struct timespec){0, 200 * HVD_MILLISECOND}, NULL);
    send(launcher.socket, command, sizeof command - 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

void hvd_mpi_abort(void)
{
    hvd_watchdog_stop();
    if (!hvd_mpi_excludes_our_threads || !hvd_is_progress_thread())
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

static void abort_if_fatal(MpiHandle handler)
{
    if (handler == hvd_mpi.errors_are_fatal)
        hvd_mpi_abort();
    hvd_mpi_has_failed = true;
}

static void abort_if_fatal_on(MpiHandle comm)
{
    MpiHandle handler = NULL;
    HVD_MPI(Comm_get_errhandler, comm, &handler);
    abort_if_fatal(handler);
    HVD_MPI(Errhandler_free, &handler);
}

int hvd_mpi_fail(MpiHandle comm)
{
    abort_if_fatal_on(comm);
    hvd_mpi.Comm_call_errhandler(comm, hvd_mpi.other_error);
    return hvd_mpi.other_error;
}

/* The progress thread may look at a communicator's handler while the program frees that communicator. */
static pthread_mutex_t handler_lock = PTHREAD_MUTEX_INITIALIZER;

void hvd_mpi_keep_handler(HvdMpiComm *record)
{
    pthread_mutex_lock(&handler_lock);
    if (!record->handler)
        HVD_MPI(Comm_get_errhandler, record->comm, &record->handler);
    pthread_mutex_unlock(&handler_lock);
}

void hvd_mpi_abort_if_fatal(const HvdMpiComm *record)
{
    pthread_mutex_lock(&handler_lock);
    if (record->handler)
        abort_if_fatal(record->handler);
    else
        abort_if_fatal_on(record->comm ? record->comm : hvd_mpi.world);
    pthread_mutex_unlock(&handler_lock);
}

void hvd_mpi_call_handler(const HvdMpiComm *record, int error)
{
    if (!record->handler) {
        hvd_mpi.Comm_call_errhandler(record->comm ? record->comm : hvd_mpi.world, error);
        return;
    }
    /* MPI calls a handler only through a communicator. A split, unlike a dup, runs no attribute callbacks. */
    MpiHandle substitute = NULL;
    HVD_MPI(Comm_split_type, hvd_mpi.self, hvd_mpi.type_shared, 0, hvd_mpi.info_null, &substitute);
    HVD_MPI(Comm_set_errhandler, substitute, record->handler);
    hvd_mpi.Comm_call_errhandler(substitute, error);
    HVD_MPI(Comm_free, &substitute);
}
