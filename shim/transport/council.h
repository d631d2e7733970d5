/* How ranks that may die decide together whether an exchange counts, and go on without the dead. */
#pragma once

#include "shim/base/clock.h"
#include "shim/transport/wire.h"

#include <sched.h>
#include <stdbool.h>

typedef struct {
    /* Every survivor gets the same answer: HVD_OK if all have voted, and for it, and else HVD_DECLINED. After
     * HVD_FAILED there are no more answers. */
    HvdStatus (*vote)(bool is_for);
    /* After HVD_DECLINED. Takes the dead out of `ids`, and returns a wire among the rest, or NULL. */
    HvdWire *(*shrink)(int *ids, int *count);
    /* Whether a vote against is on its way. A rank that waits must keep asking. May be NULL. */
    bool (*is_alarmed)(void);
} HvdCouncil;

/* Between two looks at a vote. Returns how long ago it began. */
static inline int64_t hvd_council_rest(int64_t start)
{
    int64_t waited = hvd_now() - start;
    if (waited > 10 * HVD_MILLISECOND)
        nanosleep(&(struct timespec){0, 50 * HVD_MICROSECOND}, NULL);
    else if (waited > 20 * HVD_MICROSECOND)
        sched_yield();
    return waited;
}

/* meeting_council.c, for ranks on one host that are about to meet in `folder`. NULL on failure. */
const HvdCouncil *hvd_meeting_council(const char *folder, int rank, int size, int64_t patience);

/* mpi_council.c, for MPI_COMM_WORLD. NULL unless it was started with ULFM. */
const HvdCouncil *hvd_mpi_council(int rank);
