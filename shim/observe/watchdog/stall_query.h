/* The stall query: a rank whose call makes no progress asks the other members how far they have got. */
#pragma once

#include "shim/observe/watchdog/internal.h"

enum { HVD_CALL_TEXT_BYTES = HVD_NAME_BYTES + 120 };

typedef struct {
    uint64_t key, serial;
    uint64_t numbers[HVD_SERIES_COUNT]; /* the calls that the asker waits in, or 0 */
    char calls[HVD_SERIES_COUNT][HVD_CALL_TEXT_BYTES];
    bool is_final;      /* the asker will stop the job */
    bool is_repeat;     /* the stall has been reported, so only a rank that is lost by now is news */
    bool needs_callers; /* the nonblocking call moves only while the ranks call MPI */
} HvdQuestion;

typedef struct {
    uint64_t serial;
    uint64_t begun[HVD_SERIES_COUNT];
    HvdCallEntry entries[HVD_SERIES_COUNT]; /* this rank's calls with the numbers that were asked for */
    char waits_in[HVD_CALL_TEXT_BYTES];     /* the blocking call that this rank waits in, if any */
    HvdAddress address;
    bool is_in_call, is_elsewhere; /* in the asker's blocking call; not waiting for its nonblocking call */
    bool has_failed;               /* an asked call has failed here, so this rank will never do its part */
    bool is_printing, has_several_callers;
    bool is_at_prompt; /* late, because it waits for the user to type */
} HvdAnswer;

typedef struct {
    enum { HVD_SILENT, HVD_UNREACHABLE, HVD_ANSWERED } state;
    pid_t pid; /* if it is on this host */
    HvdAnswer answer;
} HvdReply;

typedef struct {
    HvdWatchedLog *log; /* NULL while no query is open */
    HvdQuestion question;
    HvdReply *replies; /* one for each member */
    int64_t stalled_since, asked_at;
    unsigned first_message, message_count; /* the questions that went into the shared folder */
} HvdStallQuery;

/* "allreduce #812 (fc2.weight, 4096 x f32, sum)" */
void hvd_call_describe(const HvdCallLog *call_log, int series, uint64_t number,
                       char out[HVD_CALL_TEXT_BYTES]);

typedef enum { HVD_NOTHING_WRONG, HVD_STALLED, HVD_HOPELESS } HvdStallResult;

/* stall_report.c. Logs what the answers show. */
HvdStallResult hvd_stall_query_judge(const HvdStallQuery *query, int64_t now);
