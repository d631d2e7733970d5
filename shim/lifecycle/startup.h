/* What happens when the library loads: a process may become a launcher, a rank, or part of a rank. */
#pragma once

#include "config/config.h"
#include "shim/replica/seat.h"
#include "shim/transport/meeting.h"

enum { HVD_EXIT_BAD_SETTINGS = 2, HVD_STARTUP_PRIORITY = 200 };

/* spawn.c. Starts [launch] np copies of this process. It returns only in those. */
void hvd_spawn_ranks(const HvdConfig *config, char **argv);

/* tf_config.c. Workers that know only TF_CONFIG form a job on one host. False for a process that is none of
 * them. It ends the process if the variable is wrong, or is `needed` and empty. */
bool hvd_tf_config_find(bool needed, HvdIdentity *job, uint64_t *key);

/* seating.c. The first process of a rank takes the seat, and those under it inherit it. */
void hvd_seat_take(const HvdConfig *config, HvdIdentity job, HvdIdentity host);
/* The same on one host, where earlier jobs may have had the same key. */
void hvd_seat_take_anew(const HvdConfig *config, HvdIdentity job, uint64_t key);
bool hvd_seat_inherit(void);

/* folders.c. The journal lasts while someone holds it: each rank's keeper, and our launcher. */
typedef struct {
    char path[PATH_MAX];
    int lock;
} HvdJournalHold;

/* These end the process if they fail. */
void hvd_journal_hold(const HvdConfig *config, uint64_t key, bool one_host, HvdJournalHold *hold);
/* A random number that is the same for all who hold the journal now. */
uint64_t hvd_journal_draw(const HvdJournalHold *hold);
void hvd_scratch_create(const HvdConfig *config, char path[PATH_MAX]);

/* The last to let go removes the journal. Waits up to `patience` for being the last. */
void hvd_journal_release(HvdJournalHold *hold, int64_t patience);

/* keeper.c. Starts a process that outlives this one to clean up, however it ends. With `scratch`, it also
 * passes on this rank's standard error under the rank's name. Takes over `hold` and `meeting`, which may be
 * NULL. */
void hvd_keeper_start(HvdJournalHold *hold, HvdMeeting *meeting, const char *scratch);

/* devices.c */
void hvd_devices_share(const HvdConfig *config, HvdIdentity host);
