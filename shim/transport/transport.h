/* The transport: point-to-point messages between the ranks of one group. No operation blocks, except that
 * `start_bootstrap` may. Messages from one rank on one channel arrive in order, and different threads may use
 * different channels at once. */
#pragma once

#include "shim/base/log.h"
#include "shim/base/status.h"

#include <stdbool.h>
#include <stddef.h>

enum { HVD_TRANSPORT_CHANNELS = 32 };

typedef struct HvdTransport HvdTransport;

/* An operation in progress. NULL once it has ended. */
typedef void *HvdTransfer;

/* The caller logs failures, because only it knows whether a failure is the result of an earlier one. */
typedef struct {
    /* The bootstrap allgather: gathers `size` bytes from every rank into `all`. It must end before any send.
     * A transport for ranks that must share memory has only `destroy` and `start_bootstrap`, which then
     * blocks and can be repeated. */
    HvdStatus (*start_bootstrap)(HvdTransport *transport, const void *mine, void *all, size_t size);
    HvdStatus (*bootstrapped)(HvdTransport *transport);
    HvdStatus (*send)(HvdTransport *transport, int peer, int channel, const void *data, size_t size,
                      HvdTransfer *transfer);
    HvdStatus (*receive)(HvdTransport *transport, int peer, int channel, void *data, size_t capacity,
                         HvdTransfer *transfer);
    HvdStatus (*test)(HvdTransport *transport, HvdTransfer *transfer);
    void (*destroy)(HvdTransport *transport);
} HvdTransportOps;

struct HvdTransport {
    const HvdTransportOps *ops;
    bool (*may_lose_peers)(void); /* while it returns true, the loss of a peer is not logged; may be NULL */
    bool likes_long_messages;     /* even short messages need a rendezvous; the same on all ranks */
};

static inline HvdLogLevel hvd_transport_loss_level(const HvdTransport *transport)
{
    return transport->may_lose_peers && transport->may_lose_peers() ? HVD_DEBUG : HVD_FATAL;
}
