/* Agreement for fault tolerance, as in ULFM: ranks vote on whether a collective has succeeded, and after a
 * failure the survivors form a smaller group. */
#pragma once

#include "shim/base/clock.h"
#include "shim/transport/transport.h"

#include <sched.h>
#include <stdbool.h>

typedef struct {
    /* Every survivor gets the same result: HVD_OK if all ranks voted yes, and HVD_DECLINED otherwise. After
     * HVD_FAILED no further vote is possible. */
    HvdStatus (*vote)(bool is_for);
    /* After HVD_DECLINED: removes dead ranks from `ids`. Returns a transport among the rest, or NULL. */
    HvdTransport *(*shrink)(int *ids, int *count);
    /* Whether some rank is voting no. A rank that waits in a collective must poll this. May be NULL. */
    bool (*is_alarmed)(void);
} HvdAgreement;

/* Backs off between two polls of a vote. Returns the time since `start`. */
static inline int64_t hvd_agreement_rest(int64_t start)
{
    int64_t waited = hvd_now() - start;
    if (waited > 10 * HVD_MILLISECOND)
        nanosleep(&(struct timespec){0, 50 * HVD_MICROSECOND}, NULL);
    else if (waited > 20 * HVD_MICROSECOND)
        sched_yield();
    return waited;
}

/* fault_tolerance_vote_shm.c, for ranks on one host whose rendezvous file is in `folder`. NULL on failure. */
const HvdAgreement *hvd_rendezvous_agreement(const char *folder, int rank, int size, int64_t timeout);

/* fault_tolerance_vote_ulfm.c, for MPI_COMM_WORLD. NULL unless MPI was started with ULFM. */
const HvdAgreement *hvd_mpi_agreement(int rank);
