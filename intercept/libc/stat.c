/* Calls that ask about a path. */
#include "intercept/libc/internal.h"

#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

static bool means_descriptor(const char *path, int flags)
{
    return flags & AT_EMPTY_PATH && (!path || !*path);
}

static int identify(int result, void *out, const HvdResolvedPath *place, int fd)
{
    struct stat *status = out;
    if (result == 0 && !place && S_ISREG(status->st_mode))
        hvd_files_identify(fd, status);
    ino_t id = result == 0 && S_ISDIR(status->st_mode) ? hvd_files_folder_id(place, fd) : 0;
    if (id) {
        status->st_ino = id;
        status->st_dev = 0;
        status->st_nlink = 1; /* the count of subfolders is not known */
    }
    return result;
}

/* These two make the system call themselves. Before 2.33 glibc had only the __xstat functions, and since then
 * it has them only for old programs. On our processors every version of the structure is the kernel's. */
static int status_at(int folder, const char *path, void *status, int flags)
{
    HvdResolvedPath place;
    if (means_descriptor(path, flags))
        return identify((int)syscall(SYS_newfstatat, folder, "", status, flags), status, NULL, folder);
    return identify(hvd_files_find(folder, path, hvd_libc_following(flags), &place, status), status, &place,
                    -1);
}

static int descriptor_status(int fd, void *status)
{
    return identify((int)syscall(SYS_fstat, fd, status), status, NULL, fd);
}

static struct statx_timestamp extended_time(struct timespec time)
{
    return (struct statx_timestamp){.tv_sec = time.tv_sec, .tv_nsec = (uint32_t)time.tv_nsec};
}

static int extended_status(int folder, const char *path, int flags, unsigned mask, struct statx *status)
{
    HvdResolvedPath place;
    struct stat found;
    bool has_path = !means_descriptor(path, flags);
    if (has_path ? identify(hvd_files_find(folder, path, hvd_libc_following(flags), &place, &found), &found,
                            &place, -1)
                 : status_at(folder, path, &found, flags))
        return -1;
    if (statx(has_path ? AT_FDCWD : folder, has_path ? place.path : "", flags, mask, status) != 0)
        *status = (struct statx){.stx_mask = STATX_BASIC_STATS};
    status->stx_mode = (uint16_t)found.st_mode;
    status->stx_size = (uint64_t)found.st_size;
    status->stx_ino = found.st_ino;
    status->stx_nlink = (uint32_t)found.st_nlink;
    status->stx_dev_major = major(found.st_dev);
    status->stx_dev_minor = minor(found.st_dev);
    status->stx_mtime = extended_time(found.st_mtim);
    status->stx_ctime = extended_time(found.st_ctim);
    return 0;
}

/* The ranks have agreed that the file exists, even if it is gone by now. */
static int may_access(const char *place, int mode, int flags)
{
    return !mode || faccessat(AT_FDCWD, place, mode, flags) == 0 || errno == ENOENT ? 0 : -1;
}

static int access_at(int folder, const char *path, int mode, int flags)
{
    if (means_descriptor(path, flags))
        return faccessat(folder, path, mode, flags);
    return AT(folder, path, hvd_libc_following(flags), may_access(place.path, mode, flags));
}

static int note_chdir(int result)
{
    hvd_files_note_chdir();
    return result;
}

/* Where glibc has the modern functions, the __xstat wrappers call those outside the view. */
#if __GLIBC_PREREQ(2, 33)
#define MODERN(...) READING(int, __VA_ARGS__)
#define ANCIENT(name, parameters, arguments, in_view, modern) \
    WRAPPER(hvd_files_enter_reading, int, name, parameters, ((void)version, modern), in_view)
#else
#define MODERN(...)
#define ANCIENT(name, parameters, arguments, in_view, modern) \
    READING(int, name, parameters, arguments, in_view)
#endif

static ssize_t read_link(int folder, const char *path, char *out, size_t size)
{
    if (!*path || (hvd_files_are_real() && hvd_files_is_virtual(path)))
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
    HvdResolvedPath place;
    struct stat found;
    if (hvd_files_find(AT_FDCWD, path, 0, &place, &found) != 0)
        return NULL;
    if (!place.type)
        return realpath(place.path, out);
    hvd_files_name(place.path);
    return deliver(place.path, out, out ? PATH_MAX : 0);
}

static char *working_folder(char *out, size_t size)
{
    char path[PATH_MAX];
    if (hvd_files_are_real())
        return getcwd(out, size);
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
READING(int, access, (const char *path, int mode), (path, mode), access_at(AT_FDCWD, path, mode, 0))
READING(int, eaccess, (const char *path, int mode), (path, mode), access_at(AT_FDCWD, path, mode, AT_EACCESS))
READING(int, euidaccess, (const char *path, int mode), (path, mode), access_at(AT_FDCWD, path, mode, AT_EACCESS))
READING(int, faccessat, (int folder, const char *path, int mode, int flags), (folder, path, mode, flags),
        access_at(folder, path, mode, flags))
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
CHANGING(int, chdir, (const char *path), (path), note_chdir(HERE(path, 0, chdir(place.path))))
CHANGING(int, fchdir, (int fd), (fd), note_chdir(fchdir(fd)))
READING(char *, getcwd, (char *out, size_t size), (out, size), working_folder(out, size))
READING(char *, __getcwd_chk, (char *out, size_t size, size_t room), (out, size, room), working_folder(out, size))
READING(char *, get_current_dir_name, (void), (), working_folder(NULL, 0))
/* clang-format on */
