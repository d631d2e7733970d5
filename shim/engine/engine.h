/* The engine: all that an interceptor needs in order to run collectives. It knows no framework's handles. */
#pragma once

#include "config/config.h"
#include "shim/collective/tensor.h"
#include "shim/engine/ledger.h"
#include "shim/transport/wire.h"

typedef struct HvdEngine HvdEngine;
typedef struct HvdGroup HvdGroup;

typedef struct {
    int rank, size;
    const int *hosts;  /* a number for each rank, equal for the ranks of one host */
    const int *ids;    /* what messages call each rank */
    HvdLedger *ledger; /* learns of progress; may be NULL */
} HvdMembers;

typedef struct {
    uint64_t tensors, bytes, collectives;
    uint64_t agreements, cache_hits; /* rounds of agreement, and how many of them the cache foresaw */
} HvdTotals;

enum { HVD_FAILURE_MAX = 512 };

/* Why a wait was given up. */
typedef struct {
    enum { HVD_CAUSE_OTHER, HVD_CAUSE_GONE, HVD_CAUSE_TIMEOUT } cause;
    char text[HVD_FAILURE_MAX - 128];
} HvdFailure;

/* `config` must outlive the engine, and its JOB keys must be equal on all ranks. `nudge` is called while a
 * thread waits in the engine, and now and then besides, for a library that is owed progress in every blocking
 * call. Without one, a long wait sleeps. */
HvdEngine *hvd_engine_create(const HvdConfig *config, void (*nudge)(void));

/* For callers that are a framework's background threads: a wait yields at once, because the core may be
 * shared with the program's main thread, or with the very peer that it waits for. */
void hvd_engine_be_polite(HvdEngine *engine);

/* Closes the groups that are still open. Tensors that are not done never will be: their memory may be gone.
 */
void hvd_engine_destroy(HvdEngine *engine);

HvdTotals hvd_engine_totals(HvdEngine *engine);

/* Counts bytes that are held elsewhere against memory_limit. Returns all that is counted. */
size_t hvd_engine_charge(HvdEngine *engine, size_t bytes);

/* Collective, but waits only if the wire's greeting does: the group forms while it is used. Copies `members`
 * and takes over `wire`. Returns NULL on failure. */
HvdGroup *hvd_group_open(HvdEngine *engine, const HvdMembers *members, HvdWire *wire);

/* Waits until the group has formed. There is no need to. HVD_DECLINED if its wire cannot send and its ranks
 * cannot share memory. */
HvdStatus hvd_group_settle(HvdGroup *group);

/* A call fails after this many nanoseconds without progress. 0, the default, is never. */
void hvd_group_set_timeout(HvdGroup *group, int64_t timeout);

/* From any thread: makes the waits of this host's ranks fail, this one's too. */
void hvd_group_abandon(HvdGroup *group);

/* Fails if one of them has done that. A call that does not have to wait would not notice. */
HvdStatus hvd_group_check(HvdGroup *group);

/* From any thread: a rank of this host that has exited or closed the group, or -1. */
int hvd_group_absentee(const HvdGroup *group);

/* After HVD_FAILED. A cause has been logged, unless it is a timeout, a peer that has abandoned the group, or
 * a loss that was expected. */
const HvdFailure *hvd_group_failure(const HvdGroup *group);

/* For a caller that may go on without a peer, and says so itself. A wait also fails once `is_alarmed`, which
 * may be NULL, is true. */
void hvd_group_expect_losses(HvdGroup *group, bool (*is_alarmed)(void));

/* Closes one whose blocking call has failed. If its wire may still write to its buffers, they stay. */
void hvd_group_forsake(HvdGroup *group);

/* Returns at once. Tensors that were posted still complete. */
void hvd_group_close(HvdGroup *group);

/* The same from inside a call to the wire, or under its locks. It takes effect when the engine next works. */
void hvd_group_close_later(HvdGroup *group);

/* Every rank of a group must make the same calls of each of these two, in the same order, from one thread at
 * a time. The two kinds never match each other. Counts are above 0. After HVD_FAILED the job cannot go on. */
HvdStatus hvd_allreduce(HvdGroup *group, HvdTensor *tensor);

/* Never waits for a peer. `tensor->done` is called even if the caller never comes back, because a thread of
 * the engine makes progress. So the wire must be safe to use from that thread. */
HvdStatus hvd_allreduce_post(HvdGroup *group, HvdTensor *tensor);

/* These block, and are ordered with hvd_allreduce. `all` holds every rank's block, in rank order, and
 * `counts` their elements, which may be 0. `own` may be this rank's block in `all`. The caller must make sure
 * that the ranks agree on the counts and the type. */
HvdStatus hvd_allgather(HvdGroup *group, const void *own, void *all, const int64_t *counts, HvdType type);
HvdStatus hvd_reduce_scatter(HvdGroup *group, const void *all, void *own, const int64_t *counts,
                             HvdType type);

/* Whether some posted tensor is not done. */
bool hvd_engine_busy(HvdEngine *engine);

/* Sends off what was posted without waiting for more, and does the work that needs no waiting. */
void hvd_engine_poll(HvdEngine *engine);

/* Works on posted tensors until `finished` returns true, and then returns true, or until none is left. */
bool hvd_engine_work_until(HvdEngine *engine, bool (*finished)(void *context), void *context);
