/* The allreduce of slices inside a team, through shared memory. Slices are numbered from 1, and every member
 * takes each one through post, reduce and collect, in order.
 *
 * Small slices are reduced whole by every member: one hand-over, and n*S bytes read.
 * Larger ones are cut into a part for each member: two hand-overs, and under 2S bytes read.
 *
 *            part 0   part 1
 *   slot 0   .        x0 -> sum       member 1 reads x0 and writes the sum over it,
 *   slot 1   x1 -> sum   .            so each cache line moves between the cores once in each direction
 *
 * When the team has a wire, all sums go to slot 0, where the leader exchanges them and then publishes.
 *
 * There are twice as many rows of slots as slices in flight. A member that has collected slice s has seen
 * every other post it, so all have collected s - window, and the row of s + window is free without being
 * asked for. */
#pragma once

#include "shim/collective/header.h"
#include "shim/collective/slice.h"

typedef enum { HVD_POSTED, HVD_REDUCED } HvdMark;

typedef struct {
    const HvdLayout *layout;
    struct HvdNotice *notices;
    char *slots, *scratch;
    const void **sources;
} HvdBoard;

/* The zeroed memory that the team shares, and that each member needs for itself. Multiples of 64. */
size_t hvd_board_shared_bytes(const HvdLayout *layout);
size_t hvd_board_private_bytes(const HvdLayout *layout);
void hvd_board_init(HvdBoard *board, const HvdLayout *layout, char *shared, char *private);

void hvd_board_post(HvdBoard *board, uint64_t number, const HvdSlice *slice, const HvdHeader *header);

/* The index of a member that has not made this mark yet, or -1. */
int hvd_board_missing(const HvdBoard *board, uint64_t number, HvdMark mark);

/* These need every member's HVD_POSTED. */
HvdStatus hvd_board_merge_headers(const HvdBoard *board, uint64_t number, HvdHeader *header);
void hvd_board_reduce(HvdBoard *board, uint64_t number, const HvdSlice *slice);

/* For the leader, after every member's HVD_REDUCED: the team's sum, to be replaced by the group's. */
char *hvd_board_sum(const HvdBoard *board, uint64_t number, const HvdSlice *slice);
void hvd_board_publish(HvdBoard *board, uint64_t number, const HvdHeader *header);

/* The index of the member that keeps the result from being ready, or -1. With a wire, a ready result comes
 * with the group's header. */
int hvd_board_awaited(const HvdBoard *board, uint64_t number, const HvdSlice *slice, HvdHeader *header);
void hvd_board_collect(HvdBoard *board, uint64_t number, const HvdSlice *slice);

/* Between two members and no wire, for three full slices in a row of one f32 or f64 sum: collects the oldest,
 * reduces the next and posts the third, in one pass. */
void hvd_board_relay(HvdBoard *board, uint64_t number, const HvdSlice *oldest);
