/* Makes a process a rank of a `distribute` job, before its program has run a line. */
#include "shim/base/clock.h"
#include "shim/base/digest.h"
#include "shim/base/log.h"
#include "shim/base/slate.h"
#include "shim/base/variable.h"
#include "shim/lifecycle/startup.h"
#include "shim/replica/files/files.h"
#include "shim/replica/input.h"
#include "shim/replica/recording.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TIME_TO_NOTICE_AN_END HVD_SECOND

HvdSeat hvd_seat;

static uint64_t find_seed(void)
{
    const char *kept = hvd_variable(HVD_SEED_VARIABLE);
    return kept ? strtoull(kept, NULL, 16) : hvd_seat.key;
}

bool hvd_seat_inherit(void)
{
    const char *journal = hvd_variable("_HVDSHIM_JOURNAL"), *key = hvd_variable("_HVDSHIM_KEY"),
               *shared = hvd_variable("_HVDSHIM_SHARED");
    if (!journal || !key)
        return false;
    hvd_seat.job = (HvdIdentity){hvd_variable_number("_HVDSHIM_RANK"), hvd_variable_number("_HVDSHIM_SIZE")};
    hvd_seat.host =
        (HvdIdentity){hvd_variable_number("_HVDSHIM_HOST_RANK"), hvd_variable_number("_HVDSHIM_HOST_SIZE")};
    hvd_seat.key = strtoull(key, NULL, 16);
    hvd_seat.seed = find_seed();
    snprintf(hvd_seat.journal, sizeof hvd_seat.journal, "%s", journal);
    hvd_log_configure(HVD_WARNING, false, hvd_seat.job.rank);
    hvd_files_start(journal, hvd_variable("_HVDSHIM_SCRATCH"), shared ? shared : "");
    return true;
}

/* Resolves the links in as much of the path as exists. */
static void add_shared(char list[PATH_MAX], const char *path)
{
    char known[PATH_MAX], real[PATH_MAX];
    snprintf(known, sizeof known, "%s", path);
    for (size_t length = strlen(known); length > 1 && known[length - 1] == '/';)
        known[--length] = '\0';
    int whole = (int)strlen(known);
    real[0] = '\0';
    for (char *slash; !realpath(known, real) && (slash = strrchr(known, '/')); real[0] = '\0')
        *slash = '\0';
    size_t used = strlen(list), found = strlen(known);
    if (snprintf(list + used, PATH_MAX - used, "%s%.*s:", real, whole - (int)found, path + found) >=
        (int)(PATH_MAX - used)) {
        hvd_log(HVD_FATAL, "the paths under shared in [files] have more than %d bytes in all", PATH_MAX - 1);
        _exit(HVD_EXIT_BAD_SETTINGS);
    }
}

static void list_shared(const HvdConfig *config)
{
    /* MPI's threads open the first two themselves. A journal of the third would keep old snapshots. */
    static const char *const own_folders[] = {"OMPI_MCA_orte_jobfam_session_dir", "PMIX_SERVER_TMPDIR",
                                              HVD_SNAPSHOTS_VARIABLE, HVD_RECORDING_VARIABLE};
    char list[PATH_MAX] = "", patterns[PATH_MAX], path[PATH_MAX], *rest = patterns;
    stpcpy(patterns, config->files_shared);
    for (const char *pattern; (pattern = strsep(&rest, ":"));)
        if (*pattern && hvd_identity_expand_path(hvd_seat.job, pattern, path, sizeof path))
            add_shared(list, path);
    for (size_t i = 0; i < sizeof own_folders / sizeof *own_folders; i++) {
        const char *folder = hvd_variable(own_folders[i]);
        if (folder && *folder == '/' && strchr(folder + 1, '/'))
            add_shared(list, folder);
    }
    hvd_variable_set("_HVDSHIM_SHARED", "%s", list);
}

static void stop_uploads(const char *scratch)
{
    static const char *const uploaders[][2] = {
        {"WANDB_MODE", "disabled"},  {"SWANLAB_MODE", "disabled"},  {"NEPTUNE_MODE", "debug"},
        {"COMET_START_ONLINE", "0"}, {"CLEARML_OFFLINE_MODE", "1"},
    };
    for (size_t i = 0; i < sizeof uploaders / sizeof *uploaders; i++)
        hvd_variable_set(uploaders[i][0], "%s", uploaders[i][1]);
    const char *tracker = hvd_variable("MLFLOW_TRACKING_URI");
    if (tracker && (!strncmp(tracker, "http", 4) || !strncmp(tracker, "databricks", 10)))
        hvd_variable_set("MLFLOW_TRACKING_URI", "sqlite:///%s/mlflow.db", scratch);
}

static void drop_output(void)
{
    int nowhere = open("/dev/null", O_WRONLY);
    if (nowhere >= 0 && nowhere != STDOUT_FILENO) {
        dup2(nowhere, STDOUT_FILENO);
        close(nowhere);
    }
}

static void publish(const HvdConfig *config, const char *journal)
{
    hvd_identity_publish(hvd_seat.job);
    hvd_variable_set("_HVDSHIM_RANK", "%d", hvd_seat.job.rank);
    hvd_variable_set("_HVDSHIM_SIZE", "%d", hvd_seat.job.size);
    hvd_variable_set("_HVDSHIM_HOST_RANK", "%d", hvd_seat.host.rank);
    hvd_variable_set("_HVDSHIM_HOST_SIZE", "%d", hvd_seat.host.size);
    hvd_variable_set("_HVDSHIM_KEY", "%" PRIx64, hvd_seat.key);
    hvd_variable_set("_HVDSHIM_JOURNAL", "%s", journal);
    hvd_config_as_variables(config, hvd_variable_set); /* a wrapper may leave the folder with the INI file */
    if (hvd_variable_number("PYTHONHASHSEED") < 0)
        hvd_variable_set("PYTHONHASHSEED", "%" PRIu64, hvd_mix(find_seed(), 0) % INT_MAX + 1);
}

static void introduce(const HvdConfig *config, HvdIdentity job, HvdIdentity host, uint64_t key)
{
    hvd_seat = (HvdSeat){.job = job, .host = host, .key = key};
    hvd_log_configure((HvdLogLevel)config->log_level, config->log_timestamps, job.rank);
    list_shared(config);
}

static void sit_down(const HvdConfig *config, HvdJournalHold *hold, HvdMeeting *meeting)
{
    HvdIdentity job = hvd_seat.job;
    char scratch[PATH_MAX];
    /* Under `verify`, rank 0 changes no real file either. */
    bool has_scratch = job.rank || hvd_variable(HVD_RECORDING_VARIABLE);
    if (has_scratch) {
        hvd_scratch_create(config, scratch);
        hvd_variable_set("_HVDSHIM_SCRATCH", "%s", scratch);
        stop_uploads(scratch);
    }
    bool is_hushed =
        job.rank && !hvd_variable(HVD_STEWARD_VARIABLE); /* our launcher sees to the output itself */
    if (is_hushed)
        drop_output();
    hvd_keeper_start(hold, meeting, has_scratch ? scratch : NULL, is_hushed);
    hvd_devices_share(config, hvd_seat.host);
    publish(config, hold->path);
    hvd_launcher_hide();
    hvd_seat_inherit();
    if (has_scratch)
        hvd_files_confine();
}

void hvd_seat_take(const HvdConfig *config, HvdLauncher launcher)
{
    HvdIdentity job = launcher.job;
    if (launcher.host.size != job.size && !launcher.serves_mpi) {
        hvd_log(
            HVD_FATAL,
            "this is rank %d of %d, according to the variables of %s, and they do not say that all are on "
            "this host. Between hosts, ranks meet through MPI: start them with `hvdshim distribute -H`, "
            "mpirun or `srun --mpi=pmix`",
            job.rank, job.size, launcher.name);
        _exit(HVD_EXIT_BAD_SETTINGS);
    }
    introduce(config, job, launcher.host, hvd_launcher_job_key());
    hvd_input_mark(launcher);
    HvdJournalHold hold;
    hvd_journal_hold(config, hvd_seat.key, hvd_seat_on_one_host(), &hold);
    HvdMeeting *meeting = hvd_seat_on_one_host() ? hvd_meeting_open(hold.path, job.size) : NULL;
    if (meeting)
        hvd_meeting_announce(meeting, job.rank, HVD_RANK_RUNNING);
    sit_down(config, &hold, meeting);
}

/* A worker that is restarted waits until the rest of its old job has gone. */
void hvd_seat_take_anew(const HvdConfig *config, HvdIdentity job, uint64_t key)
{
    introduce(config, job, job, key);
    for (int64_t start = hvd_now();; nanosleep(&(struct timespec){0, 20 * HVD_MILLISECOND}, NULL)) {
        HvdJournalHold hold;
        hvd_journal_hold(config, key, true, &hold);
        HvdMeeting *meeting = hvd_meeting_open(hold.path, job.size);
        if (!meeting)
            _exit(EXIT_FAILURE);
        HvdRankState other = hvd_meeting_claim(meeting, job.rank);
        if (other == HVD_RANK_UNHEARD) {
            hvd_seat.key = hvd_journal_draw(&hold); /* the shared seeds come from it */
            sit_down(config, &hold, meeting);
            return;
        }
        hvd_meeting_close(meeting);
        hvd_journal_release(&hold, 0, job.rank == 0);
        bool is_twin = other == HVD_RANK_RUNNING;
        if (hvd_now() - start > (is_twin ? TIME_TO_NOTICE_AN_END : config->launch_start_timeout)) {
            hvd_log(HVD_FATAL,
                    is_twin ? "another process runs as this task of TF_CONFIG; each needs its own index"
                            : "an earlier job with this TF_CONFIG is still running; end all its workers");
            _exit(EXIT_FAILURE);
        }
    }
}
