/* Wraps ncclAllReduce, ncclGroupStart and ncclGroupEnd. A call outside any group is a group of one. */
#include "intercept/nccl/internal.h"
#include "shim/base/clock.h"

#include <stdlib.h>

typedef struct {
    NcclComm *comm;
    uint64_t key;
} Place;

typedef struct {
    int depth;
    HvdNcclCall *calls;
    size_t call_count;
    Place *places;
    size_t place_count;
} Group;

static HVD_TLS Group group;

void *hvd_nccl_grow(void *array, size_t count, size_t item_bytes)
{
    /* Stop, because passing the call through would be a decision that the other ranks do not share. */
    if (!(array = reallocarray(array, count + 1, item_bytes)))
        hvd_nccl_stop("out of memory");
    return array;
}

static void add_new_comms(bool created)
{
    HvdComm **comms = NULL;
    size_t count = 0;
    for (size_t i = 0; created && i < group.place_count; i++) {
        comms = hvd_nccl_grow(comms, count, sizeof *comms);
        comms[count] = hvd_comm_add(*group.places[i].comm, group.places[i].key);
        count += comms[count] != NULL;
    }
    free(group.places);
    group.places = NULL;
    group.place_count = 0;
    if (count && hvd_nccl_mode == HVD_INTERCEPT_ROUTE)
        hvd_nccl_handshake(comms, count);
    free(comms);
}

void hvd_nccl_expect(NcclComm *place, int count, uint64_t key)
{
    HVD_INSIDE_NCCL;
    for (int i = 0; i < count; i++) {
        group.places = hvd_nccl_grow(group.places, group.place_count, sizeof *group.places);
        group.places[group.place_count++] = (Place){&place[i], key};
    }
    if (!group.depth)
        add_new_comms(true);
}

static bool is_capturing(const HvdNcclCall *call)
{
    unsigned status = CUDA_NOT_CAPTURING;
    if (!call->comm || !call->comm->facts.context)
        return false;
    HVD_IN_CONTEXT(call->comm->facts.context);
    return hvd_cuda.is_capturing(call->stream, &status) != CUDA_OK || status != CUDA_NOT_CAPTURING;
}

static void forget_calls(void)
{
    for (HvdNcclCall *call = group.calls; call < group.calls + group.call_count; call++) {
        call->comm->facts.reserved = call->comm->facts.has_joined = 0;
        hvd_nccl_log_mark(call->comm, call->stream);
        call->comm->open_calls--;
    }
    free(group.calls);
    group.calls = NULL;
    group.call_count = 0;
}

/* A group is timed on its first call's stream, which NCCL makes wait for the communicator's others. */
static NcclResult end_group(void)
{
    const HvdNcclCall *first = group.call_count ? group.calls : NULL;
    int64_t start = hvd_now();
    bool timed = first && hvd_timing_begin(&first->comm->facts, first->stream);
    NcclResult result = hvd_packing_end(group.calls, group.call_count);
    if (timed) {
        uint64_t calls = 0, bytes = 0;
        for (const HvdNcclCall *call = first; call < first + group.call_count; call++) {
            HvdCallEntry entry = {.count = call->piece.count, .type = (uint8_t)hvd_packing_type(call->type)};
            calls += call->comm == first->comm;
            bytes += call->comm == first->comm ? hvd_entry_bytes(entry) : 0;
        }
        hvd_timing_end(&first->comm->facts, first->stream, calls, bytes);
    }
    if (first && hvd_nccl_mode == HVD_INTERCEPT_WATCH)
        hvd_session_add_watched_time(hvd_now() - start);
    forget_calls();
    add_new_comms(result == NCCL_OK);
    return result;
}

static NcclResult take(HvdNcclCall call)
{
    bool capturing = is_capturing(&call);
    int64_t start = hvd_now();
    /* Only a call that needs something at the group's end is worth a group of its own. */
    bool is_kept = call.comm && !capturing, is_lone = is_kept && !group.depth;
    bool is_wrapped = is_lone && (hvd_times.timed || hvd_packing_compresses(&call));
    if (is_kept)
        call.comm->open_calls++;
    hvd_nccl_log_note(&call);
    if (is_wrapped)
        hvd_nccl.ncclGroupStart();
    NcclResult result =
        !call.comm  ? hvd_packing_pass(&call, hvd_nccl_mode == HVD_INTERCEPT_ROUTE ? HVD_PASS_COMMUNICATOR
                                                                                   : HVD_PASS_SETTING)
        : capturing ? hvd_packing_pass(&call, HVD_PASS_CAPTURE)
                    : hvd_packing_admit(&call);
    if (hvd_nccl_mode == HVD_INTERCEPT_WATCH)
        hvd_session_add_watched_time(hvd_now() - start);
    if (is_kept) {
        group.calls = hvd_nccl_grow(group.calls, group.call_count, sizeof call);
        group.calls[group.call_count++] = call;
    }
    NcclResult ended = is_wrapped ? end_group() : NCCL_OK;
    if (is_lone)
        forget_calls();
    return result != NCCL_OK ? result : ended;
}

static NcclResult allreduce(const void *input, void *output, size_t count, NcclType type, NcclOp op,
                            NcclComm handle, CuStream stream)
{
    __typeof__(hvd_nccl.ncclAllReduce) real = REAL(ncclAllReduce);
    if (hvd_nccl_inside || hvd_rank_context.job.size)
        return real(input, output, count, type, op, handle, stream);
    if (hvd_nccl_mode == HVD_INTERCEPT_OFF) {
        hvd_session_passed(HVD_PASS_SETTING);
        return real(input, output, count, type, op, handle, stream);
    }
    HVD_INSIDE_NCCL;
    return take(
        (HvdNcclCall){{input, output, count}, type, op, handle, stream, .comm = hvd_comm_find(handle)});
}

HVD_EXPORT NcclResult ncclAllReduce(const void *input, void *output, size_t count, NcclType type, NcclOp op,
                                    NcclComm handle, CuStream stream)
{
    return allreduce(input, output, count, type, op, handle, stream);
}

HVD_EXPORT NcclResult ncclAllReduceConfig(const void *input, void *output, size_t count, NcclType type,
                                          NcclOp op, NcclComm handle, CuStream stream,
                                          const NcclCallConfig *config)
{
    if (!config)
        return allreduce(input, output, count, type, op, handle, stream);
    if (!hvd_nccl_inside) {
        hvd_session_passed(HVD_PASS_OPERATION);
        hvd_nccl_log_note(&(HvdNcclCall){{input, output, count}, type, op, .comm = hvd_comm_find(handle)});
    }
    HVD_INSIDE_NCCL;
    return REAL(ncclAllReduceConfig)(input, output, count, type, op, handle, stream, config);
}

HVD_EXPORT NcclResult ncclGroupStart(void)
{
    group.depth += !hvd_nccl_inside;
    HVD_INSIDE_NCCL;
    return REAL(ncclGroupStart)();
}

static bool closes(void)
{
    return !hvd_nccl_inside && group.depth && !--group.depth;
}

HVD_EXPORT NcclResult ncclGroupEnd(void)
{
    __typeof__(hvd_nccl.ncclGroupEnd) real = REAL(ncclGroupEnd);
    bool outermost = closes();
    HVD_INSIDE_NCCL;
    return outermost ? end_group() : real();
}

/* This ends the group without running its calls. */
HVD_EXPORT NcclResult ncclGroupSimulateEnd(NcclEstimate *estimate)
{
    bool outermost = closes();
    HVD_INSIDE_NCCL;
    for (size_t i = 0; outermost && i < group.call_count; i++)
        if (group.calls[i].fate == HVD_CALL_HELD)
            hvd_packing_pass(&group.calls[i], HVD_PASS_EMPTY);
    NcclResult result = REAL(ncclGroupSimulateEnd)(estimate);
    if (outermost) {
        forget_calls();
        add_new_comms(result == NCCL_OK);
    }
    return result;
}
