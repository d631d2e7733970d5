/* What the supervisor knows of its ranks, and what follows from that. */
#pragma once

#include "launch/run/notes.h"
#include "launch/run/run.h"

typedef enum { HVD_NOT_STARTED, HVD_STARTED, HVD_ENDED, HVD_DONE } HvdStage;

typedef struct {
    const HvdJob *job;
    HvdStage *stages;
    int reached[HVD_DONE + 1]; /* the ranks that have come at least so far */
    bool is_interrupted;       /* by the user. Then only rank 0's status counts */
    bool had_lost_rank_0;      /* unless that had ended before */
    int culprit, status;       /* the first to fail, and its wait status; that is 0 until then */
    bool has_followed;         /* it has only failed because of another */
    char host[HOST_NAME_MAX + 1];
    char lines[HVD_LAST_LINES][HVD_LAST_LINE_MAX];
    int line_count;
    int64_t stop_time; /* when to stop the ranks that are left, or 0 */
} HvdRankTally;

void hvd_tally_note(HvdRankTally *tally, int rank, HvdNoteKind kind, const char *text);

void hvd_tally_interrupt(HvdRankTally *tally);

/* Names the hosts with ranks that have not come to that stage. */
void hvd_tally_name_hosts(const HvdRankTally *tally, HvdStage stage, const char *complaint);

/* "failed with status 1", from a wait status. */
enum { HVD_END_TEXT_MAX = 96 };
const char *hvd_describe_end(int status, char text[HVD_END_TEXT_MAX]);

/* As after `| head`, which is no failure to explain. */
bool hvd_has_lost_reader(void);

/* Says who failed, and returns the job's exit status. */
int hvd_tally_conclude(const HvdRankTally *tally);
