#include "shim/collective/exchange.h"

#include <string.h>
#include <sys/param.h>

enum { LINE = 64, HEADER = sizeof(HvdHeader) };

/* Chunks that are set aside differ by one element, and each gets the room of the longest. */
static size_t buffer_bytes(const HvdLayout *layout)
{
    return LINE + roundup(layout->slice_bytes + (size_t)layout->team_count * sizeof(uint16_t), LINE);
}

size_t hvd_exchange_footprint(const HvdLayout *layout)
{
    return 2 * buffer_bytes(layout) + roundup((size_t)layout->team_count * sizeof(void *), LINE);
}

void hvd_exchange_init(HvdExchange *exchange, const HvdLayout *layout, HvdWire *wire, int channel,
                       char *memory)
{
    *exchange = (HvdExchange){
        .layout = layout,
        .wire = wire,
        .channel = channel,
        .staging = memory + LINE,
        .inbox = memory + buffer_bytes(layout) + LINE,
        .sources = (const void **)(memory + 2 * buffer_bytes(layout)),
    };
}

static size_t bytes_of(const HvdExchange *exchange, size_t count)
{
    return count * hvd_type_size(exchange->wire_type);
}

/* Where the message of the current step lands. */
static char *landing(const HvdExchange *exchange)
{
    const HvdStep *step = &exchange->step;
    if (step->merge >= HVD_MERGE_KEEP)
        return exchange->inbox + bytes_of(exchange, (size_t)step->from * step->receive.count);
    if (step->merge == HVD_MERGE_REPLACE && !exchange->header)
        return exchange->data + bytes_of(exchange, step->receive.first);
    return exchange->inbox;
}

static void post_step(HvdExchange *exchange)
{
    const HvdStep *step = &exchange->step;
    const int *leaders = exchange->layout->leaders;
    HvdWire *wire = exchange->wire;
    size_t prefix = exchange->header ? HEADER : 0;
    /* The send comes first, so that between two ranks each one's request for a rendezvous is ahead of its
     * answer to the other's. Otherwise one answer can queue behind the data, and the two take turns. */
    if (step->to != HVD_NOBODY && (prefix || step->send.count)) {
        char *message = exchange->data + bytes_of(exchange, step->send.first);
        size_t bytes = bytes_of(exchange, step->send.count);
        if (prefix) {
            if (message != exchange->staging)
                memcpy(exchange->staging, message, bytes);
            message = memcpy(exchange->staging - prefix, exchange->header, prefix);
        }
        exchange->broken |= wire->ops->send(wire, leaders[step->to], exchange->channel, message,
                                            prefix + bytes, &exchange->sending) != HVD_OK;
    }
    if (step->from != HVD_NOBODY && (prefix || step->receive.count)) {
        /* With a header, take whatever a peer may send, so that a disagreement can be explained. */
        size_t capacity =
            prefix ? prefix + exchange->layout->doubling_bytes : bytes_of(exchange, step->receive.count);
        exchange->broken |=
            wire->ops->receive(wire, leaders[step->from], exchange->channel, landing(exchange) - prefix,
                               capacity, &exchange->receiving) != HVD_OK;
    }
}

static HvdStatus merge_step(HvdExchange *exchange)
{
    const HvdLayout *layout = exchange->layout;
    const HvdStep *step = &exchange->step;
    char *mine = exchange->data + bytes_of(exchange, step->receive.first), *theirs = landing(exchange);
    size_t bytes = bytes_of(exchange, step->receive.count);
    if (exchange->header && hvd_header_merge(exchange->header, (const HvdHeader *)(theirs - HEADER),
                                             layout->ids[layout->leaders[step->from]]) != HVD_OK)
        return HVD_FAILED;

    HvdReduction reduction = {mine, NULL, exchange->sources, 2, step->receive.count};
    switch (step->merge) {
    case HVD_MERGE_REPLACE:
        if (theirs != mine)
            memcpy(mine, theirs, bytes);
        return HVD_OK;
    case HVD_MERGE_KEEP:
        return HVD_OK;
    case HVD_MERGE_ALL:
        reduction.source_count = layout->team_count;
        for (int team = 0; team < layout->team_count; team++)
            exchange->sources[team] =
                team == layout->team_index ? mine : exchange->inbox + (size_t)team * bytes;
        break;
    default:
        exchange->sources[step->merge == HVD_MERGE_THEIRS_FIRST] = mine;
        exchange->sources[step->merge == HVD_MERGE_MINE_FIRST] = theirs;
    }
    hvd_kernel_reduce(layout->kernels, exchange->wire_type, exchange->shape.op, &reduction);
    return HVD_OK;
}

static bool begin_step(HvdExchange *exchange, int index)
{
    const HvdLayout *layout = exchange->layout;
    exchange->index = index;
    if (!exchange->schedule(layout->team_index, layout->team_count, exchange->count, index, &exchange->step))
        return false;
    post_step(exchange);
    return true;
}

void hvd_exchange_start(HvdExchange *exchange, HvdShape shape, char *data, HvdHeader *header)
{
    const HvdLayout *layout = exchange->layout;
    exchange->shape = shape;
    exchange->header = header;
    exchange->count = hvd_type_count(shape.type, shape.bytes);
    exchange->wire_type = shape.type == HVD_F32 && shape.op == HVD_SUM ? layout->fp32_sums_as : shape.type;
    exchange->result = data;
    exchange->data = exchange->staging;
    /* A rank's own values are rounded like those that it sends, so that all ranks end with the same bits. */
    if (exchange->wire_type != shape.type)
        hvd_kernel_narrow(layout->kernels, exchange->wire_type, exchange->staging, data, exchange->count);
    else
        exchange->data = data;

    if (shape.route == HVD_BY_RING)
        exchange->schedule =
            hvd_type_is_half(exchange->wire_type) ? hvd_schedule_ring_once : hvd_schedule_ring;
    else
        exchange->schedule = shape.route == HVD_BY_DOUBLING ? hvd_schedule_doubling : hvd_schedule_halving;
    begin_step(exchange, 0);
}

static bool ended(HvdExchange *exchange, HvdTransfer *transfer)
{
    HvdStatus status = *transfer ? exchange->wire->ops->test(exchange->wire, transfer) : HVD_OK;
    exchange->broken |= status == HVD_FAILED;
    return status == HVD_OK;
}

HvdStatus hvd_exchange_progress(HvdExchange *exchange, bool *moved)
{
    do {
        /* The send must end too, because merging may overwrite what it reads. */
        if (exchange->broken || !ended(exchange, &exchange->sending) ||
            !ended(exchange, &exchange->receiving))
            return HVD_PENDING;
        *moved = true;
        if (exchange->step.from != HVD_NOBODY && merge_step(exchange) != HVD_OK)
            return HVD_FAILED;
    } while (begin_step(exchange, exchange->index + 1));

    if (exchange->wire_type != exchange->shape.type)
        hvd_kernel_widen(exchange->layout->kernels, exchange->wire_type, exchange->result, exchange->data,
                         exchange->count);
    return HVD_OK;
}

int hvd_exchange_awaited(const HvdExchange *exchange)
{
    const HvdStep *step = &exchange->step;
    bool on_sender = step->to == HVD_NOBODY || (exchange->receiving && step->from != HVD_NOBODY);
    return exchange->layout->leaders[on_sender ? step->from : step->to];
}
