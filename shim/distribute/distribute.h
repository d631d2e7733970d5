/* What `distribute` means, for any framework. An adapter reports events from one thread, and does with its
 * tensors what the answers say.
 *
 * Everything rests on one rule: a rank's gradient is its part of the whole batch's, so that the plain sum
 * over the ranks is what one process computes. A mean over a slice is weighted by the rank's share before
 * backward begins. That weight is right for a term that every rank computes whole, too, because the shares
 * add up to 1.
 *
 * A function that returns a number gives a negative one once the job has failed or is to pause. The adapter
 * must then write out what is buffered, call hvd_pause_hold, and end the process. Structures hold only 8-byte
 * fields, so that any language can mirror them. */
#pragma once

#include "shim/observe/report.h"
#include "shim/replica/seat.h"

enum { HVD_SPARSE = HVD_TYPE_COUNT, HVD_ON_GPU = 64 };

typedef struct {
    void *data;
    int64_t count, type; /* an HvdType; for a gradient also HVD_SPARSE */
} HvdArray;

/* A gradient or a plain sum may have HVD_ON_GPU added to its type. */
static inline HvdType hvd_array_type(const HvdArray *array)
{
    return (HvdType)(array->type & ~HVD_ON_GPU);
}

static inline size_t hvd_array_bytes(const HvdArray *array)
{
    return (size_t)array->count * hvd_type_size(hvd_array_type(array));
}

/* ---- The job (job.c) */

typedef struct {
    int64_t rank, size; /* after a loss, they change when the pass ends */
    /* Final once joined. */
    int64_t partition, slice_by, batch_dim; /* -1 for a dimension that is not given */
    int64_t sync_norm, adasum, sums_losses;
    int64_t sums_ranks, defers_sums; /* op is sum; backward_passes_per_step is above 1 */
    int64_t large_bytes;             /* gradients from this size on are summed where they lie */
    int64_t early_bytes;             /* and from this size on they are worth offering during backward */
    double share;                    /* this rank's part of a sliced batch */
} HvdPolicy;

extern HvdPolicy hvd_policy;
extern HvdTraining hvd_training;

/* Makes this process the rank. It meets the others, and takes rank 0's settings, when it first has to. */
void hvd_replica_start(HvdConfig *config, HvdEngine **engine, int *hosts);
int hvd_replica_join(void);

/* At a regular exit. It may serve other ranks that still have data. */
int hvd_replica_leave(uint64_t weights_digest);

/* After that: whether the ranks have worked together, and have ended without a failure or a signal. */
bool hvd_replica_went_well(void);

/* After the engine has ended. */
void hvd_replica_end(void);

/* Fails the job for a reason that the adapter has found. Without one, it fails when it next needs a peer. */
int hvd_replica_refuse(const char *why);

/* Printed by rank 0 alone. */
void hvd_replica_warn(const char *text);

/* The same at level debug. */
void hvd_replica_note(const char *text);

/* The next seed of this rank's own stream. `shared` stands for the state of the common one. */
uint64_t hvd_replica_seed(uint64_t shared);

/* gpu.c. The stream that writes the arrays on a GPU that are given from now on, and that reads their sums. */
int hvd_replica_use_gpu(int64_t index, void *stream);

/* ---- What cannot be followed (refusals.c) */

/* `deed` follows "the program", as in "uses Horovod". */
int hvd_refuse_distributed(const char *deed);

/* For gradients of a slice that are differentiated again. */
int hvd_refuse_second_order(void);

/* Before an optimizer's step. */
int hvd_check_step(int64_t in_backward, int64_t has_unseen_gradients);

/* For a tensor outside any model that is first optimized in a divided step. */
int hvd_check_trained(int64_t rows);

/* ---- Values outside the gradients (roll.c). All ranks make the same calls. */

/* 1 if the digest is the same on all ranks. */
int hvd_replica_agree(uint64_t digest);
int hvd_replica_broadcast(void *data, int64_t bytes);
int hvd_replica_sum(const HvdArray *array);
/* Of f64 in host memory. If no rank has weight, the values stay. */
int hvd_replica_mean(const HvdArray *array, double weight);

/* For a gather: the sum of all ranks' counts, and in *before that of the lower ranks'. Each then fills in its
 * own part of a zeroed buffer, and sums it as bytes. */
int64_t hvd_replica_span(int64_t count, int64_t *before);

/* ---- Lockstep (sites.c, readings.c) */

/* Numbers a line of the program, such as "train.py:12", from 1. */
int64_t hvd_site_open(const char *line);

/* The line that the ranks must all be at in their next exchanges. */
void hvd_site_enter(int64_t number);

/* A rank may call these two where others do not. The first replaces a time by rank 0's. The second returns 1
 * if all ranks read a tensor here and their digests differ; the adapter must then broadcast it. */
int hvd_readings_clock(int64_t *value, int64_t site);
int hvd_readings_differ(uint64_t digest, int64_t bytes, int64_t site);

/* ---- Sharded tensors (shards.c)
 *
 * The program sees the whole batch, and each rank holds some of its rows. Any other tensor is replicated: all
 * ranks hold its value, and their gradients for it add up to the true one. */

/* How many ranks share a new tensor. It takes a lost one into account, also in hvd_policy. */
int64_t hvd_shards_ranks(void);

/* After a signal the ranks are at different points, and each must evaluate alone. */
int hvd_shards_are_interrupted(void);

/* Where a rank's share of so many rows begins. The first ranks get one more than the last. */
int64_t hvd_shards_first_row(int64_t rows, int64_t rank);

int hvd_shards_allreduce(const HvdArray *array, int64_t site);

/* Both work in place. `all` has a block for each of `ranks`, of `counts` elements, and this one's is number
 * `rank`. For an allgather on a GPU, the other blocks must hold zeros. */
int hvd_shards_allgather(const HvdArray *all, const int64_t *counts, int64_t ranks, int64_t rank,
                         int64_t site);
int hvd_shards_reduce_scatter(const HvdArray *all, const int64_t *counts, int64_t ranks, int64_t rank,
                              int64_t site);

/* This rank's part of a replicated tensor's gradient. The parts add up to 1. */
double hvd_shards_seed(void);

/* This rank has `count` of a batch's samples. `digest`, unless it is 0, must be the same on all ranks. */
void hvd_shards_note_batch(int64_t size, int64_t count, uint64_t digest);
void hvd_shards_expect(uint64_t digest); /* likewise */
void hvd_shards_note_work(int64_t all, int64_t divided);

/* ---- Batches (data.c). A feed is one loader, read from one place in the program. */

typedef enum { HVD_WHOLE, HVD_SLICED, HVD_ALTERNATED } HvdDivision;

typedef struct {
    int64_t division;
    int64_t size, first,
        count; /* this rank has `count` of `size` samples; 0 for a repeat that does not count */
} HvdBatch;

int64_t hvd_feed_open(void);

/* Decides how a batch of batch->size samples is divided. Slices are multiples of `granule` if they can be. */
int hvd_feed_plan(int64_t feed, int64_t training, int64_t granule, HvdBatch *batch);

/* The program has the batch. `digest` stands for all its samples. Returns whether the step is now divided. */
int hvd_feed_deliver(int64_t feed, int64_t training, const HvdBatch *batch, uint64_t digest);

/* Where ranks have data of their own: whether any still has a batch. One that has not repeats its last. */
int hvd_feed_continues(int64_t feed, int64_t training, int64_t has_batch);

void hvd_feed_pause(int64_t feed, int64_t exhausted);

/* Whether some rank's slice has this many samples. */
int hvd_is_slice_size(int64_t size);

/* Why a batch that was to be sliced could not be, and what to set. */
void hvd_feed_obstacle(const char *why);

/* ---- Steps (step.c) */

typedef struct {
    int64_t training;
    int64_t rows, columns, is_float; /* of the model's first input; 0 for a dimension that it lacks */
    uint64_t digest;
} HvdInput;

/* A model is called on a batch that the adapter has recognised, or else on `input`. Returns whether it runs
 * on this rank's own data. The digest is needed only if hvd_step_is_unsure. */
int hvd_step_forward(const HvdBatch *batch, const HvdInput *input);
int hvd_step_is_unsure(void);
/* Whether the input's size settles it. Its digest may then be any number that differs between the ranks. */
int hvd_step_looks_sliced(const HvdInput *input);

/* The next input may be of another batch than the last one was. */
void hvd_step_doubt(void);

enum { HVD_DUE_SURVEY = 1, HVD_DUE_WEIGHTS = 2 };

/* What the next backward pass needs first: a look through its graph, a digest of the weights. */
int hvd_step_due(void);

typedef enum { HVD_PASS_REDUCES, HVD_PASS_OPENS, HVD_PASS_ADDS, HVD_PASS_CLOSES, HVD_PASS_LOCAL } HvdPassRole;

typedef struct {
    uint64_t site, model_digest, weights_digest;
    uint64_t sample_digest; /* of what a loader's first batch held, or 0 */
    int64_t from_scalar;
    double loss;

    /* The answer. A pass that reduces sets earlier gradients aside, and adds the sum to them. One that opens
     * a run of passes multiplies them by `carry`; they then accumulate on the rank until one closes it. */
    int64_t role, divided;
    double root, before_sum, after_sum, carry; /* factors for the loss, and for the gradients */
    double share;                              /* the weight of this rank's means */
} HvdPass;

int hvd_step_backward(HvdPass *pass);

/* The same with sharded tensors. The adapter sets `divided`. `root` is then the factor for the true gradient
 * that the pass begins with, and the adapter applies hvd_shards_seed itself. A pass that does not
 * accumulate its gradients gets no role. */
int hvd_step_backward_sharded(HvdPass *pass, int64_t accumulates);

/* Ends the pass, and replaces pass->loss by the whole batch's. */
int hvd_step_backward_end(HvdPass *pass);

/* The factors for gradients that are returned rather than accumulated. */
int hvd_step_derive(HvdPass *pass);

/* Returns 1, and the factors, if a run of passes is open. Its gradients must be reduced now. */
int hvd_step_flush(HvdPass *pass);

/* An optimizer is about to take its step number `step`, from 0. Gives the factor for its learning rate. */
double hvd_step_optimizer(uint64_t hyperparameters_digest, int64_t step);

/* ---- Losses and batch norm (loss.c, norm.c) */

typedef struct {
    int64_t has_gradient;
    uint64_t digest;     /* of its inputs */
    double value, terms; /* `terms` is what a mean divides by, and 1 for a sum */

    /* The answer, with `value` replaced. */
    double factor, root; /* for the gradient: now, and when backward begins */
} HvdLoss;

/* Returns 0 if the loss is to stay as it is. */
int hvd_loss_combine(HvdLoss *loss);

/* The same for a mean that stays on a GPU. It sets only `root`, and `terms` to the weight of this rank's
 * value, or to -1 if its own terms are that. The adapter takes the weighted mean. Its factor is then the
 * rank's part of all weights, over `root`, and otherwise 1. */
int hvd_loss_weigh(HvdLoss *loss);

/* Replace each rank's mean and biased variance of `count` values by those of all, and return how many that
 * is. */
double hvd_norm_moments(const HvdArray *mean, const HvdArray *variance, int64_t count);

/* For an adapter that does that on a GPU. Returns the same, and replaces `count` by the weight of this
 * rank's. */
int64_t hvd_norm_weigh(int64_t *count);

/* ---- Gradients (gradients.c, names.c, gpu.c, adasum.c). Tensors are numbered alike on all ranks. */

int hvd_gradients_begin(int64_t tensors, int64_t in_backward);

/* `names` follow each other, each with its zero. An empty one is not known. */
void hvd_gradients_name(int64_t first, const char *names, int64_t count);

/* Gradients on a GPU are given unscaled: packing multiplies them by a pass's factors on the way. */
void hvd_gradients_scale(double before_sum, double after_sum);

/* A gradient is final, and nothing else refers to its memory. Its sum may begin at once. */
int hvd_gradients_offer(int64_t index, void *data, int64_t count, int64_t type);

/* `table` has every gradient that was not offered, and zeros for none. It then has the count and type of each
 * that some rank has. Returns how many of them need memory from the adapter; a sparse one is left to it
 * altogether. `more` asks for another round, for what has arrived after its gradient was offered. */
int64_t hvd_gradients_agree(HvdArray *table, int64_t more);

/* Returns when all sums are in place, or on their way on a GPU: 1 if some rank has asked for another round.
 */
int hvd_gradients_finish(const HvdArray *table);

/* Replaces this rank's weight change, in f32 or f64, by the Adasum of all. */
int hvd_adasum(const HvdArray *change);
