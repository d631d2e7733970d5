#include "shim/distribute/elastic/fault_tolerance.h"
#include "shim/base/env.h"
#include "shim/distribute/internal.h"
#include "shim/job/control_page.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/param.h>

enum { LINE = 64 };

static const HvdAgreement *agreement;
static int *host_of, *ids, *hosts; /* host_of by first rank; the others by rank among survivors */
static int survivors, own_rank;
static bool is_armed; /* a pass has shown that the job can go on */
static char *staging;
static size_t capacity;

bool hvd_fault_tolerance_is_wanted(void)
{
    return hvd_env_number(HVD_SPARE_RANKS_VARIABLE) > 0 && hvd_control_page();
}

bool hvd_fault_tolerance_is_on(void)
{
    return agreement;
}

int hvd_fault_tolerance_losses(void)
{
    return ids ? hvd_connection->size - survivors : 0;
}

static void decline(const char *why)
{
    agreement = NULL;
    hvd_log(hvd_connection->rank ? HVD_DEBUG : HVD_WARNING,
            "if a rank is lost, this job restarts and does not continue: %s", why);
}

int hvd_fault_tolerance_start(const HvdAgreement *chosen, const int *first_hosts)
{
    if (!chosen || hvd_policy.adasum) {
        decline(chosen ? "under Adasum each rank has a state of its own" : "that needs Open MPI 5 with ULFM");
        return 0;
    }
    size_t size = (size_t)hvd_connection->size;
    if (!(host_of = hvd_allocate(3 * size, sizeof *host_of)))
        return hvd_distribute_check(HVD_FAILED);
    memcpy(host_of, first_hosts, size * sizeof *host_of);
    ids = host_of + size;
    hosts = ids + size;
    agreement = chosen;
    survivors = hvd_connection->size;
    own_rank = hvd_connection->rank;
    for (int rank = 0; rank < survivors; rank++)
        ids[rank] = rank;
    hvd_policy_set_early_bytes(INT64_MAX);
    hvd_group_expect_losses(hvd_connection->group, hvd_fault_tolerance_is_on, agreement->is_alarmed);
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

static bool reduce(const void *input, void *output, size_t bytes, int type, HvdOp op)
{
    HvdTensor tensor = {
        .input = input, .output = output, .count = hvd_type_count(type, bytes), .type = type, .op = op};
    return !bytes || hvd_allreduce(hvd_connection->group, &tensor) == HVD_OK;
}

typedef enum { MEASURE, REDUCE, DELIVER } Round;

/* Walks through the staging buffer, which holds for each type the small arrays packed together, and then each
 * large array. Returns the buffer's length, or 0 on failure. */
static size_t go_through(const HvdArray *table, size_t count, HvdOp op, unsigned types, Round round)
{
    size_t at = 0;
    for (int part = 0; part < 2 * HVD_TYPE_COUNT; part++) {
        int type = part / 2, is_large = part % 2;
        size_t first = at = roundup(at, LINE);
        for (const HvdArray *array = table; types & 1U << type && array < table + count; array++) {
            size_t bytes = array->type == type ? hvd_array_bytes(array) : 0;
            if (!bytes || (bytes >= (size_t)hvd_policy.large_bytes) != is_large)
                continue;
            if (round == DELIVER)
                memcpy(array->data, staging + at, bytes);
            else if (round == REDUCE && !is_large)
                memcpy(staging + at, array->data, bytes);
            else if (round == REDUCE && !reduce(array->data, staging + at, bytes, type, op))
                return 0;
            if (round == DELIVER && !is_large && at != first)
                hvd_training_add((HvdTraining){.unseen.tensors = 1});
            at += is_large ? roundup(bytes, LINE) : bytes;
        }
        if (round == REDUCE && !is_large && !reduce(staging + first, staging + first, at - first, type, op))
            return 0;
    }
    return at;
}

/* Clears the lost ranks' records in the last consistency check, and lists those ranks in `names`. */
static void forget_lost_ranks(char *names, size_t size)
{
    for (int rank = 0, new_rank = 0; rank < hvd_connection->size; rank++) {
        size_t used = strlen(names);
        if (new_rank < survivors && ids[new_rank] == rank) {
            own_rank = rank == hvd_connection->rank ? new_rank : own_rank;
            hosts[new_rank++] = host_of[rank];
        } else if (host_of[rank] >= 0) {
            snprintf(names + used, size - used, "%srank %d", used ? " and " : "", rank);
            hvd_sync_forget(rank);
            host_of[rank] = -1;
        }
    }
}

static const char *why_cannot_continue(void)
{
    if (hvd_fault_tolerance_losses() > hvd_env_number(HVD_SPARE_RANKS_VARIABLE))
        return "min_np or reset_limit in [elastic] does not allow it";
    if (!is_armed)
        return "no step has ended yet";
    return hvd_sync->is_gathering ? "they were gathering a sparse gradient or a whole batch" : NULL;
}

static int regroup(void)
{
    char names[256] = "";
    HvdTransport *transport = agreement->shrink(ids, &survivors);
    if (!transport || ids[0]) {
        hvd_log(HVD_FATAL, transport ? "rank 0 is lost" : "the remaining ranks cannot reach each other");
        return hvd_distribute_check(HVD_FAILED);
    }
    forget_lost_ranks(names, sizeof names);
    if (!*names)
        return hvd_distribute_fail("an allreduce has failed, although no rank is lost");
    if (why_cannot_continue())
        return hvd_distribute_fail("the other ranks cannot go on without %s: %s", names,
                                   why_cannot_continue());
    /* A transfer in flight may still write to the old buffer, so its addresses stay mapped. */
    madvise(staging, capacity, MADV_DONTNEED);
    staging = NULL;
    capacity = 0;
    if (hvd_connection_regroup((HvdMembers){own_rank, survivors, hosts, ids, NULL}, transport) < 0)
        return -1;
    hvd_group_expect_losses(hvd_connection->group, hvd_fault_tolerance_is_on, agreement->is_alarmed);
    hvd_control_page()->losses = hvd_fault_tolerance_losses();
    hvd_control_page_notify_agent();
    hvd_log(hvd_connection->rank ? HVD_DEBUG : HVD_WARNING, "going on without %s: %d of %d ranks left", names,
            survivors, hvd_connection->size);
    return 0;
}

int hvd_fault_tolerance_reduce(const HvdArray *table, size_t count, HvdOp op)
{
    unsigned types = 0;
    HvdCallEntry entry = {.op = op};
    for (const HvdArray *array = table; array < table + count; array++) {
        if (array->count && array->type < HVD_TYPE_COUNT) {
            types |= 1U << (entry.type = (uint8_t)array->type);
            entry.count += (uint64_t)array->count;
        }
    }
    while (types) {
        if (!make_room(go_through(table, count, op, types, MEASURE)))
            return hvd_distribute_check(HVD_FAILED);
        HvdCallScope scope = hvd_connection_enter(entry, HVD_PHASE_ALLREDUCE);
        bool has_ended = go_through(table, count, op, types, REDUCE);
        if (!has_ended)
            hvd_group_abandon(hvd_connection->group);
        HvdStatus decision = agreement->vote(has_ended);
        hvd_call_log_leave(&scope);
        if (decision == HVD_OK) {
            go_through(table, count, op, types, DELIVER);
            break;
        }
        if (decision == HVD_FAILED) {
            hvd_log(HVD_FATAL, "rank 0 is lost");
            return hvd_distribute_check(HVD_FAILED);
        }
        if (regroup() < 0)
            return -1;
    }
    return 0;
}

void hvd_fault_tolerance_end_pass(void)
{
    if (agreement && hvd_gpu_is_connected()) {
        decline("its model is on a GPU");
        hvd_policy_set_early_bytes(hvd_policy.large_bytes);
    }
    if (!agreement)
        return;
    if (!is_armed) {
        hvd_control_page()->is_resilient = is_armed = true;
        hvd_control_page_notify_agent();
    }
    hvd_fault_tolerance_take_places();
}

void hvd_fault_tolerance_take_places(void)
{
    if (agreement && hvd_policy.size != survivors)
        hvd_policy_renumber(own_rank, survivors);
}
