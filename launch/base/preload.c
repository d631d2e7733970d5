/* Running a command with the library. This program goes first, so that a rank has its seat even if the
 * command is static, and so that a library that does not load is noticed. */
#include "launch/commands.h"
#include "shim/base/home.h"
#include "shim/base/log.h"
#include "shim/base/variable.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *hvd_find_library(char self[PATH_MAX], char library[PATH_MAX])
{
    stpcpy(library, "libhvdshim.so");
    if (!realpath("/proc/self/exe", self))
        return "the command cannot find its own file in /proc";
    if (!hvd_home_find_library(self, library))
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
    char **words = hvd_allocate(count + 3, sizeof *words);
    if (!words || !hvd_need_library(self, library))
        _exit(EXIT_FAILURE);
    const char *others = hvd_variable("LD_PRELOAD");
    if (!others || !strstr(others, "libhvdshim"))
        hvd_variable_set("LD_PRELOAD", "%s%s%s", others ? others : "", others ? ":" : "", library);
    hvd_variable_set("_HVDSHIM_START", "1");
    hvd_variable_unset(HVD_SHELL_VARIABLE);
    memcpy(mempcpy(words, (char *[]){self, HVD_RANK_COMMAND}, 2 * sizeof *words), command,
           count * sizeof *words);
    execv(self, words);
    hvd_log(HVD_FATAL, "cannot start itself again: %s", strerror(errno));
    _exit(EXIT_FAILURE);
}

int hvd_command_rank(int argc, char **argv)
{
    if (argc < 2 || hvd_variable("_HVDSHIM_START")) {
        hvd_log(HVD_FATAL, "libhvdshim.so did not load, so the command was not started");
        return EXIT_FAILURE;
    }
    execvp(argv[1], argv + 1);
    int error = errno;
    hvd_log(HVD_FATAL, "cannot run %s: %s", argv[1], strerror(error));
    return error == ENOENT ? HVD_EXIT_NOT_FOUND : HVD_EXIT_CANNOT_RUN;
}
