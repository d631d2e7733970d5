/* Fusion of posted tensors.
 *
 * Ranks post the same sequence at different times. In a round, each says how many tensors it holds, and the
 * smallest number is then cut into batches by a rule that is the same everywhere. A wait, a full buffer and
 * the timer only decide when a rank joins a round, never what is in it.
 *
 * This cannot deadlock. A rank joins within cycle_time of holding one tensor, whatever its program does next.
 * So a round needs nothing but that every rank posts the oldest tensor, which that tensor needs anyway.
 *
 * When the cache foresees the batch, the round rides on the batch's own first slice, and costs no message. */
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/engine/internal.h"

#include <sys/param.h>

typedef struct {
    HvdHeader header;
    size_t count;
} Batch;

/* The longest run, of at most `limit` tensors, that fits the threshold. A larger tensor goes alone. */
static Batch measure(const HvdGroup *group, size_t limit)
{
    Batch batch = {0};
    size_t bytes = 0, threshold = (size_t)group->fusion.gear.setting.values[HVD_BY_THRESHOLD];
    for (const HvdTensor *tensor = group->fusion.backlog.head; tensor && batch.count < limit;
         tensor = tensor->next_posted) {
        bytes += hvd_tensor_bytes(tensor);
        if (batch.count && bytes > threshold)
            break;
        hvd_header_add(&batch.header, tensor);
        batch.count++;
    }
    return batch;
}

static void start(HvdGroup *group, HvdFusionPhase phase, Batch *batch, const HvdOpening *guess)
{
    HvdFusion *fusion = &group->fusion;
    batch->header.order = hvd_group_order(group);
    fusion->is_traced = !hvd_tracing;
    fusion->phase = phase;
    fusion->running = batch->count;
    HvdTensor *tensors = hvd_slice_arrange(fusion->lane.layout, fusion->backlog.head, batch->count);
    hvd_lane_start(&fusion->lane, tensors, &batch->header, guess);
}

static void start_round(HvdGroup *group)
{
    HvdFusion *fusion = &group->fusion;
    const HvdForecast *forecast = hvd_cache_forecast(&fusion->cache);
    Batch batch = {0};
    hvd_trace(HVD_TRACK_CYCLES, HVD_PHASE_CYCLE, 0);
    if (forecast) {
        batch = measure(group, forecast->tensors);
        if (batch.header.key != forecast->header.key) {
            batch = (Batch){forecast->header, 0};
            batch.header.veto = true;
        }
    }
    batch.header.least = (uint32_t)MIN(fusion->backlog.count, UINT32_MAX);
    start(group, HVD_FUSION_AGREEING, &batch, forecast ? &forecast->opening : NULL);
}

static HvdStatus end_round(HvdGroup *group)
{
    HvdFusion *fusion = &group->fusion;
    fusion->agreed = fusion->lane.header.least;
    if (fusion->lane.header.veto)
        fusion->running = 0;
    hvd_count(&group->engine->agreements, 1);
    hvd_count(&group->engine->cache_hits, fusion->running > 0);
    /* Learn the batch that could have been, or a small forecast would keep coming true and undo fusion. */
    Batch best = measure(group, fusion->agreed);
    return hvd_cache_learn(&fusion->cache, fusion->lane.layout, &best.header, fusion->backlog.head,
                           best.count);
}

void hvd_fusion_finish(HvdGroup *group, size_t count, HvdStatus status)
{
    HvdQueue *backlog = &group->fusion.backlog;
    /* Count first: whoever sees a tensor done may read the totals. */
    size_t bytes = 0;
    const HvdTensor *counted = backlog->head;
    for (size_t i = 0; i < count; i++, counted = counted->next_posted)
        bytes += hvd_tensor_bytes(counted);
    if (status == HVD_OK) {
        hvd_count_collective(group->engine, count, bytes);
        hvd_log(HVD_TRACE, "one collective reduced %zu nonblocking calls, %zu bytes", count, bytes);
    }
    backlog->count -= count;
    backlog->bytes -= bytes;
    for (size_t i = 0; i < count; i++) {
        HvdTensor *tensor = backlog->head;
        backlog->head = tensor->next_posted;
        tensor->done(tensor, status);
    }
    atomic_fetch_sub(&group->engine->undone, count);
}

static bool start_next(HvdGroup *group, bool hurry, int64_t *due)
{
    HvdFusion *fusion = &group->fusion;
    const int64_t *setting = fusion->gear.setting.values;
    if (fusion->agreed) {
        Batch batch = measure(group, fusion->agreed);
        start(group, HVD_FUSION_REDUCING, &batch, NULL);
        return true;
    }
    int64_t deadline = fusion->backlog.since + setting[HVD_BY_CYCLE_TIME];
    if (!hurry && fusion->backlog.bytes < (size_t)setting[HVD_BY_THRESHOLD] && hvd_now() < deadline) {
        *due = deadline;
        return false;
    }
    start_round(group);
    return true;
}

static void trace_batch(HvdFusion *fusion)
{
    const HvdTensor *tensor = fusion->backlog.head;
    for (size_t i = 0; i < fusion->running; i++, tensor = tensor->next_posted)
        hvd_trace(tensor->track, HVD_PHASE_ALLREDUCE, hvd_tensor_bytes(tensor));
    fusion->is_traced = true;
}

/* What the cache has learnt holds only for the old setting. */
static HvdStatus retune(HvdGroup *group)
{
    HvdFusion *fusion = &group->fusion;
    HvdStatus status = hvd_gear_shift(group, &fusion->gear, &fusion->lane);
    const int64_t *setting = fusion->gear.setting.values;
    hvd_cache_destroy(&fusion->cache);
    fusion->cache = (HvdCache){.capacity = (size_t)setting[HVD_BY_CACHE]};
    hvd_progress_pace(group->engine, setting[HVD_BY_THRESHOLD], setting[HVD_BY_CYCLE_TIME]);
    return status;
}

HvdStatus hvd_fusion_progress(HvdGroup *group, bool hurry, bool *moved, int64_t *due)
{
    HvdFusion *fusion = &group->fusion;
    /* Go on to the next collective at once, so that one MPI_Test finishes all that can be finished. */
    while (fusion->backlog.count) {
        if (fusion->phase == HVD_FUSION_IDLE && !start_next(group, hurry, due))
            return HVD_PENDING;
        HvdStatus status = hvd_lane_progress(&fusion->lane, moved);
        if (!fusion->is_traced && (fusion->phase == HVD_FUSION_REDUCING || hvd_lane_is_agreed(&fusion->lane)))
            trace_batch(fusion);
        if (status == HVD_OK && fusion->phase == HVD_FUSION_AGREEING)
            status = end_round(group);
        if (status == HVD_OK && fusion->lane.header.order != fusion->gear.order)
            status = retune(group);
        if (status != HVD_OK)
            return status;
        fusion->phase = HVD_FUSION_IDLE;
        fusion->agreed -= fusion->running;
        if (fusion->running)
            hvd_fusion_finish(group, fusion->running, HVD_OK);
    }
    return HVD_OK;
}
