/* A lane runs one collective after another, as a pipeline of slices:
 *
 *   post -> reduce in the team -> exchange among leaders -> collect
 *
 * On one host there is no exchange, and a team of one has nothing to reduce. Nothing here waits: the caller
 * keeps calling hvd_lane_progress. Every rank must start the same collectives on a lane, in the same order.
 */
#pragma once

#include "shim/collective/board.h"
#include "shim/collective/exchange.h"
#include "shim/collective/pair.h"

enum { HVD_OPENING_SLICES = 2 };

/* The first slices of a collective. */
typedef struct {
    HvdShape shapes[HVD_OPENING_SLICES];
    unsigned count;
} HvdOpening;

typedef struct {
    HvdSlice slice;
    HvdHeader header;
    bool exchanging;
} HvdFlight;

typedef struct {
    const HvdLayout *layout;
    HvdBoard board;
    HvdExchange *exchanges; /* one for each slice in flight, on a leader with a wire */
    HvdPair pair;           /* if it has memory, each collective begins there */
    void *memory;

    /* The last slice to have passed each stage. */
    uint64_t posted, reduced, launched, collected;
    HvdFlight flights[HVD_WIDEST_WINDOW];

    /* The current collective. */
    uint64_t opener; /* the number of its first slice */
    HvdCursor cursor;
    HvdHeader header; /* merged over all ranks once it has ended */
    const HvdOpening *guess;
    HvdExchange *straight; /* if it bypasses the board */
    bool is_pairing;
} HvdLane;

/* This rank's share of a lane's memory. */
size_t hvd_lane_footprint(const HvdLayout *layout);

/* `shared` is hvd_board_shared_bytes of zeros, or NULL in a team of one. The lane takes `window` channels. */
HvdStatus hvd_lane_init(HvdLane *lane, const HvdLayout *layout, char *shared, HvdWire *wire,
                        int first_channel);
void hvd_lane_destroy(HvdLane *lane);

/* For a lane that gets one tensor at a time and no guess, where hvd_layout_is_pair. */
void hvd_lane_use_pair(HvdLane *lane, char *shared);

/* Starts on tensors linked by next_packed. With none, only the header is merged.
 *
 * With `guess`, the ranks are not sure that all have these tensors. One that has not passes none and sets the
 * header's veto. Then only the opening runs, and no output is written anywhere. */
void hvd_lane_start(HvdLane *lane, HvdTensor *tensors, const HvdHeader *header, const HvdOpening *guess);

/* Sets *moved if anything happened. */
HvdStatus hvd_lane_progress(HvdLane *lane, bool *moved);

/* Whether all ranks have come to the current collective, and want it. */
static inline bool hvd_lane_is_agreed(const HvdLane *lane)
{
    if (lane->pair.shared)
        return !lane->is_pairing || lane->pair.done;
    return lane->collected >= lane->opener && !lane->header.veto;
}

/* The opening that a collective on these tensors has. */
HvdOpening hvd_lane_opening(const HvdLayout *layout, HvdTensor *tensors);

/* The rank in the group that the lane waits for, or -1. */
int hvd_lane_awaited(const HvdLane *lane);
