/* A steward's part in an elastic job: it stands between its rank's slate and the supervisor. */
#pragma once

#include "config/config.h"
#include "launch/run/notes.h"
#include "shim/base/clock.h"
#include "shim/base/slate.h"

/* Two times: for the launcher's first beat, and for each later one. */
#define HVD_PATIENCE_VARIABLE "_HVDSHIM_PATIENCE"
#define HVD_BEAT_INTERVAL (HVD_SECOND / 2)

typedef struct {
    HvdSlate *slate; /* NULL if the job is not elastic; every function then does nothing */
    int notes, rank, losses;
    unsigned told; /* a bit for each thing that is said once */
    pid_t daemon;  /* the starter's on this host, or 0 */
    int64_t patience, beat_deadline, next_beat;
} HvdLiaison;

/* For the launcher. */
void hvd_liaison_instruct(const HvdConfig *config);

/* Before the rank starts. False on failure, which is logged. */
bool hvd_liaison_open(HvdLiaison *liaison, int notes, int rank, pid_t stand_in);

void hvd_liaison_take_signal(HvdLiaison *liaison, int number);

/* Passes on what is new. `is_warned`: SIGTERM has reached the steward from elsewhere. */
void hvd_liaison_report(HvdLiaison *liaison, bool is_warned);

/* Whether the launcher has been silent for so long that it has given this host up. */
bool hvd_liaison_is_deserted(const HvdLiaison *liaison);

/* When the rank has ended, before the supervisor is told. */
void hvd_liaison_note_end(HvdLiaison *liaison, bool is_warned);

/* When none of its processes is left. */
void hvd_liaison_clear_up(const HvdLiaison *liaison);
