/* Decides whether a pass may sum its gradients in the memory of the earlier ones. All ranks but rank 0 then
 * overwrite those, so every rank must do it for the same parameters. */
#include "shim/distribute/internal.h"

#include <stdlib.h>

static int by_address(const void *a, const void *b)
{
    uintptr_t left = (uintptr_t)((const HvdArray *)a)->data, right = (uintptr_t)((const HvdArray *)b)->data;
    return (left > right) - (left < right);
}

/* A program may have given two parameters the same memory for their gradients. */
static bool overlap(HvdArray *arrays, size_t count)
{
    qsort(arrays, count, sizeof *arrays, by_address);
    for (size_t i = 1; i < count; i++)
        if ((uintptr_t)arrays[i].data - (uintptr_t)arrays[i - 1].data < hvd_array_bytes(&arrays[i - 1]))
            return true;
    return false;
}

int hvd_gradients_may_fold(HvdArray *earlier, int64_t tensors)
{
    uint64_t digest = 0;
    /* In 16 bits, rank 0's part would be rounded against the running total on its own, and could vanish. */
    bool has_halves = hvd_connection->config->engine_compression != HVD_COMPRESSION_NONE;
    for (int64_t i = 0; i < tensors; i++) {
        digest = hvd_mix(digest, earlier[i].count != 0);
        has_halves |= earlier[i].count && hvd_type_is_half(hvd_array_type(&earlier[i]));
    }
    if (has_halves || overlap(earlier, (size_t)tensors))
        return 0;
    /* The reducer's offers have no digest. A rank that has ended adds zeros either way. */
    if (hvd_sync_gather((HvdSyncRecord){.kind = HVD_SYNC_OFFER, .digest = digest | 1}) < 0)
        return -1;
    bool same = true;
    HVD_EACH_CALL (call)
        same &= call->kind == HVD_SYNC_OFFER && call->digest == (digest | 1);
    return same;
}
