/* Messages between the ranks of one group. No operation waits, except that `greet` may. Messages from one
 * rank on one channel arrive in order, and different threads may use different channels at once. */
#pragma once

#include "shim/base/status.h"

#include <stdbool.h>
#include <stddef.h>

enum { HVD_WIRE_CHANNELS = 32 };

typedef struct HvdWire HvdWire;

/* An operation in progress. NULL once it has ended. */
typedef void *HvdTransfer;

/* Failures are left for the caller to log: only it knows whether one follows from another. */
typedef struct {
    /* Gathers `size` bytes from every rank into `all`. It comes first, and must end before any send. A wire
     * for ranks that must share memory has only `greet`, which waits and can be repeated, and `destroy`. */
    HvdStatus (*greet)(HvdWire *wire, const void *mine, void *all, size_t size);
    HvdStatus (*greeted)(HvdWire *wire);
    HvdStatus (*send)(HvdWire *wire, int peer, int channel, const void *data, size_t size,
                      HvdTransfer *transfer);
    HvdStatus (*receive)(HvdWire *wire, int peer, int channel, void *data, size_t capacity,
                         HvdTransfer *transfer);
    HvdStatus (*test)(HvdWire *wire, HvdTransfer *transfer);
    void (*destroy)(HvdWire *wire);
} HvdWireOps;

struct HvdWire {
    const HvdWireOps *ops;
    bool is_expected_to_fail; /* so the loss of a peer is not logged */
    bool likes_long_messages; /* even short ones need a rendezvous; the same on all ranks */
};
