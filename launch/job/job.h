/* A job: its settings, its command, and the hosts of its ranks. */
#pragma once

#include "config/config.h"
#include "launch/job/elastic_attempt.h"

typedef struct {
    HvdConfig config;
    char self[PATH_MAX];
    char **command;
    HvdHosts hosts;
    int size;
    HvdScheduler scheduler;
    bool is_allocated; /* the hosts are the scheduler's */
    bool is_local;     /* every rank is on this host */
    bool by_jsrun;
    HvdAttempt *attempt; /* NULL unless the job is elastic */
} HvdJob;

/* placement.c. `is_given` says whether another launcher has already made this process a rank, so that only
 * the preload is left to do. `list` finds the hosts, and `fill` gives them `ranks` ranks, or one for each
 * slot if that is 0. Both leave the reason for a failure in job->hosts.why. */
bool hvd_placement_is_given(const HvdConfig *config, bool flags_place);
bool hvd_placement_list(HvdJob *job);
bool hvd_placement_fill(HvdJob *job, int ranks);
