/* Runs a probe in a child, so that a broken library or Python can neither crash nor hang the doctor. */
#include "launch/base/child_process.h"
#include "launch/doctor/doctor.h"
#include "shim/base/clock.h"
#include "shim/base/env.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* A driver may take seconds to wake each GPU. */
enum { LIMIT_MS = 20000, MOST_OUTPUT = 64 << 20 };

static _Noreturn void be_child(int output, void (*probe)(const void *), const void *argument)
{
    setpgid(0, 0);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){MOST_OUTPUT, MOST_OUTPUT});
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    /* A preloaded shim could turn the probe into a job of several ranks. */
    hvd_env_unset("LD_PRELOAD");
    probe(argument);
    fflush(stdout);
    _exit(0);
}

static void read_lines(HvdAnswer *answer, int output)
{
    ssize_t size = pread(output, answer->lines, sizeof answer->lines - 1, 0);
    answer->size = size > 0 ? (size_t)size : 0;
    answer->lines[answer->size] = '\n';
    for (size_t i = 0; i <= answer->size; i++)
        if (answer->lines[i] == '\n')
            answer->lines[i] = '\0';
}

static const char *last_line(const HvdAnswer *answer)
{
    const char *last = "it has failed without a word";
    for (const char *line = answer->lines; line < answer->lines + answer->size; line += strlen(line) + 1)
        last = *line ? line : last;
    return last;
}

static void await(HvdAnswer *answer, pid_t child, int output)
{
    int asked = hvd_env_number("_HVDSHIM_DOCTOR_LIMIT_MS"), limit = asked > 0 ? asked : LIMIT_MS;
    int64_t deadline = hvd_now() + limit * (HVD_SECOND / 1000);
    int status = 0;
    pid_t ended;
    while (!(ended = waitpid(child, &status, WNOHANG)) && hvd_now() < deadline)
        usleep(1000);
    read_lines(answer, output);
    if (!ended) {
        /* Do not wait for the child: one that hangs in a GPU driver may never end. */
        kill(-child, SIGKILL);
        snprintf(answer->failure, sizeof answer->failure, "no answer in %g s", limit / 1000.0);
    } else if (WIFSIGNALED(status)) {
        snprintf(answer->failure, sizeof answer->failure, "it crashes: %s", strsignal(WTERMSIG(status)));
    } else if (WEXITSTATUS(status)) {
        snprintf(answer->failure, sizeof answer->failure, "%.255s", last_line(answer));
    }
}

bool hvd_ask(HvdAnswer *answer, void (*probe)(const void *), const void *argument)
{
    answer->size = 0;
    answer->failure[0] = '\0';
    signal(SIGCHLD, SIG_DFL);
    fflush(stdout);
    int output = memfd_create("hvdshim-doctor", MFD_CLOEXEC);
    pid_t child = output < 0 ? -1 : hvd_fork_tied();
    if (child == 0)
        be_child(output, probe, argument);
    if (child < 0)
        snprintf(answer->failure, sizeof answer->failure, "cannot start a probe: %s", strerror(errno));
    else
        await(answer, child, output);
    if (output >= 0)
        close(output);
    return !answer->failure[0];
}

static void execute(const void *argument)
{
    char *const *argv = argument;
    execv(argv[0], argv);
    fprintf(stderr, "cannot run it: %s\n", strerror(errno));
    _exit(1);
}

bool hvd_ask_program(HvdAnswer *answer, const char *const *argv)
{
    return hvd_ask(answer, execute, argv);
}

const char *hvd_fact(const HvdAnswer *answer, const char *key)
{
    size_t length = strlen(key);
    for (size_t at = 0; answer && at < answer->size; at += strlen(answer->lines + at) + 1)
        if (!strncmp(answer->lines + at, key, length) && answer->lines[at + length] == ' ')
            return answer->lines + at + length + 1;
    return NULL;
}
