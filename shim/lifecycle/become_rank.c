/* Makes a process a rank of a `distribute` job, before its program has run a line. */
#include "shim/base/clock.h"
#include "shim/base/digest.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/distribute/files/files.h"
#include "shim/distribute/stdin_guard.h"
#include "shim/distribute/verify/record_format.h"
#include "shim/job/control_page.h"
#include "shim/lifecycle/child_env.h"
#include "shim/lifecycle/startup.h"
#include "shim/lifecycle/visible_gpus.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#define TIME_TO_NOTICE_AN_END HVD_SECOND
#define LONGEST_TIMEOUT (60 * HVD_SECOND)

static uint64_t find_seed(void)
{
    const char *kept = hvd_env(HVD_SEED_VARIABLE);
    return kept ? strtoull(kept, NULL, 16) : hvd_rank_context.key;
}

static void start_view(const char *memory, const char *journal, HvdStream stream)
{
    const char *shared = hvd_env("_HVDSHIM_SHARED");
    hvd_files_start(memory, journal, hvd_env("_HVDSHIM_SCRATCH"), shared ? shared : "", stream);
}

/* Each start of a program gets a new seed, as it would without the shim. The nth start gets the same seed on
 * all ranks, and again after a restart. Ranks may count overlapping starts in different orders, so rank 0's
 * count wins. */
void hvd_rank_draw_seed(const char *program, const char *script, bool is_first)
{
    uint64_t key = hvd_digest_text(hvd_digest_text(0, basename(program)), script ? basename(script) : "");
    uint64_t own = hvd_mix(hvd_mix(find_seed(), key), hvd_files_count_start(key | 1));
    /* The ranks' first processes belong together even if one runs under a profiler. */
    hvd_rank_context.seed = hvd_files_begin_program(is_first ? 0 : key, own);
}

bool hvd_rank_inherit(void)
{
    const char *journal = hvd_env("_HVDSHIM_JOURNAL"), *key = hvd_env("_HVDSHIM_KEY"),
               *memory = hvd_env("_HVDSHIM_FILES");
    if (!journal || !key || !memory)
        return false;
    hvd_rank_context.job = (HvdIdentity){hvd_env_number("_HVDSHIM_RANK"), hvd_env_number("_HVDSHIM_SIZE")};
    hvd_rank_context.host =
        (HvdIdentity){hvd_env_number("_HVDSHIM_HOST_RANK"), hvd_env_number("_HVDSHIM_HOST_SIZE")};
    hvd_rank_context.key = strtoull(key, NULL, 16);
    snprintf(hvd_rank_context.journal, sizeof hvd_rank_context.journal, "%s", journal);
    hvd_log_configure(HVD_WARNING, false, hvd_rank_context.job.rank);
    hvd_gpus_inherit(hvd_rank_context.host);
    start_view(memory, journal, hvd_child_env_stream());
    hvd_files_enter();
    hvd_child_env_keep();
    hvd_files_leave();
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
    /* MPI's threads open the first two themselves. Journalling the third would keep old snapshots alive. */
    static const char *const own_folders[] = {"OMPI_MCA_orte_jobfam_session_dir", "PMIX_SERVER_TMPDIR",
                                              HVD_SNAPSHOTS_VARIABLE, HVD_RECORDING_VARIABLE};
    char list[PATH_MAX] = "", patterns[PATH_MAX], path[PATH_MAX], *rest = patterns;
    stpcpy(patterns, config->files_shared);
    for (const char *pattern; (pattern = strsep(&rest, ":"));)
        if (*pattern && hvd_identity_expand_path(hvd_rank_context.job, pattern, path, sizeof path))
            add_shared(list, path);
    for (size_t i = 0; i < sizeof own_folders / sizeof *own_folders; i++) {
        const char *folder = hvd_env(own_folders[i]);
        if (folder && *folder == '/' && strchr(folder + 1, '/'))
            add_shared(list, folder);
    }
    hvd_env_set("_HVDSHIM_SHARED", "%s", list);
}

static void stop_uploads(const char *scratch)
{
    static const char *const uploaders[][2] = {
        {"WANDB_MODE", "disabled"},  {"SWANLAB_MODE", "disabled"},  {"NEPTUNE_MODE", "debug"},
        {"COMET_START_ONLINE", "0"}, {"CLEARML_OFFLINE_MODE", "1"},
    };
    for (size_t i = 0; i < sizeof uploaders / sizeof *uploaders; i++)
        hvd_env_set(uploaders[i][0], "%s", uploaders[i][1]);
    const char *tracker = hvd_env("MLFLOW_TRACKING_URI");
    if (tracker && (!strncmp(tracker, "http", 4) || !strncmp(tracker, "databricks", 10)))
        hvd_env_set("MLFLOW_TRACKING_URI", "sqlite:///%s/mlflow.db", scratch);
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
    hvd_identity_publish(hvd_rank_context.job);
    hvd_env_set("_HVDSHIM_RANK", "%d", hvd_rank_context.job.rank);
    hvd_env_set("_HVDSHIM_SIZE", "%d", hvd_rank_context.job.size);
    hvd_env_set("_HVDSHIM_HOST_RANK", "%d", hvd_rank_context.host.rank);
    hvd_env_set("_HVDSHIM_HOST_SIZE", "%d", hvd_rank_context.host.size);
    hvd_env_set("_HVDSHIM_KEY", "%" PRIx64, hvd_rank_context.key);
    hvd_env_set("_HVDSHIM_JOURNAL", "%s", journal);
    hvd_config_as_variables(config, hvd_env_set); /* a wrapper may leave the folder with the INI file */
    if (hvd_env_number("PYTHONHASHSEED") < 0)
        hvd_env_set("PYTHONHASHSEED", "%" PRIu64, hvd_mix(find_seed(), 0) % INT_MAX + 1);
}

static void introduce(const HvdConfig *config, HvdIdentity job, HvdIdentity host, uint64_t key)
{
    hvd_rank_context = (HvdRankContext){.job = job, .host = host, .key = key};
    hvd_log_configure((HvdLogLevel)config->log_level, config->log_timestamps, job.rank);
    list_shared(config);
}

static void create_view(const HvdConfig *config, const char *journal, const char *scratch)
{
    int64_t timeout = config->stall_warn_after;
    HvdFilesPlan plan = {
        .rank = hvd_rank_context.job.rank,
        .size = hvd_rank_context.job.size,
        .is_local = hvd_ranks_on_one_host(),
        .has_leader = !hvd_env(HVD_RECORDING_VARIABLE) && hvd_rank_context.job.size > 1,
        .has_own_data =
            config->data_partition != HVD_PARTITION_SLICE || config->optimizer_op == HVD_COMBINE_ADASUM,
        .timeout = timeout > 0 ? MIN(timeout, LONGEST_TIMEOUT) : LONGEST_TIMEOUT,
    };
    const char *folder = plan.is_local ? journal : scratch, *memory = hvd_files_create(plan, journal, folder);
    if (!memory)
        hvd_folders_fail(folder, "scratch_dir");
    hvd_env_set("_HVDSHIM_FILES", "%s", memory);
    start_view(memory, journal, HVD_FIRST_STREAM);
}

static void set_up_process(const HvdConfig *config, HvdJournalHold *hold, HvdRendezvous *rendezvous)
{
    HvdIdentity job = hvd_rank_context.job;
    char scratch[PATH_MAX] = "";
    /* Under `verify`, rank 0 changes no real file either. */
    bool has_layer = job.rank || hvd_env(HVD_RECORDING_VARIABLE);
    if (has_layer || !hvd_ranks_on_one_host())
        hvd_scratch_create(config, scratch);
    if (has_layer) {
        hvd_env_set("_HVDSHIM_SCRATCH", "%s", scratch);
        stop_uploads(scratch);
    }
    bool is_hushed = job.rank && !hvd_env(HVD_AGENT_VARIABLE); /* our launcher handles the output itself */
    if (is_hushed)
        drop_output();
    create_view(config, hold->path, scratch);
    hvd_files_enter(); /* the cleanup daemon inherits this, and so works on the real files */
    hvd_cleanup_daemon_start(hold, rendezvous, *scratch ? scratch : NULL, is_hushed);
    hvd_devices_share(config, hvd_rank_context.host);
    publish(config, hold->path);
    hvd_launcher_hide();
    hvd_child_env_keep();
    hvd_files_leave();
    snprintf(hvd_rank_context.journal, sizeof hvd_rank_context.journal, "%s", hold->path);
    if (has_layer)
        hvd_files_trap_renames();
}

void hvd_rank_set_up(const HvdConfig *config, HvdLauncher launcher)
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
    hvd_journal_hold(config, hvd_rank_context.key, hvd_ranks_on_one_host(), &hold);
    HvdRendezvous *rendezvous = hvd_ranks_on_one_host() ? hvd_rendezvous_open(hold.path, job.size) : NULL;
    if (rendezvous)
        hvd_rendezvous_announce(rendezvous, job.rank, HVD_RANK_RUNNING);
    set_up_process(config, &hold, rendezvous);
}

/* A restarted worker waits here until the rest of its old job has gone. */
void hvd_rank_set_up_anew(const HvdConfig *config, HvdIdentity job, uint64_t key)
{
    introduce(config, job, job, key);
    for (int64_t start = hvd_now();; nanosleep(&(struct timespec){0, 20 * HVD_MILLISECOND}, NULL)) {
        HvdJournalHold hold;
        hvd_journal_hold(config, key, true, &hold);
        HvdRendezvous *rendezvous = hvd_rendezvous_open(hold.path, job.size);
        if (!rendezvous)
            _exit(EXIT_FAILURE);
        HvdRankState other = hvd_rendezvous_claim(rendezvous, job.rank);
        if (other == HVD_RANK_UNHEARD) {
            hvd_rank_context.key = hvd_journal_draw(&hold); /* the shared seeds come from it */
            set_up_process(config, &hold, rendezvous);
            return;
        }
        hvd_rendezvous_close(rendezvous);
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
