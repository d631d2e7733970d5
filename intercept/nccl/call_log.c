/* A communicator's ledger. Its calls end on the GPU, where two events follow them: one is left until the
 * watch has seen it pass, which shows progress, and the other is always behind the latest call. */
#include "intercept/nccl/internal.h"

#include <stdio.h>

static void probe(void *context, HvdLedger *ledger)
{
    HvdComm *comm = context;
    HvdMarks *marks = &comm->marks;
    HvdColumn *column = &ledger->columns[HVD_NONBLOCKING];
    uint64_t begun = column->begun;
    bool is_idle = !comm->open_calls;
    if (!comm->handle) { /* aborted */
        column->ended = begun;
        return;
    }
    HVD_IN_CONTEXT(marks->context);
    for (int i = 0; i < 2; i++) {
        uint64_t number = marks->numbers[i];
        bool has_passed = number && hvd_cuda.event_query(marks->events[i]) != CUDA_NOT_READY;
        if (has_passed && number > column->ended)
            column->ended = number;
        is_idle &= !number || (has_passed && atomic_compare_exchange_strong(&marks->numbers[i], &number, 0));
    }
    /* Those in a graph have no event. */
    if (is_idle)
        column->ended = begun;
}

void hvd_books_open(HvdComm *comm, uint64_t key)
{
    static _Atomic int opened;
    HvdCommFacts *facts = &comm->facts;
    HvdMarks *marks = &comm->marks;
    char name[64];
    facts->key = key;
    if (!key || !facts->context)
        return;
    /* The watch may look at any time, so the events stay with the record. */
    if (marks->context != facts->context)
        *marks = (HvdMarks){.context = facts->context};
    marks->numbers[0] = marks->numbers[1] = 0;
    facts->circle = hvd_session_circle(key, (HvdIdentity){facts->rank, facts->size});
    facts->ledger = hvd_watch_ledger(facts->circle,
                                     (HvdLedgerPlan){.ends_in_bulk = true, .probe = probe, .context = comm});
    snprintf(name, sizeof name, "NCCL communicator %d", opened++ % 1000);
    facts->track = hvd_tracing ? hvd_track_named(name) : 0;
}

void hvd_books_close(HvdCommFacts *facts)
{
    hvd_ledger_hold(facts->ledger, -1);
    hvd_circle_close(facts->circle);
}

void hvd_books_note(const HvdNcclCall *call)
{
    static const uint8_t ops[] = {[NCCL_SUM] = HVD_SUM,
                                  [NCCL_PRODUCT] = HVD_PRODUCT,
                                  [NCCL_MAX] = HVD_MAX,
                                  [NCCL_MIN] = HVD_MIN,
                                  [NCCL_AVERAGE] = HVD_AVERAGE};
    if (call->comm && call->piece.count)
        hvd_ledger_note(call->comm->facts.ledger,
                        (HvdEntry){.count = call->piece.count,
                                   .type = (uint8_t)hvd_packing_type(call->type),
                                   .op = call->op <= NCCL_AVERAGE ? ops[call->op] : HVD_OTHER_OP});
}

void hvd_books_mark(HvdComm *comm, CuStream stream)
{
    HvdMarks *marks = &comm->marks;
    uint64_t number = comm->facts.ledger ? comm->facts.ledger->columns[HVD_NONBLOCKING].begun : 0;
    if (number == comm->facts.marked || !comm->handle)
        return;
    comm->facts.marked = number;
    int i = marks->numbers[0] != 0;
    HVD_IN_CONTEXT(marks->context);
    if (hvd_timing_record(&marks->events[i], CUDA_UNTIMED, stream))
        marks->numbers[i] = number;
}
