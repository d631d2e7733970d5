/* ProcessGroupGloo's life and its queue. Two workers may reach Gloo in either order, which its tags allow and
 * the engine does not. So an allreduce gets a number when the program queues it, and waits for its turn. */
#include "intercept/gloo/internal.h"
#include "shim/base/log.h"
#include "shim/base/symbol.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CLASS "_ZN4c10d16ProcessGroupGloo"
#define NULL_TYPE "6detail34intrusive_target_default_null_typeI"
#define STORE "RKN3c1013intrusive_ptrINS_5StoreENS1_" NULL_TYPE "S3_EEEE"

typedef struct Ticket {
    struct Ticket *next;
    const void *work;
    HvdGlooGroup *group;
    uint64_t number;
} Ticket;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static HvdGlooGroup *groups;
static Ticket *tickets, **last_ticket = &tickets;
static _Thread_local Ticket running; /* without a group once it is used */

static void unlock(pthread_mutex_t **held)
{
    pthread_mutex_unlock(*held);
}

#define LOCKED HVD_FINALLY(unlock) pthread_mutex_t *held = (pthread_mutex_lock(&lock), &lock)

static HvdGlooGroup **place_of(const void *process_group)
{
    HvdGlooGroup **place = &groups;
    while (*place && (*place)->process_group != process_group)
        place = &(*place)->next;
    return place;
}

static void discard(HvdGlooGroup **group)
{
    /* A forked child has neither the segment nor the threads. */
    if (!*group || (*group)->pid != getpid())
        return;
    hvd_gloo_group_release(*group);
    pthread_cond_destroy(&(*group)->turn);
    free(*group);
}

typedef void Constructor(void *self, void **store, int rank, int size, void *options);

static void construct(Constructor *real, void *self, void **store, int rank, int size, void *options)
{
    HVD_FINALLY(discard) HvdGlooGroup *group = hvd_allocate(1, sizeof *group);
    if (!group)
        hvd_throw("_ZTISt13runtime_error", "[hvdshim] out of memory");
    group->process_group = self;
    group->store = *store;
    group->pid = getpid();
    group->identity = (HvdIdentity){rank, size};
    pthread_cond_init(&group->turn, NULL);
    hvd_gloo_group_start(group);
    real(self, store, rank, size, options);
    LOCKED;
    group->next = groups;
    groups = group;
    group = NULL;
}

#define CONSTRUCTOR(function, kind)                                                                    \
    HVD_INTERPOSE(void, function, CLASS kind "E" STORE "iiNS2_INS0_7OptionsENS5_ISA_EEEE", void *self, \
                  void **store, int rank, int size, void *options)                                     \
    {                                                                                                  \
        construct(HVD_NEXT(function), self, store, rank, size, options);                               \
    }

CONSTRUCTOR(hvd_gloo_construct, "C1")
CONSTRUCTOR(hvd_gloo_construct_base, "C2")

/* It joins the workers, and one may need Python's lock to free a tensor. Older PyTorch holds that lock here,
 * and deadlocks if the last collective has only just ended, which a faster one makes more likely. */
static void destroy_unlocked(void (*real)(void *), void *self)
{
    int (*is_running)(void) = dlsym(RTLD_DEFAULT, "Py_IsInitialized"),
        (*is_held)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Check");
    void *(*release)(void) = dlsym(RTLD_DEFAULT, "PyEval_SaveThread");
    void (*restore)(void *) = dlsym(RTLD_DEFAULT, "PyEval_RestoreThread");
    dlerror();
    void *state = is_running && is_held && release && restore && is_running() && is_held() ? release() : NULL;
    real(self);
    if (state)
        restore(state);
}

/* The real destructor waits for the queue. Another group may have this address as soon as it returns. */
static void destroy(void (*real)(void *), void *self)
{
    pthread_mutex_lock(&lock);
    HvdGlooGroup **place = place_of(self), *group = *place;
    if (group)
        *place = group->next;
    bool was_last = group && !groups;
    pthread_mutex_unlock(&lock);
    destroy_unlocked(real, self);
    discard(&group);
    if (was_last) /* a forked rank ends without running exit handlers */
        hvd_session_report();
}

#define DESTRUCTOR(function, kind)                             \
    HVD_INTERPOSE(void, function, CLASS kind "Ev", void *self) \
    {                                                          \
        destroy(HVD_NEXT(function), self);                     \
    }

DESTRUCTOR(hvd_gloo_delete, "D0")
DESTRUCTOR(hvd_gloo_destroy, "D1")
DESTRUCTOR(hvd_gloo_destroy_base, "D2")

/* Outside the constructor, this gives a group other members. */
HVD_INTERPOSE(void, hvd_gloo_connect, CLASS "15connectContextsEii" STORE, void *self, int rank, int size,
              void *store)
{
    pthread_mutex_lock(&lock);
    HvdGlooGroup *group = *place_of(self);
    while (group && group->served != group->queued)
        pthread_cond_wait(&group->turn, &lock);
    if (group)
        hvd_gloo_group_decline(group, HVD_PASS_COMMUNICATOR);
    pthread_mutex_unlock(&lock);
    HVD_NEXT(hvd_gloo_connect)(self, rank, size, store);
}

HVD_INTERPOSE(void, hvd_gloo_enqueue, HVD_GLOO_ENQUEUE, void *self, void **work)
{
    const char *kind = hvd_class_name(*work);
    bool is_allreduce = strstr(kind, "Allreduce");
    bool is_sparse = is_allreduce && strstr(kind, "Sparse"); /* c10d gathers those */
    if (is_sparse)
        hvd_session_passed(HVD_PASS_TYPE);
    /* Held to the end, so that the numbers follow the real queue's order. */
    LOCKED;
    HvdGlooGroup *group = is_allreduce && !is_sparse ? *place_of(self) : NULL;
    if (group) {
        Ticket *ticket = hvd_allocate(1, sizeof *ticket);
        if (!ticket)
            hvd_throw("_ZTISt13runtime_error", "[hvdshim] out of memory");
        *ticket = (Ticket){NULL, *work, group, group->queued++};
        *last_ticket = ticket;
        last_ticket = &ticket->next;
    }
    HVD_NEXT(hvd_gloo_enqueue)(self, work);
}

HvdGlooGroup *hvd_gloo_turn_take(void)
{
    HvdGlooGroup *group = running.group;
    if (!group)
        return NULL;
    running.group = NULL;
    LOCKED;
    while (group->served != running.number)
        pthread_cond_wait(&group->turn, &lock);
    return group;
}

void hvd_gloo_turn_end(HvdGlooGroup **group)
{
    if (!*group)
        return;
    LOCKED;
    (*group)->served++;
    pthread_cond_broadcast(&(*group)->turn);
    *group = NULL;
}

static void claim_ticket(const void *work)
{
    LOCKED;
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

#define EXECUTE(function, passing)                                                                        \
    HVD_INTERPOSE(void, function,                                                                         \
                  CLASS "9AsyncWork7executeE" passing "N3c1013intrusive_ptrIS1_NS2_" NULL_TYPE "S1_EEEE", \
                  void **work)                                                                            \
    {                                                                                                     \
        execute(HVD_NEXT(function), work);                                                                \
    }

EXECUTE(hvd_gloo_execute, "RK")
EXECUTE(hvd_gloo_execute_by_value, "")
