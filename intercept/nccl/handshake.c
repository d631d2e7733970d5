/* The handshake on each new communicator: one small allreduce spreads rank 0's settings, and another checks
 * that all ranks have a buffer. One thread may hold several ranks, so it handles all its communicators in one
 * NCCL group. */
#include "intercept/nccl/internal.h"
#include "shim/base/log.h"
#include "shim/base/timer.h"
#include "shim/base/version.h"

#include <stdlib.h>

#define SIGNATURE (INT64_C(0x687664) << 16 | HVD_PROTOCOL)

/* Summed over the ranks. */
typedef struct {
    int64_t signature, threshold, compression, without_kernels, without_buffer;
} PeerInfo;

typedef struct {
    HvdComm *comm;
    PeerInfo *peer_info; /* pinned */
    CuAddress on_device;
    CuStream stream;
} Handshake;

static int64_t stop_for_peer(int64_t waited)
{
    (void)waited;
    hvd_nccl_stop(
        "a rank of a new NCCL communicator has not answered the shim. With nccl = route in [intercept], "
        "every rank needs that setting and the same libhvdshim.so. If NCCL is only slow to connect, "
        "raise start_timeout in [launch]");
}

static void insist(bool succeeded)
{
    if (!succeeded)
        hvd_nccl_stop(
            "cannot greet the other ranks of an NCCL communicator; set nccl = watch in [intercept]");
}

static void prepare(Handshake *handshake, HvdComm *comm)
{
    const HvdConfig *config = &hvd_session.config;
    insist(comm->facts.context);
    HVD_IN_CONTEXT(comm->facts.context);
    handshake->comm = comm;
    insist(HVD_CUDA(allocate_pinned, (void **)&handshake->peer_info, sizeof(PeerInfo), 0) &&
           HVD_CUDA(allocate, &handshake->on_device, sizeof(PeerInfo)) &&
           hvd_cuda_side_stream(&handshake->stream));
    bool decides = comm->facts.rank == 0;
    *handshake->peer_info = (PeerInfo){.threshold = decides ? config->fusion_threshold : 0,
                                       .compression = decides ? config->engine_compression : 0,
                                       .without_kernels = !hvd_gpu_open(comm->facts.ordinal)};
}

#define EACH_HANDSHAKE(handshake) \
    for (Handshake *handshake = handshakes; handshake < handshakes + count; handshake++)

static void exchange(Handshake *handshakes, size_t count)
{
    insist(HVD_NCCL(ncclGroupStart));
    EACH_HANDSHAKE (handshake) {
        HVD_IN_CONTEXT(handshake->comm->facts.context);
        void *sums = hvd_cuda_pointer(handshake->on_device);
        handshake->peer_info->signature = SIGNATURE;
        insist(HVD_CUDA(copy, handshake->on_device, (CuAddress)handshake->peer_info, sizeof(PeerInfo),
                        handshake->stream) &&
               HVD_NCCL(ncclAllReduce, sums, sums, sizeof(PeerInfo) / sizeof(int64_t), NCCL_I64, NCCL_SUM,
                        handshake->comm->handle, handshake->stream));
    }
    insist(HVD_NCCL(ncclGroupEnd));
    EACH_HANDSHAKE (handshake) {
        HVD_IN_CONTEXT(handshake->comm->facts.context);
        insist(HVD_CUDA(copy, (CuAddress)handshake->peer_info, handshake->on_device, sizeof(PeerInfo),
                        handshake->stream) &&
               HVD_CUDA(stream_finish, handshake->stream));
        if (handshake->peer_info->signature != SIGNATURE * handshake->comm->facts.size)
            stop_for_peer(0);
    }
}

static void take_settings(HvdCommFacts *facts, PeerInfo *peer_info)
{
    facts->capacity = peer_info->without_kernels ? 0 : (size_t)peer_info->threshold;
    facts->compression = peer_info->compression;
    facts->idle_reason = peer_info->without_kernels ? HVD_PASS_KERNELS : HVD_PASS_SETTING;
    *peer_info = (PeerInfo){.without_buffer = facts->capacity && !hvd_comm_equip(facts)};
}

static void conclude(const Handshake *handshake)
{
    static const char *const causes[HVD_PASS_COUNT] = {
        [HVD_PASS_KERNELS] = "some rank's libhvdshim.so has no CUDA kernels for its GPU",
        [HVD_PASS_MEMORY] =
            "a buffer of threshold in [fusion] does not fit memory_limit in [engine], or the GPU",
    };
    HvdCommFacts *facts = &handshake->comm->facts;
    HVD_IN_CONTEXT(facts->context);
    if (handshake->peer_info->without_buffer) {
        hvd_comm_strip(facts);
        facts->idle_reason = HVD_PASS_MEMORY;
    }
    if (facts->rank == 0)
        hvd_join_warn_of_passing("the allreduces of an NCCL communicator", facts->idle_reason,
                                 causes[facts->idle_reason]);
    if (facts->rank == 0 && facts->capacity)
        hvd_log(HVD_INFO, "version " HVD_VERSION " routes the allreduces of an NCCL communicator; ranks: %d",
                facts->size);
    hvd_cuda.stream_destroy(handshake->stream);
    hvd_cuda.free(handshake->on_device);
    hvd_cuda.free_pinned(handshake->peer_info);
}

void hvd_nccl_handshake(HvdComm **comms, size_t all)
{
    Handshake *handshakes = hvd_nccl_grow(NULL, all, sizeof *handshakes);
    size_t count = 0;
    for (size_t i = 0; i < all; i++) {
        if (comms[i]->facts.size > 1)
            prepare(&handshakes[count++], comms[i]);
        else
            comms[i]->facts.idle_reason = HVD_PASS_COMMUNICATOR;
    }
    HvdTimer timer; /* NCCL may block in any call while a peer is missing */
    hvd_timer_start(&timer, hvd_session.config.launch_start_timeout, stop_for_peer);
    insist(timer.is_started);
    exchange(handshakes, count);
    EACH_HANDSHAKE (handshake)
        take_settings(&handshake->comm->facts, handshake->peer_info);
    exchange(handshakes, count);
    hvd_timer_stop(&timer);
    EACH_HANDSHAKE (handshake)
        conclude(handshake);
    free(handshakes);
}
