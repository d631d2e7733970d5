/* Finds out whether every rank runs the shim.
 *
 * A rank without it runs the program's own calls meanwhile. Any collective of ours could match one of those,
 * and any ordinary tag could match MPI_ANY_TAG. Open MPI keeps negative tags for itself and never matches
 * them to MPI_ANY_TAG, so we borrow one that it does not use, with its argument checks off for the moment.
 * MPICH keeps the messages of MPI_Comm_create_group apart from all others, but that call cannot time out. */
#include "intercept/mpi/internal.h"
#include "shim/base/clock.h"
#include "shim/base/timer.h"
#include "shim/base/version.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#define ADVICE                                                                                          \
    "Every rank needs the shim, so use `mpirun -x LD_PRELOAD=...` (-genv with MPICH) with a path that " \
    "exists on every host. If the network is only slow, raise start_timeout in [launch]"

enum { UNUSED_TAG = -5, GROUP_TAG = 0x6864 };

static MpiHandle channel;
static int tag;

static bool await(MpiHandle *request, int64_t deadline)
{
    for (int64_t start = hvd_now(), now = start; now < deadline; now = hvd_now()) {
        int done = 0;
        HVD_MPI(Test, request, &done, hvd_mpi.no_status);
        if (done)
            return true;
        if (now - start < 20 * HVD_MILLISECOND)
            sched_yield();
        else
            nanosleep(&(struct timespec){0, 100 * HVD_MICROSECOND}, NULL);
    }
    return false;
}

/* A dissemination barrier. In the first step each rank hears from its predecessor, so a rank without the shim
 * is named by its successor. The later steps hold the other ranks back until the successor has stopped the
 * job. Returns false if MPI refuses the tag. */
static bool barrier(HvdIdentity identity, int64_t timeout)
{
    static const int mine = HVD_PROTOCOL;
    static int theirs;
    int64_t start = hvd_now();
    int size = identity.size;
    for (int distance = 1; distance < size; distance *= 2) {
        int from = (identity.rank - distance + size) % size, to = (identity.rank + distance) % size;
        int64_t deadline = start + (distance == 1 ? 1 : 3) * timeout;
        MpiHandle receiving = NULL, sending = NULL;
        if (hvd_mpi.Irecv(&theirs, 1, hvd_mpi.integer, from, tag, channel, &receiving) != HVD_MPI_SUCCESS)
            return false;
        HVD_MPI(Isend, &mine, 1, hvd_mpi.integer, to, tag, channel, &sending);
        if (!await(&receiving, deadline)) {
            hvd_log(HVD_FATAL, "rank %d has not answered in %.1f s: %s not preloaded. " ADVICE, from,
                    hvd_seconds(hvd_now() - start), distance == 1 ? "it is" : "it or another rank is");
            hvd_mpi_abort();
        }
        if (theirs != mine) {
            hvd_log(HVD_FATAL, HVD_OTHER_VERSION, from);
            hvd_mpi_abort();
        }
        /* If the send cannot end, its receiver is silent, and the receiver's successor reports that. */
        await(&sending, deadline);
    }
    return true;
}

static int64_t give_up(int64_t waited)
{
    hvd_log(HVD_FATAL, "some rank has not answered in %.1f s: it is not preloaded. " ADVICE,
            hvd_seconds(waited));
    _exit(EXIT_FAILURE);
}

static bool handshake_mpich(HvdIdentity identity, int64_t timeout)
{
    MpiHandle all = NULL;
    HvdTimer timer;
    hvd_timer_start(&timer, timeout, give_up);
    HVD_MPI(Comm_group, hvd_mpi.world, &all);
    HVD_MPI(Comm_create_group, hvd_mpi.world, all, GROUP_TAG, &channel);
    hvd_timer_stop(&timer);
    bool carried = barrier(identity, timeout);
    HVD_MPI(Group_free, &all);
    HVD_MPI(Comm_free, &channel);
    return carried;
}

bool hvd_mpi_handshake(HvdIdentity identity, int64_t timeout)
{
    if (hvd_mpi.is_mpich)
        return handshake_mpich(identity, timeout);
    bool *checks = hvd_symbol_find("ompi_mpi_param_check"), checked = checks && *checks;
    if (!checks)
        return false;
    channel = hvd_mpi.world;
    tag = UNUSED_TAG;
    MpiHandle handler = NULL;
    HVD_MPI(Comm_get_errhandler, hvd_mpi.world, &handler);
    HVD_MPI(Comm_set_errhandler, hvd_mpi.world, hvd_mpi.errors_return);
    *checks = false;
    bool carried = barrier(identity, timeout);
    *checks = checked;
    HVD_MPI(Comm_set_errhandler, hvd_mpi.world, handler);
    HVD_MPI(Errhandler_free, &handler);
    return carried;
}
