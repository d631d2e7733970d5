#include "shim/base/blocked_threads.h"
#include "shim/base/file_io.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MOST_POLLED = 256 };

typedef struct {
    pid_t thread;
    const struct stat *file;
    unsigned long first, second; /* the call's arguments */
} Call;

static ssize_t read_part(pid_t thread, const char *part, void *out, size_t size, unsigned long offset)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task/%d/%s", (int)thread, (int)thread, part);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t count = fd < 0 ? -1 : pread(fd, out, size, (off_t)offset);
    hvd_close(fd);
    return count;
}

static bool is_file(const Call *call, long fd)
{
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)call->thread, (int)fd);
    return stat(path, &status) == 0 && status.st_dev == call->file->st_dev &&
           status.st_ino == call->file->st_ino;
}

static bool selects(const Call *call)
{
    fd_set readable;
    FD_ZERO(&readable);
    int count = MIN((int)call->first, FD_SETSIZE);
    if (count > 0 && call->second)
        read_part(call->thread, "mem", &readable, (size_t)(count + 7) / 8, call->second);
    for (int fd = 0; fd < count; fd++)
        if (FD_ISSET(fd, &readable) && is_file(call, fd))
            return true;
    return false;
}

static bool polls(const Call *call)
{
    struct pollfd polled[MOST_POLLED];
    ssize_t bytes =
        read_part(call->thread, "mem", polled, MIN(call->second, MOST_POLLED) * sizeof *polled, call->first);
    for (ssize_t i = 0; i < bytes / (ssize_t)sizeof *polled; i++)
        if (polled[i].events & POLLIN && is_file(call, polled[i].fd))
            return true;
    return false;
}

static bool epolls(const Call *call)
{
    char part[32], text[8192] = "";
    snprintf(part, sizeof part, "fdinfo/%d", (int)call->first);
    read_part(call->thread, part, text, sizeof text - 1, 0);
    for (const char *at = text; (at = strstr(at, "tfd:"));)
        if (is_file(call, strtol(at += strlen("tfd:"), NULL, 10)))
            return true;
    return false;
}

static bool awaits(long number, const Call *call)
{
    switch (number) {
    case SYS_read:
    case SYS_readv:
    case SYS_splice:
        return is_file(call, (long)call->first);
#ifdef SYS_select /* arm64 has only the newer calls */
    case SYS_select:
#endif
    case SYS_pselect6:
        return selects(call);
#ifdef SYS_poll
    case SYS_poll:
#endif
    case SYS_restart_syscall: /* what a poll becomes after Ctrl-Z */
    case SYS_ppoll:
        return polls(call);
#ifdef SYS_epoll_wait
    case SYS_epoll_wait:
#endif
    case SYS_epoll_pwait:
        return epolls(call);
    default:
        return false;
    }
}

HvdWaiting hvd_thread_awaits(pid_t thread, const struct stat *file)
{
    char text[256] = "", *end = NULL;
    if (read_part(thread, "syscall", text, sizeof text - 1, 0) < 0)
        return errno == EACCES || errno == EPERM || access("/proc/self/syscall", F_OK) != 0 ? HVD_WAIT_UNKNOWN
                                                                                            : HVD_WAITS_NOT;
    long number = strtol(text, &end, 10);
    if (end == text) /* "running" */
        return HVD_WAITS_NOT;
    Call call = {thread, file, .first = strtoul(end, &end, 16)};
    call.second = strtoul(end, NULL, 16);
    return awaits(number, &call) ? HVD_WAITS : HVD_WAITS_NOT;
}
