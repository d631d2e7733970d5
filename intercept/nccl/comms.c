/* The records of communicators, and what they hold on the device. */
#include "intercept/nccl/internal.h"

static HvdComm *_Atomic comms;
static _Atomic size_t buffer_bytes[HVD_MOST_DEVICES];

HvdComm *hvd_comm_find(NcclComm handle)
{
    HvdComm *comm = handle ? comms : NULL;
    while (comm && comm->handle != handle)
        comm = comm->next;
    return comm;
}

static bool move(HvdComm *comm, HvdCommState from, HvdCommState to)
{
    return atomic_compare_exchange_strong(&comm->state, &from, to);
}

static void destroy_event(CuEvent *event)
{
    if (*event)
        hvd_cuda.event_destroy(*event);
    *event = NULL;
}

bool hvd_comm_equip(HvdCommFacts *facts)
{
    if (!(facts->gpu = hvd_gpu_open(facts->ordinal)))
        return false;
    HVD_IN_CONTEXT(facts->context);
    facts->buffer_bytes = facts->capacity;
    size_t all = atomic_fetch_add(&buffer_bytes[facts->ordinal], facts->capacity) + facts->capacity;
    return all <= (size_t)hvd_session.config.engine_memory_limit &&
           hvd_cuda.allocate(&facts->buffer, facts->buffer_bytes) == CUDA_OK &&
           HVD_CUDA(event_create, &facts->last_use, CUDA_UNTIMED) &&
           HVD_CUDA(event_create, &facts->link, CUDA_UNTIMED);
}

/* The driver may have shut down already, so its errors mean nothing. */
void hvd_comm_strip(HvdCommFacts *facts)
{
    HVD_IN_CONTEXT(facts->context);
    if (facts->last_use)
        hvd_cuda.event_finish(facts->last_use);
    destroy_event(&facts->last_use);
    destroy_event(&facts->link);
    if (facts->buffer)
        hvd_cuda.free(facts->buffer);
    if (facts->buffer_bytes)
        buffer_bytes[facts->ordinal] -= facts->buffer_bytes;
    facts->buffer = facts->buffer_bytes = facts->capacity = 0;
}

void hvd_comm_remove(HvdComm *comm)
{
    HvdCommFacts *facts = &comm->facts;
    if (comm->open_calls) { /* it is destroyed inside a group that uses it */
        comm->state = HVD_COMM_ABORTED;
        return;
    }
    HVD_IN_CONTEXT(facts->context);
    hvd_comm_strip(facts);
    hvd_timing_read(facts);
    for (HvdGpuTimer *timer = facts->timers; timer < facts->timers + HVD_TIMERS; timer++) {
        destroy_event(&timer->begin);
        destroy_event(&timer->end);
    }
    hvd_call_log_hold(facts->call_log, -1);
    comm->state = HVD_COMM_FREE;
}

static void reap(HvdComm *comm)
{
    if (comm->open_calls || !move(comm, HVD_COMM_ABORTED, HVD_COMM_IN_USE))
        return;
    HVD_IN_CONTEXT(comm->facts.context);
    if (comm->facts.last_use && hvd_cuda.event_query(comm->facts.last_use) == CUDA_NOT_READY)
        comm->state = HVD_COMM_ABORTED;
    else
        hvd_comm_remove(comm);
}

static HvdComm *take_record(void)
{
    for (HvdComm *comm = comms; comm; comm = comm->next)
        reap(comm);
    for (HvdComm *comm = comms; comm; comm = comm->next)
        if (move(comm, HVD_COMM_FREE, HVD_COMM_IN_USE))
            return comm;
    HvdComm *comm = hvd_nccl_grow(NULL, 0, sizeof *comm);
    *comm = (HvdComm){.state = HVD_COMM_IN_USE, .next = comms};
    while (!atomic_compare_exchange_weak(&comms, &comm->next, comm))
        continue;
    return comm;
}

HvdComm *hvd_comm_add(NcclComm handle, uint64_t key)
{
    HvdCommFacts facts = {.idle_reason = HVD_PASS_SETTING};
    if (!handle || hvd_nccl.ncclCommUserRank(handle, &facts.rank) ||
        hvd_nccl.ncclCommCount(handle, &facts.size) || hvd_nccl.ncclCommCuDevice(handle, &facts.ordinal))
        return NULL;
    facts.context = hvd_cuda_context(facts.ordinal);
    HvdComm *comm = take_record();
    comm->facts = facts;
    hvd_nccl_log_open(comm, key);
    comm->handle = handle;
    return comm;
}
