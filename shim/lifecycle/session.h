/* The shim's life in a process. It begins when an interceptor first sees its framework start, and not when
 * the library loads, so that a process with nothing to intercept stays as it is. */
#pragma once

#include "shim/base/identity.h"
#include "shim/observe/report.h"

typedef struct {
    HvdConfig config;
    HvdEngine *engine; /* NULL unless calls are routed */
    HvdReport report;
    _Atomic uint64_t other_calls, other_bytes, other_collectives; /* routed through other engines */
} HvdSession;

extern HvdSession hvd_session;

/* Reads the settings, and keeps what is wrong with them for hvd_session_complain. False if there are errors.
 */
bool hvd_session_load(void);

/* The same for a process that may have nothing to intercept: it leaves no trace. */
bool hvd_session_peek(void);

/* Separate from loading, so that one rank can speak for many. Errors are printed as warnings if not `fatal`.
 */
void hvd_session_complain(int rank, bool fatal);

/* A number that is equal on ranks with the same complaints, and 0 if there are none. */
uint32_t hvd_session_complaints_hash(void);

/* Call once the rank is certain. */
void hvd_session_begin(HvdIdentity identity);

/* For a library that has no start of its own: begins with its first group. Returns the place in the job. */
HvdIdentity hvd_session_attend(HvdIdentity group, const char *library);

/* For one of its groups. */
HvdCircle *hvd_session_circle(uint64_t key, HvdIdentity place);

/* In `distribute`, makes this process the rank, unless one above it is. Returns 1 if so, else 0, or -1. */
int hvd_session_claim(const char *framework);

/* Ends what a claim began. Returns -1 if the ranks do not part in agreement. */
int hvd_session_resign(uint64_t weights_digest);

/* Writes the report as it stands. It is written again at the end if it has changed. */
void hvd_session_report(void);

/* Writes the report and ends the engine. If the program never gets here, the report is
 * written when it exits. */
void hvd_session_end(void);

/* One collective has served this many calls. */
static inline void hvd_session_routed(size_t calls, size_t bytes)
{
    atomic_fetch_add_explicit(&hvd_session.other_calls, calls, memory_order_relaxed);
    atomic_fetch_add_explicit(&hvd_session.other_collectives, 1, memory_order_relaxed);
    atomic_fetch_add_explicit(&hvd_session.other_bytes, bytes, memory_order_relaxed);
}

static inline void hvd_session_passed(HvdPassReason reason)
{
    atomic_fetch_add_explicit(&hvd_session.report.passed[reason], 1, memory_order_relaxed);
}
