/* Starting programs. A child stays in the rank's view whatever environment it is given, and a program that
 * makes its system calls itself gets a tracer. */
#include "intercept/libc/internal.h"
#include "intercept/libc/tracer/tracer.h"
#include "shim/base/log.h"
#include "shim/lifecycle/child_env.h"

#include <paths.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <sys/wait.h>

typedef struct {
    char *const *argv;
    bool searches;
    /* For posix_spawn. `pid` is NULL for exec. */
    pid_t *pid;
    const posix_spawn_file_actions_t *actions;
    const posix_spawnattr_t *attributes;
} Start;

/* A script learns its own name from the path, so that stays as it is where it leads to the same file. */
static bool locate_program(const char *path, HvdResolvedPath *place)
{
    struct stat asked, found;
    if (hvd_files_locate(AT_FDCWD, path, 0, place) != 0 || stat(place->path, &found) != 0 ||
        !S_ISREG(found.st_mode) || access(place->path, X_OK) != 0)
        return false;
    if (stat(path, &asked) == 0 && asked.st_ino == found.st_ino && asked.st_dev == found.st_dev)
        snprintf(place->path, PATH_MAX, "%s", path);
    return true;
}

static bool find_program(const char *file, bool searches, HvdResolvedPath *place)
{
    char path[PATH_MAX];
    if (!searches || strchr(file, '/'))
        return locate_program(file, place);
    const char *folders = getenv("PATH");
    for (const char *at = folders ? folders : _PATH_DEFPATH, *end;; at = end + 1) {
        end = strchrnul(at, ':');
        if (snprintf(path, sizeof path, "%.*s%s/%s", (int)(end - at), at, end == at ? "." : "", file) <
                PATH_MAX &&
            locate_program(path, place))
            return true;
        if (!*end)
            return false;
    }
}

/* Returns an error number. */
static int launch(const Start *start, const char *path, char *const envp[])
{
    if (start->pid)
        return (start->searches ? NEXT(posix_spawnp) : NEXT(posix_spawn))(
            start->pid, path, start->actions, start->attributes, start->argv, envp);
    (start->searches ? NEXT(execvpe) : NEXT(execve))(path, start->argv, envp);
    return errno;
}

/* Any program that loads the shim will do to start the tracer, since it never reaches its main. */
static const char *trampoline(void)
{
    return hvd_program_kind(_PATH_BSHELL) == HVD_PROGRAM_DYNAMIC ? _PATH_BSHELL : "/proc/self/exe";
}

/* Each launch is made outside the view. A child of vfork shares its parent's thread-local flag, and after
 * exec could not clear it. */
static int start_program(const Start *start, const char *file, char *const envp[])
{
    HvdResolvedPath place;
    HvdLoan loan;
    if (!file || !hvd_files_enter())
        return launch(start, file, envp);
    bool is_found = find_program(file, start->searches, &place);
    hvd_files_leave();
    HvdStream stream = !is_found    ? (HvdStream){0}
                       : start->pid ? hvd_files_branch()
                                    : hvd_files_stream_for_exec();
    char *lent[hvd_child_env_room(envp)];
    int error = 0;
    for (bool again = true; again;) {
        hvd_files_enter();
        /* By now the real file may have taken the place of a private one. */
        is_found = is_found && (!place.in_layer || find_program(file, start->searches, &place));
        HvdProgramKind kind = is_found ? hvd_program_kind(place.path) : HVD_PROGRAM_DYNAMIC;
        bool is_traced = kind == HVD_PROGRAM_STATIC;
        const char *path = is_traced ? trampoline() : is_found ? place.path : file;
        hvd_files_leave();
        if (kind == HVD_PROGRAM_FOREIGN && !hvd_files_are_real()) {
            hvd_log(HVD_ERROR, "%s is built for another processor, so only rank 0 may run it", file);
            error = EPERM;
            break;
        }
        /* The loader leaves the shim out of these. */
        if (kind == HVD_PROGRAM_FOREIGN || kind == HVD_PROGRAM_SETUID) {
            hvd_files_abandon(stream);
            return launch(start, path, envp);
        }
        hvd_child_env_lend(envp, stream, is_traced ? place.path : NULL, &loan, lent);
        error = launch(start, path, lent);
        hvd_files_enter();
        again = error == ENOENT && is_found && place.in_layer && hvd_files_stale(&place);
        hvd_files_leave();
    }
    if (start->pid)
        hvd_files_assign(stream, error ? 0 : *start->pid);
    return error;
}

static int execute(const char *file, char *const argv[], char *const envp[], bool searches)
{
    errno = start_program(&(Start){.argv = argv, .searches = searches}, file, envp);
    return -1;
}

HVD_EXPORT int execve(const char *path, char *const argv[], char *const envp[])
{
    return execute(path, argv, envp, false);
}

HVD_EXPORT int execv(const char *path, char *const argv[])
{
    return execute(path, argv, environ, false);
}

HVD_EXPORT int execvpe(const char *file, char *const argv[], char *const envp[])
{
    return execute(file, argv, envp, true);
}

HVD_EXPORT int execvp(const char *file, char *const argv[])
{
    return execute(file, argv, environ, true);
}

HVD_EXPORT int fexecve(int fd, char *const argv[], char *const envp[])
{
    if (!hvd_files_can_enter())
        return NEXT(fexecve)(fd, argv, envp);
    return execute(hvd_descriptor_link(fd).path, argv, envp, false);
}

static int execute_list(const char *file, const char *first, va_list rest, bool searches,
                        bool has_environment)
{
    va_list again;
    size_t count = 1;
    va_copy(again, rest);
    for (const char *word = first; word; word = va_arg(again, const char *))
        count++;
    va_end(again);
    const char *argv[count];
    argv[0] = first;
    for (size_t i = 1; i < count; i++)
        argv[i] = va_arg(rest, const char *);
    return execute(file, (char *const *)argv, has_environment ? va_arg(rest, char *const *) : environ,
                   searches);
}

#define EXECUTE_LIST(name, searches, has_environment)                            \
    HVD_EXPORT int name(const char *file, const char *first, ...)                \
    {                                                                            \
        va_list rest;                                                            \
        va_start(rest, first);                                                   \
        int result = execute_list(file, first, rest, searches, has_environment); \
        va_end(rest);                                                            \
        return result;                                                           \
    }

EXECUTE_LIST(execl, false, false)
EXECUTE_LIST(execlp, true, false)
EXECUTE_LIST(execle, false, true)

#define SPAWN(name, searches)                                                                            \
    HVD_EXPORT int name(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,         \
                        const posix_spawnattr_t *attributes, char *const argv[], char *const envp[])     \
    {                                                                                                    \
        pid_t unwanted = 0;                                                                              \
        return start_program(&(Start){argv, searches, pid ? pid : &unwanted, actions, attributes}, file, \
                             envp);                                                                      \
    }

SPAWN(posix_spawn, false)
SPAWN(posix_spawnp, true)

static int note_place(const char *place, const void *out)
{
    snprintf(*(char *const *)out, PATH_MAX, "%s", place);
    return 0;
}

/* libc opens the file in the child, where we do not see it. So its place is fixed now. */
HVD_EXPORT int posix_spawn_file_actions_addopen(posix_spawn_file_actions_t *actions, int fd, const char *path,
                                                int flags, mode_t mode)
{
    char place[PATH_MAX], *out = place;
    if (hvd_files_is_virtual(path) || !hvd_files_enter())
        return NEXT(posix_spawn_file_actions_addopen)(actions, fd, path, flags, mode);
    int result =
        hvd_files_change(AT_FDCWD, path, hvd_files_intent(flags) | HVD_FILE_PRIVATE, 0, note_place, &out);
    hvd_files_leave();
    /* A path that leads nowhere must fail in the child, on any rank. */
    return NEXT(posix_spawn_file_actions_addopen)(actions, fd, result == 0 ? place : "", flags, mode);
}

/* libc's system() starts the shell without calling our wrappers, so it is rebuilt here. As POSIX asks, the
 * caller ignores SIGINT and SIGQUIT while any command runs. */
static void shield_from_signals(int change, sigset_t *to_reset)
{
    static const int signals[] = {SIGINT, SIGQUIT};
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct sigaction before[2];
    static int running;
    pthread_mutex_lock(&lock);
    running += change;
    for (int i = 0; i < 2; i++) {
        if (change > 0 && running == 1)
            sigaction(signals[i], &(struct sigaction){.sa_handler = SIG_IGN}, &before[i]);
        if (!running)
            sigaction(signals[i], &before[i], NULL);
        if (before[i].sa_handler != SIG_IGN)
            sigaddset(to_reset, signals[i]);
    }
    pthread_mutex_unlock(&lock);
}

HVD_EXPORT int system(const char *command)
{
    sigset_t to_reset, children, mask;
    posix_spawnattr_t attributes;
    if (!command || !hvd_files_can_enter())
        return NEXT(system)(command);
    sigemptyset(&to_reset);
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    shield_from_signals(1, &to_reset);
    pthread_sigmask(SIG_BLOCK, &children, &mask);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &mask);
    posix_spawnattr_setsigdefault(&attributes, &to_reset);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    pid_t pid = 0;
    int status = W_EXITCODE(127, 0);
    char *const argv[] = {"sh", "-c", (char *)command, NULL};
    if (posix_spawn(&pid, _PATH_BSHELL, NULL, &attributes, argv, environ) == 0 &&
        TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) != pid)
        status = -1;
    posix_spawnattr_destroy(&attributes);
    shield_from_signals(-1, &to_reset);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    return status;
}

/* Only libc can make a stream that pclose knows, and it takes the shell's environment from `environ`. */
HVD_EXPORT FILE *popen(const char *command, const char *mode)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    HvdLoan loan;
    if (!hvd_files_can_enter())
        return NEXT(popen)(command, mode);
    HvdStream stream = hvd_files_branch();
    pthread_mutex_lock(&lock);
    char **own = environ, *lent[hvd_child_env_room(own)];
    hvd_child_env_lend(own, stream, NULL, &loan, lent);
    environ = lent;
    FILE *pipe = NEXT(popen)(command, mode);
    if (environ == lent)
        environ = own;
    pthread_mutex_unlock(&lock);
    if (!pipe)
        hvd_files_assign(stream, 0);
    return pipe;
}

__attribute__((destructor)) static void at_exit(void)
{
    hvd_files_unfollow();
}

HVD_EXPORT void _exit(int status)
{
    hvd_files_unfollow();
    NEXT(_exit)(status);
    __builtin_unreachable();
}
