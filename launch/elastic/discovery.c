/* Runs the discovery script. Whatever it does, the job must not have to wait for it. */
#include "launch/commands.h"
#include "launch/elastic/elastic.h"
#include "launch/run/tally.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define INTERVAL HVD_SECOND

enum { MOST_BYTES = 1 << 20, KEPT_OF_ERRORS = 256 };

static struct {
    pid_t pid;
    int out, errors;
    int64_t started;
    bool has_worked;
    size_t used;
    char text[MOST_BYTES + 2], complaint[KEPT_OF_ERRORS], reported[HVD_HOSTS_WHY_MAX];
} run;

static _Noreturn void become_script(const char *script, pid_t parent, int out, int errors)
{
    sigset_t none;
    sigemptyset(&none);
    if (setsid() < 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
        _exit(EXIT_FAILURE);
    sigprocmask(SIG_SETMASK, &none, NULL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(out, STDOUT_FILENO);
    dup2(errors, STDERR_FILENO);
    if (hvd_is_runnable(script)) /* its path may have spaces */
        execl("/bin/sh", "sh", "-c", strchr(script, '/') ? "exec \"$0\"" : "exec \"./$0\"", script,
              (char *)NULL);
    else
        execl("/bin/sh", "sh", "-c", script, (char *)NULL);
    _exit(HVD_EXIT_NOT_FOUND);
}

static bool begin(const char *script)
{
    int out[2] = {-1, -1}, errors[2] = {-1, -1};
    pid_t self = getpid(), pid = pipe2(out, O_CLOEXEC) == 0 && pipe2(errors, O_CLOEXEC) == 0 ? fork() : -1;
    if (pid == 0)
        become_script(script, self, out[1], errors[1]);
    int error = errno, ends[] = {out[1], errors[1], out[0], errors[0]};
    for (int i = 0; i < (pid < 0 ? 4 : 2); i++)
        close(ends[i]);
    run.started = hvd_now();
    run.used = 0;
    *run.complaint = '\0';
    errno = error;
    if (pid < 0)
        return false;
    run.pid = pid;
    fcntl(run.out = out[0], F_SETFL, O_NONBLOCK);
    fcntl(run.errors = errors[0], F_SETFL, O_NONBLOCK);
    return true;
}

static void listen(void)
{
    ssize_t count = 0;
    while (run.used <= MOST_BYTES &&
           (count = read(run.out, run.text + run.used, MOST_BYTES + 1 - run.used)) > 0)
        run.used += (size_t)count;
    run.text[run.used] = '\0';
    static char chunk[1 << 16];
    count = read(run.errors, chunk, sizeof chunk - 1);
    while (count > 0 && chunk[count - 1] == '\n')
        count--;
    if (count > 0) {
        chunk[count] = '\0';
        snprintf(run.complaint, sizeof run.complaint, ": %.200s",
                 strrchr(chunk, '\n') ? strrchr(chunk, '\n') + 1 : chunk);
    }
}

static void close_pipes(void)
{
    close(run.out);
    close(run.errors);
    run.pid = 0;
}

void hvd_discovery_end(void)
{
    if (!run.pid)
        return;
    kill(-run.pid, SIGKILL);
    kill(run.pid, SIGKILL); /* it may have no group yet */
    waitpid(run.pid, NULL, 0);
    close_pipes();
}

static bool judge(int status, HvdHosts *found)
{
    char how[HVD_END_TEXT_MAX];
    if (status)
        return hvd_hosts_refuse(found, "%s%s", hvd_describe_end(status, how), run.complaint);
    if (strlen(run.text) != run.used)
        return hvd_hosts_refuse(found, "printed no text, but a zero byte");
    return hvd_hosts_parse(found, run.text, "output") ||
           hvd_hosts_refuse(found, "printed no list of hosts: %s", found->why);
}

/* The same failure is reported once. */
static HvdNews report(const char *why)
{
    if (strcmp(why, run.reported) != 0)
        hvd_log(run.has_worked ? HVD_WARNING : HVD_FATAL, "the discovery script %s%s", why,
                run.has_worked ? "; the hosts stay as they were" : "");
    snprintf(run.reported, sizeof run.reported, "%s", why);
    return HVD_DISCOVERY_FAILED;
}

HvdNews hvd_discovery_poll(const HvdConfig *config, HvdHosts *hosts)
{
    static HvdHosts found;
    found.count = found.entries = 0;
    found.discovered_slots = (int)config->elastic_slots_per_host;
    if (!run.pid && (!run.started || hvd_now() - run.started >= INTERVAL) &&
        !begin(config->elastic_discovery_script)) {
        hvd_hosts_refuse(&found, "cannot be started: %s", strerror(errno));
        return report(found.why);
    }
    if (!run.pid)
        return HVD_NO_NEWS;
    int status = 0;
    bool has_ended = waitpid(run.pid, &status, WNOHANG) != 0;
    listen();
    bool is_long = run.used > MOST_BYTES;
    if (!has_ended && !is_long && hvd_now() - run.started < config->launch_start_timeout)
        return HVD_NO_NEWS;
    (has_ended ? close_pipes : hvd_discovery_end)();
    if (is_long)
        return report("printed more than 1 MiB");
    if (!has_ended)
        return report("has not ended within start_timeout in [launch]");
    if (!judge(status, &found))
        return report(found.why);
    if (*run.reported)
        hvd_log(HVD_WARNING, "the discovery script works again");
    *run.reported = '\0';
    run.has_worked = true;
    memcpy(hosts->at, found.at, (size_t)(hosts->count = found.count) * sizeof *found.at);
    return HVD_DISCOVERED;
}
