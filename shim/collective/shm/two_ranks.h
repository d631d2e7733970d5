/* A blocking allreduce between two ranks that share memory. Each hands the other all its data, piece by
 * piece, and reduces all of it: one hand-over, and S bytes each way.
 *
 *   slot   a0 -> b2 -> a4 ...     a rank writes its piece n + 2 over the peer's piece n as it reads that,
 *   slot   b0 -> a2 -> b4 ...     so a cache line carries data each time that it changes cores
 *
 * Odd pieces have two more slots. Piece numbers run on across calls, so slots need no handshake. */
#pragma once

#include "shim/collective/header.h"
#include "shim/kernel/kernel.h"

enum { HVD_PAIR_PIECE_BYTES = 16384, HVD_PAIR_SHARED_BYTES = 4 * HVD_PAIR_PIECE_BYTES + 8192 };

/* Above this the data comes from memory and not from a cache, and the shared-memory allreduce is faster. */
enum { HVD_PAIR_MOST_BYTES = 4 << 20 };

typedef struct {
    const HvdKernels *kernels;
    char *shared; /* HVD_PAIR_SHARED_BYTES of zeros */
    int index, peer_id;
    uint64_t posted, reduced; /* pieces */

    /* The current call. */
    const HvdTensor *tensor;
    HvdHeader *header;
    size_t bytes, done;
    uint8_t skew;
} HvdPair;

/* Starts a call that merges the header, and reduces the tensor. `bytes` is the tensor's size, or 0 for the
 * header alone. */
void hvd_pair_start(HvdPair *pair, const HvdTensor *tensor, size_t bytes, HvdHeader *header);

/* Does not wait. Sets *moved if anything happened. */
HvdStatus hvd_pair_progress(HvdPair *pair, bool *moved);

bool hvd_pair_awaits_peer(const HvdPair *pair);
