/* Allgather and reduce-scatter, of blocks whose sizes may differ between the ranks. Both go in rounds. A
 * round moves one chunk of every block through a row of shared memory, where each team's chunks lie together.
 *
 *   allgather        copy in own chunk    ->                       exchange among leaders -> copy out all
 *   reduce-scatter   copy in every chunk  ->  sum the team's rows -> exchange among leaders -> sum own chunk
 *
 * The leaders exchange pairwise, in teams - 1 steps, so a byte reaches each host that needs it once. Sums are
 * in rank order within a team, and then in the order of the teams.
 *
 * Rounds alternate between two banks. A member that ends round r has seen all others begin it, so nobody
 * still reads the bank of round r - 1. Nothing here waits: the caller keeps calling hvd_blocks_progress. */
#pragma once

#include "shim/collective/layout.h"
#include "shim/transport/wire.h"

typedef struct {
    const void *input; /* of an allgather, this rank's block; of a reduce-scatter, all blocks in rank order */
    void *output;      /* the other of those two */
    const int64_t *counts; /* the elements of each rank's block; the same on all ranks */
    HvdType type;
    bool reduces;
} HvdBlockCall;

typedef struct HvdBlocks HvdBlocks;

/* The zeroed memory that a team shares. */
size_t hvd_blocks_shared_bytes(const HvdLayout *layout, int size);

/* `hosts` is as for hvd_layout_init. NULL if memory ran out. The caller frees the result. */
HvdBlocks *hvd_blocks_create(const HvdLayout *layout, int size, const int *hosts, char *shared, HvdWire *wire,
                             int channel);

void hvd_blocks_start(HvdBlocks *blocks, const HvdBlockCall *call);

/* Sets *moved if anything happened. HVD_FAILED, which is not logged, means that a transfer has failed. */
HvdStatus hvd_blocks_progress(HvdBlocks *blocks, bool *moved);

/* The rank in the group that it waits for, or -1. */
int hvd_blocks_awaited(const HvdBlocks *blocks);
