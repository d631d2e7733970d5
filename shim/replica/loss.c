/* The framework's own loss functions give the whole batch's value, and this rank's part of its gradient. */
#include "shim/replica/internal.h"

enum { REMEMBERED_SITES = 256 };

/* A place where the program divides a summed loss. */
typedef struct {
    uint64_t site;
    double when_whole;
    bool is_count;
} Divisor;

static Divisor divisors[REMEMBERED_SITES];

int hvd_loss_combine(HvdLoss *loss)
{
    bool slicing = hvd_policy.partition == HVD_PARTITION_SLICE;
    bool as_written = hvd_replica.config->optimizer_loss_reduction != HVD_REDUCTION_MEAN;
    loss->factor = loss->root = 1;
    loss->is_total = loss->is_sum && slicing && as_written;
    if (!hvd_step_is_divided() && !(loss->has_gradient && hvd_replica.step.any_divided))
        return 0;
    HvdCall mine = {.kind = HVD_CALL_LOSS,
                    .digest = hvd_digest(loss->digest, &loss->value, sizeof loss->value)};
    mine.values[0] = loss->value;
    mine.values[1] = !slicing ? hvd_step_is_active() : loss->is_sum ? hvd_share() : loss->terms;
    mine.values[2] = loss->rows == hvd_replica.share.size && hvd_replica.step.any_whole_size;
    if (hvd_roll_call(mine) < 0)
        return -1;

    double weights = 0, weighted = 0, sum = 0;
    bool whole_size = true, same = hvd_roll_agrees();
    HVD_EACH_CALL (call) {
        weights += call->values[1];
        weighted += call->values[1] ? call->values[1] * call->values[0] : 0;
        sum += call->values[0];
        whole_size &= call->values[2] != 0;
    }
    /* Equal inputs, or as many rows as the whole batch: every rank has computed all of it, or one like it. */
    loss->is_total &= !same && !whole_size;
    if (loss->is_total || !same)
        loss->value = loss->is_total ? sum : weighted / weights;
    if (slicing) {
        double part = loss->is_total ? 1 : weights ? mine.values[1] / weights : 0;
        loss->root = hvd_policy.sums_losses ? 1 : hvd_share();
        loss->factor = part / loss->root;
    }
    return 1;
}

void hvd_loss_counted(double amount)
{
    if (hvd_policy.partition == HVD_PARTITION_SLICE)
        hvd_replica.step.counted += amount;
}

/* `loss / len(x)` must become a division by the whole batch's size, and `loss / 64` must stay. The two look
 * the same from here, but only the first had another divisor when the batch was whole. */
int hvd_loss_divide(HvdDivisor *division)
{
    Divisor *known = &divisors[division->site % REMEMBERED_SITES];
    double own = division->other_divisor = division->divisor, sum = 0;
    if (known->site != division->site)
        *known = (Divisor){.site = division->site};
    if (!hvd_step_is_divided() && !hvd_replica.step.any_divided) {
        known->when_whole = own;
        return 0;
    }
    HvdCall mine = {.kind = HVD_CALL_DIVISOR,
                    .digest = hvd_digest(0, &own, sizeof own),
                    .values = {own, division->counts_slice != 0}};
    if (hvd_roll_call(mine) < 0)
        return -1;
    bool counts_slice = true;
    HVD_EACH_CALL (call) {
        sum += call->values[0];
        counts_slice &= call->values[1] != 0;
    }
    if (!hvd_roll_agrees() ||
        (own != known->when_whole && (counts_slice || division->is_integer || sum == known->when_whole)))
        known->is_count = true;
    if (known->is_count) {
        division->divisor = sum;
        /* What was added to a total before this division is a sum over the slice, and will be weighted as a
         * mean. */
        division->other_divisor = sum * (hvd_policy.sums_losses ? 1 : hvd_share());
    }
    return 0;
}
