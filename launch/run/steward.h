/* Runs one rank: passes its output and its signals on, reports its end, and leaves none of its processes. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* For a steward under a starter. With the last, the supervisor can signal it, and takes its output as notes.
 */
#define HVD_FOLDER_VARIABLE "_HVDSHIM_FOLDER"
#define HVD_DEVICES_VARIABLE "_HVDSHIM_DEVICES"
#define HVD_SUPERVISED_VARIABLE "_HVDSHIM_SUPERVISED"

#define HVD_STEWARD_NAME "rank-steward"

/* The value that a stand-in sends with each signal: who sent it that. */
typedef enum { HVD_FROM_LAUNCHER, HVD_FROM_ELSEWHERE } HvdSender;

/* stand_in.c. Starts the steward, and returns the status to exit with. All signals must be blocked. */
int hvd_stand_in(char **command, pid_t parent, int notes);

/* steward.c. The rank joins `group`, unless that is 0. */
int hvd_steward_run(char **command, pid_t stand_in, int notes, pid_t group);

/* A wait status as a shell gives it. */
int hvd_exit_code(int status);
