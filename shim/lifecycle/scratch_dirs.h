/* Creates and removes the job's journal folder and the ranks' scratch folders. */
#pragma once

#include "config/config.h"

/* A reference that keeps the journal alive. Each rank's cleanup daemon and our launcher hold one. */
typedef struct {
    char path[PATH_MAX];
    int lock;
} HvdJournalHold;

/* Ends the process, because errno bars the use of `path`. `key` is the setting in [files] that moves it. */
_Noreturn void hvd_folders_fail(const char *path, const char *key);

/* These end the process if they fail. */
void hvd_journal_hold(const HvdConfig *config, uint64_t key, bool one_host, HvdJournalHold *hold);
/* Only computes the journal's path, which all hosts should see. Returns the key in [files] that sets it. */
const char *hvd_journal_path(const HvdConfig *config, uint64_t key, bool one_host, char path[PATH_MAX]);
/* A random number that is equal for all processes that hold the journal now. */
uint64_t hvd_journal_draw(const HvdJournalHold *hold);
void hvd_scratch_create(const HvdConfig *config, char path[PATH_MAX]);

/* Marks a scratch folder as in use until the calling process ends. */
void hvd_scratch_hold(const char *scratch);
/* Removes folders beside `own` that jobs on this host left because their cleanup daemons were killed. */
void hvd_folders_remove_abandoned(const char *own);

/* The last holder removes the journal. Waits up to `timeout` to become the last. On a file system without
 * locks, the holder with `is_first` removes it. */
void hvd_journal_release(HvdJournalHold *hold, int64_t timeout, bool is_first);
