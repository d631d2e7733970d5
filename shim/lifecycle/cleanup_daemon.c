/* The keeper of a rank. It is no child of the program, which might wait for it, and has a session of its own,
 * so that it survives a launcher's kill. */
#include "shim/base/lines.h"
#include "shim/base/log.h"
#include "shim/base/process.h"
#include "shim/base/tree.h"
#include "shim/lifecycle/startup.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { POLL_MILLISECONDS = 50, LAST_READS = 64 };

static void emit(void *context, const char *line)
{
    if (((const HvdLines *)context)->redrawn)
        return;
    if (hvd_lines_need_label(line))
        dprintf(STDERR_FILENO, "[rank %d] %s\n", hvd_seat.job.rank, line);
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
        poll(waits, 2, ended >= 0 ? -1 : POLL_MILLISECONDS);
        if (waits[1].revents && relay(errors, &lines) == 0)
            waits[1].fd = -1;
    }
    /* A daemon of the program may hold the pipe for ever. */
    for (int i = 0;
         i < LAST_READS && waits[1].fd >= 0 && poll(waits + 1, 1, 0) > 0 && relay(errors, &lines) > 0; i++)
        continue;
    hvd_lines_flush(&lines);
}

static void close_all_but(const int *kept, size_t count)
{
    DIR *open_ones = opendir("/proc/self/fd");
    for (const struct dirent *entry; open_ones && (entry = readdir(open_ones));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        bool keep = *entry->d_name == '.' || fd == dirfd(open_ones);
        for (size_t i = 0; i < count; i++)
            keep |= fd == kept[i];
        if (!keep)
            close(fd);
    }
    if (open_ones)
        closedir(open_ones);
}

static _Noreturn void keep(pid_t rank, int ended, int errors, HvdJournalHold *hold, HvdMeeting *meeting,
                           const char *scratch)
{
    /* While it holds standard error, whoever reads that waits for the clean-up too. */
    close_all_but((int[]){STDERR_FILENO, ended, errors, hold->lock}, 4);
    watch(rank, ended, errors);
    if (meeting)
        hvd_meeting_announce(meeting, hvd_seat.job.rank, HVD_RANK_ENDED);
    if (scratch)
        hvd_tree_erase(scratch);
    hvd_journal_release(hold, 0, hvd_seat.job.rank == 0);
    _exit(EXIT_SUCCESS);
}

void hvd_keeper_start(HvdJournalHold *hold, HvdMeeting *meeting, const char *scratch, bool labels)
{
    pid_t rank = getpid();
    int errors[2] = {-1, -1}, ended = (int)syscall(SYS_pidfd_open, rank, 0), status = 0;
    pid_t middle = labels && pipe2(errors, O_CLOEXEC) != 0 ? -1 : fork();
    if (middle == 0) {
        sigset_t all;
        sigfillset(&all);
        sigprocmask(SIG_SETMASK, &all, NULL);
        prctl(PR_SET_NAME, HVD_KEEPER_NAME);
        pid_t keeper = setsid() < 0 ? -1 : fork();
        if (keeper == 0)
            keep(rank, ended, errors[0], hold, meeting, scratch);
        _exit(keeper < 0);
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
    if (meeting)
        hvd_meeting_close(meeting);
    close(hold->lock);
}
