#include "shim/lifecycle/session.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/distribute/files/files.h"
#include "shim/job/launcher_env.h"
#include "shim/kernel/kernel.h"
#include "shim/observe/autotune_files.h"
#include "shim/observe/output_files.h"

#include <pthread.h>
#include <unistd.h>

HvdSession hvd_session_state;

/* The watchdog thread bypasses the overlay file system: its files are real ones on every rank. */
static void leave_view(void)
{
    hvd_files_enter();
}

void hvd_session_begin(HvdIdentity identity)
{
    static char timeline_path[PATH_MAX];
    const HvdConfig *config = &hvd_session.config;
    /* A process may use both MPI and Gloo. The larger job sets the rank and gets the report. */
    if (identity.size < hvd_session.report.ranks)
        return;
    hvd_log_configure((HvdLogLevel)config->log_level, config->log_timestamps, identity.rank);
    hvd_identity_publish(identity);
    hvd_session_state.report.ranks = identity.size;
    hvd_session_state.report.kernel = hvd_kernels_select((HvdKernelChoice)config->engine_kernel)->name;
    hvd_session_state.reporter = identity.rank == 0 ? getpid() : 0;
    hvd_session_state.member = getpid();
    if (hvd_session.reporter)
        hvd_output_prepare("report", identity, config->report_file, hvd_session_state.report_path);
    bool traces =
        identity.size > 1 && hvd_output_prepare("timeline", identity, config->timeline_file, timeline_path);
    hvd_watchdog_plan((HvdWatchdogPlan){config, identity, traces ? timeline_path : NULL, leave_view});
}

void hvd_session_join(HvdIdentity identity, HvdPeers *peers, int *hosts)
{
    hvd_join(peers, &hvd_session_state.config, hosts);
    hvd_session_begin(identity);
    if (identity.size == hvd_session.report.ranks)
        hvd_session_set_hosts(peers->host_count);
}

void hvd_session_set_hosts(int count)
{
    hvd_session_state.report.hosts = count;
}

bool hvd_session_start_engine(void (*progress_callback)(void))
{
    return (hvd_session_state.engine = hvd_engine_create(&hvd_session.config, progress_callback));
}

HvdWatchGroup *hvd_session_watch_group(uint64_t key, HvdIdentity place)
{
    HvdLauncher launcher = hvd_launcher_find();
    int size = launcher.job.size;
    return hvd_watch_group_open(
        (HvdWatchGroupPlan){key, place, .on_one_host = launcher.host.size == size && size >= place.size});
}

/* The first group need not be the whole job, so torchrun's variables are preferred. Those of mpirun and srun
 * are not: they may be meant for a parent that has started the group's processes itself. */
static HvdIdentity find_job(HvdIdentity first_group)
{
    HvdIdentity job = hvd_launcher_find().job;
    return job.rank == hvd_env_number("RANK") && job.size >= first_group.size ? job : first_group;
}

HvdIdentity hvd_session_attend(HvdIdentity group, const char *library)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static pid_t begun;
    static HvdIdentity job;
    pthread_mutex_lock(&lock);
    if (begun != getpid()) {
        job = find_job(group);
        if (!hvd_session.report.ranks)
            hvd_session_check_settings(hvd_session_peek(), job.rank, job.rank == 0);
        /* Under torchrun, MPI makes a world of each process. */
        if (begun || job.size > hvd_session.report.ranks) {
            hvd_session_state.report.library = library;
            hvd_session_state.report.ranks = hvd_session_state.report.hosts = 0;
            hvd_session_begin(job);
            hvd_autotune_start(NULL, &hvd_session.config, job);
        }
        begun = getpid();
    }
    pthread_mutex_unlock(&lock);
    return job;
}

void hvd_session_end(void)
{
    hvd_session_report();
    HvdEngine *engine = hvd_session.engine;
    hvd_session_state.engine = NULL;
    if (engine)
        hvd_engine_destroy(engine);
}
