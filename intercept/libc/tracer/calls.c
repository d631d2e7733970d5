/* Decides what becomes of a traced program's system call, and serves those that take no path. */
#include "intercept/libc/internal.h"
#include "intercept/libc/tracer/tracer.h"
#include "shim/base/proc_info.h"

#include <sys/param.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

enum { OPENAT2 = 437, IO_URING_SETUP = 425 };

void hvd_traced_finish(HvdTracedCall *call, long result)
{
    call->outcome = HVD_CALL_DONE;
    call->result = result < 0 ? -errno : result;
}

void hvd_traced_finish_with(HvdTracedCall *call, long result, uint64_t address, const void *bytes,
                            size_t count)
{
    if (result >= 0 && hvd_tracee_write(call->thread, address, bytes, count) != count)
        result = -1, errno = EFAULT;
    hvd_traced_finish(call, result);
}

void hvd_traced_redirect(HvdTracedCall *call, int argument, const char *path)
{
    call->outcome = HVD_CALL_REDIRECTED;
    call->replaced = argument;
    snprintf(call->bytes, sizeof call->bytes, "%s", path);
}

int hvd_tracee_open(pid_t thread, int fd)
{
    char link[64];
    snprintf(link, sizeof link, fd == AT_FDCWD ? "/proc/%d/cwd" : "/proc/%d/fd/%d", (int)thread, fd);
    return open(link, O_PATH | O_CLOEXEC);
}

/* False for a process in a container that the program has started, and for another user's process. */
bool hvd_tracee_shares_our_files(pid_t thread)
{
    static const char *const parts[] = {"root", "ns/mnt"};
    char path[64];
    struct stat ours, theirs;
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        snprintf(path, sizeof path, "/proc/self/%s", parts[i]);
        if (stat(path, &ours) != 0)
            continue;
        snprintf(path, sizeof path, "/proc/%d/%s", (int)thread, parts[i]);
        if (stat(path, &theirs) != 0 || ours.st_ino != theirs.st_ino || ours.st_dev != theirs.st_dev)
            return false;
    }
    snprintf(path, sizeof path, "/proc/%d/", (int)thread);
    return stat(path, &theirs) == 0 && theirs.st_uid == geteuid();
}

long hvd_tracee_status_field(pid_t thread, const char *name, int base, long otherwise)
{
    char text[512];
    hvd_process_read(thread, "status", text, sizeof text);
    const char *field = strstr(text, name);
    return field ? strtol(field + strlen(name), NULL, base) : otherwise;
}

static void name_working_folder(HvdTracedCall *call)
{
    char name[PATH_MAX];
    int folder = hvd_tracee_open(call->thread, AT_FDCWD);
    hvd_files_enter();
    bool is_named =
        folder >= 0 && hvd_tracee_shares_our_files(call->thread) && hvd_files_folder_name(folder, name) == 0;
    hvd_files_leave();
    close(folder);
    errno = ERANGE;
    if (is_named)
        hvd_traced_finish_with(call, strlen(name) < call->arguments[1] ? (long)strlen(name) + 1 : -1,
                               call->arguments[0], name, strlen(name) + 1);
}

static void spare_borrowed(HvdTracedCall *call)
{
    int fd = hvd_tracee_open(call->thread, (int)call->arguments[0]);
    hvd_files_enter();
    if (fd >= 0 && hvd_files_is_borrowed(fd))
        hvd_traced_finish(call, 0);
    hvd_files_leave();
    close(fd);
}

static void place_socket(HvdTracedCall *call)
{
    const size_t head = offsetof(struct sockaddr_un, sun_path);
    struct sockaddr_un address = {0};
    char path[PATH_MAX] = "";
    HvdResolvedPath place;
    hvd_tracee_read(call->thread, call->arguments[1], &address,
                    MIN((socklen_t)call->arguments[2], sizeof address));
    memcpy(path, address.sun_path, sizeof address.sun_path);
    int folder = address.sun_family == AF_UNIX && *path ? hvd_tracee_open(call->thread, AT_FDCWD) : -1;
    if (folder < 0)
        return;
    bool is_there = fchdir(folder) == 0;
    close(folder);
    hvd_files_enter();
    int result = !is_there                  ? -1
                 : call->number == SYS_bind ? hvd_files_locate_socket(path, &place)
                                            : hvd_files_locate(AT_FDCWD, path, 0, &place);
    hvd_files_leave();
    if (result != 0) {
        hvd_traced_finish(call, -1);
    } else if (!place.borrowed && strcmp(place.path, path) != 0) {
        hvd_traced_redirect(call, 1, "");
        memcpy(call->bytes, &address, head);
        snprintf(call->bytes + head, sizeof address.sun_path, "%.107s", place.path);
        call->arguments[2] = sizeof address;
    }
}

void hvd_traced_call(HvdTracedCall *call)
{
    long number = call->number;
    int command = (int)call->arguments[1];
    bool is_lock = number == SYS_flock || (number == SYS_fcntl && hvd_libc_is_locking(command));
    if (is_lock || number == SYS_fchmod || number == SYS_fchown || number == SYS_fsetxattr ||
        number == SYS_fremovexattr || (number == SYS_utimensat && !call->arguments[1]))
        spare_borrowed(call);
    else if (number == SYS_getdents64)
        hvd_traced_getdents(call);
    else if (number == SYS_close || number == SYS_lseek)
        hvd_traced_end_listing(call);
    else if (number == SYS_getcwd && !hvd_files_are_real())
        name_working_folder(call);
    else if (number == SYS_bind || number == SYS_connect)
        place_socket(call);
    else if (number == OPENAT2 || number == IO_URING_SETUP)
        errno = ENOSYS, hvd_traced_finish(call, -1); /* programs then use the older calls */
    else
        hvd_traced_path_call(call);
}
