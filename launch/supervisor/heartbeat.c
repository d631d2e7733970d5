#include "launch/supervisor/heartbeat.h"
#include "launch/base/child_process.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"

#include <stdlib.h>

static void mark(const HvdHeartbeatMonitor *monitor, int host, HvdHostMark how)
{
    if (monitor->attempt->marks[host] == HVD_HOST_WELL || how == HVD_HOST_PREEMPTED)
        monitor->attempt->marks[host] = how;
}

static bool spares(HvdHeartbeatMonitor *monitor, int rank, int host, int status)
{
    HvdJobStatus *job_status = monitor->job_status;
    if (!status || !rank || !monitor->is_resilient || job_status->status ||
        job_status->stages[rank] >= HVD_ENDED || monitor->spared >= monitor->attempt->spare_ranks)
        return false;
    char how[HVD_END_TEXT_MAX];
    hvd_log(HVD_WARNING, "rank %d (%s) %s", rank, job_status->job->hosts.at[host].name,
            hvd_describe_end(status, how));
    monitor->spared++;
    mark(monitor, host, HVD_HOST_FAILED);
    hvd_job_status_on_message(job_status, rank, HVD_MESSAGE_ENDED, "0");
    return true;
}

bool hvd_heartbeat_on_message(HvdHeartbeatMonitor *monitor, int rank, HvdControlMessageKind kind,
                              const char *text)
{
    const HvdJobStatus *job_status = monitor->job_status;
    HvdAttempt *attempt = monitor->attempt;
    if (rank < 0 || rank >= job_status->job->size)
        return false;
    int host = hvd_hosts_of_rank(&job_status->job->hosts, rank), number = (int)strtol(text, NULL, 10);
    monitor->heard[host] = hvd_now();
    monitor->is_resilient |= kind == HVD_MESSAGE_RESILIENT;
    attempt->has_paused |= kind == HVD_MESSAGE_PAUSED && !job_status->status;
    attempt->is_hopeless |= kind == HVD_MESSAGE_REFUSED;
    if (kind == HVD_MESSAGE_WATCHED)
        attempt->is_watched = true;
    if (kind == HVD_MESSAGE_CONTINUED && !rank)
        attempt->losses = number;
    /* After a failure or an interruption, SIGTERM comes from us or from mpirun, and is no preemption. */
    if (kind == HVD_MESSAGE_PREEMPTED && !job_status->status && !job_status->is_interrupted &&
        !attempt->was_stopped)
        mark(monitor, host, HVD_HOST_PREEMPTED);
    attempt->was_cut_short |= kind == HVD_MESSAGE_CUT_SHORT && attempt->marks[host] == HVD_HOST_PREEMPTED;
    return kind != HVD_MESSAGE_ENDED || !spares(monitor, rank, host, number);
}

static void give_up_on(HvdHeartbeatMonitor *monitor, int host, int first, int end)
{
    HvdJobStatus *job_status = monitor->job_status;
    hvd_log(HVD_WARNING, "%s has been silent for host_timeout in [elastic]: it is down or cut off",
            job_status->job->hosts.at[host].name);
    mark(monitor, host, HVD_HOST_LOST);
    monitor->has_lost_host = true;
    for (int rank = first; rank < end; rank++)
        hvd_job_status_on_message(job_status, rank, HVD_MESSAGE_DONE, "");
    job_status->stop_time = hvd_now();
}

void hvd_heartbeat_look(HvdHeartbeatMonitor *monitor)
{
    const HvdJobStatus *job_status = monitor->job_status;
    const HvdJob *job = job_status->job;
    int64_t now = hvd_now();
    /* Silence means nothing before all ranks have started, or while a slow reader blocked the supervisor. */
    bool was_deaf = now - monitor->last_look > HVD_SECOND || job_status->behind[HVD_STARTED];
    monitor->last_look = now;
    for (int host = 0, first = 0; !job->is_local && host < job->hosts.count;
         first += job->hosts.at[host++].ranks) {
        int end = first + job->hosts.at[host].ranks;
        bool is_expected = false;
        for (int rank = first; rank < end; rank++)
            is_expected |= job_status->stages[rank] < HVD_DONE;
        if (was_deaf)
            monitor->heard[host] = now;
        else if (is_expected && now - monitor->heard[host] > job->config.elastic_host_timeout)
            give_up_on(monitor, host, first, end);
    }
}

void hvd_heartbeat_conclude(const HvdHeartbeatMonitor *monitor)
{
    const HvdJobStatus *job_status = monitor->job_status;
    if (job_status->status && !job_status->has_followed)
        mark(monitor, hvd_hosts_of_rank(&job_status->job->hosts, job_status->culprit), HVD_HOST_FAILED);
}
