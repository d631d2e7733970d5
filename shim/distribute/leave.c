/* How a rank leaves the job. Until the others have ended too, it contributes zeros to their sums. */
#include "shim/distribute/elastic/interrupt.h"
#include "shim/distribute/internal.h"

static int serve(HvdSyncRecord call)
{
    if (call.kind == HVD_SYNC_GRADIENTS)
        return hvd_gradients_serve(&call);
    HvdArray zeros = {NULL, (int64_t)call.count, (int64_t)call.type};
    if (!call.count)
        return 0;
    if (!(zeros.data = hvd_zeros_allocate(&zeros)))
        return hvd_distribute_check(HVD_FAILED);
    int result = hvd_sum_after_check(&zeros);
    hvd_zeros_free(&zeros);
    return result;
}

static int serve_until_all_end(uint64_t weights_digest)
{
    HvdSyncRecord mine = {.kind = HVD_SYNC_EXIT,
                          .digest = (uint64_t)hvd_whole_is_requested(),
                          .weights_digest = weights_digest,
                          .site = hvd_training.passes};
    hvd_site_enter(0);
    do {
        if (hvd_sync_check(mine) < 0)
            return -1;
        if (hvd_sync->calls->kind == HVD_SYNC_EXIT)
            return 0;
    } while (serve(*hvd_sync->calls) == 0);
    return -1;
}

int hvd_distribute_leave(uint64_t weights_digest)
{
    bool is_well = hvd_distribute_is_well();
    bool agreed = is_well && (!hvd_connection->group || serve_until_all_end(weights_digest) == 0);
    hvd_gpu_leave(agreed);
    if (!agreed)
        return !is_well || hvd_has_left_early() || hvd_interrupted() ? 0 : -1;
    hvd_advise();
    return 0;
}

bool hvd_distribute_went_well(void)
{
    return hvd_connection->group && hvd_distribute_is_well() && !hvd_interrupted();
}
