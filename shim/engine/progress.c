/* Advances posted tensors, in a caller that waits for them, and otherwise in the progress thread. */
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/base/thread.h"
#include "shim/engine/internal.h"

#include <string.h>
#include <sys/param.h>

/* The thread often shares a core with the program, so it spins only briefly for a peer. */
#define SPIN_TIME (30 * HVD_MICROSECOND)
#define LONGEST_NAP HVD_MILLISECOND
/* Waking the thread for each post would cost more than a small allreduce. So it wakes up periodically for
 * this long after the last post. */
#define TICK_TIME (200 * HVD_MILLISECOND)

/* MPI may run callbacks inside our calls to it, and those may call the shim again. */
static HVD_TLS bool driving;
static HVD_TLS bool is_progress_thread;

/* Groups that are never freed, because transfers of theirs may still write into their buffers. */
static HvdGroup *_Atomic failed_groups;

static void enqueue(HvdQueue *queue, HvdTensor *tensor)
{
    tensor->next_posted = NULL;
    *(queue->count++ ? &queue->tail->next_posted : &queue->head) = tensor;
    queue->tail = tensor;
    queue->bytes += hvd_tensor_bytes(tensor);
}

static void activate(HvdGroup *group)
{
    if (group->is_active)
        return;
    group->is_active = true;
    group->next_active = group->engine->active;
    group->engine->active = group;
}

static void drain_inbox(HvdEngine *engine)
{
    if (!atomic_load_explicit(&engine->has_input, memory_order_relaxed))
        return;
    pthread_mutex_lock(&engine->inbox_lock);
    HvdQueue posted = engine->inbox;
    HvdGroup *closed = engine->closed;
    engine->inbox = (HvdQueue){0};
    engine->closed = NULL;
    atomic_store_explicit(&engine->has_input, false, memory_order_relaxed);
    pthread_mutex_unlock(&engine->inbox_lock);
    for (HvdTensor *tensor = posted.head, *next; tensor; tensor = next) {
        next = tensor->next_posted;
        HvdQueue *backlog = &tensor->group->fusion.backlog;
        if (!backlog->count)
            backlog->since = posted.since;
        enqueue(backlog, tensor);
        activate(tensor->group);
    }
    for (; closed; closed = closed->next_closed) {
        closed->closing = true;
        activate(closed);
    }
}

static void discard(HvdGroup *group)
{
    *group->link = group->next;
    if (group->next)
        group->next->link = group->link;
    if (!group->has_failed || !group->transport->ops->send || !hvd_group_spans_nodes(group)) {
        hvd_group_destroy(group);
        return;
    }
    hvd_group_depart(group);
    group->next = atomic_exchange(&failed_groups, group);
}

/* Returns HVD_PENDING while the group has work left. */
static HvdStatus advance(HvdGroup *group, bool hurry, bool *moved, int64_t *due)
{
    HvdFusion *fusion = &group->fusion;
    HvdStatus status = group->state == HVD_GROUP_BROKEN ? HVD_FAILED : HVD_OK;
    if (group->state < HVD_GROUP_READY)
        status = hvd_group_form(group, moved);
    if (status == HVD_OK)
        status = hvd_fusion_progress(group, hurry, moved, due);

    if (*moved || *due) {
        fusion->stall.since = 0;
        hvd_call_log_pulse(group->call_log, HVD_NONBLOCKING);
    } else if (status == HVD_PENDING) {
        const HvdPipeline *pipeline = group->state == HVD_GROUP_BOOTSTRAP ? NULL : &fusion->pipeline;
        if (hvd_stall_check(group, pipeline, &fusion->stall, hvd_now()) != HVD_OK)
            status = HVD_FAILED;
    }
    if (status == HVD_FAILED) {
        group->state = HVD_GROUP_BROKEN;
        group->has_failed = true;
        hvd_fusion_finish(group, fusion->backlog.count, HVD_FAILED);
    }
    return status;
}

static int64_t tick_of(const HvdEngine *engine)
{
    int64_t cycle = engine->cycle_time;
    return MAX(cycle, LONGEST_NAP / 10);
}

/* Under the drive lock. */
static bool advance_all(HvdEngine *engine, bool hurry, int64_t *due)
{
    bool keeps_off_transports = is_progress_thread && engine->is_thread_off_transports;
    driving = true;
    drain_inbox(engine);
    bool any_moved = false;
    int64_t earliest = INT64_MAX;
    for (HvdGroup **link = &engine->active, *group; (group = *link);) {
        bool moved = false;
        int64_t group_due = 0;
        if (keeps_off_transports && !hvd_group_is_local(group)) {
            engine->needs_caller = true;
            earliest = MIN(earliest, hvd_now() + MAX(tick_of(engine), LONGEST_NAP));
            link = &group->next_active;
        } else if (advance(group, hurry, &moved, &group_due) == HVD_PENDING) {
            earliest = MIN(earliest, group_due);
            link = &group->next_active;
        } else {
            *link = group->next_active;
            group->is_active = false;
            if (group->closing)
                discard(group);
        }
        any_moved |= moved;
    }
    driving = false;
    *due = earliest == INT64_MAX ? 0 : earliest;
    return any_moved;
}

bool hvd_progress_drive(HvdEngine *engine, bool hurry, int64_t *due)
{
    *due = 0;
    if (driving)
        return false;
    pthread_mutex_lock(&engine->drive_lock);
    bool moved = advance_all(engine, hurry, due);
    pthread_mutex_unlock(&engine->drive_lock);
    return moved;
}

bool hvd_engine_progress(HvdEngine *engine)
{
    /* Only try the lock: its holder may be waiting for a lock of the library that called us. */
    if (driving || !hvd_engine_busy(engine) || pthread_mutex_trylock(&engine->drive_lock))
        return false;
    atomic_store_explicit(&engine->needs_caller, false, memory_order_relaxed);
    bool moved = false;
    for (int64_t due = 0; advance_all(engine, false, &due);)
        moved = true;
    pthread_mutex_unlock(&engine->drive_lock);
    return moved;
}

void hvd_engine_keep_thread_off_transports(HvdEngine *engine)
{
    pthread_mutex_lock(&engine->drive_lock);
    engine->is_thread_off_transports = true;
    pthread_mutex_unlock(&engine->drive_lock);
}

bool hvd_is_progress_thread(void)
{
    return is_progress_thread;
}

void hvd_progress_adopt(HvdGroup *group)
{
    HvdEngine *engine = group->engine;
    pthread_mutex_lock(&engine->drive_lock);
    group->next = engine->groups;
    group->link = &engine->groups;
    if (group->next)
        group->next->link = &group->next;
    engine->groups = group;
    if (group->state != HVD_GROUP_READY)
        activate(group);
    pthread_mutex_unlock(&engine->drive_lock);
}

void hvd_group_close(HvdGroup *group)
{
    HvdEngine *engine = group->engine;
    pthread_mutex_lock(&engine->drive_lock);
    drain_inbox(engine);
    group->closing = true;
    if (!group->is_active)
        discard(group);
    pthread_mutex_unlock(&engine->drive_lock);
}

void hvd_group_close_later(HvdGroup *group)
{
    HvdEngine *engine = group->engine;
    pthread_mutex_lock(&engine->inbox_lock);
    group->next_closed = engine->closed;
    engine->closed = group;
    atomic_store_explicit(&engine->has_input, true, memory_order_relaxed);
    pthread_mutex_unlock(&engine->inbox_lock);
}

/* One iteration of the progress thread. Returns when to run the next, or 0 for at once. */
static int64_t take_turn(HvdEngine *engine, int64_t *last_move)
{
    int64_t tick = tick_of(engine), due = 0;
    bool needed = hvd_engine_busy(engine) && !atomic_load(&engine->helpers);
    bool moved = needed && hvd_progress_drive(engine, false, &due);
    int64_t now = hvd_now();
    if (moved || due || !needed)
        *last_move = now;
    /* A helper may leave work half done, which should not then wait for a long cycle. */
    if (!needed)
        return now + (hvd_engine_busy(engine) ? MIN(tick, LONGEST_NAP) : tick);
    if (due)
        return due;
    int64_t still = now - *last_move;
    return still < SPIN_TIME ? 0 : now + MIN(still / 2, LONGEST_NAP);
}

static void *run_thread(void *argument)
{
    HvdEngine *engine = argument;
    is_progress_thread = true;
    int64_t last_move = hvd_now();
    for (bool stopping = false; !stopping;) {
        int64_t next = take_turn(engine, &last_move);
        pthread_mutex_lock(&engine->inbox_lock);
        if (next && !engine->urgent && !engine->stopping) {
            engine->parked = !hvd_engine_busy(engine) && next - engine->last_post > TICK_TIME;
            struct timespec until = hvd_timespec(next);
            if (engine->parked)
                pthread_cond_wait(&engine->wake, &engine->inbox_lock);
            else
                pthread_cond_clockwait(&engine->wake, &engine->inbox_lock, CLOCK_MONOTONIC, &until);
        }
        engine->parked = engine->urgent = false;
        stopping = engine->stopping;
        pthread_mutex_unlock(&engine->inbox_lock);
    }
    return NULL;
}

static HvdStatus start_thread(HvdEngine *engine)
{
    int error = hvd_thread_start(&engine->thread, run_thread, engine);
    if (error) {
        hvd_log(HVD_FATAL, "cannot start the progress thread: %s; raise the limit on processes (ulimit -u)",
                strerror(error));
        return HVD_FAILED;
    }
    pthread_setname_np(engine->thread, "hvdshim");
    engine->started = true;
    return HVD_OK;
}

HvdStatus hvd_progress_submit(HvdEngine *engine, HvdTensor *tensor)
{
    pthread_mutex_lock(&engine->inbox_lock);
    HvdStatus status = engine->started ? HVD_OK : start_thread(engine);
    bool wake = false;
    if (status == HVD_OK) {
        if (!engine->inbox.count)
            engine->inbox.since = engine->last_post = hvd_now();
        enqueue(&engine->inbox, tensor);
        if (!atomic_fetch_add(&engine->undone, 1))
            engine->fresh_bytes = 0;
        engine->fresh_bytes += hvd_tensor_bytes(tensor);
        atomic_store_explicit(&engine->has_input, true, memory_order_relaxed);
        bool full = engine->fresh_bytes >= (size_t)engine->threshold;
        if (full)
            engine->fresh_bytes = 0;
        wake = !engine->urgent && (engine->parked || full);
        engine->urgent |= wake;
    }
    pthread_mutex_unlock(&engine->inbox_lock);
    if (wake)
        pthread_cond_signal(&engine->wake);
    return status;
}

/* Also wakes the progress thread, which may be asleep for a whole cycle of the old length. */
void hvd_progress_pace(HvdEngine *engine, int64_t threshold, int64_t cycle_time)
{
    pthread_mutex_lock(&engine->inbox_lock);
    engine->threshold = threshold;
    engine->cycle_time = cycle_time;
    engine->urgent = true;
    pthread_mutex_unlock(&engine->inbox_lock);
    pthread_cond_signal(&engine->wake);
}

void hvd_progress_stop(HvdEngine *engine)
{
    pthread_mutex_lock(&engine->inbox_lock);
    engine->stopping = true;
    pthread_mutex_unlock(&engine->inbox_lock);
    pthread_cond_signal(&engine->wake);
    if (engine->started)
        pthread_join(engine->thread, NULL);
    for (HvdGroup *group = engine->groups, *next; group; group = next) {
        next = group->next;
        /* An active group is never freed, because the transport may still write into its buffers. */
        if (group->is_active)
            hvd_group_depart(group);
        else
            discard(group);
    }
}
