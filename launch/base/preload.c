/* Runs a command with the library preloaded. `hvdshim _rank` is run first and then executes the command, so
 * that the rank is set up even for a static command, and a library that fails to load is noticed. */
#include "launch/base/commands.h"
#include "shim/base/env.h"
#include "shim/base/install_paths.h"
#include "shim/base/log.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *hvd_find_library(char self[PATH_MAX], char library[PATH_MAX])
{
    stpcpy(library, "libhvdshim.so");
    if (!realpath("/proc/self/exe", self))
        return "the command cannot find its own file in /proc";
    if (!hvd_install_find_library(self, library))
        return strerror(errno);
    return strpbrk(library, " :") ? "LD_PRELOAD cannot hold a path with a space or a colon" : NULL;
}

bool hvd_need_library(char self[PATH_MAX], char library[PATH_MAX])
{
    char host[HOST_NAME_MAX + 1] = "";
    const char *problem = hvd_find_library(self, library);
    gethostname(host, sizeof host - 1);
    if (problem)
        hvd_log(HVD_FATAL, "cannot use %s on %s: %s", library, host, problem);
    return !problem;
}

void hvd_exec_preloaded(char **command)
{
    char self[PATH_MAX], library[PATH_MAX];
    size_t count = 0;
    while (command[count])
        count++;
    char **args = hvd_allocate(count + 3, sizeof *args);
    if (!args || !hvd_need_library(self, library))
        _exit(EXIT_FAILURE);
    const char *others = hvd_env("LD_PRELOAD");
    if (!others || !strstr(others, "libhvdshim"))
        hvd_env_set("LD_PRELOAD", "%s%s%s", others ? others : "", others ? ":" : "", library);
    hvd_env_set("_HVDSHIM_START", "1");
    hvd_env_unset(HVD_SHELL_VARIABLE);
    memcpy(mempcpy(args, (char *[]){self, HVD_RANK_COMMAND}, 2 * sizeof *args), command,
           count * sizeof *args);
    execv(self, args);
    hvd_log(HVD_FATAL, "cannot start itself again: %s", strerror(errno));
    _exit(EXIT_FAILURE);
}

int hvd_command_rank(int argc, char **argv)
{
    if (argc < 2 || hvd_env("_HVDSHIM_START")) {
        hvd_log(HVD_FATAL, "libhvdshim.so did not load, so the command was not started");
        return EXIT_FAILURE;
    }
    execvp(argv[1], argv + 1);
    int error = errno;
    hvd_log(HVD_FATAL, "cannot run %s: %s", argv[1], strerror(error));
    return error == ENOENT ? HVD_EXIT_NOT_FOUND : HVD_EXIT_CANNOT_RUN;
}
