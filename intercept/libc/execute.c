/* Running a program that exists only in a rank's view. */
#include "intercept/libc/internal.h"

#include <spawn.h>

/* The view is left before the call: after vfork, the parent's thread would stay inside it. A name without a
 * slash is left to the search of PATH. */
static const char *program_at(const char *path, HvdPlace *place)
{
    if (!strchr(path, '/') || !hvd_files_enter_reading())
        return path;
    int result = hvd_files_locate(AT_FDCWD, path, 0, place);
    hvd_files_leave();
    /* A script learns its own name from the path, so that stays as it is where it leads to the same file. */
    struct stat asked, found;
    if (result != 0 || !place->type || !hvd_files_enter())
        return path;
    bool same = stat(path, &asked) == 0 && stat(place->path, &found) == 0 && asked.st_ino == found.st_ino &&
                asked.st_dev == found.st_dev;
    hvd_files_leave();
    return same ? path : place->path;
}

#define EXECUTE(name, parameters, ...)   \
    HVD_EXPORT int name parameters       \
    {                                    \
        HvdPlace place;                  \
        path = program_at(path, &place); \
        return NEXT(name)(__VA_ARGS__);  \
    }
#define SPAWN(name)                                                                        \
    EXECUTE(name,                                                                          \
            (pid_t * pid, const char *path, const posix_spawn_file_actions_t *actions,     \
             const posix_spawnattr_t *attributes, char *const argv[], char *const envp[]), \
            pid, path, actions, attributes, argv, envp)

EXECUTE(execv, (const char *path, char *const argv[]), path, argv)
EXECUTE(execvp, (const char *path, char *const argv[]), path, argv)
EXECUTE(execve, (const char *path, char *const argv[], char *const envp[]), path, argv, envp)
SPAWN(posix_spawn)
SPAWN(posix_spawnp)
