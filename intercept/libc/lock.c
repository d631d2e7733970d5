/* File locks. A lock of another rank on a real file would bar rank 0, which takes it for all of them. */
#include "intercept/libc/internal.h"

#include <stdarg.h>
#include <sys/file.h>

typedef struct {
    int command;
    void *range;  /* for fcntl */
    off_t length; /* for lockf */
} Request;

static int lock_file(int fd, const void *operation)
{
    return flock(fd, *(const int *)operation);
}

static int lock_range(int fd, const void *request)
{
    return fcntl(fd, ((const Request *)request)->command, ((const Request *)request)->range);
}

static int lock_section(int fd, const void *request)
{
    return lockf(fd, ((const Request *)request)->command, ((const Request *)request)->length);
}

static int file_lock(int fd, int operation)
{
    int type = operation & LOCK_EX ? F_WRLCK : operation & LOCK_SH ? F_RDLCK : F_UNLCK;
    return hvd_files_lock(fd, type, lock_file, &operation);
}

static int section_lock(int fd, int command, off_t length)
{
    return command == F_TEST ? lockf(fd, command, length)
                             : hvd_files_lock(fd, command == F_ULOCK ? F_UNLCK : F_WRLCK, lock_section,
                                              &(Request){command, .length = length});
}

READING(int, flock, (int fd, int operation), (fd, operation), file_lock(fd, operation))
READING(int, lockf, (int fd, int command, off_t length), (fd, command, length),
        section_lock(fd, command, length))
READING(int, lockf64, (int fd, int command, off64_t length), (fd, command, length),
        section_lock(fd, command, length))

#define CONTROL(name)                                                                   \
    HVD_EXPORT int name(int fd, int command, ...)                                       \
    {                                                                                   \
        va_list rest;                                                                   \
        va_start(rest, command);                                                        \
        void *argument = va_arg(rest, void *);                                          \
        va_end(rest);                                                                   \
        if (!hvd_libc_is_locking(command) || !argument || !hvd_files_enter_reading())   \
            return NEXT(name)(fd, command, argument);                                   \
        int result = hvd_files_lock(fd, ((struct flock *)argument)->l_type, lock_range, \
                                    &(Request){command, .range = argument});            \
        hvd_files_leave();                                                              \
        return result;                                                                  \
    }

CONTROL(fcntl)
CONTROL(fcntl64)
