/* The protocol between a supervisor and its agents. Under a starter they have no connection of their own, so
 * agents send marked lines on standard error, and the supervisor answers with signals (signals.h). */
#pragma once

#include "launch/protocol/signals.h"

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

/* A control message is one line: the job's mark, the rank, a space, the kind and the text. */
typedef enum {
    HVD_MESSAGE_STARTED = 's',
    HVD_MESSAGE_OUTPUT = 'o',
    HVD_MESSAGE_ENDED = 'e',    /* the text is the wait status, a space and the host */
    HVD_MESSAGE_FOLLOWED = 'f', /* the same, for a rank that the shim stopped because of another */
    HVD_MESSAGE_STOPPED = 'x',  /* the same, for a rank that had been told to end */
    HVD_MESSAGE_LINE = 'l',     /* one of the last lines that a failed rank wrote */
    HVD_MESSAGE_DONE = 'd',
    HVD_MESSAGE_TAKEN = 'i',   /* how many bytes of input the rank has read; at a terminal, it wants more */
    HVD_MESSAGE_FETCHED = 'g', /* the number of the last frame that the agent got from the mailbox */
    HVD_MESSAGE_MODE = 'm',    /* the mode of rank 0's terminal */

    /* In an elastic job. */
    HVD_MESSAGE_ALIVE = 'a',
    HVD_MESSAGE_WATCHED = 'w',   /* the shim sees the program's checkpoints */
    HVD_MESSAGE_PREEMPTED = 'n', /* SIGTERM has come from someone other than the launcher */
    HVD_MESSAGE_CUT_SHORT = 'c', /* the program handled that SIGTERM itself, so its status means nothing */
    HVD_MESSAGE_PAUSED = 'p',    /* the rank has stopped at a point that it can resume from */
    HVD_MESSAGE_REFUSED = 'r',   /* the shim has refused the program, so a restart would fail too */
    HVD_MESSAGE_RESILIENT = 'u', /* the ranks can continue if one of them fails */
    HVD_MESSAGE_CONTINUED = 'k', /* the ranks have continued; the text is how many they have lost */
} HvdControlMessageKind;

enum { HVD_MESSAGE_MAX = PIPE_BUF, HVD_LAST_LINES = 10, HVD_LAST_LINE_MAX = 400 };

#define HVD_MESSAGE_MARK_VARIABLE "_HVDSHIM_MESSAGE_MARK"

/* The text may hold any bytes. A long one takes several messages. */
void hvd_message_send(int fd, int rank, HvdControlMessageKind kind, const char *text, size_t length);

typedef struct {
    /* A zero byte follows the text. */
    void (*on_message)(void *context, int rank, HvdControlMessageKind kind, const char *text, size_t length);
    void (*on_text)(void *context, const char *text, size_t length);
    void *context;
    char held[16 * HVD_MESSAGE_MAX];
    size_t used;
} HvdControlMessageReader;

/* Reads once, and separates the control messages from other text. Returns false at the end of the input. */
bool hvd_messages_read(HvdControlMessageReader *reader, int fd);
