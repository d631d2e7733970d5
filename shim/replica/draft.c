/* A draft has a folder, so that it keeps its name: PyTorch writes that into the file, and Keras goes by it.
 */
#include "shim/base/launcher.h"
#include "shim/base/slate.h"
#include "shim/base/tree.h"
#include "shim/replica/pause.h"
#include "shim/replica/seat.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Where the bytes would go. False unless that is a plain file, or a new one, that may be written. */
static bool find_target(const char *path, char target[PATH_MAX])
{
    struct stat status;
    if (realpath(path, target))
        return stat(target, &status) == 0 && S_ISREG(status.st_mode) && access(target, W_OK) == 0;
    const char *name = basename(path);
    char folder[PATH_MAX], real[PATH_MAX];
    return *name && lstat(path, &status) != 0 &&
           snprintf(folder, sizeof folder, "%.*s.", (int)(name - path), path) < PATH_MAX &&
           realpath(folder, real) && snprintf(target, PATH_MAX, "%s/%s", real, name) < PATH_MAX;
}

const char *hvd_draft_begin(const char *path, char draft[PATH_MAX])
{
    char target[PATH_MAX], folder[PATH_MAX];
    /* The files of the other ranks in `distribute` are not real ones. */
    if (!hvd_slate() || hvd_seat.job.rank || !find_target(path, target))
        return NULL;
    const char *name = basename(target);
    /* The name is fixed, so that the next attempt removes what a lost host has left. */
    if (snprintf(folder, sizeof folder, "%.*s.%.200s.%d.hvdshim", (int)(name - target), target, name,
                 hvd_launcher_find().job.rank) >= PATH_MAX ||
        snprintf(draft, PATH_MAX, "%s/%s", folder, basename(path)) >= PATH_MAX)
        return NULL;
    memcpy(hvd_slate()->unfinished, folder, sizeof folder);
    if (access(folder, F_OK) == 0)
        hvd_tree_erase(folder);
    return mkdir(folder, 0700) == 0 ? draft : NULL;
}

static int move(const char *folder, const char *name, const char *target)
{
    char from[PATH_MAX];
    if (snprintf(from, sizeof from, "%s/%s", folder, name) >= PATH_MAX)
        return ENAMETOOLONG;
    struct stat old;
    int fd = open(from, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return errno;
    if (stat(target, &old) == 0)
        fchmod(fd, old.st_mode & ALLPERMS);
    int error = (fsync(fd) == 0 || errno == EINVAL) && rename(from, target) == 0 ? 0 : errno;
    close(fd);
    return error;
}

/* Sharded weights are several files. The one that was asked for goes last. */
static int move_all(const char *folder, const char *name, const char *target)
{
    DIR *all = opendir(folder);
    if (!all)
        return errno;
    int error = 0;
    bool has_own = false;
    for (const struct dirent *entry; !error && (entry = readdir(all));) {
        char beside[PATH_MAX + NAME_MAX + 1];
        snprintf(beside, sizeof beside, "%.*s%s", (int)(basename(target) - target), target, entry->d_name);
        if (!strcmp(entry->d_name, name))
            has_own = true;
        else if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            error = move(folder, entry->d_name, beside);
    }
    closedir(all);
    return error || !has_own ? error : move(folder, name, target);
}

int hvd_draft_end(const char *path, const char *draft, int64_t is_whole)
{
    char target[PATH_MAX], folder[PATH_MAX];
    const char *name = basename(draft);
    snprintf(folder, sizeof folder, "%.*s", (int)(name - draft - 1), draft);
    int error = !is_whole ? 0 : find_target(path, target) ? move_all(folder, name, target) : ENOENT;
    hvd_tree_erase(folder);
    return error;
}
