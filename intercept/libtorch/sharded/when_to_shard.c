/* Decides when whole tensors are divided. To keep that exact, rank 0 stands for the single process: the ranks
 * take rank 0's copy of a tensor before they cut it. */
#include "intercept/libtorch/sharded/sharded.h"

static HvdLockstep state;
const HvdLockstep *const hvd_lockstep = &state;
static bool has_training_batch, has_begun_pass;

void hvd_lockstep_note_batch(int64_t size, bool is_training)
{
    state.batch_size = size;
    has_training_batch = is_training;
}

/* Evaluation stays whole, because a program may begin it by its own clock. A frozen model that runs
 * without gradients inside a training loop is divided. */
bool hvd_lockstep_may_divide(void)
{
    bool trains = hvd_trainer.in_backward || hvd_is_training() || (has_training_batch && !hvd_modules_rest());
    if (!trains || hvd_shards_are_interrupted() || !hvd_torch_may_divide())
        return false;
    if (!has_begun_pass) {
        UNSEEN;
        has_begun_pass = true;
        hvd_ok(hvd_distribute_join());
        if (!hvd_policy_shards())
            hvd_torch_refuse("the ranks' settings differ in partition in [data], or in op in [optimizer]; "
                             "give all the same");
        hvd_shards_ranks();
        hvd_faults_catch();
        hvd_known_make_equal(true);
    }
    return hvd_policy.size > 1;
}

/* Comparing a tensor on a GPU stalls the GPU. So a batch is compared on its way there, and a tensor that is
 * already there only now and then, until something has differed. */
Tensor hvd_lockstep_make_equal(Tensor tensor)
{
    bool compares = !hvd_tensor_is_on_gpu(tensor) || state.have_differed || hvd_step_due() & HVD_DUE_WEIGHTS;
    if (!compares || hvd_ok(hvd_distribute_agree(hvd_tensor_digest(0, tensor))))
        return hvd_tensor_share(tensor);
    state.have_differed = true;
    Tensor agreed = hvd_tensor_is_dense(tensor) ? hvd_tensor_share(tensor) : hvd_tensor_copy(tensor);
    hvd_tensor_broadcast(agreed);
    return agreed;
}

void hvd_lockstep_make_equal_for_gpu(HvdValue *arguments)
{
    Tensor given = hvd_value_tensor(arguments);
    const HvdValue *device = &arguments[3];
    if (device->tag == HVD_TAG_NONE || !(int8_t)device->integer || !hvd_tensor_is_plain(given) ||
        hvd_tensor_is_on_gpu(given) || !has_training_batch || !hvd_lockstep_may_divide())
        return;
    UNSEEN;
    OWNED Tensor own = given;
    arguments->tensor = hvd_lockstep_make_equal(own);
}

void hvd_lockstep_note_divided(int64_t work, int64_t rows)
{
    hvd_shards_note_work(work, work);
    if (!state.is_divided)
        hvd_shards_note_batch(rows, hvd_sharded_own_length(rows, rows), 0);
    state.is_divided = true;
}

void hvd_lockstep_end_pass(void)
{
    has_begun_pass = state.is_divided = false;
    hvd_shards_note_batch(state.batch_size, state.batch_size, 0);
}
