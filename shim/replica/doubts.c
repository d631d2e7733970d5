/* Warnings about losses that a slice changes. Each adapter finds them as far as its framework lets it see. */
#include "shim/replica/internal.h"

static const char *const texts[HVD_DOUBT_COUNT] = {
    [HVD_DOUBT_SUM] = "the loss seems to have a hand-written sum over the batch, which counts as a mean. "
                      "That is right if it is divided by len(x); if it is divided by a constant, or not at "
                      "all, set loss_reduction = sum in [optimizer]",
    [HVD_DOUBT_DIVISOR] = "a summed loss seems to be divided by the size of one slice; if so, set "
                          "loss_reduction = mean in [optimizer]",
    [HVD_DOUBT_FACTOR] = "a term of the loss is scaled by what seems to be len(x), which counts one slice, "
                         "so it has another weight than in one process; use the whole batch's size there",
    [HVD_DOUBT_COUPLING] = "the loss has a ratio, a norm or another function of a hand-written sum or mean "
                           "over the batch, so each slice has its own, and the model will differ from that "
                           "of one process",
};

void hvd_doubt_loss(int64_t doubt)
{
    static bool warned[HVD_DOUBT_COUNT];
    if (!warned[doubt])
        hvd_replica_warn(texts[doubt]);
    warned[doubt] = true;
}
