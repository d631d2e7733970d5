/* What a supervisor and its stewards tell each other. Under a starter they have nothing but the starter's
 * standard error and its forwarding of signals. */
#pragma once

#include "shim/base/launcher.h"

#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>

/* A note is one line: the mark, the rank, a space, its kind and its text. */
typedef enum {
    HVD_NOTE_STARTED = 's',
    HVD_NOTE_OUTPUT = 'o',
    HVD_NOTE_ENDED = 'e',    /* the text is the wait status, a space and the host */
    HVD_NOTE_FOLLOWED = 'f', /* the same, for a rank that the shim stopped because of another */
    HVD_NOTE_STOPPED = 'x',  /* and for one that had been told to end */
    HVD_NOTE_LINE = 'l',     /* one of the last that a failed rank wrote */
    HVD_NOTE_DONE = 'd',
    HVD_NOTE_TAKEN = 'i',   /* the bytes of input that the rank has read; at a terminal, it waits for more */
    HVD_NOTE_FETCHED = 'g', /* the number of the frame that the steward has got from the mailbox */
    HVD_NOTE_MODE = 'm',    /* of rank 0's terminal */

    /* In an elastic job. */
    HVD_NOTE_ALIVE = 'a',
    HVD_NOTE_WATCHED = 'w',   /* the shim sees the program's checkpoints */
    HVD_NOTE_PREEMPTED = 'n', /* SIGTERM has come from elsewhere */
    HVD_NOTE_CUT_SHORT = 'c', /* the program has answered that itself, so its status says nothing */
    HVD_NOTE_PAUSED = 'p',    /* at a point that it can resume from */
    HVD_NOTE_REFUSED = 'r',   /* another start would fail alike */
    HVD_NOTE_RESILIENT = 'u', /* the ranks can go on without one */
    HVD_NOTE_CONTINUED = 'k', /* the text is how many they have lost */
} HvdNoteKind;

enum { HVD_NOTE_MAX = PIPE_BUF, HVD_LAST_LINES = 10, HVD_LAST_LINE_MAX = 400 };

#define HVD_NOTE_MARK_VARIABLE "_HVDSHIM_NOTE_MARK"

/* The text may hold any bytes. A long one takes several notes. */
void hvd_note_send(int fd, int rank, HvdNoteKind kind, const char *text, size_t length);

typedef struct {
    /* A zero byte follows the text. */
    void (*note)(void *context, int rank, HvdNoteKind kind, const char *text, size_t length);
    void (*other)(void *context, const char *text, size_t length);
    void *context;
    char held[16 * HVD_NOTE_MAX];
    size_t used;
} HvdNoteReader;

/* Reads once, and parts the notes from the rest. False at the end of the input. */
bool hvd_notes_read(HvdNoteReader *reader, int fd);

/* mpirun answers SIGINT and SIGTERM by killing the job at once, so these travel as other signals. */
typedef struct {
    int meant, carrier;
} HvdCarrier;

enum { HVD_CARRIERS = 6 };
extern const HvdCarrier hvd_carriers[HVD_CARRIERS];

/* Lets the stewards go whose ranks have ended well. HVD_SIGNAL_STOP ends the ranks. */
enum { HVD_SIGNAL_RELEASE = SIGXCPU };

/* In an elastic job: stop where the program can resume; end at once, as it has; the launcher is still there.
 */
enum { HVD_SIGNAL_PAUSE = SIGALRM, HVD_SIGNAL_HALT = SIGABRT, HVD_SIGNAL_BEAT = SIGCONT };

static inline bool hvd_signal_ends(int number)
{
    return number != SIGUSR1 && number != SIGUSR2;
}

/* Blocks those that a launcher passes on, and returns a signalfd for them, or for the overseer's orders.
 * Those that we were started to ignore, as under nohup, stay ignored. */
int hvd_signals_take_over(bool only_orders);

/* write, to the last byte. */
bool hvd_write_all(int fd, const char *text, size_t length);
