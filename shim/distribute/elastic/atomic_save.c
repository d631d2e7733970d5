/* Writes an elastic job's checkpoint in a temporary folder, and renames it into place when it is complete. A
 * folder lets the file keep its name, which PyTorch writes into it and by which Keras picks the format. */
#include "shim/base/remove_tree.h"
#include "shim/distribute/elastic/pause.h"
#include "shim/distribute/rank_context.h"
#include "shim/job/control_page.h"
#include "shim/job/launcher_env.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* Resolves the path. Returns false unless it leads to a writable regular file, or to a new one. */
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

/* Creates and locks the folder. Returns -1 if another writer has it, or after removing a stale one. */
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
    if (is_ours) /* a lost host has left it behind */
        hvd_tree_erase(folder);
    close(lock);
    return -1;
}

int hvd_atomic_save_begin(const char *path, char temporary[PATH_MAX])
{
    char target[PATH_MAX], folder[PATH_MAX];
    struct stat old;
    /* An empty file has nothing to lose, and may be a temporary one that the program holds open. */
    if (!hvd_control_page() || !find_target(path, target) || (stat(target, &old) == 0 && !old.st_size))
        return -1;
    const char *name = basename(target);
    if (snprintf(folder, sizeof folder, "%.*s.%.200s.%d.hvdshim", (int)(name - target), target, name,
                 hvd_launcher_find().job.rank) >= PATH_MAX ||
        snprintf(temporary, PATH_MAX, "%s/%s", folder, basename(path)) >= PATH_MAX)
        return -1;
    int lock = take(folder);
    /* In `distribute` all ranks make the same calls, and the folder is rank 0's to clear away. */
    if ((lock >= 0 || (lock = take(folder)) >= 0) && !hvd_rank_context.job.rank)
        memcpy(hvd_control_page()->unfinished, folder, sizeof folder);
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

/* Sharded weights are several files. The file that the program named is moved last. */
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

int hvd_atomic_save_end(const char *path, const char *temporary, int lock, int is_whole)
{
    char target[PATH_MAX], folder[PATH_MAX];
    const char *name = basename(temporary);
    snprintf(folder, sizeof folder, "%.*s", (int)(name - temporary - 1), temporary);
    int error = !is_whole ? 0 : find_target(path, target) ? move_all(folder, name, target) : ENOENT;
    hvd_tree_erase(folder);
    close(lock);
    return error;
}
