/* Who this process is, according to its launcher. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    int rank, size;
} HvdIdentity;

/* Rank 0 of 1 if no launcher's variables are set. */
HvdIdentity hvd_identity_from_launcher(void);

/* Sets HVDSHIM_RANK and HVDSHIM_SIZE for the program. */
void hvd_identity_publish(HvdIdentity identity);

/* Makes a configured path absolute, and replaces %r, %j, %% and a leading "~/". False if it does not fit. */
bool hvd_identity_expand_path(HvdIdentity identity, const char *pattern, char *out, size_t size);
