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
#include <sys/file.h>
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

/* -1 if another writer has it. */
static int take(const char *folder)
{
    struct stat status;
    bool is_new = mkdir(folder, 0700) == 0;
    int lock = open(folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (lock < 0)
        return -1;
    bool is_ours = (flock(lock, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) &&
                   fstat(lock, &status) == 0 && status.st_nlink;
    if (is_ours && is_new)
        return lock;
    if (is_ours) /* it is what a lost host has left */
        hvd_tree_erase(folder);
    close(lock);
    return -1;
}

int hvd_draft_begin(const char *path, char draft[PATH_MAX])
{
    char target[PATH_MAX], folder[PATH_MAX];
    struct stat old;
    /* The files of the other ranks in `distribute` are not real ones. An empty file has nothing to lose, and
     * may be a temporary one that the program holds open. */
    if (!hvd_slate() || hvd_seat.job.rank || !find_target(path, target) ||
        (stat(target, &old) == 0 && !old.st_size))
        return -1;
    const char *name = basename(target);
    if (snprintf(folder, sizeof folder, "%.*s.%.200s.%d.hvdshim", (int)(name - target), target, name,
                 hvd_launcher_find().job.rank) >= PATH_MAX ||
        snprintf(draft, PATH_MAX, "%s/%s", folder, basename(path)) >= PATH_MAX)
        return -1;
    int lock = take(folder);
    if (lock >= 0 || (lock = take(folder)) >= 0)
        memcpy(hvd_slate()->unfinished, folder, sizeof folder);
    return lock;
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

int hvd_draft_end(const char *path, const char *draft, int lock, int is_whole)
{
    char target[PATH_MAX], folder[PATH_MAX];
    const char *name = basename(draft);
    snprintf(folder, sizeof folder, "%.*s", (int)(name - draft - 1), draft);
    int error = !is_whole ? 0 : find_target(path, target) ? move_all(folder, name, target) : ENOENT;
    hvd_tree_erase(folder);
    close(lock);
    return error;
}
