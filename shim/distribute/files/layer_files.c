/* Putting things into a layer. Several processes may do so at once, and the first one wins. */
#include "shim/base/log.h"
#include "shim/replica/files/internal.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>
#include <unistd.h>

#define WORTH_A_WARNING ((off_t)1 << 30)

bool hvd_is_whiteout(const char *path, const struct stat *status)
{
    char target[sizeof HVD_WHITEOUT] = "";
    return S_ISLNK(status->st_mode) && status->st_size == sizeof target - 1 &&
           readlink(path, target, sizeof target - 1) > 0 && !strcmp(target, HVD_WHITEOUT);
}

static int unless_there(int result)
{
    return result == 0 || errno == EEXIST ? 0 : -1;
}

int hvd_layer_prepare(HvdLayer layer, const char *name, char path[PATH_MAX])
{
    if (hvd_layer_path(layer, name, path) != 0)
        return -1;
    for (char *slash = path + strlen(path) - strlen(name); *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        int result = unless_there(mkdir(path, 0755));
        *slash = '/';
        if (result != 0)
            return -1;
    }
    return 0;
}

int hvd_layer_hide(HvdLayer layer, const char *name)
{
    char path[PATH_MAX];
    return hvd_layer_prepare(layer, name, path) != 0 ? -1 : unless_there(symlink(HVD_WHITEOUT, path));
}

static int copy_content(const char *source, int to)
{
    int from = open(source, O_RDONLY | O_CLOEXEC);
    if (from < 0)
        return errno == EACCES ? 0 : -1; /* then nobody will read the copy either */
    ssize_t moved = 0;
    /* The first can share blocks, and the second works across file systems. */
    while ((moved = copy_file_range(from, NULL, to, NULL, 1 << 30, 0)) > 0)
        continue;
    while (moved != 0 && ((moved = sendfile(to, from, NULL, 1 << 30)) > 0 || errno == EINTR))
        continue;
    close(from);
    return moved < 0 ? -1 : 0;
}

static int copy_file(HvdLayer layer, const char *source, const struct stat *status, const char *path,
                     bool with_content)
{
    char draft[PATH_MAX + 32];
    snprintf(draft, sizeof draft, "%s/draft-%d", hvd_view.home[layer], (int)gettid());
    int fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0)
        return -1;
    if (with_content && status->st_size >= WORTH_A_WARNING)
        hvd_log(HVD_WARNING,
                "copying %s (%lld MiB), because the program may change it; if it only reads it, list it "
                "under shared in [files]",
                source, (long long)status->st_size >> 20);
    int result = with_content ? copy_content(source, fd) : 0;
    fchmod(fd, status->st_mode & 0777);
    futimens(fd, (struct timespec[]){status->st_atim, status->st_mtim});
    if (close(fd) != 0)
        result = -1;
    /* Some file systems have no hard links. */
    if (result == 0 && unless_there(link(draft, path)) != 0)
        result = unless_there(hvd_rename(AT_FDCWD, draft, AT_FDCWD, path, RENAME_NOREPLACE));
    int error = errno;
    unlink(draft);
    errno = error;
    return result;
}

int hvd_layer_copy(HvdLayer layer, const char *source, const char *path, bool with_content)
{
    struct stat status;
    char target[PATH_MAX];
    if (lstat(source, &status) != 0)
        return -1;
    if (S_ISDIR(status.st_mode))
        return unless_there(mkdir(path, (status.st_mode & 0777) | 0700));
    if (S_ISREG(status.st_mode))
        return copy_file(layer, source, &status, path, with_content);
    if (!S_ISLNK(status.st_mode))
        return unless_there(mknod(path, status.st_mode, status.st_rdev));
    ssize_t length = readlink(source, target, sizeof target - 1);
    if (length < 0)
        return -1;
    target[length] = '\0';
    return unless_there(symlink(target, path));
}
