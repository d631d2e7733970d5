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
    int discovered_slots; /* if not 0, a script has printed the list: it may be empty, and repeats add nothing
                           */
    char why[HVD_HOSTS_WHY_MAX]; /* after a function has returned false */
} HvdHosts;

/* Its index, or -1. */
int hvd_hosts_find(const HvdHosts *hosts, const char *name, size_t length);
int hvd_hosts_of_rank(const HvdHosts *hosts, int rank);

/* A host that comes again gains the slots. */
bool hvd_hosts_add(HvdHosts *hosts, const char *name, size_t length, long slots);

/* Entries are separated by lines or commas. `origin` names the text in messages. */
bool hvd_hosts_parse(HvdHosts *hosts, const char *text, const char *origin);
bool hvd_hosts_load(HvdHosts *hosts, const char *path);

int hvd_hosts_slots(const HvdHosts *hosts);

/* Fills the hosts one after the other, or else all `evenly`, and drops those that stay empty. */
bool hvd_hosts_place(HvdHosts *hosts, int ranks, bool evenly);

__attribute__((format(printf, 2, 3))) bool hvd_hosts_refuse(HvdHosts *hosts, const char *format, ...);
