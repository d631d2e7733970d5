/* The inter-node allreduce: reduces one chunk among the nodes' leaders, over the network. */
#pragma once

#include "shim/collective/chunk.h"
#include "shim/collective/header.h"
#include "shim/collective/net/schedule.h"
#include "shim/transport/transport.h"

typedef struct {
    const HvdTopology *topology;
    HvdTransport *transport;
    int channel;
    char *staging, *inbox; /* each has room for a header before it */
    const void **sources;

    HvdShape shape;
    HvdHeader *header;
    HvdRounding rounding; /* set by the caller, for a chunk without a header */
    char *result, *data;  /* `data` is `result`, or its copy in `staging` */
    HvdType network_type;
    size_t count;
    HvdSchedule *schedule;
    HvdStep step;
    int index;
    HvdTransfer sending, receiving;
    bool broken;
} HvdInternode;

/* The memory that hvd_internode_init needs, a multiple of 64. */
size_t hvd_internode_footprint(const HvdTopology *topology);
void hvd_internode_init(HvdInternode *internode, const HvdTopology *topology, HvdTransport *transport,
                        int channel, char *memory);

/* Reduces `data` in place. A chunk that goes by doubling may have a header, which is merged too. */
void hvd_internode_start(HvdInternode *internode, HvdShape shape, char *data, HvdHeader *header);

/* A failed transfer sets `broken` and stays pending. It may only be the effect of a disagreement that an
 * earlier chunk is about to explain, so the caller decides when to give up. */
HvdStatus hvd_internode_progress(HvdInternode *internode, bool *moved);

/* The group rank that the current step waits for. */
int hvd_internode_awaited(const HvdInternode *internode);
