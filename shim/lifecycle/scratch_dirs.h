/* Where the journal and the scratch layers lie, and who removes them. */
#pragma once

#include "config/config.h"

/* The journal lasts while someone holds it: each rank's keeper, and our launcher. */
typedef struct {
    char path[PATH_MAX];
    int lock;
} HvdJournalHold;

/* These end the process if they fail. */
void hvd_journal_hold(const HvdConfig *config, uint64_t key, bool one_host, HvdJournalHold *hold);
/* Only names that place, which all hosts should see. Returns the key in [files] that moves it. */
const char *hvd_journal_path(const HvdConfig *config, uint64_t key, bool one_host, char path[PATH_MAX]);
/* A random number that is the same for all who hold the journal now. */
uint64_t hvd_journal_draw(const HvdJournalHold *hold);
void hvd_scratch_create(const HvdConfig *config, char path[PATH_MAX]);

/* The last to let go removes the journal. Waits up to `patience` for being the last. Where files cannot be
 * locked, it goes with the one that `is_first`. */
void hvd_journal_release(HvdJournalHold *hold, int64_t patience, bool is_first);
