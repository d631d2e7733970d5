/* Where the ranks of a job on one host find each other without MPI: a small file that all of them map. */
#pragma once

#include "shim/transport/wire.h"

#include <stdint.h>

typedef struct HvdMeeting HvdMeeting;

typedef enum { HVD_RANK_UNHEARD, HVD_RANK_RUNNING, HVD_RANK_ENDED } HvdRankState;

/* Whoever comes first creates it in `folder`. NULL on failure. */
HvdMeeting *hvd_meeting_open(const char *folder, int size);
void hvd_meeting_close(HvdMeeting *meeting);

void hvd_meeting_announce(HvdMeeting *meeting, int rank, HvdRankState state);

/* Announces a rank as running, unless another process has that chair, or has ended after training from it.
 * Returns the state of that one, or HVD_RANK_UNHEARD. */
HvdRankState hvd_meeting_claim(HvdMeeting *meeting, int rank);

enum { HVD_MEETING_CARD_BYTES = 1024 };

/* A wire that can only greet, and logs why it could not. It takes over `meeting`, and gives up on a rank that
 * has not shown up within `patience`. */
HvdWire *hvd_meeting_wire(HvdMeeting *meeting, int rank, int64_t patience);
