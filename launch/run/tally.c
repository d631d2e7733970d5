#include "launch/run/tally.h"
#include "launch/run/steward.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

/* In `distribute`, rank 0 may be writing a checkpoint when another fails. It stops by itself when it next
 * needs that rank. */
#define GRACE_FOR_RANK_0 (30 * HVD_SECOND)
#define GRACE_FOR_OTHERS (HVD_SECOND / 2)

static void advance(HvdRankTally *tally, int rank, HvdStage stage)
{
    while (tally->stages[rank] < stage)
        tally->reached[++tally->stages[rank]]++;
}

static void note_end(HvdRankTally *tally, int rank, const char *text, bool was_told)
{
    char *host = NULL;
    int status = (int)strtol(text, &host, 10);
    advance(tally, rank, HVD_ENDED);
    if (status && !tally->status && (tally->is_interrupted ? rank == 0 : !was_told)) {
        tally->culprit = rank;
        tally->status = status;
        snprintf(tally->host, sizeof tally->host, "%s", host + (*host == ' '));
    }
    if (!status && !(rank == 0 && tally->stop_time))
        return;
    bool may_be_saving = tally->stages[0] < HVD_ENDED &&
                         (tally->is_interrupted || tally->job->config.job_mode == HVD_MODE_DISTRIBUTE);
    int64_t time = hvd_now() + (may_be_saving ? GRACE_FOR_RANK_0 : GRACE_FOR_OTHERS);
    if (!tally->stop_time || time < tally->stop_time)
        tally->stop_time = time;
}

void hvd_tally_note(void *context, int rank, HvdNoteKind kind, const char *text)
{
    HvdRankTally *tally = context;
    if (rank < 0 || rank >= tally->job->size)
        return;
    if ((kind == HVD_NOTE_ENDED || kind == HVD_NOTE_STOPPED) && tally->stages[rank] < HVD_ENDED)
        note_end(tally, rank, text, kind == HVD_NOTE_STOPPED);
    if (kind == HVD_NOTE_LINE && tally->status && rank == tally->culprit &&
        tally->line_count < HVD_LAST_LINES)
        snprintf(tally->lines[tally->line_count++], HVD_LAST_LINE_MAX, "%s", text);
    advance(tally, rank, kind == HVD_NOTE_DONE ? HVD_DONE : HVD_STARTED);
}

void hvd_tally_name_hosts(const HvdRankTally *tally, HvdStage stage, const char *complaint)
{
    const HvdHosts *hosts = &tally->job->hosts;
    char list[1024] = "";
    for (int i = 0, rank = 0; i < hosts->count; i++) {
        bool is_late = false;
        for (int end = rank + hosts->at[i].ranks; rank < end; rank++)
            is_late |= tally->stages[rank] < stage;
        size_t used = strlen(list);
        if (is_late)
            snprintf(list + used, sizeof list - used, "%s%s", used ? ", " : "", hosts->at[i].name);
    }
    if (*list)
        hvd_log(HVD_FATAL, "the ranks on %s %s", list, complaint);
}

int hvd_tally_conclude(const HvdRankTally *tally)
{
    int status = tally->status;
    if (!status || tally->is_interrupted || (WIFSIGNALED(status) && WTERMSIG(status) == SIGPIPE))
        return hvd_exit_code(status);
    char host[HVD_HOST_NAME_MAX + 8] = "", how[96], lines[HVD_LAST_LINES * (HVD_LAST_LINE_MAX + 8)] = "";
    if (!tally->job->is_local)
        snprintf(host, sizeof host, " (%s)", tally->host);
    if (WIFSIGNALED(status))
        snprintf(how, sizeof how, "was ended by a signal: %s", strsignal(WTERMSIG(status)));
    else
        snprintf(how, sizeof how, "failed with status %d", WEXITSTATUS(status));
    for (int i = 0; i < tally->line_count; i++)
        stpcpy(stpcpy(stpcpy(lines + strlen(lines), "    "), tally->lines[i]), "\n");
    hvd_log_block(HVD_FATAL, lines, "rank %d%s %s%s", tally->culprit, host, how,
                  *lines ? ". Its last lines:" : "");
    return hvd_exit_code(status);
}
