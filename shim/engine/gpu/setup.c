/* How the ranks' GPUs are connected. */
#include "shim/base/digest.h"
#include "shim/base/log.h"
#include "shim/engine/device_internal.h"

#include <stdlib.h>

typedef struct {
    char uuid[HVD_UUID_BYTES];
    bool has_nccl;
} Card;

/* Each rank has filled in its part, and left the rest zero. */
static bool merge(HvdDevice *device, void *data, size_t bytes)
{
    HvdTensor tensor = {.input = data, .output = data, .count = bytes, .type = HVD_U8, .op = HVD_SUM};
    return hvd_allreduce(device->group, &tensor) == HVD_OK;
}

static bool share_a_gpu(const Card *cards, int size)
{
    for (int rank = 0; rank < size; rank++)
        for (int other = 0; other < rank; other++)
            if (!memcmp(cards[rank].uuid, cards[other].uuid, HVD_UUID_BYTES))
                return true;
    return false;
}

static HvdStatus choose(HvdDevice *device, Card *cards, int rank, int size)
{
    int64_t network = device->config->engine_network;
    int handle;
    cards[rank].has_nccl = network != HVD_NETWORK_MPI && hvd_nccl_load(true);
    if (!HVD_CUDA(device, &handle, device->ordinal) || !HVD_CUDA(uuid, (void *)cards[rank].uuid, handle) ||
        !merge(device, cards, (size_t)size * sizeof *cards))
        return HVD_FAILED;
    int lacking = 0;
    while (lacking < size && cards[lacking].has_nccl)
        lacking++;
    if (network == HVD_NETWORK_NCCL && lacking < size) {
        hvd_log(rank ? HVD_DEBUG : HVD_FATAL,
                "network in [engine] is nccl, and rank %d finds no libnccl.so.2", lacking);
        return HVD_FAILED;
    }
    bool shared = network == HVD_NETWORK_AUTO && share_a_gpu(cards, size);
    if (rank == 0 && network == HVD_NETWORK_AUTO && (shared || lacking < size))
        hvd_log(HVD_WARNING, "gradients go through host memory, which is slow, because %s",
                shared ? "some ranks share a GPU" : "some rank finds no libnccl.so.2");
    return shared || lacking < size ? HVD_DECLINED : HVD_OK;
}

/* NCCL connects each of its algorithms in the first call that takes it, and waits for the peers there. In the
 * middle of backward, one of them may be waiting for us. */
static bool warm_up(HvdDevice *device)
{
    void *buffer = hvd_cuda_pointer(device->buffer);
    bool sent = HVD_CUDA(fill, device->buffer, 0, HVD_BUCKET_BYTES, device->side);
    for (size_t bytes = HVD_BUCKET_BYTES; sent && bytes >= sizeof(double); bytes /= 4)
        sent = HVD_NCCL(ncclAllReduce, buffer, buffer, bytes / sizeof(float), NCCL_F32, NCCL_SUM,
                        device->comm, device->side);
    return sent;
}

static bool connect_nccl(HvdDevice *device, int rank, int size)
{
    NcclId id = {0};
    return (rank || HVD_NCCL(ncclGetUniqueId, &id)) && merge(device, &id, sizeof id) &&
           HVD_NCCL(ncclCommInitRank, &device->comm, size, id, rank) && hvd_device_watch_start(device) &&
           warm_up(device);
}

static bool prepare_stages(HvdDevice *device)
{
    for (size_t i = 0; i < 2; i++)
        if (!(device->stages[i] = hvd_stage_take(device->ordinal, HVD_BUCKET_BYTES)) ||
            !HVD_CUDA(event_create, &device->arrived[i], CUDA_UNTIMED))
            return false;
    return true;
}

static bool set_up(HvdDevice *device, int rank, int size)
{
    HVD_IN_CONTEXT(device->gpu->context);
    Card *cards = hvd_allocate((size_t)size, sizeof *cards);
    HvdStatus by_nccl = cards ? choose(device, cards, rank, size) : HVD_FAILED;
    free(cards);
    return by_nccl != HVD_FAILED && hvd_cuda_side_stream(&device->side) &&
           HVD_CUDA(event_create, &device->link, CUDA_UNTIMED) &&
           HVD_CUDA(allocate, &device->buffer, HVD_BUCKET_BYTES) &&
           (device->errand = hvd_stage_take(device->ordinal, HVD_ERRAND_BYTES)) &&
           (by_nccl == HVD_OK ? connect_nccl(device, rank, size) : prepare_stages(device));
}

HvdDevice *hvd_device_open(const HvdConfig *config, HvdGroup *group, int rank, int size, int ordinal)
{
    const HvdGpu *gpu = hvd_gpu_open(ordinal);
    HvdDevice *device = gpu ? hvd_allocate(1, sizeof *device) : NULL;
    if (!device)
        return NULL;
    *device = (HvdDevice){
        .config = config, .group = group, .ordinal = ordinal, .gpu = gpu, .before = 1, .after = 1};
    if (set_up(device, rank, size))
        return device;
    free(device);
    return NULL;
}

/* The process ends next, and the driver takes back its memory. */
void hvd_device_close(HvdDevice *device, bool orderly)
{
    if (!device->comm)
        return;
    HVD_IN_CONTEXT(device->gpu->context);
    bool finished = orderly && hvd_cuda.stream_finish(device->side) == CUDA_OK;
    hvd_device_watch_stop(device);
    if (finished)
        hvd_nccl.ncclCommDestroy(device->comm);
}

bool hvd_device_has_nccl(const HvdDevice *device)
{
    return device->comm;
}
