/* The life of each ProcessGroupGloo, and of its connections. */
#include "intercept/gloo/internal.h"
#include "shim/base/log.h"
#include "shim/base/symbol.h"
#include "shim/base/thread.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#define STORE "RKN3c1013intrusive_ptrINS_5StoreENS1_" HVD_NULL_TYPE "S3_EEEE"
#define TCP "_ZN4gloo9transport3tcp"
#define SIGNAL TCP "7Context15signalExceptionERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
#define OLD_SIGNAL TCP "7Context15signalExceptionERKSs"

/* Another library may have a Gloo of its own. */
#define CALLERS(function)                                                                          \
    ((__typeof__(function) *)hvd_symbol_for_caller(__builtin_return_address(0), function##_symbol, \
                                                   &function##_real))

pthread_mutex_t hvd_gloo_lock = PTHREAD_MUTEX_INITIALIZER;

static HvdGlooGroup *groups;
static HVD_TLS HvdGlooGroup *constructing;
static _Atomic bool has_lazy_device;

static HvdGlooGroup **place_of(const void *process_group)
{
    HvdGlooGroup **place = &groups;
    while (*place && (*place)->process_group != process_group)
        place = &(*place)->next;
    return place;
}

HvdGlooGroup *hvd_gloo_group_of(const void *process_group)
{
    HVD_LOCKED(&hvd_gloo_lock);
    return *place_of(process_group);
}

/* A forked child has neither the segments nor the threads. */
static void forget_groups(void)
{
    pthread_mutex_init(&hvd_gloo_lock, NULL);
    groups = NULL;
    hvd_gloo_forget_tickets();
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_groups);
}

static void discard(HvdGlooGroup **group)
{
    constructing = NULL;
    if (!*group)
        return;
    hvd_gloo_group_release(*group);
    hvd_ledger_hold((*group)->ledger, -1);
    hvd_circle_close((*group)->circle);
    pthread_cond_destroy(&(*group)->turn);
    pthread_mutex_destroy(&(*group)->queue_lock);
    free(*group);
}

typedef void Constructor(void *self, void **store, int rank, int size, void *options);

static void construct(Constructor *real, void *self, void **store, int rank, int size, void *options)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    HVD_FINALLY(discard) HvdGlooGroup *group = hvd_allocate(1, sizeof *group);
    if (!group)
        hvd_throw("_ZTISt13runtime_error", "[hvdshim] out of memory");
    group->process_group = self;
    group->identity = (HvdIdentity){rank, size};
    pthread_cond_init(&group->turn, NULL);
    pthread_mutex_init(&group->queue_lock, NULL);
    hvd_gloo_group_start(group);
    if (group->state == HVD_GLOO_NEW && has_lazy_device)
        hvd_gloo_group_decline(group, HVD_PASS_COMMUNICATOR);
    int64_t mark = group->state == HVD_GLOO_NEW ? hvd_gloo_sign(*store, rank) : 0;
    if (mark < 0)
        hvd_gloo_group_decline(group, HVD_PASS_LIBRARY);
    constructing = group;
    real(self, store, rank, size, options);
    /* One that has made no connections yet proves nothing about its peers. */
    if (group->state == HVD_GLOO_NEW && !group->connection_count)
        hvd_gloo_group_decline(group, HVD_PASS_COMMUNICATOR);
    uint64_t key = 0;
    if (group->state == HVD_GLOO_NEW && !hvd_gloo_all_signed(*store, group->identity, mark, &key))
        hvd_gloo_group_decline(group, HVD_PASS_PEER);
    group->circle = key ? hvd_session_circle(key, group->identity) : NULL;
    group->ledger = hvd_watch_ledger(group->circle, (HvdLedgerPlan){0});
    HVD_LOCKED(&hvd_gloo_lock);
    group->next = groups;
    groups = group;
    group = NULL;
}

#define CONSTRUCTOR(function, kind)                                                                 \
    HVD_INTERPOSE(void, function, HVD_GLOO_CLASS kind "E" STORE "iiNS2_INS0_7OptionsENS5_ISA_EEEE", \
                  void *self, void **store, int rank, int size, void *options)                      \
    {                                                                                               \
        construct(HVD_NEXT(function), self, store, rank, size, options);                            \
    }

CONSTRUCTOR(hvd_gloo_construct, "C1")
CONSTRUCTOR(hvd_gloo_construct_base, "C2")

static void *python(const char *name)
{
    void *function = dlsym(RTLD_DEFAULT, name);
    dlerror();
    return function;
}

static bool holds_python_lock(void)
{
    int (*is_running)(void) = python("Py_IsInitialized");
    void *(*own)(void) = python("PyGILState_GetThisThreadState"),
         *(*active)(void) = python("PyThreadState_GetUnchecked");
    if (!active)
        active = python("_PyThreadState_UncheckedGet");
    return is_running && own && active && is_running() && own() && active() == own();
}

/* The real destructor waits for the queue and joins the workers, and one may need Python's lock to free a
 * tensor. Older PyTorch holds that lock here, and deadlocks if the last collective has only just ended, which
 * a faster one makes more likely. */
static void destroy(void (*real)(void *), void *self)
{
    pthread_mutex_lock(&hvd_gloo_lock);
    HvdGlooGroup **place = place_of(self), *group = *place;
    if (group)
        *place = group->next;
    bool was_last = group && !groups;
    pthread_mutex_unlock(&hvd_gloo_lock);
    void *thread = group && holds_python_lock() ? ((void *(*)(void))python("PyEval_SaveThread"))() : NULL;
    real(self);
    if (thread)
        ((void (*)(void *))python("PyEval_RestoreThread"))(thread);
    discard(&group);
    if (was_last) /* a forked rank ends without running exit handlers */
        hvd_session_report();
}

#define DESTRUCTOR(function, kind)                                      \
    HVD_INTERPOSE(void, function, HVD_GLOO_CLASS kind "Ev", void *self) \
    {                                                                   \
        destroy(HVD_NEXT(function), self);                              \
    }

DESTRUCTOR(hvd_gloo_delete, "D0")
DESTRUCTOR(hvd_gloo_destroy, "D1")
DESTRUCTOR(hvd_gloo_destroy_base, "D2")

/* Outside the constructor, this gives a group other members. */
HVD_INTERPOSE(void, hvd_gloo_connect, HVD_GLOO_CLASS "15connectContextsEii" STORE, void *self, int rank,
              int size, void *store)
{
    HvdGlooGroup *group = hvd_gloo_group_of(self);
    if (group) {
        pthread_mutex_lock(&hvd_gloo_lock);
        while (group->served != group->queued)
            pthread_cond_wait(&group->turn, &hvd_gloo_lock);
        group->connection_count = 0;
        pthread_mutex_unlock(&hvd_gloo_lock);
        hvd_gloo_group_decline(group, HVD_PASS_COMMUNICATOR);
    }
    HVD_NEXT(hvd_gloo_connect)(self, rank, size, store);
}

HVD_INTERPOSE(void, hvd_gloo_device, TCP "6DeviceC1ERKNS1_4attrEb", void *self, void *attributes,
              bool is_lazy)
{
    if (is_lazy)
        has_lazy_device = true;
    CALLERS(hvd_gloo_device)(self, attributes, is_lazy);
}

HVD_INTERPOSE(void, hvd_gloo_connections, TCP "7ContextC1ESt10shared_ptrINS1_6DeviceEEii", void *self,
              void *device, int rank, int size)
{
    CALLERS(hvd_gloo_connections)(self, device, rank, size);
    if (constructing && constructing->connection_count < HVD_GLOO_DEVICES)
        constructing->connections[constructing->connection_count++] = self;
}

/* A timeout in any of Gloo's calls closes the group's sockets, so that all its ranks fail at once. Ranks in
 * the engine must learn of that, and ranks in Gloo of the engine's failures. */
static void abandon(const void *connections)
{
    HVD_LOCKED(&hvd_gloo_lock);
    for (HvdGlooGroup *group = groups; group; group = group->next)
        for (int i = 0; i < group->connection_count; i++)
            if (group->connections[i] == connections && group->group)
                hvd_group_abandon(group->group);
}

#define SIGNAL_HOOK(function, name)                                      \
    HVD_INTERPOSE(void, function, name, void *self, const void *message) \
    {                                                                    \
        abandon(self);                                                   \
        CALLERS(function)(self, message);                                \
    }

SIGNAL_HOOK(hvd_gloo_signal, SIGNAL)
SIGNAL_HOOK(hvd_gloo_old_signal, OLD_SIGNAL)

void hvd_gloo_group_disconnect(HvdGlooGroup *group)
{
    void *current = hvd_symbol_next(SIGNAL);
    void (*signal)(void *, void *) = current ? current : hvd_symbol_next(OLD_SIGNAL);
    if (!signal)
        return;
    HVD_FINALLY(hvd_string_destroy) HvdString message;
    hvd_string_create(&message, current, group->failure);
    for (int i = 0; i < group->connection_count; i++)
        signal(group->connections[i], message.words);
}
