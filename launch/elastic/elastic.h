/* Elastic jobs. An overseer follows the hosts, and runs one attempt after another. */
#pragma once

#include "launch/run/run.h"

/* overseer.c. The first clears what a job around this one has left in the environment. The second takes a job
 * whose hosts are listed, and returns its exit status. */
void hvd_elastic_forget(void);
int hvd_elastic_run(HvdJob *job);

/* discovery.c */
typedef enum { HVD_NO_NEWS, HVD_DISCOVERED, HVD_DISCOVERY_FAILED } HvdNews;

/* Never waits. Runs the script once a second, and replaces `hosts` when that has ended well. Logs failures.
 */
HvdNews hvd_discovery_poll(const HvdConfig *config, HvdHosts *hosts);
void hvd_discovery_end(void);

/* roster.c: the hosts that there are, those that are banned, and those in use. */
typedef struct {
    char name[HVD_HOST_NAME_MAX];
    int64_t until, length; /* INT64_MAX: for good */
} HvdBan;

typedef struct {
    HvdHosts listed, used;
    HvdBan *bans;
    size_t ban_count;
} HvdRoster;

/* Those that may be used. The ones in use come first, in their order, so that rank 0 stays where it is. */
void hvd_roster_offer(const HvdRoster *roster, HvdHosts *offered);

/* A host in use that no longer has its slots, or NULL. */
const HvdHost *hvd_roster_leaver(const HvdRoster *roster);

/* Logs it, with `why`. The last host is spared. */
void hvd_roster_ban(HvdRoster *roster, const HvdConfig *config, const char *name, const char *why);

/* "a:4, b:2", by their ranks. */
const char *hvd_roster_describe(const HvdHosts *hosts, char text[HVD_HOSTS_WHY_MAX]);

/* snapshots.c: the folder in which Keras's `fit` keeps them. The first logs why it fails. */
bool hvd_snapshots_prepare(const HvdJob *job);
void hvd_snapshots_leave(bool is_finished);
