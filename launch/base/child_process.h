/* Starting child processes, and reading how they have ended. */
#pragma once

#include <signal.h>
#include <stdbool.h>

/* Like fork, but the child is killed when the calling thread ends. */
pid_t hvd_fork_tied(void);

/* The same, for a helper with a session of its own and no input. The parent gets nonblocking pipes for the
 * helper's standard output and error. If `errors` is NULL, both go to `out`. */
pid_t hvd_fork_helper(int *out, int *errors);

/* Kills a helper and its process group, and reaps it. */
void hvd_kill_helper(pid_t pid);

/* These apply to all signals, in this thread. Blocking returns the mask that it had. */
sigset_t hvd_block_signals(void);
void hvd_unblock_signals(void);

/* Turns a wait status into an exit status, as a shell does. */
int hvd_exit_code(int status);

/* Describes a wait status, as in "failed with status 1". */
enum { HVD_END_TEXT_MAX = 96 };
const char *hvd_describe_end(int status, char text[HVD_END_TEXT_MAX]);
