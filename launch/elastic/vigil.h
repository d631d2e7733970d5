/* A supervisor's part in an elastic job: what its stewards' notes, or their silence, mean for the attempt. */
#pragma once

#include "launch/run/tally.h"

typedef struct {
    HvdRankTally *tally;
    HvdAttempt *attempt;
    int64_t last_look, heard[HVD_MOST_HOSTS];
    int spared; /* failed ranks that the others go on without */
    bool is_resilient, has_lost_host;
} HvdVigil;

/* Returns false if the tally is not to see this note. */
bool hvd_vigil_note(HvdVigil *vigil, int rank, HvdNoteKind kind, const char *text);

/* Gives up on the ranks of hosts that have fallen silent. */
void hvd_vigil_look(HvdVigil *vigil);

/* At the end: blames a host, if one is to blame. */
void hvd_vigil_conclude(const HvdVigil *vigil);
