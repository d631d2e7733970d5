/* Packs calls into a communicator's buffer. NCCL queues a group's kernels when the group ends, and the
 * program may write its inputs until then. So:
 *
 *   ncclAllReduce ...  ncclGroupEnd
 *                      `-> wait for the buffer and the other streams, pack, real end, unpack, let them go on
 */
#include "intercept/nccl/internal.h"
#include "shim/base/clock.h"
#include "shim/kernel/kernel.h"

#include <stdlib.h>

/* Above MOST_PACKED_BYTES, the two extra copies cost more than a separate NCCL call. Below
 * LEAST_COMPRESSED_BYTES, 16 bits save no time, and the values are often counts or metrics. */
enum { MOST_PACKED_BYTES = 512 * 1024, LEAST_COMPRESSED_BYTES = 4096 };

static const HvdType types[] = {
    [NCCL_I8] = HVD_I8,   [NCCL_U8] = HVD_U8,    [NCCL_I32] = HVD_I32, [NCCL_U32] = HVD_U32,
    [NCCL_I64] = HVD_I64, [NCCL_U64] = HVD_U64,  [NCCL_F16] = HVD_F16, [NCCL_F32] = HVD_F32,
    [NCCL_F64] = HVD_F64, [NCCL_BF16] = HVD_BF16};

typedef struct {
    HvdNcclCall *first;
    HvdPacking packing;
} Batch;

/* All that one communicator has in its buffer. */
typedef struct {
    HvdCommFacts *facts;
    CuStream stream;
    Batch *batches;
    size_t count;
} Load;

NcclResult hvd_packing_pass(HvdNcclCall *call, HvdPassReason reason)
{
    hvd_session_passed(reason);
    call->fate = HVD_CALL_PASSED;
    return hvd_nccl.ncclAllReduce(call->piece.input, call->piece.output, call->piece.count, call->type,
                                  call->op, call->handle, call->stream);
}

int hvd_packing_type(NcclType type)
{
    return type < sizeof types / sizeof *types ? (int)types[type] : HVD_OTHER_TYPE;
}

bool hvd_packing_compresses(const HvdNcclCall *call)
{
    return call->comm->facts.compression != HVD_COMPRESSION_NONE && call->type == NCCL_F32 &&
           (call->op == NCCL_SUM || call->op == NCCL_AVERAGE) &&
           call->piece.count >= LEAST_COMPRESSED_BYTES / sizeof(float);
}

static NcclResult issue(const HvdNcclCall *call, char *memory, size_t bytes, CuStream stream)
{
    return hvd_nccl.ncclAllReduce(memory, memory, hvd_type_count(call->packed_type, bytes),
                                  hvd_nccl_type(call->packed_type), call->op, call->handle, stream);
}

/* HVD_PASS_COUNT if the call may be packed. */
static HvdPassReason reason_to_pass(const HvdNcclCall *call)
{
    const HvdPiece *piece = &call->piece;
    return !call->comm->facts.capacity                        ? call->comm->facts.idle_reason
           : hvd_packing_type(call->type) == HVD_OTHER_TYPE   ? HVD_PASS_TYPE
           : call->op > NCCL_AVERAGE                          ? HVD_PASS_OPERATION
           : !piece->count || !piece->input || !piece->output ? HVD_PASS_EMPTY
                                                              : HVD_PASS_COUNT;
}

NcclResult hvd_packing_admit(HvdNcclCall *call)
{
    HvdCommFacts *facts = &call->comm->facts;
    HvdPassReason why = reason_to_pass(call);
    /* Older NCCLs start a group's communicators in the order of their first calls, and peers may count on
     * that. So the first is never held back. */
    bool is_first = !facts->has_joined;
    facts->has_joined |= call->piece.count != 0;
    if (why != HVD_PASS_COUNT)
        return hvd_packing_pass(call, why);
    HvdType type = types[call->type];
    bool compresses = hvd_packing_compresses(call);
    if (!compresses && (is_first || call->piece.count > hvd_type_count(type, MOST_PACKED_BYTES)))
        return hvd_packing_pass(call, HVD_PASS_ALONE);
    call->packed_type = compresses ? hvd_compressed_type(type, facts->compression) : type;
    size_t room = hvd_gpu_room(call->piece.count, call->packed_type);
    if (call->piece.count > facts->capacity || room > facts->capacity - facts->reserved)
        return hvd_packing_pass(call, HVD_PASS_MEMORY);
    facts->reserved += room;
    call->fate = is_first ? HVD_CALL_ISSUED : HVD_CALL_HELD;
    return is_first ? issue(call, hvd_cuda_pointer(facts->buffer), room, call->stream) : NCCL_OK;
}

static bool belongs(const HvdNcclCall *call, const HvdNcclCall *first)
{
    return call->fate == HVD_CALL_HELD && first->fate == HVD_CALL_HELD && call->comm == first->comm &&
           call->type == first->type && call->packed_type == first->packed_type && call->op == first->op;
}

/* Makes a batch of `first` and the later calls that can be packed with it. Their pieces go to `pieces`. */
static Batch gather(HvdNcclCall *first, HvdNcclCall *end, HvdPiece *pieces)
{
    Batch batch = {first, {pieces, 1, types[first->type], first->packed_type, NULL}};
    pieces[0] = first->piece;
    for (HvdNcclCall *call = first + 1; call < end; call++) {
        if (belongs(call, first)) {
            pieces[batch.packing.length++] = call->piece;
            call->fate = HVD_CALL_GATHERED;
        }
    }
    return batch;
}

static bool is_loaded(const HvdNcclCall *call, const HvdCommFacts *facts)
{
    return call->fate != HVD_CALL_PASSED && &call->comm->facts == facts;
}

/* The buffer's last user may have been on another stream, and so may the writers of the inputs. */
static bool await_turn(const Load *load, const HvdNcclCall *calls, const HvdNcclCall *end)
{
    bool ordered = HVD_CUDA(stream_wait, load->stream, load->facts->last_use, 0);
    CuStream latest = load->stream;
    for (const HvdNcclCall *call = calls; ordered && call < end; call++)
        if (is_loaded(call, load->facts) && call->stream != latest)
            ordered = hvd_cuda_order(latest = call->stream, load->stream, load->facts->link);
    return ordered;
}

static bool release(const Load *load, const HvdNcclCall *calls, const HvdNcclCall *end)
{
    bool ordered = HVD_CUDA(event_record, load->facts->last_use, load->stream);
    CuStream latest = load->stream;
    for (const HvdNcclCall *call = calls; ordered && call < end; call++)
        if (is_loaded(call, load->facts) && call->stream != latest)
            ordered = HVD_CUDA(stream_wait, latest = call->stream, load->facts->last_use, 0);
    return ordered;
}

/* The results of NCCL's calls are ignored here, because ncclGroupEnd reports their errors. */
static void pack(const Load *load, const HvdNcclCall *calls, const HvdNcclCall *end)
{
    HVD_IN_CONTEXT(load->facts->context);
    char *place = hvd_cuda_pointer(load->facts->buffer);
    bool packed = await_turn(load, calls, end);
    for (Batch *batch = load->batches; packed && batch < load->batches + load->count; batch++) {
        HvdPacking *packing = &batch->packing;
        size_t room = 0, count = 0;
        for (size_t i = 0; i < packing->length; i++) {
            room += hvd_gpu_room(packing->pieces[i].count, packing->packed_type);
            count += packing->pieces[i].count;
        }
        packing->buffer = place;
        packed = hvd_gpu_pack(load->facts->gpu, packing, 1, load->stream);
        if (batch->first->fate != HVD_CALL_ISSUED)
            issue(batch->first, place, room, load->stream);
        hvd_session_routed(packing->length, count * hvd_type_size(packing->type));
        place += room;
    }
    if (!packed)
        hvd_nccl_stop("cannot pack an allreduce, and the other ranks must not get what is in the buffer");
}

static bool unpack(const Load *load, const HvdNcclCall *calls, const HvdNcclCall *end)
{
    HVD_IN_CONTEXT(load->facts->context);
    bool unpacked = true;
    for (const Batch *batch = load->batches; batch < load->batches + load->count; batch++)
        unpacked = unpacked && hvd_gpu_unpack(load->facts->gpu, &batch->packing, 1, load->stream);
    return release(load, calls, end) && unpacked;
}

/* Makes batches of the communicator's calls from `first` on. Returns how many pieces they have. */
static size_t plan(Load *load, HvdNcclCall *first, HvdNcclCall *end, HvdPiece *pieces)
{
    size_t used = 0;
    for (HvdNcclCall *call = first; call < end; call++) {
        if (call->comm != first->comm || (call->fate != HVD_CALL_HELD && call->fate != HVD_CALL_ISSUED))
            continue;
        Batch batch = gather(call, end, pieces + used);
        if (batch.packing.length == 1 && batch.packing.packed_type == batch.packing.type) {
            hvd_packing_pass(call, HVD_PASS_ALONE);
            continue;
        }
        if (!load->count)
            load->stream = call->stream;
        load->batches[load->count++] = batch;
        used += batch.packing.length;
    }
    return used;
}

/* A group that also has a non-blocking communicator may queue its kernels after it has returned. */
static NcclResult await_launch(NcclResult result, NcclComm handle)
{
    while (result == NCCL_IN_PROGRESS && hvd_nccl.ncclCommGetAsyncError(handle, &result) == NCCL_OK)
        nanosleep(&(struct timespec){0, 10 * HVD_MICROSECOND}, NULL);
    return result;
}

static bool has_load(const Load *loads, size_t count, const HvdNcclCall *call)
{
    for (size_t i = 0; i < count; i++)
        if (loads[i].facts == &call->comm->facts)
            return true;
    return false;
}

NcclResult hvd_packing_end(HvdNcclCall *calls, size_t count)
{
    if (!count || hvd_nccl_mode != HVD_INTERCEPT_ROUTE)
        return hvd_nccl.ncclGroupEnd();
    HvdNcclCall *end = calls + count;
    Load *loads = hvd_nccl_grow(NULL, count, sizeof *loads);
    Batch *batches = hvd_nccl_grow(NULL, count, sizeof *batches);
    HvdPiece *pieces = hvd_nccl_grow(NULL, count, sizeof *pieces);
    size_t load_count = 0, batch_count = 0, piece_count = 0;
    for (HvdNcclCall *call = calls; call < end; call++) {
        if (call->fate == HVD_CALL_PASSED || has_load(loads, load_count, call))
            continue;
        Load *load = &loads[load_count];
        *load = (Load){&call->comm->facts, NULL, batches + batch_count, 0};
        piece_count += plan(load, call, end, pieces + piece_count);
        batch_count += load->count;
        load_count += load->count != 0;
    }
    for (size_t i = 0; i < load_count; i++)
        pack(&loads[i], calls, end);
    NcclResult result = hvd_nccl.ncclGroupEnd();
    for (size_t i = 0; i < load_count; i++) {
        NcclResult launched = await_launch(result, loads[i].batches->first->handle);
        if (launched == NCCL_OK && !unpack(&loads[i], calls, end))
            result = NCCL_CUDA_ERROR;
    }
    free(pieces);
    free(batches);
    free(loads);
    return result;
}
