/* The watch's thread, and how it ends. */
#include "shim/base/thread.h"
#include "shim/base/version.h"
#include "shim/observe/internal.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define TICK (100 * HVD_MILLISECOND)
#define QUICK_TICK (2 * HVD_MILLISECOND)
#define FOLDER_TICK (200 * HVD_MILLISECOND) /* it may be on a file server */
#define PARTING_TIME HVD_SECOND
#define ABORTING_TIME (400 * HVD_MILLISECOND)

enum { MOST_POLLED = 64, MOST_LETTERS_IN_A_ROW = 1024 };

typedef enum { NOTHING, TURN, SETTLE, STOP } Request;

static pid_t owner;
static int bell;
static _Atomic Request request;
static HvdTally *tallies;
static bool *is_heard; /* since the last report */
static int unheard;
static bool was_hurried;

/* A rank that reads no clock must not look like one that never waited. */
static HvdTally own_tally(void)
{
    int64_t elapsed = hvd_times.timed ? hvd_now() - hvd_watch.started : 0;
    return (HvdTally){elapsed, hvd_times.waited, hvd_watch.address};
}

static void send_tally(void)
{
    HvdTally tally = own_tally();
    hvd_timeline_flush();
    hvd_circle_send(hvd_watch.job, 0, HVD_TALLY, &tally, sizeof tally, &(pid_t){0});
}

static void note_tally(int rank, const HvdTally *tally)
{
    int size = hvd_watch.plan.job.size;
    if (!tallies && (tallies = hvd_allocate((size_t)size, sizeof *tallies + sizeof *is_heard))) {
        is_heard = (bool *)(tallies + size);
        unheard = size;
    }
    if (!tallies)
        return;
    unheard -= !is_heard[rank];
    is_heard[rank] = true;
    tallies[rank] = *tally;
}

static void close_posts(int64_t deadline)
{
    for (HvdCircle *circle = hvd_watch.circles; circle; circle = circle->next)
        hvd_post_close(&circle->post, deadline);
}

static _Noreturn void leave(int64_t deadline)
{
    hvd_timeline_flush();
    close_posts(deadline);
    _exit(EXIT_FAILURE);
}

static void stop_others(HvdCircle *circle)
{
    for (int rank = 0; circle && rank < circle->plan.place.size; rank++)
        if (rank != circle->plan.place.rank)
            hvd_circle_send(circle, rank, HVD_STOP, NULL, 0, &(pid_t){0});
}

void hvd_watch_abort(HvdCircle *circle)
{
    hvd_timeline_flush();
    stop_others(circle);
    stop_others(circle == hvd_watch.job ? NULL : hvd_watch.job);
    leave(hvd_now() + ABORTING_TIME);
}

static void read_letter(HvdCircle *circle, const HvdLetter *letter, size_t bytes)
{
    if (bytes != offsetof(HvdLetter, body) + letter->bytes || letter->protocol != HVD_PROTOCOL ||
        letter->from < 0 || letter->from >= circle->plan.place.size)
        return;
    bool is_job = circle == hvd_watch.job;
    if (letter->kind == HVD_ASK)
        hvd_inquiry_answer(circle, letter);
    else if (letter->kind == HVD_ANSWER)
        hvd_inquiry_hear(circle, letter);
    else if (letter->kind == HVD_AUDIT)
        hvd_audit_check(circle, letter);
    else if (letter->kind == HVD_STOP)
        leave(0);
    else if (letter->kind == HVD_EVENTS)
        hvd_timeline_append(letter->body, letter->bytes);
    else if (letter->kind == HVD_TALLY && is_job)
        note_tally(letter->from, (const HvdTally *)letter->body);
    else if (letter->kind == HVD_HURRY && is_job && (was_hurried = true))
        send_tally();
}

static void fetch_letters(bool eagerly)
{
    static HvdLetter letter;
    for (HvdCircle *circle = hvd_watch.circles; circle; circle = circle->next) {
        bool looks_far = eagerly || circle->post.by_mpi || hvd_now() >= circle->next_look;
        if (looks_far)
            circle->next_look = hvd_now() + FOLDER_TICK - QUICK_TICK;
        for (size_t count = 0, bytes = 1; bytes && count < MOST_LETTERS_IN_A_ROW; count++) {
            bytes = hvd_post_receive_near(&circle->post, &letter);
            if (bytes || (looks_far && (bytes = hvd_post_receive_far(&circle->post, &letter))))
                read_letter(circle, &letter, bytes);
        }
    }
}

static void rest(int64_t time)
{
    struct pollfd sources[MOST_POLLED] = {{bell, POLLIN, 0}};
    nfds_t count = 1;
    for (HvdCircle *circle = hvd_watch.circles; circle && count < MOST_POLLED; circle = circle->next)
        sources[count++] = (struct pollfd){circle->post.listener, POLLIN, 0};
    poll(sources, count, (int)(time / HVD_MILLISECOND));
    if (sources[0].revents & POLLIN)
        eventfd_read(bell, &(eventfd_t){0});
    /* The program has closed one of our descriptors, or has none left for a letter. */
    for (nfds_t i = 0; i < count; i++)
        if (sources[i].revents)
            return (void)nanosleep(
                &(struct timespec){0, sources[i].revents == POLLIN ? 100 * HVD_MICROSECOND : time}, NULL);
}

static void settle(void)
{
    HvdCircle *job = hvd_watch.job;
    int64_t deadline = hvd_now() + PARTING_TIME;
    if (!job || !hvd_times.timed)
        return;
    while (!hvd_timeline_flush() && hvd_now() < deadline)
        rest(QUICK_TICK);
    if (job->plan.place.rank) {
        if (!was_hurried)
            send_tally();
        was_hurried = false;
        while (job->post.by_mpi && hvd_mpi_post_is_sending() && hvd_now() < deadline)
            rest(QUICK_TICK);
        return;
    }
    HvdTally own = own_tally();
    note_tally(0, &own);
    /* Most ranks end together. Only those that go on are asked. */
    for (int64_t hurry = hvd_now() + TICK; unheard > 0 && hvd_now() < deadline; rest(QUICK_TICK)) {
        fetch_letters(true);
        for (int rank = 1; hvd_now() >= hurry && rank < job->plan.place.size; rank++)
            if (!is_heard[rank] &&
                hvd_circle_send(job, rank, HVD_HURRY, NULL, 0, &(pid_t){0}) == HVD_POST_NOBODY)
                unheard--;
        hurry = hvd_now() >= hurry ? INT64_MAX : hurry;
    }
    fetch_letters(true);
    if (tallies)
        memset(is_heard, false, (size_t)(unheard = job->plan.place.size));
}

static void *run(void *argument)
{
    (void)argument;
    if (hvd_watch.plan.on_start)
        hvd_watch.plan.on_start();
    bool has_timeline = false, is_inquiring = false;
    for (int64_t next_tick = 0;; rest(is_inquiring ? 5 * QUICK_TICK : TICK)) {
        Request asked = request;
        if (!has_timeline && hvd_watch.job && (has_timeline = true) && hvd_tracing &&
            !hvd_watch.plan.job.rank)
            hvd_timeline_open(hvd_watch.plan.timeline);
        fetch_letters(is_inquiring || asked);
        int64_t now = hvd_now();
        if (now >= next_tick || is_inquiring || asked) {
            next_tick = now + TICK - QUICK_TICK;
            for (HvdAccount *account = hvd_watch.accounts; account; account = account->next)
                hvd_audit_send(account);
            is_inquiring = hvd_inquiries_advance(now);
            hvd_timeline_flush();
            hvd_circles_sweep();
        }
        if (asked == SETTLE)
            settle();
        if (asked == STOP) {
            close_posts(hvd_now() + PARTING_TIME);
            owner = 0;
            return NULL;
        }
        if (asked)
            request = NOTHING;
    }
}

void hvd_watch_start(void)
{
    if (owner == getpid())
        return;
    pthread_t thread;
    hvd_stack_prepare();
    request = NOTHING;
    bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int error = hvd_thread_start(&thread, run, NULL);
    if (error) {
        hvd_log(HVD_WARNING, "stalls will not be reported: cannot start a thread: %s", strerror(error));
        return;
    }
    pthread_setname_np(thread, "hvdshim-watch");
    pthread_detach(thread);
    owner = getpid();
}

/* The thread may be stuck itself, so no wait for it is endless. */
static bool ask(Request what, int64_t patience)
{
    int64_t deadline = hvd_now() + patience;
    bool is_asked = false;
    while (owner == getpid() && hvd_now() < deadline) {
        if (is_asked && request != what)
            return true;
        if (!is_asked && (is_asked = atomic_compare_exchange_strong(&request, &(Request){NOTHING}, what)))
            eventfd_write(bell, 1);
        nanosleep(&(struct timespec){0, 100 * HVD_MICROSECOND}, NULL);
    }
    return false;
}

const HvdTally *hvd_watch_settle(void)
{
    return hvd_times.timed && ask(SETTLE, 3 * PARTING_TIME) ? tallies : NULL;
}

/* Once the thread has taken a turn, it is out of MPI. */
void hvd_watch_leave_mpi(HvdCircle *circle)
{
    if (circle && atomic_exchange(&circle->post.by_mpi, false))
        ask(TURN, 3 * PARTING_TIME);
}

void hvd_watch_stop(void)
{
    ask(STOP, 3 * PARTING_TIME);
}
