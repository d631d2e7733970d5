/* The supervisor's record of its ranks: how far each has come, which is to blame, and when to stop all. */
#pragma once

#include "launch/job/job.h"
#include "launch/protocol/control_messages.h"

typedef enum { HVD_NOT_STARTED, HVD_STARTED, HVD_ENDED, HVD_DONE } HvdStage;

typedef struct {
    const HvdJob *job;
    HvdStage *stages;
    int behind[HVD_DONE + 1]; /* how many ranks have yet to reach each stage */
    bool is_interrupted;      /* by the user; then only rank 0's status counts */
    bool had_lost_rank_0;     /* rank 0 had ended before that, so any rank's status counts */
    int culprit, status;      /* the first rank to fail and its wait status, which is 0 until then */
    bool has_followed;        /* the culprit failed only because another rank did */
    char host[HOST_NAME_MAX + 1];
    char lines[HVD_LAST_LINES][HVD_LAST_LINE_MAX];
    int line_count;
    int64_t stop_time; /* when to stop the ranks that are left, or 0 */
} HvdJobStatus;

void hvd_job_status_on_message(HvdJobStatus *it, int rank, HvdControlMessageKind kind, const char *text);

void hvd_job_status_interrupt(HvdJobStatus *it);

/* Logs `complaint` with the hosts whose ranks have not reached `stage`. */
void hvd_job_status_name_hosts(const HvdJobStatus *it, HvdStage stage, const char *complaint);

/* Whether standard output has lost its reader, as with `| head`. Such a failure needs no explanation. */
bool hvd_has_lost_reader(void);

/* Logs which rank failed, and returns the job's exit status. */
int hvd_job_status_conclude(const HvdJobStatus *it);
