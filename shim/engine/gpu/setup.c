/* Opens and closes the GPU engine, and chooses between NCCL and host memory. */
#include "shim/base/digest.h"
#include "shim/base/log.h"
#include "shim/engine/gpu/internal.h"

#include <stdlib.h>

typedef struct {
    char uuid[HVD_UUID_BYTES];
    bool has_nccl;
} PeerInfo;

/* An allgather by summing: each rank has filled in its own part, and left the rest zero. */
static bool merge(HvdDevice *device, void *data, size_t bytes)
{
    return hvd_allreduce_array(device->group, data, bytes, HVD_U8, HVD_SUM) == HVD_OK;
}

static bool share_a_gpu(const PeerInfo *peer_infos, int size)
{
    for (int rank = 0; rank < size; rank++)
        for (int other = 0; other < rank; other++)
            if (!memcmp(peer_infos[rank].uuid, peer_infos[other].uuid, HVD_UUID_BYTES))
                return true;
    return false;
}

static HvdStatus choose(HvdDevice *device, PeerInfo *peer_infos, int rank, int size)
{
    int64_t network = device->config->engine_network;
    int handle;
    peer_infos[rank].has_nccl = network != HVD_NETWORK_MPI && hvd_nccl_load(true);
    if (!HVD_CUDA(device, &handle, device->ordinal) ||
        !HVD_CUDA(uuid, (void *)peer_infos[rank].uuid, handle) ||
        !merge(device, peer_infos, (size_t)size * sizeof *peer_infos))
        return HVD_FAILED;
    int lacking = 0;
    while (lacking < size && peer_infos[lacking].has_nccl)
        lacking++;
    if (network == HVD_NETWORK_NCCL && lacking < size) {
        hvd_log(rank ? HVD_DEBUG : HVD_FATAL,
                "network in [engine] is nccl, and rank %d finds no libnccl.so.2", lacking);
        return HVD_FAILED;
    }
    bool shared = network == HVD_NETWORK_AUTO && share_a_gpu(peer_infos, size);
    if (rank == 0 && network == HVD_NETWORK_AUTO && (shared || lacking < size))
        hvd_log(HVD_WARNING, "gradients go through host memory, which is slow, because %s",
                shared ? "some ranks share a GPU" : "some rank finds no libnccl.so.2");
    return shared || lacking < size ? HVD_DECLINED : HVD_OK;
}

/* NCCL connects each algorithm in the first call that uses it, and blocks for the peers there. In the middle
 * of backward that could deadlock with a peer that waits for this rank, so connect all sizes now. */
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
           HVD_NCCL(ncclCommInitRank, &device->comm, size, id, rank) && hvd_device_watchdog_start(device) &&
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
    PeerInfo *peer_infos = hvd_allocate((size_t)size, sizeof *peer_infos);
    HvdStatus by_nccl = peer_infos ? choose(device, peer_infos, rank, size) : HVD_FAILED;
    free(peer_infos);
    return by_nccl != HVD_FAILED && hvd_cuda_side_stream(&device->side) &&
           HVD_CUDA(event_create, &device->link, CUDA_UNTIMED) &&
           HVD_CUDA(allocate, &device->buffer, HVD_BUCKET_BYTES) &&
           (device->sum_stage = hvd_stage_take(device->ordinal, HVD_SUM_STAGE_BYTES)) &&
           (by_nccl == HVD_OK ? connect_nccl(device, rank, size) : prepare_stages(device));
}

HvdDevice *hvd_device_open(const HvdConfig *config, HvdGroup *group, int rank, int size, int ordinal)
{
    const HvdGpu *gpu = hvd_gpu_open(ordinal);
    HvdDevice *device = gpu ? hvd_allocate(1, sizeof *device) : NULL;
    if (!device)
        return NULL;
    *device = (HvdDevice){.config = config, .group = group, .ordinal = ordinal, .gpu = gpu};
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
    hvd_device_watchdog_stop(device);
    if (finished)
        hvd_nccl.ncclCommDestroy(device->comm);
}

bool hvd_device_has_nccl(const HvdDevice *device)
{
    return device->comm;
}
