/* Hands the model to the recorder of `hvdshim verify`. libtorch keeps names in the program's own templates,
 * so a tensor goes by its place among those that the program has made, and by its shape. */
#include "intercept/libtorch/internal.h"
#include "shim/distribute/verify/recorder.h"

#include <inttypes.h>
#include <stdio.h>

static void flush_output(void)
{
    /* std::cout has a buffer of its own after sync_with_stdio(false). */
    void *(*flush)(void *) = hvd_symbol_find("_ZNSo5flushEv");
    void *cout = hvd_symbol_find("_ZSt4cout");
    if (flush && cout)
        flush(cout);
    fflush(stdout);
}

static void describe(char name[HVD_RECORD_NAME_BYTES], const char *kind, int number, Tensor tensor)
{
    enum { MOST_SIZES = 6 };
    Ints sizes = hvd_torch.sizes(tensor);
    int used = snprintf(name, HVD_RECORD_NAME_BYTES, "%s %d [", kind, number);
    for (size_t i = 0; i < sizes.count && i < MOST_SIZES; i++)
        used += snprintf(name + used, (size_t)(HVD_RECORD_NAME_BYTES - used), "%s%" PRId64, i ? ", " : "",
                         sizes.items[i]);
    stpcpy(name + used, "]");
}

static void add(const char *name, HvdRecordKind kind, Tensor tensor)
{
    if (!tensor || !hvd_tensor_is_plain(tensor) || !hvd_tensor_count(tensor))
        return;
    OWNED Tensor contiguous = hvd_tensor_converted(tensor, hvd_tensor_type(tensor));
    HvdArray array = hvd_tensor_array(contiguous);
    hvd_recorder_add(name, kind, &array);
}

static Tensor gradient_of(Tensor tensor, const HvdVector *inputs, const HvdVector *found)
{
    if (!inputs)
        return hvd_torch.requires_grad(tensor) ? *hvd_torch.gradient(tensor) : NULL;
    for (size_t i = 0; i < hvd_tensors_count(inputs); i++)
        if (hvd_tensors(inputs)[i] == tensor)
            return hvd_tensors(found)[i];
    return NULL;
}

void hvd_torch_record(const HvdVector *inputs, const HvdVector *found)
{
    static int is_on = -1;
    if (is_on < 0)
        is_on = hvd_recorder_is_on();
    if (!is_on)
        return;
    UNSEEN;
    flush_output();
    hvd_recorder_begin();
    int parameters = 0, buffers = 0;
    EACH_KNOWN (known) {
        char name[HVD_RECORD_NAME_BYTES];
        if (known->role == HVD_BUFFER) {
            describe(name, "buffer", buffers++, known->tensor);
            add(name, HVD_RECORD_BUFFER, known->tensor);
        } else if (known->role == HVD_PARAMETER) {
            describe(name, "parameter", parameters++, known->tensor);
            add(name, HVD_RECORD_WEIGHT, known->tensor);
            add(name, HVD_RECORD_GRADIENT, gradient_of(known->tensor, inputs, found));
        }
    }
    hvd_ok(hvd_recorder_end());
}
