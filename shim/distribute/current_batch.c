/* Which batch the current step runs on, and so whether the step is divided. */
#include "shim/distribute/internal.h"

static HvdCurrent current = {.uniform = true};
const HvdCurrent *const hvd_current = &current;

void hvd_current_set_batch(HvdBatch batch)
{
    current.batch = batch;
    current.identified = false;
}

void hvd_current_use_shards(void)
{
    current.has_shards = true;
}

void hvd_current_end_pass(void)
{
    current.identified = current.forwarded = current.any_divided = false;
}

int hvd_step_is_unsure(void)
{
    if (current.identified)
        return false;
    if (hvd_ranks_own_data())
        return current.uniform && hvd_training.passes < HVD_ADVICE_AFTER;
    return hvd_loaders->share.size != 0;
}

int hvd_step_looks_sliced(const HvdInput *input)
{
    const HvdBatch *share = &hvd_loaders->share;
    return !hvd_ranks_own_data() && !current.uniform && current.batch.division != HVD_WHOLE &&
           input->rows == share->count && input->rows != share->size &&
           input->rows != hvd_loaders->ragged_size;
}

void hvd_step_doubt(void)
{
    current.identified &= hvd_ranks_own_data();
}

/* Finds out whether a model's input is a slice or a whole batch, when the adapter cannot tell because the
 * program has transformed the batch or read ahead. A whole batch is the same on every rank. */
static int identify(const HvdInput *input)
{
    const HvdBatch *share = &hvd_loaders->share;
    HvdSyncRecord mine = {.kind = HVD_SYNC_INPUT, .digest = input->digest};
    mine.input.fits = input->rows == share->count || input->columns == share->count;
    mine.input.rows = (double)input->rows;
    if (hvd_sync_check(mine) < 0)
        return -1;
    bool same = hvd_sync_agrees(), fits = true, same_rows = true;
    current.uniform &= same;
    if (hvd_ranks_own_data())
        return 0;
    HVD_EACH_CALL (call) {
        fits &= call->input.fits != 0;
        same_rows &= call->input.rows == mine.input.rows;
    }
    /* The digest alone cannot decide: constants such as positions are the same on all ranks even for a slice,
     * and random inputs differ although they are whole. */
    bool whole_size = same_rows && (input->rows == share->size || input->rows == hvd_loaders->ragged_size);
    const HvdBatch *latest = &current.batch;
    bool left_behind = latest->division == HVD_WHOLE && input->rows != latest->size;
    if (same && (whole_size || (!fits && input->is_float)))
        current.batch = (HvdBatch){HVD_WHOLE, input->rows, 0, input->rows};
    else if (!same && (fits || !whole_size || left_behind))
        current.batch = *share;
    return 0;
}

int hvd_step_forward(const HvdBatch *batch, const HvdInput *input)
{
    if (!input->training && (hvd_ranks_own_data() || hvd_policy.partition == HVD_PARTITION_ALTERNATE))
        return batch && batch->division != HVD_WHOLE;
    if (!input->training)
        return batch ? batch->division != HVD_WHOLE
                     : hvd_step_is_divided() &&
                           (hvd_is_slice_size(input->rows) || hvd_is_slice_size(input->columns));
    if (batch)
        current.batch = *batch;
    if ((!batch || hvd_ranks_own_data()) && hvd_step_is_unsure() && identify(input) < 0)
        return -1;
    current.identified = current.forwarded = true;
    current.any_divided |= hvd_step_is_divided();
    return hvd_step_is_divided();
}
