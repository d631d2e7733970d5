/* What a rank of an elastic job and its steward tell each other, on a page that both map. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

/* From the launcher. Only the first is for programs to read. */
#define HVD_RESTARTS_VARIABLE "HVDSHIM_RESTARTS"
#define HVD_SPARE_RANKS_VARIABLE "_HVDSHIM_SPARE_RANKS" /* how many the job may lose and go on */
#define HVD_SNAPSHOTS_VARIABLE "_HVDSHIM_SNAPSHOTS"
#define HVD_SEED_VARIABLE "_HVDSHIM_SEED"
#define HVD_SLATE_VARIABLE "_HVDSHIM_SLATE"

typedef struct {
    _Atomic bool wants_pause;
    _Atomic bool is_stopped; /* so SIGTERM is no longer put off */

    _Atomic pid_t trainer; /* once it trains */
    _Atomic bool is_preempted, has_own_handler, has_paused, is_refused, is_resilient;
    _Atomic int programs, losses;
    char unfinished[PATH_MAX]; /* a checkpoint in the making, to remove if the rank dies */
} HvdSlate;

/* For the steward, before it starts the rank. NULL on failure, which it logs. */
HvdSlate *hvd_slate_create(void);

/* For the rank. NULL unless its job is elastic. */
HvdSlate *hvd_slate(void);

/* Has the steward look at it. A signal handler may call this. */
void hvd_slate_ring(void);
