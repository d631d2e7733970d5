/* The rank's GPU. The ranks connect theirs when they first sum something that is on one. */
#include "shim/kernel/gpu.h"
#include "shim/engine/device.h"
#include "shim/replica/internal.h"

static HvdDevice *device;
static int ordinal = -1;
static CuStream stream;
static double before_sum = 1, after_sum = 1;
static uint64_t posted, sent_before; /* in this pass, and until it began */

int hvd_replica_use_gpu(int64_t index, void *current)
{
    if (!hvd_gpu_has_kernels())
        return hvd_replica_refuse("the program trains on a GPU, and this libhvdshim.so has no CUDA kernels; "
                                  "build it where nvcc is installed");
    if (ordinal >= 0 && index != ordinal)
        return hvd_replica_refuse("the program trains on two GPUs at once, and a rank can have only one");
    CuContext context = hvd_cuda_context(ordinal = (int)index);
    if (!context)
        return hvd_replica_refuse(
            "the program trains on a GPU that the CUDA driver does not know; only NVIDIA's "
            "can be distributed, with a driver for CUDA 11.4 or later");
    HVD_IN_CONTEXT(context);
    unsigned status = CUDA_NOT_CAPTURING;
    if (!HVD_CUDA(is_capturing, stream = current, &status) || status != CUDA_NOT_CAPTURING)
        return hvd_replica_refuse(
            "the program captures its training step in a CUDA graph, whose replays could "
            "not be followed");
    return 0;
}

bool hvd_gpu_is_connected(void)
{
    return device;
}

static int connect(void)
{
    if (!device && !hvd_replica.failed && (ordinal >= 0 || hvd_replica_use_gpu(0, NULL) == 0) &&
        !(device = hvd_device_open(hvd_replica.config, hvd_replica.group, hvd_replica.rank, hvd_replica.size,
                                   ordinal)))
        return hvd_replica_refuse("cannot connect this rank's GPU to the others");
    return hvd_replica_check(HVD_OK);
}

static HvdDeviceTensor tensor_of(const HvdArray *array)
{
    return (HvdDeviceTensor){array->data, (size_t)array->count, hvd_array_type(array), stream};
}

static int count(HvdStatus status)
{
    hvd_training.unseen.collectives = hvd_device_totals(device).collectives;
    return hvd_replica_check(status);
}

uint64_t hvd_gpu_collectives(void)
{
    return device ? hvd_device_totals(device).collectives : 0;
}

int hvd_gpu_sum(const HvdArray *array)
{
    bool in_step = true;
    for (int rank = 0; rank < hvd_replica.size; rank++)
        in_step &= hvd_replica.calls[rank].gpu_collectives == hvd_replica.calls->gpu_collectives;
    if (!array->count || connect() < 0)
        return hvd_replica_check(HVD_OK);
    if (in_step && hvd_device_has_nccl(device)) {
        hvd_training.unseen.tensors++;
        hvd_training.unseen.bytes += hvd_array_bytes(array);
    }
    return count(hvd_device_sum(device, tensor_of(array), in_step));
}

void hvd_gradients_scale(double before, double after)
{
    before_sum = before;
    after_sum = after;
}

int hvd_gpu_send(const HvdArray *gradient)
{
    if (connect() < 0)
        return -1;
    posted++;
    bool by_nccl = hvd_device_has_nccl(device);
    *(by_nccl ? &hvd_training.by_nccl : &hvd_training.staged) += 1;
    hvd_training.unseen.tensors++;
    hvd_training.unseen.bytes += by_nccl ? hvd_array_bytes(gradient) : 0;
    hvd_device_set_factors(device, before_sum, after_sum);
    return count(hvd_device_post(device, tensor_of(gradient)));
}

void hvd_gpu_note_backward_end(void)
{
    uint64_t sent = posted ? hvd_device_totals(device).tensors - sent_before : 0;
    hvd_training.overlapped += sent < posted ? sent : posted; /* a very large one is sent in pieces */
}

int hvd_gpu_wait(void)
{
    if (!posted)
        return 0;
    HvdStatus status = hvd_device_finish(device, stream);
    posted = 0;
    sent_before = hvd_device_totals(device).tensors;
    return count(status);
}

void hvd_gpu_leave(bool orderly)
{
    if (device)
        hvd_device_close(device, orderly);
    device = NULL;
}

void *hvd_gpu_zeros(size_t bytes)
{
    CuAddress memory = 0;
    if (connect() < 0)
        return NULL;
    HVD_IN_CONTEXT(hvd_cuda_context(ordinal));
    return HVD_CUDA(allocate, &memory, bytes) && HVD_CUDA(fill, memory, 0, bytes, stream)
               ? hvd_cuda_pointer(memory)
               : NULL;
}

void hvd_gpu_free(void *memory)
{
    HVD_IN_CONTEXT(hvd_cuda_context(ordinal));
    if (HVD_CUDA(stream_finish, stream))
        hvd_cuda.free((CuAddress)memory);
}
