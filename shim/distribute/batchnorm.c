/* Batch norm's statistics over all ranks. */
#include "shim/distribute/internal.h"

#include <stdlib.h>

static double get(const HvdArray *array, size_t index)
{
    return array->type == HVD_F64 ? ((double *)array->data)[index] : ((float *)array->data)[index];
}

static void put(const HvdArray *array, size_t index, double value)
{
    if (array->type == HVD_F64)
        ((double *)array->data)[index] = value;
    else
        ((float *)array->data)[index] = (float)value;
}

double hvd_norm_moments(const HvdArray *mean, const HvdArray *variance, int64_t count)
{
    size_t channels = (size_t)mean->count;
    double *sums = hvd_allocate(channels + 1, sizeof *sums), own = hvd_step_is_active() ? (double)count : 0;
    if (!sums)
        return hvd_distribute_check(HVD_FAILED);
    HvdArray message = {sums, mean->count + 1, HVD_F64};
    for (size_t i = 0; own && i < channels; i++)
        sums[i] = own * get(mean, i);
    sums[channels] = own;
    int result = hvd_sync_sum(HVD_SYNC_NORM, &message);
    /* Squares are taken around the common mean, in a second round, so that a large mean costs no digits. */
    double total = sums[channels];
    for (size_t i = 0; i < channels; i++) {
        double common = total ? sums[i] / total : get(mean, i), offset = get(mean, i) - common;
        put(mean, i, common);
        sums[i] = own ? own * (get(variance, i) + offset * offset) : 0;
    }
    sums[channels] = own; /* the count is summed again, as a rank may be lost in between */
    if (result == 0)
        result = hvd_sync_sum(HVD_SYNC_NORM, &message);
    for (size_t i = 0; sums[channels] && i < channels; i++)
        put(variance, i, sums[i] / sums[channels]);
    free(sums);
    return result < 0 ? -1 : total;
}

int hvd_norm_sum(const HvdArray *sums)
{
    return hvd_sync_sum(HVD_SYNC_NORM, sums) < 0 ? -1 : hvd_step_is_active();
}

int64_t hvd_norm_gather(const HvdArray *table, int64_t count, int64_t *counts)
{
    /* Summed as bytes, the rows are safe from compression. The counts travel in the consistency check. */
    HvdArray bytes = {table->data, (int64_t)hvd_array_bytes(table), HVD_U8 | (table->type & HVD_ON_GPU)};
    HvdSyncRecord mine = {.kind = HVD_SYNC_NORM,
                          .count = (uint64_t)bytes.count,
                          .type = (uint64_t)bytes.type,
                          .digest = hvd_step_is_active() ? (uint64_t)count : 0};
    if (hvd_sync_check(mine) < 0)
        return -1;
    int64_t total = 0;
    for (const HvdSyncRecord *call = hvd_sync->calls; call < hvd_sync->calls + hvd_connection->size; call++) {
        if (call->kind == HVD_SYNC_NONE) /* a lost rank has no row */
            continue;
        *counts = call->kind == HVD_SYNC_NORM ? (int64_t)call->digest : 0;
        total += *counts++;
    }
    return hvd_sum_after_check(&bytes) < 0 ? -1 : total;
}
