/* A communicator's call log. Its calls end on the GPU, so two events track them. One stays in place until the
 * watchdog has seen it complete, which shows progress. The other always follows the latest call. */
#include "intercept/nccl/internal.h"

#include <stdio.h>

static void probe(void *context, HvdCallLog *call_log)
{
    HvdComm *comm = context;
    HvdMarks *marks = &comm->marks;
    HvdCallSeries *series = &call_log->series[HVD_NONBLOCKING];
    uint64_t begun = series->begun;
    bool is_idle = !comm->open_calls;
    if (!comm->handle) { /* aborted */
        series->ended = begun;
        return;
    }
    HVD_IN_CONTEXT(marks->context);
    for (int i = 0; i < 2; i++) {
        uint64_t number = marks->numbers[i];
        bool has_passed = number && hvd_cuda.event_query(marks->events[i]) != CUDA_NOT_READY;
        if (has_passed && number > series->ended)
            series->ended = number;
        is_idle &= !number || (has_passed && atomic_compare_exchange_strong(&marks->numbers[i], &number, 0));
    }
    /* Calls that were captured in a CUDA graph have no event. */
    if (is_idle)
        series->ended = begun;
}

void hvd_nccl_log_open(HvdComm *comm, uint64_t key)
{
    static _Atomic int opened;
    HvdCommFacts *facts = &comm->facts;
    HvdMarks *marks = &comm->marks;
    char name[64];
    facts->key = key;
    if (!key || !facts->context)
        return;
    /* The watchdog may look at any time, so the events stay with the record. */
    if (marks->context != facts->context)
        *marks = (HvdMarks){.context = facts->context};
    marks->numbers[0] = marks->numbers[1] = 0;
    HvdWatchGroup *group = hvd_session_watch_group(key, (HvdIdentity){facts->rank, facts->size});
    facts->call_log =
        hvd_watchdog_call_log(group, (HvdCallLogPlan){.ends_in_bulk = true, .probe = probe, .context = comm});
    hvd_watch_group_close(group); /* the call log keeps it open */
    snprintf(name, sizeof name, "NCCL communicator %d", opened++ % 1000);
    facts->track = hvd_tracing ? hvd_track_named(name) : 0;
}

void hvd_nccl_log_note(const HvdNcclCall *call)
{
    static const uint8_t ops[] = {[NCCL_SUM] = HVD_SUM,
                                  [NCCL_PRODUCT] = HVD_PRODUCT,
                                  [NCCL_MAX] = HVD_MAX,
                                  [NCCL_MIN] = HVD_MIN,
                                  [NCCL_AVERAGE] = HVD_AVERAGE};
    if (call->comm && call->piece.count)
        hvd_call_log_note(call->comm->facts.call_log,
                          (HvdCallEntry){.count = call->piece.count,
                                         .type = (uint8_t)hvd_packing_type(call->type),
                                         .op = call->op <= NCCL_AVERAGE ? ops[call->op] : HVD_OTHER_OP});
}

void hvd_nccl_log_mark(HvdComm *comm, CuStream stream)
{
    HvdMarks *marks = &comm->marks;
    uint64_t number = comm->facts.call_log ? comm->facts.call_log->series[HVD_NONBLOCKING].begun : 0;
    if (number == comm->facts.marked || !comm->handle)
        return;
    comm->facts.marked = number;
    int i = marks->numbers[0] != 0;
    HVD_IN_CONTEXT(marks->context);
    if (hvd_timing_record(&marks->events[i], CUDA_UNTIMED, stream))
        marks->numbers[i] = number;
}
