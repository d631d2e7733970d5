/* Sums the gradients in host memory. All ranks send the same gradients in the same order, and then wait. */
#pragma once

#include "shim/distribute/distribute.h"

typedef struct HvdPendingGradient {
    HvdTensor tensor;
    uint64_t number; /* in the list of the in-place allreduce */
    struct HvdPendingGradient *next;
} HvdPendingGradient;

int hvd_gradient_queue_setup(void);

/* While `capture` is on, PyTorch allocates blocks of the sizes that have been sent in shared memory. */
void hvd_gradient_queue_capture(bool on);

/* Starts the sum of a large gradient. `pending` is zeroed or holds this gradient's last sum, and must stay
 * valid until the wait has ended. */
int hvd_gradient_queue_send(HvdPendingGradient *pending, const HvdArray *gradient, HvdTrack track);

/* After backward: sums what was sent, while slower ranks are still in their backward pass. */
void hvd_gradient_queue_use_slack(void);

/* Sums the gradients in `table` that are smaller than hvd_policy.large_bytes, packed by type. */
int hvd_gradient_queue_sum_small(const HvdArray *table, size_t count);

int hvd_gradient_queue_wait(void);
