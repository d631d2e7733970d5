#include "shim/replica/survival.h"
#include "shim/base/slate.h"
#include "shim/base/variable.h"
#include "shim/replica/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>

enum { LINE = 64 };

static const HvdCouncil *council;
static HvdCircle *circle;
static int *host_of, *ids, *hosts; /* by rank in the job; and twice by place among the survivors */
static int survivors, own_place;
static bool is_armed; /* a pass has shown that the job can go on */
static char *staging;
static size_t capacity;

bool hvd_survival_is_wanted(void)
{
    return hvd_variable_number(HVD_SPARE_RANKS_VARIABLE) > 0 && hvd_slate();
}

bool hvd_survival_is_on(void)
{
    return council;
}

int hvd_survival_losses(void)
{
    return ids ? hvd_replica.size - survivors : 0;
}

static void decline(const char *why)
{
    council = NULL;
    hvd_log(hvd_replica.rank ? HVD_DEBUG : HVD_WARNING,
            "if a rank is lost, this job restarts and does not continue: %s", why);
}

int hvd_survival_start(const HvdCouncil *chosen, HvdCircle *watched, const int *first_hosts)
{
    if (!chosen || hvd_policy.adasum) {
        decline(chosen ? "under Adasum each rank has a state of its own" : "that needs Open MPI 5 with ULFM");
        return 0;
    }
    size_t size = (size_t)hvd_replica.size;
    if (!(host_of = hvd_allocate(3 * size, sizeof *host_of)))
        return hvd_replica_check(HVD_FAILED);
    memcpy(host_of, first_hosts, size * sizeof *host_of);
    ids = host_of + size;
    hosts = ids + size;
    council = chosen;
    circle = watched;
    survivors = hvd_replica.size;
    own_place = hvd_replica.rank;
    for (int rank = 0; rank < survivors; rank++)
        ids[rank] = rank;
    hvd_policy.early_bytes = INT64_MAX;
    hvd_group_expect_losses(hvd_replica.group, council->is_alarmed);
    return 0;
}

static bool make_room(size_t bytes)
{
    if (bytes <= capacity)
        return true;
    if (staging)
        munmap(staging, capacity);
    staging = mmap(NULL, capacity = bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (staging == MAP_FAILED)
        hvd_log(HVD_FATAL, "out of memory (%zu bytes wanted for on_failure = continue)", bytes);
    return staging != MAP_FAILED;
}

static size_t bytes_of(const HvdArray *array, int type)
{
    return array->type == type ? hvd_array_bytes(array) : 0;
}

static bool reduce(const void *input, void *output, size_t bytes, int type, HvdOp op)
{
    HvdTensor tensor = {
        .input = input, .output = output, .count = hvd_type_count(type, bytes), .type = type, .op = op};
    return !bytes || hvd_allreduce(hvd_replica.group, &tensor) == HVD_OK;
}

typedef enum { MEASURE, REDUCE, DELIVER } Round;

/* The buffer has each type's small arrays in a row, and then each large one. Returns its length, or 0 on
 * failure. */
static size_t go_through(const HvdArray *table, size_t count, HvdOp op, unsigned types, Round round)
{
    size_t at = 0;
    for (int part = 0; part < 2 * HVD_TYPE_COUNT; part++) {
        int type = part / 2, is_large = part % 2;
        size_t first = at = roundup(at, LINE);
        for (const HvdArray *array = table; types & 1U << type && array < table + count; array++) {
            size_t bytes = bytes_of(array, type);
            if (!bytes || (bytes >= (size_t)hvd_policy.large_bytes) != is_large)
                continue;
            if (round == DELIVER)
                memcpy(array->data, staging + at, bytes);
            else if (round == REDUCE && !is_large)
                memcpy(staging + at, array->data, bytes);
            else if (round == REDUCE && !reduce(array->data, staging + at, bytes, type, op))
                return 0;
            hvd_training.unseen.tensors += round == DELIVER && !is_large && at != first;
            at += is_large ? roundup(bytes, LINE) : bytes;
        }
        if (round == REDUCE && !is_large && !reduce(staging + first, staging + first, at - first, type, op))
            return 0;
    }
    return at;
}

/* Makes holes of the lost ranks in the last roll call, and names them. */
static void strike_out(char *names, size_t size)
{
    for (int rank = 0, place = 0; rank < hvd_replica.size; rank++) {
        size_t used = strlen(names);
        if (place < survivors && ids[place] == rank) {
            own_place = rank == hvd_replica.rank ? place : own_place;
            hosts[place++] = host_of[rank];
        } else if (host_of[rank] >= 0) {
            snprintf(names + used, size - used, "%srank %d", used ? " and " : "", rank);
            hvd_replica.calls[rank] = (HvdCall){0};
            host_of[rank] = -1;
        }
    }
}

static const char *find_obstacle(void)
{
    if (hvd_survival_losses() > hvd_variable_number(HVD_SPARE_RANKS_VARIABLE))
        return "min_np or reset_limit in [elastic] does not allow it";
    if (!is_armed)
        return "no step has ended yet";
    return hvd_replica.is_gathering ? "they were gathering a sparse gradient or a whole batch" : NULL;
}

static int regroup(void)
{
    char names[256] = "";
    HvdWire *wire = council->shrink(ids, &survivors);
    if (!wire || ids[0]) {
        hvd_log(HVD_FATAL, wire ? "rank 0 is lost" : "the remaining ranks cannot reach each other");
        return hvd_replica_check(HVD_FAILED);
    }
    strike_out(names, sizeof names);
    if (!*names)
        return hvd_replica_fail("an allreduce has failed, although no rank is lost");
    if (find_obstacle())
        return hvd_replica_fail("the other ranks cannot go on without %s: %s", names, find_obstacle());
    /* A transfer that has begun may still write to the old buffer, so its addresses are kept. */
    madvise(staging, capacity, MADV_DONTNEED);
    staging = NULL;
    capacity = 0;
    hvd_group_forsake(hvd_replica.group);
    hvd_ledger_hold(hvd_replica.ledger, -1);
    hvd_replica.ledger = hvd_watch_ledger(circle, (HvdLedgerPlan){ids, survivors, .ends_in_bulk = true});
    HvdMembers members = {own_place, survivors, hosts, ids, hvd_replica.ledger};
    hvd_replica.group = hvd_group_open(hvd_replica.engine, &members, wire);
    if (hvd_replica_check(hvd_replica.group ? hvd_group_settle(hvd_replica.group) : HVD_FAILED) < 0)
        return -1;
    hvd_group_expect_losses(hvd_replica.group, council->is_alarmed);
    hvd_slate()->losses = hvd_survival_losses();
    hvd_slate_ring();
    hvd_log(hvd_replica.rank ? HVD_DEBUG : HVD_WARNING, "going on without %s: %d of %d ranks left", names,
            survivors, hvd_replica.size);
    return 0;
}

int hvd_survival_reduce(const HvdArray *table, size_t count, HvdOp op)
{
    unsigned types = 0;
    HvdEntry entry = {.op = op, .track = hvd_replica.purpose};
    for (const HvdArray *array = table; array < table + count; array++) {
        if (array->count && array->type < HVD_TYPE_COUNT) {
            types |= 1U << (entry.type = (uint8_t)array->type);
            entry.count += (uint64_t)array->count;
        }
    }
    while (types) {
        if (!make_room(go_through(table, count, op, types, MEASURE)))
            return hvd_replica_check(HVD_FAILED);
        HvdStub stub = hvd_ledger_enter(hvd_replica.ledger, entry, HVD_PHASE_ALLREDUCE);
        bool has_ended = go_through(table, count, op, types, REDUCE);
        if (!has_ended)
            hvd_group_abandon(hvd_replica.group);
        HvdStatus verdict = council->vote(has_ended);
        hvd_ledger_leave(&stub);
        if (verdict == HVD_OK) {
            go_through(table, count, op, types, DELIVER);
            break;
        }
        if (verdict == HVD_FAILED) {
            hvd_log(HVD_FATAL, "rank 0 is lost");
            return hvd_replica_check(HVD_FAILED);
        }
        if (regroup() < 0)
            return -1;
    }
    return 0;
}

void hvd_survival_end_pass(void)
{
    if (council && hvd_gpu_is_connected())
        decline("its model is on a GPU");
    if (!council)
        return;
    if (!is_armed) {
        hvd_slate()->is_resilient = is_armed = true;
        hvd_slate_ring();
    }
    hvd_survival_take_places();
}

void hvd_survival_take_places(void)
{
    if (council && hvd_policy.size != survivors) {
        hvd_policy.rank = own_place;
        hvd_policy.size = survivors;
        hvd_feeds_slice_anew();
    }
}
