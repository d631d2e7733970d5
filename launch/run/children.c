/* Starts what a supervisor watches: a stand-in for each rank, or a starter. */
#include "launch/run/notes.h"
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

pid_t hvd_child_start_rank(const HvdJob *job, int rank, const int notes[2], int lock)
{
    pid_t self = getpid(), child = fork_quietly();
    if (child != 0)
        return child;
    close(lock);
    close(notes[0]);
    hvd_variable_set("_HVDSHIM_LAUNCH_RANK", "%d", rank);
    if (rank)
        separate_input();
    _exit(hvd_stand_in(job->command, self, notes[1]));
}

/* In the background, with SIGTTIN blocked, a read fails and stops nobody. */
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
    bool relays = isatty(STDIN_FILENO) && pipe2(input, O_CLOEXEC) == 0;
    pid_t self = getpid(), child = fork_quietly();
    if (child == 0) {
        sigset_t none;
        sigemptyset(&none);
        if (setsid() < 0 || prctl(PR_SET_PDEATHSIG, SIGTERM) != 0 || getppid() != self)
            _exit(EXIT_FAILURE);
        if (relays)
            dup2(input[0], STDIN_FILENO);
        dup2(notes, STDERR_FILENO);
        sigprocmask(SIG_SETMASK, &none, NULL);
        execv(starter->words.at[0], starter->words.at);
        hvd_log(HVD_FATAL, "cannot run %s: %s", starter->words.at[0], strerror(errno));
        _exit(EXIT_FAILURE);
    }
    pthread_t thread;
    if (relays) {
        close(input[0]);
        hvd_thread_start(&thread, relay_terminal, &input[1]);
    }
    return child;
}
