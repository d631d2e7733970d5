/* `hvdshim run`. A supervisor starts a steward for each rank: by itself, or through mpirun or jsrun, which
 * are its starters. The steward runs the program. docs/architecture.md has the reasoning. */
#pragma once

#include "config/config.h"
#include "launch/elastic/attempt.h"
#include "launch/run/hosts.h"
#include "launch/run/words.h"

#include <sys/types.h>

typedef enum { HVD_SCHEDULER_NONE, HVD_SCHEDULER_SLURM, HVD_SCHEDULER_LSF } HvdScheduler;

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

/* command.c. Runs a job whose ranks have been placed, and returns its exit status. */
int hvd_job_run(HvdJob *job);
/* Reads the settings, and turns them into variables for the ranks. Says why if it fails. */
bool hvd_job_configure(HvdJob *job, const char *job_file);
/* Ends this process as its job has ended, if that was by Ctrl-C. Otherwise returns `status`. */
int hvd_job_conclude(int status);

/* flags.c. Each flag becomes a variable. */
typedef struct {
    const char *job_file, *steps;
    bool places; /* they name ranks or hosts */
} HvdFlags;

/* Returns where the command begins. Ends the process if there is none to run. */
char **hvd_flags_read(char **argv, const char *name, HvdFlags *flags);
int hvd_flags_count_values(const char *name);
/* For HvdConfigRequest: names the flag in place of its variable. */
void hvd_flags_complain(void *context, bool is_error, const char *message);

/* placement.c. The first says whether another launcher has made this process a rank, which it then merely
 * preloads. The others leave their reason for failing in the job's hosts. With 0 ranks, every slot gets one.
 */
bool hvd_placement_is_given(const HvdConfig *config, bool flags_place);
bool hvd_placement_list(HvdJob *job);
bool hvd_placement_fill(HvdJob *job, int ranks);

/* allocation.c. Under jsrun, LSF's first host is the one that launches, and computes nothing. */
HvdScheduler hvd_allocation_scheduler(void);
bool hvd_allocation_read(HvdHosts *hosts, bool has_launch_node);

/* remote.c */
bool hvd_remote_is_here(const char *host);
const char *hvd_remote_without_user(const char *host);
/* Has a process of this program that gets a host and a command act as the remote shell. */
bool hvd_remote_prepare(const HvdJob *job);
/* Whether a remote shell is used, rather than the scheduler. */
bool hvd_remote_is_by_shell(const HvdJob *job);

/* probe.c. Names every host that cannot run a rank. */
bool hvd_probe_hosts(const HvdJob *job);

/* A starter's command line, to which the steward's is added. */
typedef struct {
    HvdWords words;
    bool carries_signals; /* it passes on those of notes.h */
    char file[PATH_MAX];  /* to be removed at the end */
} HvdStarter;

/* mpirun.c and jsrun.c */
bool hvd_mpirun_prepare(const HvdJob *job, HvdStarter *starter);
bool hvd_jsrun_prepare(const HvdJob *job, HvdStarter *starter);

/* children.c. They give -1 on failure. A rank's stand-in closes `lock`, and its steward writes to `notes`. */
pid_t hvd_child_start_rank(const HvdJob *job, int rank, const int notes[2], int lock);
pid_t hvd_child_start_starter(const HvdStarter *starter, int notes);

/* supervisor.c. Without a starter, it forks the stewards. Returns the job's exit status. */
int hvd_supervise(const HvdJob *job, const HvdStarter *starter);
