/* Where an elastic job may stop without losing work: at the first step after a checkpoint, when every file
 * that belongs to it has been written. These serve both modes, and do nothing in a job that is not elastic.
 */
#pragma once

#include <limits.h>

/* This process trains. From now on SIGTERM asks for a pause, and does not end it. */
void hvd_pause_enlist(void);

/* How many processes of this rank have enlisted before it, as under a shell script. */
int hvd_pause_program(void);

int hvd_pause_is_wanted(void);
void hvd_pause_note_checkpoint(void);

/* Once in each step. If it returns 1, the adapter writes out what the program has buffered, and holds. */
int hvd_pause_is_due(void);

/* If a pause is due, waits to be killed. */
void hvd_pause_hold(void);

/* The job is about to fail in a way that another start would repeat. */
void hvd_pause_refuse(void);

/* draft.c. A checkpoint is written in a folder beside its place, and moved there when it is whole. The first
 * gives the path to write and returns a lock for the second, or -1 if `path` itself is to be written. The
 * second returns 0 or an errno. */
int hvd_draft_begin(const char *path, char draft[PATH_MAX]);
int hvd_draft_end(const char *path, const char *draft, int lock, int is_whole);
