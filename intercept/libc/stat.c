/* Calls that ask about a path. */
#include "intercept/libc/internal.h"

#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/xattr.h>

/* Before 2.33 glibc had only the __xstat functions, and since then it has them only for old programs. On our
 * processors every version of the structure is the kernel's. */
static int real_status(int folder, const char *path, void *status, int flags)
{
    return (int)syscall(SYS_newfstatat, folder, path, status, flags);
}

static bool means_descriptor(const char *path, int flags)
{
    return flags & AT_EMPTY_PATH && (!path || !*path);
}

static int identify(int result, void *out, const HvdPlace *place, int fd)
{
    struct stat *status = out;
    ino_t id = result == 0 && S_ISDIR(status->st_mode) ? hvd_files_folder_id(place, fd) : 0;
    if (id) {
        status->st_ino = id;
        status->st_dev = 0;
        status->st_nlink = 1; /* the count of subfolders is not known */
    }
    return result;
}

static int identify_extended(int result, struct statx *status, const HvdPlace *place, int fd)
{
    ino_t id = result == 0 && S_ISDIR(status->stx_mode) ? hvd_files_folder_id(place, fd) : 0;
    if (id) {
        status->stx_ino = id;
        status->stx_dev_major = status->stx_dev_minor = 0;
        status->stx_nlink = 1;
    }
    return result;
}

static int status_at(int folder, const char *path, void *status, int flags)
{
    if (means_descriptor(path, flags))
        return identify(real_status(folder, "", status, flags), status, NULL, folder);
    return AT(folder, path, hvd_libc_following(flags),
              identify(real_status(AT_FDCWD, place.path, status, flags), status, &place, -1));
}

static int descriptor_status(int fd, void *status)
{
    return fd < 0 ? (errno = EBADF, -1) : status_at(fd, "", status, AT_EMPTY_PATH);
}

static int extended_status(int folder, const char *path, int flags, unsigned mask, struct statx *status)
{
    if (means_descriptor(path, flags))
        return identify_extended(statx(folder, "", flags, mask, status), status, NULL, folder);
    return AT(folder, path, hvd_libc_following(flags),
              identify_extended(statx(AT_FDCWD, place.path, flags, mask, status), status, &place, -1));
}

/* For the functions that this glibc may lack. */
#define STATUS(name, parameters, arguments, in_view, otherwise) \
    HVD_EXPORT int name parameters;                             \
    int name parameters                                         \
    {                                                           \
        if (!hvd_files_enter_reading())                         \
            return otherwise;                                   \
        int outcome = (in_view);                                \
        hvd_files_leave();                                      \
        return outcome;                                         \
    }
#if __GLIBC_PREREQ(2, 33)
#define MODERN(...) READING(int, __VA_ARGS__)
#define ANCIENT(name, parameters, arguments, in_view, modern) \
    STATUS(name, parameters, arguments, in_view, ((void)version, modern))
#else
#define MODERN(...)
#define ANCIENT(name, parameters, arguments, in_view, modern) \
    READING(int, name, parameters, arguments, in_view)
#endif

static ssize_t read_link(int folder, const char *path, char *out, size_t size)
{
    if (!*path)
        return readlinkat(folder, path, out, size);
    char target[PATH_MAX];
    ssize_t length = AT(folder, path, HVD_FILE_NOFOLLOW, readlink(place.path, target, sizeof target - 1));
    if (length < 0)
        return -1;
    target[length] = '\0';
    hvd_files_name(target); /* links in /proc lead into the layers */
    length = (ssize_t)strnlen(target, size);
    memcpy(out, target, (size_t)length);
    return length;
}

static char *deliver(const char *path, char *out, size_t size)
{
    if (out && strlen(path) >= size)
        return errno = ERANGE, NULL;
    if (!out && !(out = malloc(size > strlen(path) ? size : strlen(path) + 1)))
        return NULL;
    stpcpy(out, path);
    return out;
}

static char *real_path(const char *path, char *out)
{
    HvdPlace place;
    if (hvd_files_locate(AT_FDCWD, path, 0, &place) != 0)
        return NULL;
    if (!place.type)
        return realpath(place.path, out);
    hvd_files_name(place.path);
    return deliver(place.path, out, out ? PATH_MAX : 0);
}

static char *working_folder(char *out, size_t size)
{
    char path[PATH_MAX];
    return hvd_files_folder_name(AT_FDCWD, path) == 0 ? deliver(path, out, size) : NULL;
}

/* clang-format off */
#define WITH_SUFFIX(bits) \
    MODERN(stat##bits, (const char *path, struct stat##bits *out), (path, out), status_at(AT_FDCWD, path, out, 0)) \
    MODERN(lstat##bits, (const char *path, struct stat##bits *out), (path, out), \
           status_at(AT_FDCWD, path, out, AT_SYMLINK_NOFOLLOW)) \
    MODERN(fstat##bits, (int fd, struct stat##bits *out), (fd, out), descriptor_status(fd, out)) \
    MODERN(fstatat##bits, (int folder, const char *path, struct stat##bits *out, int flags), (folder, path, out, flags), \
           status_at(folder, path, out, flags)) \
    ANCIENT(__xstat##bits, (int version, const char *path, struct stat##bits *out), (version, path, out), \
            status_at(AT_FDCWD, path, out, 0), stat##bits(path, out)) \
    ANCIENT(__lxstat##bits, (int version, const char *path, struct stat##bits *out), (version, path, out), \
            status_at(AT_FDCWD, path, out, AT_SYMLINK_NOFOLLOW), lstat##bits(path, out)) \
    ANCIENT(__fxstat##bits, (int version, int fd, struct stat##bits *out), (version, fd, out), \
            descriptor_status(fd, out), fstat##bits(fd, out)) \
    ANCIENT(__fxstatat##bits, (int version, int folder, const char *path, struct stat##bits *out, int flags), \
            (version, folder, path, out, flags), status_at(folder, path, out, flags), fstatat##bits(folder, path, out, flags)) \
    READING(int, statfs##bits, (const char *path, struct statfs##bits *out), (path, out), \
            HERE(path, 0, statfs##bits(place.path, out))) \
    READING(int, statvfs##bits, (const char *path, struct statvfs##bits *out), (path, out), \
            HERE(path, 0, statvfs##bits(place.path, out)))

WITH_SUFFIX()
WITH_SUFFIX(64)
READING(int, statx, (int folder, const char *path, int flags, unsigned mask, struct statx *out),
        (folder, path, flags, mask, out), extended_status(folder, path, flags, mask, out))
READING(int, access, (const char *path, int mode), (path, mode), HERE(path, 0, access(place.path, mode)))
READING(int, eaccess, (const char *path, int mode), (path, mode), HERE(path, 0, eaccess(place.path, mode)))
READING(int, euidaccess, (const char *path, int mode), (path, mode), HERE(path, 0, euidaccess(place.path, mode)))
READING(int, faccessat, (int folder, const char *path, int mode, int flags), (folder, path, mode, flags),
        AT(folder, path, hvd_libc_following(flags), faccessat(AT_FDCWD, place.path, mode, flags)))
READING(ssize_t, readlink, (const char *path, char *out, size_t size), (path, out, size),
        read_link(AT_FDCWD, path, out, size))
READING(ssize_t, readlinkat, (int folder, const char *path, char *out, size_t size), (folder, path, out, size),
        read_link(folder, path, out, size))
READING(ssize_t, listxattr, (const char *path, char *out, size_t size), (path, out, size),
        HERE(path, 0, listxattr(place.path, out, size)))
READING(ssize_t, llistxattr, (const char *path, char *out, size_t size), (path, out, size),
        HERE(path, HVD_FILE_NOFOLLOW, llistxattr(place.path, out, size)))
READING(ssize_t, getxattr, (const char *path, const char *name, void *out, size_t size), (path, name, out, size),
        HERE(path, 0, getxattr(place.path, name, out, size)))
READING(ssize_t, lgetxattr, (const char *path, const char *name, void *out, size_t size), (path, name, out, size),
        HERE(path, HVD_FILE_NOFOLLOW, lgetxattr(place.path, name, out, size)))
READING(char *, realpath, (const char *path, char *out), (path, out), real_path(path, out))
READING(char *, __realpath_chk, (const char *path, char *out, size_t room), (path, out, room), real_path(path, out))
READING(char *, canonicalize_file_name, (const char *path), (path), real_path(path, NULL))
READING(int, chdir, (const char *path), (path), HERE(path, 0, chdir(place.path)))
READING(char *, getcwd, (char *out, size_t size), (out, size), working_folder(out, size))
READING(char *, __getcwd_chk, (char *out, size_t size, size_t room), (out, size, room), working_folder(out, size))
READING(char *, get_current_dir_name, (void), (), working_folder(NULL, 0))
/* clang-format on */
