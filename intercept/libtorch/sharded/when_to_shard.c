/* When whole tensors are divided, and what keeps that exact: rank 0 is the one process, so the ranks take its
 * copy of a tensor before they cut it. */
#include "intercept/libtorch/sharded.h"

static int64_t batch_size;
static bool has_training_batch, has_begun_pass, is_divided, have_differed;

void hvd_lockstep_note_batch(int64_t size, bool is_training)
{
    batch_size = size;
    has_training_batch = is_training;
}

int64_t hvd_lockstep_batch_size(void)
{
    return batch_size;
}

/* Evaluation stays whole, because a program may begin it by its own clock. A frozen model that runs
 * without gradients inside a training loop is divided. */
bool hvd_lockstep_may_divide(void)
{
    bool trains = hvd_trainer.in_backward || hvd_is_training() || (has_training_batch && !hvd_modules_rest());
    if (!trains || hvd_shards_are_interrupted())
        return false;
    if (!has_begun_pass) {
        UNSEEN;
        has_begun_pass = true;
        hvd_ok(hvd_replica_join());
        if (hvd_policy.partition != HVD_PARTITION_SLICE || hvd_policy.adasum)
            hvd_torch_refuse("the ranks' settings differ in partition in [data], or in op in [optimizer]; "
                             "give all the same");
        hvd_shards_ranks();
        hvd_faults_catch();
        hvd_known_equalise(true);
    }
    return hvd_policy.size > 1;
}

/* A GPU would have to stop for every comparison. So a batch is compared on its way there, and what is there
 * already only now and then, until something has differed. */
Tensor hvd_lockstep_equalise(Tensor tensor)
{
    bool compares = !hvd_tensor_is_on_gpu(tensor) || have_differed || hvd_step_due() & HVD_DUE_WEIGHTS;
    if (!compares || hvd_ok(hvd_replica_agree(hvd_tensor_digest(0, tensor))))
        return hvd_tensor_share(tensor);
    have_differed = true;
    Tensor agreed = hvd_tensor_is_dense(tensor) ? hvd_tensor_share(tensor) : hvd_tensor_copy(tensor);
    hvd_tensor_broadcast(agreed);
    return agreed;
}

void hvd_lockstep_equalise_for_gpu(HvdValue *arguments)
{
    Tensor given = hvd_value_tensor(arguments);
    const HvdValue *device = &arguments[3];
    if (device->tag == HVD_TAG_NONE || !(int8_t)device->integer || !hvd_tensor_is_plain(given) ||
        hvd_tensor_is_on_gpu(given) || !has_training_batch || !hvd_lockstep_may_divide())
        return;
    UNSEEN;
    OWNED Tensor own = given;
    arguments->tensor = hvd_lockstep_equalise(own);
}

bool hvd_lockstep_have_differed(void)
{
    return have_differed;
}

void hvd_lockstep_note_work(int64_t amount, int64_t rows, bool divided)
{
    hvd_shards_note_work(amount, divided ? amount : 0);
    if (divided && !is_divided)
        hvd_shards_note_batch(rows, hvd_sharded_own_length(rows, rows), 0);
    if (!divided)
        hvd_feed_obstacle("a batch has fewer than two samples for each rank");
    is_divided |= divided;
}

bool hvd_lockstep_is_divided(void)
{
    return is_divided;
}

void hvd_lockstep_end_pass(void)
{
    has_begun_pass = is_divided = false;
    hvd_shards_note_batch(batch_size, batch_size, 0);
}
