/* What the program reads from the clock or from a tensor is rank 0's, so that no decision that rests on it
 * sends the ranks different ways.
 *
 * A reading is a roll call that the others need not be in, because a library may read on one rank only. Ranks
 * that are in another call just repeat theirs. Each keeps the times that rank 0 has read since they last
 * agreed, and takes the oldest from its own line. If rank 0 arrives at a collective without having read at
 * that line, the rank keeps its own value. */
#include "shim/replica/internal.h"
#include "shim/replica/interrupt.h"

enum { MOST_TIMES = 64 };

static struct {
    uint64_t line;
    int64_t value;
} times[MOST_TIMES];
static size_t count;

static void drop(size_t at)
{
    memmove(times + at, times + at + 1, (--count - at) * sizeof *times);
}

bool hvd_readings_listen(void)
{
    const HvdCall *first = hvd_replica.calls;
    if (first->kind == HVD_CALL_READING && !first->count && hvd_replica.rank) {
        if (count == MOST_TIMES)
            drop(0);
        times[count].line = first->line;
        times[count++].value = (int64_t)first->digest;
    }
    HVD_EACH_CALL (call)
        if (call->kind == HVD_CALL_READING)
            return true;
    count = 0;
    return false;
}

static bool is_in_lockstep(void)
{
    return !hvd_replica.failed && !hvd_replica.abandoned && !hvd_interrupted();
}

/* Returns whether rank 0 may yet come to this line. */
static int announce(uint64_t value, int64_t bytes, int64_t site)
{
    int64_t before = hvd_replica.site;
    hvd_replica.site = site;
    int result =
        hvd_roll_gather((HvdCall){.kind = HVD_CALL_READING, .count = (uint64_t)bytes, .digest = value});
    hvd_replica.site = before;
    if (result < 0)
        return -1;
    hvd_readings_listen();
    return hvd_replica.rank && hvd_replica.calls->kind == HVD_CALL_READING;
}

static bool take(uint64_t line, int64_t *value)
{
    for (size_t at = 0; at < count; at++) {
        if (times[at].line == line) {
            *value = times[at].value;
            drop(at);
            return true;
        }
    }
    return false;
}

int hvd_readings_clock(int64_t *value, int64_t site)
{
    int may_come = is_in_lockstep();
    while (may_come > 0 && !take(hvd_site(site)->digest, value))
        may_come = announce((uint64_t)*value, 0, site);
    return may_come < 0 ? -1 : 0;
}

int hvd_readings_differ(uint64_t digest, int64_t bytes, int64_t site)
{
    for (int may_come = is_in_lockstep(); may_come;) {
        if ((may_come = announce(digest, bytes, site)) < 0)
            return -1;
        const HvdCall *first = hvd_replica.calls;
        bool all_here = true;
        for (const HvdCall *call = first; call < first + hvd_replica.size; call++)
            all_here &=
                call->kind == HVD_CALL_NONE ||
                (call->kind == first->kind && call->line == first->line && call->count == first->count);
        if (all_here)
            return !hvd_roll_agrees();
        may_come &= first->line != hvd_site(site)->digest || first->count != (uint64_t)bytes;
    }
    return 0;
}
