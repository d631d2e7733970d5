/* Lists of hosts, and how many ranks each gets. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { HVD_MOST_HOSTS = 4096, HVD_MOST_SLOTS = 1024, HVD_HOST_NAME_MAX = 256, HVD_HOSTS_WHY_MAX = 768 };

typedef struct {
    char name[HVD_HOST_NAME_MAX];
    int slots, ranks;
} HvdHost;

typedef struct {
    HvdHost at[HVD_MOST_HOSTS];
    int count, entries;
    /* For a discovery script's list, the default slots of a host; otherwise 0. Such a list may be empty, and
     * a repeated host in it adds no slots. */
    int discovered_slots;
    char why[HVD_HOSTS_WHY_MAX]; /* the reason, after a function has returned false */
} HvdHosts;

/* host_list.c */

/* Both return a host's index. `find` returns -1 for an unknown name. */
int hvd_hosts_find(const HvdHosts *hosts, const char *name, size_t length);
int hvd_hosts_of_rank(const HvdHosts *hosts, int rank);

/* Adds a host. If it is listed already, its slots are increased. */
bool hvd_hosts_add(HvdHosts *hosts, const char *name, size_t length, long slots);

/* Entries are separated by lines or commas. `origin` names the text in messages. */
bool hvd_hosts_parse(HvdHosts *hosts, const char *text, const char *origin);
bool hvd_hosts_load(HvdHosts *hosts, const char *path);

int hvd_hosts_slots(const HvdHosts *hosts);

/* Gives the hosts ranks, one host after the other or else `evenly`, and drops the hosts that get none. */
bool hvd_hosts_place(HvdHosts *hosts, int ranks, bool evenly);

__attribute__((format(printf, 2, 3))) bool hvd_hosts_refuse(HvdHosts *hosts, const char *format, ...);

/* allocation.c */
typedef enum { HVD_SCHEDULER_NONE, HVD_SCHEDULER_SLURM, HVD_SCHEDULER_LSF } HvdScheduler;

HvdScheduler hvd_allocation_scheduler(void);
/* Under jsrun, LSF's first host is a launch node, which runs no ranks. */
bool hvd_allocation_read(HvdHosts *hosts, bool has_launch_node);

/* this_host.c. Both say whether `host` is this machine. Only the second may ask a name server, which could
 * take longer than start_timeout. */
bool hvd_host_is_here(const char *host);
bool hvd_host_resolves_to_here(const char *host);
