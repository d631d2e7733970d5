#include "launch/elastic/vigil.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"

#include <stdlib.h>

static void mark(const HvdVigil *vigil, int host, HvdHostMark how)
{
    if (vigil->attempt->marks[host] == HVD_HOST_WELL || how == HVD_HOST_PREEMPTED)
        vigil->attempt->marks[host] = how;
}

static bool spares(HvdVigil *vigil, int rank, int host, int status)
{
    HvdRankTally *tally = vigil->tally;
    if (!status || !rank || !vigil->is_resilient || tally->status || tally->stages[rank] >= HVD_ENDED ||
        vigil->spared >= vigil->attempt->spare_ranks)
        return false;
    char how[HVD_END_TEXT_MAX];
    hvd_log(HVD_WARNING, "rank %d (%s) %s", rank, tally->job->hosts.at[host].name,
            hvd_describe_end(status, how));
    vigil->spared++;
    mark(vigil, host, HVD_HOST_FAILED);
    hvd_tally_note(tally, rank, HVD_NOTE_ENDED, "0");
    return true;
}

bool hvd_vigil_note(HvdVigil *vigil, int rank, HvdNoteKind kind, const char *text)
{
    const HvdRankTally *tally = vigil->tally;
    HvdAttempt *attempt = vigil->attempt;
    if (rank < 0 || rank >= tally->job->size)
        return false;
    int host = hvd_hosts_of_rank(&tally->job->hosts, rank), number = (int)strtol(text, NULL, 10);
    vigil->heard[host] = hvd_now();
    vigil->is_resilient |= kind == HVD_NOTE_RESILIENT;
    attempt->has_paused |= kind == HVD_NOTE_PAUSED && !tally->status;
    attempt->is_hopeless |= kind == HVD_NOTE_REFUSED;
    if (kind == HVD_NOTE_WATCHED)
        attempt->is_watched = true;
    if (kind == HVD_NOTE_CONTINUED && !rank)
        attempt->losses = number;
    /* After a failure, such a signal is ours or mpirun's. */
    if (kind == HVD_NOTE_PREEMPTED && !tally->status && !tally->is_interrupted && !attempt->was_stopped)
        mark(vigil, host, HVD_HOST_PREEMPTED);
    attempt->was_cut_short |= kind == HVD_NOTE_CUT_SHORT && attempt->marks[host] == HVD_HOST_PREEMPTED;
    return kind != HVD_NOTE_ENDED || !spares(vigil, rank, host, number);
}

static void give_up_on(HvdVigil *vigil, int host, int first, int end)
{
    HvdRankTally *tally = vigil->tally;
    hvd_log(HVD_WARNING, "%s has been silent for host_timeout in [elastic]: it is down or cut off",
            tally->job->hosts.at[host].name);
    mark(vigil, host, HVD_HOST_LOST);
    vigil->has_lost_host = true;
    for (int rank = first; rank < end; rank++)
        hvd_tally_note(tally, rank, HVD_NOTE_DONE, "");
    tally->stop_time = hvd_now();
}

void hvd_vigil_look(HvdVigil *vigil)
{
    const HvdRankTally *tally = vigil->tally;
    const HvdJob *job = tally->job;
    int64_t now = hvd_now();
    /* While the output was held up, nobody could be heard. */
    bool was_deaf = now - vigil->last_look > HVD_SECOND || tally->reached[HVD_STARTED] < job->size;
    vigil->last_look = now;
    for (int host = 0, first = 0; !job->is_local && host < job->hosts.count;
         first += job->hosts.at[host++].ranks) {
        int end = first + job->hosts.at[host].ranks;
        bool is_expected = false;
        for (int rank = first; rank < end; rank++)
            is_expected |= tally->stages[rank] < HVD_DONE;
        if (was_deaf)
            vigil->heard[host] = now;
        else if (is_expected && now - vigil->heard[host] > job->config.elastic_host_timeout)
            give_up_on(vigil, host, first, end);
    }
}

void hvd_vigil_conclude(const HvdVigil *vigil)
{
    const HvdRankTally *tally = vigil->tally;
    if (tally->status && !tally->has_followed)
        mark(vigil, hvd_hosts_of_rank(&tally->job->hosts, tally->culprit), HVD_HOST_FAILED);
}
