/* Runs the user's host discovery script in the background, so that a slow script never holds up the job. */
#include "launch/base/child_process.h"
#include "launch/base/commands.h"
#include "launch/elastic/elastic.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"

#include <errno.h>
#include <string.h>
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

static _Noreturn void become_script(const char *script)
{
    if (hvd_is_runnable(script)) /* its path may have spaces */
        execl("/bin/sh", "sh", "-c", strchr(script, '/') ? "exec \"$0\"" : "exec \"./$0\"", script,
              (char *)NULL);
    else
        execl("/bin/sh", "sh", "-c", script, (char *)NULL);
    _exit(HVD_EXIT_NOT_FOUND);
}

static bool begin(const char *script)
{
    run.started = hvd_now();
    run.used = 0;
    *run.complaint = '\0';
    pid_t pid = hvd_fork_helper(&run.out, &run.errors);
    if (pid == 0)
        become_script(script);
    run.pid = pid > 0 ? pid : 0;
    return pid > 0;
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
    hvd_kill_helper(run.pid);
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

/* Logs a failure, unless it is the same as the last one. */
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
