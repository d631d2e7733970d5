/* The heartbeat monitor is the part of a supervisor that serves an elastic job. It records in the attempt
 * what the agents report, and which hosts have fallen silent. */
#pragma once

#include "launch/supervisor/rank_status.h"

typedef struct {
    HvdJobStatus *job_status;
    HvdAttempt *attempt;
    int64_t last_look, heard[HVD_MOST_HOSTS];
    int spared; /* how many failed ranks the others continue without */
    bool is_resilient, has_lost_host;
} HvdHeartbeatMonitor;

/* Records a message. Returns false if the job status must not get it, because the failure is tolerated. */
bool hvd_heartbeat_on_message(HvdHeartbeatMonitor *monitor, int rank, HvdControlMessageKind kind,
                              const char *text);

/* Gives up on the ranks of hosts that have fallen silent. */
void hvd_heartbeat_look(HvdHeartbeatMonitor *monitor);

/* Call it at the end of the attempt. It marks the host of the rank that caused the failure, if one did. */
void hvd_heartbeat_conclude(const HvdHeartbeatMonitor *monitor);
