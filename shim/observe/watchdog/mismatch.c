/* The mismatch check for calls that cannot be compared before they run, such as NCCL's. Each rank's recent
 * calls are compared with those of its neighbouring ranks on the same host. */
#include "shim/collective/header.h"
#include "shim/observe/watchdog/internal.h"

#include <sys/param.h>

typedef struct {
    uint64_t key, first, count;
    int64_t id;
    HvdCallEntry entries[HVD_ENTRIES];
} MismatchCheck;

void hvd_watchdog_mismatch(HvdCallEntry mine, HvdCallEntry theirs, int their_id)
{
    char ours[HVD_NAME_BYTES + 64], other[64];
    theirs.track = 0;
    hvd_entry_describe(mine, ours, sizeof ours);
    hvd_entry_describe(theirs, other, sizeof other);
    hvd_log(HVD_FATAL, HVD_DISAGREEMENT, ours, their_id, other, "");
}

/* Sends to both neighbours, since only a rank that is ahead of this one has the calls to compare. */
void hvd_mismatch_check_send(HvdWatchedLog *log)
{
    static MismatchCheck check;
    uint64_t begun = log->call_log.series[HVD_NONBLOCKING].begun;
    if (!log->plan.probe || begun == log->checked || hvd_watchdog.plan.config->guard_calls == HVD_GUARD_OFF)
        return;
    check.key = log->key;
    check.id = hvd_watchdog.address.id;
    check.count = MIN(begun - log->checked, HVD_ENTRIES);
    check.first = begun + 1 - check.count;
    log->checked = begun;
    for (size_t i = 0; i < check.count; i++)
        check.entries[i] = hvd_call_log_entry(&log->call_log, HVD_NONBLOCKING, check.first + i);
    for (int place = log->place - 1; place <= log->place + 1; place += 2)
        if (place >= 0 && place < log->plan.size)
            hvd_watch_group_send(log->group, log->members[place], HVD_MISMATCH_CHECK, &check,
                                 offsetof(MismatchCheck, entries) + check.count * sizeof *check.entries,
                                 NULL);
}

void hvd_mismatch_check_receive(HvdWatchGroup *group, const HvdOobMessage *message)
{
    const MismatchCheck *check = (const MismatchCheck *)message->body;
    const HvdWatchedLog *log = hvd_watched_log_find(group, check->key);
    for (size_t i = 0; log && i < MIN(check->count, HVD_ENTRIES); i++) {
        HvdCallEntry mine = hvd_call_log_entry(&log->call_log, HVD_NONBLOCKING, check->first + i);
        if (mine.count && check->entries[i].count && hvd_entries_differ(mine, check->entries[i])) {
            hvd_watchdog_mismatch(mine, check->entries[i], (int)check->id);
            hvd_watchdog_abort(group);
        }
    }
}
