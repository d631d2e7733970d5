/* The signals with which the elastic driver directs a supervisor, and a supervisor its agents. */
#pragma once

#include "shim/job/launcher_env.h"

/* The elastic driver sends its orders with this signal. The value is an HVD_ORDER_*, or a signal to forward.
 * The supervisor then ignores signals sent to it directly, or it would get Ctrl-C twice. */
#define HVD_SIGNAL_ORDER SIGRTMIN
enum { HVD_ORDER_PAUSE = -1, HVD_ORDER_STOP = -2 };

/* mpirun kills the job at once on SIGINT or SIGTERM. So the supervisor sends other signals in their place,
 * which mpirun merely forwards, and the agent translates them back. */
typedef struct {
    int meant, sent_as;
} HvdSignalMapping;

enum { HVD_SIGNAL_MAPPINGS = 6 };
extern const HvdSignalMapping hvd_signal_map[HVD_SIGNAL_MAPPINGS];

/* Lets the agents of ranks that have succeeded exit. HVD_SIGNAL_STOP, in contrast, ends the ranks. */
enum { HVD_SIGNAL_RELEASE = SIGXCPU };

/* For an elastic job. PAUSE asks the ranks to stop at a point that they can resume from. HALT ends them once
 * they have. HEARTBEAT shows that the launcher is alive. */
enum { HVD_SIGNAL_PAUSE = SIGALRM, HVD_SIGNAL_HALT = SIGABRT, HVD_SIGNAL_HEARTBEAT = SIGCONT };

static inline bool hvd_signal_ends(int number)
{
    return number != SIGUSR1 && number != SIGUSR2;
}

/* Blocks the signals that a launcher forwards, and returns a signalfd for them, or with `only_orders` for the
 * elastic driver's orders. Signals that were ignored at start-up, as under nohup, stay ignored. */
int hvd_signals_take_over(bool only_orders);
