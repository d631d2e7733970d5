/* Turns the answers to a stall query into a message, and decides whether the job can go on. */
#include "shim/base/proc_info.h"
#include "shim/observe/watchdog/stall_query.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { MOST_NAMED = 8 };

typedef struct {
    char text[1700];
    int named;
    bool has_lost_one;
} Findings;

__attribute__((format(printf, 2, 3))) static void say(Findings *findings, const char *format, ...)
{
    size_t used = strlen(findings->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(findings->text + used, sizeof findings->text - used, format, arguments);
    va_end(arguments);
}

/* The state letter in /proc/<pid>/stat, 'X' for a process that is gone, or 0 if that cannot be told. */
static char state_of(pid_t pid)
{
    char state = hvd_process_look(pid).state;
    return (char)(state || !pid || access("/proc/self/stat", R_OK) != 0 ? state : 'X');
}

static void say_who(Findings *findings, const HvdWatchGroup *group, int rank, const HvdReply *reply)
{
    const HvdAddress *known = group->addresses;
    const HvdAddress *address = reply->state == HVD_ANSWERED ? &reply->answer.address
                                : known                      ? &known[rank]
                                                             : NULL;
    say(findings, findings->named > 1 ? "; and for " : "");
    if (address)
        say(findings, "rank %d (%.63s)", address->id, address->host);
    else
        say(findings, "rank %d%s", rank, group == hvd_watchdog.job ? "" : " of its group");
    if (!address && (reply->pid || group->plan.on_one_host))
        say(findings, " (%s)", hvd_watchdog.address.host);
}

static void blame(Findings *findings, const HvdWatchGroup *group, int rank, const HvdReply *reply)
{
    char state = state_of(reply->pid);
    bool is_gone = reply->state != HVD_ANSWERED &&
                   (state == 'X' || state == 'Z' ||
                    (reply->state == HVD_UNREACHABLE && hvd_watch_group_is_near(group, rank)));
    /* Until the ranks have exchanged addresses, one without a socket may just not have begun to train. */
    findings->has_lost_one |= (is_gone && group->addresses) || reply->answer.has_failed;
    if (++findings->named > MOST_NAMED)
        return;
    say_who(findings, group, rank, reply);
    if (reply->answer.has_failed)
        say(findings, ", where it has failed");
    else if (reply->state == HVD_ANSWERED && reply->answer.waits_in[0])
        say(findings, ", which waits in %s", reply->answer.waits_in);
    else if (reply->answer.is_elsewhere)
        say(findings, ", which has begun it and does not wait for it or test it, so MPI makes no progress");
    else if (reply->state == HVD_ANSWERED)
        say(findings, ", which has not reached it");
    else if (state == 'T' || state == 't')
        say(findings, ", which is stopped by a signal or a debugger");
    else if (is_gone)
        say(findings,
            group->addresses ? ", which has exited" : ", which has exited, has not begun, or lacks the shim");
    else if ((group->oob.by_mpi && hvd_oob_mpi_is_direct()) || reply->pid)
        say(findings, ", which does not answer: it is stopped, dead or cut off");
    else
        say(findings,
            ", which does not answer: it is stopped or dead, or does not see shared_dir in [stall]");
}

/* Call logs of MPI communicators with the same members may be confused with each other. But if two
 * single-threaded ranks are blocked in different calls, that is an error on any communicator. */
static bool finds_mismatch(const HvdStallQuery *query)
{
    const HvdWatchedLog *log = query->log;
    int series = log->plan.probe ? HVD_NONBLOCKING : HVD_BLOCKING;
    uint64_t number = query->question.numbers[series];
    HvdCallEntry mine = hvd_call_log_entry(&log->call_log, series, number);
    for (int place = 0; mine.count && !hvd_watchdog.has_several_callers && place < log->plan.size; place++) {
        const HvdAnswer *answer = &query->replies[place].answer;
        HvdCallEntry theirs = answer->entries[series];
        if (theirs.count && (answer->is_in_call || log->plan.probe) && !answer->has_several_callers &&
            hvd_entries_differ(mine, theirs)) {
            hvd_watchdog_mismatch(mine, theirs, answer->address.id);
            return true;
        }
    }
    return false;
}

/* The first call of the series that some rank has not reached, or 0. */
static uint64_t first_missed(const HvdStallQuery *query, int series)
{
    uint64_t least = UINT64_MAX;
    for (int place = 0; place < query->log->plan.size; place++)
        if (query->replies[place].state == HVD_ANSWERED)
            least = MIN(least, query->replies[place].answer.begun[series]);
    return least < query->question.numbers[series] ? least + 1 : 0;
}

/* For example, one rank has gone on to MPI_Finalize while the others are in a barrier. */
static bool is_in_another_kind(const HvdStallQuery *query, const HvdReply *reply)
{
    HvdCallEntry mine = hvd_call_log_entry(&query->log->call_log, HVD_OTHERS,
                                           query->question.numbers[HVD_OTHERS]),
                 theirs = reply->answer.entries[HVD_OTHERS];
    return reply->answer.waits_in[0] && mine.count && theirs.count && mine.op != theirs.op;
}

HvdStallResult hvd_stall_query_judge(const HvdStallQuery *query, int64_t now)
{
    const HvdWatchedLog *log = query->log;
    const uint64_t *numbers = query->question.numbers;
    if (finds_mismatch(query))
        return HVD_HOPELESS;
    int series = numbers[HVD_BLOCKING] ? HVD_BLOCKING : HVD_OTHERS;
    if (first_missed(query, HVD_NONBLOCKING) || !numbers[series])
        series = HVD_NONBLOCKING;
    uint64_t missed = first_missed(query, series), number = missed ? missed : numbers[series];
    Findings findings = {0};
    for (int place = 0; place < log->plan.size; place++) {
        const HvdReply *reply = &query->replies[place];
        const uint64_t *begun = reply->answer.begun;
        if (place != log->place &&
            (reply->state != HVD_ANSWERED || reply->answer.has_failed || reply->answer.is_elsewhere ||
             begun[series] < number || begun[HVD_BLOCKING] < numbers[HVD_BLOCKING] ||
             (series == HVD_OTHERS && is_in_another_kind(query, reply))))
            blame(&findings, log->group, log->members[place], reply);
    }
    int awaited = log->call_log.series[series].awaited;
    if (!findings.named)
        say(&findings, "the network or the device, as every rank has reached it");
    if (findings.named > MOST_NAMED)
        say(&findings, "; and for %d more", findings.named - MOST_NAMED);
    if (awaited >= 0 && findings.named != 1)
        say(&findings, "; its next data is to come from rank %d", awaited);
    char call[HVD_CALL_TEXT_BYTES];
    hvd_call_describe(&log->call_log, series, number, call);
    bool needs_all = log->group->plan.is_mortal && !log->group->allows_exits;
    bool stops = query->question.is_final || (findings.has_lost_one && needs_all);
    hvd_log(stops                       ? HVD_FATAL
            : query->question.is_repeat ? HVD_DEBUG
                                        : HVD_WARNING,
            "%s has waited %.1f s for %s%s", call, hvd_seconds(now - query->stalled_since), findings.text,
            query->question.is_final ? "; stopping, as abort_after in [stall] asks" : "");
    return stops ? HVD_HOPELESS : HVD_STALLED;
}
