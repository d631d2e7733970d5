/* What the files of the replica share. */
#pragma once

#include "shim/base/digest.h"
#include "shim/base/log.h"
#include "shim/replica/replica.h"

typedef enum {
    HVD_CALL_NONE, /* of a rank that has been lost */
    HVD_CALL_AGREE,
    HVD_CALL_SUM,
    HVD_CALL_SPAN,
    HVD_CALL_DATA,
    HVD_CALL_INPUT,
    HVD_CALL_LOSS,
    HVD_CALL_NORM,
    HVD_CALL_ALLREDUCE,
    HVD_CALL_ALLGATHER,
    HVD_CALL_REDUCE_SCATTER,
    HVD_CALL_READING,
    HVD_CALL_BACKWARD,
    HVD_CALL_GRADIENTS,
    HVD_CALL_EXIT,
} HvdCallKind;

/* What a rank says in a roll call. One comes before every exchange, so that ranks which have gone different
 * ways stop with a message instead of adding up unrelated numbers. */
typedef struct {
    uint64_t kind;
    uint64_t data_digest, hyperparameters_digest, gpu_collectives; /* filled in by the roll call */
    uint64_t line;        /* likewise: the digest of its site, or of none */
    uint64_t count, type; /* of the sum that follows, if one does */
    uint64_t digest, weights_digest, site;
    double values[3];
} HvdCall;

typedef struct {
    HvdConfig *config;
    HvdEngine *engine;
    HvdGroup *group;
    HvdLedger *ledger;
    HvdTrack purpose; /* of the blocking sums from now on */
    int rank, size;   /* as started; hvd_policy has those among the survivors */
    bool on_one_host, failed, abandoned;
    bool has_shards;   /* the adapter gives the program sharded tensors */
    bool is_gathering; /* a rank that is lost now leaves a gap in the result */
    HvdCall *calls;
    int64_t site; /* of the roll calls from now on */
    uint64_t data_digest, hyperparameters_digest;

    HvdBatch share; /* of a full batch; its size is 0 until one is sliced */
    int64_t granule, ragged_size;

    struct {
        HvdBatch batch;              /* in use now */
        bool identified;             /* a model's input has shown that it is */
        bool forwarded, any_divided; /* since the last backward pass */
        uint64_t site;               /* of that pass, or 0 if the ranks differ on it */
        bool uniform;                /* every rank's input has been the same so far */
    } step;
} HvdReplica;

extern HvdReplica hvd_replica;

/* Whether each rank draws its own batches. Only then can one run out of them before another. */
static inline bool hvd_ranks_own_data(void)
{
    return hvd_policy.partition >= HVD_PARTITION_RESEED;
}

static inline bool hvd_step_is_divided(void)
{
    return hvd_replica.step.batch.division != HVD_WHOLE || hvd_ranks_own_data();
}

static inline bool hvd_step_is_active(void)
{
    return hvd_replica.step.batch.count || !hvd_replica.step.batch.size;
}

/* Loops over the answers of the last roll call, without those of ranks that are done or lost. */
#define HVD_EACH_CALL(call)                                                                            \
    for (const HvdCall *call = hvd_replica.calls; call < hvd_replica.calls + hvd_replica.size; call++) \
        if (call->kind != HVD_CALL_EXIT && call->kind != HVD_CALL_NONE)

/* job.c. For a cause that all ranks see, so that only rank 0 prints it. Returns -1. */
__attribute__((format(printf, 1, 2))) int hvd_replica_fail(const char *format, ...);
int hvd_replica_check(HvdStatus status);

/* sites.c. 0 is a site that is not known. */
HvdSite *hvd_site(int64_t number);

/* readings.c. After hvd_roll_gather: whether some rank has only read a value, and so is yet to come. */
bool hvd_readings_listen(void);

/* roll.c. Gathering fills hvd_replica.calls. A roll call also fails if they differ. */
int hvd_roll_gather(HvdCall call);
int hvd_roll_call(HvdCall call);
bool hvd_roll_agrees(void);
int hvd_roll_sum(HvdCallKind kind, const HvdArray *array);
int hvd_replica_allreduce(void *data, size_t count, HvdType type, HvdOp op);
/* Takes part, with nothing, in what the other ranks do, until they are done too. */
int hvd_roll_exit(uint64_t weights_digest);

/* Zeros where an array of this type lives, for a rank that has nothing to add. NULL on failure. */
void *hvd_zeros_allocate(const HvdArray *array);
void hvd_zeros_free(const HvdArray *array);

/* gpu.c */
bool hvd_gpu_is_connected(void);
uint64_t hvd_gpu_collectives(void);
/* After a roll call. */
int hvd_gpu_sum(const HvdArray *array);
int hvd_gpu_send(const HvdArray *gradient);
void hvd_gpu_note_backward_end(void);
int hvd_gpu_wait(void);
void hvd_gpu_leave(bool orderly);
void *hvd_gpu_zeros(size_t bytes);
void hvd_gpu_free(void *memory);

/* data.c */
bool hvd_feeds_have_newcomer(void);
void hvd_feeds_credit(void);
void hvd_feeds_slice_anew(void);

void hvd_feeds_advise(void);

/* names.c */
HvdTrack hvd_gradient_track(size_t index);

/* gradients.c */

int hvd_gradients_serve(const HvdCall *call);
