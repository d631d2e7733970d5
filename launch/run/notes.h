/* What a supervisor and its stewards tell each other. Under a starter they have nothing but the starter's
 * standard error and its forwarding of signals. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stddef.h>

/* A note is one line: the mark, the rank, a space, its kind and its text. */
typedef enum {
    HVD_NOTE_STARTED = 's',
    HVD_NOTE_ENDED = 'e',   /* the text is the wait status, a space and the host */
    HVD_NOTE_STOPPED = 'x', /* the same, for a rank that had been told to end */
    HVD_NOTE_LINE = 'l',    /* one of the last that a failed rank wrote */
    HVD_NOTE_DONE = 'd',
} HvdNoteKind;

enum { HVD_NOTE_MAX = 512, HVD_LAST_LINES = 10, HVD_LAST_LINE_MAX = 400 };

#define HVD_NOTE_MARK_VARIABLE "_HVDSHIM_NOTE_MARK"

void hvd_note_send(int fd, int rank, HvdNoteKind kind, const char *text);

typedef struct {
    void (*note)(void *context, int rank, HvdNoteKind kind, const char *text);
    void (*other)(void *context, const char *text, size_t length);
    void *context;
    char held[16384];
    size_t used;
} HvdNoteReader;

/* Reads once, and parts the notes from the rest. False at the end of the input. */
bool hvd_notes_read(HvdNoteReader *reader, int fd);

/* mpirun answers SIGINT and SIGTERM by killing the job at once, so these travel as other signals. */
typedef struct {
    int meant, carrier;
} HvdCarrier;

enum { HVD_CARRIERS = 6, HVD_SIGNAL_STOP = SIGPWR };
extern const HvdCarrier hvd_carriers[HVD_CARRIERS];

static inline bool hvd_signal_ends(int number)
{
    return number != SIGUSR1 && number != SIGUSR2;
}
