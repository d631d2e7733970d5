/* Starts the ranks of one host, and watches over them. */
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/base/variable.h"
#include "shim/lifecycle/startup.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* Rank 0 may be writing a checkpoint when another fails. It stops by itself when it next needs that rank. */
#define GRACE_FOR_RANK_0 (30 * HVD_SECOND)
#define GRACE_FOR_OTHERS (HVD_SECOND / 2)
#define GRACE_AFTER_SIGTERM (5 * HVD_SECOND)

enum { SIGNALLED = 128 };

typedef struct {
    int size, running, status;
    pid_t *pids;
    HvdMeeting *meeting;
    int64_t deadline; /* 0 while all is well */
    int next_signal;
    bool interrupted; /* then only rank 0's status counts */
} Job;

/* A distributed program needs its MPI's own launcher. */
static _Noreturn void become_mpirun(const HvdConfig *config, char **argv)
{
    /* As horovodrun does. Unlike flags, variables do not trouble another MPI. */
    static const char *const defaults[][2] = {{"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                                              {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
                                              {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
                                              {"OMPI_MCA_hwloc_base_binding_policy", "none"}};
    for (size_t i = 0; i < sizeof defaults / sizeof *defaults; i++)
        if (!hvd_variable(defaults[i][0]))
            hvd_variable_set(defaults[i][0], "%s", defaults[i][1]);
    size_t count = 0;
    while (argv[count])
        count++;
    char size[24], **command = hvd_allocate(count + 4, sizeof *command);
    snprintf(size, sizeof size, "%" PRId64, config->launch_np);
    if (command) {
        memcpy(mempcpy(command, (char *[]){"mpirun", "-np", size}, 3 * sizeof *command), argv,
               count * sizeof *command);
        execvp(command[0], command);
        hvd_log(
            HVD_FATAL,
            "cannot run mpirun: %s. It starts the ranks in mode = accelerate; a program that was written for "
            "one process needs mode = distribute in [job]",
            strerror(errno));
    }
    _exit(EXIT_FAILURE);
}

/* Only rank 0 can have a pipe or a terminal. A file is read by all. */
static void separate_input(void)
{
    struct stat status;
    bool is_file = fstat(STDIN_FILENO, &status) == 0 && S_ISREG(status.st_mode);
    int fd = open(is_file ? "/proc/self/fd/0" : "/dev/null", O_RDONLY);
    if (fd <= STDIN_FILENO)
        return;
    dup2(fd, STDIN_FILENO);
    close(fd);
}

static void signal_ranks(const Job *job, int number, bool trainers_too)
{
    for (int rank = 0; rank < job->size; rank++) {
        /* A wrapper script does not pass signals on. */
        pid_t trainer = hvd_meeting_trainer(job->meeting, rank);
        if (job->pids[rank] > 0 && trainers_too && trainer && trainer != job->pids[rank] &&
            getsid(trainer) == getsid(0))
            kill(trainer, number);
        if (job->pids[rank] > 0)
            kill(job->pids[rank], number);
    }
}

static void note_end(Job *job, int rank, int status)
{
    int code = WIFSIGNALED(status) ? SIGNALLED + WTERMSIG(status) : WEXITSTATUS(status);
    job->pids[rank] = 0;
    job->running--;
    if (!code)
        return;
    if (WIFSIGNALED(status) && !job->status && WTERMSIG(status) != SIGINT && WTERMSIG(status) != SIGTERM &&
        WTERMSIG(status) != SIGPIPE)
        hvd_log(HVD_FATAL, "rank %d was ended by a signal: %s", rank, strsignal(WTERMSIG(status)));
    if (!job->status && (!job->interrupted || rank == 0))
        job->status = code;
    if (job->next_signal == SIGTERM && (rank == 0 || !job->deadline))
        job->deadline = hvd_now() + (job->pids[0] ? GRACE_FOR_RANK_0 : GRACE_FOR_OTHERS);
}

static void supervise(Job *job, const sigset_t *signals)
{
    while (job->running) {
        siginfo_t info;
        int64_t left = job->deadline ? job->deadline - hvd_now() : 3600 * HVD_SECOND;
        struct timespec timeout = hvd_timespec(left > 0 ? left : 0);
        int number = sigtimedwait(signals, &info, &timeout);
        job->interrupted |= number == SIGINT || number == SIGTERM;
        /* The terminal has signalled the ranks itself. */
        if (number > 0 && number != SIGCHLD && info.si_code != SI_KERNEL)
            signal_ranks(job, number, number == SIGTERM);
        for (int rank = 0, status = 0; rank < job->size; rank++)
            if (job->pids[rank] > 0 && waitpid(job->pids[rank], &status, WNOHANG) > 0)
                note_end(job, rank, status);
        if (job->deadline && hvd_now() >= job->deadline) {
            signal_ranks(job, job->next_signal, true);
            job->next_signal = SIGKILL;
            job->deadline = hvd_now() + GRACE_AFTER_SIGTERM;
        }
    }
}

void hvd_spawn_ranks(const HvdConfig *config, char **argv)
{
    hvd_variable_set("_HVDSHIM_SPAWNED", "1");
    if (config->job_mode == HVD_MODE_ACCELERATE)
        become_mpirun(config, argv);

    uint64_t key = (uint64_t)hvd_now();
    if (getrandom(&key, sizeof key, 0) != sizeof key)
        key += (uint64_t)getpid();
    Job job = {.size = (int)config->launch_np, .next_signal = SIGTERM};
    hvd_variable_set("_HVDSHIM_LAUNCH_KEY", "%" PRIx64, key);
    hvd_variable_set("_HVDSHIM_LAUNCH_SIZE", "%d", job.size);

    static const int watched[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t signals, before;
    sigemptyset(&signals);
    for (size_t i = 0; i < sizeof watched / sizeof *watched; i++)
        sigaddset(&signals, watched[i]);
    sigprocmask(SIG_BLOCK, &signals, &before);
    signal(SIGCHLD, SIG_DFL);

    HvdJournalHold hold;
    hvd_journal_hold(config, hvd_identity_job_key(), true, &hold);
    job.meeting = hvd_meeting_open(hold.path, job.size);
    job.pids = hvd_allocate((size_t)job.size, sizeof *job.pids);
    pid_t launcher = getpid();
    for (int rank = 0; job.meeting && job.pids && rank < job.size && !job.status; rank++) {
        job.pids[rank] = fork();
        if (job.pids[rank] == 0) {
            if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != launcher)
                _exit(EXIT_FAILURE);
            close(hold.lock);
            hvd_meeting_close(job.meeting);
            free(job.pids);
            hvd_variable_set("_HVDSHIM_LAUNCH_RANK", "%d", rank);
            if (rank)
                separate_input();
            sigprocmask(SIG_SETMASK, &before, NULL);
            return;
        }
        job.running += job.pids[rank] > 0;
        if (job.pids[rank] < 0) {
            hvd_log(HVD_FATAL, "cannot start rank %d: %s", rank, strerror(errno));
            job.status = EXIT_FAILURE;
            job.deadline = hvd_now();
        }
    }
    supervise(&job, &signals);
    hvd_journal_release(&hold, 60 * HVD_SECOND);
    _exit(job.meeting && job.pids ? job.status : EXIT_FAILURE);
}
