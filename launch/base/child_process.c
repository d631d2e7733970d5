#include "launch/base/child_process.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIGNALLED = 128 };

pid_t hvd_fork_tied(void)
{
    pid_t parent = getpid(), child = fork();
    if (child == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent))
        _exit(EXIT_FAILURE);
    return child;
}

static void keep_read_end(const int ends[2], int *kept)
{
    close(ends[1]);
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    if (kept)
        *kept = ends[0];
    else
        close(ends[0]);
}

pid_t hvd_fork_helper(int *out, int *errors)
{
    int pipes[2][2] = {{-1, -1}, {-1, -1}};
    pid_t child = pipe2(pipes[0], O_CLOEXEC) == 0 && pipe2(pipes[1], O_CLOEXEC) == 0 ? hvd_fork_tied() : -1;
    if (child != 0) {
        int error = errno;
        keep_read_end(pipes[0], child > 0 ? out : NULL);
        keep_read_end(pipes[1], child > 0 ? errors : NULL);
        errno = error;
        return child;
    }
    if (setsid() < 0)
        _exit(EXIT_FAILURE);
    hvd_unblock_signals();
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(pipes[0][1], STDOUT_FILENO);
    dup2(pipes[errors ? 1 : 0][1], STDERR_FILENO);
    return 0;
}

void hvd_kill_helper(pid_t pid)
{
    kill(-pid, SIGKILL);
    kill(pid, SIGKILL); /* it may not have made its process group yet */
    waitpid(pid, NULL, 0);
}

sigset_t hvd_block_signals(void)
{
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    return before;
}

void hvd_unblock_signals(void)
{
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

int hvd_exit_code(int status)
{
    return WIFSIGNALED(status) ? SIGNALLED + WTERMSIG(status) : WEXITSTATUS(status);
}

const char *hvd_describe_end(int status, char text[HVD_END_TEXT_MAX])
{
    if (WIFSIGNALED(status))
        snprintf(text, HVD_END_TEXT_MAX, "was ended by a signal: %s", strsignal(WTERMSIG(status)));
    else
        snprintf(text, HVD_END_TEXT_MAX, "failed with status %d", WEXITSTATUS(status));
    return text;
}
