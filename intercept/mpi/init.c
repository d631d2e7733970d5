/* MPI_Init: the ranks find each other, take rank 0's settings, and decide together whether to route. */
#include "intercept/mpi/internal.h"
#include "shim/base/clock.h"
#include "shim/base/digest.h"
#include "shim/base/launcher.h"
#include "shim/base/log.h"
#include "shim/base/symbol.h"
#include "shim/base/version.h"
#include "shim/lifecycle/startup.h"
#include "shim/observe/autotune.h"
#include "shim/replica/seat.h"
#include "shim/transport/mpi_wire.h"
#include "shim/transport/mpi_world.h"
#include "shim/transport/post.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { NOT_RAISED = -1 };

HvdMpiJob hvd_mpi_job;

static MpiHandle carrier;
static bool settings_valid, on_one_host;
static int level_asked = NOT_RAISED; /* what the program is told, if MPI was started at a higher level */

HVD_DECLARE_REAL(MPI_Init);
HVD_DECLARE_REAL(MPI_Init_thread);
HVD_DECLARE_REAL(MPI_Query_thread);

typedef struct {
    int host, settings_valid, has_threads, takes_foreign_memory;
    uint32_t complaints;
    HvdAddress address;
    uint64_t key; /* rank 0's is the job's */
    bool traces;
} RankFacts;

static bool takes_cuda_memory(void)
{
    int (*cuda)(void) = hvd_symbol_find("MPIX_Query_cuda_support");
    /* Open MPI 4.1 answers for how it was built, so also ask whether it found a driver. UCX needs no such
     * build. */
    bool may = hvd_mpi.is_mpich || (cuda && cuda()); /* those of MPICH's family have no common way to ask */
    return (may && hvd_library_loaded("libcuda.so")) || hvd_library_loaded("libuct_cuda");
}

/* GPU memory that the shim cannot reach. */
static bool takes_foreign_memory(void)
{
    return (takes_cuda_memory() && !hvd_cuda_load()) || hvd_library_loaded("libuct_rocm") ||
           hvd_library_loaded("libamdhip64") || (hvd_mpi.is_mpich && hvd_library_loaded("libze_loader"));
}

/* Returns what holds for the whole job, and fills in the hosts. */
static RankFacts compare_notes(HvdIdentity identity, RankFacts *all)
{
    int level = 0;
    HVD_MPI(Query_thread, &level);
    RankFacts mine = {hvd_mpi_host_of(carrier, identity.rank),
                      settings_valid,
                      level == HVD_MPI_THREAD_MULTIPLE,
                      takes_foreign_memory(),
                      hvd_session_complaints_hash(),
                      hvd_address_here(identity.rank),
                      hvd_draw(),
                      hvd_session.config.timeline_file[0]};
    hvd_mpi_check(mine.host < 0 ? hvd_mpi.other_error : HVD_MPI_SUCCESS, "Comm_split_type");
    RankFacts job = mine;
    hvd_mpi_job.hosts = hvd_allocate((size_t)identity.size, sizeof(int));
    if (!all || !hvd_mpi_job.hosts)
        hvd_mpi_abort();
    HVD_MPI(Allgather, &mine, sizeof mine, hvd_mpi.byte, all, sizeof mine, hvd_mpi.byte, carrier);
    bool said_already = false;
    int host_count = 0;
    for (int rank = 0; rank < identity.size; rank++) {
        hvd_mpi_job.hosts[rank] = all[rank].host;
        host_count += all[rank].host == rank;
        job.settings_valid &= all[rank].settings_valid;
        job.has_threads &= all[rank].has_threads;
        job.takes_foreign_memory |= all[rank].takes_foreign_memory;
        said_already |= rank < identity.rank && all[rank].complaints == mine.complaints;
    }
    if (identity.size >= hvd_session.report.ranks)
        hvd_session.report.hosts = host_count;
    if (!said_already)
        hvd_session_complain(identity.rank, true);
    return job;
}

static void share_settings(void)
{
    int64_t values[HVD_KEY_COUNT];
    hvd_config_export(&hvd_session.config, values);
    HVD_MPI(Bcast, values, sizeof values, hvd_mpi.byte, 0, carrier);
    hvd_config_import(&hvd_session.config, values);
}

static void start_watch(HvdIdentity identity, const RankFacts *all, bool has_threads)
{
    on_one_host = true;
    for (int rank = 0; rank < identity.size; rank++)
        on_one_host &= !hvd_mpi_job.hosts[rank];
    hvd_mpi_types_setup();
    hvd_mpi_comms_setup();
    hvd_mpi_job.follows = true;
    hvd_mpi_job.rank = identity.rank;
    HvdCircle *circle = hvd_mpi_job.circle =
        hvd_circle_open((HvdCirclePlan){all->key, identity, on_one_host, .is_mortal = true});
    hvd_circle_introduce(circle, &all->address, sizeof *all);
    if (!on_one_host && has_threads && hvd_mpi_post_open(carrier))
        hvd_circle_use_mpi(circle);
    if (!on_one_host && all->traces)
        hvd_circle_align_clocks(circle, identity.size, hvd_mpi_gather_number, carrier);
}

static void start_engine(void)
{
    hvd_session.engine = hvd_engine_create(&hvd_session.config, hvd_mpi_wire_nudge);
    if (!hvd_session.engine || hvd_mpi_wire_setup(carrier) != HVD_OK ||
        hvd_group_settle(hvd_mpi_group(hvd_mpi_comm(hvd_mpi.world), hvd_mpi.world, true)) != HVD_OK)
        hvd_mpi_abort();
}

/* Open MPI 4.1's mpirun can deadlock or crash if one rank aborts while another is in MPI_Finalize's fence. So
 * no rank goes on to it while a peer might still abort on finding it gone. */
static void await_the_others(void)
{
    MpiHandle request = NULL;
    HVD_MPI(Ibarrier, carrier, &request);
    for (int done = 0; !done; nanosleep(&(struct timespec){0, 100 * HVD_MICROSECOND}, NULL))
        HVD_MPI(Test, &request, &done, hvd_mpi.no_status);
}

/* MPICH on UCX stops answering once its own connections have closed. A peer that is still polling for the
 * barrier lets them close, and then waits for ever to close its own. No message can say that it has stopped.
 */
static void let_the_others_stop_polling(void)
{
    struct timespec rest = {0, 100 * HVD_MILLISECOND};
    if (hvd_mpi.is_mpich && !on_one_host && hvd_library_loaded("libucp.so"))
        while (nanosleep(&rest, &rest) && errno == EINTR)
            ;
}

static int end(void)
{
    if (!hvd_mpi_job.hosts)
        return HVD_MPI_SUCCESS;
    bool followed = hvd_mpi_job.follows;
    hvd_mpi_job.follows = false;
    hvd_session_end();
    if (followed)
        await_the_others();
    hvd_watch_leave_mpi(hvd_mpi_job.circle);
    if (followed)
        let_the_others_stop_polling();
    free(hvd_mpi_job.hosts);
    hvd_mpi_job.hosts = NULL;
    return hvd_mpi.Comm_free(&carrier);
}

static int on_finalize(MpiHandle comm, int key, void *value, void *state)
{
    (void)comm, (void)key, (void)value, (void)state;
    return end();
}

HVD_DECLARE_REAL(MPI_Finalize);
HVD_EXPORT int MPI_Finalize(void);

/* By the time MPICH runs callbacks it is no longer safe for threads, so ours must have left it before. */
int MPI_Finalize(void)
{
    if (hvd_mpi.is_mpich)
        end();
    return HVD_REAL(MPI_Finalize)();
}

static void choose_mode(const RankFacts *job, bool speaks)
{
    const HvdConfig *config = &hvd_session.config;
    hvd_mpi_job.watching = config->intercept_mpi == HVD_INTERCEPT_WATCH;
    hvd_mpi_job.compares = hvd_watch_compares(config, hvd_mpi_job.watching);
    hvd_mpi_job.can_defer = job->has_threads;
    if (config->intercept_mpi != HVD_INTERCEPT_ROUTE) {
        hvd_mpi_job.idle_reason = HVD_PASS_SETTING;
    } else if (job->takes_foreign_memory && config->intercept_mpi_buffers == HVD_BUFFERS_AUTO) {
        hvd_mpi_job.idle_reason = HVD_PASS_GPU;
        if (speaks)
            hvd_log(HVD_WARNING,
                    "this MPI accepts GPU memory that the shim cannot reach, so allreduces pass "
                    "through; if the program gives it none, set mpi_buffers = host in [intercept]");
    } else {
        hvd_mpi_job.stages = config->intercept_mpi_buffers == HVD_BUFFERS_AUTO && takes_cuda_memory();
        start_engine();
        if (speaks)
            hvd_log(HVD_INFO,
                    "version " HVD_VERSION " routes %s allreduces of %s; ranks: %d, hosts: %d, kernel: %s",
                    job->has_threads ? "the" : "only the blocking", hvd_mpi.version, hvd_session.report.ranks,
                    hvd_session.report.hosts, hvd_session.report.kernel);
    }
}

/* With nothing to intercept, not even bad settings may stop the program. */
static void stand_aside(HvdIdentity identity)
{
    if (identity.rank == 0)
        hvd_session_complain(0, false);
    hvd_session_begin(identity);
    if (identity.rank == 0)
        hvd_log(HVD_INFO,
                "allreduces pass through: Open MPI 4.1 and 5.0 and MPICH are routed, and this is \"%s\"",
                hvd_mpi.version);
}

static void join_job(void)
{
    HvdIdentity identity = {0};
    const HvdConfig *config = &hvd_session.config;
    HVD_MPI(Comm_rank, hvd_mpi.world, &identity.rank);
    HVD_MPI(Comm_size, hvd_mpi.world, &identity.size);
    if (!hvd_mpi_handshake(identity, config->launch_start_timeout)) {
        if (identity.rank == 0)
            hvd_log(HVD_WARNING,
                    "allreduces pass through: this Open MPI was built --with-mpi-param-check=always");
        stand_aside(identity);
        return;
    }
    HVD_MPI(Comm_dup, hvd_mpi.world, &carrier);
    HVD_MPI(Comm_set_errhandler, carrier, hvd_mpi.errors_return);
    RankFacts *all = hvd_allocate((size_t)identity.size, sizeof *all), job = compare_notes(identity, all);
    if (!job.settings_valid) {
        hvd_mpi.Finalize();
        exit(HVD_EXIT_BAD_SETTINGS);
    }
    share_settings();
    hvd_session_begin(identity);
    /* MPI_Finalize starts with MPI_COMM_SELF's attributes, whichever language calls it. This one is the
     * oldest, so it goes after the program's, whose callbacks may still reduce. */
    HVD_MPI(Comm_set_attr, hvd_mpi.self, hvd_mpi_attribute_key(on_finalize), NULL);
    if (config->intercept_mpi != HVD_INTERCEPT_OFF)
        start_watch(identity, all, job.has_threads);
    free(all);
    choose_mode(&job, identity.rank == 0);
    hvd_autotune_start(hvd_session.engine, config, identity);
}

/* The level that MPI gives a plain MPI_Init. */
static int default_level(void)
{
    static const char *const names[] = {"SINGLE", "FUNNELED", "SERIALIZED"};
    const char *text = getenv(hvd_mpi.is_mpich ? "MPIR_CVAR_DEFAULT_THREAD_LEVEL" : "OMPI_MPI_THREAD_LEVEL");
    for (int level = HVD_MPI_THREAD_SINGLE; level < HVD_MPI_THREAD_MULTIPLE; level++)
        if (!text || text[0] == '0' + level || strcasestr(text, names[level]))
            return level;
    return HVD_MPI_THREAD_MULTIPLE;
}

HVD_EXPORT int MPI_Init(int *argc, char ***argv);
HVD_EXPORT int MPI_Init_thread(int *argc, char ***argv, int required, int *provided);

/* `provided` is NULL for MPI_Init. */
static int start_real(int *argc, char ***argv, int required, int *provided)
{
    return provided ? HVD_REAL(MPI_Init_thread)(argc, argv, required, provided)
                    : HVD_REAL(MPI_Init)(argc, argv);
}

static int start(int *argc, char ***argv, int required, int *provided)
{
    /* Again: a second call, or a library under us that builds one of the two functions on the other. */
    static atomic_flag started = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&started))
        return start_real(argc, argv, required, provided);

    if (hvd_seat.job.size) {
        hvd_log(HVD_FATAL, HVD_DISTRIBUTED_ALREADY("starts MPI"));
        _exit(EXIT_FAILURE);
    }
    const HvdConfig *config = &hvd_session.config;
    bool known = hvd_mpi_resolve();
    required = provided ? required : default_level();
    if (!hvd_session.report.library)
        hvd_session.report.library = hvd_mpi.version;
    settings_valid = hvd_session_load();
    bool raise = known && config->intercept_mpi == HVD_INTERCEPT_ROUTE && config->intercept_mpi_threads &&
                 required >= HVD_MPI_THREAD_SINGLE && required < HVD_MPI_THREAD_MULTIPLE;
    int granted = required;
    int error = raise ? start_real(argc, argv, HVD_MPI_THREAD_MULTIPLE, &granted)
                      : start_real(argc, argv, required, provided);
    if (error != HVD_MPI_SUCCESS)
        return error;
    if (raise)
        level_asked = MIN(required, granted);
    if (raise && provided)
        *provided = level_asked;
    if (known)
        join_job();
    else
        stand_aside(hvd_launcher_find().job);
    return HVD_MPI_SUCCESS;
}

int MPI_Init(int *argc, char ***argv)
{
    return start(argc, argv, HVD_MPI_THREAD_SINGLE, NULL);
}

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided)
{
    return provided ? start(argc, argv, required, provided)
                    : HVD_REAL(MPI_Init_thread)(argc, argv, required, NULL);
}

HVD_EXPORT int MPI_Query_thread(int *provided)
{
    int error = HVD_REAL(MPI_Query_thread)(provided);
    if (error == HVD_MPI_SUCCESS && level_asked != NOT_RAISED)
        *provided = level_asked;
    return error;
}
