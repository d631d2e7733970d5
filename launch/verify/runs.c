/* Performs one of verify's runs, as a job of its own whose output and records go to a folder. */
#include "config/value.h"
#include "launch/base/child_process.h"
#include "launch/elastic/elastic.h"
#include "launch/protocol/signals.h"
#include "launch/verify/verify.h"
#include "shim/base/digest.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/job/control_page.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

typedef const char *const Settings[][2];

/* For every run: no files are written, nothing restarts, and gradients are reduced after every pass. */
static Settings for_all = {
    {"REPORT_FILE", ""},
    {"TIMELINE_FILE", ""},
    {"AUTOTUNE_LOG_FILE", ""},
    {"AUTOTUNE_SAVE_FILE", ""},
    {"FILES_SHARED", ""},
    {"LOG_SUMMARY", "off"},
    {"LOG_TIMESTAMPS", "off"},
    {"LAUNCH_TAG_OUTPUT", "auto"},
    {"LAUNCH_OUTPUT_TIMESTAMPS", "off"},
    {"ELASTIC_ON_FAILURE", "stop"},
    {"ELASTIC_MIN_NP", "0"},
    {"ELASTIC_MAX_NP", "0"},
    {"OPTIMIZER_BACKWARD_PASSES_PER_STEP", "1"},
    {NULL},
};

/* Settings for a run alone: the program's own arithmetic, and no starter. */
static Settings for_alone = {
    {"OPTIMIZER_OP", "average"}, {"OPTIMIZER_LR_SCALE", "1"},    {"DATA_PARTITION", "slice"},
    {"LAUNCH_STARTER", "auto"},  {"ENGINE_SHARED_MEMORY", "on"}, {NULL},
};

static const char *parent_folder;
static sigset_t signals_before;
static int signals;

static void apply(Settings settings)
{
    for (size_t i = 0; settings[i][0]; i++) {
        char name[64];
        snprintf(name, sizeof name, "HVDSHIM_%s", settings[i][0]);
        hvd_env_set(name, "%s", settings[i][1]);
    }
}

bool hvd_runs_prepare(const char *folder, int steps)
{
    parent_folder = folder;
    apply(for_all);
    hvd_elastic_forget();
    hvd_env_set(HVD_STEPS_VARIABLE, "%d", steps);
    hvd_env_set(HVD_SEED_VARIABLE, "%" PRIx64, hvd_draw());
    hvd_env_set("_HVDSHIM_SAME_DRAWS", "1");
    sigprocmask(SIG_SETMASK, NULL, &signals_before);
    signals = hvd_signals_take_over(false);
    return signals >= 0 && hvd_replay_prepare(folder);
}

static bool place_alone(HvdJob *job)
{
    job->hosts.count = job->hosts.entries = 0;
    job->is_allocated = job->by_jsrun = false;
    return hvd_hosts_add(&job->hosts, "localhost", strlen("localhost"), 1) && hvd_placement_fill(job, 1);
}

static int become_launcher(HvdJob *job, bool is_alone, const HvdRun *run, int input)
{
    char path[PATH_MAX + 8];
    snprintf(path, sizeof path, "%s/log", run->folder);
    int log = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (log < 0 || dup2(input, STDIN_FILENO) < 0 || dup2(log, STDERR_FILENO) < 0 ||
        dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO) < 0)
        return EXIT_FAILURE;
    hvd_replay_end();
    hvd_env_set(HVD_RECORDING_VARIABLE, "%s", run->folder);
    hvd_env_set("HVDSHIM_LAUNCH_OUTPUT_DIR", "%s", hvd_value_literal_path(run->folder, path));
    if (is_alone)
        apply(for_alone);
    sigprocmask(SIG_SETMASK, &signals_before, NULL);
    return hvd_job_configure(job, NULL) && (!is_alone || place_alone(job)) ? hvd_job_run(job) : EXIT_FAILURE;
}

/* Waits for the run's launcher. Returns the last signal that asked this process to end, or 0. */
static int attend(pid_t launcher, int *status)
{
    int interruption = 0;
    while (waitpid(launcher, status, WNOHANG) == 0) {
        struct pollfd waits[] = {{signals, POLLIN, 0}, hvd_replay_event()};
        struct signalfd_siginfo info;
        poll(waits, 2, -1);
        if (waits[1].revents)
            hvd_replay_advance();
        if (!waits[0].revents || read(signals, &info, sizeof info) != sizeof info ||
            info.ssi_signo == SIGCHLD || info.ssi_signo == SIGPIPE || !hvd_signal_ends((int)info.ssi_signo))
            continue;
        /* The program has nothing to save, so a second signal kills it at once. */
        kill(launcher, interruption ? SIGKILL : SIGTERM);
        interruption = (int)info.ssi_signo;
    }
    return interruption;
}

bool hvd_run(HvdJob *job, bool is_alone, HvdRun *run)
{
    static int count;
    *run = (HvdRun){.ranks = is_alone ? 1 : job->size, .status = EXIT_FAILURE};
    snprintf(run->folder, sizeof run->folder, "%s/run%d", parent_folder, ++count);
    int input = mkdir(run->folder, 0700) == 0 ? hvd_replay_begin() : -1, status = 0;
    fflush(stdout);
    pid_t launcher = input < 0 ? -1 : hvd_fork_tied();
    if (launcher == 0)
        _exit(become_launcher(job, is_alone, run, input));
    if (launcher < 0) {
        hvd_log(HVD_FATAL, "cannot start a run in %s: %s", run->folder, strerror(errno));
        return false;
    }
    close(input);
    int interruption = attend(launcher, &status);
    hvd_replay_end();
    run->status = hvd_exit_code(interruption ? interruption : status);
    return !interruption;
}

FILE *hvd_run_open(const HvdRun *run, const char *format, ...)
{
    char path[PATH_MAX + 64];
    int used = snprintf(path, sizeof path, "%s/", run->folder);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path + used, sizeof path - (size_t)used, format, arguments);
    va_end(arguments);
    return fopen(path, "re");
}

HvdRankRecord hvd_run_rank_record(const HvdRun *run, int rank)
{
    HvdRankRecord record = {0};
    FILE *file = hvd_run_open(run, HVD_RANK_FILE "%d", rank);
    if (file && fread(&record, sizeof record, 1, file) != 1)
        record = (HvdRankRecord){0};
    if (file)
        fclose(file);
    return record;
}
