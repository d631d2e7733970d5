/* What the answers to an inquiry mean, in words. */
#include "shim/base/process.h"
#include "shim/observe/inquiry.h"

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

/* The letter of /proc/<pid>/stat, 'X' for a process that is gone, or 0 if that cannot be told. */
static char state_of(pid_t pid)
{
    char state = hvd_process_look(pid).state;
    return (char)(state || !pid || access("/proc/self/stat", R_OK) != 0 ? state : 'X');
}

static void say_who(Findings *findings, const HvdCircle *circle, int rank, const HvdWitness *witness)
{
    const HvdAddress *known = circle->addresses;
    const HvdAddress *address = witness->state == HVD_ANSWERED ? &witness->answer.address
                                : known                        ? &known[rank]
                                                               : NULL;
    say(findings, findings->named ? "; and for " : "");
    if (address)
        say(findings, "rank %d (%.63s)", address->id, address->host);
    else
        say(findings, "rank %d%s", rank, circle == hvd_watch.job ? "" : " of its group");
    if (!address && (witness->pid || circle->plan.on_one_host))
        say(findings, " (%s)", hvd_watch.address.host);
}

static void blame(Findings *findings, const HvdCircle *circle, int rank, const HvdWitness *witness)
{
    char state = state_of(witness->pid);
    bool is_gone = witness->state != HVD_ANSWERED &&
                   (state == 'X' || state == 'Z' ||
                    (witness->state == HVD_UNREACHABLE && hvd_circle_is_near(circle, rank)));
    /* One that has not begun to train has no socket yet. */
    findings->has_lost_one |= is_gone && circle->addresses;
    if (findings->named >= MOST_NAMED) {
        findings->named++;
        return;
    }
    say_who(findings, circle, rank, witness);
    findings->named++;
    if (witness->state == HVD_ANSWERED && witness->answer.waits_in[0])
        say(findings, ", which waits in %s", witness->answer.waits_in);
    else if (witness->answer.is_elsewhere)
        say(findings, ", which has begun it and does not wait for it or test it, so MPI makes no progress");
    else if (witness->state == HVD_ANSWERED)
        say(findings, ", which has not reached it");
    else if (state == 'T' || state == 't')
        say(findings, ", which is stopped by a signal or a debugger");
    else if (is_gone)
        say(findings, circle->addresses ? ", which has exited"
                                        : ", which has exited, has not begun, or lacks the shim");
    else if (circle->post.by_mpi || witness->pid)
        say(findings, ", which does not answer: it is stopped, dead or cut off");
    else
        say(findings,
            ", which does not answer: it is stopped or dead, or does not see shared_dir in [stall]");
}

/* Ledgers of MPI communicators with the same members may be mixed up. But two single threads that are blocked
 * in different calls are wrong in any case. */
static bool finds_mismatch(const HvdInquiry *inquiry)
{
    const HvdAccount *account = inquiry->account;
    int column = account->plan.probe ? HVD_NONBLOCKING : HVD_BLOCKING;
    uint64_t number = inquiry->question.numbers[column];
    HvdEntry mine = hvd_ledger_entry(&account->ledger, column, number);
    for (int place = 0; mine.count && !hvd_watch.has_several_callers && place < account->plan.size; place++) {
        const HvdAnswer *answer = &inquiry->witnesses[place].answer;
        HvdEntry theirs = answer->entries[column];
        if (theirs.count && (answer->is_in_call || account->plan.probe) && !answer->has_several_callers &&
            hvd_entries_differ(mine, theirs)) {
            hvd_watch_mismatch(mine, theirs, answer->address.id);
            return true;
        }
    }
    return false;
}

/* The first call of the column that some rank has not reached, or 0. */
static uint64_t first_missed(const HvdInquiry *inquiry, int column)
{
    uint64_t least = UINT64_MAX;
    for (int place = 0; place < inquiry->account->plan.size; place++)
        if (inquiry->witnesses[place].state == HVD_ANSWERED)
            least = MIN(least, inquiry->witnesses[place].answer.begun[column]);
    return least < inquiry->question.numbers[column] ? least + 1 : 0;
}

HvdVerdict hvd_inquiry_judge(const HvdInquiry *inquiry, int64_t now)
{
    const HvdAccount *account = inquiry->account;
    const uint64_t *numbers = inquiry->question.numbers;
    if (finds_mismatch(inquiry))
        return HVD_HOPELESS;
    int column =
        first_missed(inquiry, HVD_NONBLOCKING) || !numbers[HVD_BLOCKING] ? HVD_NONBLOCKING : HVD_BLOCKING;
    uint64_t missed = first_missed(inquiry, column), number = missed ? missed : numbers[column];
    Findings findings = {0};
    for (int place = 0; place < account->plan.size; place++) {
        const HvdWitness *witness = &inquiry->witnesses[place];
        const uint64_t *begun = witness->answer.begun;
        if (place != account->place &&
            (witness->state != HVD_ANSWERED || witness->answer.is_elsewhere || begun[column] < number ||
             begun[HVD_BLOCKING] < numbers[HVD_BLOCKING]))
            blame(&findings, account->circle, account->members[place], witness);
    }
    int awaited = account->ledger.columns[column].awaited;
    if (!findings.named)
        say(&findings, "the network or the device, as every rank has reached it");
    if (findings.named > MOST_NAMED)
        say(&findings, "; and for %d more", findings.named - MOST_NAMED);
    if (awaited >= 0 && findings.named != 1)
        say(&findings, "; its next data is to come from rank %d", awaited);
    char call[HVD_CALL_TEXT_BYTES];
    hvd_call_describe(&account->ledger, column, number, call);
    bool stops = inquiry->question.is_final || (findings.has_lost_one && account->circle->plan.is_mortal);
    hvd_log(stops ? HVD_FATAL : HVD_WARNING, "%s has waited %.1f s for %s%s", call,
            hvd_seconds(now - inquiry->stalled_since), findings.text,
            inquiry->question.is_final ? "; stopping, as abort_after in [stall] asks" : "");
    return stops ? HVD_HOPELESS : HVD_STALLED;
}
