/* In `distribute`, every rank reads the same standard input.
 *
 *     input ── supervisor ══ frames ══ agent ── a pipe or a terminal of its own ── rank
 *                   └──────── messages ───────┘
 *
 * An agent that the supervisor has forked gets the frames on its standard input. Under a starter they go
 * through a mailbox: a file that all hosts see, which holds one frame until every agent has fetched it.
 * mpirun's `--stdin all` would not do. It leaves out the ranks on its own host, and in 5.0 it loses data.
 *
 * Input that no rank asks for stays where it is, for whoever reads next. A pipe is copied without being
 * emptied, and loses only what the fastest rank has taken. A terminal cannot be looked into, so the
 * supervisor offers a line, and reads it once an agent has found its rank waiting. */
#pragma once

#include "launch/base/commands.h"
#include "shim/base/env.h"
#include "shim/job/launcher_env.h"

#include <stdint.h>

/* The values of HVD_INPUT_VARIABLE. With "file", each rank reads the same file and no frames are sent. */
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

/* The features that rank 0 has switched off on its pseudoterminal. The real terminal follows them. */
enum { HVD_MODE_NO_LINES = 1, HVD_MODE_NO_ECHO = 2, HVD_MODE_NO_NEWLINE = 4 };

static inline bool hvd_input_has_frames(void)
{
    return hvd_env(HVD_INPUT_VARIABLE) && !hvd_env_equals(HVD_INPUT_VARIABLE, HVD_INPUT_FILE);
}

static inline bool hvd_input_is_terminal(void)
{
    return hvd_env_equals(HVD_INPUT_VARIABLE, HVD_INPUT_TERMINAL);
}

/* In `accelerate`, only rank 0 has input. */
static inline bool hvd_input_reaches(int rank)
{
    return !rank || hvd_env_equals("HVDSHIM_JOB_MODE", "distribute");
}
