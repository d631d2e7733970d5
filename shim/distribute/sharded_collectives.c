/* The collectives of sharded tensors. On a GPU, and in a job that may lose ranks, allgather and
 * reduce-scatter are done as an allreduce of the whole tensor, which NCCL serves and which can be repeated
 * after a loss. */
#include "shim/distribute/elastic/fault_tolerance.h"
#include "shim/distribute/elastic/interrupt.h"
#include "shim/distribute/internal.h"

#include <sys/param.h>

int64_t hvd_shards_first_row(int64_t rows, int64_t rank)
{
    return rank * (rows / hvd_policy.size) + MIN(rank, rows % hvd_policy.size);
}

int hvd_shards_allreduce(const HvdArray *array, int64_t site)
{
    hvd_site_enter(site);
    return hvd_sync_sum(HVD_SYNC_ALLREDUCE, array);
}

static bool goes_by_sum(const HvdArray *all)
{
    return all->type & HVD_ON_GPU || hvd_fault_tolerance_is_on();
}

static int run_as_sum(HvdSyncKind kind, const HvdArray *all, int64_t ranks)
{
    if (hvd_sync_sum(kind, all) < 0)
        return -1;
    if (ranks != hvd_connection->size - hvd_fault_tolerance_losses())
        return hvd_distribute_fail(
            "the other ranks cannot go on: %s gathers a tensor of which a lost rank had rows",
            hvd_site(hvd_site_current())->line);
    return 0;
}

static int run(HvdSyncKind kind, const HvdArray *all, const int64_t *counts, int64_t ranks, void *own)
{
    HvdType type = hvd_array_type(all);
    HvdSyncRecord mine = {.kind = kind,
                          .count = (uint64_t)all->count,
                          .type = type,
                          .digest = hvd_digest(0, counts, (size_t)ranks * sizeof *counts)};
    if (hvd_sync_check(mine) < 0)
        return -1;
    if (!hvd_sync_agrees())
        return hvd_distribute_fail("the ranks have gone different ways: they gather different tensors at %s",
                                   hvd_site(hvd_site_current())->line);
    HvdCallScope scope = hvd_connection_enter(
        (HvdCallEntry){.count = mine.count, .type = type, .op = HVD_SUM}, HVD_PHASE_ALLREDUCE);
    HvdStatus status = kind == HVD_SYNC_ALLGATHER
                           ? hvd_allgather(hvd_connection->group, own, all->data, counts, type)
                           : hvd_reduce_scatter(hvd_connection->group, all->data, own, counts, type);
    hvd_call_log_leave(&scope);
    return hvd_distribute_check(status);
}

static size_t bytes_before(const HvdArray *all, const int64_t *counts, int64_t rank)
{
    int64_t count = 0;
    while (rank)
        count += counts[--rank];
    return (size_t)count * hvd_type_size(hvd_array_type(all));
}

int hvd_shards_allgather(const HvdArray *all, const int64_t *counts, int64_t ranks, int64_t rank,
                         int64_t site)
{
    char *own = (char *)all->data + bytes_before(all, counts, rank);
    size_t bytes = hvd_array_bytes(all), end = bytes_before(all, counts, rank + 1);
    hvd_site_enter(site);
    hvd_site(site)->gathers++;
    hvd_site(site)->bytes += bytes;
    if (!goes_by_sum(all))
        return run(HVD_SYNC_ALLGATHER, all, counts, ranks, own);
    if (!(all->type & HVD_ON_GPU) && bytes) {
        memset(all->data, 0, bytes_before(all, counts, rank));
        memset((char *)all->data + end, 0, bytes - end);
    }
    HvdArray as_bytes = {all->data, (int64_t)bytes, HVD_U8 | (all->type & HVD_ON_GPU)};
    return run_as_sum(HVD_SYNC_ALLGATHER, &as_bytes, ranks);
}

int hvd_shards_reduce_scatter(const HvdArray *all, const int64_t *counts, int64_t ranks, int64_t rank,
                              int64_t site)
{
    hvd_site_enter(site);
    return goes_by_sum(all) ? run_as_sum(HVD_SYNC_REDUCE_SCATTER, all, ranks)
                            : run(HVD_SYNC_REDUCE_SCATTER, all, counts, ranks,
                                  (char *)all->data + bytes_before(all, counts, rank));
}

void hvd_shards_note_batch(int64_t size, int64_t count, uint64_t digest)
{
    hvd_current_set_batch((HvdBatch){count < size ? HVD_SLICED : HVD_WHOLE, size, 0, count});
    if (digest)
        hvd_sync_expect(digest);
}

/* The part is a power of two, so that multiplying by it rounds no gradient. Rank 0 takes what is left. */
double hvd_shards_seed(void)
{
    double each = 1;
    while (each * (double)hvd_policy.size > 1)
        each /= 2;
    return hvd_policy.rank ? each : 1 - each * (double)(hvd_policy.size - 1);
}

int hvd_shards_are_interrupted(void)
{
    return hvd_interrupted();
}

int64_t hvd_shards_ranks(void)
{
    hvd_current_use_shards();
    hvd_fault_tolerance_take_places();
    return hvd_policy.size;
}
