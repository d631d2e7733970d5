/* Pauses an elastic job where it loses no work: at the first step after a checkpoint, when all its files have
 * been written. These functions serve both modes, and do nothing if the job is not elastic. */
#pragma once

#include <limits.h>

/* Marks this process as the trainer. From now on SIGTERM asks for a pause, and does not end the process. */
void hvd_pause_enlist(void);

/* How many processes of this rank have enlisted before it, as under a shell script. */
int hvd_pause_program(void);

int hvd_pause_is_wanted(void);
void hvd_pause_note_checkpoint(void);

/* Call once in each step. On 1, the adapter flushes the program's output and calls hvd_pause_hold. */
int hvd_pause_is_due(void);

/* If a pause is due, waits to be killed. */
void hvd_pause_hold(void);

/* Tells the launcher that the job is about to fail in a way that a restart would repeat. */
void hvd_pause_refuse(void);

/* atomic_save.c. hvd_atomic_save_begin gives the temporary path to write, and returns a lock, or -1 if `path`
 * itself is to be written. hvd_atomic_save_end moves a complete checkpoint into place, and returns 0 or an
 * errno. */
int hvd_atomic_save_begin(const char *path, char temporary[PATH_MAX]);
int hvd_atomic_save_end(const char *path, const char *temporary, int lock, int is_whole);
