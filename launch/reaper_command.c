/* `hvdshim _guard COMMAND...` runs a command, and then ends every process that the command has left, even a
 * detached one such as MPI's daemon. The package for Ray and Spark runs its agents under it. */
#include "launch/base/child_process.h"
#include "launch/base/commands.h"
#include "launch/base/process_tree.h"
#include "shim/base/clock.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define GRACE (5 * HVD_SECOND)

/* Forks, and returns only in the child. The parent outlives all its descendants, and exits as the child did.
 */
static void guard(void)
{
    int status = W_EXITCODE(HVD_EXIT_CANNOT_RUN, 0);
    pid_t child = prctl(PR_SET_CHILD_SUBREAPER, 1) == 0 ? fork() : -1;
    if (child == 0)
        return;
    if (child < 0)
        perror("hvdshim: cannot start a process");
    while (child > 0 && wait(&status) != child)
        continue;
    hvd_process_tree_signal(SIGTERM, false);
    int64_t deadline = hvd_now() + GRACE;
    for (pid_t ended; (ended = waitpid(-1, NULL, WNOHANG)) >= 0; poll(NULL, 0, ended ? 0 : 50))
        if (hvd_now() > deadline)
            hvd_process_tree_signal(SIGKILL, true);
    _exit(hvd_exit_code(status));
}

int hvd_command_guard(char **command)
{
    signal(SIGCHLD, SIG_DFL);
    prctl(PR_SET_NAME, "tree-guard"); /* `killall hvdshim` should reach only the supervisor */
    guard();
    setsid(); /* Ray kills a dead task's process group, so a second guard stands outside that */
    guard();
    execv(*command, command);
    perror(*command);
    return HVD_EXIT_CANNOT_RUN;
}
