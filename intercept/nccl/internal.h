/* The interceptor for NCCL. Whatever decides how a call is served is equal on all ranks of its communicator:
 * the call's count, type and operation, its place in the NCCL group, and what the ranks agreed in the
 * handshake. */
#pragma once

#include "shim/base/symbol.h"
#include "shim/base/thread.h"
#include "shim/bindings/nccl.h"
#include "shim/distribute/rank_context.h"
#include "shim/kernel/gpu.h"
#include "shim/lifecycle/session.h"

enum { HVD_TIMERS = 32 };

typedef struct {
    CuEvent begin, end;
    uint64_t calls, bytes;
    int64_t queued_at;
} HvdGpuTimer;

typedef struct {
    CuContext context;
    CuEvent events[2];
    _Atomic uint64_t numbers[2]; /* the number of the call that each event follows, or 0 */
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

    /* State within the currently open NCCL group. */
    size_t reserved;
    bool has_joined;

    HvdGpuTimer timers[HVD_TIMERS];
    size_t timers_started, timers_read;
    int64_t timed_until;

    uint64_t key, children, marked;
    HvdCallLog *call_log;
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
        HVD_CALL_GATHERED, /* added to the batch of an earlier call */
        HVD_CALL_ISSUED,   /* given to NCCL on the start of the buffer, and yet to be packed */
    } fate;
} HvdNcclCall;

/* ---- comm_init_destroy.c */

/* [intercept] nccl, and `off` until the program makes a communicator. */
extern _Atomic HvdInterceptChoice hvd_nccl_mode;

/* NCCL calls its own exported functions. Within this scope, our wrappers pass such calls straight on. */
extern HVD_TLS int hvd_nccl_inside; /* how many such scopes this thread is in */
#define HVD_INSIDE_NCCL __attribute__((cleanup(hvd_nccl_leave), unused)) int outer_scopes = hvd_nccl_inside++

static inline void hvd_nccl_leave(const int *outer_scopes)
{
    hvd_nccl_inside = *outer_scopes;
}

/* The real NCCL function. If there is none, the process exits. */
#define REAL(symbol) ((__typeof__(hvd_nccl.symbol))hvd_nccl_real((void *)&hvd_nccl.symbol, #symbol))
void *hvd_nccl_real(void *const *field, const char *name);

_Noreturn void hvd_nccl_stop(const char *why);

/* ---- comms.c. Records are never freed, so that finding one takes no lock. */

HvdComm *hvd_comm_find(NcclComm handle);
HvdComm *hvd_comm_add(NcclComm handle, uint64_t key);
void hvd_comm_remove(HvdComm *comm);

/* Gives the communicator a buffer of `capacity` bytes, if that fits memory_limit. Stripping frees it. */
bool hvd_comm_equip(HvdCommFacts *facts);
void hvd_comm_strip(HvdCommFacts *facts);

/* ---- handshake.c. Decides, with the peers, whether the calls on these new communicators are routed. */

void hvd_nccl_handshake(HvdComm **comms, size_t count);

/* ---- allreduce_groups.c */

/* Registers new communicators. They are in `place` now, or once the thread's open NCCL group has ended. `key`
 * is equal on a communicator's ranks, or 0 if it is not to be watched. */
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

/* Call begin and end around work on a stream. If no timer is free, begin returns false. */
bool hvd_timing_begin(HvdCommFacts *facts, CuStream stream);
void hvd_timing_end(HvdCommFacts *facts, CuStream stream, uint64_t calls, uint64_t bytes);
bool hvd_timing_record(CuEvent *event, unsigned flags, CuStream stream); /* creates the event if need be */
void hvd_timing_read(HvdCommFacts *facts);

/* ---- call_log.c */

void hvd_nccl_log_open(HvdComm *comm, uint64_t key);
void hvd_nccl_log_note(const HvdNcclCall *call);
/* Records an event on `stream`. Call it once the calls logged so far have been launched. */
void hvd_nccl_log_mark(HvdComm *comm, CuStream stream);
