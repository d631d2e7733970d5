/* What /proc says about another process of this host. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* What cleans up after a rank. Our launcher spares it. */
#define HVD_KEEPER_NAME "hvdshim-keeper"

typedef struct {
    char name[16], state; /* the state is 0 if there is no such process */
    pid_t parent;
    uint64_t start;
} HvdProcess;

HvdProcess hvd_process_look(pid_t pid);

uint64_t hvd_process_bytes_written(pid_t pid);

/* Whether it was started with the value that this variable has here. */
bool hvd_process_shares(pid_t pid, const char *variable);

/* Also true if its parent has not reaped it yet. */
bool hvd_process_has_exited(pid_t pid);
