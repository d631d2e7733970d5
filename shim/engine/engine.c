/* The engine's entry points, and how a caller waits in them. */
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/engine/internal.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

/* A peer that is running answers within these spins. After them the wait is worth a system call. */
enum { QUICK_SPINS = 64 };
/* Yielding sooner would give away a whole time slice whenever the core is shared with a busy thread. */
#define YIELD_AFTER (100 * HVD_MICROSECOND)

/* A peer this late is loading or saving, and the core is better left to its helpers. */
#define SLEEP_AFTER (10 * HVD_MILLISECOND)

int64_t hvd_engine_idle(const HvdEngine *engine, HvdPatience *patience)
{
    if (patience->spins < QUICK_SPINS) {
        patience->spins++;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#else
        __asm__ volatile("yield");
#endif
        return 0;
    }
    if (engine->nudge)
        engine->nudge();
    int64_t now = hvd_now();
    if (!patience->since)
        patience->since = now;
    else if (!engine->nudge && now - patience->since > SLEEP_AFTER)
        nanosleep(&(struct timespec){0, 50 * HVD_MICROSECOND}, NULL);
    else if (engine->polite || now - patience->since > YIELD_AFTER)
        sched_yield();
    return now;
}

/* A rank that always comes last never waits, and a loop of allreduces may be all that it calls while a peer
 * needs one of its other requests to advance. Nudging in every call would slow the small ones. */
static void nudge_now_and_then(HvdGroup *group)
{
    struct timespec tick;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &tick);
    if (!group->engine->nudge || (++group->calls % 32 && tick.tv_nsec == group->nudged_at))
        return;
    group->nudged_at = tick.tv_nsec;
    group->engine->nudge();
}

HvdEngine *hvd_engine_create(const HvdConfig *config, void (*nudge)(void))
{
    HvdEngine *engine = hvd_allocate(1, sizeof *engine);
    if (!engine)
        return NULL;
    engine->config = config;
    engine->nudge = nudge;
    engine->threshold = config->fusion_threshold;
    engine->cycle_time = config->fusion_cycle_time;
    pthread_mutex_init(&engine->inbox_lock, NULL);
    pthread_mutex_init(&engine->drive_lock, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&engine->wake, &monotonic);
    pthread_condattr_destroy(&monotonic);
    return engine;
}

void hvd_engine_be_polite(HvdEngine *engine)
{
    engine->polite = true;
}

void hvd_engine_destroy(HvdEngine *engine)
{
    hvd_progress_stop(engine);
    if (hvd_engine_busy(engine))
        hvd_log(HVD_WARNING, "the program ends without having waited for %zu nonblocking allreduces",
                (size_t)engine->undone);
    pthread_cond_destroy(&engine->wake);
    pthread_mutex_destroy(&engine->drive_lock);
    pthread_mutex_destroy(&engine->inbox_lock);
    free(engine->tuner);
    free(engine);
}

HvdTotals hvd_engine_totals(HvdEngine *engine)
{
    return (HvdTotals){engine->tensors, engine->bytes, engine->collectives, engine->agreements,
                       engine->cache_hits};
}

size_t hvd_engine_charge(HvdEngine *engine, size_t bytes)
{
    return atomic_fetch_add(&engine->reserved, bytes) + bytes;
}

bool hvd_engine_busy(HvdEngine *engine)
{
    return atomic_load(&engine->undone) != 0;
}

void hvd_engine_poll(HvdEngine *engine)
{
    int64_t due = 0;
    atomic_fetch_add(&engine->helpers, 1);
    while (hvd_progress_drive(engine, true, &due) && hvd_engine_busy(engine))
        continue;
    atomic_fetch_sub(&engine->helpers, 1);
}

/* Drives until `finished`, or until no tensor is left if `while_busy`. Returns whether it finished. */
static bool help(HvdEngine *engine, bool while_busy, bool (*finished)(void *context), void *context)
{
    HvdPatience patience = {0};
    bool done = false;
    int64_t due = 0;
    atomic_fetch_add(&engine->helpers, 1);
    while (!done && (!while_busy || hvd_engine_busy(engine))) {
        size_t undone = atomic_load(&engine->undone);
        bool moved = hvd_progress_drive(engine, true, &due);
        if (moved)
            patience = (HvdPatience){0};
        /* Asking can be as slow as a step, so ask when a tensor has ended or there is nothing else to do. */
        if (atomic_load(&engine->undone) != undone || (!moved && hvd_engine_idle(engine, &patience)) ||
            !while_busy)
            done = finished(context);
    }
    atomic_fetch_sub(&engine->helpers, 1);
    return done;
}

bool hvd_engine_work_until(HvdEngine *engine, bool (*finished)(void *context), void *context)
{
    if (finished(context))
        return true;
    int64_t start = hvd_wait_begin();
    bool done = help(engine, true, finished, context);
    hvd_wait_end(start);
    return done;
}

HvdGroup *hvd_group_open(HvdEngine *engine, const HvdMembers *members, HvdWire *wire)
{
    HvdGroup *group = hvd_group_create(engine, members, wire);
    if (!group)
        return NULL;
    /* Such a wire's greetings wait, and may throw, so they must not run under the engine's lock. */
    for (bool moved = false; !wire->ops->send && group->state < HVD_GROUP_READY;)
        if (hvd_group_form(group, &moved) == HVD_FAILED)
            group->state = HVD_GROUP_BROKEN;
    hvd_progress_adopt(group);
    return group;
}

static bool is_settled(void *group)
{
    return atomic_load_explicit(&((HvdGroup *)group)->state, memory_order_acquire) >= HVD_GROUP_READY;
}

HvdStatus hvd_group_settle(HvdGroup *group)
{
    if (!is_settled(group))
        help(group->engine, false, is_settled, group);
    if (group->state != HVD_GROUP_READY)
        return HVD_FAILED;
    return group->lean && !group->wire->ops->send ? HVD_DECLINED : HVD_OK;
}

void hvd_group_set_timeout(HvdGroup *group, int64_t timeout)
{
    group->timeout = timeout;
}

void hvd_group_expect_losses(HvdGroup *group, bool (*is_alarmed)(void))
{
    group->wire->is_expected_to_fail = true;
    group->is_alarmed = is_alarmed;
}

const HvdFailure *hvd_group_failure(const HvdGroup *group)
{
    return &group->failure;
}

static HvdStatus run_blocking(HvdGroup *group, HvdTensor *tensor)
{
    HvdEngine *engine = group->engine;
    HvdHeader header = {.order = hvd_group_order(group)};
    HvdTrack negotiating = tensor->track;
    hvd_header_add(&header, tensor);
    tensor->next_packed = NULL;
    hvd_lane_start(&group->blocking, tensor, &header, NULL);
    HvdPatience patience = {0};
    HvdStall stall = {0};
    for (;;) {
        bool moved = false;
        HvdStatus status = hvd_lane_progress(&group->blocking, &moved);
        if (negotiating && hvd_lane_is_agreed(&group->blocking)) {
            hvd_trace(negotiating, HVD_PHASE_ALLREDUCE, hvd_tensor_bytes(tensor));
            negotiating = 0;
        }
        if (status == HVD_OK && group->blocking.header.order != group->gear.order)
            return hvd_gear_shift(group, &group->gear, &group->blocking);
        if (status != HVD_PENDING)
            return status;
        if (moved) {
            hvd_ledger_pulse(group->ledger, HVD_BLOCKING);
            patience = (HvdPatience){0};
            stall.since = 0;
            continue;
        }
        int64_t now = hvd_engine_idle(engine, &patience);
        /* The peer that we wait for may itself be waiting for something that we posted. */
        if (now && hvd_engine_busy(engine))
            hvd_engine_poll(engine);
        if (now && group->is_alarmed && group->is_alarmed())
            return HVD_FAILED;
        if (now && hvd_stall_check(group, &group->blocking, &stall, now) != HVD_OK)
            return HVD_FAILED;
    }
}

HvdStatus hvd_allreduce(HvdGroup *group, HvdTensor *tensor)
{
    HvdStatus status = hvd_group_settle(group);
    if (status != HVD_OK)
        return status;
    if (group->lean)
        return HVD_DECLINED;
    if (group->engine->tuner)
        hvd_tuner_note(group, tensor, false);
    if (group->size > 1)
        status = run_blocking(group, tensor);
    else if (tensor->output != tensor->input)
        memcpy(tensor->output, tensor->input, hvd_tensor_bytes(tensor));
    if (status == HVD_OK)
        hvd_count_collective(group->engine, 1, hvd_tensor_bytes(tensor));
    nudge_now_and_then(group);
    return status;
}

HvdStatus hvd_allreduce_post(HvdGroup *group, HvdTensor *tensor)
{
    tensor->group = group;
    if (group->size == 1) {
        tensor->done(tensor, hvd_allreduce(group, tensor));
        return HVD_OK;
    }
    if (group->engine->tuner)
        hvd_tuner_note(group, tensor, true);
    if (!hvd_engine_busy(group->engine))
        nudge_now_and_then(group);
    return hvd_progress_submit(group->engine, tensor);
}
