/* Who advances posted tensors: a caller that waits for them, and otherwise the progress thread. */
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/base/thread.h"
#include "shim/engine/internal.h"

#include <string.h>
#include <sys/param.h>

/* The thread often shares a core with the program, so it spins only briefly for a peer. */
#define SPIN_TIME (30 * HVD_MICROSECOND)
#define LONGEST_NAP HVD_MILLISECOND
/* Waking the thread for each post would cost more than a small allreduce. It ticks while posts are this
 * recent. */
#define TICK_TIME (200 * HVD_MILLISECOND)

/* MPI may run callbacks inside our calls to it, and those may call the shim again. */
static HVD_TLS bool driving;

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

static void deliver_mail(HvdEngine *engine)
{
    if (!atomic_load_explicit(&engine->has_mail, memory_order_relaxed))
        return;
    pthread_mutex_lock(&engine->inbox_lock);
    HvdQueue mail = engine->inbox;
    HvdGroup *closed = engine->closed;
    engine->inbox = (HvdQueue){0};
    engine->closed = NULL;
    atomic_store_explicit(&engine->has_mail, false, memory_order_relaxed);
    pthread_mutex_unlock(&engine->inbox_lock);
    for (HvdTensor *tensor = mail.head, *next; tensor; tensor = next) {
        next = tensor->next_posted;
        HvdQueue *backlog = &tensor->group->fusion.backlog;
        if (!backlog->count)
            backlog->since = mail.since;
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
    hvd_group_destroy(group);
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
        hvd_ledger_pulse(group->ledger, HVD_NONBLOCKING);
    } else if (status == HVD_PENDING) {
        const HvdLane *lane = group->state == HVD_GROUP_GREETING ? NULL : &fusion->lane;
        if (hvd_stall_check(group, lane, &fusion->stall, hvd_now()) != HVD_OK)
            status = HVD_FAILED;
    }
    if (status == HVD_FAILED) {
        group->state = HVD_GROUP_BROKEN;
        hvd_fusion_finish(group, fusion->backlog.count, HVD_FAILED);
    }
    return status;
}

bool hvd_progress_drive(HvdEngine *engine, bool hurry, int64_t *due)
{
    *due = 0;
    if (driving)
        return false;
    driving = true;
    pthread_mutex_lock(&engine->drive_lock);
    deliver_mail(engine);
    bool any_moved = false;
    int64_t earliest = INT64_MAX;
    for (HvdGroup **link = &engine->active, *group; (group = *link);) {
        bool moved = false;
        int64_t group_due = 0;
        if (advance(group, hurry, &moved, &group_due) == HVD_PENDING) {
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
    pthread_mutex_unlock(&engine->drive_lock);
    driving = false;
    *due = earliest == INT64_MAX ? 0 : earliest;
    return any_moved;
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
    deliver_mail(engine);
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
    atomic_store_explicit(&engine->has_mail, true, memory_order_relaxed);
    pthread_mutex_unlock(&engine->inbox_lock);
}

/* One turn of the thread. Returns when to take the next. */
static int64_t take_turn(HvdEngine *engine, int64_t *last_move)
{
    int64_t cycle = engine->cycle_time, tick = MAX(cycle, LONGEST_NAP / 10), due = 0;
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
                pthread_cond_timedwait(&engine->wake, &engine->inbox_lock, &until);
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
        hvd_log(HVD_FATAL,
                "cannot start the progress thread: %s; set mpi_threads = off in [intercept] to do without",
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
        atomic_store_explicit(&engine->has_mail, true, memory_order_relaxed);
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

/* The thread may be asleep for a whole cycle of the old length. */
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
        /* The wire may still be writing into the buffers of an active group, so those are never freed. */
        if (group->is_active)
            hvd_group_depart(group);
        else
            discard(group);
    }
}
