#pragma once

#include "shim/base/status.h"
#include "shim/kernel/types.h"

typedef struct HvdTensor HvdTensor;

/* One allreduce. `input` and `output` are the same for one in place, and otherwise do not overlap. */
struct HvdTensor {
    const void *input;
    void *output;
    size_t count;
    HvdType type;
    HvdOp op;
    /* For a posted tensor: called once, from any thread, and may free it. It must not call the engine. */
    void (*done)(HvdTensor *tensor, HvdStatus status);
    unsigned short track; /* in the timeline, or 0 */

    /* The rest is the engine's. */
    struct HvdGroup *group;
    HvdTensor *next_posted, *next_packed;
};

static inline size_t hvd_tensor_bytes(const HvdTensor *tensor)
{
    return tensor->count * hvd_type_size(tensor->type);
}
