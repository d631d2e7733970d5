/* PyTorch's ProcessGroupGloo queues each collective for its worker threads, which call Gloo. We stand at that
 * call, so c10d still does the futures, the hooks, and the copies of strided or GPU tensors. */
#pragma once

#include "shim/base/cxx.h"
#include "shim/lifecycle/session.h"

#include <pthread.h>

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

/* gloo::AllreduceOptions. hvd_gloo_options_fit checks each one against this. */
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
    struct HvdGlooGroup *next;
    const void *process_group;
    void *connections[HVD_GLOO_DEVICES]; /* a tcp::Context for each network interface */
    int connection_count;
    pthread_mutex_t queue_lock;
    HvdIdentity identity;
    int id;                  /* the rank in the job */
    uint64_t queued, served; /* allreduces */
    pthread_cond_t turn;
    HvdCircle *circle;
    HvdLedger *ledger;

    /* Only for the thread whose turn it is. */
    _Atomic HvdGlooState state;
    HvdPassReason reason;
    bool compares; /* calls that pass through, too */
    const GlooOptions *call;
    HvdConfig config;
    HvdEngine *engine;
    HvdGroup *group; /* changed under hvd_gloo_lock, for others to read */
    size_t buffer_bytes;
    char failure[HVD_FAILURE_MAX];
} HvdGlooGroup;

static inline void hvd_unlock(pthread_mutex_t **held)
{
    pthread_mutex_unlock(*held);
}

/* To the end of the scope. */
#define HVD_LOCKED(lock) HVD_FINALLY(hvd_unlock) pthread_mutex_t *held = (pthread_mutex_lock(lock), lock)

/* groups.c. The lock is for the list of groups and their turns, and is never held over a call into PyTorch.
 */
extern pthread_mutex_t hvd_gloo_lock;
HvdGlooGroup *hvd_gloo_group_of(const void *process_group);
/* Makes Gloo's own calls fail with group->failure, here and on the peers. */
void hvd_gloo_group_disconnect(HvdGlooGroup *group);

/* options.c */
bool hvd_gloo_options_fit(const GlooOptions *options);
/* Finds the type and the operation that the options' function computes. */
bool hvd_gloo_identify(const GlooOptions *options, HvdTensor *tensor);
void hvd_gloo_real_allreduce(const GlooOptions *options);
/* An allgather in the place of `call`, which every rank is making. */
void hvd_gloo_gather(const GlooOptions *call, HvdIdentity identity, const void *mine, void *all,
                     size_t bytes);

/* roster.c. Signing gives a mark for the second call, or -1 for a PyTorch whose stores we cannot call. */
int64_t hvd_gloo_sign(void *store, int rank);
/* `key` is the group's for the watch, or 0 if rank 0 has not signed. */
bool hvd_gloo_all_signed(void *store, HvdIdentity identity, int64_t mark, uint64_t *key);

/* forming.c */
void hvd_gloo_group_start(HvdGlooGroup *group);
void hvd_gloo_group_decline(HvdGlooGroup *group, HvdPassReason reason);
/* In its first allreduce. */
void hvd_gloo_group_form(HvdGlooGroup *group);
void hvd_gloo_group_release(HvdGlooGroup *group);

/* queue.c. Waits for the turn of the allreduce that this thread is running, and returns its group, or NULL if
 * it is none of c10d's. */
HvdGlooGroup *hvd_gloo_turn_take(void);
void hvd_gloo_turn_end(HvdGlooGroup **group);
void hvd_gloo_forget_tickets(void);
