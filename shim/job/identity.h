/* A process's rank, job size and host, and the paths that depend on them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int rank, size;
} HvdIdentity;

/* A hash that is equal for all processes of one host. */
uint64_t hvd_identity_host(void);

/* Sets HVDSHIM_RANK and HVDSHIM_SIZE for the program. */
void hvd_identity_publish(HvdIdentity identity);

/* Makes a configured path absolute, and replaces %r, %j, %% and a leading "~/". False if it does not fit. */
bool hvd_identity_expand_path(HvdIdentity identity, const char *pattern, char *out, size_t size);
