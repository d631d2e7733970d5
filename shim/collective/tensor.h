/* The description of one allreduce, as callers give it to the engine. */
#pragma once

#include "shim/base/status.h"
#include "shim/kernel/types.h"

typedef struct HvdTensor HvdTensor;

/* `input` and `output` are equal for an in-place allreduce, and otherwise do not overlap. */
struct HvdTensor {
    const void *input;
    void *output;
    size_t count;
    HvdType type;
    HvdOp op;
    /* For a posted tensor: called once, from any thread. May free the tensor; must not call the engine. */
    void (*done)(HvdTensor *tensor, HvdStatus status);
    unsigned short track; /* in the timeline, or 0 */
    HvdRounding rounding; /* ranks with different modes still get the same result */

    /* Private to the engine. */
    struct HvdGroup *group;
    HvdTensor *next_posted, *next_packed;
};

static inline size_t hvd_tensor_bytes(const HvdTensor *tensor)
{
    return tensor->count * hvd_type_size(tensor->type);
}
