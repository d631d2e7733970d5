/* The ring, for large tensors: 2(n-1) steps and 2S(n-1)/n bytes, the least possible, for any n. A chunk is
 * cut into n parts. Each goes once round to be summed, and once more to be copied. Several chunks are in
 * flight at a time, which hides the steps' latency.
 *
 *   0 -> 1 -> 2 -> 0        part c is summed from rank c+1 on, and is complete at rank c */
#include "shim/collective/net/schedule.h"

static int wrap(int rank, int size)
{
    return (rank % size + size) % size;
}

static HvdRange part(int owner, int size, size_t count)
{
    size_t index = (size_t)wrap(owner, size), first = index * count / (size_t)size;
    return (HvdRange){first, (index + 1) * count / (size_t)size - first};
}

bool hvd_schedule_ring(int rank, int size, size_t count, int index, HvdStep *step)
{
    *step = (HvdStep){
        .to = wrap(rank + 1, size),
        .from = wrap(rank - 1, size),
        .send = part(rank - index - 1, size, count),
        .receive = part(rank - index - 2, size, count),
        .merge = index < size - 1 ? HVD_MERGE_THEIRS_FIRST : HVD_MERGE_REPLACE,
    };
    return index < 2 * (size - 1);
}

/* For 16-bit floats, whose partial sums would be rounded at every hop. Parts go straight to their owner,
 * which sums them in fp32 and rounds once. The cost is the same, and the second half is the ring's. */
bool hvd_schedule_ring_once(int rank, int size, size_t count, int index, HvdStep *step)
{
    if (index >= size - 1)
        return hvd_schedule_ring(rank, size, count, index, step);
    *step = (HvdStep){
        .to = wrap(rank + index + 1, size),
        .from = wrap(rank - index - 1, size),
        .send = part(rank + index + 1, size, count),
        .receive = part(rank, size, count),
        .merge = index < size - 2 ? HVD_MERGE_KEEP : HVD_MERGE_ALL,
    };
    return true;
}
