/* What the files of the engine share. */
#pragma once

#include "shim/collective/blocks.h"
#include "shim/collective/lane.h"
#include "shim/engine/cache.h"
#include "shim/engine/tuning.h"
#include "shim/transport/segment.h"

#include <pthread.h>
#include <stdatomic.h>

/* Tensors in the order of posting. */
typedef struct {
    HvdTensor *head, *tail;
    size_t count, bytes;
    int64_t since; /* when the oldest was posted, or earlier */
} HvdQueue;

typedef struct HvdTuner HvdTuner;

struct HvdEngine {
    const HvdConfig *config;
    void (*nudge)(void);
    bool polite;
    HvdTuner *tuner;                       /* on the rank that tunes */
    _Atomic uint16_t order;                /* its choice */
    _Atomic int64_t threshold, cycle_time; /* for waking the thread; each group has its own */
    _Atomic uint64_t tensors, bytes, collectives, agreements, cache_hits;
    _Atomic size_t reserved; /* against [engine] memory_limit */
    _Atomic size_t undone;   /* posted tensors */
    _Atomic int helpers;     /* callers that are doing the progress thread's work */

    /* Posting takes only this lock, so it never waits for a reduction. */
    pthread_mutex_t inbox_lock;
    HvdQueue inbox;
    HvdGroup *closed;
    _Atomic bool has_mail;
    pthread_cond_t wake;
    pthread_t thread;
    bool started, parked, urgent, stopping;
    int64_t last_post;
    size_t fresh_bytes; /* posted since the engine was idle, or the thread was woken for a full buffer */

    /* Held to advance any group, except for its blocking lane. Taken before inbox_lock. */
    pthread_mutex_t drive_lock;
    HvdGroup *groups, *active;
};

/* What a rank tells the others when a group forms. */
typedef struct {
    HvdSegmentOffer offer;
    int32_t pid, has_room;
} HvdCard;

typedef enum { HVD_GROUP_GREETING, HVD_GROUP_VOTING, HVD_GROUP_READY, HVD_GROUP_BROKEN } HvdGroupState;

/* How long a lane has stood still. Starts as zeros, and is zeroed whenever the lane moves. */
typedef struct {
    int64_t since, next_check;
} HvdStall;

/* The setting that a lane runs with. */
typedef struct {
    uint16_t order;
    HvdSetting setting;
    HvdLayout layout, flat_layout;
    HvdLane spare; /* for the layout that is not in use */
    int first_channel;
} HvdGear;

typedef enum { HVD_FUSION_IDLE, HVD_FUSION_AGREEING, HVD_FUSION_REDUCING } HvdFusionPhase;

typedef struct {
    HvdLane lane;
    HvdGear gear;
    HvdFusionPhase phase;
    bool is_traced; /* the running tensors are past negotiation in the timeline */
    HvdQueue backlog;
    size_t agreed;  /* how many of the backlog every rank is known to have */
    size_t running; /* how many of it are in the lane */
    HvdCache cache;
    HvdStall stall;
} HvdFusion;

struct HvdGroup {
    HvdEngine *engine;
    HvdWire *wire;
    HvdLedger *ledger;
    int rank, size;
    int *ids, *hosts;
    _Atomic HvdGroupState state;
    HvdCard card, *cards;
    HvdLayout layout, lean_layout;
    HvdSegment segment;
    size_t reserved;
    bool lean; /* fell back on lean_layout */
    unsigned calls;
    long nudged_at;
    int64_t timeout;
    bool (*is_alarmed)(void);
    HvdFailure failure;

    /* Blocking calls need no agreement, so they have their own lane, which only their caller touches. */
    HvdLane blocking;
    HvdGear gear;
    HvdFusion fusion;
    HvdBlocks *blocks; /* once they are needed */
    HvdSegment blocks_segment;

    HvdGroup *next, **link, *next_active, *next_closed;
    bool is_active, closing;
};

enum { HVD_BLOCKS_CHANNEL = HVD_WIRE_CHANNELS - 1 };

typedef struct {
    int spins;
    int64_t since;
} HvdPatience;

/* engine.c. One turn of a wait. Returns the time, or 0 while the wait is too young for that to matter. */
int64_t hvd_engine_idle(const HvdEngine *engine, HvdPatience *patience);

/* group.c */
HvdGroup *hvd_group_create(HvdEngine *engine, const HvdMembers *members, HvdWire *wire);
bool hvd_group_lay_out(const HvdGroup *group, HvdLayout *layout, HvdLayoutKind kind);
HvdStatus hvd_group_form(HvdGroup *group, bool *moved);
void hvd_group_destroy(HvdGroup *group);
void hvd_group_depart(HvdGroup *group);
int hvd_group_abandoner(const HvdGroup *group); /* a rank, or -1 */
bool hvd_group_peer_gone(const HvdGroup *group, int rank);

/* fusion.c. Returns HVD_OK when the backlog is empty. Sets *due if nothing will happen before that time. */
HvdStatus hvd_fusion_progress(HvdGroup *group, bool hurry, bool *moved, int64_t *due);
void hvd_fusion_finish(HvdGroup *group, size_t count, HvdStatus status);

/* tuner.c */
HvdSetting hvd_order_setting(const HvdConfig *config, uint16_t order);
void hvd_tuner_note(HvdGroup *group, const HvdTensor *tensor, bool is_posted);

/* gear.c. Shifting is for a lane whose collective has ended with a new order. */
HvdStatus hvd_gear_init(HvdGroup *group, HvdGear *gear, HvdLane *lane, const HvdLayout *layout, char *shared,
                        int first_channel);
void hvd_gear_destroy(HvdGear *gear);
HvdStatus hvd_gear_shift(HvdGroup *group, HvdGear *gear, HvdLane *lane);

static inline uint16_t hvd_group_order(const HvdGroup *group)
{
    return group->rank ? 0 : atomic_load_explicit(&group->engine->order, memory_order_relaxed);
}

/* stall.c. Call while `lane` (NULL for the greeting) does not move. */
HvdStatus hvd_stall_check(HvdGroup *group, const HvdLane *lane, HvdStall *stall, int64_t now);
HvdStatus hvd_stall_check_blocks(HvdGroup *group, HvdStall *stall, int64_t now);

/* progress.c. Advances every active group once. Returns whether any moved, and sets *due to the time before
 * which none can, or to 0. */
bool hvd_progress_drive(HvdEngine *engine, bool hurry, int64_t *due);
void hvd_progress_adopt(HvdGroup *group);
HvdStatus hvd_progress_submit(HvdEngine *engine, HvdTensor *tensor);
void hvd_progress_pace(HvdEngine *engine, int64_t threshold, int64_t cycle_time);
void hvd_progress_stop(HvdEngine *engine);

static inline void hvd_count(_Atomic uint64_t *counter, uint64_t amount)
{
    atomic_fetch_add_explicit(counter, amount, memory_order_relaxed);
}

static inline void hvd_count_collective(HvdEngine *engine, size_t tensors, size_t bytes)
{
    hvd_count(&engine->tensors, tensors);
    hvd_count(&engine->bytes, bytes);
    hvd_count(&engine->collectives, 1);
}
