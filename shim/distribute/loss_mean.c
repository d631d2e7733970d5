/* With plain batches, the framework's own loss functions give the mean over the ranks. */
#include "shim/distribute/internal.h"

static bool is_divided(const HvdLoss *loss)
{
    return hvd_step_is_divided() || (loss->has_gradient && hvd_current->any_divided);
}

int hvd_loss_weigh(HvdLoss *loss)
{
    loss->terms = hvd_policy.partition == HVD_PARTITION_SLICE ? -1 : hvd_step_is_active();
    return is_divided(loss);
}

int hvd_loss_combine(HvdLoss *loss)
{
    bool slicing = hvd_policy.partition == HVD_PARTITION_SLICE;
    loss->factor = 1;
    if (!is_divided(loss))
        return 0;
    HvdSyncRecord mine = {.kind = HVD_SYNC_LOSS, .digest = hvd_digest(0, &loss->value, sizeof loss->value)};
    mine.loss.value = loss->value;
    mine.loss.weight = slicing ? loss->terms : hvd_step_is_active();
    if (hvd_sync_check(mine) < 0)
        return -1;

    double weights = 0, weighted = 0;
    HVD_EACH_CALL (call) {
        weights += call->loss.weight;
        weighted += call->loss.weight ? call->loss.weight * call->loss.value : 0;
    }
    if (!hvd_sync_agrees())
        loss->value = weighted / weights;
    /* Backward will multiply a mean by the rank's share, so the factor undoes that. */
    double share = hvd_policy.sums_losses ? 1 : hvd_policy.share;
    if (slicing)
        loss->factor = (weights ? mine.loss.weight / weights : 0) / share;
    return 1;
}
