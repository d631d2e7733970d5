/* Two small allreduces on each new communicator: for rank 0's settings, and for whether all have a buffer.
 * One thread may hold several ranks, so it greets on all its communicators in one group. */
#include "intercept/nccl/internal.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/base/version.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>

#define SIGNATURE (INT64_C(0x687664) << 16 | HVD_PROTOCOL)

/* Summed over the ranks. */
typedef struct {
    int64_t signature, threshold, compression, without_kernels, without_buffer;
} Card;

typedef struct {
    HvdComm *comm;
    Card *card; /* pinned */
    CuAddress on_device;
    CuStream stream;
} Greeting;

static _Noreturn void stop_for_peer(void)
{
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

/* NCCL may block in any call while a peer is missing. */
static void *await_end(void *ended)
{
    struct timespec deadline = hvd_timespec(hvd_now() + hvd_session.config.launch_start_timeout);
    while (sem_clockwait(ended, CLOCK_MONOTONIC, &deadline) != 0)
        if (errno == ETIMEDOUT)
            stop_for_peer();
    return NULL;
}

static void prepare(Greeting *greeting, HvdComm *comm)
{
    const HvdConfig *config = &hvd_session.config;
    insist(comm->facts.context);
    HVD_IN_CONTEXT(comm->facts.context);
    greeting->comm = comm;
    insist(HVD_CUDA(allocate_pinned, (void **)&greeting->card, sizeof(Card), 0) &&
           HVD_CUDA(allocate, &greeting->on_device, sizeof(Card)) && hvd_cuda_side_stream(&greeting->stream));
    bool decides = comm->facts.rank == 0;
    *greeting->card = (Card){.threshold = decides ? config->fusion_threshold : 0,
                             .compression = decides ? config->engine_compression : 0,
                             .without_kernels = !hvd_gpu_open(comm->facts.ordinal)};
}

#define EACH_GREETING(greeting) for (Greeting *greeting = greetings; greeting < greetings + count; greeting++)

static void exchange(Greeting *greetings, size_t count)
{
    insist(HVD_NCCL(ncclGroupStart));
    EACH_GREETING (greeting) {
        HVD_IN_CONTEXT(greeting->comm->facts.context);
        void *sums = hvd_cuda_pointer(greeting->on_device);
        greeting->card->signature = SIGNATURE;
        insist(
            HVD_CUDA(copy, greeting->on_device, (CuAddress)greeting->card, sizeof(Card), greeting->stream) &&
            HVD_NCCL(ncclAllReduce, sums, sums, sizeof(Card) / sizeof(int64_t), NCCL_I64, NCCL_SUM,
                     greeting->comm->handle, greeting->stream));
    }
    insist(HVD_NCCL(ncclGroupEnd));
    EACH_GREETING (greeting) {
        HVD_IN_CONTEXT(greeting->comm->facts.context);
        insist(
            HVD_CUDA(copy, (CuAddress)greeting->card, greeting->on_device, sizeof(Card), greeting->stream) &&
            HVD_CUDA(stream_finish, greeting->stream));
        if (greeting->card->signature != SIGNATURE * greeting->comm->facts.size)
            stop_for_peer();
    }
}

static void take_settings(HvdCommFacts *facts, Card *card)
{
    facts->capacity = card->without_kernels ? 0 : (size_t)card->threshold;
    facts->compression = card->compression;
    facts->idle_reason = card->without_kernels ? HVD_PASS_KERNELS : HVD_PASS_SETTING;
    *card = (Card){.without_buffer = facts->capacity && !hvd_comm_equip(facts)};
}

static void conclude(const Greeting *greeting)
{
    static const char *const causes[HVD_PASS_COUNT] = {
        [HVD_PASS_KERNELS] = "some rank's libhvdshim.so has no CUDA kernels for its GPU",
        [HVD_PASS_MEMORY] =
            "a buffer of threshold in [fusion] does not fit memory_limit in [engine], or the GPU",
    };
    static _Atomic bool warned[HVD_PASS_COUNT];
    HvdCommFacts *facts = &greeting->comm->facts;
    HVD_IN_CONTEXT(facts->context);
    if (greeting->card->without_buffer) {
        hvd_comm_strip(facts);
        facts->idle_reason = HVD_PASS_MEMORY;
    }
    if (facts->rank == 0 && causes[facts->idle_reason] && !atomic_exchange(&warned[facts->idle_reason], true))
        hvd_log(HVD_WARNING, "the allreduces of an NCCL communicator pass through: %s",
                causes[facts->idle_reason]);
    if (facts->rank == 0 && facts->capacity)
        hvd_log(HVD_INFO, "version " HVD_VERSION " routes the allreduces of an NCCL communicator; ranks: %d",
                facts->size);
    hvd_cuda.stream_destroy(greeting->stream);
    hvd_cuda.free(greeting->on_device);
    hvd_cuda.free_pinned(greeting->card);
}

void hvd_nccl_greet(HvdComm **comms, size_t all)
{
    Greeting *greetings = hvd_nccl_grow(NULL, all, sizeof *greetings);
    size_t count = 0;
    for (size_t i = 0; i < all; i++) {
        if (comms[i]->facts.size > 1)
            prepare(&greetings[count++], comms[i]);
        else
            comms[i]->facts.idle_reason = HVD_PASS_COMMUNICATOR;
    }
    sem_t ended;
    pthread_t watchdog;
    sem_init(&ended, 0, 0);
    insist(hvd_thread_start(&watchdog, await_end, &ended) == 0);
    exchange(greetings, count);
    EACH_GREETING (greeting)
        take_settings(&greeting->comm->facts, greeting->card);
    exchange(greetings, count);
    sem_post(&ended);
    pthread_join(watchdog, NULL);
    sem_destroy(&ended);
    EACH_GREETING (greeting)
        conclude(greeting);
    free(greetings);
}
