/* With plain batches, the framework's own loss functions give the mean over the ranks. */
#include "shim/replica/internal.h"

static bool is_divided(const HvdLoss *loss)
{
    return hvd_step_is_divided() || (loss->has_gradient && hvd_replica.step.any_divided);
}

int hvd_loss_weigh(HvdLoss *loss)
{
    bool slicing = hvd_policy.partition == HVD_PARTITION_SLICE;
    loss->terms = slicing ? -1 : hvd_step_is_active();
    loss->root = slicing && !hvd_policy.sums_losses ? hvd_policy.share : 1;
    return is_divided(loss);
}

int hvd_loss_combine(HvdLoss *loss)
{
    bool slicing = hvd_policy.partition == HVD_PARTITION_SLICE;
    loss->factor = loss->root = 1;
    if (!is_divided(loss))
        return 0;
    HvdCall mine = {.kind = HVD_CALL_LOSS,
                    .digest = hvd_digest(loss->digest, &loss->value, sizeof loss->value)};
    mine.values[0] = loss->value;
    mine.values[1] = slicing ? loss->terms : hvd_step_is_active();
    if (hvd_roll_call(mine) < 0)
        return -1;

    double weights = 0, weighted = 0;
    HVD_EACH_CALL (call) {
        weights += call->values[1];
        weighted += call->values[1] ? call->values[1] * call->values[0] : 0;
    }
    if (!hvd_roll_agrees())
        loss->value = weighted / weights;
    if (slicing) {
        loss->root = hvd_policy.sums_losses ? 1 : hvd_policy.share;
        loss->factor = (weights ? mine.values[1] / weights : 0) / loss->root;
    }
    return 1;
}
