/* A rank whose call stands still asks the other members where they are. */
#pragma once

#include "shim/observe/internal.h"

enum { HVD_CALL_TEXT_BYTES = HVD_NAME_BYTES + 120 };

typedef struct {
    uint64_t key, serial;
    uint64_t numbers[HVD_COLUMNS]; /* the calls that it waits in, or 0 */
    char calls[HVD_COLUMNS][HVD_CALL_TEXT_BYTES];
    bool is_final;      /* it will stop the job */
    bool needs_callers; /* the nonblocking call is MPI's own, which moves only while the ranks call MPI */
} HvdQuestion;

typedef struct {
    uint64_t serial;
    uint64_t begun[HVD_COLUMNS];
    HvdEntry entries[HVD_COLUMNS];      /* its calls with those numbers */
    char waits_in[HVD_CALL_TEXT_BYTES]; /* another blocking call, if it does */
    HvdAddress address;
    bool is_in_call, is_elsewhere; /* in that blocking call; not tending that nonblocking one */
    bool is_printing, has_several_callers;
    bool is_at_prompt; /* late, because it waits for the user to type */
} HvdAnswer;

typedef struct {
    enum { HVD_SILENT, HVD_UNREACHABLE, HVD_ANSWERED } state;
    pid_t pid; /* if it is on this host */
    HvdAnswer answer;
} HvdWitness;

typedef struct {
    HvdAccount *account; /* NULL while none is open */
    HvdQuestion question;
    HvdWitness *witnesses; /* one for each member */
    int64_t stalled_since, asked_at;
} HvdInquiry;

/* "allreduce #812 (fc2.weight, 4096 x f32, sum)" */
void hvd_call_describe(const HvdLedger *ledger, int column, uint64_t number, char out[HVD_CALL_TEXT_BYTES]);

typedef enum { HVD_NOTHING_WRONG, HVD_STALLED, HVD_HOPELESS } HvdVerdict;

/* verdict.c. Logs what the answers show. */
HvdVerdict hvd_inquiry_judge(const HvdInquiry *inquiry, int64_t now);
