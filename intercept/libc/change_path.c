/* Calls that make, move, remove or alter a path. */
#include "intercept/libc/internal.h"
#include "shim/base/digest.h"

#include <sys/time.h>
#include <sys/xattr.h>
#include <utime.h>

enum {
    NEW = HVD_FILE_CREATE | HVD_FILE_EXCLUSIVE,
    ALTER = HVD_FILE_ATTRIBUTES,
};

typedef struct {
    enum { SYMLINK, MKNOD, TRUNCATE, CHMOD, CHOWN, SET_TIMES, SET_XATTR, REMOVE_XATTR } operation;
    uint64_t first, second; /* the ranks' calls are the same if these and `text` are */
    const char *text;
    int flags;
    const void *data;
} Change;

static int make(const char *path, const void *arguments)
{
    const Change *change = arguments;
    bool follows = !(change->flags & AT_SYMLINK_NOFOLLOW);
    switch (change->operation) {
    case SYMLINK:
        return symlink(change->text, path);
    case MKNOD:
        return mknod(path, (mode_t)change->first, change->second);
    case TRUNCATE:
        return truncate(path, (off_t)change->first);
    case CHMOD:
        return fchmodat(AT_FDCWD, path, (mode_t)change->first, change->flags);
    case CHOWN:
        return fchownat(AT_FDCWD, path, (uid_t)change->first, (gid_t)change->second, change->flags);
    case SET_TIMES:
        return utimensat(AT_FDCWD, path, change->data, change->flags);
    case SET_XATTR:
        return (follows ? setxattr : lsetxattr)(path, change->text, change->data, change->first,
                                                (int)change->second);
    default:
        return (follows ? removexattr : lremovexattr)(path, change->text);
    }
}

static int apply(int folder, const char *path, unsigned intent, Change change)
{
    uint64_t what =
        hvd_digest_text(hvd_mix(hvd_mix(change.operation, change.first), change.second), change.text);
    return hvd_files_change(folder, path, intent | hvd_libc_following(change.flags), what, make, &change);
}

static int remove_any(const char *path)
{
    int result = hvd_files_remove(AT_FDCWD, path, false);
    return result != 0 && errno == EISDIR ? hvd_files_remove(AT_FDCWD, path, true) : result;
}

static int make_symlink(const char *target, int folder, const char *path)
{
    return apply(folder, path, NEW | HVD_FILE_SYMLINK, (Change){SYMLINK, .text = target});
}

static int make_node(int folder, const char *path, mode_t mode, dev_t device)
{
    bool is_file = !(mode & S_IFMT) || S_ISREG(mode);
    return apply(folder, path, NEW | (is_file ? 0 : HVD_FILE_PRIVATE),
                 (Change){MKNOD, .first = mode, .second = device});
}

static int change_mode(int folder, const char *path, mode_t mode, int flags)
{
    return apply(folder, path, ALTER, (Change){CHMOD, .first = mode, .flags = flags});
}

static int change_owner(int folder, const char *path, uid_t user, gid_t group, int flags)
{
    if (flags & AT_EMPTY_PATH && !*path)
        return hvd_files_is_borrowed(folder) ? 0 : fchownat(folder, path, user, group, flags);
    return apply(folder, path, ALTER, (Change){CHOWN, .first = user, .second = group, .flags = flags});
}

static int set_times(int folder, const char *path, const struct timespec times[2], int flags)
{
    return apply(folder, path, ALTER, (Change){SET_TIMES, .flags = flags, .data = times});
}

static int set_microseconds(const char *path, const struct timeval times[2], int flags)
{
    struct timespec exact[2];
    for (int i = 0; times && i < 2; i++)
        TIMEVAL_TO_TIMESPEC(&times[i], &exact[i]);
    return set_times(AT_FDCWD, path, times ? exact : NULL, flags);
}

static int set_seconds(const char *path, const struct utimbuf *times)
{
    return set_times(AT_FDCWD, path,
                     times ? (struct timespec[]){{times->actime, 0}, {times->modtime, 0}} : NULL, 0);
}

static int set_attribute(const char *path, const char *name, const void *value, size_t size, int how,
                         int flags)
{
    return apply(AT_FDCWD, path, ALTER, (Change){SET_XATTR, size, (uint64_t)how, name, flags, value});
}

/* Through a descriptor for reading, a rank could still alter the real file. */
#define ALTERING(name, parameters, arguments) \
    READING(int, name, parameters, arguments, hvd_files_is_borrowed(fd) ? 0 : name arguments)

/* clang-format off */
CHANGING(int, mkdir, (const char *path, mode_t mode), (path, mode), hvd_files_mkdir(AT_FDCWD, path, mode))
CHANGING(int, mkdirat, (int folder, const char *path, mode_t mode), (folder, path, mode),
         hvd_files_mkdir(folder, path, mode))
CHANGING(int, rmdir, (const char *path), (path), hvd_files_remove(AT_FDCWD, path, true))
CHANGING(int, unlink, (const char *path), (path), hvd_files_remove(AT_FDCWD, path, false))
CHANGING(int, unlinkat, (int folder, const char *path, int flags), (folder, path, flags),
         hvd_files_remove(folder, path, flags & AT_REMOVEDIR))
CHANGING(int, remove, (const char *path), (path), remove_any(path))
CHANGING(int, rename, (const char *from, const char *to), (from, to), hvd_files_rename(AT_FDCWD, from, AT_FDCWD, to, 0))
CHANGING(int, renameat, (int from_folder, const char *from, int to_folder, const char *to),
         (from_folder, from, to_folder, to), hvd_files_rename(from_folder, from, to_folder, to, 0))
CHANGING(int, renameat2, (int from_folder, const char *from, int to_folder, const char *to, unsigned flags),
         (from_folder, from, to_folder, to, flags), hvd_files_rename(from_folder, from, to_folder, to, flags))
CHANGING(int, link, (const char *from, const char *to), (from, to), hvd_files_link(AT_FDCWD, from, AT_FDCWD, to, 0))
CHANGING(int, linkat, (int from_folder, const char *from, int to_folder, const char *to, int flags),
         (from_folder, from, to_folder, to, flags), hvd_files_link(from_folder, from, to_folder, to, flags))
CHANGING(int, symlink, (const char *target, const char *path), (target, path), make_symlink(target, AT_FDCWD, path))
CHANGING(int, symlinkat, (const char *target, int folder, const char *path), (target, folder, path),
         make_symlink(target, folder, path))
CHANGING(int, mkfifo, (const char *path, mode_t mode), (path, mode), make_node(AT_FDCWD, path, mode | S_IFIFO, 0))
CHANGING(int, mkfifoat, (int folder, const char *path, mode_t mode), (folder, path, mode),
         make_node(folder, path, mode | S_IFIFO, 0))
#if __GLIBC_PREREQ(2, 33)
CHANGING(int, mknod, (const char *path, mode_t mode, dev_t device), (path, mode, device),
         make_node(AT_FDCWD, path, mode, device))
CHANGING(int, mknodat, (int folder, const char *path, mode_t mode, dev_t device), (folder, path, mode, device),
         make_node(folder, path, mode, device))
#endif
CHANGING(int, truncate, (const char *path, off_t size), (path, size),
         apply(AT_FDCWD, path, HVD_FILE_WRITE, (Change){TRUNCATE, .first = (uint64_t)size}))
CHANGING(int, truncate64, (const char *path, off64_t size), (path, size),
         apply(AT_FDCWD, path, HVD_FILE_WRITE, (Change){TRUNCATE, .first = (uint64_t)size}))

/* The journal keeps no old state of these. */
READING(int, chmod, (const char *path, mode_t mode), (path, mode), change_mode(AT_FDCWD, path, mode, 0))
READING(int, fchmodat, (int folder, const char *path, mode_t mode, int flags), (folder, path, mode, flags),
        change_mode(folder, path, mode, flags))
READING(int, chown, (const char *path, uid_t user, gid_t group), (path, user, group),
        change_owner(AT_FDCWD, path, user, group, 0))
READING(int, lchown, (const char *path, uid_t user, gid_t group), (path, user, group),
        change_owner(AT_FDCWD, path, user, group, AT_SYMLINK_NOFOLLOW))
READING(int, fchownat, (int folder, const char *path, uid_t user, gid_t group, int flags),
        (folder, path, user, group, flags), change_owner(folder, path, user, group, flags))
READING(int, utime, (const char *path, const struct utimbuf *times), (path, times), set_seconds(path, times))
READING(int, utimes, (const char *path, const struct timeval times[2]), (path, times), set_microseconds(path, times, 0))
READING(int, lutimes, (const char *path, const struct timeval times[2]), (path, times),
        set_microseconds(path, times, AT_SYMLINK_NOFOLLOW))
READING(int, utimensat, (int folder, const char *path, const struct timespec times[2], int flags),
        (folder, path, times, flags), set_times(folder, path, times, flags))
READING(int, setxattr, (const char *path, const char *name, const void *value, size_t size, int how),
        (path, name, value, size, how), set_attribute(path, name, value, size, how, 0))
READING(int, lsetxattr, (const char *path, const char *name, const void *value, size_t size, int how),
        (path, name, value, size, how), set_attribute(path, name, value, size, how, AT_SYMLINK_NOFOLLOW))
READING(int, removexattr, (const char *path, const char *name), (path, name),
        apply(AT_FDCWD, path, ALTER, (Change){REMOVE_XATTR, .text = name}))
READING(int, lremovexattr, (const char *path, const char *name), (path, name),
        apply(AT_FDCWD, path, ALTER, (Change){REMOVE_XATTR, .text = name, .flags = AT_SYMLINK_NOFOLLOW}))

ALTERING(fchmod, (int fd, mode_t mode), (fd, mode))
ALTERING(fchown, (int fd, uid_t user, gid_t group), (fd, user, group))
ALTERING(futimens, (int fd, const struct timespec times[2]), (fd, times))
ALTERING(futimes, (int fd, const struct timeval times[2]), (fd, times))
ALTERING(fsetxattr, (int fd, const char *name, const void *value, size_t size, int how), (fd, name, value, size, how))
ALTERING(fremovexattr, (int fd, const char *name), (fd, name))
/* clang-format on */
