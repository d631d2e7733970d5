#include "shim/base/log.h"
#include "shim/distribute/files/internal.h"

#include <sys/param.h>

/* How far from the expected place a call is looked for. */
enum { WINDOW = 64, PREFETCH = 2 };

/* If rank 0's next record is for another call, a rank waits at most this long for the record of its own. */
#define GRACE (100 * HVD_MILLISECOND)
/* The position of a rank whose next record has been overwritten. Rank 0 does not wait for that rank, and the
 * next collective gives it a position again. */
#define LOST (UINT64_MAX / 8)

static HvdCursor *cursor_of(int rank)
{
    return hvd_stream_cursor(hvd_replay_stream(), rank);
}

static HvdCursor *own_cursor(void)
{
    return cursor_of(hvd_rank_files->plan.rank);
}

static HvdRingSlot *slot_at(uint64_t position)
{
    return &hvd_channel->rings[hvd_replay_stream().ring][position % HVD_RECORDS];
}

static uint64_t reached_by(int rank)
{
    HvdStream stream = hvd_replay_stream();
    const HvdCursor *cursor = cursor_of(rank);
    return cursor->since == stream.since ? cursor->reached : stream.since * 4;
}

static void publish(HvdCursor *own, uint64_t position, HvdVote vote)
{
    atomic_store_explicit(&own->reached, position * 4 + vote, memory_order_release);
}

/* Whether waiting for a rank is pointless: it has ended, or waits for us in a collective. */
static bool is_elsewhere(int rank)
{
    const HvdCursor *cursor = cursor_of(rank), *own = own_cursor();
    return hvd_peer_is_missing(rank) || hvd_stream_has_ended(hvd_replay_stream(), rank) ||
           (cursor->since == own->since && cursor->collectives > own->collectives);
}

bool hvd_replay_waits_for_us(int rank)
{
    const HvdCursor *theirs = hvd_channel->ranks[rank].cursors, *ours = hvd_own_progress()->cursors;
    for (int ring = 0; ring < HVD_STREAMS; ring++)
        if (theirs[ring].since == ours[ring].since && theirs[ring].collectives > ours[ring].collectives)
            return true;
    return false;
}

bool hvd_replay_is_holding_up(int other_than)
{
    const HvdCursor *theirs = hvd_channel->ranks[0].cursors, *ours = hvd_own_progress()->cursors;
    for (int ring = 0; ring < HVD_STREAMS; ring++)
        if (ring != other_than && theirs[ring].since == ours[ring].since &&
            ours[ring].pid != HVD_PROCESS_ENDED &&
            (theirs[ring].reached / 4 > ours[ring].reached / 4 || theirs[ring].pid == HVD_PROCESS_ENDED))
            return true;
    return false;
}

static void report_late(int rank, int64_t waited, const char *what)
{
    hvd_log(HVD_WARNING, "rank %d has not come to the use of %s in %.0f s, so rank %d goes on without it",
            rank, what, hvd_seconds(waited), hvd_rank_files->plan.rank);
}

/* Rank 0 waits until a rank has passed the record before `position`. Returns how far it is. */
static uint64_t await_rank(int rank, uint64_t position, const char *what)
{
    HvdCursor *own = own_cursor();
    for (HvdWait wait = {0};;) {
        uint64_t reached = reached_by(rank);
        if (reached / 4 >= position)
            return reached;
        if (is_elsewhere(rank) || reached / 4 < own->late_until)
            return reached_by(rank);
        if (hvd_wait(&wait) > hvd_rank_files->plan.timeout && what) {
            report_late(rank, wait.waited, what);
            own->late_until = own->next;
        }
    }
}

static void append(const HvdRecord *record)
{
    HvdCursor *own = own_cursor();
    uint64_t position = own->next++, kept = HVD_RECORDS - 2 * WINDOW;
    /* Their cursors are in other cores' caches, so room is made for a window at a time. */
    for (int rank = 1; position % WINDOW == 0 && position > kept && rank < hvd_rank_files->plan.size; rank++)
        await_rank(rank, position - kept, "many files");
    hvd_ring_write(slot_at(position), position, record);
    publish(own, own->next, HVD_VOTE_NONE);
    __builtin_prefetch(slot_at(position + PREFETCH), 1);
}

void hvd_replay_record(HvdRecordKind kind, uint64_t key, HvdAnswer answer)
{
    int error = errno;
    append(&(HvdRecord){.kind = kind, .key = key, .answer = answer});
    errno = error;
}

void hvd_replay_send(const void *bytes, size_t count)
{
    HvdRecord record = {.kind = HVD_RECORD_BYTES};
    for (size_t done = 0; done < count; done += sizeof record.bytes) {
        memcpy(record.bytes, (const char *)bytes + done, MIN(count - done, sizeof record.bytes));
        append(&record);
    }
}

HvdVote hvd_replay_propose(HvdRecordKind kind, uint64_t key, HvdAnswer answer, const char *what)
{
    int error = errno;
    bool has_all = true, has_different = false;
    hvd_replay_record(kind, key, answer);
    uint64_t position = own_cursor()->next;
    for (int rank = 1; rank < hvd_rank_files->plan.size; rank++) {
        uint64_t reached = await_rank(rank, position, what);
        has_different |= reached == position * 4 + HVD_VOTE_DIFFERENT;
        has_all &=
            reached == position * 4 + HVD_VOTE_SAME || hvd_channel->ranks[rank].state == HVD_PEER_ENDED;
    }
    if (kind == HVD_RECORD_CHANGE && has_all)
        hvd_stream_settle();
    else if (kind == HVD_RECORD_CHANGE)
        own_cursor()->is_ahead = true;
    errno = error;
    return has_different ? HVD_VOTE_DIFFERENT : has_all ? HVD_VOTE_SAME : HVD_VOTE_NONE;
}

void hvd_ring_write(HvdRingSlot *slot, uint64_t position, const HvdRecord *record)
{
    atomic_store_explicit(&slot->position, 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
    slot->record = *record;
    atomic_store_explicit(&slot->position, position, memory_order_release);
}

uint64_t hvd_ring_read(const HvdRingSlot *slot, HvdRecord *record)
{
    uint64_t position = atomic_load_explicit(&slot->position, memory_order_acquire);
    *record = slot->record;
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(&slot->position, memory_order_relaxed) == position ? position : 0;
}

static bool peek(uint64_t position, HvdRecord *record)
{
    return hvd_ring_read(slot_at(position), record) == position;
}

static bool is_call(const HvdRecord *record, uint64_t key)
{
    return record->kind < HVD_RECORD_BYTES && record->key == key;
}

static void move_to(HvdCursor *own, uint64_t position)
{
    own->next = position;
    publish(own, position, HVD_VOTE_NONE);
}

/* Waits for the next record, for up to `limit`. */
static bool await_next(HvdRecord *record, HvdWait *wait, int64_t limit)
{
    HvdCursor *own = own_cursor();
    for (bool is_last_look = false;;) {
        uint64_t found = hvd_ring_read(slot_at(own->next), record);
        if (found > own->next)
            move_to(own, LOST);
        if (found == own->next || own->next == LOST || is_last_look)
            return found == own->next;
        is_last_look = wait->waited > 20 * HVD_MICROSECOND &&
                       (is_elsewhere(0) || (hvd_rank_files->is_in_the_way && limit != INT64_MAX));
        /* Rank 0 may have no process that matches this one, and be waiting for this rank in another stream.
         * To avoid that deadlock, give up once rank 0 has been ahead there for a second. */
        bool is_holding_up = limit != INT64_MAX && wait->waited > HVD_SECOND &&
                             hvd_replay_is_holding_up((int)hvd_replay_stream().ring);
        wait->held_up_since = !is_holding_up ? 0 : wait->held_up_since ? wait->held_up_since : wait->waited;
        if (is_holding_up && wait->waited - wait->held_up_since > HVD_SECOND) {
            own->late_until = own->next;
            is_last_look = true;
        }
        is_last_look |= hvd_wait(wait) > limit;
    }
}

/* Looks among the records that this rank has skipped since its last match. It skips one for each call that it
 * makes alone. */
static bool match_behind(HvdCursor *own, uint64_t key, HvdRecord *record)
{
    for (uint64_t at = MAX(own->matched, own->next - MIN(own->next, WINDOW)); at < own->next; at++) {
        if (peek(at, record) && is_call(record, key)) {
            own->next = at + 1;
            return true;
        }
    }
    return false;
}

/* How long a rank may still wait for a match. Ranks that read files of their own would wait at every step, so
 * the total is held to 2% of the run. */
static int64_t grace_left(int64_t spent)
{
    static int64_t total;
    total += spent;
    return MIN(GRACE, 10 * GRACE + (hvd_now() - hvd_rank_files->began) / 50 - total);
}

/* The next record, `record`, is for another call. Rank 0 made that either instead of ours or before it, so
 * this looks further on. */
static bool match_ahead(HvdCursor *own, uint64_t key, bool is_change, HvdRecord *record, bool may_wait)
{
    if (is_change && record->kind == HVD_RECORD_CHANGE && (uint8_t)record->key == (uint8_t)key)
        return false;
    uint64_t first = own->next;
    int64_t limit = may_wait ? grace_left(0) : -1;
    HvdWait wait = {0};
    /* The search ends at a change. An answer from beyond it would be for another state of the files. */
    do {
        move_to(own, own->next + 1);
        if (!(limit < 0 ? peek(own->next, record) : await_next(record, &wait, limit)))
            break;
        if (is_call(record, key)) {
            own->next++;
            return true;
        }
    } while (record->kind != HVD_RECORD_CHANGE && own->next - first < WINDOW);
    grace_left(wait.waited);
    if (own->next != LOST)
        own->next = first;
    return false;
}

static bool match(HvdCursor *own, uint64_t key, bool is_change, const char *what, HvdRecord *record)
{
    bool was_in_step = own->matched == own->next;
    if (!was_in_step && match_behind(own, key, record))
        return true;
    /* This rank has given up waiting for rank 0, which has not caught up yet. */
    if (own->late_until && reached_by(0) / 4 < own->next) {
        move_to(own, own->next + 1);
        return false;
    }
    own->late_until = 0;
    HvdWait wait = {0};
    bool has_next = false;
    while ((has_next = await_next(record, &wait, hvd_rank_files->plan.timeout)) &&
           record->kind >= HVD_RECORD_BYTES)
        move_to(own, own->next + 1);
    if (has_next && is_call(record, key)) {
        own->next++;
        return true;
    }
    if (has_next && match_ahead(own, key, is_change, record, was_in_step || is_change))
        return true;
    if (!has_next && wait.waited > hvd_rank_files->plan.timeout) {
        report_late(0, wait.waited, what);
        own->late_until = own->next;
    }
    if ((has_next || own->late_until) && own->next != LOST)
        move_to(own, own->next + 1);
    return false;
}

bool hvd_replay_match(uint64_t key, bool is_change, const char *what, HvdRecord *record)
{
    HvdCursor *own = own_cursor();
    int error = errno;
    hvd_same_file_check();
    if (atomic_load_explicit(&own->resume_at, memory_order_relaxed)) {
        own->matched = own->next = atomic_exchange(&own->resume_at, 0);
        own->late_until = 0;
    }
    /* Nearly always it is the next record, and rank 0 is ahead. */
    bool is_next = peek(own->next, record) && is_call(record, key);
    own->next += is_next;
    bool is_found = is_next || (own->next != LOST && match(own, key, is_change, what, record));
    __builtin_prefetch(slot_at(own->next));
    if (is_found) {
        own->matched = own->next;
        own->late_until = 0;
    }
    errno = error;
    return is_found;
}

static bool take_next(HvdRecord *record)
{
    HvdCursor *own = own_cursor();
    if (!await_next(record, &(HvdWait){0}, INT64_MAX) || record->kind < HVD_RECORD_BYTES)
        return false;
    move_to(own, own->matched = own->next + 1);
    return true;
}

HvdRecordKind hvd_replay_vote(HvdRecord *record, HvdVote vote)
{
    HvdCursor *own = own_cursor();
    HvdRecord outcome;
    publish(own, own->next, vote);
    if (record->kind == HVD_RECORD_QUERY)
        return HVD_RECORD_ALONE;
    int error = errno;
    HvdRecordKind kind = take_next(&outcome) ? (HvdRecordKind)outcome.kind : HVD_RECORD_ALONE;
    if (kind == HVD_RECORD_TOGETHER && record->kind == HVD_RECORD_CHANGE) {
        record->answer = outcome.answer;
        hvd_own_progress()->recent_changes = 0;
    }
    errno = error;
    return kind;
}

bool hvd_replay_receive(void *bytes, size_t count)
{
    HvdRecord record;
    for (size_t done = 0; done < count; done += sizeof record.bytes) {
        if (!take_next(&record))
            return false;
        memcpy((char *)bytes + done, record.bytes, MIN(count - done, sizeof record.bytes));
    }
    return true;
}

bool hvd_replay_share(uint64_t key, const char *what, HvdAnswer *answer)
{
    HvdRecord record;
    if (hvd_view_is_real())
        hvd_replay_record(HVD_RECORD_QUERY, key, *answer);
    if (hvd_view_is_real() || !hvd_replay_match(key, false, what, &record))
        return false;
    hvd_replay_vote(&record, HVD_VOTE_SAME);
    *answer = record.answer;
    return true;
}

bool hvd_replay_gather(uint64_t key, const char *what, const char *name, HvdAnswer *answer)
{
    HvdRecord record;
    if (hvd_view_is_real()) {
        if (hvd_replay_propose(HVD_RECORD_CHANGE, key, (HvdAnswer){0}, what) == HVD_VOTE_SAME)
            return true;
        hvd_replay_record(HVD_RECORD_ALONE, key, (HvdAnswer){0});
        return false;
    }
    if (!hvd_replay_match(key, true, what ? what : "a file", &record))
        return false;
    if (name)
        hvd_copies_drop(); /* before the file that comes next takes up room */
    if (hvd_replay_vote(&record, !name || hvd_is_common(name) ? HVD_VOTE_SAME : HVD_VOTE_NONE) !=
        HVD_RECORD_TOGETHER)
        return false;
    *answer = record.answer;
    if (name)
        hvd_revalidate(name);
    return true;
}

void hvd_replay_barrier(uint64_t key)
{
    if (hvd_replay_gather(key, NULL, NULL, &(HvdAnswer){0}) && hvd_view_is_real())
        hvd_replay_record(HVD_RECORD_TOGETHER, key, (HvdAnswer){0});
}
