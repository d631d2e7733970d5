/* How gradients in host memory travel. All ranks send the same ones, in the same order, and then wait. */
#pragma once

#include "shim/replica/replica.h"

typedef struct HvdParcel {
    HvdTensor tensor;
    uint64_t number; /* in the resident list */
    struct HvdParcel *next;
} HvdParcel;

int hvd_traffic_setup(void);

/* Has later gradients of this size allocated in shared memory, while `capture` is on. */
void hvd_traffic_expect(size_t bytes);
void hvd_traffic_capture(bool on);

/* Starts on a large one. The parcel must stay until the wait has ended. */
int hvd_traffic_send(HvdParcel *parcel, const HvdArray *gradient, HvdTrack track);

/* After backward: works on what was sent for as long as other ranks are still sending it. */
void hvd_traffic_use_slack(void);

/* Sums the gradients in `table` that are smaller than hvd_policy.large_bytes, one collective for each type.
 */
int hvd_traffic_sum_small(const HvdArray *table, size_t count);

int hvd_traffic_wait(void);
