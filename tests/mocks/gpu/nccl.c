/* Communicators and groups. Like some versions of NCCL, it calls its own exported functions.
 *
 * MOCK_NCCL_FAULT makes the set-up fail in one of the ways that NCCL's init.cc and transport.cc can:
 *   interface   ncclGetUniqueId fails
 *   bus_id      ranks 0 and 1 are MIG instances of one card. They get an error, and the others block
 *   peer_access rank 1 fails in its first collective. Rank 2 blocks in that call, and the others' kernels
 * wait firewall    all ranks block A rank that is out of device memory gets an error too, and the others
 * block. MOCK_NCCL_LOG prints how much is in use when a rank connects. */
#include "tests/mocks/gpu/communicator.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

size_t mock_allocated(void);

enum { POLLS = 3, DEVICE_BYTES = 512 << 10 };

typedef struct Group {
    Collective *calls;
    size_t count;
    ncclComm_t newcomers[MOST_RANKS];
    int newcomer_count;
    ncclResult_t error;
} Group;

static _Thread_local Group group;
static _Thread_local int depth;
static ncclComm_t comms;
static _Atomic long collectives;
static const char *_Atomic last_error = "";

/* How many allreduces have been queued. */
long mock_collectives(void);
long mock_collectives(void)
{
    return collectives;
}

static void *serve(void *unused)
{
    for (;; usleep(200)) {
        LOCKED;
        for (ncclComm_t comm = comms; comm; comm = comm->next)
            serve_peers(comm);
    }
    return unused;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError ? "remote process exited or there was a network error" : "an error";
}

const char *ncclGetLastError(ncclComm_t comm)
{
    (void)comm;
    return last_error;
}

static ncclResult_t fail(ncclResult_t result, const char *text)
{
    last_error = text;
    return result;
}

static bool has_fault(const char *name)
{
    const char *fault = getenv("MOCK_NCCL_FAULT");
    return fault && !strcmp(fault, name);
}

static _Noreturn void block(void)
{
    for (;;)
        pause();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    if (has_fault("interface"))
        return fail(ncclInternalError, "no socket interface");
    unsigned long number = 0;
    *id = (ncclUniqueId){0};
    snprintf(id->internal, sizeof id->internal, "/dev/shm/nccl-mock-%lx",
             getrandom(&number, sizeof number, 0) > 0 ? number : 0);
    return ncclSuccess;
}

static ncclResult_t set_up(ncclComm_t comm)
{
    if (getenv("MOCK_NCCL_LOG"))
        fprintf(stderr, "the mock: NCCL connects with %zu bytes in use\n", mock_allocated());
    if (has_fault("bus_id") && comm->rank < 2)
        return fail(ncclInvalidUsage, "two ranks have one bus id");
    cuCtxPushCurrent(comm->context);
    CUresult result = cuMemAlloc(&comm->memory, DEVICE_BYTES);
    cuCtxPopCurrent(&(CUcontext){NULL});
    return result ? fail(ncclUnhandledCudaError, "out of memory") : ncclSuccess;
}

static ncclComm_t create(const char *name, int size, int rank, CUcontext context, bool blocking)
{
    ncclComm_t comm = calloc(1, sizeof *comm);
    *comm = (struct ncclComm){.rank = rank, .size = size, .context = context, .blocking = blocking};
    snprintf(comm->name, sizeof comm->name, "%s", name);
    int file = open(name, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, sizeof(SharedState)) != 0 || size > MOST_RANKS)
        mock_fail("cannot make %s", name);
    comm->shared = mmap(NULL, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    ncclResult_t result = set_up(comm);
    if (result) {
        group.error = result;
        comm->shared->has_failed = true;
    }
    if (++comm->shared->present == size)
        unlink(name);
    if (result) {
        free(comm);
        return NULL;
    }
    LOCKED;
    if (!comms)
        pthread_create(&(pthread_t){0}, NULL, serve, NULL);
    comm->next = comms;
    return comms = group.newcomers[group.newcomer_count++] = comm;
}

static bool blocks(const ncclConfig_t *config, bool inherited)
{
    const char *forced = getenv("NCCL_COMM_BLOCKING");
    return forced ? *forced == '1' : config ? config->blocking != 0 : inherited;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    if (rank < 0 || rank >= size)
        return ncclInvalidArgument;
    ncclGroupStart();
    *comm = create(id.internal, size, rank, mock_context(), blocks(config, true));
    return ncclGroupEnd();
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank)
{
    ncclGroupStart();
    *comm = create(id.internal, size, rank, mock_context(), blocks(NULL, true));
    return ncclGroupEnd();
}

ncclResult_t ncclCommInitAll(ncclComm_t *made, int count, const int *devices)
{
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    ncclGroupStart();
    for (int rank = 0; rank < count; rank++) {
        cuCtxPushCurrent(mock_context_of(devices ? devices[rank] : rank));
        ncclCommInitRank(&made[rank], count, id, rank);
        cuCtxPopCurrent(&(CUcontext){NULL});
    }
    return ncclGroupEnd();
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *comm, ncclConfig_t *config)
{
    RankState *ranks = parent->shared->ranks, *mine = &ranks[parent->rank];
    int round = mine->splits, size = 0, place = 0, turn = round % 2;
    mine->colors[turn] = color;
    mine->keys[turn] = key;
    mine->splits++;
    for (int rank = 0; rank < parent->size; rank++) {
        while (ranks[rank].splits <= round)
            mock_pause();
        int other = ranks[rank].keys[turn];
        size += ranks[rank].colors[turn] == color;
        place += ranks[rank].colors[turn] == color && (other < key || (other == key && rank < parent->rank));
    }
    char name[2 * NAME_BYTES];
    snprintf(name, sizeof name, "%s-%d-%d", parent->name, round, color);
    ncclGroupStart();
    *comm = color == NCCL_SPLIT_NOCOLOR
                ? NULL
                : create(name, size, place, parent->context, blocks(config, parent->blocking));
    return ncclGroupEnd();
}

static ncclComm_t live(ncclComm_t comm)
{
    if (comm->ended)
        mock_fail("a communicator is used after its end");
    return comm;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    {
        LOCKED;
        live(comm)->ended = true;
    }
    return cuMemFree(comm->memory) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    mock_await(live(comm)->latest);
    return ncclCommAbort(comm);
}

#define FACT(function, field)                         \
    ncclResult_t function(ncclComm_t comm, int *fact) \
    {                                                 \
        *fact = live(comm)->field;                    \
        return ncclSuccess;                           \
    }
FACT(ncclCommCount, size)
FACT(ncclCommUserRank, rank)
FACT(ncclCommCuDevice, context->ordinal)

ncclResult_t ncclCommRegister(ncclComm_t comm, void *memory, size_t bytes, void **handle)
{
    *handle = mock_reach(memory, bytes);
    return live(comm) ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *memory, size_t bytes, ncclWindow_t *window,
                                    int flags)
{
    (void)flags;
    return ncclCommRegister(comm, memory, bytes, (void **)window);
}

ncclResult_t ncclMemAlloc(void **memory, size_t bytes)
{
    return cuMemAlloc((CUdeviceptr *)memory, bytes) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm)
{
    if (type != ncclFloat32 || residence != ncclScalarHostImmediate)
        mock_fail("only a float on the host is modelled");
    comm->multiplier = *(float *)scalar;
    *op = ncclNumOps + 1;
    return ncclSuccess;
}

static void note_stream(ncclComm_t comm, CUstream stream)
{
    size_t at = 0;
    while (comm->streams[at] && comm->streams[at] != stream)
        at++;
    if (at + 1 == sizeof comm->streams / sizeof *comm->streams)
        mock_fail("too many streams");
    comm->streams[at] = stream;
}

/* One kernel for a communicator, after its earlier ones, on the first stream. The others wait, and are waited
 * for. */
static void launch_for(ncclComm_t comm, const Collective *first, const Collective *end)
{
    CUstream lead = first->stream;
    bool is_captured = mock_is_captured(lead);
    note_stream(comm, lead);
    if (!is_captured)
        mock_follow(lead, comm->latest);
    for (const Collective *call = first; call < end; call++)
        if (call->comm == comm && call->stream != lead)
            mock_follow(lead, mock_end_of(call->stream));
    for (const Collective *call = first; call < end; call++)
        if (call->comm == comm)
            mock_enqueue(lead, run_collective, call, sizeof *call);
    if (!is_captured)
        comm->latest = mock_end_of(lead);
    for (const Collective *call = first; call < end; call++)
        if (call->comm == comm && call->stream != lead)
            mock_follow(call->stream, comm->latest);
}

static void launch(const Group *ended)
{
    for (int i = 0; i < ended->newcomer_count; i++) {
        while (ended->newcomers[i]->shared->present < ended->newcomers[i]->size)
            mock_pause();
        if (ended->newcomers[i]->shared->has_failed || has_fault("firewall"))
            block();
    }
    LOCKED;
    for (const Collective *call = ended->calls; call < ended->calls + ended->count; call++) {
        const Collective *first = ended->calls;
        while (first->comm != call->comm)
            first++;
        if (first == call)
            launch_for(call->comm, call, ended->calls + ended->count);
    }
    free(ended->calls);
}

ncclResult_t ncclGroupStart(void)
{
    depth++;
    return ncclSuccess;
}

static ncclResult_t end_group(bool launches)
{
    if (!depth)
        return ncclInvalidUsage;
    if (--depth)
        return ncclSuccess;
    Group ended = group;
    group = (Group){0};
    ncclComm_t comm = ended.count ? ended.calls->comm : ended.newcomers[0];
    if (ended.error || !launches || !comm) {
        free(ended.calls);
        return ended.error;
    }
    if (comm->blocking) {
        launch(&ended);
        return ncclSuccess;
    }
    comm->postponed = memcpy(malloc(sizeof ended), &ended, sizeof ended);
    comm->polls_left = POLLS;
    return ncclInProgress;
}

ncclResult_t ncclGroupEnd(void)
{
    return end_group(true);
}

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *estimate)
{
    estimate->estimatedTime = (float)group.count;
    return end_group(false);
}

/* Polling counts as waiting for the communicator's stream. MOCK_BREAK names a file. Once it exists, the
 * network is broken. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    const char *sign = getenv("MOCK_BREAK");
    if (live(comm)->postponed && !--comm->polls_left) {
        launch(comm->postponed);
        free(comm->postponed);
        comm->postponed = NULL;
    }
    *state = comm->postponed                   ? ncclInProgress
             : sign && access(sign, F_OK) == 0 ? ncclRemoteError
                                               : ncclSuccess;
    LOCKED;
    if (comm->blocking && comm->latest.stream)
        mock_advance(mock_end_of(comm->latest.stream));
    return ncclSuccess;
}

static ncclResult_t add(Collective call)
{
    if (call.comm && live(call.comm)->postponed)
        mock_fail("a non-blocking communicator is used before it is ready");
    if (call.comm && call.comm->rank == 1 && has_fault("peer_access"))
        return fail(ncclUnhandledCudaError, "a peer's memory cannot be mapped");
    if (call.comm && call.comm->rank == 2 && has_fault("peer_access"))
        block();
    ncclGroupStart();
    bool is_valid = call.comm && call.type <= ncclBfloat16;
    if (!is_valid) {
        group.error = ncclInvalidArgument;
    } else if (call.count) {
        LOCKED;
        call.stream = mock_stream(call.stream, call.comm->context);
        group.calls = reallocarray(group.calls, group.count + 1, sizeof call);
        group.calls[group.count++] = call;
        collectives += call.root < 0;
    }
    ncclResult_t result = ncclGroupEnd();
    return is_valid ? result : ncclInvalidArgument;
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream)
{
    return add((Collective){input, output, count, type, op, -1, comm, .stream = stream});
}

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream)
{
    return add((Collective){input, output, count, type, ncclSum, root, comm, .stream = stream});
}
