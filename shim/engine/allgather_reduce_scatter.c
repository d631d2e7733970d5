/* Allgather and reduce-scatter on a group. Few programs need them, so their memory is set up on first use. */
#include "shim/base/log.h"
#include "shim/engine/internal.h"

#include <stdlib.h>

static HvdStatus reduce_bytes(HvdGroup *group, void *data, size_t bytes, HvdOp op)
{
    return hvd_allreduce(
        group, &(HvdTensor){.input = data, .output = data, .count = bytes, .type = HVD_U8, .op = op});
}

/* `offers` has room for each team's. */
static HvdStatus share_memory(HvdGroup *group, HvdSegmentOffer *offers)
{
    const HvdLayout *layout = &group->layout;
    size_t bytes = hvd_blocks_shared_bytes(layout, group->size);
    HvdSegmentOffer *offer = &offers[layout->team_index];
    const char *problem = layout->member_index ? NULL : hvd_segment_offer(offer, bytes);
    HvdStatus status = reduce_bytes(group, offers, (size_t)layout->team_count * sizeof *offers, HVD_SUM);
    if (status == HVD_OK && !problem)
        problem = hvd_segment_attach(&group->blocks_segment, offer, bytes);
    uint8_t attached = !problem;
    if (status == HVD_OK)
        status = reduce_bytes(group, &attached, 1, HVD_MIN);
    if (!layout->member_index)
        hvd_segment_withdraw(offer);
    if (problem)
        hvd_log(HVD_FATAL, "no shared memory for allgather and reduce-scatter: %s", problem);
    return status == HVD_OK && !attached ? HVD_FAILED : status;
}

static HvdStatus set_up(HvdGroup *group)
{
    HvdSegmentOffer *offers = hvd_allocate((size_t)group->size, sizeof *offers);
    HvdStatus status = offers ? share_memory(group, offers) : HVD_FAILED;
    free(offers);
    if (status != HVD_OK)
        return status;
    group->blocks = hvd_blocks_create(&group->layout, group->size, group->hosts, group->blocks_segment.base,
                                      group->wire, HVD_BLOCKS_CHANNEL);
    return group->blocks ? HVD_OK : HVD_FAILED;
}

static HvdStatus run(HvdGroup *group, const HvdBlockCall *call)
{
    HvdStatus status = hvd_group_settle(group);
    size_t count = 0;
    for (int rank = 0; rank < group->size; rank++)
        count += (size_t)call->counts[rank];
    if (status != HVD_OK || !count)
        return status;
    if (group->size == 1)
        return hvd_allreduce(
            group, &(HvdTensor){.input = call->input, .output = call->output, count, call->type, HVD_SUM});
    if (!group->blocks && (status = set_up(group)) != HVD_OK)
        return status;
    hvd_blocks_start(group->blocks, call);
    HvdPatience patience = {0};
    HvdStall stall = {0};
    for (bool moved = false; (status = hvd_blocks_progress(group->blocks, &moved)) == HVD_PENDING;
         moved = false) {
        if (moved) {
            hvd_ledger_pulse(group->ledger, HVD_BLOCKING);
            patience = (HvdPatience){0};
            stall.since = 0;
            continue;
        }
        int64_t now = hvd_engine_idle(group->engine, &patience);
        if (now && hvd_engine_busy(group->engine))
            hvd_engine_poll(group->engine);
        if (now && hvd_stall_check_blocks(group, &stall, now) != HVD_OK)
            return HVD_FAILED;
    }
    if (status == HVD_OK)
        hvd_count_collective(group->engine, 1, count * hvd_type_size(call->type));
    else
        hvd_log(HVD_FATAL, "a transfer with rank %d failed; it has died, or the network has",
                group->ids[hvd_blocks_awaited(group->blocks)]);
    return status;
}

HvdStatus hvd_allgather(HvdGroup *group, const void *own, void *all, const int64_t *counts, HvdType type)
{
    return run(group, &(HvdBlockCall){own, all, counts, type, .reduces = false});
}

HvdStatus hvd_reduce_scatter(HvdGroup *group, const void *all, void *own, const int64_t *counts, HvdType type)
{
    return run(group, &(HvdBlockCall){all, own, counts, type, .reduces = true});
}
