/* What identifies a rank in a `distribute` job. All its processes have it: wrappers, trainer and workers. */
#pragma once

#include "shim/job/identity.h"

#include <limits.h>

typedef struct {
    HvdIdentity job, host; /* a size of 0: this process is in no such job */
    uint64_t key;          /* the same on all ranks */
    uint64_t seed;         /* of this process: the same on all ranks, and after a restart */
    char journal[PATH_MAX];
} HvdRankContext;

extern HvdRankContext hvd_rank_context;

#define HVD_DISTRIBUTED_ALREADY(deed) \
    "the program " deed ", so it is distributed already; run it with mode = accelerate in [job]"

/* Call when the program starts MPI, Gloo or NCCL. In `distribute`, ends the process with that message. */
void hvd_forbid_in_distribute(const char *deed);

static inline bool hvd_ranks_on_one_host(void)
{
    return hvd_rank_context.host.size == hvd_rank_context.job.size;
}
