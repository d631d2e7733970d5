/* The consistency check: before every collective, the ranks exchange a record of what they are about to do,
 * and stop if the records differ. */
#include "shim/distribute/files/files.h"
#include "shim/distribute/internal.h"

#include <inttypes.h>
#include <stdio.h>

static const char *const activities[] = {
    [HVD_SYNC_AGREE] = "compares a model, a batch or a metric",
    [HVD_SYNC_SUM] = "exchanges the model's state or a metric",
    [HVD_SYNC_SPAN] = "exchanges a sparse gradient or an optimizer's state",
    [HVD_SYNC_DATA] = "takes a batch",
    [HVD_SYNC_INPUT] = "begins a forward pass",
    [HVD_SYNC_LOSS] = "computes a loss",
    [HVD_SYNC_NORM] = "is in batch norm",
    [HVD_SYNC_ALLREDUCE] = "adds up over the batch",
    [HVD_SYNC_ALLGATHER] = "gathers a tensor",
    [HVD_SYNC_REDUCE_SCATTER] = "adds up the gradient of a gathered tensor",
    [HVD_SYNC_READING] = "reads the clock or a tensor",
    [HVD_SYNC_TAKE_OVER] = "begins to train on a GPU or in another thread",
    [HVD_SYNC_WHOLE] = "stops dividing its work",
    [HVD_SYNC_BACKWARD] = "begins a backward pass",
    [HVD_SYNC_OFFER] = "is in a backward pass",
    [HVD_SYNC_GRADIENTS] = "ends a backward pass",
    [HVD_SYNC_EXIT] = "has reached the end of the program",
};

static HvdSyncState state;
const HvdSyncState *const hvd_sync = &state;
static HvdSyncRecord *calls;
static uint64_t data_digest, hyperparameters_digest;

void hvd_sync_expect(uint64_t digest)
{
    data_digest = hvd_mix(data_digest, digest);
}

void hvd_sync_expect_hyperparameters(uint64_t digest)
{
    hyperparameters_digest = hvd_mix(hyperparameters_digest, digest);
}

void hvd_sync_forget(int lost_rank)
{
    calls[lost_rank] = (HvdSyncRecord){0};
}

static HvdTrack track_of(uint64_t kind)
{
    static HvdTrack tracks[HVD_SYNC_EXIT + 1];
    char name[HVD_NAME_BYTES];
    if (!tracks[kind] &&
        snprintf(name, sizeof name, "the program %s", kind == HVD_SYNC_EXIT ? "ends" : activities[kind]))
        tracks[kind] = hvd_track_named(name);
    return tracks[kind];
}

static int exchange(HvdSyncRecord call)
{
    if (hvd_distribute_join() < 0)
        return -1;
    size_t bytes = (size_t)hvd_connection->size * sizeof call;
    if (!calls && !(state.calls = calls = hvd_allocate(1, bytes)))
        return hvd_distribute_check(HVD_FAILED);
    state.purpose = track_of(call.kind);
    state.is_gathering &=
        call.kind == HVD_SYNC_SPAN || call.kind == HVD_SYNC_SUM || call.kind == HVD_SYNC_AGREE;
    call.line = hvd_site(hvd_site_current())->digest;
    call.operands = hvd_operands;
    call.data_digest = data_digest;
    call.hyperparameters_digest = hyperparameters_digest;
    call.file_calls = hvd_files_enter_collective();
    memset(calls, 0, bytes);
    calls[hvd_connection->rank] = call;
    if (hvd_distribute_allreduce(calls, bytes / sizeof(uint64_t), HVD_U64, HVD_SUM) < 0)
        return -1;
    hvd_files_leave_collective(calls->file_calls);
    return 0;
}

static bool has_offer(void)
{
    bool found = false;
    HVD_EACH_CALL (call)
        found |= call->kind == HVD_SYNC_OFFER;
    return found;
}

int hvd_sync_gather(HvdSyncRecord call)
{
    if (call.kind == HVD_SYNC_OFFER)
        return exchange(call);
    do {
        if (exchange(call) < 0)
            return -1;
    } while (has_offer());
    bool any_optional = false;
    HVD_EACH_CALL (other)
        any_optional |= hvd_call_is_optional(other);
    hvd_whole_listen(any_optional);
    hvd_readings_listen(any_optional);
    return any_optional;
}

/* Every rank finds the same pair of ranks to differ, so one more allreduce can carry the two call sites. */
static int report_divergence(const HvdSyncRecord *first, const HvdSyncRecord *call, int rank)
{
    char lines[2][HVD_LINE_BYTES + sizeof " at "] = {0};
    const char *line = hvd_site(hvd_site_current())->line;
    if (*line && (!hvd_connection->rank || hvd_connection->rank == rank))
        snprintf(lines[hvd_connection->rank != 0], sizeof *lines, " at %s", line);
    hvd_distribute_allreduce(lines, sizeof lines, HVD_U8, HVD_SUM);
    return hvd_distribute_fail(
        "the ranks have gone different ways after %" PRIu64
        " backward passes: rank 0 %s%s, and rank %d %s%s%s. "
        "Before that, the program has decided by something that differs between them, such as %s",
        hvd_training.passes, activities[first->kind], lines[0], rank, activities[call->kind],
        call->kind == first->kind && call->line == first->line ? " of another size" : "", lines[1],
        hvd_current->has_shards ? "HVDSHIM_RANK, the process, the host, a file, the network, or an error in "
                                  "one rank's rows that it has caught"
                                : "the clock, a random draw or one slice's data");
}

static int compare(const HvdSyncRecord *first, const HvdSyncRecord *call, int rank)
{
    uint64_t passes = hvd_training.passes;
    /* With data of its own, a rank may end before rank 0 and miss the last updates. Rank 0 may not end first,
     * because it saves the model. */
    if (call->kind == HVD_SYNC_EXIT && hvd_ranks_own_data() &&
        (first->kind != HVD_SYNC_EXIT || call->site != first->site))
        return 0;
    if (first->kind == HVD_SYNC_EXIT && call->kind != HVD_SYNC_EXIT && hvd_ranks_own_data())
        return hvd_distribute_fail(
            "rank 0 has ended while rank %d still trains, so what it has saved lacks the "
            "last steps. Give rank 0 the most batches, or take them from a data loader",
            rank);
    if (call->kind != first->kind || call->count != first->count || call->type != first->type ||
        call->line != first->line)
        return report_divergence(first, call, rank);
    if (call->kind == HVD_SYNC_EXIT && (first->digest || call->digest)) /* a rank has run whole */
        return 0;
    if (call->data_digest != first->data_digest)
        return hvd_distribute_fail(
            "ranks 0 and %d were given different batches after %" PRIu64 " backward passes, so their parts "
            "do not make up one. Seed the shuffle with a fixed number, or set partition = reseed in [data]",
            rank, passes);
    if (call->hyperparameters_digest != first->hyperparameters_digest)
        return hvd_distribute_fail(
            "ranks 0 and %d differ in their optimizer's hyperparameters after %" PRIu64
            " backward passes. A schedule "
            "may follow the clock, or a number that was counted over one slice of the training batches",
            rank, passes);
    if (call->weights_digest != first->weights_digest)
        return hvd_distribute_fail("ranks 0 and %d have different weights after %" PRIu64
                                   " backward passes. The program changes them from "
                                   "something other than the gradients, such as random draws or one slice's "
                                   "data, which cannot be followed",
                                   rank, passes);
    return 0;
}

int hvd_sync_check(HvdSyncRecord call)
{
    int repeats = 1;
    while (repeats)
        if ((repeats = hvd_sync_gather(call)) < 0)
            return -1;
    state.is_gathering |= call.kind == HVD_SYNC_SPAN;
    for (int rank = 1; rank < hvd_connection->size; rank++)
        if (calls[rank].kind != HVD_SYNC_NONE && compare(calls, &calls[rank], rank) < 0)
            return -1;
    return hvd_operands_compare();
}

bool hvd_sync_agrees(void)
{
    bool same = true;
    HVD_EACH_CALL (call)
        same &= call->digest == calls->digest;
    return same;
}
