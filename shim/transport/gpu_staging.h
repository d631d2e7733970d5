/* Pinned host memory, through which the CPU's collectives reach what is on a GPU. Any thread may use these.
 */
#pragma once

#include "shim/base/cuda.h"

typedef struct HvdStage {
    char *memory;
    size_t bytes;
    CuContext context;
    CuStream stream; /* its own */
    struct HvdStage *next;
} HvdStage;

/* At least this many bytes, or NULL. Pinning is slow, so stages are used again. */
HvdStage *hvd_stage_take(int ordinal, size_t bytes);
void hvd_stage_return(HvdStage *stage);

/* In either direction, after what the stream has so far. Returns when it is done. */
bool hvd_stage_copy(const HvdStage *stage, void *to, const void *from, size_t bytes, CuStream stream);
