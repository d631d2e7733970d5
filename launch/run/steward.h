/* Runs one rank: passes its output and its signals on, reports its end, and leaves none of its processes. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* For a steward under a starter. */
#define HVD_FOLDER_VARIABLE "_HVDSHIM_FOLDER"
#define HVD_DEVICES_VARIABLE "_HVDSHIM_DEVICES"
#define HVD_LINGER_VARIABLE "_HVDSHIM_LINGER"

/* Returns the status to exit with. All signals must be blocked. */
int hvd_steward_run(char **command, pid_t parent, int notes);

/* A wait status as a shell gives it. */
int hvd_exit_code(int status);
