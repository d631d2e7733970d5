#include "launch/run/steward.h"
#include "launch/commands.h"
#include "launch/elastic/liaison.h"
#include "launch/run/family.h"
#include "launch/run/input.h"
#include "launch/run/output.h"
#include "shim/base/clock.h"
#include "shim/base/launcher.h"
#include "shim/base/log.h"
#include "shim/base/process.h"
#include "shim/base/variable.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define GRACE_WHEN_STOPPED (5 * HVD_SECOND)
#define GRACE_WHEN_ORPHANED HVD_SECOND
#define GRACE_FOR_SAVING (30 * HVD_SECOND)
#define PAUSE_IN_SAVING HVD_SECOND
#define TIME_FOR_KEEPERS (60 * HVD_SECOND)
#define TIME_FOR_RELEASE (90 * HVD_SECOND)
#define ECHO_BEFORE (2 * HVD_SECOND)
#define ECHO_AFTER (HVD_SECOND / 10)
#define TICK (20 * HVD_MILLISECOND)
#define TIME_TO_FREEZE_ALL (HVD_SECOND / 4)
#define NEVER INT64_MAX

enum { SIGNALLED = 128, BYTES_OF_SAVING = 1 << 17 /* more than a pipe holds */ };

/* `timeout`, a terminal and a scheduler signal the rank as well as the launcher. It must not get both. */
typedef struct {
    int64_t seen_directly, due; /* 0: not */
} Relay;

typedef struct {
    pid_t stand_in, child; /* the child is 0 once it has ended */
    pid_t group;           /* the launcher's, if the rank has joined it */
    int rank, status;
    bool has_family, is_orphan, is_released;
    bool is_told, is_warned, is_stopped; /* to end: by the launcher, by another, and for good */
    int64_t kill_time;
    Relay relays[HVD_CARRIERS];
    HvdLiaison liaison;
} Steward;

int hvd_exit_code(int status)
{
    return WIFSIGNALED(status) ? SIGNALLED + WTERMSIG(status) : WEXITSTATUS(status);
}

static void end_family(Steward *steward, int64_t grace)
{
    if (steward->liaison.slate)
        steward->liaison.slate->is_stopped = true;
    if (steward->kill_time == NEVER && !steward->is_warned)
        hvd_family_signal(SIGTERM, false);
    steward->kill_time = MIN(steward->kill_time, hvd_now() + grace);
}

/* The job has just saved. A handler might now save a worse state, and no rank is to see another go. */
static void halt(Steward *steward)
{
    hvd_family_signal(SIGSTOP, true);
    steward->is_told = steward->is_stopped = true;
    steward->kill_time = MIN(steward->kill_time, hvd_now() + TIME_TO_FREEZE_ALL);
}

static void take_signal(Steward *steward, int number, HvdSender sender)
{
    bool has_left_group = steward->group && steward->child && getpgid(steward->child) != steward->group;
    for (int i = 0; i < HVD_CARRIERS; i++) {
        Relay *relay = &steward->relays[i];
        bool ends = hvd_signal_ends(hvd_carriers[i].meant);
        if (sender == HVD_FROM_ELSEWHERE && !has_left_group && number == hvd_carriers[i].meant) {
            relay->seen_directly = hvd_now();
            steward->is_warned |= number == SIGTERM;
        } else if (sender == HVD_FROM_LAUNCHER &&
                   (number == hvd_carriers[i].meant || number == hvd_carriers[i].carrier)) {
            relay->due = relay->due ? relay->due : hvd_now() + ECHO_AFTER;
            steward->is_told |= ends;
        }
    }
    hvd_liaison_take_signal(&steward->liaison, number);
    if (number == HVD_SIGNAL_HALT && sender == HVD_FROM_LAUNCHER && steward->liaison.slate)
        halt(steward);
    if (number == SIGWINCH)
        hvd_output_resize();
    steward->is_released |= number == HVD_SIGNAL_RELEASE;
    if (number == HVD_SIGNAL_STOP)
        steward->is_told = steward->is_stopped = true;
}

/* In an elastic job, that goes on to its next checkpoint, and a wrapper would not. */
static pid_t trainer_of(const Steward *steward)
{
    pid_t trainer = steward->liaison.slate ? steward->liaison.slate->trainer : 0;
    return trainer && hvd_family_has(trainer) ? trainer : steward->child;
}

/* Returns whether one is still to come. */
static bool pass_signals_on(Steward *steward)
{
    bool waits = false;
    for (int i = 0; i < HVD_CARRIERS; i++) {
        Relay *relay = &steward->relays[i];
        int number = hvd_carriers[i].meant;
        waits |= relay->due != 0;
        if (!relay->due || hvd_now() < relay->due)
            continue;
        bool is_echo = relay->seen_directly && relay->due - relay->seen_directly < ECHO_BEFORE;
        /* It may have been meant for us alone after all, as by `pkill -f hvdshim`. */
        relay->due = is_echo && number == SIGTERM ? hvd_now() + GRACE_FOR_SAVING : 0;
        if (!is_echo && (number == SIGINT || number == SIGQUIT || number == SIGHUP))
            hvd_family_signal(number, true); /* as a terminal would */
        else if (!is_echo && steward->child)
            kill(number == SIGTERM ? trainer_of(steward) : steward->child, number);
    }
    return waits;
}

static void attend(Steward *steward, int64_t patience)
{
    sigset_t all;
    siginfo_t info;
    sigfillset(&all);
    sigdelset(&all, HVD_SIGNAL_FOLLOWING);
    bool is_busy = pass_signals_on(steward) || steward->kill_time != NEVER;
    patience = steward->liaison.slate ? MIN(patience, HVD_BEAT_INTERVAL) : patience;
    struct timespec timeout = hvd_timespec(is_busy ? MIN(patience, TICK) : patience);
    for (int number; (number = sigtimedwait(&all, &info, &timeout)) > 0; timeout = hvd_timespec(0))
        take_signal(steward, number,
                    info.si_code == SI_QUEUE && info.si_pid == steward->stand_in
                        ? (HvdSender)info.si_value.sival_int
                        : HVD_FROM_ELSEWHERE);
    hvd_liaison_report(&steward->liaison, steward->is_warned);
    if ((getppid() != steward->stand_in || hvd_liaison_is_deserted(&steward->liaison)) &&
        !steward->is_orphan) {
        /* A scheduler that has warned every process has thereby ended mpirun too. */
        steward->is_told = steward->is_stopped = steward->is_orphan = true;
        end_family(steward, steward->is_warned ? GRACE_FOR_SAVING : GRACE_WHEN_ORPHANED);
    }
    pid_t pid = 0;
    for (int status = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (pid == steward->child) {
            steward->status = status;
            steward->child = 0;
        }
    }
    steward->has_family = pid == 0;
    if (steward->has_family && hvd_now() > steward->kill_time)
        hvd_family_signal(SIGKILL, true);
}

static int64_t count_written(void)
{
    return (int64_t)(hvd_family_bytes_written() - hvd_output_bytes());
}

/* Rank 0 may be in the middle of a checkpoint. */
static void let_writing_end(Steward *steward)
{
    for (int64_t start = hvd_now(); hvd_now() - start < GRACE_FOR_SAVING;) {
        int64_t written = count_written();
        for (int64_t since = hvd_now(); hvd_now() - since < PAUSE_IN_SAVING; attend(steward, TICK))
            if (!steward->child || steward->is_orphan)
                return;
        if (count_written() - written < BYTES_OF_SAVING)
            return;
    }
}

static _Noreturn void become_rank(char **command, int input, const int ends[2], pid_t steward, pid_t group)
{
    sigset_t none;
    sigemptyset(&none);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != steward)
        _exit(EXIT_FAILURE);
    if (group)
        setpgid(0, group);
    dup2(input, STDIN_FILENO);
    dup2(ends[0], STDOUT_FILENO);
    dup2(ends[1], STDERR_FILENO);
    sigprocmask(SIG_SETMASK, &none, NULL);
    hvd_variable_set(HVD_STEWARD_VARIABLE, "%d", (int)steward);
    hvd_exec_preloaded(command);
}

static void start(Steward *steward, char **command, int notes)
{
    int ends[2];
    pid_t self = getpid();
    HvdIdentity job = hvd_launcher_find().job;
    steward->rank = job.rank;
    steward->status = W_EXITCODE(EXIT_FAILURE, 0);
    int input = hvd_sink_open(job.rank, notes);
    if (input < 0 || !hvd_liaison_open(&steward->liaison, notes, job.rank, steward->stand_in) ||
        !hvd_output_open(job, ends))
        return;
    pid_t child = fork();
    if (child == 0)
        become_rank(command, input, ends, self, steward->group);
    if (child < 0)
        hvd_log(HVD_FATAL, "cannot start rank %d: %s", job.rank, strerror(errno));
    steward->child = child > 0 ? child : 0;
    hvd_output_start(ends);
    hvd_sink_start();
}

static void note_end(const Steward *steward, int notes)
{
    sigset_t pending;
    sigpending(&pending);
    char text[HOST_NAME_MAX + 16] = "";
    gethostname(text + snprintf(text, sizeof text, "%d ", steward->status), HOST_NAME_MAX);
    HvdNoteKind kind = sigismember(&pending, HVD_SIGNAL_FOLLOWING) ? HVD_NOTE_FOLLOWED : HVD_NOTE_ENDED;
    hvd_note_send(notes, steward->rank, steward->is_told ? HVD_NOTE_STOPPED : kind, text, strlen(text));
}

/* A rank that ends well may leave a daemon, as it could without us. */
static void clear_up(Steward *steward)
{
    if ((steward->status || steward->is_told) && steward->has_family) {
        if (steward->liaison.slate)
            steward->liaison.slate->is_stopped = true;
        /* A wrapper does not pass SIGTERM on, and its program may save. */
        if (!steward->is_warned)
            hvd_family_signal(SIGTERM, false);
        if (steward->kill_time == NEVER)
            steward->kill_time =
                hvd_now() + (steward->is_told || steward->is_warned ? GRACE_FOR_SAVING : GRACE_WHEN_STOPPED);
    }
    for (int64_t start = hvd_now(); steward->has_family && hvd_now() - start < TIME_FOR_KEEPERS;) {
        attend(steward, TICK);
        if (steward->has_family && steward->kill_time == NEVER && !hvd_family_has_child(HVD_KEEPER_NAME))
            break;
    }
}

/* On seeing a failure, mpirun would kill the other ranks at once, and at the end it may drop output that is
 * on its way. So the supervisor says when to go. */
static int linger(Steward *steward)
{
    steward->is_released = false;
    for (int64_t start = hvd_now(); !steward->is_stopped; attend(steward, HVD_SECOND)) {
        if (!steward->is_told && steward->is_released && !steward->status)
            break;
        if (!steward->is_told && hvd_now() - start > TIME_FOR_RELEASE)
            return hvd_exit_code(steward->status);
    }
    return EXIT_SUCCESS;
}

int hvd_steward_run(char **command, pid_t stand_in, int notes, pid_t group)
{
    Steward steward = {.stand_in = stand_in, .group = group, .kill_time = NEVER};
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0 || prctl(PR_SET_PDEATHSIG, SIGCHLD) != 0 ||
        getppid() != stand_in)
        return EXIT_FAILURE;
    start(&steward, command, notes);
    hvd_note_send(notes, steward.rank, HVD_NOTE_STARTED, "", 0);
    while (steward.child && !steward.is_stopped)
        attend(&steward, HVD_SECOND);
    if (steward.rank == 0 && steward.kill_time == NEVER)
        let_writing_end(&steward);
    if (steward.child && !steward.is_orphan)
        end_family(&steward, GRACE_WHEN_STOPPED);
    while (steward.child)
        attend(&steward, TICK);

    hvd_sink_finish(steward.is_orphan);
    hvd_liaison_note_end(&steward.liaison, steward.is_warned);
    note_end(&steward, notes);
    clear_up(&steward);
    hvd_liaison_clear_up(&steward.liaison);
    /* A reader may take its time, until the rank is told to end. */
    for (int64_t since = hvd_now();
         !hvd_output_finish(hvd_now() + TICK) && !steward.is_orphan && hvd_now() - since < GRACE_WHEN_STOPPED;
         attend(&steward, 0))
        since = steward.is_told ? since : hvd_now();
    if (steward.is_orphan)
        return EXIT_FAILURE;
    if (!steward.status && hvd_output_has_failed()) {
        steward.status = W_EXITCODE(EXIT_FAILURE, 0);
        note_end(&steward, notes);
    } else if (steward.status) {
        hvd_output_note_last_lines(notes);
    }
    hvd_note_send(notes, steward.rank, HVD_NOTE_DONE, "", 0);
    /* ULFM learns of a death from the starter. */
    if (steward.status && !steward.is_told && steward.liaison.slate && steward.liaison.slate->is_resilient &&
        hvd_variable(HVD_SUPERVISED_VARIABLE))
        kill(stand_in, SIGKILL);
    return hvd_variable(HVD_SUPERVISED_VARIABLE) ? linger(&steward) : hvd_exit_code(steward.status);
}
