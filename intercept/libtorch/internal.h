/* The adapter for programs that are compiled against libtorch. It reports to shim/replica/ what it can see
 * from libtorch's exported functions. A model's forward pass and the data loader are templates inside the
 * program, so it sees only the operators and the sampler that those call. */
#pragma once

#include "intercept/libtorch/api.h"
#include "shim/base/digest.h"

typedef struct {
    bool shards;  /* the program sees whole batches, as sharded.h explains */
    bool divided; /* it has plain ones, and the step runs on this rank's own samples */
    bool in_backward, has_sampler, has_optimizer, has_stepped, has_divided;
    uint64_t batches; /* for training; without a sampler, optimizer steps stand in for them */
    bool last_batch;  /* no call will tell that its epoch has ended */
    bool has_fed;     /* a backward pass has followed it */
    uint64_t phase;   /* which optimizer stepped last, and how many backward passes ago */
} HvdTrainer;

enum { HVD_PHASES = 4 }; /* for each optimizer */

extern HvdTrainer hvd_trainer;

/* ---- attach.c */

/* Whether this thread is the rank's, and in a call of the program's rather than one that such a call makes.
 */
bool hvd_torch_follows(void);

/* The same for a call that trains. In any other thread or process of a compiled rank, it stops the job. */
bool hvd_torch_must_follow(void);

bool hvd_torch_is_main_thread(void);

/* Whether this process is a compiled rank. */
bool hvd_torch_attached(void);

/* For the rest of the scope, the hooks pass calls on. */
#define UNSEEN HVD_FINALLY(hvd_torch_hide_again) bool was_hidden = hvd_torch_hide(true)
#define SEEN HVD_FINALLY(hvd_torch_hide_again) bool was_unseen = hvd_torch_hide(false)
bool hvd_torch_hide(bool hidden);
void hvd_torch_hide_again(const bool *hidden);

/* Has the rank part from the others before what was started so far is shut down. */
void hvd_torch_leave_first(void);

_Noreturn void hvd_torch_refuse(const char *why);

/* Takes a result from the replica, and ends the process if the job has failed. */
int64_t hvd_ok(int64_t result);

/* Returns the array, with room for one more item. */
void *hvd_torch_grow(void *array, size_t count, size_t item_bytes);

/* ---- parameters.c */

typedef enum { HVD_LEAF, HVD_BUFFER, HVD_PARAMETER } HvdRole;

typedef struct {
    Tensor tensor;
    HvdRole role;
    uint64_t born; /* in which batch */
    bool equalised, trained, drifts;
} HvdKnown;

typedef struct {
    HvdKnown *items;
    size_t count;
} HvdKnownList;

extern HvdKnownList hvd_known;

#define EACH_KNOWN(known) \
    for (HvdKnown *known = hvd_known.items; known != hvd_known.items + hvd_known.count; known++)

void hvd_known_add(Tensor tensor, HvdRole role);

/* Whether its gradient is the model's, and so to be summed, rather than an input's. */
bool hvd_known_is_shared(const HvdKnown *known);
HvdKnown *hvd_known_find(Tensor tensor);

/* Gives all ranks rank 0's values of what is new. If `final`, it is not new any more. */
void hvd_known_equalise(bool final);

/* Before a backward pass. Returns a digest of what is to be summed. */
uint64_t hvd_known_prepare(void);
uint64_t hvd_weights_digest(void);
void hvd_buffers_average(double share, bool look_for_more);

/* ---- exchange.c */

void hvd_exchange_begin(const HvdPass *pass, bool in_backward);
/* Returns whether any rank had a gradient. */
bool hvd_exchange_finish(void);
void hvd_exchange_give_back(void);
void hvd_exchange_flush(void);

/* Returns the sum of one gradient over the ranks, or NULL if none has it. */
Tensor hvd_exchange_one(const HvdPass *pass, Tensor gradient, Tensor parameter);

/* ---- verify.c */

/* After a backward pass, for `hvdshim verify`. grad() gives its inputs and results, and backward() NULL. */
void hvd_torch_record(const HvdVector *inputs, const HvdVector *found);

/* ---- loader.c */

/* torch::data::FullDataLoaderOptions */
typedef struct {
    size_t batch_size, workers, max_jobs;
    int64_t timeout[2];
    uint8_t in_order, drop_last;
} HvdLoaderOptions;

/* Gives NULL for a sampler that is in no loader. Returns false if that cannot be told. */
bool hvd_loader_find(void *sampler, HvdLoaderOptions **options);

/* ---- samplers.c, inputs.c */

typedef struct {
    int64_t feed;
    HvdBatch batch; /* its size is 0 after the last */
    uint64_t digest;
    bool training, is_last;
} HvdDelivery;

void hvd_samplers_check_used(void);
bool hvd_is_training(void);
bool hvd_modules_rest(void); /* the program has called eval() */
void hvd_modules_wake(void);
void hvd_batch_begin(const HvdDelivery *delivery);
void hvd_batches_end(int64_t feed);

/* An operator has got this input, or backward this root. Both set hvd_trainer.divided. */
void hvd_input_report(Tensor input, Tensor target);
void hvd_input_report_root(Tensor root);

/* ---- random.c */

void hvd_random_start(void);
void hvd_random_use_own(bool own);
void hvd_random_divide_helpers(void);
void hvd_random_note_backward(void);

/* ---- norm.c, optimizers.c */

/* Over the rows of all ranks. The tensors are the first arguments of native_batch_norm and of its backward,
 * with NULL for one that is not given, and the results are their tuples. */
void hvd_norm_sharded(Tensor results[3], const Tensor tensors[5], double momentum, double eps);
void hvd_norm_sharded_backward(Tensor results[3], const Tensor tensors[7], int64_t length, bool for_input);

bool hvd_norm_is_reached(Tensor probe);
void hvd_optimizers_note_batch(void);
