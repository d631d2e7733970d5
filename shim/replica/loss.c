/* The framework's own loss functions give the whole batch's value, and this rank's part of its gradient. */
#include "shim/replica/internal.h"

#include <sys/param.h>

enum { REMEMBERED_SITES = 1024 };

/* A place in the program that sums a loss. */
typedef struct {
    uint64_t site;
    double when_whole; /* its rows on a full batch */
} Place;

static Place *place_of(uint64_t site)
{
    static Place places[REMEMBERED_SITES];
    size_t at = site % REMEMBERED_SITES;
    for (int tries = 0; tries < REMEMBERED_SITES && places[at].site && places[at].site != site; tries++)
        at = (at + 1) % REMEMBERED_SITES;
    if (places[at].site != site)
        places[at] = (Place){.site = site};
    return &places[at];
}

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
    bool as_written = hvd_replica.config->optimizer_loss_reduction != HVD_REDUCTION_MEAN;
    loss->factor = loss->root = 1;
    loss->is_total = loss->is_sum && slicing && as_written;
    Place *place = loss->is_sum ? place_of(loss->site) : &(Place){0};
    if (!is_divided(loss)) {
        place->when_whole = MAX(place->when_whole, (double)loss->rows);
        return 0;
    }
    HvdCall mine = {.kind = HVD_CALL_LOSS,
                    .digest = hvd_digest(loss->digest, &loss->value, sizeof loss->value)};
    mine.values[0] = loss->value;
    mine.values[1] = !slicing ? hvd_step_is_active() : loss->is_sum ? hvd_policy.share : loss->terms;
    double whole_rows = place->when_whole ? place->when_whole : (double)hvd_replica.share.size;
    mine.values[2] = hvd_replica.step.any_whole_size && (double)loss->rows == whole_rows;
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
    /* With equal inputs, or a model that ran on a whole batch and as many rows as that gives, every rank has
     * computed all of it, or one like it.
     */
    loss->is_total &= !same && !whole_size;
    if (loss->is_total || !same)
        loss->value = loss->is_total ? sum : weighted / weights;
    if (slicing) {
        double part = loss->is_total ? 1 : weights ? mine.values[1] / weights : 0;
        loss->root = hvd_policy.sums_losses ? 1 : hvd_policy.share;
        loss->factor = part / loss->root;
    }
    return 1;
}
