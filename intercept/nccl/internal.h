/* The interceptor for NCCL. Whatever decides how a call is served is equal on all ranks of its communicator:
 * the call's count, type and operation, its place in the group, and what the ranks agreed when they greeted.
 */
#pragma once

#include "shim/base/nccl.h"
#include "shim/base/symbol.h"
#include "shim/base/thread.h"
#include "shim/kernel/gpu.h"
#include "shim/lifecycle/session.h"
#include "shim/replica/seat.h"

enum { HVD_TIMERS = 32 };

typedef struct {
    CuEvent begin, end;
    uint64_t calls, bytes;
    int64_t queued_at;
} HvdTimer;

typedef struct {
    CuContext context;
    CuEvent events[2];
    _Atomic uint64_t numbers[2]; /* of the calls that they follow, or 0 */
} HvdMarks;

typedef enum { HVD_COMM_FREE, HVD_COMM_IN_USE, HVD_COMM_ABORTED } HvdCommState;

/* What we know of a blocking communicator. NCCL lets one thread at a time use it, and any thread abort it. */
typedef struct {
    int rank, size, ordinal;
    CuContext context; /* NULL if the driver cannot be reached */

    const HvdGpu *gpu;
    CuAddress buffer;
    size_t buffer_bytes, capacity; /* with no capacity, its calls pass through */
    HvdPassReason idle_reason;
    int64_t compression;
    CuEvent last_use, link;

    /* In the open group. */
    size_t reserved;
    bool has_joined;

    HvdTimer timers[HVD_TIMERS];
    size_t timers_started, timers_read;
    int64_t timed_until;

    uint64_t key, children, marked;
    HvdCircle *circle;
    HvdLedger *ledger;
    HvdTrack track;
} HvdCommFacts;

typedef struct HvdComm {
    _Atomic(NcclComm) handle;
    _Atomic HvdCommState state;
    _Atomic int open_calls;
    struct HvdComm *next;
    HvdCommFacts facts;
    HvdMarks marks;
} HvdComm;

typedef struct {
    HvdPiece piece;
    NcclType type;
    NcclOp op;
    NcclComm handle;
    CuStream stream;

    HvdComm *comm;
    HvdType packed_type;
    enum {
        HVD_CALL_PASSED,
        HVD_CALL_HELD,
        HVD_CALL_GATHERED, /* into the batch of an earlier one */
        HVD_CALL_ISSUED,   /* on the buffer's start, and yet to be packed */
    } fate;
} HvdNcclCall;

/* ---- entries.c */

/* [intercept] nccl, and `off` until the program makes a communicator. */
extern _Atomic HvdInterceptChoice hvd_nccl_mode;

/* NCCL calls its own exported functions. For the rest of the scope, ours pass calls on. */
extern HVD_TLS bool hvd_nccl_inside;
#define HVD_INSIDE_NCCL __attribute__((cleanup(hvd_nccl_leave), unused)) bool was_inside = hvd_nccl_enter()
bool hvd_nccl_enter(void);
void hvd_nccl_leave(const bool *inside);

/* The function that ours hides. Without one the process ends. */
#define REAL(symbol) ((__typeof__(hvd_nccl.symbol))hvd_nccl_real((void *)&hvd_nccl.symbol, #symbol))
void *hvd_nccl_real(void *const *field, const char *name);

_Noreturn void hvd_nccl_stop(const char *why);

/* ---- comms.c. Records are never freed, so that finding one takes no lock. */

HvdComm *hvd_comm_find(NcclComm handle);
HvdComm *hvd_comm_add(NcclComm handle, uint64_t key);
void hvd_comm_remove(HvdComm *comm);
void hvd_comm_abort(NcclComm handle);

/* Gives it a buffer of its capacity, if that fits memory_limit. */
bool hvd_comm_equip(HvdCommFacts *facts);
void hvd_comm_strip(HvdCommFacts *facts);

/* ---- greeting.c. Decides, with the peers, whether the calls on these new communicators are routed. */

void hvd_nccl_greet(HvdComm **comms, size_t count);

/* ---- group.c */

/* The communicator will be in `place` once the thread's group has ended, or is there now if none is open.
 * `key` is the same on its ranks, or 0 if they are not to be watched. */
void hvd_nccl_expect(NcclComm *place, int count, uint64_t key);
void *hvd_nccl_grow(void *array, size_t count, size_t item_bytes);

/* ---- packing.c */

/* Holds the call back, or gives it to NCCL. */
NcclResult hvd_packing_admit(HvdNcclCall *call);
int hvd_packing_type(NcclType type); /* or HVD_OTHER_TYPE */
bool hvd_packing_compresses(const HvdNcclCall *call);
NcclResult hvd_packing_pass(HvdNcclCall *call, HvdPassReason reason);

/* Packs what was held, ends the real group, and unpacks. */
NcclResult hvd_packing_end(HvdNcclCall *calls, size_t count);

/* ---- timing.c */

/* Brackets work on a stream. Without a free timer it is not timed. */
bool hvd_timing_begin(HvdCommFacts *facts, CuStream stream);
void hvd_timing_end(HvdCommFacts *facts, CuStream stream, uint64_t calls, uint64_t bytes);
bool hvd_timing_record(CuEvent *event, unsigned flags, CuStream stream); /* makes it if need be */
void hvd_timing_read(HvdCommFacts *facts);

/* ---- books.c */

void hvd_books_open(HvdComm *comm, uint64_t key);
void hvd_books_close(HvdCommFacts *facts);
void hvd_books_note(const HvdNcclCall *call);
/* Once the calls so far have been launched. */
void hvd_books_mark(HvdComm *comm, CuStream stream);
