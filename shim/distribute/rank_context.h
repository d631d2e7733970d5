/* A rank's place in a `distribute` job. Every process under that rank has it: wrappers, the trainer, workers.
 */
#pragma once

#include "shim/base/identity.h"

#include <limits.h>

typedef struct {
    HvdIdentity job, host; /* a size of 0: this process is in no such job */
    uint64_t key;          /* the same on all ranks */
    uint64_t seed;         /* and this one also after a restart */
    char journal[PATH_MAX];
} HvdSeat;

extern HvdSeat hvd_seat;

#define HVD_DISTRIBUTED_ALREADY(deed) \
    "the program " deed ", so it is distributed already; run it with mode = accelerate in [job]"

static inline bool hvd_seat_on_one_host(void)
{
    return hvd_seat.host.size == hvd_seat.job.size;
}
