/* Blocking collectives on values other than gradients. Those for adapters begin with a consistency check. */
#include "shim/distribute/elastic/fault_tolerance.h"
#include "shim/distribute/internal.h"

#include <stdlib.h>

int hvd_distribute_allreduce(void *data, size_t count, HvdType type, HvdOp op)
{
    HvdTensor tensor = {.input = data, .output = data, .count = count, .type = type, .op = op};
    if (hvd_distribute_check(HVD_OK) < 0 || !count)
        return hvd_distribute_check(HVD_OK);
    if (hvd_fault_tolerance_is_on())
        return hvd_fault_tolerance_reduce(&(HvdArray){data, (int64_t)count, type}, 1, op);
    HvdCallScope scope =
        hvd_connection_enter((HvdCallEntry){.count = count, .type = type, .op = op}, HVD_PHASE_NEGOTIATE);
    tensor.track = scope.track;
    HvdStatus status = hvd_allreduce(hvd_connection->group, &tensor);
    hvd_call_log_leave(&scope);
    if (status == HVD_DECLINED)
        return hvd_distribute_fail("the ranks cannot set up their buffers; raise memory_limit, or set "
                                   "shared_memory = off, in [engine]");
    return hvd_distribute_check(status);
}

int hvd_sum_after_check(const HvdArray *array)
{
    return array->type & HVD_ON_GPU
               ? hvd_gpu_sum(array)
               : hvd_distribute_allreduce(array->data, (size_t)array->count, hvd_array_type(array), HVD_SUM);
}

int hvd_sync_sum(HvdSyncKind kind, const HvdArray *array)
{
    HvdSyncRecord mine = {.kind = kind, .count = (uint64_t)array->count, .type = (uint64_t)array->type};
    return hvd_sync_check(mine) < 0 ? -1 : hvd_sum_after_check(array);
}

int hvd_distribute_agree(uint64_t digest)
{
    return hvd_sync_check((HvdSyncRecord){.kind = HVD_SYNC_AGREE, .digest = digest}) < 0 ? -1
                                                                                         : hvd_sync_agrees();
}

int hvd_distribute_agree_if_all_ask(uint64_t digest)
{
    for (;;) {
        if (hvd_sync_gather((HvdSyncRecord){.kind = HVD_SYNC_TAKE_OVER, .digest = digest}) < 0)
            return -1;
        bool is_settled = true, agree = true;
        for (const HvdSyncRecord *call = hvd_sync->calls; call < hvd_sync->calls + hvd_connection->size;
             call++) {
            is_settled &= call->kind != HVD_SYNC_READING;
            agree &=
                call->kind == HVD_SYNC_NONE || (call->kind == HVD_SYNC_TAKE_OVER && call->digest == digest);
        }
        if (is_settled)
            return agree;
    }
}

int hvd_distribute_sum(const HvdArray *array)
{
    return hvd_sync_sum(HVD_SYNC_SUM, array);
}

int hvd_distribute_mean(const HvdArray *array, double weight)
{
    /* The weights are summed with the values, because a rank may be lost between two calls. */
    double *values = array->data, *sums = hvd_allocate((size_t)array->count + 1, sizeof *sums);
    if (!sums)
        return hvd_distribute_check(HVD_FAILED);
    for (int64_t i = 0; weight && i < array->count; i++)
        sums[i] = values[i] * weight;
    sums[array->count] = weight;
    if (hvd_distribute_sum(&(HvdArray){sums, array->count + 1, HVD_F64}) < 0)
        return -1; /* NOLINT(clang-analyzer-unix.Malloc): the transport may still write to it */
    for (int64_t i = 0; sums[array->count] && i < array->count; i++)
        values[i] = sums[i] / sums[array->count];
    free(sums);
    return 0;
}

int hvd_distribute_broadcast(void *data, int64_t bytes)
{
    if (hvd_connection->rank && bytes)
        memset(data, 0, (size_t)bytes);
    return hvd_distribute_sum(&(HvdArray){data, bytes, HVD_U8});
}

int64_t hvd_distribute_span(int64_t count, int64_t *before)
{
    if (hvd_sync_check((HvdSyncRecord){.kind = HVD_SYNC_SPAN, .digest = (uint64_t)count}) < 0)
        return -1;
    int64_t total = 0;
    HVD_EACH_CALL (call) {
        if (call == &hvd_sync->calls[hvd_connection->rank])
            *before = total;
        total += (int64_t)call->digest;
    }
    return total;
}
