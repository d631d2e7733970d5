#include "shim/engine/ledger.h"
#include "shim/base/clock.h"
#include "shim/base/thread.h"

#include <inttypes.h>
#include <stdio.h>

/* Blocking calls hardly overlap, and keep to a few cache lines. */
static const unsigned depths[HVD_COLUMNS] = {16, HVD_ENTRIES};

HvdTimes hvd_times;
_Atomic int hvd_waiters;
_Atomic bool hvd_has_tested;

/* Nonblocking calls of all ledgers, while timed. */
static _Atomic unsigned open_calls, posted_since_idle;
static _Atomic int64_t busy_since;

/* The oldest call under way is the one that a message will name, so it is never overwritten. */
static uint64_t write_down(HvdLedger *ledger, int index, HvdEntry entry)
{
    HvdColumn *column = &ledger->columns[index];
    uint64_t number = atomic_load_explicit(&column->begun, memory_order_relaxed) + 1;
    entry.number = (uint32_t)number;
    if (number - atomic_load_explicit(&column->ended, memory_order_relaxed) <= depths[index])
        column->entries[number & (depths[index] - 1)] = entry;
    atomic_store_explicit(&column->begun, number, memory_order_release);
    if (hvd_times.timed)
        hvd_times.bytes += hvd_entry_bytes(entry);
    return number;
}

HvdEntry hvd_ledger_entry(const HvdLedger *ledger, int column, uint64_t number)
{
    const volatile HvdEntry *place = &ledger->columns[column].entries[number & (depths[column] - 1)];
    HvdEntry entry = *place;
    /* Its place may have been taken while it was read. */
    atomic_thread_fence(memory_order_acquire);
    const HvdColumn *own = &ledger->columns[column];
    bool is_stable =
        number <= own->begun && (number > own->ended || own->begun + 1 < number + depths[column]);
    return is_stable && entry.number == (uint32_t)number ? entry : (HvdEntry){0};
}

static HvdTrack track_of_thread(void)
{
    static _Atomic unsigned threads;
    static HVD_TLS HvdTrack track;
    if (!track)
        track = (HvdTrack)(HVD_TRACK_THREAD + threads++ % (HVD_TRACK_CYCLES - HVD_TRACK_THREAD));
    return track;
}

HvdStub hvd_ledger_enter(HvdLedger *ledger, HvdEntry entry, HvdPhase phase)
{
    if (ledger)
        write_down(ledger, HVD_BLOCKING, entry);
    if (!ledger || !hvd_times.timed)
        return (HvdStub){ledger, 0, 0};
    HvdStub stub = {ledger, hvd_now(), entry.track ? entry.track : track_of_thread()};
    hvd_trace(stub.track, phase, hvd_entry_bytes(entry));
    return stub;
}

void hvd_ledger_leave(const HvdStub *stub)
{
    if (stub->ledger)
        atomic_fetch_add_explicit(&stub->ledger->columns[HVD_BLOCKING].ended, 1, memory_order_relaxed);
    if (!stub->start)
        return;
    int64_t spent = hvd_now() - stub->start;
    hvd_times.waited += spent;
    hvd_times.busy += open_calls ? 0 : spent;
    hvd_trace(stub->track, HVD_PHASE_IDLE, 0);
}

uint64_t hvd_ledger_note(HvdLedger *ledger, HvdEntry entry)
{
    return ledger ? write_down(ledger, HVD_NONBLOCKING, entry) : 0;
}

/* A call without a name is known by its place in a burst, which is the same in every training step. */
HvdTrack hvd_ledger_post(HvdLedger *ledger, HvdEntry entry, HvdPhase phase)
{
    hvd_ledger_hold(ledger, 1);
    if (!hvd_ledger_note(ledger, entry) || !hvd_times.timed)
        return 0;
    if (!open_calls++) {
        busy_since = hvd_now();
        posted_since_idle = 0;
    }
    unsigned place = posted_since_idle++ % (HVD_TRACK_THREAD - HVD_TRACK_POSTED);
    HvdTrack track = entry.track ? entry.track : (HvdTrack)(HVD_TRACK_POSTED + place);
    hvd_trace(track, phase, hvd_entry_bytes(entry));
    return track;
}

void hvd_ledger_complete(HvdLedger *ledger, HvdTrack track)
{
    if (ledger)
        ledger->columns[HVD_NONBLOCKING].ended++;
    hvd_ledger_hold(ledger, -1);
    if (!track)
        return;
    int64_t since = busy_since;
    if (!--open_calls)
        hvd_times.busy += hvd_now() - since;
    hvd_trace(track, HVD_PHASE_IDLE, 0);
}

int64_t hvd_wait_begin(void)
{
    hvd_waiters++;
    return hvd_times.timed ? hvd_now() : 0;
}

void hvd_wait_end(int64_t start)
{
    hvd_waiters--;
    if (start)
        hvd_times.waited += hvd_now() - start;
}

void hvd_entry_describe(HvdEntry entry, char *out, size_t size)
{
    const char *name = hvd_track_name(entry.track);
    const char *op = entry.op < HVD_OP_COUNT   ? hvd_op_name(entry.op)
                     : entry.op == HVD_AVERAGE ? "average"
                                               : "another operation";
    snprintf(out, size, "%s%s%" PRIu64 " x %s, %s", name ? name : "", name ? ", " : "", entry.count,
             entry.type < HVD_TYPE_COUNT ? hvd_type_name(entry.type) : "another type", op);
    for (char *c = out; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f)
            *c = '?';
}
