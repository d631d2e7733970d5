/* Listens to the stewards, passes signals to them, and ends the job. */
#include "launch/elastic/vigil.h"
#include "launch/run/family.h"
#include "launch/run/input.h"
#include "launch/run/steward.h"
#include "launch/run/tally.h"
#include "shim/base/clock.h"
#include "shim/base/digest.h"
#include "shim/base/launcher.h"
#include "shim/base/log.h"
#include "shim/base/variable.h"
#include "shim/lifecycle/folders.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define TIME_FOR_STEWARDS (10 * HVD_SECOND)
#define TIME_FOR_SAVING (35 * HVD_SECOND)
#define TIME_FOR_ALL_TO_END HVD_SECOND
#define TIME_FOR_A_STARTER (5 * HVD_SECOND)
#define TIME_FOR_KEEPERS (60 * HVD_SECOND)

enum { TICK_MILLISECONDS = 100, IMPATIENT = 3 };

typedef struct {
    HvdRankTally tally;
    HvdVigil vigil; /* its attempt is NULL unless the job is elastic */
    bool owes_pause;
    const HvdStarter *starter;
    HvdNoteReader reader;
    pid_t *children; /* the stand-ins, or the starter */
    int count, running;
    int notes, signals;
    int starter_status, output_error, interruptions, last_signal;
    bool has_stopped, has_signalled, hushes, is_in_banner;
    int64_t start_deadline, release_time, stopped_at, force_time;
    int force_signal;
} Supervisor;

/* mpirun comments on our signals, and on ranks that we have stopped before they could finalize. */
static void show(void *context, const char *text, size_t length)
{
    static const char rule[] = "--------------------------------------------------------------------------\n";
    Supervisor *it = context;
    for (size_t line = 0; length; text += line, length -= line) {
        const char *end = it->has_signalled ? memchr(text, '\n', length) : NULL;
        line = end ? (size_t)(end + 1 - text) : length;
        bool is_rule = it->hushes && line == strlen(rule) && !memcmp(text, rule, line);
        bool is_comment = end && memmem(text, line, ": Forwarding signal ", strlen(": Forwarding signal "));
        if (!is_rule && !is_comment && !it->is_in_banner)
            hvd_write_all(STDERR_FILENO, text, line);
        it->is_in_banner ^= is_rule;
    }
}

static void signal_children(Supervisor *it, int number)
{
    it->has_signalled = true;
    for (int i = 0; i < it->count; i++)
        if (it->children[i] > 0)
            kill(it->children[i], number);
}

static bool reaches_stewards(const Supervisor *it)
{
    return !it->starter ||
           (it->starter->carries_signals && it->tally.reached[HVD_STARTED] == it->tally.job->size);
}

static void force(Supervisor *it)
{
    it->has_stopped = it->hushes = true;
    it->start_deadline = it->stopped_at = 0;
    signal_children(it, it->force_signal);
    it->force_signal = SIGKILL;
    it->force_time = hvd_now() + TIME_FOR_A_STARTER;
}

static void stop(Supervisor *it, int how)
{
    it->has_stopped = true;
    if (!reaches_stewards(it)) {
        force(it);
        return;
    }
    signal_children(it, how);
    it->stopped_at = it->starter ? hvd_now() : 0;
}

static void take_signal(Supervisor *it)
{
    struct signalfd_siginfo info;
    if (read(it->signals, &info, sizeof info) != sizeof info)
        return;
    int number = (int)info.ssi_signo == HVD_SIGNAL_ORDER ? info.ssi_int : (int)info.ssi_signo;
    it->owes_pause |= number == HVD_ORDER_PAUSE;
    if (number == HVD_ORDER_STOP && it->vigil.attempt && !it->has_stopped && !it->tally.status &&
        it->tally.stages[0] < HVD_ENDED) {
        it->vigil.attempt->was_stopped = it->hushes = true;
        stop(it, HVD_SIGNAL_STOP);
    }
    for (const HvdCarrier *way = hvd_carriers; way < hvd_carriers + HVD_CARRIERS; way++) {
        if (way->meant != number)
            continue;
        bool ends = hvd_signal_ends(way->meant);
        if (ends)
            hvd_tally_interrupt(&it->tally);
        it->last_signal = ends ? way->meant : it->last_signal;
        it->interruptions += ends;
        bool is_starting = it->starter && it->starter->carries_signals && !reaches_stewards(it);
        if (it->starter && ends && (it->interruptions >= IMPATIENT || is_starting))
            force(it);
        else if (!is_starting)
            signal_children(it, reaches_stewards(it) ? way->carrier : way->meant);
    }
}

/* A reader that stalls must not keep us from our signals. */
static void print(Supervisor *it, const char *text, size_t length)
{
    struct pollfd waits[] = {{STDOUT_FILENO, POLLOUT, 0}, {it->signals, POLLIN, 0}};
    while (!it->output_error && !it->force_time && poll(waits, 2, -1) > 0 && waits[1].revents)
        take_signal(it);
    if (it->output_error || poll(waits, 1, 0) <= 0 || hvd_write_all(STDOUT_FILENO, text, length))
        return;
    it->output_error = errno;
    if (errno != EPIPE && errno != EIO)
        hvd_log(HVD_ERROR, "cannot write the output: %s", strerror(errno));
    else if (errno == EPIPE)
        it->tally.stop_time = hvd_now();
}

static void note(void *context, int rank, HvdNoteKind kind, const char *text, size_t length)
{
    Supervisor *it = context;
    if (hvd_source_note(rank, kind, text))
        return;
    if (!it->vigil.attempt || hvd_vigil_note(&it->vigil, rank, kind, text))
        hvd_tally_note(&it->tally, rank, kind, text);
    if (kind == HVD_NOTE_OUTPUT)
        print(it, text, length);
    /* mpirun must see in the end if a rank has left MPI without a word, and the others wait. */
    if (kind == HVD_NOTE_DONE && it->starter && it->starter->carries_signals)
        it->release_time = hvd_now() + TIME_FOR_ALL_TO_END;
}

static void read_notes(Supervisor *it)
{
    if (!hvd_notes_read(&it->reader, it->notes)) {
        close(it->notes);
        it->notes = -1;
    }
}

static void reap(Supervisor *it)
{
    for (int i = 0, status = 0; i < it->count; i++) {
        if (it->children[i] <= 0 || waitpid(it->children[i], &status, WNOHANG) <= 0)
            continue;
        it->children[i] = 0;
        it->running--;
        while (poll(&(struct pollfd){it->notes, POLLIN, 0}, 1, 0) > 0)
            read_notes(it);
        char text[16];
        snprintf(text, sizeof text, "%d", status);
        if (it->starter)
            it->starter_status = status;
        else if (it->tally.stages[i] < HVD_ENDED)
            note(it, i, HVD_NOTE_ENDED, text, 0); /* in case that it was killed */
    }
}

static void keep_time(Supervisor *it)
{
    const HvdRankTally *tally = &it->tally;
    int64_t now = hvd_now();
    if (it->start_deadline && now > it->start_deadline && tally->reached[HVD_STARTED] < tally->job->size) {
        hvd_tally_name_hosts(tally, HVD_STARTED, "have not started within start_timeout in [launch]");
        force(it);
    }
    bool all_linger = it->release_time && tally->reached[HVD_DONE] == tally->job->size;
    if (!it->has_stopped && (all_linger || (tally->stop_time && now > tally->stop_time))) {
        it->hushes = tally->stop_time || tally->is_interrupted;
        stop(it, HVD_SIGNAL_STOP);
    }
    if (it->release_time && now > it->release_time && !it->has_stopped && reaches_stewards(it)) {
        signal_children(it, HVD_SIGNAL_RELEASE);
        it->release_time = 0;
    }
    if (it->stopped_at &&
        now - it->stopped_at > TIME_FOR_STEWARDS + (tally->stages[0] < HVD_ENDED) * TIME_FOR_SAVING) {
        hvd_tally_name_hosts(tally, HVD_ENDED, "do not answer, and may still be running");
        force(it);
    }
    if (it->force_time && now > it->force_time)
        force(it);
}

static void keep_vigil(Supervisor *it)
{
    HvdAttempt *attempt = it->vigil.attempt;
    bool reaches = reaches_stewards(it) && !it->force_time;
    attempt->starter = it->starter && reaches && !it->tally.job->is_local ? it->children[0] : 0;
    if (it->owes_pause && reaches) {
        signal_children(it, HVD_SIGNAL_PAUSE);
        it->owes_pause = false;
    }
    if (attempt->has_paused && !it->has_stopped) {
        it->hushes = true;
        stop(it, HVD_SIGNAL_HALT);
    }
    if (!it->force_time)
        hvd_vigil_look(&it->vigil);
    /* The starter would wait for that host. */
    if (it->vigil.has_lost_host && !it->force_time && it->tally.reached[HVD_DONE] == it->tally.job->size)
        force(it);
}

static void attend(Supervisor *it)
{
    while (it->running) {
        struct pollfd waits[] = {{it->signals, POLLIN, 0}, {it->notes, POLLIN, 0}, hvd_source_event()};
        poll(waits, 3, TICK_MILLISECONDS);
        if (waits[0].revents)
            take_signal(it);
        if (waits[1].revents)
            read_notes(it);
        hvd_source_advance(&it->tally);
        reap(it);
        if (it->vigil.attempt)
            keep_vigil(it);
        keep_time(it);
    }
}

static void adopt(Supervisor *it, int index, pid_t child)
{
    it->children[index] = child;
    it->running += child > 0;
    if (child < 0)
        it->tally.stop_time = hvd_now();
}

/* If the starter was ended from outside, ranks of this host may still be saving. A batch job would end with
 * us. */
static void await_stewards(void)
{
    for (int64_t start = hvd_now();
         hvd_now() - start < TIME_FOR_SAVING && hvd_family_has_child(HVD_STEWARD_NAME);)
        poll(NULL, 0, TICK_MILLISECONDS);
}

static int conclude(const Supervisor *it)
{
    const HvdRankTally *tally = &it->tally;
    if (tally->status)
        return hvd_tally_conclude(tally);
    if (tally->is_interrupted)
        return tally->stages[0] >= HVD_ENDED ? 0 : hvd_exit_code(it->last_signal);
    if (it->output_error)
        return it->output_error == EPIPE ? hvd_exit_code(SIGPIPE) : EXIT_FAILURE;
    if (it->starter && !it->force_time && tally->reached[HVD_STARTED] < tally->job->size)
        hvd_tally_name_hosts(tally, HVD_STARTED, "did not start");
    else if (it->starter && !it->force_time)
        hvd_tally_name_hosts(tally, HVD_ENDED, "were lost, or ended by their starter");
    if (it->starter_status && !it->hushes && !it->vigil.spared)
        return hvd_exit_code(it->starter_status);
    return tally->reached[HVD_ENDED] == tally->job->size && !tally->stop_time ? 0 : EXIT_FAILURE;
}

int hvd_supervise(const HvdJob *job, const HvdStarter *starter)
{
    static Supervisor it;
    int notes[2], count = starter ? 1 : job->size;
    it = (Supervisor){.tally = {job, hvd_allocate((size_t)job->size, sizeof(HvdStage)), .status = 0},
                      .starter = starter,
                      .reader = {note, show, &it, .used = 0},
                      .children = hvd_allocate((size_t)count, sizeof(pid_t)),
                      .count = count,
                      .signals = hvd_signals_take_over(job->attempt),
                      .has_signalled = job->attempt,
                      .force_signal = SIGTERM};
    if (!it.tally.stages || !it.children || it.signals < 0 || pipe2(notes, O_CLOEXEC) != 0) {
        hvd_log(HVD_FATAL, "cannot start the job: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    it.notes = notes[0];
    it.vigil.tally = &it.tally;
    if ((it.vigil.attempt = job->attempt))
        job->attempt->has_begun = true;
    HvdJournalHold hold;
    if (starter) {
        prctl(PR_SET_CHILD_SUBREAPER, 1);
        adopt(&it, 0, hvd_child_start_starter(starter, notes[1]));
        it.start_deadline = job->is_local ? 0 : hvd_now() + job->config.launch_start_timeout;
    } else {
        hvd_variable_set("_HVDSHIM_LAUNCH_KEY", "%" PRIx64, hvd_draw());
        hvd_variable_set("_HVDSHIM_LAUNCH_SIZE", "%d", job->size);
        /* Rank 0 may be done before another has begun. */
        hvd_journal_hold(&job->config, hvd_launcher_job_key(), true, &hold);
        for (int rank = 0; rank < count && !it.tally.stop_time; rank++)
            adopt(&it, rank, hvd_child_start_rank(job, rank, notes, hold.lock));
    }
    close(notes[1]);
    attend(&it);
    hvd_source_end();
    if (!starter)
        hvd_journal_release(&hold, TIME_FOR_KEEPERS, true);
    else if (it.starter_status || it.tally.reached[HVD_DONE] < job->size)
        await_stewards();
    if (job->attempt) {
        hvd_vigil_conclude(&it.vigil);
        job->attempt->is_hopeless |= it.output_error || hvd_has_lost_reader();
    }
    if (it.vigil.has_lost_host) /* a remote shell may be left */
        hvd_family_signal(SIGKILL, true);
    return conclude(&it);
}
