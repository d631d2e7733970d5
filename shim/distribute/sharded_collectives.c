/* The collectives of sharded tensors. On a GPU, and in a job that may lose ranks, allgather and
 * reduce-scatter are sums of the whole tensor: those go through NCCL, and can be repeated after a loss. */
#include "shim/replica/internal.h"
#include "shim/replica/interrupt.h"
#include "shim/replica/survival.h"

#include <sys/param.h>

int64_t hvd_shards_first_row(int64_t rows, int64_t rank)
{
    return rank * (rows / hvd_policy.size) + MIN(rank, rows % hvd_policy.size);
}

int hvd_shards_allreduce(const HvdArray *array, int64_t site)
{
    hvd_site_enter(site);
    return hvd_roll_sum(HVD_CALL_ALLREDUCE, array);
}

static bool goes_by_sum(const HvdArray *all)
{
    return all->type & HVD_ON_GPU || hvd_survival_is_on();
}

static int run_as_sum(HvdCallKind kind, const HvdArray *all, int64_t ranks)
{
    if (hvd_roll_sum(kind, all) < 0)
        return -1;
    if (ranks != hvd_replica.size - hvd_survival_losses())
        return hvd_replica_fail(
            "the other ranks cannot go on: %s gathers a tensor of which a lost rank had rows",
            hvd_site(hvd_replica.site)->line);
    return 0;
}

static int run(HvdCallKind kind, const HvdArray *all, const int64_t *counts, int64_t ranks, void *own)
{
    HvdType type = hvd_array_type(all);
    HvdCall mine = {.kind = kind,
                    .count = (uint64_t)all->count,
                    .type = type,
                    .digest = hvd_digest(0, counts, (size_t)ranks * sizeof *counts)};
    if (hvd_roll_call(mine) < 0)
        return -1;
    if (!hvd_roll_agrees())
        return hvd_replica_fail("the ranks have gone different ways: they gather different tensors at %s",
                                hvd_site(hvd_replica.site)->line);
    HvdStub stub =
        hvd_ledger_enter(hvd_replica.ledger, (HvdEntry){mine.count, type, HVD_SUM, hvd_replica.purpose, 0},
                         HVD_PHASE_ALLREDUCE);
    HvdStatus status = kind == HVD_CALL_ALLGATHER
                           ? hvd_allgather(hvd_replica.group, own, all->data, counts, type)
                           : hvd_reduce_scatter(hvd_replica.group, all->data, own, counts, type);
    hvd_ledger_leave(&stub);
    return hvd_replica_check(status);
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
        return run(HVD_CALL_ALLGATHER, all, counts, ranks, own);
    if (!(all->type & HVD_ON_GPU) && bytes) {
        memset(all->data, 0, bytes_before(all, counts, rank));
        memset((char *)all->data + end, 0, bytes - end);
    }
    HvdArray as_bytes = {all->data, (int64_t)bytes, HVD_U8 | (all->type & HVD_ON_GPU)};
    return run_as_sum(HVD_CALL_ALLGATHER, &as_bytes, ranks);
}

int hvd_shards_reduce_scatter(const HvdArray *all, const int64_t *counts, int64_t ranks, int64_t rank,
                              int64_t site)
{
    hvd_site_enter(site);
    return goes_by_sum(all) ? run_as_sum(HVD_CALL_REDUCE_SCATTER, all, ranks)
                            : run(HVD_CALL_REDUCE_SCATTER, all, counts, ranks,
                                  (char *)all->data + bytes_before(all, counts, rank));
}

void hvd_shards_note_batch(int64_t size, int64_t count, uint64_t digest)
{
    hvd_replica.step.batch = (HvdBatch){count < size ? HVD_SLICED : HVD_WHOLE, size, 0, count};
    if (digest)
        hvd_shards_expect(digest);
}

void hvd_shards_expect(uint64_t digest)
{
    hvd_replica.data_digest = hvd_mix(hvd_replica.data_digest, digest);
}

void hvd_shards_note_work(int64_t all, int64_t divided)
{
    hvd_training.work += (uint64_t)all;
    hvd_training.divided_work += (uint64_t)divided;
}

/* A power of two, so that no gradient is rounded by it. Rank 0 takes what is left. */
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
    hvd_replica.has_shards = true;
    hvd_survival_take_places();
    return hvd_policy.size;
}
