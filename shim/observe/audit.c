/* Compares calls that cannot be compared before they run, as NCCL's, with those of the next rank on this
 * host. */
#include "shim/collective/header.h"
#include "shim/observe/internal.h"

#include <sys/param.h>

typedef struct {
    uint64_t key, first, count;
    int64_t id;
    HvdEntry entries[HVD_ENTRIES];
} Audit;

void hvd_watch_mismatch(HvdEntry mine, HvdEntry theirs, int their_id)
{
    char ours[HVD_NAME_BYTES + 64], other[64];
    theirs.track = 0;
    hvd_entry_describe(mine, ours, sizeof ours);
    hvd_entry_describe(theirs, other, sizeof other);
    hvd_log(HVD_FATAL, HVD_DISAGREEMENT, ours, their_id, other, "");
}

/* To both neighbours, since only the one that is ahead has the calls to compare. */
void hvd_audit_send(HvdAccount *account)
{
    static Audit audit;
    uint64_t begun = account->ledger.columns[HVD_NONBLOCKING].begun;
    if (!account->plan.probe || begun == account->audited ||
        hvd_watch.plan.config->guard_calls == HVD_GUARD_OFF)
        return;
    audit.key = account->key;
    audit.id = hvd_watch.address.id;
    audit.count = MIN(begun - account->audited, HVD_ENTRIES);
    audit.first = begun + 1 - audit.count;
    account->audited = begun;
    for (size_t i = 0; i < audit.count; i++)
        audit.entries[i] = hvd_ledger_entry(&account->ledger, HVD_NONBLOCKING, audit.first + i);
    for (int place = account->place - 1; place <= account->place + 1; place += 2)
        if (place >= 0 && place < account->plan.size)
            hvd_circle_send(account->circle, account->members[place], HVD_AUDIT, &audit,
                            offsetof(Audit, entries) + audit.count * sizeof *audit.entries, NULL);
}

void hvd_audit_check(HvdCircle *circle, const HvdLetter *letter)
{
    const Audit *audit = (const Audit *)letter->body;
    const HvdAccount *account = hvd_account_find(circle, audit->key);
    for (size_t i = 0; account && i < MIN(audit->count, HVD_ENTRIES); i++) {
        HvdEntry mine = hvd_ledger_entry(&account->ledger, HVD_NONBLOCKING, audit->first + i);
        if (mine.count && audit->entries[i].count && hvd_entries_differ(mine, audit->entries[i])) {
            hvd_watch_mismatch(mine, audit->entries[i], (int)audit->id);
            hvd_watch_abort(circle);
        }
    }
}
