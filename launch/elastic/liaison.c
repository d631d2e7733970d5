#include "launch/elastic/liaison.h"
#include "launch/commands.h"
#include "launch/run/steward.h"
#include "shim/base/process.h"
#include "shim/base/tree.h"
#include "shim/base/variable.h"

#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

void hvd_liaison_instruct(const HvdConfig *config)
{
    hvd_variable_set(HVD_PATIENCE_VARIABLE, "%" PRId64 " %" PRId64,
                     config->launch_start_timeout + config->elastic_host_timeout,
                     config->elastic_host_timeout);
}

bool hvd_liaison_open(HvdLiaison *liaison, int notes, int rank, pid_t stand_in)
{
    const char *times = hvd_variable(HVD_PATIENCE_VARIABLE);
    if (!times)
        return true;
    char *rest = NULL;
    int64_t first = strtoll(times, &rest, 10);
    pid_t parent = hvd_process_look(stand_in).parent;
    bool is_remote =
        hvd_variable(HVD_SUPERVISED_VARIABLE) && hvd_matches(hvd_process_look(parent).name, "orted prted");
    *liaison = (HvdLiaison){hvd_slate_create(),
                            notes,
                            rank,
                            .daemon = is_remote ? parent : 0,
                            .patience = strtoll(rest, NULL, 10),
                            .beat_deadline = hvd_now() + first};
    return liaison->slate;
}

void hvd_liaison_take_signal(HvdLiaison *liaison, int number)
{
    if (!liaison->slate)
        return;
    if (number == HVD_SIGNAL_BEAT)
        liaison->beat_deadline = hvd_now() + liaison->patience;
    if (number == HVD_SIGNAL_PAUSE)
        liaison->slate->wants_pause = true;
}

static void tell_once(HvdLiaison *liaison, HvdNoteKind kind, bool is_so)
{
    unsigned bit = 1U << (kind - 'a');
    if (is_so && !(liaison->told & bit))
        hvd_note_send(liaison->notes, liaison->rank, kind, "", 0);
    liaison->told |= is_so ? bit : 0;
}

void hvd_liaison_report(HvdLiaison *liaison, bool is_warned)
{
    const HvdSlate *slate = liaison->slate;
    /* Nobody may be reading, and the rank must still be looked after. What is due is said later. */
    if (!slate || poll(&(struct pollfd){liaison->notes, POLLOUT, 0}, 1, 0) <= 0)
        return;
    tell_once(liaison, HVD_NOTE_WATCHED, slate->trainer);
    tell_once(liaison, HVD_NOTE_RESILIENT, slate->is_resilient);
    tell_once(liaison, HVD_NOTE_PREEMPTED, is_warned || slate->is_preempted);
    tell_once(liaison, HVD_NOTE_PAUSED, slate->has_paused);
    char text[16];
    if (liaison->losses != slate->losses)
        hvd_note_send(liaison->notes, liaison->rank, HVD_NOTE_CONTINUED, text,
                      (size_t)snprintf(text, sizeof text, "%d", liaison->losses = slate->losses));
    if (hvd_now() >= liaison->next_beat) {
        hvd_note_send(liaison->notes, liaison->rank, HVD_NOTE_ALIVE, "", 0);
        liaison->next_beat = hvd_now() + HVD_BEAT_INTERVAL / 2;
    }
}

bool hvd_liaison_is_deserted(const HvdLiaison *liaison)
{
    return liaison->daemon && hvd_now() > liaison->beat_deadline;
}

void hvd_liaison_note_end(HvdLiaison *liaison, bool is_warned)
{
    const HvdSlate *slate = liaison->slate;
    if (!slate)
        return;
    tell_once(liaison, HVD_NOTE_PREEMPTED, is_warned || slate->is_preempted);
    tell_once(liaison, HVD_NOTE_CUT_SHORT,
              slate->trainer ? slate->is_preempted && slate->has_own_handler : is_warned);
    tell_once(liaison, HVD_NOTE_REFUSED, slate->is_refused);
}

void hvd_liaison_clear_up(const HvdLiaison *liaison)
{
    char *path = liaison->slate ? liaison->slate->unfinished : "";
    if (*path == '/' && memchr(path, '\0', PATH_MAX) && hvd_matches(path, "*/.*.hvdshim"))
        hvd_tree_erase(path);
    /* It would wait for its connection to time out. */
    if (hvd_liaison_is_deserted(liaison))
        kill(liaison->daemon, SIGTERM);
}
