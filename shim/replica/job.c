/* How the ranks meet and part. */
#include "shim/base/launcher.h"
#include "shim/base/mpi.h"
#include "shim/base/slate.h"
#include "shim/base/variable.h"
#include "shim/base/version.h"
#include "shim/observe/autotune.h"
#include "shim/replica/files/files.h"
#include "shim/replica/input.h"
#include "shim/replica/internal.h"
#include "shim/replica/interrupt.h"
#include "shim/replica/pause.h"
#include "shim/replica/survival.h"
#include "shim/replica/traffic.h"
#include "shim/transport/meeting.h"
#include "shim/transport/mpi_world.h"
#include "shim/transport/post.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

enum { LARGE_BYTES = 64 * 1024 };

HvdReplica hvd_replica;
HvdPolicy hvd_policy;
HvdTraining hvd_training;

static HvdEngine **engine_out;
static int *hosts_out;
static bool uses_mpi;
static HvdCircle *circle;
static const HvdCouncil *council; /* if the job is to go on without a rank, and can */

typedef struct {
    int64_t protocol, settings[HVD_KEY_COUNT];
    HvdAddress address;
    bool traces;
} Card;

_Static_assert(sizeof(Card) <= HVD_MEETING_CARD_BYTES, "the settings fit a card");

static void derive_policy(void)
{
    const HvdConfig *config = hvd_replica.config;
    bool adasum = config->optimizer_op == HVD_COMBINE_ADASUM;
    bool sync_by_default = config->data_partition == HVD_PARTITION_SLICE && !adasum;
    hvd_policy = (HvdPolicy){
        .rank = hvd_seat.job.rank,
        .size = hvd_seat.job.size,
        .partition = config->data_partition,
        .slice_by = config->data_slice_by,
        .batch_dim = config->data_batch_dim - 1,
        .sync_norm = config->optimizer_sync_batchnorm == HVD_SYNC_AUTO
                         ? sync_by_default
                         : config->optimizer_sync_batchnorm == HVD_SYNC_ON,
        .adasum = adasum,
        .sums_losses = config->optimizer_loss_reduction == HVD_REDUCTION_SUM,
        .sums_ranks = config->optimizer_op == HVD_COMBINE_SUM,
        .defers_sums = config->optimizer_backward_passes_per_step > 1,
        .large_bytes = LARGE_BYTES,
        .early_bytes = LARGE_BYTES,
        .share = 1.0 / hvd_seat.job.size,
    };
}

void hvd_replica_start(HvdConfig *config, HvdEngine **engine, int *hosts)
{
    hvd_replica = (HvdReplica){
        .config = config, .rank = hvd_seat.job.rank, .size = hvd_seat.job.size, .step.uniform = true};
    engine_out = engine;
    hosts_out = hosts;
    circle = hvd_circle_open((HvdCirclePlan){hvd_mix(hvd_seat.key, 1), hvd_seat.job, hvd_seat_on_one_host(),
                                             .is_mortal = !hvd_survival_is_wanted()});
    hvd_replica.ledger = hvd_watch_ledger(circle, (HvdLedgerPlan){.ends_in_bulk = true});
    derive_policy();
}

int hvd_replica_fail(const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (hvd_interrupted())
        hvd_replica_warn("a signal has stopped the ranks at different points, so they cannot train on; rank "
                         "0's model is the one that counts");
    else
        hvd_log(hvd_replica.rank ? HVD_DEBUG : HVD_FATAL, "%s", text);
    return hvd_replica_check(HVD_FAILED);
}

/* Rank 0 then fails the job, and this one keeps the status that its program chose. */
static bool has_left_early(void)
{
    const HvdCall *calls = hvd_replica.calls;
    return hvd_replica.group && calls[0].kind != HVD_CALL_EXIT &&
           calls[hvd_replica.rank].kind == HVD_CALL_EXIT;
}

int hvd_replica_check(HvdStatus status)
{
    if (status != HVD_OK && !hvd_replica.failed && !hvd_replica.abandoned && !has_left_early())
        hvd_launcher_excuse();
    hvd_replica.failed |= status != HVD_OK;
    return hvd_replica.failed ? -1 : 0;
}

int hvd_replica_refuse(const char *why)
{
    hvd_replica.abandoned = true;
    if (!why)
        return 0;
    hvd_log(HVD_FATAL, "%s", why);
    return hvd_replica_check(HVD_FAILED);
}

void hvd_replica_warn(const char *text)
{
    hvd_log(hvd_replica.rank ? HVD_DEBUG : HVD_WARNING, "%s", text);
}

void hvd_replica_note(const char *text)
{
    if (!hvd_replica.rank)
        hvd_log(HVD_DEBUG, "%s", text);
}

static HvdWire *connect_ranks(int *hosts)
{
    const HvdConfig *config = hvd_replica.config;
    uses_mpi = !hvd_seat_on_one_host() || !config->engine_shared_memory;
    if (uses_mpi) {
        HvdWire *wire = hvd_mpi_world_start(hvd_seat.job, config->launch_start_timeout, hosts);
        council = wire && hvd_survival_is_wanted() ? hvd_mpi_council(hvd_replica.rank) : NULL;
        return wire;
    }
    if (hvd_survival_is_wanted() &&
        !(council = hvd_meeting_council(hvd_seat.journal, hvd_replica.rank, hvd_replica.size,
                                        config->launch_start_timeout)))
        return NULL;
    HvdMeeting *meeting = hvd_meeting_open(hvd_seat.journal, hvd_replica.size);
    return meeting ? hvd_meeting_wire(meeting, hvd_replica.rank, config->launch_start_timeout) : NULL;
}

static void introduce(const Card *all)
{
    hvd_circle_introduce(circle, &all->address, sizeof *all);
    if (hvd_seat_on_one_host())
        return;
    /* MPI's post takes letters from any rank, which ULFM refuses once one has died. */
    if (!council && hvd_mpi_post_open(hvd_mpi.world))
        hvd_circle_use_mpi(circle);
    if (all->traces)
        hvd_circle_align_clocks(circle, hvd_replica.size, hvd_mpi_gather_number, hvd_mpi.world);
}

static HvdStatus share_settings(HvdWire *wire)
{
    Card mine = {.protocol = HVD_PROTOCOL,
                 .address = hvd_address_here(hvd_replica.rank),
                 .traces = hvd_tracing},
         *all = hvd_allocate((size_t)hvd_replica.size, sizeof mine);
    hvd_config_export(hvd_replica.config, mine.settings);
    HvdStatus status = HVD_FAILED;
    if (all)
        status = uses_mpi ? hvd_mpi_world_gather(&mine, all, sizeof mine)
                          : wire->ops->greet(wire, &mine, all, sizeof mine);
    for (int rank = 0; status == HVD_OK && rank < hvd_replica.size; rank++) {
        if (all[rank].protocol != HVD_PROTOCOL) {
            hvd_log(HVD_FATAL, HVD_OTHER_VERSION, rank);
            status = HVD_FAILED;
        }
    }
    if (status == HVD_OK) {
        hvd_config_import(hvd_replica.config, all->settings);
        introduce(all);
    }
    free(all);
    return status;
}

/* `numbers` has room for each rank's host, and for its id. */
static HvdStatus form_group(int *numbers)
{
    int size = hvd_replica.size, *hosts = numbers, *ids = numbers + size;
    HvdWire *wire = connect_ranks(hosts);
    if (!wire || share_settings(wire) != HVD_OK)
        return HVD_FAILED;
    derive_policy();
    for (int rank = 0; rank < size; rank++) {
        ids[rank] = rank;
        *hosts_out += hosts[rank] == rank;
    }
    hvd_replica.on_one_host = *hosts_out == 1;
    *engine_out = hvd_replica.engine = hvd_engine_create(hvd_replica.config, NULL);
    if (hvd_replica.engine) {
        hvd_autotune_start(hvd_replica.engine, hvd_replica.config, hvd_seat.job);
        hvd_replica.group = hvd_group_open(
            hvd_replica.engine, &(HvdMembers){hvd_replica.rank, size, hosts, ids, hvd_replica.ledger}, wire);
    }
    HvdStatus status = hvd_replica.group ? hvd_group_settle(hvd_replica.group) : HVD_FAILED;
    if (status == HVD_DECLINED)
        hvd_log(
            HVD_FATAL,
            "the ranks cannot share memory; start them with mpirun, and set shared_memory = off in [engine]");
    return status;
}

int hvd_replica_join(void)
{
    if (hvd_input_check() < 0)
        return -1;
    if (hvd_replica.abandoned && !hvd_replica.failed)
        return hvd_replica_refuse(
            "the program trains on after a backward pass was cut short, so the ranks may differ");
    if (hvd_replica.group || hvd_replica.failed)
        return hvd_replica_check(HVD_OK);
    size_t size = (size_t)hvd_replica.size;
    int *numbers = hvd_allocate(2 * size, sizeof *numbers);
    hvd_replica.calls = hvd_allocate(size, sizeof *hvd_replica.calls);
    bool in_view = hvd_files_enter(); /* MPI's files are real ones */
    hvd_replica.purpose = hvd_track_named("the program begins to train");
    HvdStub stub = hvd_ledger_enter(
        hvd_replica.ledger, (HvdEntry){1, HVD_U8, HVD_SUM, hvd_replica.purpose, 0}, HVD_PHASE_NEGOTIATE);
    HvdStatus status = numbers && hvd_replica.calls ? form_group(numbers) : HVD_FAILED;
    hvd_ledger_leave(&stub);
    if (in_view)
        hvd_files_leave();
    bool failed = hvd_replica_check(status) < 0 ||
                  (hvd_survival_is_wanted() && hvd_survival_start(council, circle, numbers) < 0);
    free(numbers);
    if (failed || hvd_traffic_setup() < 0)
        return -1;
    hvd_pause_enlist();
    if (hvd_replica.rank == 0)
        hvd_log(HVD_INFO, "version " HVD_VERSION " distributes the training; ranks: %zu, hosts: %d", size,
                *hosts_out);
    return 0;
}

int hvd_replica_leave(uint64_t weights_digest)
{
    bool is_well = !hvd_replica.abandoned && !hvd_replica.failed;
    bool agreed = is_well && (!hvd_replica.group || hvd_roll_exit(weights_digest) == 0);
    hvd_gpu_leave(agreed);
    if (!agreed)
        return !is_well || has_left_early() || hvd_interrupted() ? 0 : -1;
    hvd_feeds_advise();
    return 0;
}

bool hvd_replica_went_well(void)
{
    return hvd_replica.group && !hvd_replica.abandoned && !hvd_replica.failed && !hvd_interrupted();
}

void hvd_replica_end(void)
{
    /* MPI_Finalize would wait for the ranks that a failed one is leaving behind. */
    if (!uses_mpi || hvd_replica.abandoned || hvd_replica.failed || hvd_survival_losses())
        return;
    hvd_watch_leave_mpi(circle);
    bool in_view = hvd_files_enter();
    hvd_mpi_world_end();
    if (in_view)
        hvd_files_leave();
}

uint64_t hvd_replica_seed(uint64_t shared)
{
    static uint64_t drawn;
    if (!drawn) /* a restarted job has the same shared seeds, and must not repeat its draws */
        drawn = (uint64_t)MAX(hvd_variable_number(HVD_RESTARTS_VARIABLE), 0) << 40;
    return hvd_mix(hvd_mix(shared, (uint64_t)hvd_replica.rank), drawn++);
}
