#include "shim/base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PARENT_FIELD = 4, START_FIELD = 22 };

static int open_part(pid_t pid, const char *part)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", (int)pid, part);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static void read_part(pid_t pid, const char *part, char *text, size_t size)
{
    int fd = open_part(pid, part);
    ssize_t count = fd < 0 ? 0 : read(fd, text, size - 1);
    text[count > 0 ? count : 0] = '\0';
    if (fd >= 0)
        close(fd);
}

uint64_t hvd_process_bytes_written(pid_t pid)
{
    char text[256];
    read_part(pid, "io", text, sizeof text);
    const char *field = strstr(text, "wchar:");
    return field ? strtoull(field + strlen("wchar:"), NULL, 10) : 0;
}

HvdProcess hvd_process_look(pid_t pid)
{
    HvdProcess process = {0};
    char text[1024];
    read_part(pid, "stat", text, sizeof text);
    /* The name may hold any character. */
    const char *name = strchr(text, '('), *at = strrchr(text, ')');
    if (!name || !at || !at[1])
        return process;
    snprintf(process.name, sizeof process.name, "%.*s", (int)(at - name - 1), name + 1);
    process.state = at[2];
    for (int field = 3; field <= START_FIELD && (at = strchr(at + 1, ' ')); field++) {
        if (field == PARENT_FIELD)
            process.parent = (pid_t)strtol(at, NULL, 10);
        if (field == START_FIELD)
            process.start = strtoull(at, NULL, 10);
    }
    return process;
}

bool hvd_process_shares(pid_t pid, const char *variable)
{
    char wanted[128], chunk[4096];
    const char *value = getenv(variable);
    int length = snprintf(wanted, sizeof wanted, "%s=%s", variable, value ? value : "");
    int fd = length < (int)sizeof wanted ? open_part(pid, "environ") : -1, matched = 0;
    for (ssize_t count; fd >= 0 && matched <= length && (count = read(fd, chunk, sizeof chunk)) > 0;)
        for (ssize_t i = 0; i < count && matched <= length; i++)
            matched = matched >= 0 && chunk[i] == wanted[matched] ? matched + 1 : chunk[i] ? -1 : 0;
    if (fd >= 0)
        close(fd);
    return matched > length;
}

bool hvd_process_has_exited(pid_t pid)
{
    struct pollfd process = {(int)syscall(SYS_pidfd_open, pid, 0), POLLIN, 0};
    if (process.fd < 0)
        return kill(pid, 0) != 0 && errno == ESRCH;
    bool exited = poll(&process, 1, 0) > 0;
    close(process.fd);
    return exited;
}
