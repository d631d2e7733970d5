/* Sums of tensors that are on a GPU. All ranks of the group make the same calls, from one thread. With NCCL
 * none of them waits for the device: streams are ordered by events. After HVD_FAILED the job cannot go on. */
#pragma once

#include "shim/base/cuda.h"
#include "shim/engine/engine.h"

typedef struct HvdDevice HvdDevice;

typedef struct {
    void *data;
    size_t count;
    HvdType type;
    CuStream stream; /* the one that writes it */
} HvdDeviceTensor;

/* Collective. Chooses between NCCL and host memory, and makes the communicator. NULL on failure. */
HvdDevice *hvd_device_open(const HvdConfig *config, HvdGroup *group, int rank, int size, int ordinal);

/* Must come before the group closes. If `orderly`, all ranks do it, and the work in flight ends first. */
void hvd_device_close(HvdDevice *device, bool orderly);

bool hvd_device_has_nccl(const HvdDevice *device);

/* For the tensors that are posted from now on: before the sum, and after it. */
void hvd_device_set_factors(HvdDevice *device, double before, double after);

/* Never waits for a peer, and starts a sum whenever a bucket is full. Tensors must not overlap. */
HvdStatus hvd_device_post(HvdDevice *device, HvdDeviceTensor tensor);

/* What `stream` is given from now on sees the sums of all that was posted. */
HvdStatus hvd_device_finish(HvdDevice *device, CuStream stream);

/* One sum, in the order of the tensor's stream. NCCL matches calls by their order, so it can serve only while
 * all ranks have started equally many. Otherwise, `in_step` is false and the sum goes through the host. */
HvdStatus hvd_device_sum(HvdDevice *device, HvdDeviceTensor tensor, bool in_step);

/* `collectives` are NCCL's. The group counts the others. */
HvdTotals hvd_device_totals(const HvdDevice *device);
