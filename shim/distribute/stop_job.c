/* Whether the job has failed, and the messages that say why. */
#include "shim/distribute/elastic/interrupt.h"
#include "shim/distribute/internal.h"
#include "shim/job/launcher_env.h"

#include <stdarg.h>
#include <stdio.h>

static bool failed;
static bool abandoned; /* the adapter has refused the program, or cut a pass short */

bool hvd_distribute_is_well(void)
{
    return !failed && !abandoned;
}

int hvd_distribute_fail(const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (!hvd_interrupted())
        hvd_log(hvd_connection->rank ? HVD_DEBUG : HVD_FATAL, "%s", text);
    return hvd_distribute_check(HVD_FAILED);
}

/* Whether this rank has ended before rank 0. Rank 0 then fails the job, and this rank keeps its status. */
bool hvd_has_left_early(void)
{
    const HvdSyncRecord *calls = hvd_sync->calls;
    return hvd_connection->group && calls && calls[0].kind != HVD_SYNC_EXIT &&
           calls[hvd_connection->rank].kind == HVD_SYNC_EXIT;
}

int hvd_distribute_check(HvdStatus status)
{
    bool is_first_failure = status != HVD_OK && hvd_distribute_is_well();
    if (is_first_failure && hvd_interrupted())
        hvd_distribute_warn("a signal has stopped the ranks at different points, so they cannot train on; "
                            "rank 0's model is the one that counts");
    if (is_first_failure && !hvd_has_left_early())
        hvd_launcher_excuse();
    failed |= status != HVD_OK;
    return failed ? -1 : 0;
}

int hvd_distribute_refuse(const char *why)
{
    abandoned = true;
    if (!why)
        return 0;
    hvd_log(HVD_FATAL, "%s", why);
    return hvd_distribute_check(HVD_FAILED);
}

void hvd_distribute_warn(const char *text)
{
    hvd_log(hvd_connection->rank ? HVD_DEBUG : HVD_WARNING, "%s", text);
}

void hvd_distribute_note(const char *text)
{
    if (!hvd_connection->rank)
        hvd_log(HVD_DEBUG, "%s", text);
}
