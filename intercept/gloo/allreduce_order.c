/* ProcessGroupGloo's queue. Two workers may reach Gloo in either order, which its tags allow and
 * the engine does not. So an allreduce gets a number when the program queues it, and waits for its turn. */
#include "intercept/gloo/internal.h"
#include "shim/base/log.h"
#include "shim/base/symbol.h"
#include "shim/base/thread.h"

#include <stdlib.h>
#include <string.h>

typedef struct Ticket {
    struct Ticket *next;
    const void *work;
    HvdGlooGroup *group;
    uint64_t number;
} Ticket;

static Ticket *tickets, **last_ticket = &tickets;
static HVD_TLS Ticket running; /* without a group once it is used */

static void issue_ticket(HvdGlooGroup *group, const void *work)
{
    Ticket *ticket = hvd_allocate(1, sizeof *ticket);
    if (!ticket)
        hvd_throw("_ZTISt13runtime_error", "[hvdshim] out of memory");
    HVD_LOCKED(&hvd_gloo_lock);
    *ticket = (Ticket){NULL, work, group, group->queued++};
    *last_ticket = ticket;
    last_ticket = &ticket->next;
}

void hvd_gloo_forget_tickets(void)
{
    tickets = NULL;
    last_ticket = &tickets;
}

HVD_INTERPOSE(void, hvd_gloo_enqueue, HVD_GLOO_ENQUEUE, void *self, void **work)
{
    const char *kind = hvd_class_name(*work);
    bool is_allreduce = strstr(kind, "Allreduce");
    bool is_sparse = is_allreduce && strstr(kind, "Sparse"); /* c10d gathers those */
    if (is_sparse)
        hvd_session_passed(HVD_PASS_TYPE);
    HvdGlooGroup *group = is_allreduce && !is_sparse ? hvd_gloo_group_of(self) : NULL;
    if (!group) {
        HVD_NEXT(hvd_gloo_enqueue)(self, work);
        return;
    }
    HVD_LOCKED(&group->queue_lock); /* so that the numbers follow the real queue's order */
    issue_ticket(group, *work);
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

static void claim_ticket(const void *work)
{
    HVD_LOCKED(&hvd_gloo_lock);
    Ticket **place = &tickets;
    while (*place && (*place)->work != work)
        place = &(*place)->next;
    Ticket *ticket = *place;
    if (!ticket)
        return;
    running = *ticket;
    if (!(*place = ticket->next))
        last_ticket = place;
    free(ticket);
}

static void execute(void (*real)(void **), void **work)
{
    claim_ticket(*work);
    real(work);
    /* A work that has failed early, or was run on a GPU, never got to gloo::allreduce. */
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
