#include "shim/distribute/rank_context.h"
#include "shim/base/log.h"

#include <stdlib.h>
#include <unistd.h>

HvdRankContext hvd_rank_context;

void hvd_forbid_in_distribute(const char *deed)
{
    if (!hvd_rank_context.job.size)
        return;
    hvd_log(HVD_FATAL, HVD_DISTRIBUTED_ALREADY("%s"), deed);
    _exit(EXIT_FAILURE);
}
