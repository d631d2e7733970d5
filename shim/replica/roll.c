/* The roll call, the guards that ride on it, and the small exchanges that follow it. */
#include "shim/replica/internal.h"
#include "shim/replica/survival.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static const char *const activities[] = {
    [HVD_CALL_AGREE] = "compares a model, a batch or a metric",
    [HVD_CALL_SUM] = "exchanges the model's state or a metric",
    [HVD_CALL_SPAN] = "exchanges a sparse gradient or an optimizer's state",
    [HVD_CALL_DATA] = "takes a batch",
    [HVD_CALL_INPUT] = "begins a forward pass",
    [HVD_CALL_LOSS] = "computes a loss",
    [HVD_CALL_NORM] = "is in batch norm",
    [HVD_CALL_ALLREDUCE] = "adds up over the batch",
    [HVD_CALL_ALLGATHER] = "gathers a tensor",
    [HVD_CALL_REDUCE_SCATTER] = "adds up the gradient of a gathered tensor",
    [HVD_CALL_READING] = "reads the clock or a tensor",
    [HVD_CALL_BACKWARD] = "begins a backward pass",
    [HVD_CALL_GRADIENTS] = "ends a backward pass",
    [HVD_CALL_EXIT] = "has reached the end of the program",
};

int hvd_replica_allreduce(void *data, size_t count, HvdType type, HvdOp op)
{
    HvdTensor tensor = {.input = data, .output = data, .count = count, .type = type, .op = op};
    if (hvd_replica.failed || !count)
        return hvd_replica_check(HVD_OK);
    if (hvd_survival_is_on())
        return hvd_survival_reduce(&(HvdArray){data, (int64_t)count, type}, 1, op);
    HvdStub stub = hvd_ledger_enter(hvd_replica.ledger, (HvdEntry){count, type, op, hvd_replica.purpose, 0},
                                    HVD_PHASE_NEGOTIATE);
    tensor.track = stub.track;
    HvdStatus status = hvd_allreduce(hvd_replica.group, &tensor);
    hvd_ledger_leave(&stub);
    if (status == HVD_DECLINED)
        return hvd_replica_fail("the ranks cannot set up their buffers; raise memory_limit, or set "
                                "shared_memory = off, in [engine]");
    return hvd_replica_check(status);
}

static HvdTrack track_of(uint64_t kind)
{
    static HvdTrack tracks[HVD_CALL_EXIT + 1];
    char name[HVD_NAME_BYTES];
    if (!tracks[kind] &&
        snprintf(name, sizeof name, "the program %s", kind == HVD_CALL_EXIT ? "ends" : activities[kind]))
        tracks[kind] = hvd_track_named(name);
    return tracks[kind];
}

int hvd_roll_gather(HvdCall call)
{
    if (hvd_replica_join() < 0)
        return -1;
    size_t bytes = (size_t)hvd_replica.size * sizeof call;
    hvd_replica.purpose = track_of(call.kind);
    hvd_replica.is_gathering &=
        call.kind == HVD_CALL_SPAN || call.kind == HVD_CALL_SUM || call.kind == HVD_CALL_AGREE;
    call.line = hvd_site(hvd_replica.site)->digest;
    call.gpu_collectives = hvd_gpu_collectives();
    call.data_digest = hvd_replica.data_digest;
    call.hyperparameters_digest = hvd_replica.hyperparameters_digest;
    memset(hvd_replica.calls, 0, bytes);
    hvd_replica.calls[hvd_replica.rank] = call;
    return hvd_replica_allreduce(hvd_replica.calls, bytes / sizeof(uint64_t), HVD_U64, HVD_SUM);
}

/* Every rank finds the same pair to differ, so they can still tell each other where they are. */
static int report_parting(const HvdCall *first, const HvdCall *call, int rank)
{
    char places[2][HVD_LINE_BYTES + sizeof " at "] = {0};
    const char *line = hvd_site(hvd_replica.site)->line;
    if (*line && (!hvd_replica.rank || hvd_replica.rank == rank))
        snprintf(places[hvd_replica.rank != 0], sizeof *places, " at %s", line);
    hvd_replica_allreduce(places, sizeof places, HVD_U8, HVD_SUM);
    return hvd_replica_fail(
        "the ranks have gone different ways after %" PRIu64
        " backward passes: rank 0 %s%s, and rank %d %s%s%s. "
        "Before that, the program has decided by something that differs between them, such as %s",
        hvd_training.passes, activities[first->kind], places[0], rank, activities[call->kind],
        call->kind == first->kind && call->line == first->line ? " of another size" : "", places[1],
        hvd_replica.has_shards ? "HVDSHIM_RANK, the process, the host, a file, the network, or an error in "
                                 "one rank's rows that it has caught"
                               : "the clock, a random draw or one slice's data");
}

static int compare(const HvdCall *first, const HvdCall *call, int rank)
{
    uint64_t passes = hvd_training.passes;
    /* A rank may be done before rank 0, and then misses the last updates. Rank 0 may not: it saves the model.
     */
    if (call->kind == HVD_CALL_EXIT && hvd_ranks_own_data() &&
        (first->kind != HVD_CALL_EXIT || call->site != first->site))
        return 0;
    if (first->kind == HVD_CALL_EXIT && call->kind != HVD_CALL_EXIT && hvd_ranks_own_data())
        return hvd_replica_fail("rank 0 has ended while rank %d still trains, so what it has saved lacks the "
                                "last steps. Give rank 0 the most batches, or take them from a data loader",
                                rank);
    if (call->kind != first->kind || call->count != first->count || call->type != first->type ||
        call->line != first->line)
        return report_parting(first, call, rank);
    if (call->data_digest != first->data_digest)
        return hvd_replica_fail(
            "ranks 0 and %d were given different batches after %" PRIu64
            " backward passes, so their parts do not "
            "make up one. Seed the shuffle with a fixed number, or set partition = reseed in [data]",
            rank, passes);
    if (call->hyperparameters_digest != first->hyperparameters_digest)
        return hvd_replica_fail(
            "ranks 0 and %d differ in their optimizer's hyperparameters after %" PRIu64
            " backward passes. A schedule "
            "may follow the clock, or a number that was counted over one slice of the training batches",
            rank, passes);
    if (call->weights_digest != first->weights_digest)
        return hvd_replica_fail("ranks 0 and %d have different weights after %" PRIu64
                                " backward passes. The program changes them from "
                                "something other than the gradients, such as random draws or one slice's "
                                "data, which cannot be followed",
                                rank, passes);
    return 0;
}

static int compare_all(void)
{
    for (int rank = 1; rank < hvd_replica.size; rank++)
        if (hvd_replica.calls[rank].kind != HVD_CALL_NONE &&
            compare(hvd_replica.calls, &hvd_replica.calls[rank], rank) < 0)
            return -1;
    return 0;
}

int hvd_roll_call(HvdCall call)
{
    do {
        if (hvd_roll_gather(call) < 0)
            return -1;
    } while (hvd_readings_listen());
    return compare_all();
}

bool hvd_roll_agrees(void)
{
    bool same = true;
    HVD_EACH_CALL (call)
        same &= call->digest == hvd_replica.calls->digest;
    return same;
}

static int add_up(const HvdArray *array)
{
    return array->type & HVD_ON_GPU
               ? hvd_gpu_sum(array)
               : hvd_replica_allreduce(array->data, (size_t)array->count, hvd_array_type(array), HVD_SUM);
}

int hvd_roll_sum(HvdCallKind kind, const HvdArray *array)
{
    HvdCall mine = {.kind = kind, .count = (uint64_t)array->count, .type = (uint64_t)array->type};
    return hvd_roll_call(mine) < 0 ? -1 : add_up(array);
}

void *hvd_zeros_allocate(const HvdArray *array)
{
    size_t bytes = hvd_array_bytes(array);
    return array->type & HVD_ON_GPU ? hvd_gpu_zeros(bytes) : hvd_allocate(bytes, 1);
}

void hvd_zeros_free(const HvdArray *array)
{
    if (array->type & HVD_ON_GPU)
        hvd_gpu_free(array->data);
    else
        free(array->data);
}

static int serve(HvdCall call)
{
    if (call.kind == HVD_CALL_GRADIENTS)
        return hvd_gradients_serve(&call);
    HvdArray zeros = {NULL, (int64_t)call.count, (int64_t)call.type};
    if (!call.count)
        return 0;
    if (!(zeros.data = hvd_zeros_allocate(&zeros)))
        return hvd_replica_check(HVD_FAILED);
    int result = add_up(&zeros);
    hvd_zeros_free(&zeros);
    return result;
}

int hvd_roll_exit(uint64_t weights_digest)
{
    HvdCall mine = {.kind = HVD_CALL_EXIT, .weights_digest = weights_digest, .site = hvd_training.passes};
    hvd_site_enter(0);
    for (;;) {
        if (hvd_roll_call(mine) < 0)
            return -1;
        const HvdCall *first = hvd_replica.calls;
        if (first->kind == HVD_CALL_EXIT)
            return 0;
        if (serve(*first) < 0)
            return -1;
    }
}

int hvd_replica_agree(uint64_t digest)
{
    return hvd_roll_call((HvdCall){.kind = HVD_CALL_AGREE, .digest = digest}) < 0 ? -1 : hvd_roll_agrees();
}

int hvd_replica_sum(const HvdArray *array)
{
    return hvd_roll_sum(HVD_CALL_SUM, array);
}

int hvd_replica_mean(const HvdArray *array, double weight)
{
    /* The weights are summed with the values, because a rank may be lost between two calls. */
    double *values = array->data, *sums = hvd_allocate((size_t)array->count + 1, sizeof *sums);
    if (!sums)
        return hvd_replica_check(HVD_FAILED);
    for (int64_t i = 0; weight && i < array->count; i++)
        sums[i] = values[i] * weight;
    sums[array->count] = weight;
    if (hvd_replica_sum(&(HvdArray){sums, array->count + 1, HVD_F64}) < 0)
        return -1; /* NOLINT(clang-analyzer-unix.Malloc): the wire may still write to it */
    for (int64_t i = 0; sums[array->count] && i < array->count; i++)
        values[i] = sums[i] / sums[array->count];
    free(sums);
    return 0;
}

int hvd_replica_broadcast(void *data, int64_t bytes)
{
    if (hvd_replica.rank && bytes)
        memset(data, 0, (size_t)bytes);
    return hvd_replica_sum(&(HvdArray){data, bytes, HVD_U8});
}

int64_t hvd_replica_span(int64_t count, int64_t *before)
{
    if (hvd_roll_call((HvdCall){.kind = HVD_CALL_SPAN, .digest = (uint64_t)count}) < 0)
        return -1;
    int64_t total = 0;
    hvd_replica.is_gathering = true;
    HVD_EACH_CALL (call) {
        if (call == &hvd_replica.calls[hvd_replica.rank])
            *before = total;
        total += (int64_t)call->digest;
    }
    return total;
}
