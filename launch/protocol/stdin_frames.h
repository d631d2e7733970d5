/* In `distribute`, every rank reads the same standard input.
 *
 *     input ── supervisor ══ frames ══ steward ── a pipe or a terminal of its own ── rank
 *                   └──────── notes ───────┘
 *
 * A steward that the supervisor has forked gets the frames on its standard input. Under a starter they go
 * through a mailbox: a file that all hosts see, which holds one frame until every steward has fetched it.
 * mpirun's `--stdin all` would not do. It leaves out the ranks on its own host, and in 5.0 it loses data.
 *
 * Input that no rank asks for stays where it is, for whoever reads next. A pipe is copied without being
 * emptied, and loses only what the fastest rank has taken. A terminal cannot be looked into, so the
 * supervisor offers a line, and reads it once a steward has found its rank waiting. */
#pragma once

#include "launch/run/tally.h"

#include <poll.h>
#include <stdint.h>

/* The values of HVD_INPUT_VARIABLE. With the first, each rank has the same file and no frames are sent. */
#define HVD_INPUT_FILE "file"
#define HVD_INPUT_STREAM "stream"
#define HVD_INPUT_TERMINAL "terminal"

#define HVD_MAILBOX_VARIABLE "_HVDSHIM_MAILBOX"

enum { HVD_FRAME_BYTES = 1 << 16 };

typedef enum { HVD_FRAME_DATA, HVD_FRAME_OFFER, HVD_FRAME_END } HvdFrameKind;

typedef struct {
    uint64_t number; /* from 1 */
    uint64_t digest; /* of the data, since a mailbox may be read while it is written */
    uint32_t kind, length;
} HvdFrameHeader;

typedef struct {
    HvdFrameHeader header;
    char data[HVD_FRAME_BYTES];
} HvdFrame;

/* What rank 0 has switched off on its terminal, and the real one is to follow. */
enum { HVD_MODE_NO_LINES = 1, HVD_MODE_NO_ECHO = 2, HVD_MODE_NO_NEWLINE = 4 };

/* ---- input_source.c: the supervisor's side */

/* Tells the stewards what kind of input there is. */
void hvd_source_announce(const HvdJob *job, bool has_starter);
bool hvd_input_has_frames(void);

/* Returns the standard input for one more steward, or for the starter, or -1. */
int hvd_source_connect(void);

/* What to wait for. Advance after every wait. */
struct pollfd hvd_source_event(void);
void hvd_source_advance(const HvdRankTally *tally);

/* Returns whether the note was about input. */
bool hvd_source_note(int rank, HvdNoteKind kind, const char *text);

/* Leaves the terminal as it was, and removes the mailbox. */
void hvd_source_end(void);

/* ---- input_sink.c: a steward's side */

/* Returns the rank's standard input, or -1 after saying why. */
int hvd_sink_open(int rank, int notes);
bool hvd_input_is_terminal(void);

/* Once the rank has it, and when the rank has ended. An orphan removes the mailbox. */
void hvd_sink_start(void);
void hvd_sink_finish(bool is_orphan);
