/* What happens when the library loads: a process may become a launcher, a rank, or part of a rank. */
#pragma once

#include "shim/base/launcher.h"
#include "shim/lifecycle/folders.h"
#include "shim/replica/seat.h"
#include "shim/transport/meeting.h"

enum { HVD_EXIT_BAD_SETTINGS = 2, HVD_STARTUP_PRIORITY = 200 };

/* spawn.c. Becomes `hvdshim run`, which starts this program again as its ranks. */
_Noreturn void hvd_spawn_ranks(char **argv);

/* tf_config.c. Workers that know only TF_CONFIG form a job on one host. False for a process that is none of
 * them. It ends the process if the variable is wrong, or is `needed` and empty. */
bool hvd_tf_config_find(bool needed, HvdIdentity *job, uint64_t *key);
/* The same from its text. Returns what is wrong, or NULL. */
const char *hvd_tf_config_read(const char *text, bool needed, HvdIdentity *job, uint64_t *key);

/* seating.c. The first process of a rank takes the seat, and those under it inherit it. */
void hvd_seat_take(const HvdConfig *config, HvdLauncher launcher);
/* The same on one host, where earlier jobs may have had the same key. */
void hvd_seat_take_anew(const HvdConfig *config, HvdIdentity job, uint64_t key);
bool hvd_seat_inherit(void);

/* keeper.c. Starts a process that outlives this one to clean up, however it ends. If it `labels`, it also
 * passes on this rank's standard error under the rank's name. Takes over `hold` and `meeting`, which may be
 * NULL, as may `scratch`. */
void hvd_keeper_start(HvdJournalHold *hold, HvdMeeting *meeting, const char *scratch, bool labels);

/* devices.c */
void hvd_devices_share(const HvdConfig *config, HvdIdentity host);
