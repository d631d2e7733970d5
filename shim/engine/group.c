/* How a group forms, step by step: the ranks exchange cards, attach to their leader's segment, and
 * vote on whether all of them could. If one could not, or lacks room, all take the lean layout. */
#include "shim/base/log.h"
#include "shim/base/process.h"
#include "shim/engine/internal.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum {
    BLOCKING_CHANNELS = 0,
    FUSION_CHANNELS = HVD_WIDEST_WINDOW,
    VOTE_CHANNEL = 2 * HVD_WIDEST_WINDOW,
    PAGE = 4096,
};

_Static_assert(VOTE_CHANNEL < (int)HVD_BLOCKS_CHANNEL, "the lanes fit the wire's channels");

enum { DEPARTED = 1, ABANDONED = 2 };

static atomic_flag warned_of_memory = ATOMIC_FLAG_INIT, warned_of_sharing = ATOMIC_FLAG_INIT;

static size_t pair_bytes(const HvdLayout *layout)
{
    return hvd_layout_is_pair(layout) ? HVD_PAIR_SHARED_BYTES : 0;
}

/* A segment holds flags for each member that has left, a pair's slots, and a board for each of the two
 * lanes. */
static size_t board_offset(const HvdLayout *layout, size_t lane)
{
    return roundup((size_t)layout->member_count, PAGE) + pair_bytes(layout) +
           lane * hvd_board_shared_bytes(layout);
}

static _Atomic uint8_t *departures(const HvdGroup *group)
{
    return (_Atomic uint8_t *)group->segment.base;
}

static bool reserve(HvdGroup *group)
{
    HvdEngine *engine = group->engine;
    HvdLayout streamed = group->layout;
    hvd_layout_stream(&streamed);
    size_t wanted = hvd_lane_footprint(&group->layout) + hvd_lane_footprint(&streamed) +
                    pair_bytes(&group->layout) / 2,
           before = atomic_load(&engine->reserved);
    while (before + wanted <= (size_t)engine->config->engine_memory_limit) {
        if (atomic_compare_exchange_weak(&engine->reserved, &before, before + wanted)) {
            group->reserved = wanted;
            return true;
        }
    }
    if (!atomic_flag_test_and_set(&warned_of_memory))
        hvd_log(
            HVD_WARNING,
            "a communicator needs %zu KiB of buffers, and %zu KiB are in use, so it will be slower; raise "
            "memory_limit in [engine]",
            wanted / 1024, before / 1024);
    return false;
}

void hvd_group_depart(HvdGroup *group)
{
    if (group->segment.base)
        departures(group)[group->layout.member_index] |= DEPARTED;
}

void hvd_group_abandon(HvdGroup *group)
{
    if (group->segment.base)
        departures(group)[group->layout.member_index] |= ABANDONED;
}

void hvd_group_forsake(HvdGroup *group)
{
    atomic_fetch_sub(&group->engine->reserved, group->reserved);
    group->reserved = 0;
    if (!group->wire->ops->send)
        hvd_group_close(group);
}

int hvd_group_abandoner(const HvdGroup *group)
{
    for (int member = 0; group->segment.base && member < group->layout.member_count; member++)
        if (departures(group)[member] & ABANDONED)
            return group->layout.members[member];
    return -1;
}

static void release_memory(HvdGroup *group)
{
    hvd_group_depart(group);
    hvd_segment_withdraw(&group->card.offer);
    hvd_segment_detach(&group->segment);
    atomic_fetch_sub(&group->engine->reserved, group->reserved);
    group->reserved = 0;
}

/* Takes the result of a segment function. */
static bool shared(const char *problem)
{
    if (problem && !atomic_flag_test_and_set(&warned_of_sharing))
        hvd_log(HVD_WARNING, "no shared memory, so allreduces will be slower: %s", problem);
    return !problem;
}

bool hvd_group_lay_out(const HvdGroup *group, HvdLayout *layout, HvdLayoutKind kind)
{
    return hvd_layout_init(layout, kind, group->engine->config, group->wire->likes_long_messages, group->rank,
                           group->size, group->hosts, group->ids);
}

static HvdStatus greet(HvdGroup *group)
{
    const HvdLayout *layout = &group->layout;
    if (!hvd_group_lay_out(group, &group->layout, HVD_LAYOUT_CONFIGURED) ||
        !hvd_group_lay_out(group, &group->lean_layout, HVD_LAYOUT_LEAN))
        return HVD_FAILED;
    group->card.pid = getpid();
    group->card.has_room = reserve(group);
    if (group->card.has_room && layout->member_count > 1 && layout->member_index == 0)
        shared(hvd_segment_offer(&group->card.offer, board_offset(layout, 2)));
    return group->wire->ops->greet(group->wire, &group->card, group->cards, sizeof group->card);
}

HvdGroup *hvd_group_create(HvdEngine *engine, const HvdMembers *members, HvdWire *wire)
{
    size_t size = (size_t)members->size;
    HvdGroup *group = hvd_allocate(1, sizeof *group + size * (sizeof(HvdCard) + 2 * sizeof(int)));
    if (!group) {
        wire->ops->destroy(wire);
        return NULL;
    }
    group->engine = engine;
    group->wire = wire;
    hvd_ledger_hold(group->ledger = members->ledger, 1);
    group->rank = members->rank;
    group->size = members->size;
    group->cards = (HvdCard *)(group + 1);
    group->ids = memcpy(group->cards + size, members->ids, size * sizeof(int));
    group->hosts = memcpy(group->ids + size, members->hosts, size * sizeof(int));
    group->fusion.cache.capacity = (size_t)engine->config->fusion_cache_capacity;
    group->state = size == 1 ? HVD_GROUP_READY : HVD_GROUP_GREETING;
    if (size > 1 && greet(group) != HVD_OK) {
        hvd_log(HVD_FATAL, "cannot set up a communicator of %zu ranks", size);
        hvd_group_destroy(group);
        return NULL;
    }
    return group;
}

static HvdStatus open_lanes(HvdGroup *group, bool lean)
{
    hvd_segment_withdraw(&group->card.offer);
    group->lean = lean;
    if (lean)
        release_memory(group);
    const HvdLayout *layout = lean ? &group->lean_layout : &group->layout;
    char *base = group->segment.base;
    if (!lean && hvd_gear_init(group, &group->gear, &group->blocking, layout,
                               base ? base + board_offset(layout, 0) : NULL, BLOCKING_CHANNELS) != HVD_OK)
        return HVD_FAILED;
    if (hvd_layout_is_pair(layout))
        hvd_lane_use_pair(&group->blocking, base + PAGE);
    if (hvd_gear_init(group, &group->fusion.gear, &group->fusion.lane, layout,
                      base ? base + board_offset(layout, 1) : NULL, FUSION_CHANNELS) != HVD_OK)
        return HVD_FAILED;
    hvd_log(HVD_DEBUG,
            "a communicator of %d ranks: %d share memory here, %d use the network, slices of %zu KiB",
            group->size, layout->member_count, hvd_layout_wired(layout) ? layout->team_count : 0,
            layout->slice_bytes / 1024);
    atomic_store_explicit(&group->state, HVD_GROUP_READY, memory_order_release);
    return HVD_OK;
}

static bool all_have_room(const HvdGroup *group)
{
    for (int rank = 0; rank < group->size; rank++)
        if (!group->cards[rank].has_room)
            return false;
    return true;
}

static HvdStatus read_cards(HvdGroup *group)
{
    const HvdLayout *layout = &group->layout;
    if (!all_have_room(group))
        return open_lanes(group, true);
    if (layout->team_count == group->size)
        return open_lanes(group, false);

    const HvdSegmentOffer *offer = &group->cards[layout->members[0]].offer;
    bool attached = layout->member_count == 1 ||
                    shared(hvd_segment_attach(&group->segment, offer, board_offset(layout, 2)));
    if (!group->wire->ops->send) {
        group->card.has_room = attached;
        group->state = HVD_GROUP_VOTING;
        return group->wire->ops->greet(group->wire, &group->card, group->cards, sizeof group->card) == HVD_OK
                   ? HVD_PENDING
                   : HVD_FAILED;
    }
    if (hvd_lane_init(&group->fusion.lane, &group->lean_layout, NULL, group->wire, VOTE_CHANNEL) != HVD_OK)
        return HVD_FAILED;
    hvd_lane_start(&group->fusion.lane, NULL, &(HvdHeader){.veto = !attached}, NULL);
    group->state = HVD_GROUP_VOTING;
    return HVD_PENDING;
}

HvdStatus hvd_group_form(HvdGroup *group, bool *moved)
{
    if (group->state == HVD_GROUP_GREETING) {
        HvdStatus status = group->wire->ops->send ? group->wire->ops->greeted(group->wire) : HVD_OK;
        if (status == HVD_FAILED)
            hvd_log(HVD_FATAL, "cannot reach the other ranks of a new communicator");
        *moved |= status == HVD_OK;
        return status == HVD_OK ? read_cards(group) : status;
    }
    if (!group->wire->ops->send)
        return open_lanes(group, !all_have_room(group));
    HvdLane *vote = &group->fusion.lane;
    HvdStatus status = hvd_lane_progress(vote, moved);
    if (status != HVD_OK)
        return status;
    hvd_lane_destroy(vote);
    return open_lanes(group, vote->header.veto);
}

bool hvd_group_peer_gone(const HvdGroup *group, int rank)
{
    const HvdLayout *layout = &group->layout;
    /* The segment shows that a pid means the same process here as there. */
    for (int member = 0;
         group->state == HVD_GROUP_READY && group->segment.base && member < layout->member_count; member++)
        if (layout->members[member] == rank)
            return atomic_load(&departures(group)[member]) || hvd_process_has_exited(group->cards[rank].pid);
    return false;
}

void hvd_group_destroy(HvdGroup *group)
{
    free(group->blocks);
    hvd_segment_detach(&group->blocks_segment);
    hvd_cache_destroy(&group->fusion.cache);
    hvd_lane_destroy(&group->fusion.lane);
    hvd_lane_destroy(&group->blocking);
    hvd_gear_destroy(&group->fusion.gear);
    hvd_gear_destroy(&group->gear);
    hvd_ledger_hold(group->ledger, -1);
    release_memory(group);
    hvd_layout_destroy(&group->lean_layout);
    hvd_layout_destroy(&group->layout);
    group->wire->ops->destroy(group->wire);
    free(group);
}
