/* Decides when an elastic job starts, changes and gives up. Each attempt runs in a child, and so begins with
 * the same environment and signals as a job that is not elastic. */
#include "launch/commands.h"
#include "launch/elastic/elastic.h"
#include "launch/elastic/liaison.h"
#include "launch/run/steward.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/base/variable.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define EARLY (600 * HVD_SECOND)
#define TIME_BETWEEN_TRIES HVD_SECOND
#define NEVER INT64_MAX

enum { TICK_MILLISECONDS = 50, MOST_EARLY_FAILURES = 4, IMPATIENT = 3, GO_ON = -1 };

typedef struct {
    HvdJob *job;
    const HvdConfig *config;
    HvdRoster roster;
    HvdWords resume_args;
    int first, least, most; /* ranks: to start with, to go on with, and to use */
    int signals, ending_signal, terms;
    sigset_t mask; /* as it was */
    bool has_hosts;
    int starts, resets, early_failures, last_failure;
    int64_t wait_deadline; /* for hosts; 0 while the job runs */

    pid_t child;
    int64_t started, next_beat, change_deadline; /* the last is 0 until a change is wanted */
    bool is_urgent, has_declined;
} Overseer;

void hvd_elastic_forget(void)
{
    static const char *const names[] = {HVD_RESTARTS_VARIABLE,  HVD_SPARE_RANKS_VARIABLE,
                                        HVD_SNAPSHOTS_VARIABLE, HVD_SEED_VARIABLE,
                                        HVD_SLATE_VARIABLE,     HVD_PATIENCE_VARIABLE};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        hvd_variable_unset(names[i]);
}

static bool read_settings(Overseer *it)
{
    const HvdConfig *config = it->config;
    int np = (int)config->launch_np, least = (int)config->elastic_min_np, most = (int)config->elastic_max_np;
    bool discovers = *config->elastic_discovery_script;
    it->least = least ? least : np && config->elastic_on_failure != HVD_ON_FAILURE_CONTINUE ? np : 1;
    it->first = np ? np : it->least;
    it->most = most ? most : np && !least && !discovers ? np : INT_MAX;
    const char *problem = NULL;
    if (it->least > it->first || it->first > it->most)
        problem = "min_np must be at most np, and both at most max_np";
    else if (config->elastic_cooldown_max && config->elastic_cooldown_max < config->elastic_cooldown)
        problem = "cooldown_max in [elastic] is below cooldown";
    else if (!hvd_words_split(&it->resume_args, config->elastic_resume_args))
        problem = "resume_args in [elastic] has no closing quote";
    if (problem)
        hvd_log(HVD_FATAL, "%s", problem);
    return !problem;
}

static int resets_left(const Overseer *it)
{
    int64_t limit = it->config->elastic_reset_limit;
    return limit == HVD_RESETS_AUTO ? INT_MAX : (int)limit - it->resets;
}

static void order(const Overseer *it, int what)
{
    if (it->child)
        sigqueue(it->child, HVD_SIGNAL_ORDER, (union sigval){what});
}

static void begin_change(Overseer *it, bool is_urgent)
{
    if (!it->change_deadline)
        order(it, HVD_ORDER_PAUSE);
    if (!it->change_deadline || (is_urgent && !it->is_urgent))
        it->change_deadline = hvd_now() + it->config->elastic_change_timeout;
    it->is_urgent |= is_urgent;
}

static void take_signal(Overseer *it, int number)
{
    if (number == SIGCHLD || number == SIGPIPE)
        return;
    if (hvd_signal_ends(number) || it->job->attempt->has_begun)
        order(it, number);
    it->ending_signal = hvd_signal_ends(number) ? number : it->ending_signal;
    if (number != SIGTERM || !it->child)
        return;
    if (!it->terms++ && it->job->attempt->is_watched)
        hvd_log(HVD_WARNING, "SIGTERM has come: the job stops at its next checkpoint");
    begin_change(it, true);
    if (it->terms == IMPATIENT)
        it->change_deadline = hvd_now();
}

/* Returns what the discovery script has said meanwhile. */
static HvdNews tick(Overseer *it, int milliseconds)
{
    struct signalfd_siginfo info;
    for (; poll(&(struct pollfd){it->signals, POLLIN, 0}, 1, milliseconds) > 0; milliseconds = 0)
        if (read(it->signals, &info, sizeof info) == sizeof info)
            take_signal(it, (int)info.ssi_signo);
    HvdNews news = *it->config->elastic_discovery_script ? hvd_discovery_poll(it->config, &it->roster.listed)
                                                         : HVD_NO_NEWS;
    it->has_hosts |= news == HVD_DISCOVERED;
    return news;
}

static int give_up(const Overseer *it)
{
    return it->last_failure ? it->last_failure : EXIT_FAILURE;
}

/* Places the ranks, and returns GO_ON, or else the job's exit status. */
static int await_hosts(Overseer *it, int64_t not_before)
{
    const HvdConfig *config = it->config;
    HvdJob *job = it->job;
    int needed = it->starts ? it->least : it->first;
    bool may_come = *config->elastic_discovery_script || (config->elastic_cooldown && it->roster.ban_count),
         said = false;
    it->wait_deadline = it->wait_deadline ? it->wait_deadline : hvd_now() + config->elastic_host_wait;
    for (int pause = 0;; pause = TICK_MILLISECONDS) {
        if (tick(it, pause) == HVD_DISCOVERY_FAILED && !it->has_hosts)
            return EXIT_FAILURE;
        if (it->ending_signal)
            return hvd_exit_code(it->ending_signal);
        if (!it->has_hosts || hvd_now() < not_before)
            continue;
        hvd_roster_offer(&it->roster, &job->hosts);
        int slots = hvd_hosts_slots(&job->hosts);
        if (slots >= needed && hvd_placement_fill(job, MIN(slots, it->most)))
            return GO_ON;
        bool gives_up = !may_come || hvd_now() >= it->wait_deadline;
        if (gives_up || !said)
            hvd_log(gives_up ? HVD_FATAL : HVD_WARNING,
                    "the job needs %d slots (%s), and its hosts have %d; %s", needed,
                    needed == it->least && (config->elastic_min_np || !config->launch_np) ? "min_np" : "np",
                    slots,
                    !may_come  ? "no more can come"
                    : gives_up ? "no more have come within host_wait in [elastic]"
                               : "waiting for more");
        if (gives_up)
            return give_up(it);
        said = true;
    }
}

static _Noreturn void become_supervisor(Overseer *it, pid_t overseer)
{
    HvdJob *job = it->job;
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != overseer)
        _exit(EXIT_FAILURE);
    prctl(PR_SET_NAME, "job-supervisor"); /* `killall hvdshim` is for the overseer */
    /* Until it has started something, an order ends it. */
    signal(HVD_SIGNAL_ORDER, SIG_DFL);
    sigdelset(&it->mask, HVD_SIGNAL_ORDER);
    sigprocmask(SIG_SETMASK, &it->mask, NULL);
    HvdWords command = {0};
    for (char **word = job->command; *word; word++)
        hvd_words_add(&command, "%s", *word);
    for (size_t i = 0; it->starts && i < it->resume_args.count; i++)
        hvd_words_add(&command, "%s", it->resume_args.at[i]);
    job->command = command.at;
    hvd_variable_set(HVD_RESTARTS_VARIABLE, "%d", it->starts);
    hvd_variable_set(HVD_SPARE_RANKS_VARIABLE, "%d", job->attempt->spare_ranks);
    hvd_liaison_instruct(it->config);
    _exit(hvd_job_run(job));
}

static bool start(Overseer *it)
{
    HvdJob *job = it->job;
    const HvdConfig *config = it->config;
    bool continues =
        config->elastic_on_failure == HVD_ON_FAILURE_CONTINUE && config->job_mode == HVD_MODE_DISTRIBUTE;
    *job->attempt = (HvdAttempt){.spare_ranks = continues ? MIN(job->size - it->least, resets_left(it)) : 0};
    it->roster.used = job->hosts;
    it->started = hvd_now();
    it->change_deadline = 0;
    it->is_urgent = false;
    char hosts[HVD_HOSTS_WHY_MAX];
    hvd_log(it->starts ? HVD_WARNING : HVD_INFO, "starting %swith %d rank%s on %s",
            it->starts ? "again " : "", job->size, job->size == 1 ? "" : "s",
            hvd_roster_describe(&job->hosts, hosts));
    pid_t self = getpid(), child = fork();
    if (child == 0)
        become_supervisor(it, self);
    if (child < 0)
        hvd_log(HVD_FATAL, "cannot start a process: %s", strerror(errno));
    it->child = MAX(child, 0);
    return child > 0;
}

static void consider_growing(Overseer *it)
{
    static HvdHosts offered;
    hvd_roster_offer(&it->roster, &offered);
    int size = MIN(hvd_hosts_slots(&offered), it->most);
    bool may = resets_left(it) > it->job->attempt->losses;
    if (size <= it->job->size || (!may && it->has_declined))
        return;
    hvd_log(HVD_WARNING, "there are hosts for %d ranks now: %s", size,
            may ? "the job changes at its next checkpoint"
                : "the job stays as it is, because reset_limit is used up");
    it->has_declined = !may;
    if (may)
        begin_change(it, false);
}

static void consider_change(Overseer *it, bool looks_at_hosts)
{
    const HvdHosts *used = &it->roster.used;
    const HvdHost *leaver = looks_at_hosts ? hvd_roster_leaver(&it->roster) : NULL;
    const char *why = "is no longer listed, or has fewer slots";
    for (int i = 0; i < used->count; i++) {
        if (it->job->attempt->marks[i] == HVD_HOST_PREEMPTED) {
            leaver = &used->at[i];
            why = "has got SIGTERM";
        }
    }
    if (leaver) {
        hvd_log(HVD_WARNING, "%s %s: the job changes at its next checkpoint", leaver->name, why);
        begin_change(it, true);
    } else if (looks_at_hosts && !it->change_deadline) {
        consider_growing(it);
    }
}

/* More hosts are no reason to throw work away, where it can be seen when there is none to lose. */
static void end_waiting(Overseer *it)
{
    bool waits = !it->is_urgent && it->job->attempt->is_watched;
    hvd_log(HVD_WARNING, "no checkpoint has been seen within change_timeout in [elastic]: %s",
            waits ? "the job grows only when one comes"
                  : "stopping now, so the work since the last one is lost");
    it->change_deadline = NEVER;
    if (!waits)
        order(it, HVD_ORDER_STOP);
}

/* Returns the supervisor's wait status. */
static int attend(Overseer *it)
{
    const HvdAttempt *attempt = it->job->attempt;
    int status = 0;
    while (waitpid(it->child, &status, WNOHANG) == 0) {
        bool is_news = tick(it, TICK_MILLISECONDS) == HVD_DISCOVERED, beats = hvd_now() >= it->next_beat;
        /* From here, because the supervisor may be held up by whoever reads the output. */
        pid_t starter = attempt->starter;
        if (beats && starter)
            kill(starter, HVD_SIGNAL_BEAT);
        it->next_beat = beats ? hvd_now() + HVD_BEAT_INTERVAL : it->next_beat;
        if (attempt->has_begun && !it->is_urgent && !it->ending_signal)
            consider_change(it, is_news || beats);
        if (it->change_deadline && hvd_now() >= it->change_deadline)
            end_waiting(it);
    }
    it->child = 0;
    return status;
}

/* With only on_failure set, a ban that ends the job is not what was asked for. */
static bool is_needed(const Overseer *it, const HvdHost *host)
{
    static HvdHosts offered;
    const HvdConfig *config = it->config;
    hvd_roster_offer(&it->roster, &offered);
    return !*config->elastic_discovery_script && !config->elastic_cooldown && !config->elastic_min_np &&
           hvd_hosts_slots(&offered) - host->slots < it->least;
}

static void ban_hosts(Overseer *it)
{
    static const char *const reasons[] = {[HVD_HOST_UNREADY] = "it is not ready",
                                          [HVD_HOST_FAILED] = "a rank has failed on it",
                                          [HVD_HOST_LOST] = "it does not answer",
                                          [HVD_HOST_PREEMPTED] = "it is being taken away"};
    for (int i = 0; i < it->roster.used.count; i++) {
        int mark = it->job->attempt->marks[i];
        if (mark != HVD_HOST_WELL && !(mark == HVD_HOST_FAILED && is_needed(it, &it->roster.used.at[i])))
            hvd_roster_ban(&it->roster, it->config, it->roster.used.at[i].name, reasons[mark]);
    }
}

static bool has_mark(const Overseer *it, HvdHostMark mark)
{
    for (int i = 0; i < it->roster.used.count; i++)
        if (it->job->attempt->marks[i] == mark)
            return true;
    return false;
}

/* After an attempt in which no rank has run. That is no reset. */
static int judge_false_start(Overseer *it, int status)
{
    ban_hosts(it);
    if (!has_mark(it, HVD_HOST_UNREADY))
        return WIFSIGNALED(status) && WTERMSIG(status) == HVD_SIGNAL_ORDER ? GO_ON : hvd_exit_code(status);
    if (hvd_now() < it->wait_deadline)
        return GO_ON;
    hvd_log(HVD_FATAL, "the hosts have not become ready within host_wait in [elastic]");
    return give_up(it);
}

/* Returns GO_ON, or the job's exit status. */
static int judge(Overseer *it, int status)
{
    const HvdAttempt *attempt = it->job->attempt;
    int code = hvd_exit_code(status);
    bool was_ended = attempt->has_paused || attempt->was_stopped || !attempt->has_begun;
    if (it->ending_signal)
        return was_ended ? hvd_exit_code(it->ending_signal) : code;
    if (!attempt->has_begun)
        return judge_false_start(it, status);
    bool is_planned = was_ended || attempt->was_cut_short || (code && has_mark(it, HVD_HOST_PREEMPTED));
    bool lacks_program = code == HVD_EXIT_NOT_FOUND && !it->starts && it->job->is_local;
    if (!is_planned && (!code || attempt->is_hopeless || lacks_program ||
                        it->config->elastic_on_failure == HVD_ON_FAILURE_STOP))
        return code;
    it->starts++;
    it->resets += attempt->losses;
    it->wait_deadline = 0;
    it->last_failure = is_planned ? 0 : code;
    if (hvd_now() - it->started > EARLY)
        it->early_failures = 0;
    else if (!is_planned && !has_mark(it, HVD_HOST_LOST))
        it->early_failures++;
    if (it->config->elastic_reset_limit == HVD_RESETS_AUTO && it->early_failures == MOST_EARLY_FAILURES) {
        hvd_log(HVD_FATAL,
                "giving up: the program has failed %d times in a row, soon after its start; to go on trying, "
                "set reset_limit in [elastic]",
                MOST_EARLY_FAILURES);
        return code;
    }
    if (resets_left(it) <= 0) {
        hvd_log(HVD_FATAL, "giving up: reset_limit in [elastic] is %d, and the job would need another reset",
                it->resets);
        return give_up(it);
    }
    it->resets++;
    ban_hosts(it);
    return GO_ON;
}

int hvd_elastic_run(HvdJob *job)
{
    static Overseer it;
    it.job = job;
    it.config = &job->config;
    it.roster.listed = job->hosts;
    it.has_hosts = !*job->config.elastic_discovery_script;
    if (!read_settings(&it))
        return HVD_EXIT_USAGE;
    if (job->config.elastic_on_failure == HVD_ON_FAILURE_CONTINUE &&
        job->config.job_mode != HVD_MODE_DISTRIBUTE)
        hvd_log(HVD_WARNING,
                "only ranks in mode = distribute can continue; this job restarts after a failure");
    sigprocmask(SIG_SETMASK, NULL, &it.mask);
    it.signals = hvd_signals_take_over(false);
    job->attempt =
        mmap(NULL, sizeof *job->attempt, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (it.signals < 0 || job->attempt == MAP_FAILED) {
        hvd_log(HVD_FATAL, "cannot start the job: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    if (!hvd_snapshots_prepare(job))
        return EXIT_FAILURE;
    int result = GO_ON;
    while (result == GO_ON &&
           (result = await_hosts(&it, it.started ? it.started + TIME_BETWEEN_TRIES : 0)) == GO_ON) {
        int status = start(&it) ? attend(&it) : W_EXITCODE(EXIT_FAILURE, 0);
        tick(&it, 0); /* a signal may have ended the ranks before we have read it */
        result = judge(&it, status);
    }
    hvd_discovery_end();
    hvd_snapshots_leave(!result && !it.ending_signal);
    return result;
}
