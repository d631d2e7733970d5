/* Gives the program rank 0's values when it reads from its GPU. Work that every rank repeats there, such as
 * evaluation, may round differently on each, and the program may branch on the result. */
#include "intercept/libtorch/sharded/gpu_reads.h"

#include <execinfo.h>

enum { MOST_FRAMES = 64, PAGE_BYTES = 4096, DEVICE_AT = 3 };

HvdRead hvd_read_of(const char *name)
{
    if (!strcmp(name, "aten::_to_copy"))
        return HVD_READS_IF_TO_CPU;
    if (!strcmp(name, "aten::copy_"))
        return HVD_READS_IF_INTO_CPU;
    bool reads = !strcmp(name, "aten::_local_scalar_dense") || !strcmp(name, "aten::equal") ||
                 !strcmp(name, "aten::nonzero") || !strcmp(name, "aten::masked_select");
    return reads ? HVD_READS_ALWAYS : HVD_READS_NEVER;
}

static bool reaches_host(HvdRead read, const HvdValue *arguments)
{
    if (read == HVD_READS_IF_TO_CPU)
        return arguments[DEVICE_AT].tag != HVD_TAG_NONE && !(int8_t)arguments[DEVICE_AT].integer;
    return read == HVD_READS_ALWAYS || !hvd_tensor_is_on_gpu(arguments->tensor);
}

/* Only some ranks may make a read, so reads are matched by their size and their call stack. A return
 * address has the same place in its page wherever its library was loaded. */
static int64_t identify(Tensor tensor)
{
    void *frames[MOST_FRAMES];
    uint64_t digest = (uint64_t)hvd_tensor_count(tensor) * hvd_tensor_item_bytes(tensor);
    for (int count = backtrace(frames, MOST_FRAMES); count--;)
        digest = hvd_mix(digest, (uintptr_t)frames[count] % PAGE_BYTES);
    return (int64_t)(digest | 1);
}

void hvd_read_share(HvdRead read, const HvdVector *stack, int64_t site)
{
    for (HvdValue *value = stack->begin; value != stack->end; value++) {
        Tensor tensor = hvd_value_tensor(value);
        if (!tensor || !hvd_tensor_is_on_gpu(tensor) || !hvd_tensor_is_plain(tensor) ||
            !hvd_tensor_count(tensor) || !reaches_host(read, hvd_values(stack)))
            continue;
        UNSEEN;
        if (!hvd_ok(hvd_readings_differ(hvd_tensor_digest(0, tensor), identify(tensor), site)))
            continue;
        OWNED Tensor own = tensor;
        hvd_tensor_broadcast(value->tensor = hvd_tensor_copy(own));
    }
}
