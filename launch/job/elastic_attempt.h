/* One start of an elastic job. Its supervisor is a child of the overseer, and both map this. */
#pragma once

#include "launch/run/hosts.h"

#include <signal.h>
#include <stdint.h>

typedef enum {
    HVD_HOST_WELL,
    HVD_HOST_UNREADY,
    HVD_HOST_FAILED,
    HVD_HOST_LOST,
    HVD_HOST_PREEMPTED
} HvdHostMark;

typedef struct {
    int spare_ranks; /* how many it may lose and go on */

    /* From the supervisor. */
    _Atomic pid_t starter; /* while that can pass signals to every steward */
    _Atomic int losses;
    _Atomic bool has_begun, is_watched;
    bool has_paused, was_stopped, was_cut_short;
    bool is_hopeless;                      /* another start would not help */
    _Atomic uint8_t marks[HVD_MOST_HOSTS]; /* for each of its hosts */
} HvdAttempt;

/* The overseer's orders come with this signal: one of these, or a signal to pass on. A supervisor heeds no
 * other, or it would get Ctrl-C twice. */
#define HVD_SIGNAL_ORDER SIGRTMIN
enum { HVD_ORDER_PAUSE = -1, HVD_ORDER_STOP = -2 };
