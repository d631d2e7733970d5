#include "shim/observe/inquiry.h"
#include "shim/base/waiting.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#define ANSWER_TIME (700 * HVD_MILLISECOND)
#define PRINTING_TIME (1200 * HVD_MILLISECOND)
/* The first member asks first, and the others then need not. */
#define HEAD_START (300 * HVD_MILLISECOND)
#define SPREAD (100 * HVD_MILLISECOND)

static HvdInquiry inquiry;
static HvdVerdict verdict;
static bool is_judged;
static int64_t tested_at;

bool hvd_inquiry_concerns(const HvdAccount *account)
{
    return inquiry.account == account;
}

void hvd_call_describe(const HvdLedger *ledger, int column, uint64_t number, char out[HVD_CALL_TEXT_BYTES])
{
    char facts[HVD_NAME_BYTES + 64];
    HvdEntry entry = hvd_ledger_entry(ledger, column, number);
    hvd_entry_describe(entry, facts, sizeof facts);
    snprintf(out, HVD_CALL_TEXT_BYTES,
             entry.count ? "%sallreduce #%" PRIu64 " (%s)" : "%sallreduce #%" PRIu64,
             column == HVD_BLOCKING ? "" : "nonblocking ", number, facts);
}

/* The call that a column waits in, or 0. Where that is not known, the newest. */
static uint64_t awaited_call(const HvdAccount *account, int index)
{
    const HvdColumn *column = &account->ledger.columns[index];
    uint64_t ended = column->ended, begun = column->begun;
    return begun <= ended ? 0 : account->plan.ends_in_bulk && index == HVD_NONBLOCKING ? begun : ended + 1;
}

static bool program_waits(int64_t now)
{
    return hvd_waiters || (tested_at && now - tested_at < 2 * HVD_SECOND);
}

/* `completed` counts the nonblocking calls of all ledgers, since the program may be waiting for any of them.
 */
static void observe(HvdAccount *account, uint64_t completed, int64_t pause, int64_t now)
{
    const HvdLedgerPlan *plan = &account->plan;
    if (plan->probe && account->ledger.holders && awaited_call(account, HVD_NONBLOCKING))
        plan->probe(plan->context, &account->ledger);
    for (int index = 0; index < HVD_COLUMNS; index++) {
        HvdColumn *column = &account->ledger.columns[index];
        HvdStillness *still = &account->stillness[index];
        bool is_certain = index == HVD_BLOCKING || plan->probe;
        uint64_t mark =
            ((is_certain ? column->ended : completed) + awaited_call(account, index)) << 32 ^ column->pulse;
        bool waits =
            account->ledger.holders && awaited_call(account, index) && (is_certain || program_waits(now));
        if (!waits || !still->since || mark != still->mark) {
            *still = (HvdStillness){.mark = mark, .since = waits ? now : 0};
            column->awaited = -1;
        } else {
            still->since += pause;
        }
    }
}

static size_t witnesses_bytes(void)
{
    return (size_t)inquiry.account->plan.size * sizeof *inquiry.witnesses;
}

/* One inquiry speaks for all the stalled communicators that have these members. */
static void excuse_kin(const HvdAccount *asked, int64_t now, int64_t quiet_until)
{
    for (HvdAccount *account = hvd_watch.accounts; account; account = account->next) {
        bool is_kin = account->circle == asked->circle && account->plan.size == asked->plan.size &&
                      !memcmp(account->members, asked->members, (size_t)asked->plan.size * sizeof(int));
        for (int column = 0; is_kin && column < HVD_COLUMNS; column++) {
            account->stillness[column].warned_at = now;
            account->stillness[column].quiet_until = quiet_until;
        }
    }
}

/* Mapped, because the program may be stuck in malloc. */
static void ask(HvdAccount *account, int64_t since, bool is_final, int64_t now)
{
    static uint64_t serial;
    inquiry = (HvdInquiry){account, {account->key, ++serial, .is_final = is_final}, NULL, since, now};
    inquiry.witnesses =
        mmap(NULL, witnesses_bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (inquiry.witnesses == MAP_FAILED) {
        inquiry.account = NULL;
        return;
    }
    is_judged = false;
    HvdQuestion *question = &inquiry.question;
    question->needs_callers =
        !account->plan.ends_in_bulk && account->ledger.columns[HVD_NONBLOCKING].awaited < 0;
    for (int column = 0; column < HVD_COLUMNS; column++) {
        bool is_stalled = account->stillness[column].since || account->plan.ends_in_bulk;
        question->numbers[column] = is_stalled ? awaited_call(account, column) : 0;
        hvd_call_describe(&account->ledger, column, question->numbers[column], question->calls[column]);
    }
    excuse_kin(account, now, 0);
    for (int place = 0; place < account->plan.size; place++) {
        HvdWitness *witness = &inquiry.witnesses[place];
        if (place != account->place &&
            hvd_circle_send(account->circle, account->members[place], HVD_ASK, question, sizeof *question,
                            &witness->pid) == HVD_POST_NOBODY)
            witness->state = HVD_UNREACHABLE;
    }
}

static void consider(HvdAccount *account, int64_t now)
{
    const HvdConfig *config = hvd_watch.plan.config;
    int64_t delay = account->place ? HEAD_START + SPREAD * account->place / account->plan.size : 0;
    for (int column = 0; !inquiry.account && column < HVD_COLUMNS; column++) {
        const HvdStillness *still = &account->stillness[column];
        int64_t waited = still->since && now >= still->quiet_until ? now - still->since - delay : 0;
        bool is_final = config->stall_abort_after && waited >= config->stall_abort_after;
        if (is_final || (config->stall_warn_after && waited >= config->stall_warn_after && !still->warned_at))
            ask(account, still->since, is_final, now);
    }
}

static bool has_moved(void)
{
    for (int column = 0; column < HVD_COLUMNS; column++)
        if (inquiry.account->stillness[column].since == inquiry.stalled_since)
            return false;
    return true;
}

/* A user may think for as long as they like, so the wait counts from now. */
static bool excuse_prompt(int64_t now)
{
    bool is_at_prompt = false;
    for (int place = 0; place < inquiry.account->plan.size; place++)
        is_at_prompt |= inquiry.witnesses[place].answer.is_at_prompt;
    for (int column = 0; is_at_prompt && column < HVD_COLUMNS; column++)
        if (inquiry.account->stillness[column].since)
            inquiry.account->stillness[column].since = now;
    return is_at_prompt;
}

static void conclude(int64_t now)
{
    HvdAccount *account = inquiry.account;
    bool is_complete = true, is_printed = true;
    for (int place = 0; place < account->plan.size; place++) {
        is_complete &= place == account->place || inquiry.witnesses[place].state != HVD_SILENT;
        is_printed &= !inquiry.witnesses[place].answer.is_printing;
    }
    if (!is_judged && !is_complete && now < inquiry.asked_at + ANSWER_TIME)
        return;
    if (!is_judged)
        verdict = has_moved() || excuse_prompt(now) ? HVD_NOTHING_WRONG : hvd_inquiry_judge(&inquiry, now);
    is_judged = true;
    if (verdict == HVD_HOPELESS && (is_printed || now >= inquiry.asked_at + PRINTING_TIME))
        hvd_watch_abort(account->circle);
    if (verdict == HVD_HOPELESS)
        return;
    if (verdict == HVD_NOTHING_WRONG)
        excuse_kin(account, 0, 0);
    munmap(inquiry.witnesses, witnesses_bytes());
    inquiry.account = NULL;
}

bool hvd_inquiries_advance(int64_t now)
{
    /* The time that this process was stopped, as by a scheduler, is nobody's fault. */
    static int64_t last_turn;
    int64_t pause = last_turn && now - last_turn > HVD_SECOND ? now - last_turn : 0;
    last_turn = now;
    if (atomic_exchange(&hvd_has_tested, false))
        tested_at = now;
    uint64_t completed = 0;
    for (const HvdAccount *account = hvd_watch.accounts; account; account = account->next)
        completed += account->ledger.columns[HVD_NONBLOCKING].ended;
    for (HvdAccount *account = hvd_watch.accounts; account; account = account->next) {
        observe(account, completed, pause, now);
        consider(account, now);
    }
    if (inquiry.account)
        conclude(now);
    return inquiry.account;
}

void hvd_inquiry_hear(HvdCircle *circle, const HvdLetter *letter)
{
    const HvdAnswer *answer = (const HvdAnswer *)letter->body;
    const HvdAccount *account = inquiry.account;
    if (!account || account->circle != circle || answer->serial != inquiry.question.serial)
        return;
    for (int place = 0; place < account->plan.size; place++) {
        HvdWitness *witness = &inquiry.witnesses[place];
        if (account->members[place] != letter->from ||
            (witness->state == HVD_ANSWERED && answer->is_printing))
            continue;
        witness->state = HVD_ANSWERED;
        witness->answer = *answer;
    }
}

/* Returns the column in which this rank is late, or -1. */
static int testify(HvdAccount *account, const HvdQuestion *question, HvdAnswer *answer)
{
    int late = -1;
    for (int column = 0; column < HVD_COLUMNS; column++) {
        uint64_t number = question->numbers[column];
        if (account) {
            answer->begun[column] = account->ledger.columns[column].begun;
            answer->entries[column] = hvd_ledger_entry(&account->ledger, column, number);
        }
        if (answer->begun[column] < number)
            late = column;
        else if (account && number && awaited_call(account, column) == number)
            excuse_kin(account, hvd_now(), question->is_final ? hvd_now() + 2 * PRINTING_TIME : 0);
    }
    for (const HvdAccount *other = hvd_watch.accounts; other; other = other->next)
        if (other->ledger.holders && awaited_call(other, HVD_BLOCKING))
            hvd_call_describe(&other->ledger, HVD_BLOCKING, awaited_call(other, HVD_BLOCKING),
                              answer->waits_in);
    if (!account)
        return late;
    uint64_t posted = question->numbers[HVD_NONBLOCKING];
    answer->is_in_call = awaited_call(account, HVD_BLOCKING) == question->numbers[HVD_BLOCKING];
    answer->is_elsewhere = late < 0 && question->needs_callers &&
                           posted > account->ledger.columns[HVD_NONBLOCKING].ended &&
                           !program_waits(hvd_now()) && !answer->waits_in[0];
    return answer->is_elsewhere ? HVD_NONBLOCKING : late;
}

static bool is_at_prompt(void)
{
    struct stat input;
    return hvd_watch.plan.config->job_mode == HVD_MODE_DISTRIBUTE && isatty(STDIN_FILENO) &&
           fstat(STDIN_FILENO, &input) == 0 && hvd_thread_awaits(getpid(), &input) == HVD_WAITS;
}

void hvd_inquiry_answer(HvdCircle *circle, const HvdLetter *letter)
{
    static int64_t printed_at;
    static uint64_t printed_for;
    const HvdQuestion *question = (const HvdQuestion *)letter->body;
    HvdAccount *account = hvd_account_find(circle, question->key);
    HvdAnswer answer = {question->serial, .address = hvd_watch.address,
                        .has_several_callers = hvd_watch.has_several_callers};
    int late = testify(account, question, &answer);
    uint64_t position = question->key + answer.begun[0] + answer.begun[1];
    answer.is_at_prompt = late >= 0 && is_at_prompt();
    /* Several ranks may ask at once. */
    answer.is_printing = late >= 0 && !answer.is_at_prompt &&
                         (printed_for != position || hvd_now() - printed_at > PRINTING_TIME);
    hvd_circle_send(circle, letter->from, HVD_ANSWER, &answer, sizeof answer, &(pid_t){0});
    if (!answer.is_printing)
        return;
    char heading[HVD_CALL_TEXT_BYTES + 128];
    snprintf(heading, sizeof heading, "this rank (%s) %s %s", hvd_watch.address.host,
             answer.is_elsewhere ? "does not wait for" : "has not reached", question->calls[late]);
    hvd_stack_print(account ? account->ledger.thread : 0, heading);
    printed_at = hvd_now();
    printed_for = position;
    answer.is_printing = false;
    hvd_circle_send(circle, letter->from, HVD_ANSWER, &answer, sizeof answer, &(pid_t){0});
}
