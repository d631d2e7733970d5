#include "launch/run/steward.h"
#include "launch/commands.h"
#include "launch/run/family.h"
#include "launch/run/output.h"
#include "launch/run/words.h"
#include "shim/base/clock.h"
#include "shim/base/launcher.h"
#include "shim/base/log.h"
#include "shim/base/variable.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define GRACE_WHEN_STOPPED (5 * HVD_SECOND)
#define GRACE_WHEN_ORPHANED HVD_SECOND
#define GRACE_UNDER_A_WRAPPER (30 * HVD_SECOND) /* which SIGTERM has ended, while its program may save */
#define TIME_FOR_KEEPERS (60 * HVD_SECOND)
#define TICK (20 * HVD_MILLISECOND)
#define NEVER INT64_MAX

enum { SIGNALLED = 128 };

typedef struct {
    pid_t parent, child; /* the child is 0 once it has ended */
    int status;
    bool has_family, is_told, is_stopped, is_orphan;
    int64_t kill_time;
} Steward;

int hvd_exit_code(int status)
{
    return WIFSIGNALED(status) ? SIGNALLED + WTERMSIG(status) : WEXITSTATUS(status);
}

static void end_family(Steward *steward, int64_t grace)
{
    if (steward->kill_time == NEVER)
        hvd_family_signal(SIGTERM, false);
    if (hvd_now() + grace < steward->kill_time)
        steward->kill_time = hvd_now() + grace;
}

static void pass_on(Steward *steward, const siginfo_t *info)
{
    for (const HvdCarrier *it = hvd_carriers; it < hvd_carriers + HVD_CARRIERS; it++) {
        if (info->si_signo != it->meant && info->si_signo != it->carrier)
            continue;
        steward->is_told |= hvd_signal_ends(it->meant);
        /* One from the terminal, or to the whole group, has reached the rank too. */
        if (info->si_pid != steward->parent)
            return;
        if (it->meant == SIGINT || it->meant == SIGQUIT || it->meant == SIGHUP)
            hvd_family_signal(it->meant, true); /* as a terminal would */
        else if (steward->child)
            kill(steward->child, it->meant);
    }
}

static void attend(Steward *steward, int64_t patience)
{
    sigset_t all;
    siginfo_t info;
    sigfillset(&all);
    struct timespec timeout = hvd_timespec(steward->kill_time != NEVER && patience > TICK ? TICK : patience);
    int number = sigtimedwait(&all, &info, &timeout);
    if (number > 0)
        pass_on(steward, &info);
    if (number == SIGWINCH)
        hvd_output_resize();
    if (number == HVD_SIGNAL_STOP && !steward->is_stopped) {
        steward->is_told = steward->is_stopped = true;
        if (steward->child)
            end_family(steward, GRACE_WHEN_STOPPED);
    }
    if (getppid() != steward->parent && !steward->is_orphan) {
        steward->is_told = steward->is_stopped = steward->is_orphan = true;
        end_family(steward, GRACE_WHEN_ORPHANED);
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

static _Noreturn void become_rank(char **command, const int ends[2], pid_t steward)
{
    sigset_t none;
    sigemptyset(&none);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != steward)
        _exit(EXIT_FAILURE);
    dup2(ends[0], STDOUT_FILENO);
    dup2(ends[1], STDERR_FILENO);
    sigprocmask(SIG_SETMASK, &none, NULL);
    hvd_variable_set("_HVDSHIM_TENDED", "1");
    hvd_exec_preloaded(command);
}

/* A rank that ends well may leave a daemon, as it could without us. */
static void clear_up(Steward *steward)
{
    bool ends_all = steward->status || steward->is_told;
    if (ends_all && steward->has_family) {
        /* A wrapper does not pass SIGTERM on. */
        hvd_family_signal(SIGTERM, false);
        if (steward->kill_time == NEVER)
            steward->kill_time = hvd_now() + (steward->is_told ? GRACE_UNDER_A_WRAPPER : GRACE_WHEN_STOPPED);
    }
    for (int64_t start = hvd_now(); steward->has_family && hvd_now() - start < TIME_FOR_KEEPERS;) {
        attend(steward, TICK);
        if (steward->has_family && steward->kill_time == NEVER && !hvd_family_has_keeper())
            break;
    }
}

static void start(Steward *steward, char **command, HvdIdentity job)
{
    int ends[2];
    pid_t self = getpid();
    steward->status = W_EXITCODE(EXIT_FAILURE, 0);
    if (!hvd_output_open(job, ends))
        return;
    pid_t child = fork();
    if (child == 0)
        become_rank(command, ends, self);
    if (child < 0)
        hvd_log(HVD_FATAL, "cannot start rank %d: %s", job.rank, strerror(errno));
    steward->child = child > 0 ? child : 0;
    hvd_output_start(ends);
}

int hvd_steward_run(char **command, pid_t parent, int notes)
{
    Steward steward = {.parent = parent, .kill_time = NEVER};
    /* The signal only wakes us: it also comes when just the thread that forked has ended. */
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0 || prctl(PR_SET_PDEATHSIG, SIGCHLD) != 0 || getppid() != parent)
        return EXIT_FAILURE;
    start(&steward, command, hvd_launcher_find().job);
    hvd_output_note(notes, HVD_NOTE_STARTED, "");
    while (steward.child)
        attend(&steward, HVD_SECOND);

    char text[HOST_NAME_MAX + 16] = "";
    gethostname(text + snprintf(text, sizeof text, "%d ", steward.status), HOST_NAME_MAX);
    hvd_output_note(notes, steward.is_told ? HVD_NOTE_STOPPED : HVD_NOTE_ENDED, text);
    clear_up(&steward);
    while (!hvd_output_finish(hvd_now() + TICK) && !steward.is_orphan)
        attend(&steward, 0);
    if (steward.is_orphan)
        return EXIT_FAILURE;
    if (steward.status)
        hvd_output_note_last_lines(notes);
    hvd_output_note(notes, HVD_NOTE_DONE, "");
    if (!hvd_variable(HVD_LINGER_VARIABLE))
        return hvd_exit_code(steward.status);
    /* On seeing this end, mpirun would kill the other ranks at once. That is for the supervisor to time. */
    while ((steward.status || steward.is_told) && !steward.is_stopped)
        attend(&steward, HVD_SECOND);
    return EXIT_SUCCESS;
}

static void settle_in(void)
{
    const char *folder = hvd_variable(HVD_FOLDER_VARIABLE), *devices = getenv(HVD_DEVICES_VARIABLE);
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    if (folder && chdir(folder) != 0 && hvd_launcher_find().host.rank == 0)
        hvd_log(HVD_WARNING, "%s cannot enter %s: %s; its ranks start in another folder", host, folder,
                strerror(errno));
    if (devices && !getenv("CUDA_VISIBLE_DEVICES"))
        hvd_variable_set("CUDA_VISIBLE_DEVICES", "%s", devices);
}

/* A starter ends its processes with SIGKILL. So what it has started only stands in for the steward. */
int hvd_command_steward(int argc, char **argv)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    signal(SIGCHLD, SIG_DFL);
    for (int i = 1; i < argc; i++)
        hvd_word_unwrap(argv[i]);
    settle_in();
    pid_t starter = getppid(), self = getpid(), steward = fork();
    if (steward == 0)
        _exit(setsid() < 0 ? EXIT_FAILURE : hvd_steward_run(argv + 1, self, STDERR_FILENO));
    prctl(PR_SET_PDEATHSIG, SIGCHLD);
    for (int status = 0; steward > 0 && getppid() == starter;) {
        int number = sigwaitinfo(&all, NULL);
        if (waitpid(steward, &status, WNOHANG) > 0)
            return hvd_exit_code(status);
        if (number > 0)
            kill(steward, number);
    }
    return EXIT_FAILURE;
}
