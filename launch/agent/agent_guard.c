/* The agent guard is the child that a launcher sees. A launcher may end its child, or the child's process
 * group, with SIGKILL. So the guard only forwards signals, and the agent lives outside that group. */
#include "launch/agent/rank_agent.h"
#include "launch/base/argv.h"
#include "launch/base/child_process.h"
#include "launch/base/commands.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/job/launcher_env.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

int hvd_agent_guard(char **command, pid_t parent, int messages)
{
    sigset_t all;
    siginfo_t info;
    sigfillset(&all);
    prctl(PR_SET_NAME, "rank-guard"); /* `killall hvdshim` should reach only the supervisor */
    pid_t self = getpid(), agent = fork();
    if (agent == 0)
        _exit(hvd_agent_run(command, self, messages));
    if (agent < 0)
        hvd_log(HVD_FATAL, "cannot start a process: %s", strerror(errno));
    close(STDIN_FILENO); /* or input frames would pile up in the pipe after the agent has ended */
    /* The signal only wakes the loop, since it also comes when just the parent's forking thread ends. */
    prctl(PR_SET_PDEATHSIG, SIGCHLD);
    for (int status = 0; agent > 0 && getppid() == parent;) {
        int number = sigwaitinfo(&all, &info);
        if (waitpid(agent, &status, WNOHANG) > 0)
            return hvd_exit_code(status);
        if (number > 0)
            sigqueue(agent, number,
                     (union sigval){info.si_pid == parent ? HVD_FROM_LAUNCHER : HVD_FROM_ELSEWHERE});
    }
    return EXIT_FAILURE;
}

/* Enters the launcher's folder, and takes over its GPUs. In `distribute`, rank 0 must be in that folder, or
 * it would read the wrong files and save where nobody looks. */
static bool settle_in(void)
{
    const char *folder = hvd_env(HVD_FOLDER_VARIABLE), *devices = getenv(HVD_DEVICES_VARIABLE);
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    const char *why = folder && chdir(folder) != 0 ? strerror(errno) : NULL;
    if (why && hvd_env_equals("HVDSHIM_JOB_MODE", "distribute") && hvd_launcher_find().job.rank == 0) {
        hvd_log(HVD_FATAL, "%s, which has rank 0, cannot enter %s: %s; start the job in a folder that it has",
                host, folder, why);
        return false;
    }
    if (why && hvd_launcher_find().host.rank == 0)
        hvd_log(HVD_WARNING, "%s cannot enter %s: %s; its ranks start in another folder", host, folder, why);
    if (devices && !getenv("CUDA_VISIBLE_DEVICES"))
        hvd_env_set("CUDA_VISIBLE_DEVICES", "%s", devices);
    return true;
}

int hvd_command_agent(int argc, char **argv)
{
    hvd_block_signals();
    signal(SIGCHLD, SIG_DFL);
    for (int i = 1; i < argc; i++)
        hvd_argv_unwrap(argv[i]);
    /* A starter reads in pieces and interleaves the ranks. A pipe this small keeps each write whole. */
    fcntl(STDERR_FILENO, F_SETPIPE_SZ, PIPE_BUF);
    return settle_in() ? hvd_agent_guard(argv + 1, getppid(), STDERR_FILENO) : EXIT_FAILURE;
}
