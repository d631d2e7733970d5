/* Putting things into a layer. Several processes may do so at once, and the first one wins. */
#include "shim/base/log.h"
#include "shim/distribute/files/internal.h"

#include <signal.h>
#include <stdio.h>
#include <sys/param.h>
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

size_t hvd_layer_covers(HvdLayer layer, const char *name)
{
    char path[PATH_MAX];
    if (hvd_layer_path(layer, name, path) != 0)
        return 0;
    for (char *start = path + strlen(path) - strlen(name), *end = start; *end;) {
        struct stat status;
        end = strchrnul(end + 1, '/');
        char next = *end;
        *end = '\0';
        if (lstat(path, &status) != 0)
            return 0;
        if (!S_ISDIR(status.st_mode))
            return (size_t)(end - start);
        *end = next;
    }
    return 0;
}

int hvd_layer_make_parents(HvdLayer layer, const char *name, char path[PATH_MAX])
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

HvdFilter *hvd_layer_filter(HvdLayer layer)
{
    return layer == HVD_LAYER_OWN ? &hvd_rank_files->own : &hvd_channel->journal;
}

int hvd_layer_prepare(HvdLayer layer, const char *name, char path[PATH_MAX])
{
    hvd_filter_add(hvd_layer_filter(layer), name);
    HvdCopy *copy = layer == HVD_LAYER_OWN ? hvd_copies_find(name) : NULL;
    if (copy)
        hvd_copies_release(copy);
    return hvd_layer_make_parents(layer, name, path);
}

int hvd_layer_hide(HvdLayer layer, const char *name)
{
    char path[PATH_MAX];
    return hvd_layer_prepare(layer, name, path) != 0 ? -1 : unless_there(symlink(HVD_WHITEOUT, path));
}

/* copy_file_range can share blocks, and sendfile works across file systems. */
static int copy_range(int from, int to, off_t at, off_t end)
{
    ssize_t moved = 1;
    for (off_t target = at; at < end && moved > 0;)
        moved = copy_file_range(from, &at, to, &target, (size_t)(end - at), 0);
    if (moved < 0 && lseek(to, at, SEEK_SET) < 0)
        return -1;
    while (at < end && moved != 0)
        if ((moved = sendfile(to, from, &at, (size_t)(end - at))) < 0 && errno != EINTR)
            return -1;
    return 0;
}

int hvd_copy_content(const char *source, int to, off_t bytes)
{
    struct stat status;
    int from = open(source, O_RDONLY | O_CLOEXEC), result = 0;
    if (from < 0)
        return errno == EACCES ? 0 : -1; /* then nobody will read the copy either */
    if (fstat(from, &status) == 0 && MIN(bytes, status.st_blocks * 512) >= WORTH_A_WARNING)
        hvd_log(HVD_WARNING,
                "copying %s (%lld MiB), because the program may change it; if it only reads it, list it "
                "under shared in [files]",
                source, (long long)bytes >> 20);
    for (off_t at = 0, end = 0; result == 0 && (at = lseek(from, end, SEEK_DATA)) >= 0 && at < bytes;) {
        end = lseek(from, at, SEEK_HOLE);
        result = end < 0 ? -1 : copy_range(from, to, at, MIN(end, bytes));
    }
    hvd_close(from);
    return result;
}

bool hvd_have_same_content(const char *first, const char *second)
{
    static char chunks[2][1 << 16]; /* only the cleanup daemon and the ordered thread compare */
    int one = open(first, O_RDONLY | O_CLOEXEC), other = open(second, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    ssize_t count = -1;
    while (one >= 0 && other >= 0 && (count = read(one, chunks[0], sizeof *chunks)) >= 0 &&
           read(other, chunks[1], sizeof *chunks) == count && count &&
           !memcmp(chunks[0], chunks[1], (size_t)count))
        continue;
    close(one);
    close(other);
    return count == 0;
}

/* The kernel grants a read lease only on a file that nobody can write to, not even through a mapping. */
int hvd_has_writers(const char *path)
{
    int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return -1;
    fcntl(fd, F_SETSIG, SIGURG); /* the usual signal for a broken lease would end the process */
    int result = fcntl(fd, F_SETLEASE, F_RDLCK) == 0           ? 0
                 : errno == EAGAIN && !hvd_is_on_network(path) ? 1
                                                               : -1;
    fcntl(fd, F_SETLEASE, F_UNLCK);
    close(fd);
    return result;
}

static int copy_file(HvdLayer layer, const char *source, const struct stat *status, const char *path,
                     bool with_content)
{
    char draft[PATH_MAX + 32];
    snprintf(draft, sizeof draft, "%s/draft-%d", hvd_view.home[layer], (int)gettid());
    int fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0)
        return -1;
    int result = with_content ? hvd_copy_content(source, fd, status->st_size) : 0;
    if (result == 0 && with_content)
        result = ftruncate(fd, status->st_size);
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
    return hvd_read_link(source, target) ? unless_there(symlink(target, path)) : -1;
}
