/* Which process reads which stream. A child that all ranks start at the same point gets a new one. */
#include "shim/base/thread.h"
#include "shim/distribute/files/internal.h"

#include <pthread.h>
#include <unistd.h>

static HvdStream stream;
static pid_t process;
static bool is_worker;
static HVD_TLS int asides;
static HVD_TLS HvdStream forked;
/* The address of the ordered thread's `asides`. */
static const void *_Atomic ordered_thread, *main_thread;

bool hvd_replay_is_ordered(void)
{
    return stream.since && atomic_load_explicit(&ordered_thread, memory_order_relaxed) == &asides && !asides;
}

void hvd_files_aside(int change)
{
    asides += change;
}

bool hvd_files_are_own(void)
{
    return is_worker || hvd_files_is_loading();
}

HvdStream hvd_replay_stream(void)
{
    return stream;
}

HvdCursor *hvd_stream_cursor(HvdStream of, int rank)
{
    return &hvd_channel->ranks[rank].cursors[of.ring];
}

static HvdCursor *own_cursor(HvdStream of)
{
    return hvd_stream_cursor(of, hvd_rank_files->plan.rank);
}

void hvd_stream_claim(HvdStream claimed)
{
    HvdCursor *own = own_cursor(claimed);
    own->pid = HVD_PROCESS_STARTING;
    own->next = own->matched = claimed.since;
    own->reached = claimed.since * 4;
    own->collectives = own->resume_at = own->late_until = 0;
    own->is_ahead = false;
    own->since = claimed.since;
}

bool hvd_stream_has_ended(HvdStream of, int rank)
{
    const HvdCursor *cursor = hvd_stream_cursor(of, rank);
    uint64_t since = cursor->since;
    return hvd_channel->ranks[rank].state == HVD_PEER_ENDED || since > of.since ||
           (since == of.since && cursor->pid == HVD_PROCESS_ENDED);
}

bool hvd_stream_is_free(int ring)
{
    HvdStream last = {(uint64_t)ring, hvd_channel->ranks[0].cursors[ring].since};
    for (int rank = 0; rank < hvd_rank_files->plan.size; rank++)
        if (!hvd_stream_has_ended(last, rank))
            return false;
    return true;
}

static HvdStream allocate(void)
{
    for (int ring = 0; ring < HVD_STREAMS; ring++) {
        HvdCursor *own = &hvd_channel->ranks[0].cursors[ring];
        pid_t ended = HVD_PROCESS_ENDED;
        if (hvd_stream_is_free(ring) &&
            atomic_compare_exchange_strong(&own->pid, &ended, HVD_PROCESS_STARTING)) {
            HvdStream fresh = {(uint64_t)ring, own->next + 1};
            hvd_stream_claim(fresh);
            return fresh;
        }
    }
    return (HvdStream){0};
}

void hvd_stream_settle(void)
{
    if (!hvd_view_is_real()) {
        hvd_copies_drop();
        return;
    }
    own_cursor(stream)->is_ahead = false;
    hvd_own_progress()->recent_changes = 0;
    hvd_rank_files->passed = hvd_rank_files->changes;
}

HvdStream hvd_files_branch(void)
{
    HvdAnswer answer = {0};
    HvdStream child = {0};
    if (!hvd_replay_is_ordered() || !hvd_files_enter())
        return child;
    bool has_all = hvd_replay_gather(HVD_OPERATION_SPAWN, "a new process", NULL, &answer);
    if (has_all && hvd_view_is_real()) {
        child = allocate();
        hvd_replay_record(HVD_RECORD_TOGETHER, HVD_OPERATION_SPAWN,
                          (HvdAnswer){.mode = (uint16_t)child.ring, .inode = child.since});
    } else if (has_all && answer.inode) {
        hvd_stream_claim(child = (HvdStream){answer.mode, answer.inode});
        hvd_stream_settle();
    }
    hvd_files_leave();
    return child;
}

void hvd_files_assign(HvdStream of, pid_t pid)
{
    pid_t starting = HVD_PROCESS_STARTING;
    if (of.since && own_cursor(of)->since == of.since)
        atomic_compare_exchange_strong(&own_cursor(of)->pid, &starting, pid);
}

void hvd_files_follow(HvdStream of)
{
    process = getpid();
    ordered_thread = main_thread = &asides;
    bool is_valid = hvd_rank_files->plan.has_leader && of.since && of.ring < HVD_STREAMS &&
                    own_cursor(of)->since == of.since;
    stream = is_valid ? of : (HvdStream){0};
    if (is_valid)
        own_cursor(of)->pid = process;
    hvd_channel_enter();
}

HvdStream hvd_files_stream_for_exec(void)
{
    /* A child of vfork still acts for its parent, whose thread is waiting. */
    if (getpid() == process)
        return stream;
    HvdStream child = hvd_files_branch();
    hvd_files_assign(child, getpid());
    return child;
}

void hvd_files_unfollow(void)
{
    if (!stream.since || getpid() != process)
        return;
    hvd_same_file_check();
    own_cursor(stream)->pid = HVD_PROCESS_ENDED;
    stream.since = 0;
}

void hvd_files_abandon(HvdStream of)
{
    if (of.since)
        own_cursor(of)->pid = HVD_PROCESS_ENDED;
}

static void before_fork(void)
{
    forked = hvd_files_branch();
}

static void in_child(void)
{
    int error = errno;
    is_worker = hvd_files_are_own();
    hvd_files_follow(forked);
    errno = error;
}

void hvd_streams_start(HvdStream inherited)
{
    hvd_files_follow(inherited);
    pthread_atfork(before_fork, NULL, in_child);
}

void hvd_files_become_worker(void)
{
    is_worker = true;
    hvd_files_unfollow();
}

void hvd_files_keep_own(void)
{
    hvd_rank_files->keeps_own = true;
    hvd_files_become_worker();
}

void hvd_files_order_thread(int is_this_one)
{
    ordered_thread = is_this_one ? &asides : main_thread;
}

uint64_t hvd_files_begin_program(uint64_t program, uint64_t seed)
{
    HvdAnswer answer = {.inode = seed};
    if (!hvd_replay_is_ordered() || !hvd_files_enter())
        return seed;
    /* If rank 0 runs another program here, neither has a reason to wait for the other. */
    if (!hvd_replay_share(hvd_variant(HVD_OPERATION_PROGRAM, program), "a new program", &answer) &&
        !hvd_view_is_real())
        hvd_files_unfollow();
    hvd_files_leave();
    return answer.inode;
}

uint64_t hvd_files_enter_collective(void)
{
    if (!stream.since)
        return 0;
    hvd_same_file_check();
    own_cursor(stream)->collectives++;
    return own_cursor(stream)->reached / 4;
}

void hvd_files_leave_collective(uint64_t position)
{
    static int64_t last;
    if (!stream.since || !position)
        return;
    HvdCursor *own = own_cursor(stream);
    if (!hvd_view_is_real()) {
        /* The ordered thread may be another one, and at work. */
        own->resume_at = position;
        own->reached = position * 4;
        hvd_own_progress()->recent_changes = 0;
        if (!hvd_rank_files->copies_used || hvd_now() - last < 20 * HVD_MILLISECOND)
            return;
        last = hvd_now();
    }
    bool entered = hvd_files_enter();
    hvd_stream_settle();
    if (entered)
        hvd_files_leave();
}

HvdFilesPeerInfo hvd_files_peer_info(void)
{
    char path[PATH_MAX + 64];
    const HvdFilesPlan *plan = &hvd_rank_files->plan;
    hvd_relay_path(0, path);
    HvdFilesPeerInfo peer_info = {.number = plan->number,
                                  .sees_journal = plan->is_local || access(path, F_OK) == 0};
    if (plan->has_leader && !plan->rank)
        peer_info.stream = allocate();
    return peer_info;
}

void hvd_files_meet(const HvdFilesPeerInfo *first, size_t stride)
{
    for (int rank = 1; rank < hvd_rank_files->plan.size; rank++) {
        const HvdFilesPeerInfo *peer_info =
            (const HvdFilesPeerInfo *)((const char *)first + (size_t)rank * stride);
        if (!hvd_rank_files->plan.rank && !peer_info->sees_journal && peer_info->number == first->number)
            hvd_channel->ranks[rank].state = HVD_PEER_ENDED;
    }
    if (!first->stream.since || first->number != hvd_rank_files->plan.number)
        return;
    /* Whatever became of the old stream, the ranks now know each other's process for certain. */
    if (hvd_rank_files->plan.rank)
        hvd_stream_claim(first->stream);
    hvd_files_unfollow();
    own_cursor(first->stream)->pid = process = getpid();
    stream = first->stream;
}
