/* Turns a program that was started as one process into the launcher of its own ranks. */
#include "shim/base/install_paths.h"
#include "shim/base/log.h"
#include "shim/lifecycle/startup.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void hvd_spawn_ranks(size_t count, char **argv)
{
    Dl_info library;
    char path[PATH_MAX];
    if (!dladdr((void *)hvd_spawn_ranks, &library) || !hvd_install_find_command(library.dli_fname, path))
        stpcpy(path, "hvdshim");
    char **command = hvd_allocate(count + 4, sizeof *command);
    if (command) {
        memcpy(mempcpy(command, (char *[]){path, "run", "--"}, 3 * sizeof *command), argv,
               count * sizeof *command);
        execvp(path, command);
        hvd_log(HVD_FATAL, "cannot run %s, which starts the ranks: %s; install it with the library", path,
                strerror(errno));
    }
    _exit(EXIT_FAILURE);
}
