/* The supervisor starts an agent for each rank, either directly or through a starter (mpirun or jsrun), and
 * decides when and how the job ends. docs/architecture.md has the reasons. */
#pragma once

#include "launch/base/argv.h"
#include "launch/supervisor/rank_status.h"

#include <poll.h>

/* A starter's command line, to which the agent's command line is appended. */
typedef struct {
    HvdArgv args;
    bool forwards_signals; /* it forwards the signals of protocol/signals.h */
    char file[PATH_MAX];   /* to be removed at the end */
} HvdStarter;

/* supervisor.c. Without a starter, it forks the agents. Returns the job's exit status. */
int hvd_supervise(const HvdJob *job, const HvdStarter *starter);

/* start_children.c. Both return the child's id, or -1. The agent guard closes its copy of `lock`, and the
 * agent writes to `messages`. */
pid_t hvd_child_start_rank(const HvdJob *job, int rank, const int messages[2], int lock);
pid_t hvd_child_start_starter(const HvdStarter *starter, int messages);

/* inherited_descriptors.c. The supervisor calls `find` before it forks the ranks, and `serve` afterwards.
 * Each child calls `assign`. */
bool hvd_descriptors_find(const HvdJob *job);
bool hvd_descriptors_assign(int rank);
void hvd_descriptors_serve(void);

/* stdin_source.c. Tells the agents what kind of input there is. */
void hvd_source_announce(const HvdJob *job, bool has_starter);

/* Returns the standard input for one more agent, or for the starter, or -1. */
int hvd_source_connect(void);

/* The supervisor's loop polls for this event, and calls `advance` after every poll. */
struct pollfd hvd_source_event(void);
void hvd_source_advance(const HvdJobStatus *job_status);

/* Handles a control message. Returns false if the message is not about standard input. */
bool hvd_source_on_message(int rank, HvdControlMessageKind kind, const char *text);

/* Restores the terminal's mode, and removes the mailbox. */
void hvd_source_end(void);
