/* Staging buffers in pinned host memory, through which the CPU's collectives reach GPU data. Thread-safe. */
#pragma once

#include "shim/bindings/cuda.h"

typedef struct HvdStage {
    char *memory;
    size_t bytes;
    CuContext context;
    CuStream stream; /* made when it is first needed */
    struct HvdStage *next;
} HvdStage;

/* Returns a buffer of at least `bytes`, or NULL. Pinning is slow, so returned buffers are reused. */
HvdStage *hvd_stage_take(int ordinal, size_t bytes);
void hvd_stage_return(HvdStage *stage);

/* Copies in either direction, after the work now queued on `stream`, and waits for the copy to end. */
bool hvd_stage_copy(const HvdStage *stage, void *to, const void *from, size_t bytes, CuStream stream);

/* For a caller that has no stream. The buffer's own stream waits for the default one, as Open MPI's does. */
bool hvd_stage_copy_on_own_stream(HvdStage *stage, void *to, const void *from, size_t bytes);
