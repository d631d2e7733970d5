/* Calls that make, move, remove, lock or alter a path. */
#include "intercept/libc/internal.h"

#include <sys/file.h>
#include <sys/time.h>
#include <sys/xattr.h>
#include <utime.h>

enum {
    NEW = HVD_FILE_CREATE | HVD_FILE_EXCLUSIVE,
    ALTER = HVD_FILE_ATTRIBUTES,
    ALTER_LINK = ALTER | HVD_FILE_NOFOLLOW
};

static int remove_any(const char *path)
{
    int result = hvd_files_remove(AT_FDCWD, path, false);
    return result != 0 && errno == EISDIR ? hvd_files_remove(AT_FDCWD, path, true) : result;
}

static int make_link(int from_folder, const char *from, int to_folder, const char *to, int flags)
{
    HvdPlace source;
    if (flags & AT_EMPTY_PATH && !*from)
        return AT(to_folder, to, NEW, linkat(from_folder, from, AT_FDCWD, place.path, flags));
    /* The file can be changed through its new name. */
    if (hvd_files_locate(from_folder, from, HVD_FILE_WRITE | (flags & AT_SYMLINK_FOLLOW ? ALTER : ALTER_LINK),
                         &source) != 0)
        return -1;
    return AT(to_folder, to, NEW, linkat(AT_FDCWD, source.path, AT_FDCWD, place.path, flags));
}

static int change_owner(int folder, const char *path, uid_t user, gid_t group, int flags)
{
    if (flags & AT_EMPTY_PATH && !*path)
        return fchownat(folder, path, user, group, flags);
    return AT(folder, path, ALTER | hvd_libc_following(flags),
              fchownat(AT_FDCWD, place.path, user, group, flags));
}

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
CHANGING(int, link, (const char *from, const char *to), (from, to), make_link(AT_FDCWD, from, AT_FDCWD, to, 0))
CHANGING(int, linkat, (int from_folder, const char *from, int to_folder, const char *to, int flags),
         (from_folder, from, to_folder, to, flags), make_link(from_folder, from, to_folder, to, flags))
CHANGING(int, symlink, (const char *target, const char *path), (target, path), HERE(path, NEW, symlink(target, place.path)))
CHANGING(int, symlinkat, (const char *target, int folder, const char *path), (target, folder, path),
         AT(folder, path, NEW, symlink(target, place.path)))
CHANGING(int, mkfifo, (const char *path, mode_t mode), (path, mode), HERE(path, NEW, mkfifo(place.path, mode)))
CHANGING(int, mkfifoat, (int folder, const char *path, mode_t mode), (folder, path, mode),
         AT(folder, path, NEW, mkfifo(place.path, mode)))
CHANGING(int, truncate, (const char *path, off_t size), (path, size), HERE(path, HVD_FILE_WRITE, truncate(place.path, size)))
CHANGING(int, truncate64, (const char *path, off64_t size), (path, size),
         HERE(path, HVD_FILE_WRITE, truncate(place.path, size)))

/* Rank 0 keeps no record of these. */
READING(int, flock, (int fd, int operation), (fd, operation), hvd_files_is_borrowed(fd) ? 0 : flock(fd, operation))
READING(int, chmod, (const char *path, mode_t mode), (path, mode), HERE(path, ALTER, chmod(place.path, mode)))
READING(int, fchmodat, (int folder, const char *path, mode_t mode, int flags), (folder, path, mode, flags),
        AT(folder, path, ALTER | hvd_libc_following(flags), fchmodat(AT_FDCWD, place.path, mode, flags)))
READING(int, chown, (const char *path, uid_t user, gid_t group), (path, user, group),
        change_owner(AT_FDCWD, path, user, group, 0))
READING(int, lchown, (const char *path, uid_t user, gid_t group), (path, user, group),
        change_owner(AT_FDCWD, path, user, group, AT_SYMLINK_NOFOLLOW))
READING(int, fchownat, (int folder, const char *path, uid_t user, gid_t group, int flags),
        (folder, path, user, group, flags), change_owner(folder, path, user, group, flags))
READING(int, utime, (const char *path, const struct utimbuf *times), (path, times),
        HERE(path, ALTER, utime(place.path, times)))
READING(int, utimes, (const char *path, const struct timeval times[2]), (path, times),
        HERE(path, ALTER, utimes(place.path, times)))
READING(int, lutimes, (const char *path, const struct timeval times[2]), (path, times),
        HERE(path, ALTER_LINK, lutimes(place.path, times)))
READING(int, utimensat, (int folder, const char *path, const struct timespec times[2], int flags),
        (folder, path, times, flags),
        AT(folder, path, ALTER | hvd_libc_following(flags), utimensat(AT_FDCWD, place.path, times, flags)))
READING(int, setxattr, (const char *path, const char *name, const void *value, size_t size, int flags),
        (path, name, value, size, flags), HERE(path, ALTER, setxattr(place.path, name, value, size, flags)))
READING(int, lsetxattr, (const char *path, const char *name, const void *value, size_t size, int flags),
        (path, name, value, size, flags), HERE(path, ALTER_LINK, lsetxattr(place.path, name, value, size, flags)))
READING(int, removexattr, (const char *path, const char *name), (path, name),
        HERE(path, ALTER, removexattr(place.path, name)))
READING(int, lremovexattr, (const char *path, const char *name), (path, name),
        HERE(path, ALTER_LINK, lremovexattr(place.path, name)))
/* clang-format on */
