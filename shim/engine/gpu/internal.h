/* What the files of the device engine share. */
#pragma once

#include "shim/engine/device.h"
#include "shim/kernel/gpu.h"
#include "shim/transport/stage.h"

#include <pthread.h>
#include <semaphore.h>

/* Large enough for NCCL's full rate, and small enough that most of a model's gradients leave during backward.
 */
enum { HVD_BUCKET_BYTES = 32 << 20 };
enum { HVD_ERRAND_BYTES = 1 << 20 };

typedef struct {
    HvdPiece *items;
    size_t first, end, capacity;
    size_t bytes; /* as they will lie in the buffer */
} HvdPieces;

struct HvdDevice {
    const HvdConfig *config;
    HvdGroup *group;
    int ordinal;
    const HvdGpu *gpu;
    NcclComm comm; /* NULL where sums go through the host */

    /* All our work is on one stream, whose order lets each bucket reuse the buffer. */
    CuStream side;
    CuEvent link;
    CuAddress buffer;
    CuStream source; /* of the latest tensor */
    bool behind_source;

    HvdPieces queues[HVD_TYPE_COUNT];
    double before, after;
    HvdTotals totals;

    /* Without NCCL, one bucket is copied while the other is summed. */
    HvdStage *stages[2];
    CuEvent arrived[2];
    HvdStage *errand; /* for single sums */

    pthread_t watchdog;
    sem_t closing;
    CuEvent marker;
};

/* device_watch.c. Nobody waits for NCCL in our code, so a thread looks whether it still moves. */
bool hvd_device_watch_start(HvdDevice *device);
void hvd_device_watch_stop(HvdDevice *device);
