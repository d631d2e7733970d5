/* The session of the process that trains in `distribute`. */
#include "shim/base/env.h"
#include "shim/distribute/distribute.h"
#include "shim/distribute/rank_context.h"
#include "shim/lifecycle/session.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int hvd_session_claim(const char *framework)
{
    static char name[64];
    if (hvd_env("_HVDSHIM_CLAIMED"))
        return 0;
    hvd_env_set("_HVDSHIM_CLAIMED", "1");
    if (!hvd_session_peek()) {
        hvd_session_complain(hvd_rank_context.job.rank, true);
        return -1;
    }
    snprintf(name, sizeof name, "%s", framework);
    hvd_session_state.report.library = name;
    hvd_session_state.report.training = &hvd_training;
    hvd_session_begin(hvd_rank_context.job);
    hvd_distribute_start(&hvd_session_state.config, &hvd_session_state.engine,
                         &hvd_session_state.report.hosts);
    return 1;
}

/* Runs at exit, because only then is the program's status known, and its own output over. */
static void summarize(int status, void *context)
{
    (void)context;
    if (status || hvd_session.reporter != getpid())
        return;
    fflush(stdout);
    hvd_report_summarize(&hvd_session.report);
}

int hvd_session_resign(uint64_t weights_digest)
{
    if (hvd_distribute_leave(weights_digest) < 0)
        return -1;
    if (hvd_session.config.log_summary && hvd_distribute_went_well())
        on_exit(summarize, NULL);
    hvd_session_end();
    hvd_distribute_end();
    return 0;
}
