#include "launch/run/tally.h"
#include "launch/run/steward.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* In `distribute`, rank 0 may be writing a checkpoint when another fails. On one host it stops by itself when
 * it next needs that rank. On several it would wait, so its steward judges whether it still writes. */
#define GRACE_FOR_RANK_0 (30 * HVD_SECOND)
#define GRACE_FOR_THE_CAUSE (5 * HVD_SECOND) /* Python takes long to exit */
#define GRACE_FOR_OTHERS (HVD_SECOND / 2)

static void advance(HvdRankTally *tally, int rank, HvdStage stage)
{
    while (tally->stages[rank] < stage)
        tally->reached[++tally->stages[rank]]++;
}

static bool is_to_blame(const HvdRankTally *tally, int rank, HvdNoteKind kind)
{
    if (tally->is_interrupted)
        return (rank == 0 || tally->had_lost_rank_0) && !tally->status;
    return kind != HVD_NOTE_STOPPED && (!tally->status || (tally->has_followed && kind == HVD_NOTE_ENDED));
}

static int64_t find_grace(const HvdRankTally *tally)
{
    const HvdJob *job = tally->job;
    bool notices = job->is_local && job->config.job_mode == HVD_MODE_DISTRIBUTE;
    if (tally->stages[0] < HVD_ENDED && (tally->is_interrupted || notices))
        return GRACE_FOR_RANK_0;
    return tally->has_followed ? GRACE_FOR_THE_CAUSE : GRACE_FOR_OTHERS;
}

static void note_end(HvdRankTally *tally, int rank, HvdNoteKind kind, const char *text)
{
    char *host = NULL;
    int status = (int)strtol(text, &host, 10);
    advance(tally, rank, HVD_ENDED);
    if (status && is_to_blame(tally, rank, kind)) {
        tally->culprit = rank;
        tally->status = status;
        tally->has_followed = kind == HVD_NOTE_FOLLOWED;
        tally->line_count = 0;
        snprintf(tally->host, sizeof tally->host, "%s", host + (*host == ' '));
    }
    bool has_saved = !status && tally->is_interrupted && rank == 0; /* others may wait for it for ever */
    int64_t time = hvd_now() + (!status && tally->is_interrupted ? GRACE_FOR_RANK_0 : find_grace(tally));
    if (tally->stop_time ? time < tally->stop_time : status || has_saved)
        tally->stop_time = time;
}

void hvd_tally_note(HvdRankTally *tally, int rank, HvdNoteKind kind, const char *text)
{
    if (rank < 0 || rank >= tally->job->size)
        return;
    if (kind == HVD_NOTE_ENDED || kind == HVD_NOTE_FOLLOWED || kind == HVD_NOTE_STOPPED)
        note_end(tally, rank, kind, text);
    if (kind == HVD_NOTE_LINE && tally->status && rank == tally->culprit &&
        tally->line_count < HVD_LAST_LINES)
        snprintf(tally->lines[tally->line_count++], HVD_LAST_LINE_MAX, "%s", text);
    advance(tally, rank, kind == HVD_NOTE_DONE ? HVD_DONE : HVD_STARTED);
}

void hvd_tally_interrupt(HvdRankTally *tally)
{
    if (tally->status || tally->is_interrupted)
        return;
    tally->is_interrupted = true;
    tally->had_lost_rank_0 = tally->stages[0] >= HVD_ENDED;
    if (tally->had_lost_rank_0 && !tally->stop_time)
        tally->stop_time = hvd_now() + GRACE_FOR_RANK_0;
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

bool hvd_has_lost_reader(void)
{
    struct pollfd output = {STDOUT_FILENO, 0, 0};
    return poll(&output, 1, 0) > 0 && output.revents & POLLERR;
}

const char *hvd_describe_end(int status, char text[HVD_END_TEXT_MAX])
{
    if (WIFSIGNALED(status))
        snprintf(text, HVD_END_TEXT_MAX, "was ended by a signal: %s", strsignal(WTERMSIG(status)));
    else
        snprintf(text, HVD_END_TEXT_MAX, "failed with status %d", WEXITSTATUS(status));
    return text;
}

int hvd_tally_conclude(const HvdRankTally *tally)
{
    int status = tally->status;
    if (tally->is_interrupted || hvd_has_lost_reader())
        return hvd_exit_code(status);
    char host[HVD_HOST_NAME_MAX + 8] = "", how[HVD_END_TEXT_MAX],
                                  lines[HVD_LAST_LINES * (HVD_LAST_LINE_MAX + 8)] = "";
    if (!tally->job->is_local)
        snprintf(host, sizeof host, " (%s)", tally->host);
    for (int i = 0; i < tally->line_count; i++)
        stpcpy(stpcpy(stpcpy(lines + strlen(lines), "    "), tally->lines[i]), "\n");
    hvd_log_block(HVD_FATAL, lines, "rank %d%s %s%s", tally->culprit, host, hvd_describe_end(status, how),
                  *lines ? ". Its last lines:" : "");
    return hvd_exit_code(status);
}
