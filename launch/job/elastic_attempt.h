/* An attempt is one start of an elastic job. The elastic driver shares this state with the attempt's
 * supervisor, which is its child. */
#pragma once

#include "launch/hosts/hosts.h"

#include <stdint.h>
#include <sys/types.h>

typedef enum {
    HVD_HOST_WELL,
    HVD_HOST_UNREADY,
    HVD_HOST_FAILED,
    HVD_HOST_LOST,
    HVD_HOST_PREEMPTED
} HvdHostMark;

typedef struct {
    int spare_ranks; /* how many ranks the attempt may lose and still continue */

    /* The rest is written by the supervisor. */
    _Atomic pid_t starter; /* set while the starter can forward signals to every agent */
    _Atomic int losses;
    _Atomic bool has_begun, is_watched;
    bool has_paused, was_stopped, was_cut_short;
    bool is_hopeless;                      /* another start would not help */
    _Atomic uint8_t marks[HVD_MOST_HOSTS]; /* an HvdHostMark for each host of the attempt */
} HvdAttempt;
