/* Sums of GPU tensors. All ranks of the group make the same calls, from one thread. With NCCL, no call waits
 * for the device: streams are ordered by events. After HVD_FAILED the job cannot go on. */
#pragma once

#include "shim/bindings/cuda.h"
#include "shim/engine/engine.h"

typedef struct HvdDevice HvdDevice;

typedef struct {
    void *data;
    size_t count;
    HvdType type;
    CuStream stream; /* the stream that writes the tensor */
} HvdDeviceTensor;

/* Collective. Chooses between NCCL and host memory, and takes all the GPU memory that sums will need.
 * NULL on failure. */
HvdDevice *hvd_device_open(const HvdConfig *config, HvdGroup *group, int rank, int size, int ordinal);

/* Call before the group closes. With `orderly`, all ranks must call it, and the work in flight ends first. */
void hvd_device_close(HvdDevice *device, bool orderly);

bool hvd_device_has_nccl(const HvdDevice *device);

/* Never waits for a peer, and starts a sum whenever a bucket is full. Tensors must not overlap. They are
 * scaled by `before` and `after` around the sum, and these factors must stay the same until
 * hvd_device_finish. */
HvdStatus hvd_device_post(HvdDevice *device, HvdDeviceTensor tensor, double before, double after);

/* Makes later work on `stream` wait for the sums of all posted tensors. */
HvdStatus hvd_device_finish(HvdDevice *device, CuStream stream);

/* Sums one tensor, in the order of its stream. */
HvdStatus hvd_device_sum(HvdDevice *device, HvdDeviceTensor tensor);

/* `collectives` counts only NCCL calls. The group's engine counts sums through the host. */
HvdTotals hvd_device_totals(const HvdDevice *device);
