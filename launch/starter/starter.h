/* A starter is the MPI launcher, mpirun or jsrun, that starts the agents if the supervisor does not fork
 * them itself. It reaches other hosts through the scheduler, or through a remote shell. */
#pragma once

#include "launch/supervisor/supervisor.h"

/* remote_shell.c */
const char *hvd_remote_without_user(const char *host);
/* Sets the variables with which this program acts as the remote shell, given a host and a command. */
bool hvd_remote_prepare(const HvdJob *job);
/* Whether a remote shell is used, rather than the scheduler. */
bool hvd_remote_is_by_shell(const HvdJob *job);

/* probe_hosts.c. Logs every host that cannot run a rank, and returns false if there is one. */
bool hvd_probe_hosts(const HvdJob *job);

/* mpirun.c and jsrun.c */
bool hvd_mpirun_prepare(const HvdJob *job, HvdStarter *starter);
bool hvd_jsrun_prepare(const HvdJob *job, HvdStarter *starter);
