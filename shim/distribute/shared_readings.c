/* Gives every rank the value that rank 0 reads from the clock or from a tensor, so that no decision based on
 * that value makes the ranks diverge.
 *
 * A reading is an optional consistency check, because a library may read on one rank only. Ranks that are in
 * another call just repeat that call. Each rank keeps the times that rank 0 has read since the last full
 * check, and takes the oldest that was read at its own call site. If rank 0 reaches a collective without
 * having read at that site, the rank keeps its own value. */
#include "shim/distribute/elastic/interrupt.h"
#include "shim/distribute/internal.h"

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

void hvd_readings_listen(bool any_optional)
{
    const HvdSyncRecord *first = hvd_sync->calls;
    if (first->kind == HVD_SYNC_READING && !first->count && hvd_connection->rank) {
        if (count == MOST_TIMES)
            drop(0);
        times[count].line = first->line;
        times[count++].value = (int64_t)first->digest;
    }
    if (!any_optional)
        count = 0;
}

static bool is_in_lockstep(void)
{
    return hvd_distribute_is_well() && !hvd_interrupted();
}

/* Returns whether rank 0 may yet come to this line. */
static int announce(uint64_t value, int64_t bytes, int64_t site)
{
    int64_t before = hvd_site_current();
    hvd_site_enter(site);
    int result =
        hvd_sync_gather((HvdSyncRecord){.kind = HVD_SYNC_READING, .count = (uint64_t)bytes, .digest = value});
    hvd_site_enter(before);
    if (result < 0)
        return -1;
    return hvd_connection->rank && hvd_sync->calls->kind == HVD_SYNC_READING;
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
        const HvdSyncRecord *first = hvd_sync->calls;
        bool all_here = true;
        for (const HvdSyncRecord *call = first; call < first + hvd_connection->size; call++)
            all_here &=
                call->kind == HVD_SYNC_NONE ||
                (call->kind == first->kind && call->line == first->line && call->count == first->count);
        if (all_here)
            return !hvd_sync_agrees();
        may_come &= first->line != hvd_site(site)->digest || first->count != (uint64_t)bytes;
    }
    return 0;
}
