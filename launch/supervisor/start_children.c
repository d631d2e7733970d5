/* Starts what a supervisor watches: a stand-in for each rank, or a starter. */
#include "launch/run/input.h"
#include "launch/run/run.h"
#include "launch/run/steward.h"
#include "shim/base/log.h"
#include "shim/base/thread.h"
#include "shim/base/variable.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { RETRY_MILLISECONDS = 100 };

/* The child has every signal blocked. */
static pid_t fork_quietly(void)
{
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    pid_t child = fork();
    if (child < 0)
        hvd_log(HVD_FATAL, "cannot start a process: %s", strerror(errno));
    if (child != 0)
        sigprocmask(SIG_SETMASK, &before, NULL);
    return child;
}

/* Each rank reads a file at its own pace, from the place where the launcher stood in it. */
static int open_input(int rank, off_t place)
{
    struct stat status;
    if (hvd_input_has_frames())
        return hvd_source_connect();
    if (!rank || fstat(STDIN_FILENO, &status) != 0 || !S_ISREG(status.st_mode))
        return STDIN_FILENO;
    int fd = open("/proc/self/fd/0", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        hvd_log(HVD_FATAL, "cannot open standard input again for rank %d: %s", rank, strerror(errno));
    else
        lseek(fd, place, SEEK_SET);
    return fd;
}

pid_t hvd_child_start_rank(const HvdJob *job, int rank, const int notes[2], int lock)
{
    static off_t place;
    if (!rank) /* that one moves it */
        place = lseek(STDIN_FILENO, 0, SEEK_CUR);
    int input = open_input(rank, place);
    pid_t self = getpid(), child = input < 0 ? -1 : fork_quietly();
    if (child == 0)
        dup2(input, STDIN_FILENO);
    if (input > STDIN_FILENO)
        close(input);
    if (child != 0)
        return child;
    hvd_source_end();
    close(lock);
    close(notes[0]);
    hvd_variable_set("_HVDSHIM_LAUNCH_RANK", "%d", rank);
    _exit(hvd_stand_in(job->command, self, notes[1]));
}

/* For rank 0 alone. In the background, with SIGTTIN blocked, a read fails and stops nobody. */
static void *relay_terminal(void *to)
{
    char chunk[4096];
    for (ssize_t count; (count = read(STDIN_FILENO, chunk, sizeof chunk));) {
        if (count < 0)
            poll(NULL, 0, RETRY_MILLISECONDS);
        else if (!hvd_write_all(*(int *)to, chunk, (size_t)count))
            break;
    }
    close(*(int *)to);
    return NULL;
}

/* It gets a session of its own, or Ctrl-C would make it kill the ranks before they can save. */
pid_t hvd_child_start_starter(const HvdStarter *starter, int notes)
{
    static int input[2];
    bool has_frames = hvd_input_has_frames();
    if (has_frames && (input[0] = hvd_source_connect()) < 0)
        return -1;
    bool relays = !has_frames && isatty(STDIN_FILENO) && pipe2(input, O_CLOEXEC) == 0;
    pid_t self = getpid(), child = fork_quietly();
    if (child == 0) {
        sigset_t none;
        sigemptyset(&none);
        if (setsid() < 0 || prctl(PR_SET_PDEATHSIG, SIGTERM) != 0 || getppid() != self)
            _exit(EXIT_FAILURE);
        if (has_frames || relays)
            dup2(input[0], STDIN_FILENO);
        dup2(notes, STDERR_FILENO);
        sigprocmask(SIG_SETMASK, &none, NULL);
        execv(starter->words.at[0], starter->words.at);
        hvd_log(HVD_FATAL, "cannot run %s: %s", starter->words.at[0], strerror(errno));
        _exit(EXIT_FAILURE);
    }
    pthread_t thread;
    if (has_frames || relays)
        close(input[0]);
    if (relays)
        hvd_thread_start(&thread, relay_terminal, &input[1]);
    return child;
}
