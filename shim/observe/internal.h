/* What the files of the watch share. Unless it says otherwise, only the watch's thread uses any of it. */
#pragma once

#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/observe/watch.h"
#include "shim/transport/post.h"

/* How often a set of members has been given a ledger. */
typedef struct HvdKin {
    struct HvdKin *next;
    uint64_t members, ledgers;
} HvdKin;

struct HvdCircle {
    HvdCircle *next;
    HvdCirclePlan plan;
    HvdPost post;
    _Atomic int holders;
    HvdAddress *_Atomic addresses;
    HvdKin *kin; /* for the callers, under their lock */
    int64_t next_look;
};

/* How long a column has stood still. */
typedef struct {
    uint64_t mark;
    int64_t since, warned_at, quiet_until;
} HvdStillness;

typedef struct HvdAccount {
    HvdLedger ledger;
    struct HvdAccount *next;
    HvdCircle *circle;
    HvdLedgerPlan plan;
    uint64_t key, audited;
    int place; /* among its members */
    HvdStillness stillness[HVD_COLUMNS];
    int members[];
} HvdAccount;

typedef enum { HVD_ASK, HVD_ANSWER, HVD_STOP, HVD_AUDIT, HVD_EVENTS, HVD_HURRY, HVD_TALLY } HvdLetterKind;

typedef struct {
    uint32_t protocol, kind;
    int32_t from;
    uint32_t bytes;
    _Alignas(8) char body[HVD_LETTER_BYTES - 16];
} HvdLetter;

typedef struct {
    HvdWatchPlan plan;
    HvdAddress address;
    HvdCircle *_Atomic circles, *_Atomic job;
    HvdAccount *_Atomic accounts;
    _Atomic int64_t clock_offset; /* from hvd_now to the timeline's clock */
    _Atomic bool has_several_callers;
    int64_t started;
} HvdWatch;

extern HvdWatch hvd_watch;

/* circles.c */
HvdAccount *hvd_account_find(const HvdCircle *circle, uint64_t key);
void hvd_circles_sweep(void);
bool hvd_circle_is_near(const HvdCircle *circle, int rank); /* known to be on this host */
/* `pid` gets the process of a rank on this host. Without one, the letter goes no further than that. */
HvdDelivery hvd_circle_send(HvdCircle *circle, int to, HvdLetterKind kind, const void *body, size_t bytes,
                            pid_t *pid);

/* watch.c */
void hvd_watch_start(void); /* from a caller, under the callers' lock */
/* Tells these ranks to exit, and exits. */
_Noreturn void hvd_watch_abort(HvdCircle *circle);

/* inquiry.c. Returns whether one is open. */
bool hvd_inquiries_advance(int64_t now);
void hvd_inquiry_answer(HvdCircle *circle, const HvdLetter *letter);
void hvd_inquiry_hear(HvdCircle *circle, const HvdLetter *letter);
bool hvd_inquiry_concerns(const HvdAccount *account);

/* audit.c */
void hvd_audit_send(HvdAccount *account);
void hvd_audit_check(HvdCircle *circle, const HvdLetter *letter);

/* stack.c. Preparing is for a caller. */
void hvd_stack_prepare(void);
void hvd_stack_print(pid_t thread, const char *heading);

/* timeline.c */
void hvd_timeline_open(const char *path);
bool hvd_timeline_flush(void); /* false if some events have to wait */
void hvd_timeline_append(const char *text, size_t bytes);
