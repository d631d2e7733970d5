/* What the Python adapter may call. _hvdshim/native.py has the other half of each signature. */
#include "intercept/python/calls.h"
#include "shim/base/clock.h"
#include "shim/base/digest.h"
#include "shim/base/launcher.h"
#include "shim/base/log.h"
#include "shim/base/oldest.h"
#include "shim/base/slate.h"
#include "shim/lifecycle/session.h"
#include "shim/replica/files/files.h"
#include "shim/replica/input.h"
#include "shim/replica/interrupt.h"
#include "shim/replica/pause.h"
#include "shim/replica/recorder.h"
#include "shim/replica/replica.h"

#include <fcntl.h>

static int hvd_type_named(const char *name)
{
    int type = 0;
    while (type < HVD_TYPE_COUNT && strcmp(hvd_type_name((HvdType)type), name) != 0)
        type++;
    return type;
}

/* Where the dynamic loader finds a file of this rank's view, or NULL if the path will do. */
static const char *hvd_loadable(const char *path, char out[PATH_MAX])
{
    HvdPlace place;
    if (!strchr(path, '/') || !hvd_files_enter_reading())
        return NULL;
    bool moved = hvd_files_locate(AT_FDCWD, path, 0, &place) == 0 && place.type && !place.borrowed;
    hvd_files_leave();
    return moved ? memcpy(out, place.path, PATH_MAX) : NULL;
}

static void hvd_hint_at_distribute(void)
{
    hvd_session_peek();
    hvd_session_complain(0, false);
    hvd_log(HVD_WARNING,
            "%d copies of this program train without exchanging anything, so each trains the same model "
            "alone. If it was "
            "written for one process, use `hvdshim distribute`, or set mode = distribute in [job]",
            hvd_launcher_find().job.size);
}

static const char *hvd_why_not_mpi(void)
{
    return HVD_DISTRIBUTED_ALREADY("uses MPI");
}

static int hvd_is_elastic(void)
{
    return hvd_slate() != NULL;
}

static double hvd_snapshot_interval(void)
{
    return hvd_seconds(hvd_session.config.elastic_snapshot_interval);
}

/* clang-format off */
#define CALLS(X) \
    X(recorder_is_on) X(recorder_begin) X(recorder_add) X(recorder_end) X(input_is_unshared) X(input_refuse) \
    X(adasum) X(digest) X(feed_continues) X(feed_deliver) X(feed_obstacle) X(feed_open) X(feed_pause) \
    X(feed_plan) X(gradients_agree) X(gradients_begin) X(gradients_finish) X(gradients_offer) \
    X(hint_at_distribute) X(is_slice_size) X(loadable) X(loss_combine) X(shards_first_row) \
    X(norm_moments) X(policy) X(replica_agree) X(replica_broadcast) X(replica_join) X(replica_refuse) \
    X(replica_seed) X(replica_span) X(replica_sum) X(replica_warn) X(session_claim) X(session_resign) \
    X(step_backward) X(step_backward_end) X(step_derive) X(step_due) X(step_flush) X(step_forward) \
    X(step_is_unsure) X(step_optimizer) X(type_named) X(gradients_scale) X(loss_weigh) X(norm_weigh) \
    X(replica_use_gpu) X(step_looks_sliced) X(gradients_name) X(draft_begin) X(draft_end) \
    X(interrupts_shelter) X(is_elastic) X(pause_enlist) X(pause_hold) X(pause_is_due) X(pause_is_wanted) \
    X(pause_note_checkpoint) X(pause_program) X(pause_refuse) X(snapshot_interval) X(check_step) \
    X(check_trained) X(digest_sample) X(refuse_distributed) X(refuse_second_order) X(replica_mean) \
    X(why_too_old) X(why_not_mpi) X(readings_clock) X(readings_differ) X(site_open) X(replica_note) \
    X(site_enter) X(shards_ranks) X(shards_are_interrupted) X(shards_allreduce) X(shards_allgather) \
    X(shards_reduce_scatter) X(shards_seed) X(shards_note_batch) X(shards_note_work) X(step_backward_sharded)
/* clang-format on */

void *hvd_python_lookup(const char *name)
{
#define LOOK_UP(call)         \
    if (!strcmp(name, #call)) \
        return &hvd_##call;
    CALLS(LOOK_UP)
    return NULL;
}
