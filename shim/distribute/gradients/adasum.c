/* Adasum of one tensor. Every rank gathers all ranks' changes, piece by piece, so it moves N times the
 * bytes. */
#include "shim/collective/adasum.h"
#include "shim/distribute/internal.h"

#include <stdlib.h>
#include <sys/param.h>

enum { PIECE_BYTES = 128 * 1024 };

static double dot(const void *a, const void *b, size_t count, HvdType type)
{
    double total = 0;
    for (size_t i = 0; type == HVD_F64 && i < count; i++)
        total += ((const double *)a)[i] * ((const double *)b)[i];
    for (size_t i = 0; type == HVD_F32 && i < count; i++)
        total += (double)((const float *)a)[i] * ((const float *)b)[i];
    return total;
}

static void scale(const HvdArray *array, double factor)
{
    for (int64_t i = 0; array->type == HVD_F64 && i < array->count; i++)
        ((double *)array->data)[i] *= factor;
    for (int64_t i = 0; array->type == HVD_F32 && i < array->count; i++)
        ((float *)array->data)[i] *= (float)factor;
}

/* Adds this rank's row of dot products to `row`. */
static int multiply(const HvdArray *change, char *pieces, double *row)
{
    size_t ranks = (size_t)hvd_connection->size, bytes = hvd_array_bytes(change);
    for (size_t at = 0; at < bytes; at += PIECE_BYTES) {
        size_t length = MIN(PIECE_BYTES, bytes - at);
        const char *own = (const char *)change->data + at;
        memset(pieces, 0, ranks * length);
        memcpy(pieces + (size_t)hvd_connection->rank * length, own, length);
        if (hvd_distribute_sum(&(HvdArray){pieces, (int64_t)(ranks * length), HVD_U8}) < 0)
            return -1;
        for (size_t rank = 0; rank < ranks; rank++)
            row[rank] += dot(own, pieces + rank * length, hvd_type_count((HvdType)change->type, length),
                             (HvdType)change->type);
    }
    return 0;
}

int hvd_adasum(const HvdArray *change)
{
    size_t ranks = (size_t)hvd_connection->size;
    char *pieces = hvd_allocate(ranks, PIECE_BYTES);
    double *dots = hvd_allocate(ranks * (ranks + 1), sizeof *dots);
    if (!hvd_step_is_active())
        scale(change, 0);
    int result = pieces && dots ? multiply(change, pieces, dots + (size_t)hvd_connection->rank * ranks) : -1;
    if (result == 0)
        result = hvd_distribute_sum(&(HvdArray){dots, (int64_t)(ranks * ranks), HVD_F64});
    if (result == 0) {
        double *weights = dots + ranks * ranks;
        hvd_adasum_weights(dots, hvd_connection->size, weights);
        scale(change, weights[hvd_connection->rank]);
        result = hvd_distribute_sum(change);
    }
    free(pieces);
    free(dots);
    return hvd_distribute_check(result == 0 ? HVD_OK : HVD_FAILED);
}
