/* A traced program's calls on paths. The tracer makes each through libc, and so through the view. Where the
 * program needs a descriptor, it reopens the tracer's by its link in /proc. */
#include "intercept/libc/internal.h"
#include "intercept/libc/tracer/tracer.h"

#include <sys/param.h>
#include <sys/syscall.h>

enum { NONE = -1, FCHMODAT2 = 452, FACCESSAT2 = 439 };

typedef enum {
    OPEN,
    STAT,
    STATX,
    ACCESS,
    READLINK,
    CHDIR,
    EXECUTE,
    MKDIR,
    MKNOD,
    UNLINK,
    RENAME,
    LINK,
    SYMLINK,
    CHMOD,
    CHOWN,
    TRUNCATE,
    UTIMENS,
    OTHER_CHANGE, /* of attributes; only rank 0 makes it */
} Operation;

/* Where a call has its arguments. Those that follow `path`, or `path2`, are in the order of its *at form. */
typedef struct {
    long number;
    Operation operation;
    int folder, path, folder2, path2, flags_at, flags;
} Form;

/* clang-format off */
static const Form forms[] = {
    {SYS_openat, OPEN, 0, 1, NONE, NONE, 2, 0},
    {SYS_newfstatat, STAT, 0, 1, NONE, NONE, 3, 0},
    {SYS_fstat, STAT, 0, NONE, NONE, NONE, NONE, AT_EMPTY_PATH},
    {SYS_statx, STATX, 0, 1, NONE, NONE, 2, 0},
    {SYS_faccessat, ACCESS, 0, 1, NONE, NONE, NONE, 0},
    {FACCESSAT2, ACCESS, 0, 1, NONE, NONE, 3, 0},
    {SYS_readlinkat, READLINK, 0, 1, NONE, NONE, NONE, 0},
    {SYS_chdir, CHDIR, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_execve, EXECUTE, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_mkdirat, MKDIR, 0, 1, NONE, NONE, NONE, 0},
    {SYS_mknodat, MKNOD, 0, 1, NONE, NONE, NONE, 0},
    {SYS_unlinkat, UNLINK, 0, 1, NONE, NONE, 2, 0},
    {SYS_renameat, RENAME, 0, 1, 2, 3, NONE, 0},
    {SYS_renameat2, RENAME, 0, 1, 2, 3, 4, 0},
    {SYS_linkat, LINK, 0, 1, 2, 3, 4, 0},
    {SYS_symlinkat, SYMLINK, 1, 2, NONE, 0, NONE, 0},
    {SYS_fchmodat, CHMOD, 0, 1, NONE, NONE, NONE, 0},
    {FCHMODAT2, CHMOD, 0, 1, NONE, NONE, 3, 0},
    {SYS_fchownat, CHOWN, 0, 1, NONE, NONE, 4, 0},
    {SYS_truncate, TRUNCATE, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_utimensat, UTIMENS, 0, 1, NONE, NONE, 3, 0},
    {SYS_setxattr, OTHER_CHANGE, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_lsetxattr, OTHER_CHANGE, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_removexattr, OTHER_CHANGE, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_lremovexattr, OTHER_CHANGE, NONE, 0, NONE, NONE, NONE, 0},
#ifdef SYS_open
    {SYS_open, OPEN, NONE, 0, NONE, NONE, 1, 0},
    {SYS_creat, OPEN, NONE, 0, NONE, NONE, NONE, O_WRONLY | O_CREAT | O_TRUNC},
    {SYS_stat, STAT, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_lstat, STAT, NONE, 0, NONE, NONE, NONE, AT_SYMLINK_NOFOLLOW},
    {SYS_access, ACCESS, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_readlink, READLINK, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_mkdir, MKDIR, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_mknod, MKNOD, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_unlink, UNLINK, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_rmdir, UNLINK, NONE, 0, NONE, NONE, NONE, AT_REMOVEDIR},
    {SYS_rename, RENAME, NONE, 0, NONE, 1, NONE, 0},
    {SYS_link, LINK, NONE, 0, NONE, 1, NONE, 0},
    {SYS_symlink, SYMLINK, NONE, 1, NONE, 0, NONE, 0},
    {SYS_chmod, CHMOD, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_chown, CHOWN, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_lchown, CHOWN, NONE, 0, NONE, NONE, NONE, AT_SYMLINK_NOFOLLOW},
    {SYS_utime, OTHER_CHANGE, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_utimes, OTHER_CHANGE, NONE, 0, NONE, NONE, NONE, 0},
    {SYS_futimesat, OTHER_CHANGE, 0, 1, NONE, NONE, NONE, 0},
#endif
};
/* clang-format on */

typedef struct {
    int folder;
    char path[PATH_MAX];
} Target;

static void redirect_to_descriptor(HvdTracedCall *call, int argument, int fd)
{
    char link[64];
    snprintf(link, sizeof link, "/proc/%d/fd/%d", (int)getpid(), call->held = fd);
    if (fd < 0)
        hvd_traced_finish(call, -1);
    else
        hvd_traced_redirect(call, argument, link);
}

void hvd_traced_call_end(HvdTracedCall *call)
{
    if (call->held >= 0 && call->mode)
        fchmod(call->held, call->mode & ALLPERMS);
    hvd_close(call->held);
    call->held = -1;
    call->mode = 0;
    call->outcome = HVD_CALL_PASSED;
}

/* Fills in an empty `target`. False if the kernel should have the call as it is. */
static bool read_target(const HvdTracedCall *call, int folder_at, int path_at, Target *target)
{
    if (path_at != NONE) {
        size_t length = hvd_tracee_read(call->thread, call->arguments[path_at], target->path, PATH_MAX);
        if (!memchr(target->path, 0, length))
            return false;
    }
    int folder = folder_at == NONE ? AT_FDCWD : (int)call->arguments[folder_at];
    return *target->path == '/' || (target->folder = hvd_tracee_open(call->thread, folder)) >= 0;
}

static bool locate(const Target *target, HvdResolvedPath *place)
{
    hvd_files_enter();
    bool is_found = hvd_files_locate(target->folder, target->path, 0, place) == 0;
    hvd_files_leave();
    return is_found;
}

static void open_for(HvdTracedCall *call, const Form *form, const Target *target, int flags)
{
    HvdResolvedPath place;
    struct stat status;
    /* A pipe or a device may block, so the program opens that itself. */
    if (locate(target, &place) && !(flags & O_EXCL)) {
        hvd_files_enter();
        bool is_special =
            stat(place.path, &status) == 0 && !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode);
        hvd_files_leave();
        if (is_special && place.in_layer)
            hvd_traced_redirect(call, form->path, place.path);
        if (is_special)
            return;
    }
    mode_t mode = (mode_t)call->arguments[form->flags_at == NONE ? form->path + 1 : form->flags_at + 1];
    int fd = openat(target->folder, target->path, flags | O_CLOEXEC, mode);
    /* A new file may be opened for writing whatever its mode, but not reopened. */
    if (fd >= 0 && flags & O_CREAT && fstat(fd, &status) == 0 && (status.st_mode & 0600) != 0600 &&
        fchmod(fd, status.st_mode | 0600) == 0)
        call->mode = status.st_mode;
    if (form->flags_at != NONE)
        call->arguments[form->flags_at] =
            (unsigned)flags &
            ~(O_CREAT | O_EXCL | O_TRUNC | O_NOFOLLOW | ((flags & O_TMPFILE) == O_TMPFILE ? O_TMPFILE : 0));
    redirect_to_descriptor(call, form->path, fd);
}

static void query(HvdTracedCall *call, const Form *form, const Target *target, int flags)
{
    const uint64_t *rest = call->arguments + MAX(form->path, 0) + 1;
    union {
        struct stat status;
        struct statx extended;
        char link[PATH_MAX];
    } out;
    HvdResolvedPath place;
    if (form->operation == STAT) {
        hvd_traced_finish_with(call, fstatat(target->folder, target->path, &out.status, flags), rest[0], &out,
                               sizeof out.status);
    } else if (form->operation == STATX) {
        hvd_traced_finish_with(call,
                               statx(target->folder, target->path, flags, (unsigned)rest[1], &out.extended),
                               rest[2], &out, sizeof out.extended);
    } else if (form->operation == ACCESS) {
        hvd_traced_finish(call, faccessat(target->folder, target->path, (int)rest[0], flags));
    } else if (form->operation == READLINK) {
        ssize_t length = readlinkat(target->folder, target->path, out.link, MIN(rest[1], sizeof out.link));
        hvd_traced_finish_with(call, length, rest[0], &out, (size_t)length);
    } else if (form->operation == CHDIR) {
        redirect_to_descriptor(call, 0,
                               openat(target->folder, target->path, O_PATH | O_DIRECTORY | O_CLOEXEC));
    } else if (!hvd_files_are_real() && locate(target, &place) && place.in_layer) {
        hvd_traced_redirect(call, 0, place.path);
    }
}

static int truncate_at(const Target *target, off_t size)
{
    int fd = openat(target->folder, target->path, O_WRONLY | O_CLOEXEC),
        result = fd < 0 ? -1 : ftruncate(fd, size);
    hvd_close(fd);
    return result;
}

static int change(const HvdTracedCall *call, const Form *form, const Target *first, const Target *second,
                  int flags)
{
    const uint64_t *rest = call->arguments + form->path + 1;
    struct timespec times[2];
    switch (form->operation) {
    case MKDIR:
        return mkdirat(first->folder, first->path, (mode_t)rest[0]);
    case MKNOD:
        return mknodat(first->folder, first->path, (mode_t)rest[0], rest[1]);
    case UNLINK:
        return unlinkat(first->folder, first->path, flags);
    case RENAME:
        return renameat2(first->folder, first->path, second->folder, second->path, (unsigned)flags);
    case LINK:
        return linkat(first->folder, first->path, second->folder, second->path, flags);
    case SYMLINK:
        return symlinkat(second->path, first->folder, first->path);
    case CHMOD:
        return fchmodat(first->folder, first->path, (mode_t)rest[0], flags);
    case CHOWN:
        return fchownat(first->folder, first->path, (uid_t)rest[0], (gid_t)rest[1], flags);
    case TRUNCATE:
        return truncate_at(first, (off_t)rest[0]);
    case UTIMENS:
        return utimensat(first->folder, first->path,
                         hvd_tracee_read(call->thread, rest[0], times, sizeof times) ? times : NULL, flags);
    default:
        return 0;
    }
}

/* The program's own links in /proc mean something else to the tracer. */
static bool translate(pid_t thread, char path[PATH_MAX])
{
    static const char self[] = "/proc/self/";
    char rest[PATH_MAX];
    if (strncmp(path, self, strlen(self)) != 0)
        return !hvd_files_is_virtual(path);
    stpcpy(rest, path + strlen(self));
    return snprintf(path, PATH_MAX, "/proc/%d/%s", (int)thread, rest) < PATH_MAX;
}

static void call_on_path(HvdTracedCall *call, const Form *form)
{
    Target first = {.folder = AT_FDCWD}, second = {.folder = AT_FDCWD};
    int flags = form->flags_at == NONE ? form->flags : (int)call->arguments[form->flags_at];
    bool is_ours =
        read_target(call, form->folder, form->path, &first) &&
        (form->path2 == NONE || read_target(call, form->folder2, form->path2, &second)) &&
        (form->operation == LINK ? translate(call->thread, first.path) : !hvd_files_is_virtual(first.path)) &&
        (form->operation != OTHER_CHANGE || !hvd_files_are_real()) &&
        hvd_tracee_shares_our_files(call->thread);
    if (is_ours &&
        (form->operation == OPEN ? flags & O_ACCMODE || flags & O_CREAT : form->operation >= MKDIR))
        umask((mode_t)hvd_tracee_status_field(call->thread, "\nUmask:", 8, 077));
    if (is_ours && form->operation == OPEN)
        open_for(call, form, &first, flags);
    else if (is_ours && form->operation < MKDIR)
        query(call, form, &first, flags);
    else if (is_ours)
        hvd_traced_finish(call, change(call, form, &first, &second, flags));
    hvd_close(first.folder);
    hvd_close(second.folder);
}

void hvd_traced_path_call(HvdTracedCall *call)
{
    for (size_t i = 0; i < sizeof forms / sizeof *forms; i++)
        if (forms[i].number == call->number)
            call_on_path(call, &forms[i]);
}
