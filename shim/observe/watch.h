/* A thread in each rank that reads the ledgers and talks to the other ranks' threads. It reports stalls,
 * compares calls, and gathers the timeline and the waiting times. Callers here never wait for it, except at
 * the end. */
#pragma once

#include "config/config.h"
#include "shim/base/identity.h"
#include "shim/engine/ledger.h"

/* Ranks that can write to each other: an MPI job, a Gloo group, an NCCL communicator. */
typedef struct HvdCircle HvdCircle;

typedef struct {
    int32_t id; /* the rank in the job */
    char host[64];
    uint64_t network; /* equal where Unix sockets reach; containers may share a name and not that */
} HvdAddress;

HvdAddress hvd_address_here(int id);

typedef struct {
    const HvdConfig *config;
    HvdIdentity job;
    const char *timeline; /* a path, or NULL */
    void (*on_start)(void);
} HvdWatchPlan;

/* Before the first circle, and again if the process turns out to be part of a larger job. */
void hvd_watch_plan(HvdWatchPlan plan);

typedef struct {
    uint64_t key; /* the same on its ranks, and never used again */
    HvdIdentity place;
    bool on_one_host;
    bool is_mortal; /* the job cannot go on without one of its ranks */
} HvdCirclePlan;

/* The first one that is the whole job carries the timeline and the times. NULL if there is nothing to watch
 * for.
 */
HvdCircle *hvd_circle_open(HvdCirclePlan plan);
void hvd_circle_close(HvdCircle *circle);

/* Copies who the ranks are, so that one which cannot answer is still named. */
void hvd_circle_introduce(HvdCircle *circle, const HvdAddress *first, size_t stride);

/* After hvd_mpi_post_open. */
void hvd_circle_use_mpi(HvdCircle *circle);

/* Collective. Sets the timeline's clock by rank 0's. `gather` collects one number from every rank. */
void hvd_circle_align_clocks(HvdCircle *circle, int size,
                             void (*gather)(void *context, int64_t mine, int64_t *all), void *context);

typedef struct {
    const int *members; /* their ranks in the circle; NULL for all */
    int size;
    bool ends_in_bulk; /* a nonblocking call may be over long before the ledger says so */
    /* For calls that end unseen: sets the ledger's count of ended calls, from the watch's thread. */
    void (*probe)(void *context, HvdLedger *ledger);
    void *context;
} HvdLedgerPlan;

/* Ranks must open the ledgers that have the same members in the same order. The caller holds it once. */
HvdLedger *hvd_watch_ledger(HvdCircle *circle, HvdLedgerPlan plan);

/* Notes that this thread is the one to look at if the rank is late. */
void hvd_watch_caller(HvdLedger *ledger);

/* Whether calls that pass through are compared before they run. */
static inline bool hvd_watch_compares(const HvdConfig *config, bool only_watches)
{
    return config->guard_calls == HVD_GUARD_AUTO ? only_watches : config->guard_calls == HVD_GUARD_ON;
}

/* Logs both sides. */
void hvd_watch_mismatch(HvdEntry mine, HvdEntry theirs, int their_id);

typedef struct {
    int64_t elapsed, waited; /* 0 elapsed: the rank has not said */
    HvdAddress address;
} HvdTally;

/* Sends off what is left of the timeline. On rank 0, returns the ranks' tallies, as far as they come in time.
 */
const HvdTally *hvd_watch_settle(void);

/* Before MPI ends. A process may go on with Gloo or NCCL. */
void hvd_watch_leave_mpi(HvdCircle *circle);

/* The last events reach the timeline, and no letter is left behind. */
void hvd_watch_stop(void);
