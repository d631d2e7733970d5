/* On one host, the ranks that are ahead do the sums, between two nodes of their backward pass: the cores are
 * all busy, so a thread would only take turns with it. Between hosts, the engine's thread keeps the network
 * busy. */
#include "shim/replica/traffic.h"
#include "shim/base/clock.h"
#include "shim/collective/resident.h"
#include "shim/replica/internal.h"
#include "shim/replica/survival.h"
#include "shim/transport/arena.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { PACK_BYTES = 4 << 20 };
/* A smaller sum in shared memory takes less time than being told of it. */
enum { EARLY_BYTES_IN_PLACE = 256 * 1024 };

#define UNLISTED UINT64_MAX
#define SLACK (10 * HVD_MILLISECOND)

static HvdResident resident; /* its size is 0 if it is not used */
static HvdParcel *first, **last = &first;
static size_t listed;
static _Atomic size_t undone;
static _Atomic bool broken;
static char *pack;

static bool map_arenas(const HvdSegmentOffer *offers)
{
    for (int rank = 0; rank < hvd_replica.size; rank++) {
        HvdSegment segment;
        if (rank == hvd_replica.rank)
            continue;
        if (hvd_segment_attach(&segment, &offers[rank], hvd_arena_size()))
            return false;
        resident.bases[rank] = segment.base;
    }
    return true;
}

int hvd_traffic_setup(void)
{
    const HvdConfig *config = hvd_replica.config;
    static HvdSegmentOffer offers[HVD_RESIDENT_RANKS];
    if (!(pack = hvd_allocate(1, PACK_BYTES)))
        return hvd_replica_check(HVD_FAILED);
    if (!hvd_replica.on_one_host || !config->engine_shared_memory || !config->engine_zero_copy ||
        hvd_replica.size > HVD_RESIDENT_RANKS || hvd_survival_is_on())
        return 0;
    char *own =
        hvd_arena_is_wired() ? hvd_arena_open(&offers[hvd_replica.rank], hvd_resident_overhead()) : NULL;
    resident.bases[hvd_replica.rank] = own;
    if (hvd_replica_allreduce(offers, (size_t)hvd_replica.size * sizeof *offers, HVD_U8, HVD_SUM) < 0)
        return -1;
    uint8_t usable = own && map_arenas(offers);
    if (hvd_replica_allreduce(&usable, 1, HVD_U8, HVD_MIN) < 0)
        return -1;
    if (!usable && hvd_replica.rank == 0)
        hvd_log(HVD_INFO, "gradients will be copied, because they cannot be allocated in shared memory here");
    resident.kernels = hvd_kernels_select((HvdKernelChoice)config->engine_kernel);
    resident.rank = hvd_replica.rank;
    resident.size = usable ? hvd_replica.size : 0;
    resident.capacity = hvd_arena_size();
    if (usable)
        hvd_policy.early_bytes = EARLY_BYTES_IN_PLACE;
    return 0;
}

void hvd_traffic_expect(size_t bytes)
{
    if (resident.size)
        hvd_arena_expect(bytes);
}

void hvd_traffic_capture(bool on)
{
    hvd_arena_capture(on && resident.size);
}

static void on_done(HvdTensor *tensor, HvdStatus status)
{
    hvd_trace(tensor->track, HVD_PHASE_IDLE, 0);
    if (status != HVD_OK)
        broken = true;
    undone--;
}

int hvd_traffic_send(HvdParcel *parcel, const HvdArray *gradient, HvdTrack track)
{
    *parcel = (HvdParcel){{.input = gradient->data,
                           .output = gradient->data,
                           .count = (size_t)gradient->count,
                           .type = (HvdType)gradient->type,
                           .op = HVD_SUM,
                           .done = on_done,
                           .track = track},
                          UNLISTED,
                          NULL};
    if (!resident.size) {
        undone++;
        return hvd_replica_check(hvd_allreduce_post(hvd_replica.group, &parcel->tensor));
    }
    hvd_trace(track, HVD_PHASE_ALLREDUCE, hvd_tensor_bytes(&parcel->tensor));
    *last = parcel;
    last = &parcel->next;
    if (listed++ < HVD_RESIDENT_LIST)
        parcel->number = hvd_resident_list(&resident, &parcel->tensor);
    while (hvd_resident_ahead(&resident) && hvd_resident_work(&resident))
        continue;
    return 0;
}

void hvd_traffic_use_slack(void)
{
    /* The others may never come, so the waiting proper is left to the engine. */
    for (int64_t last_work = hvd_now();
         resident.size && hvd_resident_ahead(&resident) && hvd_now() - last_work < SLACK;) {
        if (hvd_resident_work(&resident))
            last_work = hvd_now();
        else
            sched_yield();
    }
}

static size_t small_bytes(const HvdArray *gradient, int64_t type)
{
    size_t bytes = gradient->type == type ? (size_t)gradient->count * hvd_type_size((HvdType)type) : 0;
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
        if (hvd_replica_allreduce(pack, hvd_type_count(type, used), type, HVD_SUM) < 0)
            return -1;
        hvd_training.unseen.tensors += tensors - (tensors != 0);
        for (size_t i = from, at = 0, bytes; i < to; i++, at += bytes)
            if ((bytes = small_bytes(&table[i], type)))
                memcpy(table[i].data, pack + at, bytes);
    }
    return 0;
}

int hvd_traffic_sum_small(const HvdArray *table, size_t count)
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
    return hvd_replica_allreduce(&nothing, 1, HVD_U8, HVD_MAX);
}

int hvd_traffic_wait(void)
{
    hvd_engine_work_until(hvd_replica.engine, all_done, NULL);
    if (!first)
        return hvd_replica_check(broken ? HVD_FAILED : HVD_OK);
    /* After the first barrier all have listed everything. After the second all pieces are summed. */
    if (barrier() < 0)
        return -1;
    while (hvd_resident_work(&resident))
        continue;
    for (const HvdParcel *parcel = first; parcel; parcel = parcel->next) {
        const HvdTensor *tensor = &parcel->tensor;
        if (parcel->number != UNLISTED && hvd_resident_serves(&resident, parcel->number)) {
            hvd_training.zero_copy++;
            hvd_training.unseen.tensors++;
            hvd_training.unseen.bytes += hvd_tensor_bytes(tensor);
        } else if (hvd_replica_allreduce(tensor->output, tensor->count, tensor->type, HVD_SUM) < 0) {
            return -1;
        }
    }
    first = NULL;
    last = &first;
    listed = 0;
    return barrier();
}
