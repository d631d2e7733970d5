/* The inside of a meeting. */
#pragma once

#include "shim/transport/meeting.h"

#include <stdbool.h>
#include <sys/types.h>

/* Nobody can be two greetings ahead, so two cards are enough. The counts go on from one program to the next.
 */
typedef struct {
    _Atomic int state;
    _Atomic uint64_t greetings;
    char cards[2][HVD_MEETING_CARD_BYTES];

    /* For the council. A ballot or a verdict is twice the number of its vote, and one more for a yes. */
    _Atomic pid_t pid;
    _Atomic bool is_out;
    _Atomic uint64_t ballot, verdict;
} HvdChair;

struct HvdMeeting {
    HvdWire wire;
    HvdChair *chairs;
    int rank, size;
    int64_t patience;
    bool has_shrunk; /* it leaves out the chairs that are out */
};
