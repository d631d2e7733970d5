/* The allreduce of one slice among the leaders, over the wire. */
#pragma once

#include "shim/collective/header.h"
#include "shim/collective/schedule.h"
#include "shim/collective/slice.h"
#include "shim/transport/wire.h"

typedef struct {
    const HvdLayout *layout;
    HvdWire *wire;
    int channel;
    char *staging, *inbox; /* each has room for a header before it */
    const void **sources;

    HvdShape shape;
    HvdHeader *header;
    char *result, *data; /* `data` is `result`, or its copy in `staging` */
    HvdType wire_type;
    size_t count;
    HvdSchedule *schedule;
    HvdStep step;
    int index;
    HvdTransfer sending, receiving;
    bool broken;
} HvdExchange;

/* The memory that hvd_exchange_init needs, a multiple of 64. */
size_t hvd_exchange_footprint(const HvdLayout *layout);
void hvd_exchange_init(HvdExchange *exchange, const HvdLayout *layout, HvdWire *wire, int channel,
                       char *memory);

/* Reduces `data` in place. A slice that goes by doubling may have a header, which is merged too. */
void hvd_exchange_start(HvdExchange *exchange, HvdShape shape, char *data, HvdHeader *header);

/* A failed transfer sets `broken` and stays pending. It may only be the effect of a disagreement that an
 * earlier slice is about to explain, so the caller decides when to give up. */
HvdStatus hvd_exchange_progress(HvdExchange *exchange, bool *moved);

/* The rank in the group that the current step waits for. */
int hvd_exchange_awaited(const HvdExchange *exchange);
