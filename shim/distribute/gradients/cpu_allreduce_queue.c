/* On one host, the ranks that are ahead do the sums in shared memory, between two nodes of their backward
 * pass. All cores are busy, so a thread would only take turns with backward. Between hosts, the engine's
 * thread keeps the network busy. */
#include "shim/distribute/gradients/cpu_allreduce_queue.h"
#include "shim/base/clock.h"
#include "shim/collective/shm/in_place.h"
#include "shim/distribute/elastic/fault_tolerance.h"
#include "shim/distribute/internal.h"
#include "shim/transport/gradient_arena.h"

#include <sched.h>

enum { PACK_BYTES = 4 << 20 };
/* For a smaller gradient, the adapter's call during backward costs more than the sum in shared memory. */
enum { EARLY_BYTES_IN_PLACE = 256 * 1024 };

#define UNLISTED UINT64_MAX
#define SLACK (10 * HVD_MILLISECOND)

static HvdInPlace in_place; /* its size is 0 if it is not used */
static HvdPendingGradient *first, **last = &first;
static size_t listed;
static _Atomic size_t undone;
static _Atomic bool broken;
static char *pack;

static bool map_arenas(const HvdSegmentOffer *offers)
{
    for (int rank = 0; rank < hvd_connection->size; rank++) {
        HvdSegment segment;
        if (rank == hvd_connection->rank)
            continue;
        if (hvd_segment_attach(&segment, &offers[rank], hvd_arena_size()))
            return false;
        in_place.bases[rank] = segment.base;
    }
    return true;
}

int hvd_gradient_queue_setup(void)
{
    const HvdConfig *config = hvd_connection->config;
    static HvdSegmentOffer offers[HVD_IN_PLACE_RANKS];
    if (!(pack = hvd_allocate(1, PACK_BYTES)))
        return hvd_distribute_check(HVD_FAILED);
    if (!hvd_connection->on_one_host || !config->engine_shared_memory || !config->engine_zero_copy ||
        hvd_connection->size > HVD_IN_PLACE_RANKS || hvd_fault_tolerance_is_on())
        return 0;
    char *own =
        hvd_arena_is_hooked() ? hvd_arena_open(&offers[hvd_connection->rank], hvd_in_place_overhead()) : NULL;
    in_place.bases[hvd_connection->rank] = own;
    if (hvd_distribute_allreduce(offers, (size_t)hvd_connection->size * sizeof *offers, HVD_U8, HVD_SUM) < 0)
        return -1;
    uint8_t usable = own && map_arenas(offers);
    if (hvd_distribute_allreduce(&usable, 1, HVD_U8, HVD_MIN) < 0)
        return -1;
    if (!usable && hvd_connection->rank == 0)
        hvd_log(HVD_INFO, "gradients will be copied, because they cannot be allocated in shared memory here");
    in_place.kernels = hvd_kernels_select((HvdKernelChoice)config->engine_kernel);
    in_place.rank = hvd_connection->rank;
    in_place.size = usable ? hvd_connection->size : 0;
    in_place.capacity = hvd_arena_size();
    if (usable)
        hvd_policy_set_early_bytes(EARLY_BYTES_IN_PLACE);
    return 0;
}

void hvd_gradient_queue_capture(bool on)
{
    hvd_arena_capture(on && in_place.size);
}

static void on_done(HvdTensor *tensor, HvdStatus status)
{
    hvd_trace(tensor->track, HVD_PHASE_IDLE, 0);
    if (status != HVD_OK)
        broken = true;
    undone--;
}

int hvd_gradient_queue_send(HvdPendingGradient *pending, const HvdArray *gradient, HvdTrack track)
{
    if (in_place.size && hvd_array_bytes(gradient) != hvd_tensor_bytes(&pending->tensor))
        hvd_arena_expect(hvd_array_bytes(gradient));
    *pending = (HvdPendingGradient){{.input = gradient->data,
                                     .output = gradient->data,
                                     .count = (size_t)gradient->count,
                                     .type = (HvdType)gradient->type,
                                     .op = HVD_SUM,
                                     .done = on_done,
                                     .track = track},
                                    UNLISTED,
                                    NULL};
    if (!in_place.size) {
        undone++;
        return hvd_distribute_check(hvd_allreduce_post(hvd_connection->group, &pending->tensor));
    }
    hvd_trace(track, HVD_PHASE_ALLREDUCE, hvd_tensor_bytes(&pending->tensor));
    *last = pending;
    last = &pending->next;
    if (listed++ < HVD_IN_PLACE_LIST)
        pending->number = hvd_in_place_list(&in_place, &pending->tensor);
    while (hvd_in_place_ahead(&in_place) && hvd_in_place_work(&in_place))
        continue;
    return 0;
}

void hvd_gradient_queue_use_slack(void)
{
    /* The other ranks may never come, so the wait here is short. The engine does the long wait. */
    for (int64_t last_work = hvd_now();
         in_place.size && hvd_in_place_ahead(&in_place) && hvd_now() - last_work < SLACK;) {
        if (hvd_in_place_work(&in_place))
            last_work = hvd_now();
        else
            sched_yield();
    }
}

static size_t small_bytes(const HvdArray *gradient, int64_t type)
{
    size_t bytes = gradient->type == type ? hvd_array_bytes(gradient) : 0;
    return bytes < (size_t)hvd_policy.large_bytes ? bytes : 0;
}

/* Small gradients go through a buffer also because two of them may be views of one memory. */
static int sum_small(const HvdArray *table, size_t count, HvdType type)
{
    for (size_t from = 0, to = 0; from < count; from = to) {
        size_t used = 0, tensors = 0;
        for (size_t bytes; to < count && used + (bytes = small_bytes(&table[to], type)) <= PACK_BYTES; to++) {
            if (bytes)
                memcpy(pack + used, table[to].data, bytes);
            used += bytes;
            tensors += bytes != 0;
        }
        if (hvd_distribute_allreduce(pack, hvd_type_count(type, used), type, HVD_SUM) < 0)
            return -1;
        hvd_training_add((HvdTraining){.unseen.tensors = tensors - (tensors != 0)});
        for (size_t i = from, at = 0, bytes; i < to; i++, at += bytes)
            if ((bytes = small_bytes(&table[i], type)))
                memcpy(table[i].data, pack + at, bytes);
    }
    return 0;
}

int hvd_gradient_queue_sum_small(const HvdArray *table, size_t count)
{
    unsigned types = 0;
    for (size_t i = 0; i < count; i++)
        types |= table[i].count && !(table[i].type & HVD_ON_GPU) ? 1U << table[i].type : 0;
    for (int type = 0; type < HVD_TYPE_COUNT; type++)
        if (types & 1U << type && sum_small(table, count, (HvdType)type) < 0)
            return -1;
    return 0;
}

static bool all_done(void *context)
{
    (void)context;
    return !undone;
}

static int barrier(void)
{
    uint8_t nothing = 0;
    return hvd_distribute_allreduce(&nothing, 1, HVD_U8, HVD_MAX);
}

int hvd_gradient_queue_wait(void)
{
    hvd_engine_work_until(hvd_connection->engine, all_done, NULL);
    if (!first)
        return hvd_distribute_check(broken ? HVD_FAILED : HVD_OK);
    /* After the first barrier, all ranks have listed all gradients. After the second, all are summed. */
    if (barrier() < 0)
        return -1;
    while (hvd_in_place_work(&in_place))
        continue;
    for (const HvdPendingGradient *pending = first; pending; pending = pending->next) {
        const HvdTensor *tensor = &pending->tensor;
        if (pending->number != UNLISTED && hvd_in_place_serves(&in_place, pending->number)) {
            hvd_training_add(
                (HvdTraining){.zero_copy = 1, .unseen = {.tensors = 1, .bytes = hvd_tensor_bytes(tensor)}});
        } else if (hvd_distribute_allreduce(tensor->output, tensor->count, tensor->type, HVD_SUM) < 0) {
            return -1;
        }
    }
    first = NULL;
    last = &first;
    listed = 0;
    return barrier();
}
