/* The allreduces of one communicator, routed or not, counted alike on all its ranks. The watch reads it from
 * another thread. Writing takes no lock, and no clock unless someone wants the times. */
#pragma once

#include "shim/engine/trace.h"
#include "shim/kernel/types.h"

/* Besides those of the kernels. */
enum { HVD_OTHER_TYPE = HVD_TYPE_COUNT, HVD_AVERAGE = HVD_OP_COUNT, HVD_OTHER_OP };

typedef struct {
    uint64_t count;
    uint8_t type, op;
    HvdTrack track;
    uint32_t number; /* filled in */
} HvdEntry;

enum { HVD_BLOCKING, HVD_NONBLOCKING, HVD_COLUMNS };
enum { HVD_ENTRIES = 1024 };

typedef struct {
    _Atomic uint64_t begun, ended;
    _Atomic unsigned pulse; /* changes while the engine moves data */
    _Atomic int awaited;    /* by the engine: the id of a neighbour, or -1 */
    HvdEntry entries[HVD_ENTRIES];
} HvdColumn;

typedef struct HvdLedger {
    _Atomic int holders;
    _Atomic int thread; /* the latest caller, if that is one of the program's own threads */
    HvdColumn columns[HVD_COLUMNS];
} HvdLedger;

/* Of the whole process, while `timed`. */
typedef struct {
    _Atomic bool timed;
    _Atomic int64_t waited; /* by the callers */
    _Atomic int64_t busy;   /* with calls under way */
    _Atomic uint64_t bytes;
} HvdTimes;

extern HvdTimes hvd_times;

/* A nonblocking call that is merely open is no stall. The program must be waiting, or have tested lately. */
extern _Atomic int hvd_waiters;
extern _Atomic bool hvd_has_tested;

/* Each of these takes NULL for a communicator that is not watched. */

typedef struct {
    HvdLedger *ledger;
    int64_t start;
    HvdTrack track;
} HvdStub;

/* Around a blocking call. Calls may overlap, but must not enter at once. */
HvdStub hvd_ledger_enter(HvdLedger *ledger, HvdEntry entry, HvdPhase phase);
void hvd_ledger_leave(const HvdStub *stub);

/* Returns the call's track, for the second, which any thread may call. */
HvdTrack hvd_ledger_post(HvdLedger *ledger, HvdEntry entry, HvdPhase phase);
void hvd_ledger_complete(HvdLedger *ledger, HvdTrack track);

/* Only counts a nonblocking call, and returns its number. For calls whose ends the caller sets itself. */
uint64_t hvd_ledger_note(HvdLedger *ledger, HvdEntry entry);

/* Around a wait for nonblocking calls. */
int64_t hvd_wait_begin(void);
void hvd_wait_end(int64_t start);

static inline void hvd_ledger_pulse(HvdLedger *ledger, int column)
{
    _Atomic unsigned *pulse = ledger ? &ledger->columns[column].pulse : NULL;
    if (pulse)
        atomic_store_explicit(pulse, atomic_load_explicit(pulse, memory_order_relaxed) + 1,
                              memory_order_relaxed);
}

/* The watch frees a ledger that nobody holds. */
static inline void hvd_ledger_hold(HvdLedger *ledger, int change)
{
    if (ledger)
        ledger->holders += change;
}

/* Has a count of 0 if the call is not remembered. */
HvdEntry hvd_ledger_entry(const HvdLedger *ledger, int column, uint64_t number);

static inline size_t hvd_entry_bytes(HvdEntry entry)
{
    return entry.type < HVD_TYPE_COUNT ? entry.count * hvd_type_size(entry.type) : 0;
}

static inline bool hvd_entries_differ(HvdEntry a, HvdEntry b)
{
    return a.count != b.count || a.type != b.type || a.op != b.op;
}

/* "fc2.weight, 4096 x f32, sum" */
void hvd_entry_describe(HvdEntry entry, char *out, size_t size);
