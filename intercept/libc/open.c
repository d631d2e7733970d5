/* Opening files. glibc's own calls to open cannot be interposed, so its callers are here too. */
#include "intercept/libc/internal.h"

#include <stdarg.h>
#include <sys/random.h>

static unsigned intent_of(int flags)
{
    unsigned intent = flags & O_NOFOLLOW ? HVD_FILE_NOFOLLOW : 0;
    if (flags & O_PATH)
        return intent;
    if ((flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC)
        intent |= HVD_FILE_WRITE | (flags & O_TRUNC ? HVD_FILE_TRUNCATE : 0);
    if (flags & O_CREAT)
        intent |= HVD_FILE_CREATE | (flags & O_EXCL ? HVD_FILE_EXCLUSIVE : 0);
    return intent;
}

static bool enter_for(int flags)
{
    return intent_of(flags) & (HVD_FILE_WRITE | HVD_FILE_CREATE) ? hvd_files_enter()
                                                                 : hvd_files_enter_reading();
}

int hvd_libc_open(int folder, const char *path, int flags, mode_t mode)
{
    for (HvdPlace place;;) {
        if (hvd_files_locate(folder, path, intent_of(flags), &place) != 0)
            return -1;
        /* Opening a pipe blocks, and the program's signal handlers must run in its view. */
        hvd_files_leave();
        int fd = NEXT(openat)(AT_FDCWD, place.path, place.borrowed ? flags & ~O_CREAT : flags, mode);
        hvd_files_enter();
        hvd_files_hold(&place, fd);
        if (!hvd_files_stale(&place))
            return fd;
        if (fd >= 0)
            close(fd);
    }
}

#define OPEN(name, folder, parameters, ...)                                \
    HVD_EXPORT int name parameters                                         \
    {                                                                      \
        va_list rest;                                                      \
        va_start(rest, flags);                                             \
        mode_t mode = __OPEN_NEEDS_MODE(flags) ? va_arg(rest, mode_t) : 0; \
        va_end(rest);                                                      \
        if (!enter_for(flags))                                             \
            return NEXT(name)(__VA_ARGS__, flags, mode);                   \
        int fd = hvd_libc_open(folder, path, flags, mode);                 \
        hvd_files_leave();                                                 \
        return fd;                                                         \
    }

OPEN(open, AT_FDCWD, (const char *path, int flags, ...), path)
OPEN(open64, AT_FDCWD, (const char *path, int flags, ...), path)
OPEN(openat, folder, (int folder, const char *path, int flags, ...), folder, path)
OPEN(openat64, folder, (int folder, const char *path, int flags, ...), folder, path)

static int flags_of(const char *mode)
{
    size_t length = strcspn(mode, ",");
    int flags = *mode == 'r' ? 0 : O_CREAT | (*mode == 'w' ? O_TRUNC : 0);
    flags |= *mode != 'r' || memchr(mode, '+', length) ? O_RDWR : O_RDONLY;
    return flags | (memchr(mode, 'x', length) ? O_EXCL : 0);
}

static FILE *open_stream(const char *path, const char *mode, FILE *reused)
{
    if (!path)
        return reused ? freopen(NULL, mode, reused) : NULL;
    for (HvdPlace place;;) {
        if (hvd_files_locate(AT_FDCWD, path, intent_of(flags_of(mode)), &place) != 0)
            return NULL;
        FILE *stream = reused ? freopen(place.path, mode, reused) : fopen(place.path, mode);
        hvd_files_hold(&place, stream ? fileno(stream) : -1);
        if (!hvd_files_stale(&place))
            return stream;
        if (stream && !reused)
            fclose(stream);
    }
}

/* Makes a folder if `flags` has O_DIRECTORY. */
static int make_temporary(char *pattern, int suffix, int flags)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyz0123456789", blank[] = "XXXXXX";
    unsigned char noise[sizeof blank - 1];
    if (suffix < 0 || strlen(pattern) < sizeof noise + (size_t)suffix)
        return errno = EINVAL, -1;
    char *name = pattern + strlen(pattern) - suffix - sizeof noise;
    if (strncmp(name, blank, sizeof noise) != 0)
        return errno = EINVAL, -1;
    int result = -1;
    while (getrandom(noise, sizeof noise, 0) == sizeof noise) {
        for (size_t i = 0; i < sizeof noise; i++)
            name[i] = letters[noise[i] % (sizeof letters - 1)];
        result = flags & O_DIRECTORY ? hvd_files_mkdir(AT_FDCWD, pattern, 0700)
                                     : hvd_libc_open(AT_FDCWD, pattern,
                                                     (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL, 0600);
        if (result >= 0 || errno != EEXIST)
            break;
    }
    return result;
}

/* clang-format off */
#define WITH_SUFFIX(bits) \
    CHANGING(int, __open##bits##_2, (const char *path, int flags), (path, flags), hvd_libc_open(AT_FDCWD, path, flags, 0)) \
    CHANGING(int, __openat##bits##_2, (int folder, const char *path, int flags), (folder, path, flags), \
             hvd_libc_open(folder, path, flags, 0)) \
    CHANGING(int, creat##bits, (const char *path, mode_t mode), (path, mode), \
             hvd_libc_open(AT_FDCWD, path, O_WRONLY | O_CREAT | O_TRUNC, mode)) \
    CHANGING(FILE *, fopen##bits, (const char *path, const char *mode), (path, mode), open_stream(path, mode, NULL)) \
    CHANGING(FILE *, freopen##bits, (const char *path, const char *mode, FILE *stream), (path, mode, stream), \
             open_stream(path, mode, stream)) \
    CHANGING(int, mkstemp##bits, (char *pattern), (pattern), make_temporary(pattern, 0, 0)) \
    CHANGING(int, mkostemp##bits, (char *pattern, int flags), (pattern, flags), make_temporary(pattern, 0, flags)) \
    CHANGING(int, mkstemps##bits, (char *pattern, int suffix), (pattern, suffix), make_temporary(pattern, suffix, 0)) \
    CHANGING(int, mkostemps##bits, (char *pattern, int suffix, int flags), (pattern, suffix, flags), \
             make_temporary(pattern, suffix, flags))

WITH_SUFFIX()
WITH_SUFFIX(64)
CHANGING(char *, mkdtemp, (char *pattern), (pattern), make_temporary(pattern, 0, O_DIRECTORY) == 0 ? pattern : NULL)
/* clang-format on */
