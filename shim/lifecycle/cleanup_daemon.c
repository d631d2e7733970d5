/* The cleanup daemon of a rank. It is not a child of the program, which might wait for it. It has a session
 * of its own, so that it survives when a launcher kills the rank's process group. */
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/base/proc_info.h"
#include "shim/base/remove_tree.h"
#include "shim/distribute/files/files.h"
#include "shim/job/output_line_splitter.h"
#include "shim/lifecycle/startup.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LAST_READS = 64 };

static void emit(void *context, const char *line)
{
    if (((const HvdLines *)context)->redrawn)
        return;
    if (hvd_lines_need_label(line))
        dprintf(STDERR_FILENO, "[rank %d] %s\n", hvd_rank_context.job.rank, line);
    else
        dprintf(STDERR_FILENO, "%s\n", line);
}

/* Returns the bytes read. */
static ssize_t relay(int from, HvdLines *lines)
{
    char chunk[4096];
    ssize_t count = read(from, chunk, sizeof chunk);
    hvd_lines_feed(lines, chunk, count > 0 ? (size_t)count : 0);
    return count;
}

static void watch(pid_t rank, int ended, int errors)
{
    struct pollfd waits[] = {{ended, POLLIN, 0}, {errors, POLLIN, 0}};
    HvdLines lines = {.emit = emit, .context = &lines};
    while (ended >= 0 ? !waits[0].revents : kill(rank, 0) == 0) {
        struct timespec pause = hvd_timespec(hvd_files_tend());
        ppoll(waits, 2, &pause, NULL);
        if (waits[1].revents && relay(errors, &lines) == 0)
            waits[1].fd = -1;
    }
    /* Drain only a bounded amount, because a daemon of the program may keep writing to the pipe for ever. */
    for (int i = 0;
         i < LAST_READS && waits[1].fd >= 0 && poll(waits + 1, 1, 0) > 0 && relay(errors, &lines) > 0; i++)
        continue;
    hvd_lines_flush(&lines);
}

/* Removes what killed jobs have left. It forks, because the rank needs its cleanup daemon at once. */
static void remove_abandoned(const char *journal, const char *scratch)
{
    if (hvd_rank_context.host.rank > 1 || fork() != 0)
        return;
    hvd_close_all_but(NULL, 0);
    if (!hvd_rank_context.host.rank)
        hvd_folders_remove_abandoned(journal);
    if (scratch)
        hvd_folders_remove_abandoned(scratch);
    _exit(EXIT_SUCCESS);
}

static void remove_semaphores(void)
{
    char pattern[PATH_MAX];
    glob_t found;
    if (!hvd_files_semaphore_suffix())
        return;
    snprintf(pattern, sizeof pattern, "/dev/shm/sem.*.%s", hvd_files_semaphore_suffix());
    for (size_t i = glob(pattern, 0, NULL, &found) == 0 ? found.gl_pathc : 0; i--;)
        unlink(found.gl_pathv[i]);
}

static _Noreturn void run_daemon(pid_t rank, int ended, int errors, HvdJournalHold *hold,
                                 HvdRendezvous *rendezvous, const char *scratch)
{
    /* Standard error stays open, so that whoever reads it to its end also waits for the clean-up. */
    hvd_close_all_but((int[]){STDERR_FILENO, ended, errors, hold->lock}, 4);
    remove_abandoned(hold->path, scratch);
    if (scratch)
        hvd_scratch_hold(scratch);
    watch(rank, ended, errors);
    hvd_files_end();
    if (rendezvous)
        hvd_rendezvous_announce(rendezvous, hvd_rank_context.job.rank, HVD_RANK_ENDED);
    remove_semaphores();
    if (scratch)
        hvd_tree_erase(scratch);
    hvd_journal_release(hold, 0, hvd_rank_context.job.rank == 0);
    _exit(EXIT_SUCCESS);
}

void hvd_cleanup_daemon_start(HvdJournalHold *hold, HvdRendezvous *rendezvous, const char *scratch,
                              bool labels)
{
    pid_t rank = getpid();
    int errors[2] = {-1, -1}, ended = (int)syscall(SYS_pidfd_open, rank, 0), status = 0;
    pid_t middle = labels && pipe2(errors, O_CLOEXEC) != 0 ? -1 : fork();
    if (middle == 0) {
        sigset_t all;
        sigfillset(&all);
        sigprocmask(SIG_SETMASK, &all, NULL);
        prctl(PR_SET_NAME, HVD_CLEANUP_DAEMON_NAME);
        pid_t cleanup_daemon = setsid() < 0 ? -1 : fork();
        if (cleanup_daemon == 0)
            run_daemon(rank, ended, errors[0], hold, rendezvous, scratch);
        _exit(cleanup_daemon < 0);
    }
    if (middle < 0 || (waitpid(middle, &status, 0) > 0 && status)) {
        hvd_log(HVD_FATAL, "cannot start a process to clean up after this rank: %s",
                strerror(middle < 0 ? errno : EAGAIN));
        _exit(EXIT_FAILURE);
    }
    if (labels) {
        dup2(errors[1], STDERR_FILENO);
        close(errors[0]);
        close(errors[1]);
    }
    if (ended >= 0)
        close(ended);
    if (rendezvous)
        hvd_rendezvous_close(rendezvous);
    close(hold->lock);
}
