/* The interceptor for Gloo. PyTorch's ProcessGroupGloo queues each collective for its worker threads, which
 * call Gloo. We intercept that call, so c10d still handles futures, hooks, and copies of strided or GPU
 * tensors. */
#pragma once

#include "shim/base/thread.h"
#include "shim/bindings/cxx.h"
#include "shim/lifecycle/session.h"

#include <stdlib.h>

#define HVD_GLOO_ALLREDUCE "_ZN4gloo9allreduceERKNS_16AllreduceOptionsE"
#define HVD_GLOO_CLASS "_ZN4c10d16ProcessGroupGloo"
#define HVD_NULL_TYPE "6detail34intrusive_target_default_null_typeI"
#define HVD_GLOO_ENQUEUE \
    HVD_GLOO_CLASS "7enqueueEN3c1013intrusive_ptrINS0_9AsyncWorkENS1_" HVD_NULL_TYPE "S3_EEEE"

enum { HVD_GLOO_DEVICES = 16 };

/* gloo::transport::UnboundBuffer */
typedef struct GlooBuffer {
    void (*const *methods)(struct GlooBuffer *);
    void *data;
    size_t bytes;
} GlooBuffer;

/* gloo::AllreduceOptions. hvd_gloo_options_fit checks that a real object has this layout. */
typedef struct {
    void *context, *context_owner;
    int64_t timeout_ms;
    int algorithm;
    HvdVector inputs, outputs; /* of GlooBuffer pointers */
    size_t count, element_bytes;
    HvdFunction reduce;
    uint32_t tag;
    size_t segment_bytes;
} GlooOptions;

typedef enum { HVD_GLOO_NEW, HVD_GLOO_ROUTED, HVD_GLOO_PASSING, HVD_GLOO_BROKEN } HvdGlooState;

/* Our side of one ProcessGroupGloo. */
typedef struct HvdGlooGroup {
    HvdTransport transport; /* first, so that a pointer to it is a pointer to the group */
    struct HvdGlooGroup *next;
    const void *process_group;
    void *connections[HVD_GLOO_DEVICES]; /* a tcp::Context for each network interface */
    int connection_count;
    pthread_mutex_t queue_lock;
    HvdIdentity identity;
    int id;                  /* the rank in the job */
    uint64_t queued, served; /* allreduces */
    pthread_cond_t turn;
    HvdWatchGroup *watch_group;
    HvdCallLog *call_log;

    /* Only for the thread whose turn it is. */
    _Atomic HvdGlooState state;
    HvdPassReason reason;
    bool compares; /* compare the ranks' arguments even in allreduces that pass through */
    const GlooOptions *call;
    HvdConfig config;
    HvdEngine *engine;
    HvdGroup *group; /* changed under hvd_gloo_lock, for others to read */
    size_t buffer_bytes;
    char failure[HVD_FAILURE_MAX];
} HvdGlooGroup;

/* For HVD_FINALLY, on a pointer variable of any type. */
static inline void hvd_free_variable(void *variable)
{
    free(*(void **)variable);
}

static inline void hvd_unlock(pthread_mutex_t **held)
{
    pthread_mutex_unlock(*held);
}

/* To the end of the scope. */
#define HVD_LOCKED(lock) HVD_FINALLY(hvd_unlock) pthread_mutex_t *held = (pthread_mutex_lock(lock), lock)

/* groups.c. The lock guards the list of groups and their turns. Never hold it in a call into PyTorch. */
extern pthread_mutex_t hvd_gloo_lock;
extern HvdGlooGroup *hvd_gloo_groups;
HvdGlooGroup *hvd_gloo_group_of(const void *process_group);

/* connection_failures.c. Connections that a thread makes are recorded in the group that it is constructing.
 */
extern HVD_TLS HvdGlooGroup *hvd_gloo_constructing;
extern _Atomic bool hvd_gloo_has_lazy_device;
/* Makes Gloo's own calls fail with group->failure, here and on the peers. */
void hvd_gloo_group_disconnect(HvdGlooGroup *group);

/* options.c */
bool hvd_gloo_options_fit(const GlooOptions *options);
/* Finds the type and the operation that the options' function computes. */
HvdCallEntry hvd_gloo_identify(const GlooOptions *options);
void hvd_gloo_real_allreduce(const GlooOptions *options);
/* Runs an allgather through the Gloo context of `call`, an allreduce that every rank is making. */
void hvd_gloo_gather(const GlooOptions *call, HvdIdentity identity, const void *mine, void *all,
                     size_t bytes);

/* presence_check.c. Signing returns why it has failed, or HVD_PASS_COUNT. Pass `mark` on to
 * hvd_gloo_all_signed. */
HvdPassReason hvd_gloo_sign(void *store, int rank, int64_t *mark);
/* `key` receives the key for the watch group, or 0 if rank 0 has not signed. */
bool hvd_gloo_all_signed(void *store, HvdIdentity identity, int64_t mark, uint64_t *key);

/* routing_vote.c */
void hvd_gloo_group_start(HvdGlooGroup *group);
void hvd_gloo_group_decline(HvdGlooGroup *group, HvdPassReason reason);
/* Collective, in the group's first allreduce: decides whether the group is routed. */
void hvd_gloo_group_form(HvdGlooGroup *group);
void hvd_gloo_group_release(HvdGlooGroup *group);

/* allreduce_order.c. Waits for the turn of the allreduce that this thread is running, and returns its group.
 * Returns NULL if c10d did not queue that allreduce. */
HvdGlooGroup *hvd_gloo_turn_take(void);
void hvd_gloo_turn_end(HvdGlooGroup **group);
void hvd_gloo_forget_tickets(void);
