/* Checks that every host can run a rank. mpirun would wait for ever on a silent host, and not name it. */
#include "launch/base/child_process.h"
#include "launch/base/commands.h"
#include "launch/starter/starter.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/base/version.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define READY "hvdshim is ready: "
#define UNREADY "hvdshim is not ready: "

enum { AT_ONCE = 128, KEPT_BYTES = 1024, TICK_MILLISECONDS = 20 };

typedef struct {
    int index; /* of its host */
    pid_t pid; /* 0 if this entry is free */
    int fd;
    int64_t deadline;
    char said[KEPT_BYTES]; /* the end of the output, since a login may print anything first */
} Probe;

int hvd_command_probe(void)
{
    char self[PATH_MAX], library[PATH_MAX];
    const char *problem = hvd_find_library(self, library);
    if (problem)
        printf(UNREADY "cannot use %s: %s\n", library, problem);
    else
        printf(READY HVD_VERSION " %d\n", HVD_PROTOCOL);
    return problem != NULL;
}

static bool begin(Probe *probe, const HvdJob *job, int index)
{
    int output = -1;
    pid_t pid = hvd_fork_helper(&output, NULL);
    if (pid < 0) {
        hvd_log(HVD_FATAL, "cannot start a process: %s", strerror(errno));
        return false;
    }
    if (pid == 0) {
        HvdArgv args = {0};
        hvd_argv_add(&args, "%s", job->hosts.at[index].name);
        hvd_argv_add_quoted(&args, job->self);
        hvd_argv_add(&args, HVD_PROBE_COMMAND);
        _exit(hvd_command_shell((int)args.count, args.at));
    }
    *probe = (Probe){index, pid, output, hvd_now() + job->config.launch_start_timeout, ""};
    return true;
}

static void listen_to(Probe *probe)
{
    for (ssize_t count = 1; count > 0 && hvd_now() < probe->deadline;) {
        size_t used = strlen(probe->said);
        if (used > KEPT_BYTES / 2)
            memmove(probe->said, probe->said + used - KEPT_BYTES / 2, KEPT_BYTES / 2 + 1);
        used = strlen(probe->said);
        count = read(probe->fd, probe->said + used, KEPT_BYTES - 1 - used);
        probe->said[used + (count > 0 ? (size_t)count : 0)] = '\0';
    }
}

static const char *last_line(char *text)
{
    for (size_t length = strlen(text); length && strchr("\r\n", text[length - 1]);)
        text[--length] = '\0';
    return strrchr(text, '\n') ? strrchr(text, '\n') + 1 : text;
}

static bool judge(Probe *probe, const HvdJob *job, int status)
{
    char expected[64];
    snprintf(expected, sizeof expected, READY HVD_VERSION " %d", HVD_PROTOCOL);
    const char *host = job->hosts.at[probe->index].name;
    const char *unready = strstr(probe->said, UNREADY), *line = last_line(probe->said);
    if (strstr(probe->said, expected))
        return true;
    if (strstr(probe->said, READY))
        hvd_log(HVD_FATAL, "%s has another version of hvdshim; install " HVD_VERSION " on every host", host);
    else if (unready)
        hvd_log(HVD_FATAL, "%s lacks the library: %s", host, unready + strlen(UNREADY));
    else if (strstr(line, job->self))
        hvd_log(HVD_FATAL, "%s cannot run %s; install hvdshim at the same path on every host. It says: %s",
                host, job->self, line);
    else if (hvd_now() >= probe->deadline)
        hvd_log(HVD_FATAL,
                "%s has not answered in %.1f s; if it is only slow, raise start_timeout in [launch]", host,
                hvd_seconds(job->config.launch_start_timeout));
    else if (*line)
        hvd_log(HVD_FATAL, "cannot reach %s: %s", host, line);
    else
        hvd_log(HVD_FATAL, "cannot reach %s: the remote shell ended with status %d", host,
                WEXITSTATUS(status));
    return false;
}

/* Polls a probe. Returns false if it has ended and its host is not ready. */
static bool attend(Probe *probe, const HvdJob *job)
{
    int status = 0;
    bool has_ended = waitpid(probe->pid, &status, WNOHANG) != 0;
    listen_to(probe);
    if (!has_ended && hvd_now() < probe->deadline)
        return true;
    if (!has_ended)
        hvd_kill_helper(probe->pid);
    close(probe->fd);
    probe->pid = 0;
    bool is_ready = judge(probe, job, status);
    if (!is_ready && job->attempt)
        job->attempt->marks[probe->index] = HVD_HOST_UNREADY;
    return is_ready;
}

bool hvd_probe_hosts(const HvdJob *job)
{
    static Probe probes[AT_ONCE];
    bool all_ready = true;
    for (int next = 0, running = 1; running; poll(NULL, 0, running ? TICK_MILLISECONDS : 0)) {
        running = 0;
        for (Probe *probe = probes; probe < probes + AT_ONCE; probe++) {
            if (probe->pid)
                all_ready &= attend(probe, job);
            for (; !probe->pid && next < job->hosts.count; next++)
                if (!hvd_host_is_here(job->hosts.at[next].name))
                    all_ready &= begin(probe, job, next);
            running += probe->pid != 0;
        }
    }
    return all_ready;
}
