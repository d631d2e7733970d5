/* What a launcher has started may be ended with SIGKILL, alone or with its process group. So it only stands
 * in for the steward, which lives outside that group. */
#include "launch/commands.h"
#include "launch/run/steward.h"
#include "launch/run/words.h"
#include "shim/base/launcher.h"
#include "shim/base/log.h"
#include "shim/base/variable.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* Without a starter, the rank stays in the launcher's group, and so keeps the terminal. */
static int become_steward(char **command, pid_t stand_in, int notes)
{
    bool has_starter = notes == STDERR_FILENO;
    pid_t group = has_starter ? 0 : getpgrp();
    if (has_starter ? setsid() < 0 : setpgid(0, 0) != 0)
        return EXIT_FAILURE;
    prctl(PR_SET_NAME, HVD_STEWARD_NAME);
    return hvd_steward_run(command, stand_in, notes, group);
}

int hvd_stand_in(char **command, pid_t parent, int notes)
{
    sigset_t all;
    siginfo_t info;
    sigfillset(&all);
    prctl(PR_SET_NAME, "rank-stand-in"); /* `killall hvdshim` is for the supervisor */
    pid_t self = getpid(), steward = fork();
    if (steward == 0)
        _exit(become_steward(command, self, notes));
    if (steward < 0)
        hvd_log(HVD_FATAL, "cannot start a process: %s", strerror(errno));
    close(STDIN_FILENO); /* or frames for a steward that has gone would pile up */
    /* The signal only wakes us: it also comes when just the thread that forked has ended. */
    prctl(PR_SET_PDEATHSIG, SIGCHLD);
    for (int status = 0; steward > 0 && getppid() == parent;) {
        int number = sigwaitinfo(&all, &info);
        if (waitpid(steward, &status, WNOHANG) > 0)
            return hvd_exit_code(status);
        if (number > 0)
            sigqueue(steward, number,
                     (union sigval){info.si_pid == parent ? HVD_FROM_LAUNCHER : HVD_FROM_ELSEWHERE});
    }
    return EXIT_FAILURE;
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

int hvd_command_steward(int argc, char **argv)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    signal(SIGCHLD, SIG_DFL);
    for (int i = 1; i < argc; i++)
        hvd_word_unwrap(argv[i]);
    /* A starter reads in pieces, and mixes those of all ranks. From so small a pipe, it gets whole writes. */
    fcntl(STDERR_FILENO, F_SETPIPE_SZ, PIPE_BUF);
    settle_in();
    return hvd_stand_in(argv + 1, getppid(), STDERR_FILENO);
}
