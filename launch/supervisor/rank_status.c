#include "launch/supervisor/rank_status.h"
#include "launch/base/child_process.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* In `distribute`, rank 0 may be writing a checkpoint when another rank fails. On one host it stops by itself
 * when it next needs that rank. Across hosts it would hang, so its agent checks whether it still writes. */
#define GRACE_FOR_RANK_0 (30 * HVD_SECOND)
#define GRACE_FOR_THE_CAUSE (5 * HVD_SECOND) /* Python takes long to exit */
#define GRACE_FOR_OTHERS (HVD_SECOND / 2)

static void advance(HvdJobStatus *it, int rank, HvdStage stage)
{
    while (it->stages[rank] < stage)
        it->behind[++it->stages[rank]]--;
}

static bool is_to_blame(const HvdJobStatus *it, int rank, HvdControlMessageKind kind)
{
    if (it->is_interrupted)
        return (rank == 0 || it->had_lost_rank_0) && !it->status;
    return kind != HVD_MESSAGE_STOPPED && (!it->status || (it->has_followed && kind == HVD_MESSAGE_ENDED));
}

static int64_t find_grace(const HvdJobStatus *it)
{
    const HvdJob *job = it->job;
    bool notices = job->is_local && job->config.job_mode == HVD_MODE_DISTRIBUTE;
    if (it->stages[0] < HVD_ENDED && (it->is_interrupted || notices))
        return GRACE_FOR_RANK_0;
    return it->has_followed ? GRACE_FOR_THE_CAUSE : GRACE_FOR_OTHERS;
}

static void record_end(HvdJobStatus *it, int rank, HvdControlMessageKind kind, const char *text)
{
    char *host = NULL;
    int status = (int)strtol(text, &host, 10);
    advance(it, rank, HVD_ENDED);
    if (status && is_to_blame(it, rank, kind)) {
        it->culprit = rank;
        it->status = status;
        it->has_followed = kind == HVD_MESSAGE_FOLLOWED;
        it->line_count = 0;
        snprintf(it->host, sizeof it->host, "%s", host + (*host == ' '));
    }
    bool has_saved = !status && it->is_interrupted && rank == 0; /* others may hang without it */
    int64_t time = hvd_now() + (!status && it->is_interrupted ? GRACE_FOR_RANK_0 : find_grace(it));
    if (it->stop_time ? time < it->stop_time : status || has_saved)
        it->stop_time = time;
}

void hvd_job_status_on_message(HvdJobStatus *it, int rank, HvdControlMessageKind kind, const char *text)
{
    if (rank < 0 || rank >= it->job->size)
        return;
    if (kind == HVD_MESSAGE_ENDED || kind == HVD_MESSAGE_FOLLOWED || kind == HVD_MESSAGE_STOPPED)
        record_end(it, rank, kind, text);
    if (kind == HVD_MESSAGE_LINE && it->status && rank == it->culprit && it->line_count < HVD_LAST_LINES)
        snprintf(it->lines[it->line_count++], HVD_LAST_LINE_MAX, "%s", text);
    advance(it, rank, kind == HVD_MESSAGE_DONE ? HVD_DONE : HVD_STARTED);
}

void hvd_job_status_interrupt(HvdJobStatus *it)
{
    if (it->status || it->is_interrupted)
        return;
    it->is_interrupted = true;
    it->had_lost_rank_0 = it->stages[0] >= HVD_ENDED;
    if (it->had_lost_rank_0 && !it->stop_time)
        it->stop_time = hvd_now() + GRACE_FOR_RANK_0;
}

void hvd_job_status_name_hosts(const HvdJobStatus *it, HvdStage stage, const char *complaint)
{
    const HvdHosts *hosts = &it->job->hosts;
    char list[1024] = "";
    for (int i = 0, rank = 0; i < hosts->count; i++) {
        bool is_late = false;
        for (int end = rank + hosts->at[i].ranks; rank < end; rank++)
            is_late |= it->stages[rank] < stage;
        size_t used = strlen(list);
        if (is_late)
            snprintf(list + used, sizeof list - used, "%s%s", used ? ", " : "", hosts->at[i].name);
    }
    if (*list)
        hvd_log(HVD_FATAL, "the ranks on %s %s", list, complaint);
}

bool hvd_has_lost_reader(void)
{
    struct pollfd output = {STDOUT_FILENO, 0, 0};
    return poll(&output, 1, 0) > 0 && output.revents & POLLERR;
}

int hvd_job_status_conclude(const HvdJobStatus *it)
{
    int status = it->status;
    if (it->is_interrupted || hvd_has_lost_reader())
        return hvd_exit_code(status);
    char host[HVD_HOST_NAME_MAX + 8] = "", how[HVD_END_TEXT_MAX];
    char lines[HVD_LAST_LINES * (HVD_LAST_LINE_MAX + 8)] = "";
    if (!it->job->is_local)
        snprintf(host, sizeof host, " (%s)", it->host);
    for (int i = 0; i < it->line_count; i++)
        stpcpy(stpcpy(stpcpy(lines + strlen(lines), "    "), it->lines[i]), "\n");
    hvd_log_block(HVD_FATAL, lines, "rank %d%s %s%s", it->culprit, host, hvd_describe_end(status, how),
                  *lines ? ". Its last lines:" : "");
    return hvd_exit_code(status);
}
