#include "shim/lifecycle/session.h"
#include "shim/base/digest.h"
#include "shim/base/log.h"
#include "shim/base/symbol.h"
#include "shim/base/variable.h"
#include "shim/kernel/kernel.h"
#include "shim/lifecycle/startup.h"
#include "shim/observe/autotune.h"
#include "shim/observe/output.h"
#include "shim/replica/files/files.h"
#include "shim/replica/replica.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_COMPLAINTS = 8 };

HvdSession hvd_session;

static struct {
    bool is_error;
    char text[2 * HVD_ORIGIN_MAX];
} complaints[MOST_COMPLAINTS];
static int complaint_count;

static pid_t reporter; /* rank 0, and not a child that it forked */
static pid_t member;   /* any rank */
static char report_path[PATH_MAX], timeline_path[PATH_MAX];

static void keep_complaint(void *context, bool is_error, const char *message)
{
    (void)context;
    if (complaint_count < MOST_COMPLAINTS)
        complaint_count++;
    else if (!is_error || complaints[MOST_COMPLAINTS - 1].is_error)
        return;
    complaints[complaint_count - 1].is_error = is_error;
    snprintf(complaints[complaint_count - 1].text, sizeof complaints[0].text, "%s", message);
}

static void configure_log(int rank)
{
    hvd_log_configure((HvdLogLevel)hvd_session.config.log_level, hvd_session.config.log_timestamps, rank);
}

static bool load(bool spare_pipes)
{
    complaint_count = 0;
    bool valid = hvd_config_load(&hvd_session.config,
                                 &(HvdConfigRequest){.complain = keep_complaint,
                                                     .spare_pipes = spare_pipes,
                                                     .has_horovod = hvd_library_loaded("mpi_lib")});
    configure_log(-1);
    return valid;
}

bool hvd_session_peek(void)
{
    return load(true);
}

bool hvd_session_load(void)
{
    bool valid = load(false);
    /* Now, while the framework has no threads that could be reading the environment. */
    hvd_identity_publish(hvd_launcher_find().job);
    return valid;
}

void hvd_session_complain(int rank, bool fatal)
{
    /* Rank 0 speaks for the job, so only the others are named. */
    configure_log(rank ? rank : -1);
    for (int i = 0; i < complaint_count; i++)
        hvd_log(fatal && complaints[i].is_error ? HVD_FATAL : HVD_WARNING, "%s", complaints[i].text);
}

uint32_t hvd_session_complaints_hash(void)
{
    uint32_t hash = 0;
    for (int i = 0; i < complaint_count; i++)
        for (const char *c = complaints[i].text; *c; c++)
            hash = (hash * 31 + (unsigned char)*c) | 1U << 31;
    return hash;
}

/* The watch's files are real ones on every rank. */
static void leave_view(void)
{
    hvd_files_enter();
}

void hvd_session_begin(HvdIdentity identity)
{
    const HvdConfig *config = &hvd_session.config;
    /* A process may use both MPI and Gloo. The larger job speaks. */
    if (identity.size < hvd_session.report.ranks)
        return;
    configure_log(identity.rank);
    hvd_identity_publish(identity);
    hvd_session.report.ranks = identity.size;
    hvd_session.report.kernel = hvd_kernels_select((HvdKernelChoice)config->engine_kernel)->name;
    reporter = identity.rank == 0 ? getpid() : 0;
    member = getpid();
    if (reporter)
        hvd_output_prepare("report", identity, config->report_file, report_path);
    bool traces =
        identity.size > 1 && hvd_output_prepare("timeline", identity, config->timeline_file, timeline_path);
    hvd_watch_plan((HvdWatchPlan){config, identity, traces ? timeline_path : NULL, leave_view});
}

HvdCircle *hvd_session_circle(uint64_t key, HvdIdentity place)
{
    HvdLauncher launcher = hvd_launcher_find();
    int size = launcher.job.size;
    return hvd_circle_open(
        (HvdCirclePlan){key, place, .on_one_host = launcher.host.size == size && size >= place.size});
}

/* The first group need not be the world, so torchrun's variables go first. Those of mpirun and srun
 * may be meant for a parent, which has started the group's processes itself. */
static HvdIdentity find_job(HvdIdentity first_group)
{
    HvdIdentity job = hvd_launcher_find().job;
    return job.rank == hvd_variable_number("RANK") && job.size >= first_group.size ? job : first_group;
}

HvdIdentity hvd_session_attend(HvdIdentity group, const char *library)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static pid_t begun;
    static HvdIdentity job;
    pthread_mutex_lock(&lock);
    if (begun != getpid()) {
        job = find_job(group);
        if (!hvd_session.report.ranks) {
            bool valid = hvd_session_peek();
            if (!valid || job.rank == 0)
                hvd_session_complain(job.rank, true);
            if (!valid)
                _exit(HVD_EXIT_BAD_SETTINGS);
        }
        /* Under torchrun, MPI makes a world of each process. */
        if (begun || job.size > hvd_session.report.ranks) {
            hvd_session.report.library = library;
            hvd_session.report.ranks = hvd_session.report.hosts = 0;
            hvd_session_begin(job);
            hvd_autotune_start(NULL, &hvd_session.config, job);
        }
        begun = getpid();
    }
    pthread_mutex_unlock(&lock);
    return job;
}

static void write_report(void)
{
    static HvdTotals engine_totals; /* they outlast the engine */
    static uint64_t written;
    HvdReport *report = &hvd_session.report;
    if (hvd_session.engine)
        engine_totals = hvd_engine_totals(hvd_session.engine);
    /* Gradients that were packed, or reduced where they lay, are one tensor or none to the engine. */
    HvdTotals unseen = report->training ? report->training->unseen : (HvdTotals){0};
    report->routed = engine_totals;
    report->routed.tensors += unseen.tensors + hvd_session.other_calls;
    report->routed.bytes += unseen.bytes + hvd_session.other_bytes;
    report->routed.collectives += unseen.collectives + hvd_session.other_collectives;
    uint64_t digest = hvd_digest(1, report, offsetof(HvdReport, tallies));
    if (digest == written)
        return;
    written = digest;
    const HvdTally *tallies = hvd_watch_settle();
    report->tallies = tallies ? tallies : report->tallies;
    if (reporter != getpid())
        return;
    hvd_report_log(report);
    if (report_path[0])
        hvd_report_write(report, report_path);
}

void hvd_session_report(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (member != getpid())
        return;
    pthread_mutex_lock(&lock);
    write_report();
    pthread_mutex_unlock(&lock);
}

/* Shells, launchers and data loaders have the launcher's variables too, but no CUDA, and must print nothing.
 */
static void explain_idleness(void)
{
    const HvdReport *report = &hvd_session.report;
    if (reporter == getpid() && report->passed[HVD_PASS_LIBRARY] && !report->routed.tensors &&
        !report->hosts && strcmp(report->library, "Gloo") != 0)
        hvd_log(HVD_WARNING,
                "nothing was routed or watched: the shim serves Open MPI 4.1 and 5.0 and MPICH, and this job "
                "has \"%s\"",
                report->library);
    if (member || hvd_variable("HVDSHIM_RANK") || !hvd_library_loaded("libcuda.so"))
        return;
    HvdIdentity job = hvd_launcher_find().job;
    if (job.size > 1 && !job.rank && hvd_session.config.intercept_nccl != HVD_INTERCEPT_OFF)
        hvd_log(
            HVD_WARNING,
            "nothing was intercepted in this job. If it uses NCCL, that is linked statically or looked up at "
            "run time; `hvdshim doctor COMMAND` says more");
}

__attribute__((destructor)) static void at_exit(void)
{
    hvd_session_report();
    hvd_watch_stop();
    explain_idleness();
}

void hvd_session_end(void)
{
    hvd_session_report();
    HvdEngine *engine = hvd_session.engine;
    hvd_session.engine = NULL;
    if (engine)
        hvd_engine_destroy(engine);
}

int hvd_session_claim(const char *framework)
{
    static char name[64];
    if (hvd_variable("_HVDSHIM_CLAIMED"))
        return 0;
    hvd_variable_set("_HVDSHIM_CLAIMED", "1");
    if (!load(true)) {
        hvd_session_complain(hvd_seat.job.rank, true);
        return -1;
    }
    snprintf(name, sizeof name, "%s", framework);
    hvd_session.report.library = name;
    hvd_session.report.training = &hvd_training;
    hvd_session_begin(hvd_seat.job);
    hvd_replica_start(&hvd_session.config, &hvd_session.engine, &hvd_session.report.hosts);
    return 1;
}

/* Only at exit is the program's status known, and its own output over. */
static void summarize(int status, void *context)
{
    (void)context;
    if (status || reporter != getpid())
        return;
    fflush(stdout);
    hvd_report_summarize(&hvd_session.report);
}

int hvd_session_resign(uint64_t weights_digest)
{
    if (hvd_replica_leave(weights_digest) < 0)
        return -1;
    if (hvd_session.config.log_summary && hvd_replica_went_well())
        on_exit(summarize, NULL);
    hvd_session_end();
    hvd_replica_end();
    return 0;
}
