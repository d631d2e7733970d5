/* Which launcher has started this process, and as which rank. */
#pragma once

#include "shim/base/identity.h"

#include <signal.h>
#include <sys/types.h>

/* Under our own launcher, the process that looks after the rank. */
#define HVD_STEWARD_VARIABLE "_HVDSHIM_STEWARD"
/* Set if that launcher gives every rank the same standard input. launch/run/input.h has its values. */
#define HVD_INPUT_VARIABLE "_HVDSHIM_INPUT"
enum { HVD_SIGNAL_FOLLOWING = SIGURG, HVD_SIGNAL_STOP = SIGPWR };

typedef struct {
    const char *name; /* NULL if there is none: then the process is rank 0 of 1 */
    HvdIdentity job, host;
    bool serves_mpi; /* ranks can start MPI under it, and so meet across hosts */
} HvdLauncher;

/* The innermost one. */
HvdLauncher hvd_launcher_find(void);

/* The process that has set the rank's variables, above any wrappers. */
pid_t hvd_launcher_pid(void);

/* Equal on the ranks of one job, and different from job to job. */
uint64_t hvd_launcher_job_key(void);

/* Says that this rank is about to fail because of another, which is then the one to name. */
void hvd_launcher_excuse(void);

/* Puts the launchers' variables where a script does not look, and back. */
void hvd_launcher_hide(void);
void hvd_launcher_reveal(void);

/* Slurm writes a count for each node as in "4(x2),3". -1 if that has none for this node. */
int hvd_launcher_tasks_on_node(const char *counts, long node);
