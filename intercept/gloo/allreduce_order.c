/* Follows ProcessGroupGloo's work queue. Two workers may reach Gloo in either order, which Gloo's tags allow
 * and the engine does not. So an allreduce gets a number when the program queues it, and waits for its turn.
 * Other collectives are only entered in the call log while they run. */
#include "intercept/gloo/internal.h"
#include "shim/base/log.h"
#include "shim/base/symbol.h"

#include <string.h>

typedef struct Ticket {
    struct Ticket *next;
    const void *work;
    HvdGlooGroup *group;
    uint64_t number; /* of an allreduce */
    HvdCallEntry entry;
} Ticket;

static Ticket *tickets, **last_ticket = &tickets;
static HVD_TLS Ticket running; /* this worker's allreduce; `group` is cleared once its turn is taken */

static void issue_ticket(HvdGlooGroup *group, const void *work, HvdCallEntry entry)
{
    Ticket *ticket = hvd_allocate(1, sizeof *ticket);
    if (!ticket)
        hvd_throw("_ZTISt13runtime_error", "[hvdshim] out of memory");
    HVD_LOCKED(&hvd_gloo_lock);
    *ticket = (Ticket){NULL, work, group, hvd_entry_is_allreduce(entry) ? group->queued++ : 0, entry};
    *last_ticket = ticket;
    last_ticket = &ticket->next;
}

void hvd_gloo_forget_tickets(void)
{
    tickets = NULL;
    last_ticket = &tickets;
}

/* Derives the kind of collective from the name of its work class. The entry's other fields stay 0. */
static HvdCallEntry entry_for(const char *work_class)
{
    /* The first that matches counts. c10d gathers sparse tensors. */
    static const struct {
        const char *word;
        uint8_t op;
    } kinds[] = {{"Sparse", HVD_ALLGATHER},
                 {"Allreduce", HVD_SUM},
                 {"Barrier", HVD_BARRIER},
                 {"Broadcast", HVD_BROADCAST},
                 {"Allgather", HVD_ALLGATHER},
                 {"Alltoall", HVD_ALLTOALL},
                 {"ReduceScatter", HVD_REDUCE_SCATTER},
                 {"Gather", HVD_GATHER},
                 {"Scatter", HVD_SCATTER},
                 {"Reduce", HVD_REDUCE}};
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if (strstr(work_class, kinds[i].word))
            return (HvdCallEntry){.op = kinds[i].op};
    return (HvdCallEntry){.op = HVD_OTHER_KIND};
}

HVD_INTERPOSE(void, hvd_gloo_enqueue, HVD_GLOO_ENQUEUE, void *self, void **work)
{
    const char *work_class = hvd_class_name(*work);
    if (strstr(work_class, "SparseAllreduce"))
        hvd_session_passed(HVD_PASS_TYPE);
    HvdGlooGroup *group = hvd_gloo_group_of(self);
    if (!group) {
        HVD_NEXT(hvd_gloo_enqueue)(self, work);
        return;
    }
    HVD_LOCKED(&group->queue_lock); /* so that the numbers follow the real queue's order */
    issue_ticket(group, *work, entry_for(work_class));
    HVD_NEXT(hvd_gloo_enqueue)(self, work);
}

HvdGlooGroup *hvd_gloo_turn_take(void)
{
    HvdGlooGroup *group = running.group;
    if (!group)
        return NULL;
    running.group = NULL;
    HVD_LOCKED(&hvd_gloo_lock);
    while (group->served != running.number)
        pthread_cond_wait(&group->turn, &hvd_gloo_lock);
    return group;
}

void hvd_gloo_turn_end(HvdGlooGroup **group)
{
    if (!*group)
        return;
    HVD_LOCKED(&hvd_gloo_lock);
    (*group)->served++;
    pthread_cond_broadcast(&(*group)->turn);
    *group = NULL;
}

/* Takes the ticket of a work. For a collective other than an allreduce, enters and returns its call log. */
static HvdCallLog *claim_ticket(const void *work)
{
    HVD_LOCKED(&hvd_gloo_lock);
    Ticket **place = &tickets;
    while (*place && (*place)->work != work)
        place = &(*place)->next;
    Ticket *ticket = *place;
    if (!ticket)
        return NULL;
    HvdCallLog *entered = NULL;
    if (hvd_entry_is_allreduce(ticket->entry))
        running = *ticket;
    else
        entered = hvd_call_log_enter_other(ticket->group->call_log, ticket->entry.op);
    if (!(*place = ticket->next))
        last_ticket = place;
    free(ticket);
    return entered;
}

static void execute(void (*real)(void **), void **work)
{
    HVD_FINALLY(hvd_call_log_leave_other) HvdCallLog *entered = claim_ticket(*work);
    real(work);
    /* Pass on the turn if the work never reached gloo::allreduce, as after an early failure or on a GPU. */
    hvd_gloo_turn_end(&(HvdGlooGroup *){hvd_gloo_turn_take()});
}

#define EXECUTE(function, passing)                                                                          \
    HVD_INTERPOSE(void, function,                                                                           \
                  HVD_GLOO_CLASS "9AsyncWork7executeE" passing "N3c1013intrusive_ptrIS1_NS2_" HVD_NULL_TYPE \
                                 "S1_EEEE",                                                                 \
                  void **work)                                                                              \
    {                                                                                                       \
        execute(HVD_NEXT(function), work);                                                                  \
    }

EXECUTE(hvd_gloo_execute, "RK")
EXECUTE(hvd_gloo_execute_by_value, "")
